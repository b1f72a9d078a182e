"""Which cores a launcher has pinned its command to, so that another launcher takes others."""

import contextlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from rowmill.cpu.topology import Core


def claim_cores(cores: Sequence[Core], count: int) -> tuple[Core, ...]:
    """Return the first `count` cores that are free, or none at all if there are too few.

    A claim is a lock on an empty file, and lasts until this process ends, however it ends.
    """
    claimed: list[Core] = []
    with contextlib.ExitStack() as locks:
        for core in cores:
            if _lock(core, locks):
                claimed.append(core)
            if len(claimed) == count:
                locks.pop_all()
                return tuple(claimed)
    return ()


def _lock(core: Core, locks: contextlib.ExitStack) -> bool:
    import fcntl  # Windows has no such module, and pins nothing.

    path = Path(tempfile.gettempdir(), f"rowmill-cpu-{core.cpus[0]}.lock")
    try:
        file = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o644)
        locks.callback(os.close, file)
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # Where no lock can be had, no other launcher is known of.
        return not isinstance(error, BlockingIOError)
    return True
