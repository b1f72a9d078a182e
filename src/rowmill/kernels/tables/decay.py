"""The kernel that writes pending decay into every row."""

from rowmill.kernels.jit import floats
from rowmill.kernels.jit.code import F32, F64, I32, Array, Value, loop, when
from rowmill.kernels.jit.launch import Task, kernel
from rowmill.kernels.tables.rows import RowFormat


@kernel
def settle(
    rows: RowFormat,
    rounds_randomly: bool,
    /,
    task: Task,
    weight: Value,
    row_stride: Value,
    row_count: Value,
    width: Value,
    stamps: Value,
    product: Value,
    seed: Value,
) -> None:
    """Multiply each row by `product / stamp`, and stamp it with `product`."""
    stamped, current = Array(stamps, F64), product.view(F64)
    with loop(*task.share(row_count)) as row:
        with when(stamped[row] != current):
            address, factor = weight + row * row_stride, (current / stamped[row]).to(F32)
            noise = floats.row_noise(seed, row).to(I32) if rounds_randomly else None
            for tile in rows.tiles(width):
                rows.store(address, tile, rows.load(address, tile) * factor, noise)
            stamped[row] = current
