"""Numbers to their ranks and ranges. `recipes.data.features.numeric` has the plain twin."""

from rowmill.kernels.jit.code import (
    F32,
    F64,
    I32,
    I64,
    Array,
    Value,
    from_lanes,
    in_groups,
    intrinsic,
    lane_bits,
    load,
    loop,
    maximum,
    minimum,
    prefetch,
    select,
    vector,
)
from rowmill.kernels.jit.launch import Task, kernel

_LANES = 8
MAX_EDGES = _LANES * _LANES
# A column's scale, in float64: its edges, padded with infinity; for each the reciprocal of the
# distance to the next; and the number of the last edge.
SCALE_SIZE = 2 * MAX_EDGES + 1
_TILE = 64  # rows whose results stay in the cache while each column is added


def _edge_below(scale: Array, coarse: Value, value: Value) -> Value:
    """Return the number of the last edge that the value reaches, or 0. Two comparisons find it."""

    def last_reached(edges: Value) -> Value:
        return intrinsic("ctpop", lane_bits(edges <= value) >> 1)

    first = last_reached(coarse) * _LANES
    return first + last_reached(load(scale.at(first), coarse.type))


@kernel
def rank(
    task: Task,
    values: Value,
    columns: Value,
    rows: Value,
    scales: Value,
    ranks: Value,
    ids: Value,
    id_columns: Value,
) -> None:
    """From float64 [columns, rows] to float32 [rows, columns] and int32 [rows, id_columns]."""
    with loop(0, rows, _TILE) as first, loop(0, columns) as column:
        scale = Array(scales + column * (8 * SCALE_SIZE), F64)
        last = scale[2 * MAX_EDGES]
        coarse = from_lanes([scale[edge] for edge in range(0, MAX_EDGES, _LANES)])
        for group in in_groups(first, minimum(first + _TILE, rows), _LANES):
            own = Array(values, F64).at(column * rows + group[0])
            prefetch(own + 8 * _TILE)
            given, top = load(own, vector(F64, len(group))), scale[last.to(I64)]
            below = [
                _edge_below(scale, coarse, minimum(Array(own, F64)[lane], top))
                for lane in range(len(group))
            ]
            edges, slopes = (from_lanes([scale[b + at] for b in below]) for at in (0, MAX_EDGES))
            # The choice between them keeps the product and the sum two roundings, as in NumPy.
            part = (minimum(given, top) - edges) * slopes
            whole = from_lanes([edge.to(I32) for edge in below]).to(F64)
            position, missing = minimum(select(part > 0, part, 0) + whole, last), given != given
            centred = select(missing, 0, (2 * position - last) / maximum(last, 1)).to(F32)
            range_ids = select(missing, 0, position.to(I32) + 1)
            for lane, row in enumerate(group):
                Array(ranks, F32)[row * columns + column] = centred.lane(lane)
                Array(ids, I32)[row * id_columns + column] = range_ids.lane(lane)
