"""A matrix in a `.npy` or safetensors file, with its tokens in a list of their own."""

import os
import tokenize
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

from rowmill.io import jsontext, tensorfile
from rowmill.io.vectors import tokens as token_lists
from rowmill.io.vectors.source import BLOCK_BYTES, VectorBlock, VectorStream, decode, open_stream

_NPY_MAGIC = b"\x93NUMPY"

# Returns that many further rows of the matrix.
Take = Callable[[int], np.ndarray]


def is_array(head: bytes) -> bool:
    return head.startswith(_NPY_MAGIC) or head[4:9] == b"\0\0\0\0{"


def token_file(path: Path, suffix: str = ".json") -> Path:
    """`a.npy` and `a.npy.gz` have their tokens in `a.npy.tokens.json`."""
    if path.suffix.lower() in (".gz", ".zip"):
        path = path.with_suffix("")
    return path.with_name(f"{path.name}.tokens{suffix}")


def parked_tokens(path: Path, matrix: os.stat_result) -> Path:
    """Return where the tokens of one version of the matrix lie while it is being replaced."""
    return token_file(path, f".rowmill-{matrix.st_ino}-{matrix.st_size}.json")


def find_tokens(path: Path) -> Path:
    places = [token_file(path, suffix) for suffix in (".json", ".txt")]
    parked = parked_tokens(path, path.stat())  # Only a write that was killed leaves these.
    if found := next((place for place in (parked, *places) if place.exists()), None):
        return found
    raise ValueError(
        f"{path} holds numbers but no tokens: pass tokens=, as a list or a file, "
        f"or put them in {places[0].name} or {places[1].name} beside it"
    )


def read_tokens(path: Path) -> list[str]:
    """Return a JSON list, a JSON object from token to row, or one token a line."""
    with open_stream(path) as source:
        source.as_utf8()
        text = decode(b"".join(iter(source.read, b"")))
    if path.name.lower().endswith((".json", ".json.gz")):
        try:
            listed = jsontext.parse(text.encode(errors="surrogatepass"), "the token list")
            return token_lists.in_order(listed, "the token list")
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path}: {error}") from None
    lines = text.replace("\r\n", "\n").rstrip("\n")
    return lines.split("\n") if lines else []


def read_blocks(
    source: VectorStream, tokens: list[str], limit: int | None
) -> Iterator[VectorBlock]:
    source.unit = "row"
    opener = _open_npy if source.peek(6) == _NPY_MAGIC else _open_safetensors
    rows, width, take = opener(source)
    if rows != len(tokens):
        raise ValueError(f"{source.name} has {rows} rows, but there are {len(tokens)} tokens")
    if not width:
        raise ValueError(f"{source.name}: its rows hold no numbers")
    wanted = rows if limit is None else min(rows, limit)
    step = max(1, BLOCK_BYTES // (4 * width))
    for start in range(0, max(wanted, 1), step):
        stop = min(start + step, wanted)
        yield VectorBlock(tokens[start:stop], take(stop - start), range(start, stop))
    while wanted == rows and source.read(BLOCK_BYTES):  # Archives check their sum at the end.
        pass


def _read_exactly(source: VectorStream, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        if not (more := source.read(min(size - len(data), BLOCK_BYTES))):
            raise ValueError(f"{source.name}: the file ends before its last row")
        data += more
    return data


def _open_npy(source: VectorStream) -> tuple[int, int, Take]:
    npy = np.lib.format
    try:
        old = npy.read_magic(source) == (1, 0)
        read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
        shape, by_column, dtype = read_header(source)
    except (ValueError, tokenize.TokenError) as error:
        raise ValueError(f"{source.name}: not a valid .npy header ({error})") from None
    if len(shape) != 2 or min(shape) < 0 or dtype.kind not in "fiu":
        raise ValueError(f"{source.name}: expected a matrix of numbers, found {dtype} {shape}")
    rows, width = shape
    if rows * width * dtype.itemsize > source.capacity:
        raise ValueError(f"{source.name}: the header claims {shape}, more than the file can hold")

    def take(count: int) -> np.ndarray:
        data = _read_exactly(source, count * width * dtype.itemsize)
        return np.frombuffer(data, dtype).reshape(count, width)

    if not by_column:
        return rows, width, take
    return _whole(take(rows).reshape(width, rows).T)


def _whole(matrix: np.ndarray) -> tuple[int, int, Take]:
    rest = matrix

    def take(count: int) -> np.ndarray:
        nonlocal rest
        block, rest = rest[:count], rest[count:]
        return block

    return len(matrix), matrix.shape[1], take


def _model2vec(source: VectorStream, header: tensorfile.Header) -> np.ndarray:
    """A token's vector is the row that `mapping` names for it, times its entry in `weights`."""
    tensors, position = {}, header.length
    for name, (spec, offset) in sorted(header.tensors.items(), key=lambda item: item[1][1]):
        if offset < position or not spec.nbytes:
            raise ValueError(f"{source.name}: the tensor {name!r} is empty or overlaps another")
        data = _read_exactly(source, offset - position + spec.nbytes)
        tensor = torch.frombuffer(data, dtype=spec.dtype, offset=offset - position)
        tensors[name], position = tensor.reshape(spec.shape), offset + spec.nbytes
    matrix = tensors["embeddings"].float()
    mapping = tensors.get("mapping", torch.arange(len(matrix), device="cpu")).long()
    weights = tensors.get("weights", torch.ones_like(mapping))
    in_range = ((mapping >= 0) & (mapping < len(matrix))).all()
    if mapping.ndim != 1 or weights.shape != mapping.shape or not in_range:
        raise ValueError(f"{source.name}: its 'weights' or 'mapping' do not fit its 'embeddings'")
    return matrix[mapping].mul_(weights.float()[:, None]).numpy()


def _open_safetensors(source: VectorStream) -> tuple[int, int, Take]:
    header = tensorfile.read_header(source.read, source.name, source.capacity)
    matrices = {
        name: (spec, offset)
        for name, (spec, offset) in header.tensors.items()
        if len(spec.shape) == 2 and spec.dtype.is_floating_point
    }
    if len(matrices) != 1:
        found = ", ".join(list(matrices)[:8]) or "none"
        raise ValueError(f"{source.name}: expected one floating-point matrix, found {found}")
    [(name, (spec, offset))] = matrices.items()
    if name == "embeddings" and {"weights", "mapping"} & set(header.tensors):
        return _whole(_model2vec(source, header))
    for other, (own, _) in header.tensors.items():
        if own.shape == spec.shape[:1] and own.dtype.is_floating_point:
            source.note("tensors with a number for each row, which are not applied", 0, other)
    for position in range(header.length, offset, BLOCK_BYTES):
        _read_exactly(source, min(BLOCK_BYTES, offset - position))
    rows, width = spec.shape

    def take(count: int) -> np.ndarray:
        if not count:
            return np.empty((0, width), np.float32)
        data = _read_exactly(source, count * width * spec.dtype.itemsize)
        return torch.frombuffer(data, dtype=spec.dtype).reshape(count, width).float().numpy()

    return rows, width, take
