"""A graph's compiled forward and backward passes, and the autograd function that runs them."""

import functools
import itertools
import math
from array import array
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowmill.fusion import gradient, graph, phases, pruning
from rowmill.fusion.graph import BatchTotal, Given, Multiplied, Node, Noise, Taken, shape_in_batch
from rowmill.fusion.phases import CallMemory, Pass
from rowmill.fusion.refusal import UnfusableError
from rowmill.fusion.schedule import Location, Phase, Written, is_product_or_sum
from rowmill.kernels.dense.tiles import Geometry
from rowmill.kernels.jit.launch import Launch, address_of, run
from rowmill.kernels.jit.memory import Scratch, pooled_bytes
from rowmill.ops import backend, internals
from rowmill.ops.unused import skipped_if_unused

FEW_SAMPLES = 4  # so many are quicker one by one than in a tile that is mostly empty
_LARGE = 1 << 18  # numbers in a gradient whose fresh pages would cost more than filling them
_CHEAP_DEPTH = 20  # of a product that is done again sooner than read back from memory
_MOST_VALUES = 1 << 22  # of one sample in a graph, so that distances in a tile fit 32 bits

# The slots of a call's tensors. The givens are followed by the outputs or by their gradients,
# and in a backward pass those by the givens' gradients.
_FORWARD_MEMORY, _BACKWARD_MEMORY, _CONSTANTS, _FIRST_GIVEN = range(4)


def new_tensor(shape: Sequence[int]) -> Tensor:
    return torch.empty(*shape or ((),), dtype=torch.float32, device=backend.CPU)


def batch_tensor(shape: Sequence[int]) -> Tensor:
    """An uninitialised tensor that lives for one step. A large one gets memory from the pool."""
    if math.prod(shape) < _LARGE:
        return new_tensor(shape)
    return torch.from_numpy(pooled_bytes(4 * math.prod(shape)).view(np.float32).reshape(shape))


class _PooledMemory:
    """The `CallMemory` of an ordinary call, which goes back to the pool with this object."""

    def __init__(self) -> None:
        self._held: list[Scratch | array] = []

    def allocate(self, size: int) -> int:
        self._held.append(block := Scratch(size))
        return block.address

    def table(self, words: list[int]) -> int:
        self._held.append(table := array("q", words))
        return address_of(table)


def _is_costly(node: Node) -> bool:
    if isinstance(node, Multiplied):
        return node.sources[0].shape[-1] > _CHEAP_DEPTH
    return is_product_or_sum(node)


def _run_forward(launches: Launch) -> None:
    if run(launches):
        raise RuntimeError("an index is out of bounds, or a probability is not between 0 and 1")


class _Backward(NamedTuple):
    scheduled: Pass
    reached: list[int]  # the givens that get a gradient
    zeroed: list[int]  # those that get zeros, as no element of theirs has a part in the loss


class Saved(NamedTuple):
    """What a backward pass needs of its forward pass, besides the given tensors."""

    batch: int
    seed: int
    kept: Scratch


class FusedGraph:
    """Computes `outputs` from `givens`. Each pass is scheduled when it is first needed.

    Args:
        in_halves: whether products with weights are in bfloat16.
        substitutes: nodes that take the places of some of the graph's own.
        differentiated: for each output, the givens to which torch would give a gradient. Those
            that the graph does not reach get zeros, since optimizers skip a gradient of None.

    Attributes:
        is_random: whether a call draws a seed, for dropout.
        mixes_samples: whether a call sums over the batch, as BatchNorm does in training.
    """

    def __init__(
        self,
        givens: Sequence[Given],
        outputs: Sequence[Node],
        in_halves: bool,
        substitutes: Mapping[Node, Node] | None = None,
        differentiated: Sequence[Collection[Node]] = (),
    ) -> None:
        self.givens, self.outputs, self.in_halves = givens, outputs, in_halves
        self.differentiated = differentiated
        self._geometry = Geometry.of_host()
        self._numbers: dict[Node, int] = {given: number for number, given in enumerate(givens)}
        self._locations = {node: Location(_FIRST_GIVEN + n) for node, n in self._numbers.items()}
        self._first_output = _FIRST_GIVEN + len(givens)

        written = [(node, self._first_output + number) for number, node in enumerate(outputs)]
        written += [(g.updated, self._locations[g].slot) for g in givens if g.updated is not None]
        pruned = pruning.prune(pruning.substitute([node for node, _ in written], substitutes or {}))
        self._pruned = pruned[: len(outputs)]
        self._results = [
            Written(own, slot, node.sampled)
            for own, (node, slot) in zip(pruned, written, strict=True)
        ]
        self._nodes = graph.ancestors(self._results)

        if (
            sum(n.size for n in self._nodes if n.sampled and not isinstance(n, Taken))
            > _MOST_VALUES
        ):
            raise UnfusableError(f"is quicker in torch, with over {_MOST_VALUES:,} values a sample")

        constants = [node for node in self._nodes if isinstance(node, graph.Constant)]
        self._constants = array("f", b"".join(node.values.tobytes() for node in constants))
        for node, start in zip(constants, graph.starts_of(constants), strict=False):
            self._locations[node] = Location(_CONSTANTS, 4 * start)
        noises = [node for node in self._nodes if isinstance(node, Noise)]
        self._noises: dict[Node, int] = {node: number for number, node in enumerate(noises)}
        self.is_random = bool(noises)
        self.mixes_samples = any(isinstance(n, BatchTotal | graph.BatchSize) for n in self._nodes)
        self.needs_gradient = any(output.needs_gradient for output in outputs)
        self._seeds = [Given(node.shape, node.sampled, needs_gradient=False) for node in outputs]
        self._derived: dict[tuple[bool, ...], gradient.Derived] = {}
        self._backwards: dict[tuple[tuple[bool, ...], tuple[bool, ...]], _Backward] = {}

    def _forward(self, cut: list[Phase], geometry: Geometry) -> Pass:
        return Pass(
            cut,
            geometry,
            locations=self._locations,
            noises=self._noises,
            gradients={},
            own_slot=_FORWARD_MEMORY,
            paired_slot=self._first_output + len(self.outputs) if self.in_halves else None,
        )

    @functools.cached_property
    def _tiled(self) -> Pass:
        return self._forward(phases.cut(self._results), self._geometry)

    @functools.cached_property
    def _singly(self) -> Pass:
        if self.is_random or self.mixes_samples:
            return self._tiled
        return self._forward(phases.cut(self._results), self._geometry._replace(samples=1))

    @functools.cached_property
    def _keeping(self) -> Pass:
        """The forward pass that keeps the costly values which backward reads."""
        cut, derived = phases.cut(self._results), self._derive((True,) * len(self.outputs))
        known = {node for node in self._nodes if _is_costly(node) or isinstance(node, BatchTotal)}
        known.update(*(phase.saved for phase in cut))
        wanted = known.intersection(
            graph.ancestors([*derived.inputs.values(), *derived.sums], known)
        )
        for phase in cut:
            computed = set(graph.ancestors(phase.results, phase.known)) - phase.known
            phase.saved.update(filter(is_product_or_sum, wanted & computed))
        return self._forward(cut, self._geometry)

    def _derive(self, present: tuple[bool, ...]) -> gradient.Derived:
        """The backward graph of a loss that depends on the `present` outputs alone."""
        if present not in self._derived:
            pairs = zip(self._pruned, self._seeds, strict=True)
            self._derived[present] = gradient.derive(itertools.compress(pairs, present))
        return self._derived[present]

    def _schedule_backward(self, present: tuple[bool, ...], wanted: tuple[bool, ...]) -> _Backward:
        derived, numbers, kept = self._derive(present), self._numbers, self._keeping.kept
        inputs = {node: own for node, own in derived.inputs.items() if wanted[numbers[node]]}
        sums = [part for part in derived.sums if wanted[numbers[part.parameter]]]
        reached = sorted({*inputs, *(part.parameter for part in sums)}, key=numbers.__getitem__)
        first_gradient = self._first_output + len(self.outputs)
        slots = {node: first_gradient + number for number, node in enumerate(reached)}
        seeds: dict[Node, Location] = {
            seed: Location(self._first_output + n) for n, seed in enumerate(self._seeds)
        }
        results = [*sums, *(Written(own, slots[node], True) for node, own in inputs.items())]
        scheduled = Pass(
            phases.cut(results, kept),
            self._geometry,
            locations={**self._locations, **seeds, **kept},
            noises=self._noises,
            gradients=slots,
            own_slot=_BACKWARD_MEMORY,
            paired_slot=first_gradient + len(reached) if self.in_halves else None,
        )
        missed = set[Node]().union(*itertools.compress(self.differentiated, present)) - {*reached}
        zeroed = [numbers[node] for node in missed if wanted[numbers[node]]]
        return _Backward(scheduled, [numbers[node] for node in reached], zeroed)

    def draw_seed(self) -> int:
        """From torch's generator, so that its state decides the dropout."""
        return int(torch.randint(1 << 62, (), device=backend.CPU)) if self.is_random else 0

    def _inference(self, memory: CallMemory, addresses: list[int], batch: int, seed: int) -> Launch:
        scheduled = self._singly if batch <= FEW_SAMPLES else self._tiled
        kept = memory.allocate(scheduled.kept_size(batch)) if scheduled.kept else 0
        return scheduled.launches(
            memory, [kept, 0, address_of(self._constants), *addresses], batch, seed
        )

    def launches(self, memory: CallMemory, addresses: list[int], batch: int) -> Launch | None:
        """A forward pass without gradients that can be run any number of times, if there is one.

        Args:
            addresses: those of the givens, and then those of the outputs.
        """
        if self.is_random or any(given.updated is not None for given in self.givens):
            return None
        return self._inference(memory, addresses, batch, 0)

    def _new_outputs(self, tensors: Sequence[Tensor], batch: int) -> tuple[list[Tensor], list[int]]:
        outputs = [new_tensor(shape_in_batch(node, batch)) for node in self.outputs]
        return outputs, list(map(Tensor.data_ptr, (*tensors, *outputs)))

    def run(self, tensors: Sequence[Tensor], batch: int) -> Sequence[Tensor]:
        """The outputs. The tensors are contiguous, in memory, float32 and of the givens' shapes."""
        if self.needs_gradient and internals.any_requires_grad(*tensors):
            return _apply((self, batch), *tensors)
        (outputs, addresses), memory = self._new_outputs(tensors, batch), _PooledMemory()
        _run_forward(self._inference(memory, addresses, batch, self.draw_seed()))
        return outputs

    def run_keeping(self, tensors: Sequence[Tensor], batch: int) -> tuple[list[Tensor], Saved]:
        (outputs, addresses), memory = self._new_outputs(tensors, batch), _PooledMemory()
        scheduled, seed = self._keeping, self.draw_seed()
        kept = Scratch(scheduled.kept_size(batch))
        addresses = [kept.address, 0, address_of(self._constants), *addresses]
        _run_forward(scheduled.launches(memory, addresses, batch, seed))
        return outputs, Saved(batch, seed, kept)

    def run_backward(
        self,
        tensors: Sequence[Tensor],
        seeds: Sequence[Tensor | None],
        wanted: tuple[bool, ...],
        saved: Saved,
    ) -> list[Tensor | None]:
        """The givens' gradients, from the outputs', which may be None."""
        present = tuple([given is not None for given in seeds])
        if (present, wanted) not in self._backwards:
            self._backwards[present, wanted] = self._schedule_backward(present, wanted)
        (scheduled, reached, zeroed), (batch, seed, kept) = self._backwards[present, wanted], saved
        memory = _PooledMemory()
        own = memory.allocate(scheduled.kept_size(batch)) if scheduled.kept else 0
        addresses = [kept.address, own, address_of(self._constants), *map(Tensor.data_ptr, tensors)]
        addresses += [0 if given is None else given.data_ptr() for given in seeds]
        gradients: list[Tensor | None] = [None] * len(tensors)
        for number in reached:
            node = self.givens[number]
            make = batch_tensor if node.sampled else new_tensor
            gradients[number] = tensor = make(shape_in_batch(node, batch))
            if node in scheduled.partial:
                tensor.zero_()
            addresses.append(tensor.data_ptr())
        run(scheduled.launches(memory, addresses, batch, seed))
        for number in zeroed:
            gradients[number] = torch.zeros_like(tensors[number])
        return gradients


def _as_kernels_take(gradient: Tensor | None) -> Tensor | None:
    if gradient is None or (backend.in_memory(gradient) and gradient.is_contiguous()):
        return gradient
    return new_tensor(gradient.shape).copy_(gradient.to_dense())


@skipped_if_unused
class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[FusedGraph, int], *tensors: Tensor) -> tuple[Tensor, ...]:
        fused = ctx.fused = call[0]
        outputs, ctx.saved = fused.run_keeping(tensors, call[1])
        ctx.save_for_backward(*tensors)
        ctx.addresses = list(map(Tensor.data_ptr, tensors))
        if len(outputs) > 1:
            pairs = zip(outputs, fused.outputs, strict=True)
            ctx.mark_non_differentiable(*(out for out, node in pairs if not node.needs_gradient))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("a fused model has no second derivatives, so no create_graph=True")
        fused, tensors = ctx.fused, ctx.saved_tensors
        if list(map(Tensor.data_ptr, tensors)) != ctx.addresses:
            shapes = [shape_in_batch(node, ctx.saved.batch) for node in fused.givens]
            tensors = unchanged(tensors, shapes)
        given = list(map(_as_kernels_take, seeds))
        gradients = fused.run_backward(tensors, given, ctx.needs_input_grad[1:], ctx.saved)
        if not internals.keeps_graph():
            ctx.saved = None  # a loss that is kept for logging must not keep the activations
        return None, *gradients


def unchanged(tensors: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Saved tensors, which may have moved since the forward pass, as under checkpointing."""
    for tensor, shape in zip(tensors, shapes, strict=True):
        if tensor.shape != shape or tensor.dtype != torch.float32 or not tensor.is_cpu:
            raise RuntimeError("a tensor was replaced between a fused call and its backward pass")
    return [tensor.contiguous() for tensor in tensors]


_apply = internals.direct_apply(Fused)
