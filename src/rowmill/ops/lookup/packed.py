"""Quantised rows in torch's packed layout: the codes, then a scale and a bias.

A value is `scale * code + bias`. Scale and bias are float32 for 8 bits and float16 for 4 and 2,
whose codes fill each byte from the low bits up.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from rowmill.ops import backend

_PACKERS = {
    8: "embedding_bag_byte_prepack",
    4: "embedding_bag_4bit_prepack",
    2: "embedding_bag_2bit_prepack",
}
_CHUNK = 1 << 22


def check_bits(bits: int) -> None:
    if bits not in _PACKERS:
        raise ValueError(f"bits must be 8, 4 or 2, not {bits!r}")


def _code_bytes(width: int, bits: int) -> int:
    return (width * bits + 7) // 8


def row_bytes(width: int, bits: int) -> int:
    # The spare byte keeps the narrowest 2-bit rows from loading as 4-bit ones of the same size.
    spare = 1 if bits == 2 and width <= 2 else 0
    return _code_bytes(width, bits) + (8 if bits == 8 else 4) + spare


def width_of(packed: Tensor, bits: int) -> int:
    """Return the width of rows whose last byte of codes is full."""
    return (packed.shape[1] - (8 if bits == 8 else 4)) * 8 // bits


def pack(tables: Sequence[tuple[str, Tensor]], bits: int) -> Tensor:
    """Quantise named tables of one width into one tensor, each under the last."""
    sizes, (_, like) = [len(table) for _, table in tables], tables[0]
    result = like.new_empty(sum(sizes), row_bytes(like.shape[1], bits), dtype=torch.uint8)
    if not result.is_meta:
        backend.use_huge_pages(result, populated=False)
        for (name, table), out in zip(tables, result.zero_().split(sizes), strict=True):
            _pack_into(out, table, bits, name)
    return result


def _pack_into(out: Tensor, table: Tensor, bits: int, name: str) -> None:
    """Use torch's own packers, a chunk at a time, and pad the widths that they refuse."""
    packer, width = getattr(torch.ops.quantized, _PACKERS[bits]), table.shape[1]
    largest = torch.finfo(torch.float32).max / 2 if bits == 8 else torch.finfo(torch.float16).max
    step = max(1, _CHUNK // width)
    for first in range(0, len(table), step):
        chunk = table[first : first + step].to("cpu", torch.float32)
        if not chunk.abs().max() <= largest:
            row, column = (~(chunk.abs() <= largest)).nonzero()[0].tolist()
            raise ValueError(
                f"row {first + row} of table {name!r} holds {float(chunk[row, column])}, "
                f"which {bits}-bit rows cannot represent"
            )
        filler = chunk[:, -1:].expand(-1, -width % (8 // bits))  # changes neither scale nor bias
        rows = packer(torch.cat([chunk, filler], 1))
        out[first : first + step, : rows.shape[1]] = rows


def unpack(packed: Tensor, width: int, bits: int) -> Tensor:
    """Return float32 rows from packed ones."""
    end, size = _code_bytes(width, bits), 4 if bits == 8 else 2
    trailer = packed[:, end : end + 2 * size].clone(memory_format=torch.contiguous_format)
    scale, bias = trailer.view(torch.float32 if bits == 8 else torch.float16).float().unbind(1)
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
    codes = (packed[:, :end, None] >> shifts) & (2**bits - 1)
    return codes.flatten(1)[:, :width] * scale[:, None] + bias[:, None]
