"""What a recording consists of: calls, and the values that pass between them."""

from collections.abc import Callable, Container, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from rowmill.fusion import trees
from rowmill.ops import internals


class Traced:
    """A tensor between two writes, or a number that may differ from call to call.

    It is an argument, or comes from `outside` the function, or is the result of a `call`.
    """

    argument: int | None = None  # its position among the function's arguments
    outside: Tensor | None = None  # a parameter, a buffer or a constant
    constant = False  # the function makes it, the same each time
    call: "RecordedCall | None" = None
    varies = False  # it depends on the arguments
    drawn = False  # it is random, although it does not depend on the arguments
    is_table = False  # it is the weight of a lookup
    axis: int | None = None  # of an argument: the dimension that is taken to be the batch
    sized_by: frozenset[int] = frozenset()  # the arguments whose lengths decide its shape
    sized_by_values = False  # its shape, or the number itself, depends on what a tensor holds

    def __init__(self, example: Any) -> None:
        self.example, self.is_tensor = example, isinstance(example, Tensor)
        self.shape: tuple[int, ...] = tuple(example.shape) if self.is_tensor else ()
        self.dtype: torch.dtype | None = example.dtype if self.is_tensor else None
        self.requires_grad: bool = self.is_tensor and example.requires_grad
        self.memory: Hashable = memory_of(example) if self.is_tensor else id(self)


def memory_of(tensor: Tensor) -> int:
    """Return a number that only the views of this tensor share with it."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return id(tensor)
    return internals.storage_id(tensor.untyped_storage())


def may_overlap(first: Tensor, second: Tensor) -> bool:
    """Return False for views of one tensor that have other parts of each of its rows."""
    if not (first.dim() and second.dim() and first.dtype == second.dtype):
        return True
    row = first.stride(0)
    if (len(first), row) != (len(second), second.stride(0)) or not row:
        return True
    marks = torch.zeros(row, dtype=torch.bool, device="cpu")
    try:
        own, other = (
            marks.as_strided(view.shape[1:], view.stride()[1:], view.storage_offset())
            for view in (first, second)
        )
    except RuntimeError:  # one does not start in the first row, or goes past its end
        return True
    own.fill_(True)
    return bool(other.any())


class RecordedCall:
    """One call. Its `arguments` are `(args, kwargs)`, with a `Traced` for each tensor."""

    where = ""
    is_lookup = False
    in_place = False  # its result is its first argument, which it has overwritten
    has_effect = False  # it must run even if nothing reads its results
    is_ordered = False  # torch must run it as written, and in its turn
    is_view = False  # its results share an operand's memory, and it writes nothing

    def __init__(self, function: Callable[..., Any], name: str, arguments: Any) -> None:
        self.function, self.name, self.arguments = function, name, arguments
        self.operands: list[Traced] = trees.leaves(arguments, Traced)
        self.results: list[Traced] = []
        self.written: list[Traced] = []  # the operands that it overwrites
        self.after: list[RecordedCall] = []  # calls that must come first, besides its operands'
        self.grad_enabled = torch.is_grad_enabled()

    def add_result(self, example: Any) -> Traced:
        result = Traced(example)
        result.varies = any(operand.varies for operand in self.operands)
        result.sized_by = frozenset().union(*(operand.sized_by for operand in self.operands))
        result.sized_by_values = any(operand.sized_by_values for operand in self.operands)
        self.adopt(result)
        return result

    def adopt(self, value: Traced) -> None:
        """Become the call that makes a value."""
        value.call = self
        self.results.append(value)


def origins(values: Iterable[Traced], known: Container[Traced] = ()) -> set[Traced]:
    """Return these values and all that they come from, without going past the `known` ones."""
    found, waiting = set(), list(values)
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            if value.call is not None and value not in known:
                waiting += value.call.operands
    return found


def gradient_ends(output: Traced, known: Container[Traced]) -> list[Traced]:
    """Return those of the `known` values that torch's backward pass from this one comes to."""
    found, waiting = set(), [output]
    while waiting:
        value = waiting.pop()
        if value.requires_grad and value not in found:
            found.add(value)
            if (call := value.call) is not None and value not in known:
                only_measures_others = call.name == "to" or call.name.endswith("_as")
                waiting += call.operands[:1] if only_measures_others else call.operands
    return [value for value in found if value in known]


def sizes_behind(number: Traced) -> list[Traced]:
    """Return the sizes of tensors from which a number is computed."""
    call = number.call
    if call is None or call.name == "size":
        return [] if call is None else [number]
    return [size for operand in call.operands for size in sizes_behind(operand)]


def measured_by(size: Traced) -> tuple[Traced, int]:
    """Return the tensor and its dimension that have this size."""
    assert size.call is not None
    return size.call.arguments[0]


def is_known_early(number: Traced) -> bool:
    """Return whether a number follows from the arguments and their sizes alone."""
    if number.sized_by_values:
        return False
    return all(measured_by(size)[0].call is None for size in sizes_behind(number))
