"""The Open Inference Protocol's tensors, in JSON or in the bytes that follow it.

A tensor's first dimension counts the records. The binary form is little-endian, and gives each
text its length in four bytes first.
"""

import io
import itertools
import math
import struct
from collections.abc import Sequence
from typing import cast

import numpy as np

from rowmill.recipes.data.names import listed
from rowmill.recipes.serving.server import messages
from rowmill.recipes.serving.server.signature import TensorSpec

DATATYPES = {str: "BYTES", float: "FP64", int: "INT64", bool: "BOOL"}
_NUMPY_TYPES = {
    "BOOL": "?",
    **{f"INT{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": f"<u{size}" for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": f"<f{size}" for size in (2, 4, 8)},
}
_LENGTH = struct.Struct("<I")


def read_rows(
    tensor: dict[str, object], content: bytes | None, *, is_single: bool, max_rows: int
) -> list[object]:
    """Return an input's value for each record. A row of a matrix is a list, less its padding.

    Args:
        tensor: The input's JSON object.
        content: Its elements in the binary form, unless the object has them as `data`.
        is_single: Whether the model takes one value here, which a matrix of one column then holds.
        max_rows: The most records that there may be.
    """
    shape, datatype = tensor.get("shape"), tensor.get("datatype")
    is_shape = type(shape) is list and all(type(size) is int and size >= 0 for size in shape)
    if not is_shape or len(sizes := cast(list[int], shape)) not in (1, 2):
        raise ValueError("the shape must be [rows] or [rows, length]")
    messages.check_rows(sizes[0], max_rows)
    if type(datatype) is not str or datatype not in (*_NUMPY_TYPES, "BYTES"):
        raise ValueError(f"the datatype must be one of {listed(['BYTES', *_NUMPY_TYPES], 13)}")
    if (content is None) != ("data" in tensor):
        raise ValueError("it needs either data or the parameter binary_data_size")
    values = _flat(tensor["data"], sizes) if content is None else _unpacked(content, datatype)
    if len(values) != math.prod(sizes):
        raise ValueError(f"the shape is {sizes}, but there are {len(values):,} elements")
    if datatype == "FP32":
        values = list(map(_as_float32, values))
    if len(sizes) == 1 or (is_single and sizes[1] == 1):
        return values
    rows = (values[row * sizes[1] : (row + 1) * sizes[1]] for row in range(sizes[0]))
    return [[value for value in row if value not in ("", None)] for row in rows]


def _flat(data: object, shape: list[int]) -> list[object]:
    if type(data) is not list:
        raise ValueError("the data must be a list")
    if len(shape) == 2 and data and all(type(row) is list and len(row) == shape[1] for row in data):
        data = list(itertools.chain.from_iterable(data))
    if any(type(value) in (list, dict) for value in data):
        raise ValueError(f"the data must be plain values, in one list or in the shape {shape}")
    return data


def _unpacked(content: bytes, datatype: str) -> list[object]:
    if datatype != "BYTES":
        return np.frombuffer(content, _NUMPY_TYPES[datatype]).tolist()
    stream, texts = io.BytesIO(content), list[object]()
    while head := stream.read(_LENGTH.size):
        text = stream.read(size := int.from_bytes(head, "little"))
        if len(head) < _LENGTH.size or len(text) < size:
            raise ValueError("the binary data ends within a text")
        try:
            texts.append(text.decode())  # as JSON would have brought it
        except UnicodeDecodeError:
            texts.append(text)
    return texts


def _as_float32(value: object) -> object:
    """Clients send a float32 0.7 as 0.699999988..., which would be another category or range."""
    if type(value) is float and not value.is_integer() and float(np.float32(value)) == value:
        return np.float32(value)
    return value


def written(
    name: str, spec: TensorSpec, column: Sequence[object], *, is_binary: bool
) -> tuple[dict[str, object], bytes]:
    """Return an output's JSON object, and the bytes that must follow the JSON for it.

    Lists of different lengths are padded with empty texts or zeros.
    """
    shape, values, datatype = [len(column)], list(column), DATATYPES[spec.kind]
    if spec.is_list:
        rows = cast(Sequence[list[object]], column)
        shape.append(length := max(map(len, rows), default=0))
        values = [value for row in rows for value in row + [spec.kind()] * (length - len(row))]
    tensor: dict[str, object] = {"name": name, "datatype": datatype, "shape": shape}
    if not is_binary or not values:  # Clients take no bytes at all for data that is missing.
        return tensor | {"data": values}, b""
    if datatype == "BYTES":
        texts = (str(value).encode() for value in values)
        content = b"".join(_LENGTH.pack(len(text)) + text for text in texts)
    else:
        content = np.array(values, _NUMPY_TYPES[datatype]).tobytes()
    return tensor | {"parameters": {"binary_data_size": len(content)}}, content
