"""Whether this process is a forked copy of the one that imported rowmill.

GNU OpenMP's threads do not survive a fork, and a parallel region in the child waits for them
forever. Kernels therefore run serially there. Lookups use torch's own operations too, so the
forking thread first dismisses its team; either process starts a new one when it needs it.
"""

import contextlib
import ctypes
import os

_PAUSE_SOFTLY = 1

forked = False


def gnu_runtime() -> ctypes.CDLL | None:
    """Return GNU's OpenMP library, if this process has loaded it."""
    try:
        return ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    except (OSError, AttributeError):
        return None


def dismiss_team(runtime: ctypes.CDLL) -> None:
    """End the OpenMP threads that the calling thread has started."""
    with contextlib.suppress(AttributeError):  # It is older than OpenMP 5.
        runtime.omp_pause_resource_all(_PAUSE_SOFTLY)


def _dismiss_threads() -> None:
    # A serial process may hold a team that was lost in a fork, and must not wait for it.
    if (runtime := gnu_runtime()) and runtime.omp_get_max_threads() > 1:
        dismiss_team(runtime)


def _mark() -> None:
    global forked
    forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_dismiss_threads, after_in_child=_mark)
