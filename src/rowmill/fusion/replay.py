"""Making a recorded call again, on the values of a new call of the function."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor

from rowmill.fusion import trees
from rowmill.fusion.calls import RecordedCall, Traced
from rowmill.fusion.refusal import UnsuitedError
from rowmill.nn.access import TableModule
from rowmill.nn.interception import own_forward


class ValueCell:
    """Stands for a value in a stored call or result: its place in the list of a call's values."""

    def __init__(self, number: int) -> None:
        self.number = number


def filled(tree: Any, values: list[Any]) -> Any:
    return trees.replace(tree, ValueCell, lambda cell: values[cell.number])


class Cells:
    """Gives each value a place. A call's list of values is its arguments, and then `rest`."""

    def __init__(self, argument_count: int) -> None:
        self.rest: list[Tensor | None] = []
        self._first, self._numbers = argument_count, dict[Traced, int]()

    def number(self, value: Traced) -> int:
        if value.argument is not None:
            return value.argument
        if value not in self._numbers:
            self._numbers[value] = self._first + len(self.rest)
            self.rest.append(value.outside)
        return self._numbers[value]

    def numbers(self, values: Iterable[Traced]) -> list[int]:
        return list(map(self.number, values))

    def stored(self, tree: Any) -> Any:
        return trees.replace(tree, Traced, lambda value: ValueCell(self.number(value)))


class Step(Protocol):
    """A part of a trace, which reads some of a call's values and fills in others."""

    reads: list[int]
    results: list[int]
    has_effect: bool

    def run(self, values: list[Any]) -> None: ...


def _function_of(call: RecordedCall) -> Callable[..., Any]:
    if isinstance(call.function, TableModule):
        return own_forward(call.function)
    # A stretch's result need not have the strides that torch's own would have had.
    if call.function is Tensor.view and not trees.leaves(call.arguments, torch.dtype):
        return Tensor.view if call.arguments[1] else Tensor.reshape
    return call.function


class Replayed:
    """A recorded call that torch runs.

    Args:
        may_overwrite: nothing else needs the tensor that an in-place call overwrites.
    """

    def __init__(self, call: RecordedCall, cells: Cells, may_overwrite: bool = False) -> None:
        self.function, self._in_place = _function_of(call), call.in_place
        self.reads, self.results = cells.numbers(call.operands), cells.numbers(call.results)
        self.has_effect = call.has_effect or call.is_lookup or any(r.drawn for r in call.results)
        self.is_lookup, self.is_view = call.is_lookup, call.is_view
        self.is_ordered = call.is_ordered or (self.has_effect and not call.is_lookup)
        self.gives_number = any(not result.is_tensor for result in call.results)
        self.reads_values = call.name == "item"
        self._copies = call.in_place and not (call.is_ordered or may_overwrite)
        is_switched = call.grad_enabled != torch.is_grad_enabled()
        self._grad_enabled = call.grad_enabled if is_switched else None
        self._args, self._kwargs = cells.stored(call.arguments)
        self._places = [(n, a.number) for n, a in enumerate(self._args) if type(a) is ValueCell]
        self._is_flat = len(self._places) == len(self.reads)

    def arguments(self, values: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        if not self._is_flat:
            return filled((list(self._args), self._kwargs), values)
        args = list(self._args)
        for place, number in self._places:
            args[place] = values[number]
        return args, self._kwargs

    def run(self, values: list[Any]) -> None:
        args, kwargs = self.arguments(values)
        if self._copies:
            args[0] = args[0].clone()
        if self._grad_enabled is None:
            result = self.function(*args, **kwargs)
        else:
            with torch.set_grad_enabled(self._grad_enabled):
                result = self.function(*args, **kwargs)
        if self._in_place:
            result = args[0]
        if self.gives_number or type(result) is Tensor:
            values[self.results[0]] = result
            return
        tensors = trees.leaves(result, Tensor)
        if len(tensors) != len(self.results):
            raise UnsuitedError
        for number, tensor in zip(self.results, tensors, strict=True):
            values[number] = tensor


class SizeCheck:
    """Checks that a size which Python has seen, and which was taken to be fixed, really is."""

    has_effect = True

    def __init__(self, size: Traced, cells: Cells) -> None:
        self.reads, self.results, self._value = [cells.number(size)], list[int](), size.example

    def run(self, values: list[Any]) -> None:
        if values[self.reads[0]] != self._value:
            raise UnsuitedError
