"""Numbers to their ranks and ranges. `recipes.data.features.numeric` has the plain twin."""

from rowmill.kernels.jit.code import (
    F32,
    F64,
    I32,
    I64,
    Array,
    Value,
    as_value,
    loop,
    maximum,
    minimum,
    select,
)
from rowmill.kernels.jit.launch import Task, kernel

MAX_EDGES = 64
# A column's scale, in float64: its edges, padded with infinity; for each the reciprocal of the
# distance to the next; and the number of the last edge.
SCALE_SIZE = 2 * MAX_EDGES + 1
_TILE = 64  # rows whose results stay in the cache while each column is added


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
        with loop(first, minimum(first + _TILE, rows)) as row:
            given = Array(values, F64)[column * rows + row]
            value = minimum(given, scale[last.to(I64)])
            below = as_value(0)
            for bit in reversed(range(MAX_EDGES.bit_length() - 1)):
                below = below + ((scale[below + (1 << bit)] <= value).to(I64) << bit)
            # The choice between them keeps the product and the sum two roundings, as in NumPy.
            part = (value - scale[below]) * scale[below + MAX_EDGES]
            position = minimum(select(part > 0, part, 0) + below.to(F64), last)
            missing = given != given
            centred = (2 * position - last) / maximum(last, 1)
            Array(ranks, F32)[row * columns + column] = select(missing, 0, centred)
            range_id = select(missing, 0, position.to(I64) + 1)
            Array(ids, I32)[row * id_columns + column] = range_id
