"""An optimizer's settings and state, into a checkpoint and out of one.

State is stored under the names of the model's entries, a table at a time, so that it does not
depend on the order of parameters or on how tables are stacked.
"""

from typing import Any

import torch
from torch.optim import Optimizer

from rowmill.io.checkpoint import values
from rowmill.io.checkpoint.layout import Layout, Slot
from rowmill.io.checkpoint.model import check_names, read_rows
from rowmill.io.checkpoint.reader import Reader
from rowmill.io.tensorfile import Spec

State = dict[Any, Any]


def check_type(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer | None):
        raise TypeError(f"optimizer must be a torch Optimizer, not {type(optimizer).__name__}")


def describe(optimizer: Optimizer, layout: Layout, encoder: values.Encoder) -> dict[str, Any]:
    tiles = _tiles(optimizer, layout)
    packed = dict(optimizer.state_dict())
    packed_groups, packed_state = packed.pop("param_groups"), dict(packed.pop("state"))
    groups = []
    states: dict[str, Any] = {}
    for number, (group, saved) in enumerate(
        zip(optimizer.param_groups, packed_groups, strict=True)
    ):
        for param, index in zip(group["params"], saved["params"], strict=True):
            if state := packed_state.pop(index, None):
                states |= _describe_state(state, param, tiles[param], encoder)
        settings = {k: v for k, v in saved.items() if k not in ("params", "param_names")}
        groups.append(
            {
                "params": [key for param in group["params"] for key in tiles[param]],
                "settings": encoder.encode(settings, f"optimizer/group {number}"),
            }
        )
    rest = encoder.encode(packed | {"state": packed_state}, "optimizer/rest")
    return {"class": type(optimizer).__name__, "groups": groups, "state": states, "rest": rest}


def _describe_state(
    state: State, param: torch.Tensor, tiles: dict[str, Slot], encoder: values.Encoder
) -> dict[str, Any]:
    by_row = {field: value for field, value in state.items() if _is_by_row(field, value, param)}
    rest = {field: value for field, value in state.items() if field not in by_row}
    shared = encoder.encode(rest, f"optimizer/{next(iter(tiles))}")
    return {
        key: {
            "rows": {f: encoder.add(f"optimizer/{key}/{f}", slot.of(v)) for f, v in by_row.items()},
            "shared": shared,
        }
        for key, slot in tiles.items()
    }


def _is_by_row(field: Any, value: Any, param: torch.Tensor) -> bool:
    plain = (
        isinstance(field, str) and isinstance(value, torch.Tensor) and values.holds_memory(value)
    )
    return plain and value.dim() > 0 and value.shape[:1] == param.shape[:1]


def _tiles(optimizer: Optimizer, layout: Layout) -> dict[torch.Tensor, dict[str, Slot]]:
    """The named row ranges of each of the optimizer's parameters."""
    names = {holder: name for name, holder in layout.holders.items()}
    tiles = {}
    for param in (param for group in optimizer.param_groups for param in group["params"]):
        if param not in names:
            raise ValueError(
                f"the optimizer has a parameter ({Spec.of(param)}) that is not part of the model"
            )
        tiles[param] = layout.tiles(param) or {names[param]: Slot(param, 0, Spec.of(param).rows)}
    return tiles


class OptimizerLoad:
    """A load in two phases. Making this checks and allocates, and changes nothing."""

    def __init__(self, optimizer: Optimizer, layout: Layout, reader: Reader) -> None:
        self.optimizer, self.reader = optimizer, reader
        tiles = _tiles(optimizer, layout)
        self.saved = saved = reader.content["optimizer"]
        if saved is None:
            raise ValueError("it was saved without an optimizer")
        if saved["class"] != type(optimizer).__name__:
            raise ValueError(f"its optimizer is {saved['class']}, not {type(optimizer).__name__}")
        if len(saved["groups"]) != len(optimizer.param_groups):
            counts = f"{len(saved['groups'])} parameter groups, not {len(optimizer.param_groups)}"
            raise ValueError(f"its optimizer has {counts}")
        for number, group in enumerate(optimizer.param_groups):
            keys = [key for param in group["params"] for key in tiles[param]]
            check_names(f"parameter group {number}", saved["groups"][number]["params"], keys)
        self.settings = [self._decode(group["settings"]) for group in saved["groups"]]
        self.rest = self._decode(saved["rest"])
        self.reads: list[tuple[str, torch.Tensor]] = []
        self.states = {param: self._plan(param, tiles[param]) for param in tiles}

    def apply(self) -> None:
        for name, out in self.reads:
            read_rows(self.reader, name, out)
        numbers = {param: number for number, param in enumerate(self.states)}
        groups = [
            settings | {"params": [numbers[param] for param in group["params"]]}
            for settings, group in zip(self.settings, self.optimizer.param_groups, strict=True)
        ]
        states = {numbers[param]: state for param, state in self.states.items() if state}
        packed = {"param_groups": groups, "state": self.rest["state"] | states}
        self.optimizer.load_state_dict(self.rest | packed)
        # Torch has rounded all state to its parameter's type, which not all of it had.
        for param, state in self.states.items():
            for field, value in state.items():
                loaded = self.optimizer.state[param].get(field)
                if isinstance(value, torch.Tensor) and isinstance(loaded, torch.Tensor):
                    self.optimizer.state[param][field] = value.to(loaded.device)

    def _decode(self, value: Any) -> Any:
        return values.decode(value, self.reader.tensor)

    def _plan(self, param: torch.Tensor, tiles: dict[str, Slot]) -> State:
        """The parameter's state to be, whose tensors by row are yet to be read."""
        saved = {key: self.saved["state"].get(key, {"rows": {}, "shared": {}}) for key in tiles}
        first, *others = saved
        for key in others:
            if self._outline(saved[key]) != self._outline(saved[first]):
                raise ValueError(
                    f"{first} and {key} share a parameter now, but were saved with different "
                    "step counts or kinds of state"
                )
        state = self._decode(saved[first]["shared"])
        for field, name in saved[first]["rows"].items():
            spec = self.reader.spec(name).with_rows(len(param))
            state[field] = self._room(param, field, spec)
            self.reads += [(saved[k]["rows"][field], s.of(state[field])) for k, s in tiles.items()]
        return state

    def _room(self, param: torch.Tensor, field: str, spec: Spec) -> torch.Tensor:
        """The tensor that the optimizer has for this state already, or else zeros."""
        present = self.optimizer.state.get(param, {}).get(field)
        if _is_by_row(field, present, param) and Spec.of(present) == spec and not present.is_meta:
            return present
        device = "cpu" if param.is_meta else param.device
        return torch.zeros(spec.shape, dtype=spec.dtype, device=device)

    def _outline(self, saved: dict[str, Any]) -> tuple[Any, ...]:
        """What must agree between the tables of one parameter."""
        specs = {
            field: self.reader.spec(name).with_rows(0) for field, name in saved["rows"].items()
        }
        return specs, values.comparable(saved["shared"], self.reader.tensor)
