"""Optimizers' state for a row starts afresh when the row gets another key.

Rowmill's optimizers make themselves known to a weight. Torch's do not, so while a table has none
that it knows, one hook before every optimizer's step watches for it. The hook then goes again.
"""

import operator
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from rowmill.ops import internals
from rowmill.ops.keys.rows import RowReset
from rowmill.ops.state.commit import Commit
from rowmill.ops.state.table import TableState, admissions_of, find_state, state_of

# Those that take sparse gradients. Adagrad's sum starts at its `initial_accumulator_value`.
_TORCH_OPTIMIZERS = (torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam)

_searching: weakref.WeakSet[TableState] = weakref.WeakSet()
_search_hooks: list[RemovableHandle] = []  # the handle of the one hook, while it is registered
_followed: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # optimizers that tell us of their steps


class RowState(NamedTuple):
    """This is a tensor of an optimizer's that has a row for each of a table's."""

    tensor: Tensor
    initial: float

    def plan_reset(self, reset: RowReset) -> None:
        if not self.tensor.is_sparse:
            return reset.fill(self.tensor, self.initial)
        indices = self.tensor._indices()[0]
        chosen = torch.isin(indices, torch.from_numpy(reset.rows).to(indices.device))
        return reset.commit.call(operator.setitem, self.tensor._values(), chosen, 0)


def row_states(weight: Tensor, only_stepped: bool = False) -> list[RowState]:
    """Return every known optimizer's. `only_stepped` leaves out state that was just loaded."""
    admissions, found = admissions_of(weight), list[RowState]()
    for ours, known in ((True, state_of(weight).optimizers), (False, admissions.other_optimizers)):
        for optimizer in list(known) if known else ():
            if not only_stepped or admissions.is_as_stepped(
                optimizer, optimizer.state.get(weight, {})
            ):
                found += _row_states(optimizer, ours, weight, len(admissions.admitted))
    return found


def _row_states(optimizer: Optimizer, ours: bool, weight: Tensor, rows: int) -> Iterator[RowState]:
    for name, tensor in optimizer.state.get(weight, {}).items():
        if not (isinstance(tensor, Tensor) and tensor.dim() and tensor.shape[0] == rows):
            continue
        if ours:
            yield RowState(tensor, 0)
        elif isinstance(optimizer, _TORCH_OPTIMIZERS):
            group = next(group for param, group in _params(optimizer) if param is weight)
            yield RowState(tensor, group.get("initial_accumulator_value", 0))
        else:
            raise TypeError(
                f"{type(optimizer).__name__} keeps {name!r} for each row of a table with raw keys, "
                "and rowmill cannot know what a new key's should be; use one of rm.optim, or "
                "torch's SGD, Adagrad or SparseAdam"
            )


def _params(optimizer: Optimizer) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    return ((param, group) for group in optimizer.param_groups for param in group["params"])


def watch_for_optimizer(weight: Tensor) -> None:
    """Search for the weight's optimizer, unless a known one is still at work on it."""
    state, admissions = state_of(weight), admissions_of(weight)
    at_work = admissions.stepped or internals.version(weight) == admissions.version_at_step
    admissions.stepped = False
    if at_work or (state.optimizers and not admissions.stepped_states):
        stop_watching(state)
        return
    _searching.add(state)
    if not _search_hooks:
        _search_hooks.append(register_optimizer_step_pre_hook(search_hook))


def stop_watching(state: TableState) -> None:
    if _search_hooks:
        _searching.discard(state)
        if not _searching:
            _search_hooks.pop().remove()


@internals.never_compiled
def search_hook(optimizer: Optimizer, *_: object) -> None:
    if _searching and any(find_state(param) in _searching for param, _ in _params(optimizer)):
        register_optimizer(optimizer)


def register_optimizer(optimizer: Optimizer) -> None:
    """Make any optimizer known to its tables with raw keys, and reset the rows that it missed."""
    for weight, state in _keyed(optimizer):
        admissions = admissions_of(weight)
        # A wrapper, such as Lightning's, shares its state with the optimizer inside.
        known = (*state.optimizers, *admissions.other_optimizers)
        if any(other.state is optimizer.state for other in known):
            continue
        missed, commit = np.flatnonzero(admissions.admitted > admissions.clock_at_step), Commit()
        reset = RowReset(commit, missed, (rows := len(admissions.admitted)) - 1)
        for row_state in _row_states(optimizer, False, weight, rows) if len(missed) else ():
            row_state.plan_reset(reset)
        reset.finish()
        commit.run()
        if optimizer not in _followed:
            _followed.add(optimizer)
            optimizer.register_step_post_hook(_after_step)
        admissions.other_optimizers.add(optimizer)


def _keyed(optimizer: Optimizer) -> Iterator[tuple[Tensor, TableState]]:
    for param, _ in _params(optimizer):
        if (state := find_state(param)) is not None and state.admissions is not None:
            yield param, state


@internals.never_compiled
def _after_step(optimizer: Optimizer, *_: object) -> None:
    for weight, state in _keyed(optimizer):
        own, commit = optimizer.state.get(weight, {}), Commit()
        admissions_of(weight).note_step(commit, optimizer, own, internals.version(weight))
        commit.run()
        stop_watching(state)
