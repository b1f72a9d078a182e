"""Turning recorded calls into the graph of one stretch."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowmill.fusion import axes, graph, trees
from rowmill.fusion.calls import RecordedCall, Traced, is_known_early, origins
from rowmill.fusion.graph import Given, Scalar
from rowmill.fusion.operations import CATALOGUE, views
from rowmill.fusion.operations.views import BatchMultiple, Placed
from rowmill.fusion.refusal import UnfusableError

FILLS = {"zeros": 0, "new_zeros": 0, "ones": 1, "new_ones": 1, "full": None, "new_full": None}
COMPARISONS = {
    *("eq", "ne", "lt", "le", "gt", "ge", "less", "greater", "less_equal", "greater_equal"),
    *("not_equal", "bool"),
}
_ARITHMETIC = {"add", "radd", "sub", "rsub", "mul", "rmul", "div", "truediv", "rdiv", "rtruediv"}
_MOST_PARTLY_READ = 1 << 20  # numbers in a parameter; each part of a batch sums a gradient of all
_EXACT_IN_FLOATS = 1 << 24

Key = tuple[Traced, int | None]  # a value, and the dimension that has its samples, if any


class BatchPlace(NamedTuple):
    """The batch that a tensor belongs to, and its dimension that has the samples, if any."""

    batch: int
    axis: int | None


class OperandAxes(NamedTuple):
    """A way to lower a call: the batch, and the dimension that has the samples in each operand."""

    batch: int
    axes: Mapping[Traced, int | None]


class Needs(NamedTuple):
    """All that some values of a stretch depend on."""

    calls: set[RecordedCall]
    givens: list[Key]
    counts: dict[Traced, int | BatchMultiple]  # numbers that must be checked in each call
    indices: list[Tensor]  # tensors whose values are part of the graph
    any_batch: bool


def is_number_call(call: RecordedCall) -> bool:
    return call.name in ("size", "arithmetic")


def source_of(value: Traced) -> Traced:
    """Return the value of which this is a view, or else itself."""
    while value.call is not None and value.call.is_view:
        value = next(own for own in value.call.operands if own.memory == value.memory)
    return value


def _is_small(value: Any) -> bool:
    if isinstance(value, Traced):
        return value.constant and bool((value.example.abs() < _EXACT_IN_FLOATS).all())
    return abs(value) < _EXACT_IN_FLOATS


def _linear_count(function: Any, operands: list[Any]) -> int | BatchMultiple | None:
    """Return the result of arithmetic on multiples of the batch size, if it is simple enough."""
    if len(operands) != 2 or not all(isinstance(o, int | BatchMultiple) for o in operands):
        return None
    scale = [isinstance(operand, BatchMultiple) for operand in operands]
    first, second = (getattr(operand, "factor", operand) for operand in operands)
    if function is operator.mul and not all(scale):
        return BatchMultiple(first * second)
    if function in (operator.add, operator.sub) and all(scale):
        return BatchMultiple(function(first, second))
    if function is operator.floordiv and scale[0] and first % second == 0:
        return first // second if scale[1] else BatchMultiple(first // second)
    return None


class Lowering:
    """The graph of the calls that run together at one `stage`, on a `batch` of samples.

    Args:
        places: of each value that any stretch has lowered so far.
        floating: the calls that cost nothing, and so are lowered again in each stretch that needs
            their results.
    """

    def __init__(
        self,
        stage: int,
        batch: int,
        places: Mapping[Traced, BatchPlace],
        floating: Mapping[RecordedCall, OperandAxes],
    ) -> None:
        self.stage, self.batch, self._places, self._floating = stage, batch, places, floating
        self.computed: dict[Traced, Placed] = {}
        self.givens: dict[Key, Given] = {}
        self._reads: dict[RecordedCall, list[Key]] = {}
        self._numbers: dict[Traced, int | BatchMultiple] = {}
        self._checked: set[Traced] = set()
        self._indices: dict[RecordedCall, list[Tensor]] = {}
        self._naming_batch: set[RecordedCall] = set()
        self._windows: dict[Traced, Placed] = {}

    def _is_here(self, value: Traced, axis: int | None) -> bool:
        """Whether this stretch computes the value, or can do so for nothing."""
        if self._places.get(value) != (self.batch, axis):
            return False
        return value in self.computed or value.call in self._floating

    def _operand(self, value: Traced, axis: int | None) -> Placed:
        call = value.call
        if call is not None and self._is_here(value, axis):
            if value not in self.computed:
                self.lower(call, self._floating[call])
            return self.computed[value]
        if call is not None and axis is None and _shows_parameter(call):
            if value not in self._windows:
                self._windows.update(zip(call.results, self._apply(call, {}), strict=True))
            return self._windows[value]
        if value.is_tensor and value.example.layout is not torch.strided:
            raise UnfusableError("takes a sparse tensor")
        if (value, axis) not in self.givens:
            shape = list(value.shape)
            if axis is not None:
                shape.insert(0, shape.pop(axis) // self.batch)
            needs_gradient = value.requires_grad and torch.is_grad_enabled()
            self.givens[value, axis] = Given(shape, axis is not None, needs_gradient)
        return Placed(self.givens[value, axis], axis)

    def count(self, number: Traced) -> int | BatchMultiple:
        """Return a whole number as a constant, or as a multiple of the batch size."""
        if number not in self._numbers:
            self._numbers[number] = self._derive(number)
        return self._numbers[number]

    def _derive(self, number: Traced) -> int | BatchMultiple:
        call, value = number.call, number.example
        if call is not None and call.name == "arithmetic" and not is_setting(number):
            self._reads[call] = [(operand, None) for operand in call.operands]
            operands = list(trees.replace(call.arguments[0], Traced, self.count))
            if not any(isinstance(operand, BatchMultiple) for operand in operands):
                return value
            if (result := _linear_count(call.function, operands)) is not None:
                return result
            self._naming_batch.add(call)
            return value
        scales = False
        if call is not None and call.name == "size":
            tensor, dim = call.arguments[0]
            place = self._places.get(tensor)
            scales = place is not None and place.axis == dim and value % self.batch == 0
            if place is not None and self._is_here(tensor, place.axis):
                self._operand(tensor, place.axis)
                self._reads[call] = [(tensor, place.axis)]
                return BatchMultiple(value // self.batch) if scales else value
        self._checked.add(number)
        return BatchMultiple(value // self.batch) if scales else value

    def _number(self, call: RecordedCall, number: Traced, reads: list[Key]) -> Any:
        reads.append((number, None))
        is_term = call.name in _ARITHMETIC and any(number is own for own in call.arguments[0])
        if is_term and (is_setting(number) or is_known_early(number)):
            return self._operand(number, None)
        if is_setting(number) and not isinstance(number.example, int):
            raise UnfusableError("takes a number that changes from call to call")
        count = self.count(number)
        if isinstance(count, BatchMultiple) and not (
            call.name in views.VIEWS or call.name in FILLS
        ):
            self._naming_batch.add(call)
            return number.example
        return count

    def _index(self, call: RecordedCall, value: Traced) -> Tensor:
        sources = origins([value])
        if value.varies or any(s.drawn or s.requires_grad or s.is_table for s in sources):
            raise UnfusableError("has indices that are not constant")
        makers = [call, *(source.call for source in sources if source.call is not None)]
        if any(maker.has_effect or maker.after for maker in makers):
            raise UnfusableError("has indices that are overwritten")
        watched = [s.outside for s in sources if s.outside is not None and not s.constant]
        self._indices.setdefault(call, []).extend(watched)
        return value.outside if value.outside is not None else value.example

    def _apply(self, call: RecordedCall, plan: Mapping[Traced, int | None]) -> list[Placed]:
        reads = self._reads[call] = []
        args, kwargs = call.arguments
        moved = trees.leaves(args[:1] or kwargs.get("tensors") or kwargs.get("input"), Traced)
        moved += trees.leaves(args[2:], Traced) if call.name == "setitem" else []
        indices = [
            value
            for value in call.operands
            if value.is_tensor and value.dtype != torch.float32 and value not in moved
        ]
        moves = call.name in views.VIEWS and not (
            call.name in CATALOGUE and any(index.varies for index in indices)
        )
        if call.name == "setitem" and not isinstance(args[2], Traced):
            args = (*args[:2], Placed(Scalar(float(args[2])), None))

        def lowered(value: Traced) -> Any:
            if not value.is_tensor:
                return self._number(call, value, reads)
            if moves and value in indices:
                return self._index(call, value)
            reads.append((value, plan.get(value)))
            return self._operand(value, plan.get(value))

        if not (moves or call.name in FILLS or call.name in CATALOGUE):
            raise UnfusableError("is not among its operations")
        arguments = trees.replace((args, kwargs), Traced, lowered)
        shapes = [result.shape for result in call.results]
        if call.name in FILLS:
            return [_filled(call, arguments)]
        if not moves:
            return axes.apply_rule(call, arguments)
        results, any_batch = views.rearrange(
            call.name, call.function, arguments, shapes, self.batch
        )
        if not any_batch:
            self._naming_batch.add(call)
        return results

    def lower(self, call: RecordedCall, plan: OperandAxes) -> list[Placed]:
        """Add a call to the graph, or raise an `UnfusableError`."""
        self._naming_batch.discard(call)
        try:
            results = self._apply(call, plan.axes)
        except (TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
            raise UnfusableError(f"cannot be fused with these arguments ({error})") from None
        if len(results) != len(call.results):
            raise UnfusableError("cannot be fused with these arguments")
        for placed, value in zip(results, call.results, strict=True):
            self._check_type(call, value)
            if placed.shape(self.batch) != value.shape:
                raise graph.mixes_samples()
            if placed.node.needs_gradient and not value.requires_grad:
                placed.node = graph.detach(placed.node)
        self.computed.update(zip(call.results, results, strict=True))
        return results

    def _check_type(self, call: RecordedCall, result: Traced) -> None:
        """The graph holds all values as float32, in which large whole numbers are not exact."""
        if not result.example.is_cpu:
            raise UnfusableError(f"moves values to {result.example.device}")
        tensors = [value for value in call.operands if value.is_tensor]
        if any(value.example.is_complex() for value in tensors):
            raise UnfusableError("takes complex numbers")
        if result.dtype == torch.float32:
            return
        if result.dtype not in (torch.bool, torch.int64, torch.int32):
            raise UnfusableError(f"gives {result.dtype}")
        inexact = [value for value in tensors if self._may_be_inexact(value)]
        if inexact and not call.is_view:
            others = trees.leaves(call.arguments, (Traced, int, float))
            others.remove(inexact[0])
            is_whole = not inexact[0].example.is_floating_point()
            if not (is_whole and call.name in COMPARISONS and all(map(self._is_exact, others))):
                raise UnfusableError("works on numbers that float32 may not hold exactly")

    def _is_exact(self, value: Any) -> bool:
        """Whether rounding the other side to float32 keeps its order beside this one."""
        call = value.call if isinstance(value, Traced) else None
        return (call is not None and call.name == "arange") or _is_small(value)

    def _may_be_inexact(self, value: Traced) -> bool:
        if value.dtype in (torch.float32, torch.bool) or _is_small(value):
            return False
        source = source_of(value)
        return source.call is None or source not in self.computed

    def needs(self, values: Iterable[Traced]) -> Needs:
        """Return what these values, which the stretch computes, depend on."""
        calls, givens, counts = set[RecordedCall](), dict[Key, None](), {}
        waiting = [(value, self.computed[value].axis) for value in values]
        while waiting:
            value, _ = key = waiting.pop()
            if value in self._checked:
                counts[value] = self._numbers[value]
            if key in self.givens:
                givens[key] = None
            elif value not in self._checked and value.call and value.call not in calls:
                calls.add(value.call)
                waiting += self._reads[value.call]
        indices = [index for call in calls for index in self._indices.get(call, ())]
        ordered = sorted(givens, key=lambda key: self.givens[key].order)
        return Needs(calls, ordered, counts, indices, self._naming_batch.isdisjoint(calls))


def is_setting(number: Traced) -> bool:
    """Whether a number comes from anything else than the sizes of tensors."""
    call = number.call
    if call is None or call.name != "arithmetic":
        return call is None or call.name != "size"
    return any(map(is_setting, call.operands))


def _shows_parameter(call: RecordedCall) -> bool:
    """Whether a call only shows a parameter, or a part of one, which is then read in place."""
    if call.name not in views.VIEWS or not call.is_view or len(call.operands) != 1:
        return False
    (operand,), result = call.operands, call.results[0]
    source = source_of(operand)
    if call.is_ordered or call.after or source.outside is None or source.is_table:
        return False
    is_whole = source.example.numel() == result.example.numel() and len(call.results) == 1
    is_cheap = is_whole or source.example.numel() <= _MOST_PARTLY_READ
    return (
        is_cheap and source.dtype == torch.float32 and operand.requires_grad == result.requires_grad
    )


def _filled(call: RecordedCall, arguments: Any) -> Placed:
    """Return the value of `zeros`, `ones` or `full` with the batch among its sizes."""
    args, kwargs = arguments
    value = FILLS[call.name]
    if value is None:
        value = kwargs["fill_value"] if "fill_value" in kwargs else args[1]
        args = args[:1]
    sizes = trees.leaves(kwargs.get("size", args))
    found = [axis for axis, size in enumerate(sizes) if isinstance(size, BatchMultiple)]
    if len(found) != 1 or call.results[0].requires_grad:
        raise graph.mixes_samples()
    shape = (sizes.pop(found[0]).factor, *sizes)
    node = graph.take([Scalar(float(value))], np.zeros(shape, dtype=np.int64))
    return Placed(graph.as_sampled(node), found[0])
