"""When each row of a table with raw keys got its key, and which rows must keep theirs for now."""

import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from rowmill.kernels.jit import memory
from rowmill.ops import internals
from rowmill.ops.state.commit import Commit


@dataclass(eq=False)
class Pin:
    """This keeps every row that was used on or after `date`, by the key map's count of lookups."""

    date: int


class Admissions:
    """This is the history of one weight's rows.

    `clock` counts the occasions on which rows got new keys, and `admitted` has each row's latest.
    Whatever notes the clock, as a gradient does, can tell later which rows are no longer the ones
    that it meant.
    """

    def __init__(self, rows: int) -> None:
        self.clock = 0
        self.admitted = memory.zeros(8 * rows).view(np.int64)
        self.lookups: weakref.WeakSet[Pin] = weakref.WeakSet()  # whose backward pass may yet come
        self.graphless: list[Pin] = []  # lookups that activation checkpointing will run again
        # The earliest lookup that has gone backward since the last step; and the earliest whose
        # gradient may be in `weight.grad` now.
        self.unapplied: int | None = None
        self.accumulated: int | None = None
        self.handed_out: list[weakref.ref[Tensor]] = []  # gradients that cannot note the clock
        # The optimizers that are not rowmill's; and for all, the state that they last stepped with.
        self.other_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.stepped_states: dict[int, tuple[object, list[int]]] = {}  # by the optimizer's id
        self.clock_at_step, self.version_at_step, self.version_at_backward = 0, -1, -1
        self.stepped = False  # since the last training lookup

    def pinned_dates(self) -> Iterator[int]:
        """Rows used on or after any of these must stay."""
        if self.lookups:
            yield from (pin.date for pin in list(self.lookups))
        if self.accumulated is not None:
            yield self.accumulated
        self.handed_out = [held for held in self.handed_out if held() is not None]
        if self.handed_out and self.unapplied is not None:
            yield self.unapplied

    def note_backward(self, pin: Pin, again: bool) -> None:
        """The gradient of a lookup is about to be handed to autograd."""
        self.unapplied = min(pin.date, self.unapplied or pin.date)
        self.accumulated = min(pin.date, self.accumulated or pin.date)
        if not again:
            self.lookups.discard(pin)
            self.graphless = [other for other in self.graphless if other is not pin]

    def note_step(
        self, commit: Commit, optimizer: object, state: Mapping[str, object], version: int
    ) -> None:
        """An optimizer has applied the gradient, and left the weight with this version."""
        commit.update(self, unapplied=None, accumulated=None, graphless=[], handed_out=[])
        commit.update(self, clock_at_step=self.clock, version_at_step=version, stepped=True)
        if id(optimizer) not in self.stepped_states:
            weakref.finalize(optimizer, self.stepped_states.pop, id(optimizer), None)
        commit.note(self.stepped_states.__setitem__, id(optimizer), (state, _versions(state)))

    def is_as_stepped(self, optimizer: object, state: Mapping[str, object]) -> bool:
        """Return whether an optimizer's state is what its last step left, with no load since."""
        stepped, versions = self.stepped_states.get(id(optimizer), (None, None))
        return stepped is state and versions == _versions(state)


def _versions(state: Mapping[str, object]) -> list[int]:
    return [internals.version(v) for v in state.values() if isinstance(v, Tensor) and v.dim()]
