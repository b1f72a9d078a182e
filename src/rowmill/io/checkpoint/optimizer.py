"""An optimizer's settings and state, into a checkpoint and out of one.

State is stored under the names of the model's entries, a table at a time, so that it does not
depend on the order of parameters or on how tables are stacked.
"""

from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from rowmill.io.checkpoint import values
from rowmill.io.checkpoint.layout import ModelLayout, Slot
from rowmill.io.checkpoint.model import ModelLoad, check_names
from rowmill.io.jsontext import Json, JsonObject
from rowmill.io.tensorfile import Spec
from rowmill.optim import RowOptimizer
from rowmill.optim.engine.options import Group

State = dict[Any, Any]


class _StateRead(NamedTuple):
    """These are one table's rows of one state tensor, which are yet to be read."""

    name: str | None  # of the stored tensor; None if the table had no such state
    slot: Slot
    out: torch.Tensor


def check_type(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer | None):
        raise TypeError(f"optimizer must be a torch Optimizer, not {type(optimizer).__name__}")


def describe(optimizer: Optimizer, layout: ModelLayout, encoder: values.Encoder) -> JsonObject:
    covering = _slots_by_parameter(optimizer, layout)
    packed = _state_dict(optimizer)
    packed_groups, packed_state = packed.pop("param_groups"), dict(packed.pop("state"))
    groups = []
    states: JsonObject = {}
    for number, (group, saved) in enumerate(
        zip(optimizer.param_groups, packed_groups, strict=True)
    ):
        for param, index in zip(group["params"], saved["params"], strict=True):
            if state := packed_state.pop(index, None):
                if layout.communicator is not None:
                    state = _as_on_all_ranks(state, optimizer, param, group, covering[param])
                states |= _describe_state(state, param, covering[param], encoder)
        settings = {k: v for k, v in saved.items() if k not in ("params", "param_names")}
        groups.append(
            {
                "params": [key for param in group["params"] for key in covering[param]],
                "settings": encoder.encode(settings, f"optimizer/group {number}"),
            }
        )
    rest = encoder.encode(packed | {"state": packed_state}, "optimizer/rest")
    return {"class": type(optimizer).__name__, "groups": groups, "state": states, "rest": rest}


def _state_dict(optimizer: Optimizer) -> StateDict:
    """Return the optimizer's `state_dict`, without the copies of state that rowmill's make."""
    if not isinstance(optimizer, RowOptimizer):
        return dict(optimizer.state_dict())
    stateless = object.__new__(type(optimizer))
    vars(stateless).update(vars(optimizer), state={})
    params = (param for group in optimizer.param_groups for param in group["params"])
    return stateless.state_dict() | {"state": dict(enumerate(map(optimizer.state.get, params)))}


def _as_on_all_ranks(
    state: State,
    optimizer: Optimizer,
    param: torch.Tensor,
    group: Group,
    covering: dict[str, Slot],
) -> State:
    """A rank whose rows have had no gradient yet lacks state that the others have."""
    if not (partial := [key for key, slot in covering.items() if slot.is_sharded]):
        return state
    if isinstance(optimizer, RowOptimizer):
        return optimizer._allocate_state(param, group) | state
    for field, value in state.items():
        if isinstance(value, torch.Tensor) and value.dim() and not _is_by_row(field, value, param):
            raise TypeError(
                f"cannot save {type(optimizer).__name__}'s {field!r} of {partial[0]}, which is "
                "sharded, since it is not a dense tensor by row; use one of rm.optim"
            )
    return state


def _describe_state(
    state: State, param: torch.Tensor, covering: dict[str, Slot], encoder: values.Encoder
) -> JsonObject:
    by_row = {field: value for field, value in state.items() if _is_by_row(field, value, param)}
    rest = {field: value for field, value in state.items() if field not in by_row}
    shared = encoder.encode(rest, f"optimizer/{next(iter(covering))}")
    return {
        key: {
            "rows": {
                field: slot.store(encoder, f"optimizer/{key}/{field}", value, mapped=False)
                for field, value in by_row.items()
            },
            "shared": shared,
        }
        for key, slot in covering.items()
    }


def _is_by_row(field: object, value: object, param: torch.Tensor) -> bool:
    if not isinstance(field, str) or not isinstance(value, torch.Tensor):
        return False
    return values.holds_memory(value) and value.dim() > 0 and value.shape[:1] == param.shape[:1]


def _slots_by_parameter(
    optimizer: Optimizer, layout: ModelLayout
) -> dict[torch.Tensor, dict[str, Slot]]:
    """Return the named row ranges of each of the optimizer's parameters."""
    names = {holder: name for name, holder in layout.holders.items()}
    covering = {}
    for param in (param for group in optimizer.param_groups for param in group["params"]):
        if param not in names:
            raise ValueError(
                f"the optimizer has a parameter ({Spec.of(param)}) that is not part of the model"
            )
        covering[param] = layout.covering_slots(param) or {
            names[param]: Slot(param, 0, Spec.of(param).rows)
        }
    return covering


class OptimizerLoad:
    """This loads an optimizer. Making it checks and allocates, and `apply` changes it."""

    def __init__(self, optimizer: Optimizer, model: ModelLoad) -> None:
        self.optimizer, self.model, self.reader = optimizer, model, model.reader
        covering = _slots_by_parameter(optimizer, model.layout)
        self.saved = saved = self.reader.content["optimizer"]
        if saved is None:
            raise ValueError("it was saved without an optimizer")
        if saved["class"] != type(optimizer).__name__:
            raise ValueError(f"its optimizer is {saved['class']}, not {type(optimizer).__name__}")
        if len(saved["groups"]) != len(optimizer.param_groups):
            counts = f"{len(saved['groups'])} parameter groups, not {len(optimizer.param_groups)}"
            raise ValueError(f"its optimizer has {counts}")
        for number, group in enumerate(optimizer.param_groups):
            keys = [key for param in group["params"] for key in covering[param]]
            check_names(f"parameter group {number}", saved["groups"][number]["params"], keys)
        self.settings = [self._decode(group["settings"]) for group in saved["groups"]]
        self.rest = self._decode(saved["rest"])
        self.reads: list[_StateRead] = []
        self.states = {
            param: self._plan(param, covering[param], group | settings)
            for group, settings in zip(optimizer.param_groups, self.settings, strict=True)
            for param in group["params"]
        }

    def apply(self) -> None:
        ours = isinstance(self.optimizer, RowOptimizer)
        for name, slot, out in self.reads:
            count = 0 if name is None else self.model.rows.read(name, slot, out)
            if ours:  # New rows start afresh, or their state could date from a later step.
                out[count:].zero_()
        numbers = {param: number for number, param in enumerate(self.states)}
        groups = [
            settings | {"params": [numbers[param] for param in group["params"]]}
            for settings, group in zip(self.settings, self.optimizer.param_groups, strict=True)
        ]
        states = {param: state for param, state in self.states.items() if state}
        # Rowmill's optimizers would copy the state that they are given.
        given = self.rest["state"] | {numbers[p]: s for p, s in states.items() if not ours}
        self.optimizer.load_state_dict(self.rest | {"param_groups": groups, "state": given})
        for param, state in states.items():
            self._install(param, state)

    def _install(self, param: torch.Tensor, state: State) -> None:
        """Put state in place, also where torch has rounded it to its parameter's type."""
        loaded = self.optimizer.state[param]
        for field, value in state.items():
            if isinstance(value, torch.Tensor) and isinstance(loaded.get(field), torch.Tensor):
                loaded[field] = value.to(loaded[field].device)
            else:
                loaded.setdefault(field, value)

    def _decode(self, value: Json) -> Any:
        return values.decode(value, self.reader.tensor)

    def _plan(self, param: torch.Tensor, covering: dict[str, Slot], group: Group) -> State:
        """Return the state that the parameter will have. Its tensors by row are read later."""
        saved = {key: self.saved["state"][key] for key in covering if key in self.saved["state"]}
        state, fresh = self._shared(saved), self._fresh(param, group)
        names: dict[str, dict[str, str]] = {}
        for key, entry in saved.items():
            for field, name in entry["rows"].items():
                names.setdefault(field, {})[key] = name
        for field, by_table in names.items():
            specs = {self.reader.spec(name).with_rows(len(param)) for name in by_table.values()}
            long = (self.reader.spec(n).rows > covering[k].whole.rows for k, n in by_table.items())
            if len(specs) != 1 or any(long):
                raise ValueError(f"the state {field!r} of {min(by_table)} has another shape")
            state[field] = room = self._destination(param, field, specs.pop(), fresh)
            self.reads += [
                _StateRead(by_table.get(k), slot, slot.of(room)) for k, slot in covering.items()
            ]
        return state

    def _shared(self, saved: JsonObject) -> State:
        """Return the state that belongs to a whole parameter, on which its tables must agree."""
        if not saved:
            return {}
        first, *others = saved
        for key in others:
            pair = saved[first]["shared"], saved[key]["shared"]
            if not values.same(*pair, self.reader.tensor):
                raise ValueError(
                    f"{first} and {key} share a parameter now, but were saved with different step "
                    "counts; stack them as before, or load without the optimizer"
                )
        return self._decode(saved[first]["shared"])

    def _fresh(self, param: torch.Tensor, group: Group) -> State:
        """Rowmill's optimizers lay out their own state. It takes no memory unless it is used."""
        if not isinstance(self.optimizer, RowOptimizer):
            return {}
        self.optimizer._check(group)
        return self.optimizer._allocate_state(self.model.memory_of(param), group)

    def _destination(
        self, param: torch.Tensor, field: str, spec: Spec, fresh: State
    ) -> torch.Tensor:
        """Return the tensor that the optimizer has for this state already, or else zeros."""
        for state in (self.optimizer.state.get(param, {}), fresh):
            room = state.get(field)
            if room is None or not _is_by_row(field, room, param):
                continue
            if Spec.of(room) == spec and not room.is_meta:
                return room
        return self.model.memory_of(param).new_zeros(spec.shape, dtype=spec.dtype)
