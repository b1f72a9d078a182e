"""Taking the layers that read looked-up rows out of a graph, for batches whose ids repeat.

`kernels.dense.distinct` computes those layers' products for each distinct row once. A second
graph takes their results as further givens. Each call chooses a graph by its own ids alone, so a
resumed run rounds as the first one did.
"""

import functools
from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowmill.fusion import graph, program
from rowmill.fusion.graph import Given, Multiplied, Node, Taken, Window
from rowmill.fusion.program import FusedGraph
from rowmill.fusion.schedule import whole_lines
from rowmill.kernels.dense import distinct
from rowmill.kernels.dense.distinct import FieldColumns, RowLayer
from rowmill.kernels.dense.tiles import Geometry
from rowmill.kernels.jit.launch import address_of, task_count, threads
from rowmill.kernels.jit.memory import Scratch
from rowmill.ops import backend, internals

# A smaller batch has too few repeats to pay for the look, or for giving up its prepared call.
_FEWEST_IN_TRAINING, _FEWEST_IN_INFERENCE = 512, 1024
_FEWEST_OUTPUTS = 32  # a strip of two vectors, on any processor
_WIDEST_ROW = 128

# The costs for one sample and one output, in multiplications within an ordinary product.
_DISTINCT_COST = 1.4  # of a multiplication on a distinct row
_POOLING_COST = 3  # of adding one field's product
_HANDING_COST = 24  # of handing the result to the graph


class LookedUpField(NamedTuple):
    """Columns of a given that hold one row of a table, so that equal ids give equal values.

    Nothing but the lookup may see their gradient, which is right only when it is summed by id.
    """

    given: int  # its number among the graph's givens
    start: int
    width: int
    ids: int  # the number of the tensor with its ids, among those that a call brings
    position: int  # of its id among a sample's elements of that tensor


class _Layer(NamedTuple):
    node: Multiplied
    columns: dict[LookedUpField, int]  # where each field begins among the layer's inputs


def _layer_of(
    node: Node, givens: Sequence[Given], fields: Sequence[LookedUpField]
) -> _Layer | None:
    """The fields, of one given and one width, that make up most of a product's inputs."""
    if not isinstance(node, Multiplied) or node.flipped or node.size != node.shape[-1]:
        return None
    source = node.sources[0]
    bases = source.sources if isinstance(source, Taken) else (source,)
    index = source.index if isinstance(source, Taken) else np.arange(source.size)
    starts = dict(zip(bases, graph.starts_of(bases), strict=False))
    columns = {place: column for column, place in enumerate(index.tolist())}
    groups: dict[tuple[int, int], dict[LookedUpField, int]] = defaultdict(dict)
    for field in fields:
        if givens[field.given] in starts and field.width <= _WIDEST_ROW:
            first = starts[givens[field.given]] + field.start
            column = columns.get(first, len(index))
            if np.array_equal(index[column : column + field.width], first + np.arange(field.width)):
                groups[field.given, field.width][field] = column
    most = max(groups.values(), key=lambda own: sum(field.width for field in own), default=None)
    return _Layer(node, most) if most and node.size >= _FEWEST_OUTPUTS else None


def _without_fields(layer: _Layer, pooled: Node) -> Node:
    """The layer's value, as the fields' part plus the products of its other inputs."""
    (source, parameter), window = layer.node.sources, layer.node.window
    is_other = np.ones(source.size, bool)
    for field, column in layer.columns.items():
        is_other[column : column + field.width] = False
    edges = np.flatnonzero(np.diff(is_other, prepend=False, append=False))
    for first, end in edges.reshape(-1, 2).tolist():
        part = graph.take([source], source.places()[..., first:end])
        own = Window(window.offset + first, window.rows, end - first, window.pitch)
        pooled += Multiplied(part, parameter, own, flipped=False)
    return pooled


class DistinctRows:
    """Runs a graph with its first layers on the distinct rows, if a call gains from that.

    Attributes:
        fewest_samples: the size from which a batch is worth looking at.
        most_distinct: the share of distinct ids up to which a call gains.
    """

    def __init__(self, plain: FusedGraph, layers: Sequence[_Layer]) -> None:
        self._plain, self._layers, self._geometry = plain, layers, Geometry.of_host()
        self._fields = list(layers[0].columns)
        rows, self._width = self._fields[0].given, self._fields[0].width
        numbers: dict[Node, int] = {given: number for number, given in enumerate(plain.givens)}
        weights = [numbers[layer.node.sources[1]] for layer in layers]
        self._read = list(dict.fromkeys([rows, *weights]))  # the givens that the kernels read
        self._described: list[tuple[_Layer, array, int]] = []  # with its weight's place in those
        for layer, weight in zip(layers, weights, strict=True):
            (node, columns), window = layer, layer.node.window
            words = [
                *RowLayer(len(columns), node.size, 4 * plain.givens[rows].size, 4 * window.pitch)
            ]
            for field in self._fields:
                words += FieldColumns(4 * field.start, 4 * (window.offset + columns[field]))
            self._described.append((layer, array("q", words), self._read.index(weight)))
        fields = len(self._fields)
        overhead = (_POOLING_COST + _HANDING_COST / fields) / self._width
        self.fewest_samples = _FEWEST_IN_TRAINING if plain.needs_gradient else _FEWEST_IN_INFERENCE
        self.most_distinct = (1 - overhead) / _DISTINCT_COST

    @classmethod
    def of(cls, plain: FusedGraph, fields: Sequence[LookedUpField]) -> "DistinctRows | None":
        """None if no layer could gain. All that are taken read the same fields as the largest."""
        nodes = graph.ancestors(plain.outputs) if fields and not plain.in_halves else []
        layers = [layer for node in nodes if (layer := _layer_of(node, plain.givens, fields))]
        if not layers:
            return None
        largest = max(layers, key=lambda layer: layer.node.size * len(layer.columns))
        made = cls(plain, [own for own in layers if own.columns.keys() == largest.columns.keys()])
        return made if made.most_distinct > 0 else None

    @functools.cached_property
    def _rest(self) -> FusedGraph:
        plain, nodes = self._plain, [layer.node for layer in self._layers]
        pooled = [Given(node.shape, True, node.needs_gradient) for node in nodes]
        substitutes: dict[Node, Node] = dict(
            zip(nodes, map(_without_fields, self._layers, pooled), strict=True)
        )
        return FusedGraph([*plain.givens, *pooled], plain.outputs, False, substitutes)

    def _number(self, ids: Sequence[Tensor], batch: int) -> Scratch | None:
        """Number each field's distinct ids, unless there are too many of them."""
        for own in ids:
            if not (backend.in_memory(own) and len(own) == batch and own.element_size() in (4, 8)):
                return None
        ids = [own.contiguous() for own in ids]
        words = array("q", [0])  # the count of distinct ids, and then each field's `IdColumn`
        columns = [(own.data_ptr(), own.nbytes // batch, own.element_size()) for own in ids]
        for field in self._fields:
            address, stride, size = columns[field.ids]
            if (field.position + 1) * size > stride:
                return None
            words.extend(distinct.IdColumn(address + field.position * size, stride, size))
        count, blocks = len(self._fields), -(-batch // distinct.BLOCK)
        numberings, total = Scratch(count * blocks * distinct.NUMBERING_SIZE), address_of(words)
        tasks = min(count * blocks, task_count(count * batch // 2))
        distinct.number_ids()(tasks, total + 8, count, batch, numberings.address, total)
        return numberings if words[0] <= self.most_distinct * count * batch else None

    def run(self, tensors: Sequence[Tensor], batch: int, ids: Sequence[Tensor]) -> Sequence[Tensor]:
        """As `FusedGraph.run`. `ids` has the tensors that the fields name."""
        numberings = self._number(ids, batch)
        if numberings is None:
            return self._plain.run(tensors, batch)
        given = list(tensors)
        read = [given[number] for number in self._read]
        if self._plain.needs_gradient and internals.any_requires_grad(*read):
            results = _apply((self, batch, numberings), *read)
            for number, alias in zip(self._read, results, strict=False):
                given[number] = alias
            return self._rest.run([*given, *results[len(read) :]], batch)
        return self._rest.run([*given, *self.multiply(read, batch, numberings)], batch)

    def _tasks(self, batch: int, layer: _Layer) -> int:
        return task_count(batch * len(self._fields) * layer.node.size // 16)

    def multiply(self, read: Sequence[Tensor], batch: int, numberings: Scratch) -> list[Tensor]:
        """The fields' part of each layer's result, from the rows and then the weights."""
        kernel = distinct.multiply_distinct(self._geometry, self._width)
        size, results = distinct.products_size(self._geometry, len(self._fields)), []
        for layer, description, weight in self._described:
            results.append(program.batch_tensor(graph.shape_in_batch(layer.node, batch)))
            tasks = self._tasks(batch, layer)
            memory = Scratch(size * min(tasks, threads()))
            addresses = [tensor.data_ptr() for tensor in (read[0], read[weight], results[-1])]
            kernel(
                tasks,
                address_of(description),
                batch,
                numberings.address,
                *addresses,
                memory.address,
            )
        return results

    def add_gradients(
        self,
        read: Sequence[Tensor],
        gradients: Sequence[Tensor | None],
        seeds: Sequence[Tensor | None],
        batch: int,
        numberings: Scratch,
    ) -> None:
        """Add to the gradients of what `multiply` read, given those of its results."""
        kernel = distinct.add_distinct_gradients(self._geometry, self._width)
        targets = [0 if gradient is None else gradient.data_ptr() for gradient in gradients]
        for (layer, description, weight), seed in zip(self._described, seeds, strict=True):
            if seed is None:
                continue
            tasks = min(self._tasks(batch, layer), len(self._fields))
            pitch = whole_lines(4 * layer.node.size) | 64  # so that rows fall in many cache sets
            memory = Scratch(distinct.BLOCK * pitch * min(tasks, threads()))
            kernel(
                tasks,
                layer=address_of(description),
                batch=batch,
                numberings=numberings.address,
                rows=read[0].data_ptr(),
                weight=read[weight].data_ptr(),
                gradient=seed.data_ptr(),
                rows_gradient=targets[0],
                weight_gradient=targets[weight],
                memory=memory.address,
                pitch=pitch,
            )

    def reached(self, seeds: Sequence[Tensor | None]) -> set[int]:
        """Which of the tensors that `multiply` read get a gradient from these."""
        pairs = zip(self._described, seeds, strict=True)
        return {own for (_, _, weight), seed in pairs if seed is not None for own in (0, weight)}


class RowProducts(torch.autograd.Function):
    """Gives the rows and the weights as they are, and then the products.

    The graph reads those aliases, so its fresh gradients come here, and are added to in place.
    """

    @staticmethod
    def forward(
        ctx: Any, call: tuple[DistinctRows, int, Scratch], *read: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.call, (rows, batch, numberings) = call, call
        ctx.shapes = [tensor.shape for tensor in read]
        ctx.save_for_backward(*read)
        ctx.set_materialize_grads(False)
        return *read, *rows.multiply(read, batch, numberings)

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        (rows, batch, numberings), read = ctx.call, program.unchanged(ctx.saved_tensors, ctx.shapes)
        gradients, seeds = list(given[: len(read)]), given[len(read) :]
        for number in rows.reached(seeds):
            if gradients[number] is None and ctx.needs_input_grad[1 + number]:
                gradients[number] = program.batch_tensor(read[number].shape).zero_()
        rows.add_gradients(read, gradients, seeds, batch, numberings)
        if not internals.keeps_graph():
            ctx.call = None
        return None, *gradients


_apply = internals.direct_apply(RowProducts)
