"""The one owner of what lookups, optimizers and savers need to know of a weight.

It is kept beside the tensor rather than on it, so that a parameter stays an ordinary parameter.
"""

import contextlib
import contextvars
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import TypeVar

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from rowmill.ops import internals
from rowmill.ops.layout import StackLayout
from rowmill.ops.state import guard, storages, tripwire
from rowmill.ops.state.admissions import Admissions
from rowmill.ops.state.commit import Commit
from rowmill.ops.state.decay import PendingDecay, new_stamps

Result = TypeVar("Result")

_NOTICEABLE_BYTES = 4 << 20  # writing a smaller table at every step is not worth a warning

# Held while decay is settled, or added to by a step. A fork waits, so that no child inherits it.
decay_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=decay_lock.acquire,
        after_in_parent=decay_lock.release,
        after_in_child=decay_lock.release,
    )


class TableState:
    """This is the state of one parameter. Only tables use more of it than `optimizers`."""

    settle_count = 0  # how often any table has begun to be settled in this process

    def __init__(self, weight: Tensor) -> None:
        self._weight = weakref.ref(weight)
        self.optimizers = weakref.WeakSet[Optimizer]()  # the rowmill ones that own it
        self.replicas = weakref.WeakSet[Module]()  # DDP wrappers that reduce it
        self.is_table = False  # a rowmill module holds it, and its lookups apply pending decay
        self.stack: StackLayout | None = None  # names its tables in messages
        self.admissions: Admissions | None = None  # once raw keys have trained it
        self.decay: PendingDecay | None = None
        self._aliases: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._lasting = self._warned = False

    def follow(self, alias: Tensor) -> None:
        """Guard a tensor too whenever decay is pending, for as long as it shares the memory.

        It must have been made while nothing was pending, or guard itself.
        """
        with internals.ignoring_subclasses():
            weight = self._weight()
            if weight is not None and weight.is_cpu and alias.is_cpu:
                base = internals.view_base(alias)
                for tensor in storages.sharing(weight, [alias] if base is None else [alias, base]):
                    self._aliases[id(tensor)] = tensor

    def _known_tensors(self, weight: Tensor) -> list[Tensor]:
        with internals.ignoring_subclasses():
            others = [alias for alias in list(self._aliases.values()) if alias is not weight]
            return [weight, *storages.sharing(weight, others)]

    def aliases_within(self, rows: Tensor) -> list[Tensor]:
        """Return the plain tensors that are being followed and lie in these rows of a settled
        weight.
        """
        return [
            alias
            for alias in list(self._aliases.values())
            if type(alias) is Tensor
            and not alias.requires_grad
            and 0 <= alias.data_ptr() - rows.data_ptr() <= rows.nbytes - alias.nbytes
        ]

    def can_defer(self) -> bool:
        """Return whether decay may stay pending: whether all that can read the rows would be
        guarded.
        """
        weight = self._weight()
        if self.decay is not None:
            return self._lasting
        if weight is None or not self.is_table or type(weight) not in guard.GUARDED:
            return False
        if not internals.HAS_SPARE_KEY:
            return False
        if weight.is_cpu and weight.is_shared():  # other processes know nothing of our stamps
            return False
        with internals.ignoring_subclasses():
            if not storages.has_other_users(self._known_tensors(weight)):
                return True
        if weight.nbytes >= _NOTICEABLE_BYTES and not self._warned:
            self._warned = True
            warnings.warn(
                f"another tensor or array shares the memory of a table of {list(weight.shape)}, so "
                "exact decay writes every row at every step; delete or clone that one for speed",
                stacklevel=2,
            )
        return False

    def new_decay(
        self, stamps: Tensor | None = None, product: float = 1.0, seed: int | None = None
    ) -> PendingDecay:
        """Return pending decay on the weight's rows as they are, which `plan_decay` can put in
        force.
        """
        weight = self._weight()
        assert weight is not None
        stamps = new_stamps(weight, product) if stamps is None else stamps
        return PendingDecay(weight.data, stamps, product, seed)

    def plan_decay(self, commit: Commit, decay: PendingDecay, lasting: bool) -> None:
        """Have `decay` pending, and the weight guarded, once `commit` has run.

        That must run with subclasses ignored. Unless the decay is `lasting`, the caller settles it
        straight afterwards.
        """
        weight = self._weight()
        assert weight is not None
        if lasting:
            tripwire.install(_settle_sharing)
            tripwire.wrap_dlpack()
        with internals.ignoring_subclasses():
            for tensor in self._known_tensors(weight):
                if lasting and tensor.is_cpu:
                    commit.note(internals.set_data, tensor, tripwire.wired(tensor))
                if type(tensor) in guard.GUARDED:
                    commit.update(tensor, **{guard.OWNER: self})
                    commit.note(setattr, tensor, "__class__", guard.GUARDED[type(tensor)])
        commit.update(self, decay=decay, _lasting=lasting)

    def resume_decay(
        self, stamps: Tensor, product: float, seed: int | None = None, unshared: bool = False
    ) -> None:
        """Take the weight's rows for stored values with this decay pending, as after loading.

        `unshared` vouches that the caller alone has other tensors on the weight's memory.
        """
        weight, commit = self._weight(), Commit()
        assert weight is not None
        is_private = unshared and not weight.is_shared()
        lasting = (is_private and internals.HAS_SPARE_KEY) or self.can_defer()
        self.plan_decay(commit, self.new_decay(stamps, product, seed), lasting)
        with internals.ignoring_subclasses():
            commit.run()
        if not lasting:
            self.settle()

    def settle(self) -> None:
        """Write any pending decay into the rows. No true value changes, so autograd is not told."""
        if self.decay is None:
            return
        # A tracer must not see these writes.
        traced = internals.dispatch_modes()
        unseen = internals.ignoring_dispatch_modes if traced else contextlib.nullcontext
        with decay_lock, internals.ignoring_torch_functions(), internals.ignoring_transforms():
            if (decay := self.decay) is not None:
                TableState.settle_count += 1
                with unseen():
                    decay.write_out()
                    self.discard_decay()

    def discard_decay(self) -> None:
        """Take the stored rows for the true ones, as when all are about to be overwritten."""
        if (decay := self.decay) is None:
            return
        commit, weight = Commit(), self._weight()
        with internals.ignoring_subclasses():
            aliases = storages.sharing(decay.stored, list(self._aliases.values()))
            for tensor in aliases if weight is None else [weight, *aliases]:
                if internals.has_spare_key(tensor):
                    commit.note(internals.set_data, tensor, tripwire.unwired(tensor))
                if type(tensor) in guard.ORDINARY:
                    commit.note(setattr, tensor, "__class__", guard.ORDINARY[type(tensor)])
                    commit.note(vars(tensor).pop, guard.OWNER, None)
            commit.update(self, decay=None)
            commit.run()

    def weight_behind(self, alias: Tensor) -> Tensor | None:
        """Return the weight, if `alias` is all of it."""
        with internals.ignoring_subclasses():
            weight = self._weight()
            if weight is None or weight.shape != alias.shape:
                return None
            return weight if storages.sharing(weight, [alias]) else None


_states: dict[int, TableState] = {}
_gives_stored_rows = contextvars.ContextVar("gives_stored_rows", default=False)


def find_state(weight: Tensor) -> TableState | None:
    return _states.get(id(weight))


def state_of(weight: Tensor) -> TableState:
    state = _states.get(id(weight))
    if state is None:
        state = _states.setdefault(id(weight), TableState(weight))
        weakref.finalize(weight, _states.pop, id(weight), None)
    return state


def pending_decay(weight: Tensor) -> PendingDecay | None:
    state = _states.get(id(weight))
    return None if state is None else state.decay


def stored_rows(weight: Tensor) -> Tensor:
    """Return the weight as it lies in memory, to be read without settling it."""
    state = _states.get(id(weight))
    return weight if state is None or (decay := state.decay) is None else decay.stored


def true_values(weight: Tensor) -> Tensor:
    """Return the weight itself if nothing is pending; otherwise a decayed copy.

    Nothing is settled.
    """
    decay = pending_decay(weight)
    return weight if decay is None else decay.true_values()


@contextlib.contextmanager
def giving_stored_rows() -> Iterator[None]:
    """Within this, a `state_dict` has plain views of `stored_rows`, and settles nothing."""
    token = _gives_stored_rows.set(True)
    try:
        yield
    finally:
        _gives_stored_rows.reset(token)


def gives_stored_rows() -> bool:
    return _gives_stored_rows.get()


def admissions_of(weight: Tensor) -> Admissions:
    state, rows = state_of(weight), stored_rows(weight).shape[0]
    if state.admissions is None or len(state.admissions.admitted) != rows:
        state.admissions = Admissions(rows)
    return state.admissions


def decaying_states() -> list[TableState]:
    return [state for state in list(_states.values()) if state.decay is not None]


def _settle_sharing(tensor: Tensor) -> None:
    own = vars(tensor).get(guard.OWNER)  # which outlives its weight
    for state in decaying_states() if own is None else [own]:
        if (decay := state.decay) is not None and storages.sharing(decay.stored, [tensor]):
            state.settle()


def settle_shaped(shape: tuple[int, ...]) -> None:
    """Settle every table of this shape. Only that connects a tracer's stand-in with its weight."""
    for state in decaying_states():
        if (decay := state.decay) is not None and decay.stored.shape == shape:
            state.settle()


def retry_if_settled(read: Callable[..., Result], *arguments: object) -> Result:
    """Run a reader of stored rows and stamps, again if another thread settled meanwhile."""
    while True:
        with decay_lock:
            before = TableState.settle_count
        result = read(*arguments)
        if TableState.settle_count == before:
            return result
