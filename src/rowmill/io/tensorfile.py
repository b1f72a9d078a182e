"""The header of a safetensors file.

The `safetensors` package reads and writes whole tensors. Tables are streamed in pieces here, which
takes only their places in the file.
"""

import json
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from rowmill.io import jsontext

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_LONGEST_HEADER = 100_000_000


class Spec(NamedTuple):
    """This is a tensor's type and shape."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def rows(self) -> int:
        """Return the first dimension. A scalar counts as one row."""
        return self.shape[0] if self.shape else 1

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def with_rows(self, rows: int) -> "Spec":
        return Spec(self.dtype, (rows, *self.shape[1:])) if self.shape else self

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} {list(self.shape)}"

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Spec":
        return cls(tensor.dtype, tuple(tensor.shape))

    @classmethod
    def parse(cls, dtype: str, shape: list[int]) -> "Spec":
        if not all(type(size) is int and size >= 0 for size in shape):
            raise ValueError(f"{shape} is not a shape")
        return cls(DTYPES[dtype], tuple(shape))


class Header(NamedTuple):
    """This has each tensor's spec and offset in the file, and the header's own length."""

    tensors: dict[str, tuple[Spec, int]]
    length: int


def encode_header(specs: Mapping[str, Spec], alignment: int = 64) -> bytes:
    """Return the bytes before the data, which must follow in the order of `specs`."""
    entries, offset = {}, 0
    for name, spec in specs.items():
        entries[name] = {
            "dtype": DTYPE_NAMES[spec.dtype],
            "shape": spec.shape,
            "data_offsets": [offset, offset + spec.nbytes],
        }
        offset += spec.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % alignment)
    return len(text).to_bytes(8, "little") + text


def read_header(read: Callable[[int], bytes], name: str, capacity: float) -> Header:
    """Parse the header of the file `name`, which holds at most `capacity` bytes."""
    length = 8 + int.from_bytes(read(8), "little")
    if length > min(capacity, _LONGEST_HEADER):
        raise ValueError(f"{name}: the header claims to be longer than the file can hold")
    tensors = {}
    try:
        for key, entry in jsontext.parse(read(length - 8), "it").items():
            if key != "__metadata__":
                spec = Spec.parse(entry["dtype"], entry["shape"])
                begin, end = map(int, entry["data_offsets"])
                if begin < 0 or end - begin != spec.nbytes:
                    raise ValueError(f"the size of {key!r} does not fit its shape")
                tensors[key] = spec, length + begin
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{name}: not a valid safetensors header ({error!r})") from None
    if any(offset + spec.nbytes > capacity for spec, offset in tensors.values()):
        raise ValueError(f"{name}: the header claims more data than the file can hold")
    return Header(tensors, length)
