"""From recorded calls to a graph, and to the calls that must run before it.

Those are the lookups, whatever prepares their input, and what involves no floats of a sample:
arithmetic on ids, or on parameters alone. Their results are the graph's given tensors.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from rowmill.fusion import graph, trees
from rowmill.fusion.graph import Given, Node
from rowmill.fusion.operations import CATALOGUE, views
from rowmill.fusion.recording import RecordedCall, Traced
from rowmill.fusion.refusal import UnfusableError, UnsuitedError


def origins(values: Iterable[Traced]) -> set[Traced]:
    """These values, and all that they were computed from."""
    found, waiting = set(), list(values)
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += value.call.operands if value.call else ()
    return found


def _is_sample_float(value: Traced) -> bool:
    return value.varies and value.dtype == torch.float32


def _dim_of(call: RecordedCall) -> Any:
    args, kwargs = call.arguments
    return args[1] if args[1:] else kwargs.get("dim", kwargs.get("axis"))


def _stack_within_samples(calls: Sequence[RecordedCall], wanted: Sequence[Traced]) -> None:
    """Rewrite `stack(parts).sum(0)` as `stack(parts, 1).sum(1)`, which keeps the batch first."""
    for stack in calls:
        if stack.name != "stack" or _dim_of(stack) or not stack.arguments[0]:
            continue
        (stacked,) = stack.results
        readers = [call for call in calls if stacked in call.operands]
        if stacked not in wanted and all(
            call.name in ("sum", "mean", "amax", "amin")
            and _dim_of(call) == 0
            and call.results[0].shape == stacked.shape[1:] != ()
            for call in readers
        ):
            stack.arguments = (stack.arguments[0][0], 1), {}
            stacked.shape = (stacked.shape[1], stacked.shape[0], *stacked.shape[2:])
            for call in readers:
                call.arguments = (stacked, 1), {}


class Lowering:
    """`outputs` has a node for each wanted value that the graph computes.

    Args:
        calls: all that were recorded, in order.
        wanted: the tensors that the model returns.
        lengths: those of the model's arguments.
    """

    def __init__(
        self, calls: Sequence[RecordedCall], wanted: Sequence[Traced], lengths: Sequence[int]
    ) -> None:
        self.lookups = [call for call in calls if call.is_lookup]
        for_lookups = origins(result for call in self.lookups for result in call.results)
        needed, inside = origins(wanted), set[Traced]()
        compiled = []
        for call in calls:
            has_samples = any(value in inside or _is_sample_float(value) for value in call.operands)
            if has_samples and for_lookups.isdisjoint(call.results):
                inside.update(call.results)
                compiled += [] if needed.isdisjoint(call.results) else [call]
        self._inside = inside
        _stack_within_samples(compiled, wanted)
        errors = []
        for batch in self._batch_sizes(compiled, lengths):
            try:
                self._build(compiled, wanted, batch)
                return
            except UnfusableError as error:
                errors.append(error)
        raise errors[0]

    def _build(self, calls: Sequence[RecordedCall], wanted: Sequence[Traced], batch: int) -> None:
        self.batch, self.any_batch = batch, batch > 1
        self.givens: dict[tuple[Traced, bool], Given] = {}
        self.indices: set[Traced] = set()  # outside tensors whose values are part of the graph
        self._nodes: dict[Traced, Node] = {}
        for call in calls:
            self._lower(call)
        self.outputs = {value: self._output(value) for value in wanted if value in self._inside}

    def is_inside(self, value: Traced) -> bool:
        return value in self._inside

    def _with_samples(self, call: RecordedCall) -> list[Traced]:
        """The operands from outside the graph whose first dimension should be the batch."""
        entry = CATALOGUE.get(call.name)
        rank = max(len(v.shape) for v in call.operands) if entry and entry.broadcasts == 1 else 1
        return [
            value
            for value in call.operands
            if value.varies and value not in self._inside and len(value.shape) >= max(rank, 1)
        ]

    def _batch_sizes(self, calls: Sequence[RecordedCall], lengths: Sequence[int]) -> list[int]:
        """What the batch size may be, the likeliest first. An input of one row may be broadcast."""
        firsts = {value.shape[0] for call in calls for value in self._with_samples(call)}
        if 0 in firsts:
            raise UnsuitedError
        batch = min(firsts - {1}, default=1)
        # Ids may be flattened for their lookup, and the rows be given their shape back later.
        later = {value.shape[0] for call in calls for value in call.results if value.shape}
        unfolded = sorted(
            n for n in later.intersection(lengths) if 1 < n < batch and batch % n == 0
        )
        return [*unfolded, batch, *({1} & later & {*lengths} - {batch})]

    def _given(self, value: Traced, sampled: bool) -> Node:
        if not sampled and value.call and self._shows_all_of_one(value.call):
            return self._apply(value.call, {})[value.call.results.index(value)]
        if not value.is_tensor:
            raise UnfusableError("takes a jagged batch")
        if (value, sampled) not in self.givens:
            shape = (value.shape[0] // self.batch, *value.shape[1:]) if sampled else value.shape
            needs_gradient = value.requires_grad and torch.is_grad_enabled()
            self.givens[value, sampled] = Given(shape, sampled, needs_gradient)
            lengths = {given.shape[0] for given in self.givens.values() if given.sampled}
            if len(lengths) > 1 or (value.varies and value.shape and not sampled):
                self.any_batch = False
        return self.givens[value, sampled]

    def _shows_all_of_one(self, call: RecordedCall) -> bool:
        """Whether a call only reshapes or transposes a parameter, which is then read in place."""
        if call.name not in views.VIEWS or call.in_place or len(call.operands) != 1:
            return False
        (source,), result = call.operands, call.results[0]
        same = source.example.numel() == result.example.numel() and len(call.results) == 1
        return same and not source.varies and source.requires_grad == result.requires_grad

    def _sampled_operands(self, call: RecordedCall) -> dict[Traced, bool]:
        """Which operands from outside the graph have a row for each sample."""
        sampled = {}
        for value in self._with_samples(call):
            sampled[value] = value.shape[0] % self.batch == 0
            if not sampled[value] and value.shape[0] != 1:
                raise UnfusableError(f"has {value.shape[0]} samples in a batch of {self.batch}")
        # Such as a parameter that was expanded to the batch, to be joined to its samples.
        entry = CATALOGUE.get(call.name)
        if rank := entry.broadcasts if entry else call.name in views.JOINS:
            inside = [v for v in call.operands if v in self._inside and self._nodes[v].sampled]
            for other in (*inside, *(value for value in list(sampled) if sampled[value])):
                for value in call.operands:
                    alike = len(value.shape) == len(other.shape) >= rank
                    if alike and value.shape[0] == other.shape[0] > 1 and not value.varies:
                        sampled[value] = True
        return sampled

    def _index(self, value: Traced) -> torch.Tensor:
        sources = origins([value])
        if value.varies or any(source.drawn or source.requires_grad for source in sources):
            raise UnfusableError("has indices that are not constant")
        self.indices.update(s for s in sources if s.outside is not None and not s.constant)
        return value.outside if value.outside is not None else value.example

    def _apply(self, call: RecordedCall, sampled: dict[Traced, bool]) -> list[Node]:
        moves = call.name in views.VIEWS
        first = trees.leaves(call.arguments[0][:1] or call.arguments[1].get("tensors"), Traced)

        def node_of(value: Traced) -> Any:
            if moves and value.dtype != torch.float32 and value not in first:
                return self._index(value)
            if value in self._inside:
                return self._nodes[value]
            return self._given(value, sampled.get(value, False))

        arguments = trees.replace(call.arguments, Traced, node_of)
        if moves:
            shapes = [result.shape for result in call.results]
            nodes, any_batch = views.rearrange(
                call.name, call.function, arguments, shapes, self.batch
            )
            self.any_batch &= any_batch
            return nodes
        if call.name not in CATALOGUE:
            raise UnfusableError("is not among its operations")
        if CATALOGUE[call.name].batch_axes:
            raise graph.mixes_samples()
        return CATALOGUE[call.name].apply(arguments, call.arguments, call.results)

    def _lower(self, call: RecordedCall) -> None:
        try:
            nodes = self._apply(call, self._sampled_operands(call))
            for node, result in zip(nodes, call.results, strict=True):
                self._check(call, node, result)
                cut_off = node.needs_gradient and not result.requires_grad
                self._nodes[result] = graph.detach(node) if cut_off else node
        except UnfusableError as error:
            raise UnfusableError(f"{call.name}, which {error.what}", call.where) from None

    def _check(self, call: RecordedCall, node: Node, result: Traced) -> None:
        kinds = (torch.float32, torch.bool, torch.int64)
        if call.name in views.VIEWS and result.dtype not in kinds:
            raise UnfusableError(f"gives {result.dtype}")
        if call.in_place and result.requires_grad and not call.grad_enabled:
            raise UnfusableError("changes a value in place, unseen by its gradient")
        if not result.example.is_cpu:
            raise UnfusableError(f"moves values to {result.example.device}")
        if graph.shape_in_batch(node, self.batch) != result.shape:
            raise graph.mixes_samples()

    def _output(self, value: Traced) -> Node:
        assert value.call is not None
        node, what = self._nodes[value], f"the result of {value.call.name}"
        if value.dtype != torch.float32:
            raise UnfusableError(f"{what} as an output, for it is {value.dtype}", value.call.where)
        return node
