"""Threads that keep reading, encoding and the model at work together.

Polars, NumPy and the kernels all release the interpreter's lock while they work.
"""

import collections
import contextlib
import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_END: Any = object()
# Each worker holds a chunk, so this bounds memory. Polars spreads a chunk over further cores.
_MOST_WORKERS = 8

# Noted before torch is loaded, if possible: under OMP_PROC_BIND that ties its thread to one core.
_CPUS = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()


@contextlib.contextmanager
def unpinned() -> Iterator[None]:
    """Let the threads that start in this block, Polars' among them, run on all allowed cores."""
    before = os.sched_getaffinity(0) if _CPUS else _CPUS
    _allow(before | _CPUS)
    try:
        yield
    finally:
        _allow(before)


def _allow(cpus: set[int]) -> None:
    if cpus:
        with contextlib.suppress(OSError):  # The process may have been moved since.
            os.sched_setaffinity(0, cpus)


def _pool(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "rowmill", initializer=_allow, initargs=(_CPUS,))


def workers() -> int:
    """Return as many as torch has threads or will have, which is what the user has allowed."""
    if count_threads := getattr(sys.modules.get("torch"), "get_num_threads", None):
        return min(count_threads(), _MOST_WORKERS)
    asked = os.environ.get("OMP_NUM_THREADS", "")
    count = int(asked) if asked.isdecimal() else len(_CPUS)
    return min(max(count, 1), _MOST_WORKERS)


def ahead(items: Iterable[Item], depth: int = 2) -> Generator[Item, None, None]:
    """Yield the items, of which another thread makes up to `depth` before they are needed."""
    iterator = iter(items)
    thread = _pool(1)
    try:
        coming = collections.deque(thread.submit(next, iterator, _END) for _ in range(depth))
        while (item := coming.popleft().result()) is not _END:
            coming.append(thread.submit(next, iterator, _END))
            yield item
    finally:
        thread.shutdown(cancel_futures=True)
        if isinstance(iterator, Generator):
            iterator.close()


def mapped(
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Generator[Result, None, None]:
    """Do `map` on several threads. Results and errors come in the order of the items."""
    count = workers()
    threads = _pool(count)
    try:
        started: Iterable[Future[Result]] = (threads.submit(function, item) for item in items)
        with contextlib.closing(ahead(started, count + 1)) as futures:
            for future in futures:
                yield future.result()
    finally:
        threads.shutdown(cancel_futures=True)
