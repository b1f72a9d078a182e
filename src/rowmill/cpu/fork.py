"""Whether this process is a forked copy of the one that imported rowmill.

GNU OpenMP's threads do not survive a fork, and a parallel region in the child waits for them
forever. Kernels therefore run serially there.
"""

import os

forked = False


def _mark() -> None:
    global forked
    forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_mark)
