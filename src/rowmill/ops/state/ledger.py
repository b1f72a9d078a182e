"""What lookups and optimizers need to know of each other about a weight.

It is kept beside the tensor rather than on it, so that a parameter stays an ordinary parameter.
"""

import weakref
from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from rowmill.ops.keys.rows import Guard
    from rowmill.ops.layout import StackLayout
    from rowmill.ops.state.decay import PendingDecay, SavedDecay


class Ledger:
    def __init__(self, weight: Tensor) -> None:
        self.weight = weakref.ref(weight)
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()  # the rowmill ones that own it
        self.is_table = False  # a rowmill module holds it, and its lookups apply pending decay
        self.stack: StackLayout | None = None  # names its tables, once a lookup has trained it
        self.decay: PendingDecay | None = None
        self.saved_decay: SavedDecay | None = None  # from a loaded optimizer, until its first step
        self.guard: Guard | None = None  # set once raw keys have trained it


_ledgers: dict[int, Ledger] = {}


def find(weight: Tensor) -> Ledger | None:
    return _ledgers.get(id(weight))


def decaying() -> list[Tensor]:
    """Every weight that has decay pending."""
    weights = (found.weight() for found in list(_ledgers.values()) if found.decay is not None)
    return [weight for weight in weights if weight is not None]


def of(weight: Tensor) -> Ledger:
    ledger = _ledgers.get(id(weight))
    if ledger is None:
        ledger = _ledgers.setdefault(id(weight), Ledger(weight))
        weakref.finalize(weight, _ledgers.pop, id(weight), None)
    return ledger
