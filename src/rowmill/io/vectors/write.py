"""`write_vectors`: the formats that `read_vectors` reads."""

import codecs
import contextlib
import glob
import gzip
import json
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, BinaryIO, cast

import numpy as np
import torch

from rowmill.cpu import fork
from rowmill.io import disk, tensorfile
from rowmill.io.vectors import arrays, detect, text
from rowmill.io.vectors.source import BLOCK_BYTES, decode
from rowmill.io.vectors.tokens import in_order

Matrix = torch.Tensor | np.ndarray

_FORMATS = ("word2vec", "word2vec-binary", "glove", "fasttext", "npy", "safetensors")
_ARRAYS = ("npy", "safetensors")  # whose tokens go into a second file
_BY_SUFFIX = {
    ".bin": "word2vec-binary",
    ".vec": "fasttext",
    ".npy": "npy",
    ".safetensors": "safetensors",
}
# The one float32 whose shortest spelling comes back as its neighbour when parsed through float64.
_MISREAD = np.uint32(0x15AE43FD).view(np.float32)


def write_vectors(
    path: str | os.PathLike[str],
    tokens: Iterable[str] | Mapping[str, int],
    weights: torch.Tensor | np.ndarray,
    format: str | None = None,
) -> None:
    """Write one float32 vector for each token. An existing file is replaced only on success.

    Args:
        path: the file to write.
        tokens: the rows' tokens in order, or a mapping from each token to its row.
        weights: a matrix with one row for each token.
        format: "word2vec" (text), "word2vec-binary", "glove", "fasttext", "npy" or "safetensors".
            The default follows the suffix: `.bin`, `.vec`, `.npy`, `.safetensors`, and otherwise
            word2vec text. A further `.gz` or `.zip` compresses. "npy" and "safetensors" put the
            tokens beside the file, in its name with `.tokens.json` added.
    """
    path = Path(path)
    inner, format = _unpacked(path), _format_of(path) if format is None else format
    if format not in _FORMATS:
        raise ValueError(f"format must be one of {', '.join(_FORMATS)}, not {format!r}")
    names = in_order(tokens, "tokens")
    matrix = _matrix(weights, names)
    if format in _ARRAYS:
        replacing, write = _replacing_with_tokens(path, names), _write_array
    else:
        replacing, write = disk.replacing(path), _write_labelled_rows
    with replacing as file, _compressing(file, path, inner.name) as stream:
        write(stream, names, matrix, format)


@contextlib.contextmanager
def _replacing_with_tokens(path: Path, tokens: list[str]) -> Iterator[BinaryIO]:
    """Replace a matrix and its token file, so that a kill leaves no mixed pair.

    Two files cannot be renamed at once. So while the matrix is renamed, the old and the new tokens
    are both parked, each under a name that says which matrix it belongs to.
    """
    _refuse_shared_tokens(path, tokens)
    listing = arrays.token_file(path)
    try:
        with disk.replacing(path) as file:
            yield file
            file.flush()
            _unpark_tokens(path)
            if listing.exists() and path.exists():
                os.replace(listing.resolve(), arrays.parked_tokens(path, path.stat()))
            with disk.replacing(arrays.parked_tokens(path, os.fstat(file.fileno()))) as parked:
                parked.write(json.dumps(tokens).encode())
    finally:
        _unpark_tokens(path)


def _unpark_tokens(path: Path) -> None:
    """Put the tokens of the matrix that is now at `path` in their place, and remove any others."""
    if path.exists() and (own := arrays.parked_tokens(path, path.stat())).exists():
        os.replace(own, arrays.token_file(path).resolve())
        disk.sync_folder(path.parent)
    for other in path.parent.glob(
        glob.escape(arrays.token_file(path, ".rowmill-").name) + "*.json"
    ):
        other.unlink()


def _refuse_shared_tokens(path: Path, tokens: list[str]) -> None:
    """A matrix and its compressed copies have one token file."""
    listing = arrays.token_file(path)
    for other in (Path(f"{_unpacked(path)}{suffix}") for suffix in ("", ".gz", ".zip")):
        is_shared = other != path and other.is_file() and listing.exists()
        if is_shared and arrays.read_tokens(listing) != tokens:
            raise FileExistsError(
                f"{listing} also holds the tokens of {other}, which differ; choose another name"
            )


def files_written(path: Path) -> list[Path]:
    """Return the files that `write_vectors` replaces, in the format of the suffix."""
    return [path, arrays.token_file(path)] if _format_of(path) in _ARRAYS else [path]


def _unpacked(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in (".gz", ".zip") else path


def _format_of(path: Path) -> str:
    return _BY_SUFFIX.get(_unpacked(path).suffix.lower(), "word2vec")


def _matrix(weights: Matrix, tokens: list[str]) -> Matrix:
    if isinstance(weights, torch.Tensor):
        real = not weights.is_complex()
    else:
        weights = np.asarray(weights)
        real = weights.dtype.kind in "fiub"
    if not real:
        raise TypeError(f"weights must be real numbers, not {weights.dtype}")
    if weights.ndim != 2 or len(weights) != len(tokens) or not weights.shape[1]:
        shape = tuple(weights.shape)
        raise ValueError(f"weights must be one row for each of {len(tokens)} tokens, not {shape}")
    first: dict[str, int] = {}
    for position, token in enumerate(tokens):
        if first.setdefault(token, position) != position:
            raise ValueError(
                f"duplicate token {token!r} at positions {first[token]} and {position}"
            )
    return weights


@contextlib.contextmanager
def _compressing(file: BinaryIO, path: Path, member: str) -> Iterator[IO[bytes]]:
    if path.suffix.lower() == ".gz":
        with gzip.GzipFile(member, "wb", 6, file, mtime=0) as packed:
            yield cast(IO[bytes], packed)
    elif path.suffix.lower() == ".zip":
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            with archive.open(member, "w", force_zip64=True) as stream:
                yield stream
    else:
        yield file


def _blocks(matrix: Matrix) -> Iterator[tuple[int, np.ndarray]]:
    step = max(1, BLOCK_BYTES // (4 * matrix.shape[1]))
    for start in range(0, len(matrix), step):
        block = matrix[start : start + step]
        if isinstance(block, torch.Tensor):
            block = block.detach().cpu()
            block = (block if block.dtype == torch.float64 else block.float()).numpy()
        try:
            with np.errstate(over="raise"):
                block = np.ascontiguousarray(block, "<f4")
        except FloatingPointError:
            raise ValueError("weights hold a value that is too large for float32") from None
        yield start, block


def _write_array(stream: IO[bytes], tokens: list[str], matrix: Matrix, format: str) -> None:
    shape = tuple(matrix.shape)
    if format == "npy":
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(stream, header)
    else:
        stream.write(tensorfile.encode_header({"weights": tensorfile.Spec(torch.float32, shape)}))
    for _, block in _blocks(matrix):
        stream.write(block.tobytes())


def _write_labelled_rows(stream: IO[bytes], tokens: list[str], matrix: Matrix, format: str) -> None:
    binary = format == "word2vec-binary"
    if format != "glove":
        stream.write(b"%d %d\n" % tuple(matrix.shape))
    elif not tokens:
        raise ValueError("a GloVe file has no header, so it needs at least one vector")
    elif detect.could_mislead(_label(tokens[0], 0, binary)):  # Readers drop the first mark.
        stream.write(codecs.BOM_UTF8)
    ending = b" \n" if format == "fasttext" else b"\n"
    for start, block in _blocks(matrix):
        rows = [row.tobytes() for row in block] if binary else _spelled(block)
        lines = (_label(tokens[i], i, binary) + row + ending for i, row in enumerate(rows, start))
        stream.write(b"".join(lines))


def _label(token: str, position: int, binary: bool) -> bytes:
    """Return the token and the separator after it, if they will read back as this token."""
    try:
        data = token.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        data = b""
    words = data.split()
    if data and decode(data) == token:
        if words == [data]:
            return data + b" "
        if not binary and data == data.strip() and not set(data) & set(b"\t\r\n"):
            # Only a tab tells the 66 of "route 66" from the first value.
            return data + (b"\t" if any(map(text.looks_numeric, words[1:])) else b" ")
    raise ValueError(
        f"token {token!r} at position {position} would not read back from this format; "
        "npy and safetensors take any token"
    )


def _spelled(block: np.ndarray) -> list[bytes]:
    """Return each row in the fewest digits that read back exactly."""
    if fork.forked or (np.abs(block) == _MISREAD).any():  # Polars' threads do not survive a fork.
        return [b" ".join(b"%.8e" % value for value in row) for row in block.tolist()]
    import polars as pl

    frame = pl.from_numpy(block, orient="row")
    return frame.write_csv(include_header=False, separator=" ").encode().splitlines()
