"""From one recorded run of a function to the steps that repeat it."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rowmill.fusion import ordering, trees
from rowmill.fusion.calls import (
    RecordedCall,
    Traced,
    is_known_early,
    measured_by,
    origins,
    sizes_behind,
)
from rowmill.fusion.distinct.lookups import postponable
from rowmill.fusion.lookups import join_lookups
from rowmill.fusion.lowering import Lowering, Needs, is_number_call
from rowmill.fusion.numbers import StandIn
from rowmill.fusion.partition import Partition
from rowmill.fusion.recording import CallRecorder
from rowmill.fusion.refusal import Cause, UnfusableError
from rowmill.fusion.replay import Cells, Replayed, SizeCheck, Step
from rowmill.fusion.stretch import Stretch, conversion, replays
from rowmill.nn import interception
from rowmill.nn.tables import Tables

_MAY_BE_VIEWS = {"reshape", "reshape_as", "flatten", "ravel", "contiguous"}
_FEWEST_CALLS = 3  # of a stretch beside torch's calls; with fewer, starting it takes longer


class Recordable(NamedTuple):
    """A function to record, and what is known of it.

    Args:
        run: takes the recorder and a list of stand-ins for the arguments, and returns a tree.
        axes: for each argument, the dimension that is taken to be the batch, if any.
        tables: the ids of the weights of the model's tables.
        is_part: other code runs between this function and the model's result.
    """

    run: Callable[[CallRecorder, list[Any]], Any]
    axes: Sequence[int | None]
    tables: Collection[int]
    in_halves: bool
    is_part: bool


def table_weights(model: nn.Module) -> set[int]:
    """Return the ids of the weights of a model's tables, torch's own among them."""
    kinds = (Tables, nn.Embedding, nn.EmbeddingBag)
    modules = [module for module in model.modules() if isinstance(module, kinds)]
    return {id(weight) for module in modules for weight in module.parameters()}


def _nothing(tensor: Tensor) -> None:
    """No backward pass follows a recording, and checkpointing must not count its tensors."""


def record(function: Recordable, arguments: Sequence[Any]) -> tuple[CallRecorder, Any]:
    """Run a function on stand-ins, and return its result with a `Traced` for each value."""
    recorder, grad_enabled = CallRecorder(function.tables), torch.is_grad_enabled()
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.set_grad_enabled(grad_enabled),
        torch.autograd.graph.saved_tensors_hooks(_nothing, _nothing),  # type: ignore[arg-type]
        interception.handled_by(recorder.look_up),
    ):
        pairs = enumerate(zip(arguments, function.axes, strict=True))
        stand_ins = [recorder.stand_in(value, number, axis) for number, (value, axis) in pairs]
        with recorder:
            result = function.run(recorder, stand_ins)
        if recorder.refusal is not None:
            raise recorder.refusal
        if torch.is_grad_enabled() != grad_enabled:
            recorder.refuse("a lasting change of the gradient mode")
        return recorder, trees.replace(result, (Tensor, StandIn), recorder.traced)


class StepPlan:
    """The steps of a trace, and the conditions on which they are right.

    Attributes:
        conditions: steps that check the arguments' sizes which Python has seen.
        fixed: the arguments whose lengths must be as they were recorded.
        counted: the arguments whose lengths matter at all.
        presumes_sizes: Python has seen sizes that only the stretches' own checks vouch for.
        indices: tensors whose values are built into the graphs.
        compiled: the number of calls in each stretch.
    """

    def __init__(
        self, function: Recordable, recorder: CallRecorder, result: Any, on_miss: Callable[[], None]
    ) -> None:
        self.cells, self._function, self._on_miss = Cells(len(function.axes)), function, on_miss
        self._returned = returned = trees.leaves(result, Traced)
        early = [number for number in recorder.pinned if is_known_early(number)]
        late = [size for n in recorder.pinned if n not in early for size in sizes_behind(n)]
        self.conditions = self._checking(dict.fromkeys(early), recorder.calls)

        exposed = ordering.exposed_memory(recorder.calls, returned)
        self._overwritten = ordering.order_writes(recorder.calls, exposed, recorder.stale)
        calls = ordering.fold_constants(recorder.calls, returned)
        calls = ordering.live_calls(calls, [*returned, *late])
        calls = ordering.live_calls(join_lookups(calls, returned), [*returned, *late])
        ordering.order_tables(calls)
        self.calls, self._order = calls, {call: number for number, call in enumerate(calls)}
        self._readers = Counter(returned + [value for call in calls for value in call.operands])
        partition = Partition(
            calls, returned, list(dict.fromkeys(late)), exposed | self._overwritten
        )
        self.causes: list[Cause] = list(partition.causes.values())

        self.fixed, self.indices, self.compiled = set[int](), list[Tensor](), list[int]()
        self.presumes_sizes = len(partition.checked) < len(set(late))
        for tensor, dim in map(measured_by, late):
            place = partition.places.get(tensor)
            if place is None or place.axis == dim:
                self.fixed |= tensor.sized_by
        sized = [value for call in calls if call.is_lookup for value in call.results]
        sized += [value for needs in partition.needs.values() for value, _ in needs.givens]
        sized += [*returned, *early, *late]
        self.counted = frozenset[int]().union(*(value.sized_by for value in sized))
        self.steps = self._live(self._steps(partition))

    def _checking(self, numbers: Collection[Traced], calls: Sequence[RecordedCall]) -> list[Step]:
        needed = origins(numbers)
        own = [call for call in calls if not needed.isdisjoint(call.results)]
        replayed: list[Step] = [Replayed(call, self.cells) for call in own]
        return replayed + [SizeCheck(number, self.cells) for number in numbers]

    def _steps(self, partition: Partition) -> list[Step]:
        timed: list[tuple[int, int, list[Step]]] = []
        for call, stage in partition.stages.items():
            steps: list[Step] = [Replayed(call, self.cells, self._may_overwrite(call))]
            if call.name in _MAY_BE_VIEWS and not (call.is_view or call.in_place):
                steps += self._copies(call.results)
            checked = [size for size in call.results if size in partition.checked]
            steps += [SizeCheck(size, self.cells) for size in checked]
            timed.append((stage, self._order[call], steps))
        is_alone = not (self.causes or self._function.is_part)
        for lowering, needs in reversed(partition.needs.items()):
            private = postponable(partition, lowering, self._returned)
            steps = self._stretch(lowering, needs, partition.outputs[lowering], is_alone, private)
            timed.append((lowering.stage, len(self.calls), steps))
        timed.sort(key=lambda entry: entry[:2])
        steps = [step for _, _, own in timed for step in own]
        stretches = [step for step in steps if isinstance(step, Stretch)]
        postponed = {(*own.results,): own for step in stretches for own in step.postponed.values()}
        return [postponed.get((*step.results,), step) for step in steps]

    def _copies(self, values: Sequence[Traced]) -> list[Step]:
        """With other strides a copy may be a view, through which a write would reach its source."""
        steps: list[Step] = []
        for value in values:
            if value.memory in self._overwritten:
                copying = RecordedCall(Tensor.clone, "clone", ((value,), {}))
                copying.results.append(value)
                steps.append(Replayed(copying, self.cells))
        return steps

    def _may_overwrite(self, call: RecordedCall) -> bool:
        if not call.in_place:
            return False
        maker = call.operands[0].call
        return maker is not None and maker.in_place and self._readers[call.operands[0]] == 1

    def _stretch(
        self,
        lowering: Lowering,
        needs: Needs,
        outputs: list[Traced],
        is_alone: bool,
        private: Collection[Traced],
    ) -> list[Step]:
        fallback = replays(outputs, needs, self._order, self.cells)
        count = sum(not is_number_call(call) for call in needs.calls)
        has_samples = any(axis is not None and value.varies for value, axis in needs.givens)
        if not has_samples or not (is_alone or _is_worthwhile(needs)):
            return list(fallback)
        steps: list[Step] = []
        sources, updated = [], {value for call in needs.calls for value in call.written}
        for key in needs.givens:
            call = conversion(key, self._may_be_overwritten(key[0], updated))
            if call is not None and not key[0].constant:
                steps.append(Replayed(call, self.cells))
            sources.append(key[0] if call is None else call.results[0])
        settings = self._function.in_halves, self._on_miss, self._overwritten, private
        try:
            stretch = Stretch(lowering, needs, outputs, sources, fallback, self.cells, *settings)
        except UnfusableError as error:
            first = min(needs.calls, key=self._order.__getitem__)
            self.causes.append(Cause(f"a stretch of calls, which {error.what}", first.where))
            return list(fallback)
        if not needs.any_batch or lowering.batch == 1:
            self.fixed.update(*(value.sized_by for value, axis in needs.givens if axis is not None))
        self.indices += needs.indices
        self.compiled.append(count)
        return [*steps, stretch]

    def _may_be_overwritten(self, value: Traced, updated: Collection[Traced]) -> bool:
        """Torch's own backward pass might not need the value, so later code is free to write it."""
        if not torch.is_grad_enabled():
            return False
        if value.memory in self._overwritten:
            return value not in updated
        if value.outside is not None:
            return False
        if any(value.memory == returned.memory for returned in self._returned):
            return True
        return self._function.is_part and isinstance(value.memory, torch.dtype)

    def _live(self, steps: list[Step]) -> list[Step]:
        """Drop the views of parameters that only graphs read, for those read the parameters."""
        needed, live = set(self.cells.numbers(self._returned)), []
        for step in reversed(steps):
            if step.has_effect or not needed.isdisjoint(step.results):
                needed.update(step.reads)
                live.append(step)
        return live[::-1]


def _is_worthwhile(needs: Needs) -> bool:
    work = [call for call in needs.calls if not is_number_call(call)]
    views = sum(call.is_view for call in work)
    return len(work) - views + views // 4 >= _FEWEST_CALLS
