"""Python values as JSON, with their tensors set aside. Nothing is pickled.

What JSON lacks is an object with one key, which begins with `$` and names the type.
"""

import base64
import collections
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from rowmill.io.checkpoint.writer import TensorPiece
from rowmill.io.jsontext import Json
from rowmill.io.tensorfile import DTYPE_NAMES, DTYPES, Spec

_COLLECTIONS = {"$tuple": tuple, "$set": set}


class Encoder:
    """This collects the tensors of all the values that it encodes, as `pieces`."""

    def __init__(self) -> None:
        self.pieces: dict[str, TensorPiece] = {}

    def add(
        self,
        name: str,
        tensor: torch.Tensor,
        *,
        origin: int | None = None,
        first: int = 0,
        total: int = 0,
        sharded: bool = False,
    ) -> str:
        """Set a tensor aside, and return the name that it will be stored under.

        With `total`, it holds only the rows from `first` on, of a tensor that has `total` rows.
        `origin` and `sharded` are as in `TensorPiece`.
        """
        _check_storable(name, tensor)
        name = name.encode("utf-8", "backslashreplace").decode()
        while name in self.pieces:
            name += "'"
        tensor = tensor.detach().resolve_conj().resolve_neg()
        spec = Spec.of(tensor).with_rows(total) if total else Spec.of(tensor)
        self.pieces[name] = TensorPiece(
            name, spec, tensor, start=first, origin=origin, sharded=sharded
        )
        return name

    def encode(self, value: object, where: str) -> Json:
        """`where` names the value in errors, and its tensors in the files."""
        if isinstance(value, np.bool_ | np.integer | np.floating):
            value = float(value) if isinstance(value, np.floating) else value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"$float": repr(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list | tuple | set):
            items = [self.encode(item, f"{where}/{i}") for i, item in enumerate(value)]
            tag = next((tag for tag, kind in _COLLECTIONS.items() if isinstance(value, kind)), None)
            return {tag: items} if tag else items
        if isinstance(value, Mapping):
            return self._mapping(value, where)
        if isinstance(value, torch.Tensor):
            return self._tensor(value, where)
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            native = value.astype(value.dtype.newbyteorder("="), order="C")
            return {"$array": self.add(where, torch.from_numpy(native))}
        if isinstance(value, bytes):
            return {"$bytes": base64.b64encode(value).decode()}
        if isinstance(value, torch.dtype) and value in DTYPE_NAMES:
            return {"$dtype": DTYPE_NAMES[value]}
        raise TypeError(
            f"cannot save {where}, a {type(value).__name__}: a checkpoint holds numbers, strings, "
            "bytes, tensors, numeric arrays, and lists, tuples, sets and dicts of them"
        )

    def _mapping(self, value: Mapping[object, object], where: str) -> Json:
        items = {key: self.encode(item, f"{where}/{key}") for key, item in value.items()}
        counter = isinstance(value, collections.Counter)  # MultiStepLR's state has one.
        if not counter and all(isinstance(key, str) and key[:1] != "$" for key in items):
            return items
        pairs = [[self.encode(key, f"{where}/key"), item] for key, item in items.items()]
        return {"$counter" if counter else "$dict": pairs}

    def _tensor(self, tensor: torch.Tensor, where: str) -> Json:
        if not tensor.is_sparse:
            return {"$tensor": self.add(where, tensor)}
        # Torch's SGD keeps its momentum so. Coalescing it would change the order of later sums.
        fields = [tensor._indices(), tensor._values(), list(tensor.shape), tensor.is_coalesced()]
        return {"$sparse": self.encode(fields, where)}


def decode(value: Json, tensor: Callable[[str], torch.Tensor]) -> Any:
    """Return the value that was encoded. `tensor` fetches a stored tensor by its name."""
    if not isinstance(value, list | dict):
        return value
    items = {}  # A comprehension would take a second frame of the stack for each level.
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        items[key] = decode(item, tensor)
    if isinstance(value, list):
        return list(items.values())
    tag = next(iter(items), "")
    if tag[:1] != "$":
        return items
    builders: dict[str, Callable[[Json], object]] = {
        **_COLLECTIONS,
        "$float": float,
        "$dict": dict,
        "$counter": lambda pairs: collections.Counter(dict(pairs)),
        "$bytes": base64.b64decode,
        "$dtype": DTYPES.__getitem__,
        "$tensor": tensor,
        "$array": lambda name: tensor(name).numpy(),
        "$sparse": lambda fields: _sparse(*fields),
    }
    return builders[tag](items[tag])


def same(first: Json, second: Json, tensor: Callable[[str], torch.Tensor]) -> bool:
    """Return whether two encoded values are equal, whatever their tensors are called."""

    def contents(value: Json) -> object:
        if isinstance(value, list):
            return [contents(item) for item in value]
        if not isinstance(value, dict):
            return value
        if name := value.get("$tensor", value.get("$array")):
            return tensor(name).tolist()
        return {key: contents(item) for key, item in value.items()}

    return first == second or contents(first) == contents(second)


def tensor_name(value: Json) -> str | None:
    """Return the stored tensor that an encoded value stands for, if it is one."""
    return value.get("$tensor") if isinstance(value, dict) else None


def _sparse(
    indices: torch.Tensor, values: torch.Tensor, shape: list[int], coalesced: bool
) -> torch.Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, is_coalesced=coalesced, check_invariants=True
    )


def holds_memory(tensor: torch.Tensor) -> bool:
    """Return whether the tensor is plain strided memory, and no wrapper that acts as such."""
    plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return plain and tensor.layout == torch.strided and not tensor.is_nested


def _check_storable(name: str, tensor: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise ValueError(f"cannot save {name}: it has no values yet")
    if not holds_memory(tensor) or tensor.dtype not in DTYPE_NAMES:
        kind = f"{type(tensor).__name__} of {tensor.dtype}, {tensor.layout}"
        raise TypeError(f"cannot save {name}: safetensors cannot hold a {kind}")
