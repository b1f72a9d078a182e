"""The time, memory and writes of one piece of work, as Linux counts them."""

import contextlib
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

from rowmill.kernels.jit.memory import return_freed_memory


def counter(file, name):
    lines = Path("/proc/self", file).read_text().splitlines()
    value, *unit = next(line for line in lines if line.startswith(f"{name}:")).split()[1:]
    return int(value) * (1024 if unit == ["kB"] else 1)


@contextlib.contextmanager
def footprint():
    """Yields an object that afterwards holds `seconds` and three counts of bytes.

    `peak` is how far resident memory rose above its start, mapped files included; `private` is the
    growth at the end without them; `written` is all that was passed to a write call.
    """
    cost = SimpleNamespace()
    return_freed_memory()  # Freed memory would hide new demand.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    resident, private = counter("status", "VmRSS"), counter("status", "RssAnon")
    written, start = counter("io", "wchar"), time.perf_counter()
    yield cost
    cost.seconds = time.perf_counter() - start
    cost.peak = counter("status", "VmHWM") - resident
    cost.private = counter("status", "RssAnon") - private
    cost.written = counter("io", "wchar") - written


def in_fresh_process(function, *args):
    """Call `function` where no earlier work has left freed memory to be used again unseen."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()
