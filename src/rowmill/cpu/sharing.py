"""Leaving cores to other processes, without changing any result.

An idle OpenMP thread spins for some milliseconds before it sleeps. That is quickest on an idle
machine. On a busy one it spins on the core that the thread which it waits for needs.

GNU's runtime reads its wait policy only as it loads. But it cuts the spin to a few microseconds
whenever it manages more threads than there are CPUs (see `GOMP_SPINCOUNT` in its manual). So a
team of sleeping threads switches the spin off, and ending that team switches it on again. The work
is divided as before, and so it is rounded as before.
"""

import contextlib
import ctypes
import functools
import os
import re
import sys
import threading
import time
from collections.abc import Iterator

from rowmill.cpu import fork, openmp
from rowmill.cpu.libraries import Runtime
from rowmill.cpu.topology import read_machine

# These are mean numbers of this process's threads that are ready to run and have no core.
_CROWDED, _CALM = 0.4, 0.2
_CALM_SECONDS = 0.5  # for which it must be calm before threads spin again
_LOOK_SECONDS, _LOOK_SECONDS_PER_THREAD = 0.04, 0.002
_THREADS = "/proc/self/task"

_machine = functools.cache(read_machine)


@contextlib.contextmanager
def sharing_cores() -> Iterator[None]:
    """Within the block, idle OpenMP threads sleep at once while threads have to queue for a core.

    A wait policy that the user has set is left alone.
    """
    if sys.platform != "linux" or openmp.set_by_user("wait", Runtime("gnu"), os.environ):
        yield
        return
    ended = threading.Event()
    watcher = threading.Thread(target=_watch, args=[ended], name="rowmill-load", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()


def _watch(ended: threading.Event) -> None:
    runtime, crowded_at = None, 0.0  # There is a runtime while it has the sleeping team.
    for queueing in _queue_lengths(ended):
        if runtime is None and queueing > _CROWDED and (runtime := fork.gnu_runtime()):
            harmless = ctypes.cast(runtime.omp_get_thread_num, ctypes.c_void_p)
            runtime.GOMP_parallel(harmless, None, runtime.omp_get_num_procs(), 0)
        if queueing > _CALM:
            crowded_at = time.monotonic()
        elif runtime and time.monotonic() - crowded_at > _CALM_SECONDS:
            fork.dismiss_team(runtime)
            runtime = None
    if runtime:
        fork.dismiss_team(runtime)


def _queue_lengths(ended: threading.Event) -> Iterator[float]:
    """Yield, time after time, the mean number of this process's threads that waited for a core.

    A system that does not tell counts as crowded, which costs far less than the opposite mistake.
    """
    if ended.wait(_LOOK_SECONDS / 4):  # A short call is spared the reading.
        return
    before, started = _waits(), time.monotonic_ns()
    while not ended.wait(_LOOK_SECONDS + _LOOK_SECONDS_PER_THREAD * len(before)):
        after, now = _waits(), time.monotonic_ns()
        waited = sum(total - before.get(thread, 0) for thread, total in after.items())
        yield waited / (now - started) if after else float("inf")
        before, started = after, now


def _waits() -> dict[str, int]:
    """Return the nanoseconds that each thread has spent ready to run, but without a core."""
    waits = {}
    for thread in os.listdir(_THREADS) if os.path.isdir(_THREADS) else ():
        with contextlib.suppress(OSError, IndexError):  # It may have ended meanwhile.
            file = os.open(f"{_THREADS}/{thread}/schedstat", os.O_RDONLY)
            try:  # Python's own files would make twice as many system calls.
                waits[thread] = int(os.read(file, 128).split()[1])
            finally:
                os.close(file)
    return waits


@contextlib.contextmanager
def fewer_threads(most: int | None = None) -> Iterator[None]:
    """Within the block, torch uses at most so many threads, unless the user has chosen a number.

    By default the limit is the container's quota. It holds for the calling thread alone, whereas
    `torch.set_num_threads` would also reach threads that start meanwhile, and could not be undone.
    """
    runtime, torch = fork.gnu_runtime(), sys.modules.get("torch")
    if runtime is None or torch is None:
        yield
        return
    before = torch.get_num_threads()
    count = most or _machine().threads
    is_default = before in (len(_machine().cores), _machine().threads)
    if count >= before or not is_default or openmp.requested_threads(os.environ):
        yield
        return
    runtime.omp_set_num_threads(count)
    try:
        if _mkl_threads() > count:  # MKL follows OpenMP until `torch.set_num_threads` is called.
            runtime.omp_set_num_threads(before)
        yield
    finally:
        runtime.omp_set_num_threads(before)


def _mkl_threads() -> int:
    report = sys.modules["torch"].__config__.parallel_info()
    found = re.search(r"mkl_get_max_threads\(\) : (\d+)", report)
    return int(found[1]) if found else 0
