"""Recurrent layers on packed sequences, whose shapes follow their values and so cannot be traced.

One compiled graph takes a layer through a *span* of a few steps. It runs span after span, each on
the sequences that are still going, so it serves all lengths and does little work on padding.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from rowmill.fusion.graph import Given
from rowmill.fusion.modes import kernels_can_run
from rowmill.fusion.operations import recurrent
from rowmill.fusion.program import FusedGraph
from rowmill.ops import backend, internals

_SPAN = 16
_MOST_WEIGHTS = 1 << 15  # in one matrix. With more, torch's work on exact lengths is as quick.


@functools.lru_cache(maxsize=64)
def _span_graph(mode: str, shapes: tuple[torch.Size, ...], backwards: bool) -> FusedGraph:
    """The givens are the inputs, which steps are real, the state, and weights of these shapes."""
    weights = [Given(shape, sampled=False, needs_gradient=True) for shape in shapes]
    inputs = Given((1, _SPAN, shapes[0][1]), sampled=True, needs_gradient=True)
    is_real = Given((1, _SPAN, 1), sampled=True, needs_gradient=False)
    states = 2 if mode == "LSTM" else 1
    first = [Given((1, shapes[1][1]), sampled=True, needs_gradient=True) for _ in range(states)]
    cell, own = recurrent.CELLS[mode.lower()], recurrent.CellWeights(*weights)
    outputs, last = recurrent.unrolled(cell, inputs, first, own, backwards, is_real)
    return FusedGraph([inputs, is_real, *first, *weights], [outputs, *last], in_halves=False)


class _Spans(NamedTuple):
    """Where the rows of a packed sequence lie, when each span's sequences are padded to it."""

    counts: list[int]  # of the sequences that reach each span
    rows: Tensor  # the packed row for each padded place; any row for padding
    places: Tensor  # the padded place of each packed row
    is_real: Sequence[Tensor]  # for each span

    @classmethod
    def of(cls, batch_sizes: np.ndarray) -> "_Spans":
        sizes: np.ndarray = np.zeros(-(-len(batch_sizes) // _SPAN) * _SPAN, np.int64)
        sizes[: len(batch_sizes)] = batch_sizes
        starts, sizes = (np.cumsum(sizes) - sizes).reshape(-1, _SPAN), sizes.reshape(-1, _SPAN)
        sequences = np.arange(sizes[0, 0])
        spans, numbers = np.nonzero(sequences < sizes[:, :1])
        is_real = numbers[:, None] < sizes[spans]
        rows = np.where(is_real, starts[spans] + numbers[:, None], 0).reshape(-1)
        real = np.flatnonzero(is_real)
        places = np.empty_like(real)
        places[rows[real]] = real
        counts = sizes[:, 0].tolist()
        masks = torch.from_numpy(is_real[..., None].astype(np.float32)).split(counts)
        return cls(counts, torch.from_numpy(rows), torch.from_numpy(places), masks)


def _through_spans(
    mode: str,
    padded: Tensor,
    first: Sequence[Tensor],
    weights: Sequence[Tensor],
    spans: _Spans,
    backwards: bool,
) -> tuple[Tensor, Sequence[Tensor]]:
    """One layer's padded outputs in one direction, and its last state."""
    fused = _span_graph(mode, tuple(weight.shape for weight in weights), backwards)
    parts, outputs, state = (
        list(zip(padded.split(spans.counts), spans.is_real, strict=True)),
        [],
        first,
    )
    for inputs, is_real in parts[::-1] if backwards else parts:
        count = len(inputs)
        is_whole = count == len(state[0])
        going = state if is_whole else [own[:count] for own in state]
        output, *last = fused.run([inputs, is_real, *going, *weights], count)
        pairs = zip(last, state, strict=True)
        state = last if is_whole else [torch.cat([new, old[count:]]) for new, old in pairs]
        outputs.append(output)
    return torch.cat(outputs[::-1] if backwards else outputs), state


def _suits(layer: nn.RNNBase, packed: PackedSequence, tensors: Sequence[Tensor]) -> bool:
    """Whatever is wrong with a call is left to torch, which says what it is."""
    if layer.proj_size or not all(own.dtype == torch.float32 for own in tensors):
        return False
    if not all(map(backend.in_memory, (*tensors, packed.batch_sizes))):
        return False
    sizes, gates = packed.batch_sizes.numpy(), {"GRU": 3, "LSTM": 4}.get(layer.mode, 1)
    if packed.data.shape != (sizes.sum(), layer.input_size) or (np.diff(sizes) > 0).any():
        return False
    rows, expected = gates * layer.hidden_size, []
    directions = 2 if layer.bidirectional else 1
    for number in range(layer.num_layers * directions):
        inputs = layer.input_size if number < directions else directions * layer.hidden_size
        shapes = (rows, inputs), (rows, layer.hidden_size), (rows,), (rows,)
        expected.append(list(shapes if layer.bias else shapes[:2]))
    if [[weight.shape for weight in own] for own in layer.all_weights] != expected:
        return False
    return (
        sizes[-1] > 0 and max(np.prod(own[:2], axis=1).max() for own in expected) <= _MOST_WEIGHTS
    )


@internals.never_compiled
def run_packed(layer: Any, packed: PackedSequence, hx: Any) -> tuple[PackedSequence, Any]:
    """Return what the layer's own `forward` would."""
    weights = [[weight.contiguous() for weight in own] for own in layer.all_weights]
    given = [] if hx is None else [hx] if isinstance(hx, Tensor) else list(hx)
    tensors = [packed.data, *given, *(weight for own in weights for weight in own)]
    if not (kernels_can_run() and _suits(layer, packed, tensors)):
        return type(layer).forward(layer, packed, hx)
    spans = _Spans.of(packed.batch_sizes.numpy())
    if hx is None:
        zeros = packed.data.new_zeros(len(weights), spans.counts[0], layer.hidden_size)
        given = [zeros, zeros] if layer.mode == "LSTM" else [zeros]
    else:
        layer.check_forward_args(packed.data, hx, packed.batch_sizes)
        given = [_in_order(own, packed.sorted_indices).contiguous() for own in given]

    padded, lasts = packed.data.index_select(0, spans.rows).unflatten(0, (-1, _SPAN)), []
    directions = 2 if layer.bidirectional else 1
    for first in range(0, len(weights), directions):
        padded, outputs = (
            functional.dropout(padded, layer.dropout, layer.training and first > 0),
            [],
        )
        for number in range(first, first + directions):
            state, backwards = [own[number] for own in given], number > first
            output, last = _through_spans(
                layer.mode, padded, state, weights[number], spans, backwards
            )
            outputs.append(output)
            lasts.append(last)
        padded = torch.cat(outputs, 2) if layer.bidirectional else outputs[0]
    data = padded.flatten(0, 1).index_select(0, spans.places)
    hidden = [
        _in_order(torch.stack(own), packed.unsorted_indices) for own in zip(*lasts, strict=True)
    ]
    return PackedSequence(data, *packed[1:]), tuple(hidden) if layer.mode == "LSTM" else hidden[0]


def _in_order(states: Tensor, order: Tensor | None) -> Tensor:
    return states if order is None else states.index_select(1, order)
