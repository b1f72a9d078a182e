"""How the ranks that `torchrun` has started find each other, after a restart too."""

import atexit
import contextlib
import os
import secrets
import sys
import time
from collections.abc import Iterator

import torch.distributed as dist

_PAUSE = 0.002  # seconds between two looks at the store


@contextlib.contextmanager
def batch_scheduling() -> Iterator[None]:
    """Threads that start in the block do not, on waking, push a running thread off its core.

    Gloo's socket thread spins on a lock that the sending thread holds. If it has taken that
    thread's core, the exchange stalls for a whole time slice.
    """
    changed = False
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def join() -> int:
    """Return the number of ranks.

    Under `torchrun`, this starts torch.distributed unless that is done.
    """
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return 1
    store, rank, size = next(dist.rendezvous("env://"))
    store.set_timeout(dist.constants.default_pg_timeout)
    store = dist.PrefixStore(agree_on_prefix(store, rank, size), store)
    with batch_scheduling():
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return size


def agree_on_prefix(store: "dist.Store", rank: int, size: int) -> str:
    """Return a name that all these ranks share, and that no earlier attempt has used in the store.

    torchrun's store outlives a restart, and still holds the addresses of the ranks that died. Its
    restart count cannot tell attempts apart, since each machine counts only its own failures.

    So the first rank draws a name. Each other rank posts a random token, and trusts only a reply
    to that token. The first rank replies to the token that it finds, which may be a dead rank's,
    until the living one confirms.
    """
    token = secrets.token_hex(8)
    if rank:
        store.set(f"rowmill/token/{rank}", token)
        name = store.get(f"rowmill/reply/{token}").decode()
        store.set(f"{name}/confirmed/{rank}", "yes")
        return name
    name = f"rowmill/{token}"
    deadline = time.monotonic() + store.timeout.total_seconds()  # type: ignore[attr-defined]
    for other in range(1, size):
        while not store.check([f"{name}/confirmed/{other}"]):
            if time.monotonic() > deadline:
                raise dist.DistStoreError(f"rank {other} of {size} has not joined in time")
            store.set(f"rowmill/reply/{store.get(f'rowmill/token/{other}').decode()}", name)
            time.sleep(_PAUSE)
    return name
