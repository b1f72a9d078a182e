"""GRU, LSTM and plain recurrent layers, unrolled over the positions of a sample."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rowmill.fusion import graph
from rowmill.fusion.graph import Node, Primitive
from rowmill.fusion.operations import elementwise as each
from rowmill.fusion.operations.catalogue import BatchAxes, Described, operation
from rowmill.fusion.operations.products import linear
from rowmill.fusion.refusal import UnfusableError

_MOST_STEPS = 512  # over all layers and directions, since each takes some time to schedule

# A cell takes the input and the last output, each times its weights, and the state. It gives the
# next state, which begins with the output.
Cell = Callable[[Node, Node, Sequence[Node]], list[Node]]


def _gru(given: Node, hidden: Node, state: Sequence[Node]) -> list[Node]:
    gates = [2 * state[0].shape[1]]
    (given_gates, given_new), (hidden_gates, hidden_new) = (
        graph.split(node, gates, 1) for node in (given, hidden)
    )
    reset, update = graph.split(each.sigmoid(given_gates + hidden_gates), 2, 1)
    new = each.tanh(given_new + reset * hidden_new)
    return [new + update * (state[0] - new)]


def _lstm(given: Node, hidden: Node, state: Sequence[Node]) -> list[Node]:
    admit, forget, new, emit = graph.split(given + hidden, 4, 1)
    memory = each.sigmoid(forget) * state[1] + each.sigmoid(admit) * each.tanh(new)
    return [each.sigmoid(emit) * each.tanh(memory), memory]


def _plain(activation: Primitive, given: Node, hidden: Node, state: Sequence[Node]) -> list[Node]:
    return [activation(given + hidden)]


class CellWeights(NamedTuple):
    input_weight: Node
    hidden_weight: Node
    input_bias: Node | None = None
    hidden_bias: Node | None = None


def _step(
    cell: Cell,
    input: Node,
    hx: Node | Sequence[Node],
    w_ih: Node,
    w_hh: Node,
    b_ih: Node | None = None,
    b_hh: Node | None = None,
) -> list[Node]:
    state = [hx] if isinstance(hx, Node) else hx
    return cell(linear(input, w_ih, b_ih), linear(state[0], w_hh, b_hh), state)


def _unbound(node: Node) -> list[Node]:
    return [graph.take([node], places) for places in node.places().swapaxes(0, 1)]


def _stacked(nodes: Sequence[Node]) -> Node:
    samples, width = nodes[0].shape
    return graph.reshape(graph.join(nodes, 1), (samples, len(nodes), width))


def unrolled(
    cell: Cell,
    input: Node,
    state: Sequence[Node],
    weights: CellWeights,
    backwards: bool,
    is_real: Node | None = None,
) -> tuple[Node, Sequence[Node]]:
    """One layer's outputs in one direction, and its last state, which skips steps of padding."""
    givens = _unbound(linear(input, weights.input_weight, weights.input_bias))
    masks, outputs = _unbound(is_real) if is_real else [], {}
    for step in sorted(range(len(givens)), reverse=backwards):
        hidden = linear(state[0], weights.hidden_weight, weights.hidden_bias)
        pairs = zip(cell(givens[step], hidden, state), state, strict=True)
        state = [each.where(masks[step], new, old) if masks else new for new, old in pairs]
        outputs[step] = state[0]
    return _stacked([outputs[step] for step in sorted(outputs)]), state


def _layers(
    cell: Cell,
    input: Node,
    hx: Node | Sequence[Node],
    params: Sequence[Node],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Node]:
    if not isinstance(has_biases, bool):
        raise UnfusableError("takes a packed sequence")
    count, directions = 4 if has_biases else 2, 2 if bidirectional else 1
    if len(params) != count * directions * num_layers:
        raise UnfusableError("has projections")
    if input.shape[1] * directions * num_layers > _MOST_STEPS:
        raise UnfusableError(f"would be slow to compile, with more than {_MOST_STEPS} steps")
    firsts = list(zip(*map(_unbound, [hx] if isinstance(hx, Node) else hx), strict=True))
    lasts = list[Sequence[Node]]()
    for layer in range(num_layers):
        input, outputs = each.dropout(input, dropout, train and layer > 0), []
        for direction in range(directions):
            number = layer * directions + direction
            weights = CellWeights(*params[number * count : (number + 1) * count])
            output, last = unrolled(cell, input, firsts[number], weights, backwards=direction == 1)
            outputs.append(output)
            lasts.append(last)
        input = graph.join(outputs, 2)
    return [input, *map(_stacked, zip(*lasts, strict=True))]


def _states_of(hx: Described | Sequence[Described]) -> int:
    return len(hx) if isinstance(hx, Sequence) else 1


def _layer_axes(
    input: Described, hx: Described | Sequence[Described], params: object, *settings: object
) -> BatchAxes:
    """A packed sequence has its batch sizes as the second argument, and its weights fourth."""
    if not (isinstance(params, Sequence) and isinstance(settings[0], bool)):
        raise UnfusableError("takes a packed sequence")
    axes = [0 if settings[-1] else 1, *[1] * _states_of(hx)]
    return [*axes, *[None] * len(params)], axes


def _step_axes(
    input: Described, hx: Described | Sequence[Described], *weights: Described | None
) -> BatchAxes:
    states = [0] * _states_of(hx)
    return [0, *states, *(None for weight in weights if weight is not None)], states


CELLS: dict[str, Cell] = {
    "gru": _gru,
    "lstm": _lstm,
    "rnn_tanh": functools.partial(_plain, each.tanh),
    "rnn_relu": functools.partial(_plain, each.relu),
}
for _name, _cell in CELLS.items():
    operation(_name, broadcasts=0, batch_axes=_layer_axes)(functools.partial(_layers, _cell))
    operation(f"{_name}_cell", broadcasts=0, batch_axes=_step_axes)(functools.partial(_step, _cell))
