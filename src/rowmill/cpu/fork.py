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


def _dismiss_threads() -> None:
    with contextlib.suppress(OSError, AttributeError):  # not loaded, or older than OpenMP 5
        runtime = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
        if runtime.omp_get_max_threads() > 1:  # a serial process may hold a team lost in a fork
            runtime.omp_pause_resource_all(_PAUSE_SOFTLY)


def _mark() -> None:
    global forked
    forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_dismiss_threads, after_in_child=_mark)
