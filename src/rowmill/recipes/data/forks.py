"""Polars' threads do not survive a fork, and work that is handed to them then waits forever."""

import os

_user: int | None = None  # the process in which rowmill first used Polars


def has_lost_polars() -> bool:
    return _user not in (None, os.getpid())


def claim_polars() -> None:
    """Call this before work that needs Polars' threads."""
    global _user
    if has_lost_polars():
        raise RuntimeError(
            "this process was forked after its parent had loaded a model or read data, and Polars "
            "cannot work in it; use `score` on the parent's model, load the model only after the "
            "fork, or start workers with multiprocessing's 'spawn' method"
        )
    _user = os.getpid()
