"""Terms that several rules share."""

import torch

from rowmill.optim.engine.base import Names, Row

_TINY = 1e-30


def root(v: Row, h: Names) -> Row:
    """Return sqrt(v) + eps.

    It stays above zero with `eps=0` too, so that a zero gradient gives no NaN.
    """
    return v.sqrt() + max(h.eps, _TINY)


def rowwise_rate(g: Row, state: Names, h: Names) -> Row:
    """Add the mean of g^2 to `state.sum`, and return lr / (sqrt(sum) + eps)."""
    state.sum += (g * g).mean()
    return h.lr / root(state.sum, h)


def steps_since_touch(state: Names, h: Names) -> Row:
    """Return the steps since `state.prev_iter`, or 1 for a new row; then set `prev_iter` to this
    step.
    """
    # Under Hogwild, another process may have stamped the row with this step or a later one.
    gap = torch.where(
        (state.prev_iter == 0) | (state.prev_iter >= h.iter), 1, h.iter - state.prev_iter
    )
    state.prev_iter = h.iter
    return gap


def counter_state(halflife: float | None) -> dict[str, str]:
    """Return the state of the counting rules. A count that fades is no longer an integer."""
    return {"sum": "scalar", "prev_iter": "count", "row_counter": "scalar" if halflife else "count"}


def count_touch(state: Names, gap: Row, halflife: float | None) -> Row:
    """Count this step in `state.row_counter`, where older ones fade with the half-life, if any."""
    if halflife is None:
        state.row_counter += 1
    elif halflife == 0:
        state.row_counter = state.row_counter * 0 + 1
    else:
        state.row_counter = 1 + 0.5 ** (gap / halflife) * state.row_counter
    return state.row_counter


def catch_up(w: Row, change: Row, gap: Row, h: Names) -> Row:
    """Decay and change a row, then apply the decay of the steps that it missed to the result."""
    if not h.weight_decay:
        return w - change
    kept = 1 - h.lr * h.weight_decay
    missed = (gap.clamp(max=h.iter - h.start_step) if h.start_step else gap) - 1
    return kept**missed * (kept * w - change)
