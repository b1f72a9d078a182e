"""A row keeps its key from a training lookup until the step that applies the lookup's gradient."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from rowmill.ops import internals
from rowmill.ops.gradient.deferred import DeferredGradient
from rowmill.ops.gradient.rows import RowGradient
from rowmill.ops.keys.index import KeyBatch
from rowmill.ops.state.admissions import Admissions, Pin
from rowmill.ops.state.table import admissions_of


class EvictionCutoffs(NamedTuple):
    """Rows that were used on or after these dates are not evicted."""

    required: int
    # This also spares rows whose gradient has left `weight.grad` without a step. It may have been
    # thrown away, or be on its way back in another form, as in gradient surgery.
    preferred: int


def cutoffs(weight: Tensor, now: int) -> EvictionCutoffs:
    admissions = admissions_of(weight)
    _notice_clearing(admissions, weight)
    if (
        admissions.accumulated is None
        and internals.version(weight) != admissions.version_at_backward
    ):
        admissions.unapplied = None  # the gradient was applied by hand
    required = min([now, *admissions.pinned_dates()])
    return EvictionCutoffs(required, min(required, admissions.unapplied or now))


def _notice_clearing(admissions: Admissions, weight: Tensor) -> None:
    if admissions.accumulated is not None and _is_empty(weight.grad):
        admissions.accumulated = None


def _is_empty(gradient: Tensor | None) -> bool:
    if isinstance(gradient, DeferredGradient):
        rows = gradient.resolve()
        return isinstance(rows, RowGradient) and not rows.parts
    return gradient is None or (gradient.is_sparse and gradient._nnz() == 0)


class PinnedLookup(Pin):
    """This is one training lookup.

    Its rows stay for as long as it lives and has not gone backward.
    """

    def __init__(self, weights: Sequence[Tensor], date: int, batch: KeyBatch) -> None:
        super().__init__(date)
        self._weights = weights
        self.batch: KeyBatch | None = batch
        # Where it lies in the graph, by which activation checkpointing's second run finds it.
        self.next_node, self.block = internals.place_in_graph()
        self.has_graph, self.replayed_in = True, (-1, -1)
        for weight in weights:
            admissions_of(weight).lookups.add(self)

    def follow(self, out: Tensor) -> None:
        """Live as long as the graph of `out`, and learn of its backward pass."""
        if out.grad_fn is None:
            self.wait_for_replay()
        else:
            out.grad_fn.register_prehook(lambda _: self.note_backward(internals.keeps_graph()))

    def wait_for_replay(self) -> None:
        """Live without a graph until the next step. Reentrant checkpointing makes one later."""
        self.has_graph = False
        for weight in self._weights:
            admissions_of(weight).graphless.append(self)

    def note_backward(self, again: bool) -> None:
        """Call this just before the gradient is handed to autograd. `again`: the graph is kept."""
        for weight in self._weights:
            admissions = admissions_of(weight)
            _notice_clearing(admissions, weight)
            admissions.note_backward(self, again)
            admissions.version_at_backward = internals.version(weight)
        if not again:
            self.batch = None


def recomputed_lookup(batch: KeyBatch, weights: Sequence[Tensor]) -> PinnedLookup | None:
    """Return the lookup that activation checkpointing is repeating, and fill in its rows.

    Lookups of the same keys may have found different rows, if keys were admitted between them.
    """
    pins = {pin for weight in weights for pin in admissions_of(weight).lookups}
    same = [pin for pin in pins if isinstance(pin, PinnedLookup) and _has_keys(pin.batch, batch)]
    same.sort(key=lambda pin: pin.date)
    node, in_python = internals.running_node()
    # A reentrant block's node is made before its lookups; otherwise the node lies in the block.
    block = [pin for pin in same if in_python and not pin.has_graph and pin.next_node > node]
    if not block and (before := [pin for pin in same if pin.has_graph and pin.next_node <= node]):
        block = [pin for pin in same if pin.block == before[-1].block]
    occasion = internals.backward_pass(), node
    found = next((pin for pin in block or same if pin.replayed_in != occasion), None)
    if found is not None and found.batch is not None:
        batch.rows[:], found.replayed_in = found.batch.rows, occasion
    return found


def _has_keys(earlier: KeyBatch | None, batch: KeyBatch) -> bool:
    if earlier is None:
        return False
    return np.array_equal(earlier.keys, batch.keys) and np.array_equal(earlier.spans, batch.spans)
