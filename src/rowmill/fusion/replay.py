"""Making a recorded call again, on the values of a new call of the model."""

import enum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rowmill.fusion import trees
from rowmill.fusion.recording import RecordedCall, Traced
from rowmill.fusion.refusal import UnsuitedError

PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device, np.number, enum.Enum)


class ValueCell:
    """Stands for a tensor in a stored call or result: its place in the list of a call's values."""

    def __init__(self, number: int) -> None:
        self.number = number


def filled(tree: Any, values: list[Any]) -> Any:
    return trees.replace(tree, ValueCell, lambda cell: values[cell.number])


class Replayed:
    """A recorded call that runs, as it is, before the graph."""

    def __init__(
        self, call: RecordedCall, cells: dict[Traced, ValueCell], measured: set[Traced]
    ) -> None:
        self.function, self._in_place = call.function, call.in_place
        self._grad_enabled = (
            None if call.grad_enabled == torch.is_grad_enabled() else call.grad_enabled
        )
        self.args, self.kwargs = trees.replace(call.arguments, Traced, cells.__getitem__)
        self.is_flat = not self.kwargs and all(
            isinstance(a, (ValueCell, *PLAIN)) for a in self.args
        )
        self.results = [cells[result].number for result in call.results]
        # A length that the model has read may depend on values, as that of `ids[mask]` does.
        self._shapes = [(cells[r].number, r.shape) for r in call.results if r in measured]

    def run(self, values: list[Any]) -> None:
        if self.is_flat:
            args, kwargs = [values[a.number] if type(a) is ValueCell else a for a in self.args], {}
        else:
            args, kwargs = filled((self.args, self.kwargs), values)
        if self._in_place:  # the graph may yet read the value from before
            args = [args[0].clone(), *args[1:]]
        if self._grad_enabled is None:
            result = self.function(*args, **kwargs)
        else:
            with torch.set_grad_enabled(self._grad_enabled):
                result = self.function(*args, **kwargs)
        result = args[0] if self._in_place else result
        tensors = [result] if type(result) is Tensor else trees.leaves(result, Tensor)
        if len(tensors) != len(self.results):
            raise UnsuitedError
        for number, tensor in zip(self.results, tensors, strict=False):
            values[number] = tensor
        for number, shape in self._shapes:
            if values[number].shape != shape:
                raise UnsuitedError
