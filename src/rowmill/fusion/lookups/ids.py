"""Following ids back through the slices, casts and joins that cut them out of a model's input."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rowmill.fusion import trees
from rowmill.fusion.calls import RecordedCall, Traced
from rowmill.fusion.operations.views import JOINS
from rowmill.ops.lookup.joined import ID_DTYPES

CASTS = {"long", "int", "float", "to", "type", "cpu", "contiguous", "clone", "detach"}
MOVES = {
    *("getitem", "select", "narrow", "unbind", "split", "split_with_sizes", "chunk"),
    *("unsqueeze", "squeeze", "view", "reshape", "flatten"),
    *JOINS,
}
_SOURCE_SHIFT, _SAMPLE_SHIFT = 32, 56


class Element(NamedTuple):
    """One value of each sample in a tensor, by its position among the sample's flattened values."""

    source: Traced
    position: int


def _keeps_ids(call: RecordedCall, result: Traced) -> bool:
    """Return whether a cast gives every id that the joined lookup accepts as that reads it."""
    (operand,) = call.operands
    narrows = operand.dtype == torch.int64 and result.dtype == torch.int32
    is_integer = result.dtype in (torch.int64, torch.int32)
    return result.example.is_cpu and (result.dtype == operand.dtype or (is_integer and not narrows))


def _may_mix_values(call: RecordedCall) -> bool:
    """Return whether a call might do what small batches of codes would not show.

    It might promote a type, index by a tensor's values, or cut large batches as `x[:100]` does.
    """
    if len({value.dtype for value in (*call.operands, *call.results)}) > 1:
        return True
    if len(call.operands) > 1 and call.name not in JOINS:
        return True
    if call.name != "getitem":
        return "split" in call.name and len(call.results) == 1
    index = call.arguments[0][1]
    index = index if isinstance(index, tuple) else (index,)
    if index and index[0] is Ellipsis:
        return sum(part is not None for part in index[1:]) >= len(call.operands[0].shape)
    return not (index and isinstance(index[0], slice) and index[0] == slice(None))


class IdTracer:
    """Finds where each of a sample's ids comes from.

    A *code* stands for an `Element`. Torch runs each call itself on tensors of codes, and its
    result says where every value goes, and whether each sample keeps to its own.
    """

    def __init__(self) -> None:
        self._sources: list[Traced] = []
        self._codes: dict[Traced, Tensor] = {}  # of one sample
        self._followed: set[RecordedCall] = set()

    def elements(self, ids: Traced) -> list[Element]:
        """Return the origin of each of a sample's ids, in their flattened order."""
        pairs = (divmod(code, 1 << _SOURCE_SHIFT) for code in self._of(ids).flatten().tolist())
        return [Element(self._sources[number], position) for number, position in pairs]

    def _of(self, value: Traced) -> Tensor:
        if value.call is not None and value.call not in self._followed:
            self._followed.add(value.call)
            self._follow(value.call)
        if value not in self._codes:
            positions = torch.arange(math.prod(value.shape[1:]), device="cpu").view(value.shape[1:])
            self._codes[value] = positions + (len(self._sources) << _SOURCE_SHIFT)
            self._sources.append(value)
        return self._codes[value]

    def _follow(self, call: RecordedCall) -> None:
        values = [*call.operands, *call.results]
        if call.in_place or call.is_ordered or call.after or not call.operands:
            return
        if not all(v.is_tensor and v.shape and v.dtype in ID_DTYPES for v in values):
            return
        if len({value.shape[0] for value in values}) > 1:
            return
        if call.name in CASTS and len(values) == 2:
            if call.operands[0].example.is_cpu and _keeps_ids(call, call.results[0]):
                self._codes[call.results[0]] = self._of(call.operands[0])
        elif call.name in MOVES and not _may_mix_values(call):
            alone, in_batch = self._moved(call, 1), self._moved(call, 3)
            if alone is not None and in_batch is not None:
                self._codes.update(zip(call.results, in_batch, strict=True))

    def _moved(self, call: RecordedCall, batch: int) -> list[Tensor] | None:
        """Return the results' codes, if the call treats each sample of such a batch alike."""
        samples = torch.arange(batch, device="cpu") << _SAMPLE_SHIFT

        def in_batch(codes: Tensor) -> Tensor:
            return samples.view(-1, *[1] * codes.dim()) + codes

        args, kwargs = trees.replace(call.arguments, Traced, lambda v: in_batch(self._of(v)))
        try:
            results = trees.leaves(call.function(*args, **kwargs), Tensor)
        except (RuntimeError, IndexError):  # it names the size of the recorded batch
            return None
        shapes = [(batch, *value.shape[1:]) for value in call.results]
        if [result.shape for result in results] != shapes:
            return None
        if not all(torch.equal(result, in_batch(result[0])) for result in results):
            return None
        return [result[0] for result in results]
