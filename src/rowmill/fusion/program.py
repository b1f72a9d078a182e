"""A graph's compiled forward and backward passes, and the autograd function that runs them."""

import functools
import math
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowmill.fusion import gradient, graph
from rowmill.fusion.graph import Multiplied, Node, Noise, Reduced, shape_in_batch
from rowmill.fusion.schedule import OutputGradient, Schedule, Written
from rowmill.kernels.dense import halves, tiles
from rowmill.kernels.dense.tiles import SAMPLES_PER_UNIT, Geometry
from rowmill.kernels.jit.launch import Launch, address_of, run, task_count, threads
from rowmill.kernels.jit.memory import Scratch
from rowmill.ops import backend, internals

FEW_SAMPLES = 4  # so many are quicker one by one than in a tile that is mostly empty
_WORK_PER_LINE = 256  # multiplications in the time that it takes to move a cache line
_LARGE = 1 << 18  # numbers in a gradient whose fresh pages would cost more than filling them
_CHEAP_DEPTH = 48  # of a product that is done again sooner than read back from memory
_MOST_PARTS, _PARTS_BYTES = 32, 64 << 20  # of the parameters' partial sums


def new_tensor(shape: Sequence[int]) -> Tensor:
    return torch.empty(*shape or ((),), dtype=torch.float32, device=backend.CPU)


class _PooledBlock:
    """Lends NumPy, and so torch, memory that goes back to the pool with the last tensor on it."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.memory = Scratch(4 * math.prod(shape))
        data = (self.memory.address, False)
        self.__array_interface__ = {"shape": shape, "typestr": "=f4", "data": data, "version": 3}


def _pooled_tensor(shape: Sequence[int]) -> Tensor:
    return torch.from_numpy(np.asarray(_PooledBlock(shape)))


def _is_costly(node: Node) -> bool:
    if isinstance(node, Multiplied):
        return node.sources[0].shape[-1] > _CHEAP_DEPTH
    return isinstance(node, Reduced)


class Sweep:
    """One schedule, with all that running it takes."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.header = schedule, schedule.header
        self._tiles = tiles.run_tiles(schedule.geometry).bind(program=address_of(schedule.words))
        paired = list(schedule.paired.values())
        self._paired = array("q", [word for record in paired for word in record])
        # Room for the weights in bfloat16, whose addresses come last among a call's tensors.
        self.pair_sizes = [2 * (weight.rows + 1) * (weight.columns + 1) for weight in paired]

    def tasks(self, batch: int) -> int:
        groups = -(-batch // max(self.header.group_samples, SAMPLES_PER_UNIT))
        return (
            1
            if groups < 2
            else min(groups, task_count(batch * self.schedule.work // _WORK_PER_LINE))
        )

    def memory_size(self, tasks: int) -> int:
        return self.header.memory_size * min(tasks, threads())

    def launches(
        self,
        tasks: int,
        batch: int,
        tensors: int,
        memory: int,
        kept: int = 0,
        sums: int = 0,
        seed: int = 0,
    ) -> Launch:
        """All but the counts and the seed are addresses. `tensors` is that of a list of them."""
        sweep = self._tiles(
            tasks, batch=batch, tensors=tensors, memory=memory, kept=kept, sums=sums, seed=seed
        )
        if not self.pair_sizes:
            return sweep
        pairing = halves.pair_weights(self.schedule.geometry).prepare(
            task_count(sum(self.pair_sizes) // 32),
            address_of(self._paired),
            len(self.pair_sizes),
            tensors,
        )
        return pairing + sweep

    def run(
        self,
        tasks: int,
        batch: int,
        addresses: list[int],
        then: Callable[[int], Launch] | None = None,
        **others: int,
    ) -> None:
        """`then` makes a launch to follow, from the address of the list of tensors."""
        pairs = list(map(Scratch, self.pair_sizes))
        tensors = array(
            "q", addresses + [memory.address for memory in pairs] if pairs else addresses
        )
        memory, listed = Scratch(self.memory_size(tasks)), address_of(tensors)
        launches = self.launches(tasks, batch, listed, memory.address, **others)
        run(launches + then(listed) if then else launches)


class _Backward(NamedTuple):
    sweep: Sweep
    reached: list[int]  # the givens that get a gradient
    records: array  # where the parameters' gradients are among the sums


class Saved(NamedTuple):
    """What a backward pass needs of its forward pass, besides the given tensors."""

    batch: int
    seed: int
    kept: Scratch


class FusedGraph:
    """Computes `outputs` from `givens`. Each pass is scheduled when it is first needed.

    A call's tensors are the givens, the outputs or their gradients, and the givens' gradients.
    """

    def __init__(self, givens: Sequence[Node], outputs: Sequence[Node], in_halves: bool) -> None:
        self.givens, self.outputs, self._in_halves = givens, outputs, in_halves
        self._geometry = Geometry.of_host()
        self._slots = {given: slot for slot, given in enumerate(givens)}
        self._results = [Written(node, len(givens) + n) for n, node in enumerate(outputs)]
        self._nodes = graph.ancestors(self._results)
        noises = [node for node in self._nodes if isinstance(node, Noise)]
        self._noises: dict[Node, int] = {node: number for number, node in enumerate(noises)}
        self.is_random = bool(noises)
        self.needs_gradient = any(output.needs_gradient for output in outputs)
        self._backwards: dict[Any, _Backward] = {}

    def _forward(self, geometry: Geometry, kept: dict[Node, int]) -> Sweep:
        schedule = Schedule(
            self._results,
            geometry,
            slots=self._slots,
            free_slot=len(self.givens) + len(self.outputs),
            noises=self._noises,
            kept=kept,
            restores=False,
            in_halves=self._in_halves,
        )
        return Sweep(schedule)

    @functools.cached_property
    def _tiled(self) -> Sweep:
        return self._forward(self._geometry, {})

    @functools.cached_property
    def _singly(self) -> Sweep:
        return self._forward(self._geometry._replace(samples=1), {})

    @functools.cached_property
    def _keeping(self) -> Sweep:
        return self._forward(self._geometry, self._kept)

    def inference(self, batch: int) -> Sweep:
        return self._singly if batch <= FEW_SAMPLES else self._tiled

    @functools.cached_property
    def _kept(self) -> dict[Node, int]:
        """The values that backward reads from forward. It is quicker to recompute the others."""
        derived = gradient.derive({node: OutputGradient(node) for node in self.outputs})
        stored = set(filter(_is_costly, self._nodes))
        needed = graph.ancestors([*derived.inputs.values(), *derived.sums], stored)
        kept = [node for node in needed if node in stored]
        return dict(zip(kept, graph.starts_of(kept), strict=False))

    def _schedule_backward(self, present: tuple[bool, ...], wanted: tuple[bool, ...]) -> _Backward:
        """For the `wanted` givens, and a loss that depends on the `present` outputs alone."""
        slots, seeds = dict(self._slots), {}
        for number, output in enumerate(self.outputs):
            if present[number]:
                seeds[output] = OutputGradient(output)
                slots[seeds[output]] = len(self.givens) + number
        derived = gradient.derive(seeds)
        inputs = {node: g for node, g in derived.inputs.items() if wanted[self._slots[node]]}
        sums = [part for part in derived.sums if wanted[self._slots[part.parameter]]]
        reached = {*inputs, *(part.parameter for part in sums)}
        order = sorted(reached, key=self._slots.__getitem__)
        targets = {node: len(self.givens) + len(present) + n for n, node in enumerate(order)}
        schedule = Schedule(
            [*sums, *(Written(g, targets[node]) for node, g in inputs.items())],
            self._geometry,
            slots=slots,
            free_slot=len(self.givens) + len(present) + len(order),
            noises=self._noises,
            kept=self._kept,
            restores=True,
            in_halves=self._in_halves,
        )
        records = [place._replace(slot=targets[node]) for node, place in schedule.sums.items()]
        words = array("q", [word for record in records for word in record])
        return _Backward(Sweep(schedule), [self._slots[node] for node in order], words)

    def draw_seed(self) -> int:
        """From torch's generator, so that its state decides the dropout."""
        return int(torch.randint(1 << 62, (), device=backend.CPU)) if self.is_random else 0

    def run(self, tensors: Sequence[Tensor], batch: int) -> Sequence[Tensor]:
        """The outputs. The tensors are contiguous, in memory, float32 and of the givens' shapes."""
        if self.needs_gradient and internals.any_requires_grad(*tensors):
            return _apply((self, batch), *tensors)
        return self._run(self.inference(batch), tensors, batch, 0, self.draw_seed())

    def _run(
        self, sweep: Sweep, tensors: Sequence[Tensor], batch: int, kept: int, seed: int
    ) -> list[Tensor]:
        outputs = [new_tensor(shape_in_batch(node, batch)) for node in self.outputs]
        addresses = list(map(Tensor.data_ptr, (*tensors, *outputs)))
        sweep.run(sweep.tasks(batch), batch, addresses, kept=kept, seed=seed)
        return outputs

    def run_keeping(self, tensors: Sequence[Tensor], batch: int) -> tuple[list[Tensor], Saved]:
        sweep, seed = self._keeping, self.draw_seed()
        kept = Scratch(sweep.header.kept_size * -(-batch // self._geometry.samples))
        return self._run(sweep, tensors, batch, kept.address, seed), Saved(batch, seed, kept)

    def run_backward(
        self,
        tensors: Sequence[Tensor],
        seeds: Sequence[Any],
        wanted: tuple[bool, ...],
        saved: Saved,
    ) -> list[Tensor | None]:
        """The givens' gradients, from the outputs', which may be None."""
        present = tuple([given is not None for given in seeds])
        if (present, wanted) not in self._backwards:
            self._backwards[present, wanted] = self._schedule_backward(present, wanted)
        (sweep, reached, records), (batch, seed, kept) = self._backwards[present, wanted], saved
        gradients: list[Any] = [None] * len(tensors)
        addresses = list(map(Tensor.data_ptr, tensors))
        addresses += [0 if given is None else given.data_ptr() for given in seeds]
        for slot in reached:
            node = self.givens[slot]
            make = _pooled_tensor if node.sampled and node.size * batch >= _LARGE else new_tensor
            gradients[slot] = make(shape_in_batch(node, batch))
            addresses.append(gradients[slot].data_ptr())

        # The parts decide how the sums are rounded, so their number must not follow the threads.
        size, units = sweep.header.sums_size, -(-batch // SAMPLES_PER_UNIT)
        most = min(_MOST_PARTS, max(4, _PARTS_BYTES // (size + 1)))
        parts = min(max(units, 1), max(4, units // 4), most)
        sums = Scratch(size * parts)
        adding = functools.partial(
            tiles.add_sums(self._geometry).prepare,
            task_count(size * parts // 128),
            *(address_of(records), len(sweep.schedule.sums), sums.address, size, parts),
        )
        sweep.run(parts, batch, addresses, adding, kept=kept.address, sums=sums.address, seed=seed)
        return gradients


def _as_kernels_take(gradient: Tensor | None) -> Tensor | None:
    if gradient is None or (backend.in_memory(gradient) and gradient.is_contiguous()):
        return gradient
    return new_tensor(gradient.shape).copy_(gradient.to_dense())


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[FusedGraph, int], *tensors: Tensor) -> tuple[Tensor, ...]:
        fused = ctx.fused = call[0]
        outputs, ctx.saved = fused.run_keeping(tensors, call[1])
        ctx.save_for_backward(*tensors)
        ctx.addresses = list(map(Tensor.data_ptr, tensors))
        if len(outputs) > 1:
            ctx.set_materialize_grads(False)
            pairs = zip(outputs, fused.outputs, strict=True)
            ctx.mark_non_differentiable(*(out for out, node in pairs if not node.needs_gradient))
        return tuple(outputs)

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("a fused model has no second derivatives, so no create_graph=True")
        fused, tensors = ctx.fused, ctx.saved_tensors
        if list(map(Tensor.data_ptr, tensors)) != ctx.addresses:
            tensors = _checked(fused, tensors, ctx.saved.batch)
        given = list(map(_as_kernels_take, seeds))
        gradients = fused.run_backward(tensors, given, ctx.needs_input_grad[1:], ctx.saved)
        if not internals.keeps_graph():
            ctx.saved = None  # a loss that is kept for logging must not keep the activations
        return None, *gradients


def _checked(fused: FusedGraph, tensors: Sequence[Tensor], batch: int) -> list[Tensor]:
    """Saved tensors that have moved since the forward pass, as they do under checkpointing."""
    for tensor, node in zip(tensors, fused.givens, strict=True):
        shape = shape_in_batch(node, batch)
        if tensor.shape != shape or tensor.dtype != torch.float32 or not tensor.is_cpu:
            raise RuntimeError("a tensor was replaced between a fused call and its backward pass")
    return [tensor.contiguous() for tensor in tensors]


_apply = internals.direct_apply(Fused)
