"""The option that gives a table raw keys."""

import math
import numbers
import operator
from typing import SupportsIndex

from rowmill.ops.keys.keymap import KeyedTable

_LEAST_WAITING = 1 << 16


def as_integer(name: str, value: SupportsIndex) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


class Keys:
    """This lets a `Table` take any int64 as an id. A key without a row contributes zeros.

    Args:
        min_count: a key gets a row in the batch that brings its occurrences in training to this.
        evict: which key a full table drops, the least recently ("lru") or least often ("lfu")
            used. With None it raises.
        std: a key's row starts as N(0, std^2), drawn from the key and the seed alone.
        seed: by default, it comes from torch's generator.
        max_waiting: a key's count is forgotten once this many others have begun to wait after it.
            By default, this is the table's number of rows and at least 65,536.
    """

    def __init__(
        self,
        min_count: int = 1,
        evict: str | None = "lru",
        *,
        std: float = 1.0,
        seed: int | None = None,
        max_waiting: int | None = None,
    ) -> None:
        self.min_count, self.evict = as_integer("min_count", min_count), evict
        self.seed = None if seed is None else as_integer("seed", seed)
        self.max_waiting = None if max_waiting is None else as_integer("max_waiting", max_waiting)
        if not isinstance(std, numbers.Real):
            raise TypeError(f"std must be a number, not {std!r}")
        self.std: float = float(std)
        if not 1 <= self.min_count < 2**63:
            raise ValueError(f"min_count must be at least 1, not {min_count}")
        if evict not in ("lru", "lfu", None):
            raise ValueError(f"evict must be 'lru', 'lfu' or None, not {evict!r}")
        if not 0 <= self.std < math.inf:
            raise ValueError(f"std must be finite and not negative, not {std}")
        if self.seed is not None and not -(2**63) <= self.seed < 2**63:
            raise ValueError(f"seed must fit in an int64, not {seed}")
        if self.max_waiting is not None and (self.max_waiting < 1 or self.min_count == 1):
            raise ValueError("max_waiting must be at least 1, and needs a min_count above 1")

    def _describe(
        self, name: str, stack: int, base: int, rows: int, padding: int | None
    ) -> KeyedTable:
        waiting = (self.max_waiting or max(rows, _LEAST_WAITING)) if self.min_count > 1 else 0
        return KeyedTable(
            name=name,
            stack=stack,
            base=base,
            rows=rows,
            padding=padding,
            min_count=self.min_count,
            evict=self.evict,
            std=self.std,
            max_waiting=waiting,
        )

    def __repr__(self) -> str:
        return f"Keys({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"
