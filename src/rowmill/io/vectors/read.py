"""`read_vectors`: from blocks of a file to one table."""

import math
import mmap
import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from rowmill.io.vectors import arrays, detect
from rowmill.io.vectors.source import VectorBlock, VectorStream, open_stream
from rowmill.io.vectors.tokens import in_order


@dataclass(frozen=True, eq=False, repr=False)
class Vectors:
    """`weights[i]` is the vector of `tokens[i]`. `missing` are those that the file lacked."""

    tokens: list[str]
    weights: torch.Tensor
    missing: list[str]

    def __repr__(self) -> str:
        rows, width = self.weights.shape
        return f"Vectors({rows} tokens, width {width}, {len(self.missing)} missing)"


def read_vectors(
    path: str | os.PathLike[str],
    vocab: Iterable[str] | Mapping[str, int] | None = None,
    limit: int | None = None,
    *,
    tokens: Iterable[str] | Mapping[str, int] | str | os.PathLike[str] | None = None,
    seed: int = 0,
) -> Vectors:
    """Read GloVe, word2vec, fastText `.vec`, `.npy` or safetensors vectors as float32.

    The format is told from the content, and the file may be compressed or zipped.

    Args:
        vocab: the tokens wanted, in row order. Those that the file lacks get random rows at the
            file's scale and are listed in `.missing`.
        limit: read only the first `limit` vectors of the file.
        tokens: the token of each row of a `.npy` or safetensors file, or a file that lists them.
            The default is the path with `.tokens.json` or `.tokens.txt` added.
        seed: seeds the rows of missing tokens.
    """
    if limit is not None and (limit := operator.index(limit)) < 0:
        raise ValueError(f"limit must be at least 0, not {limit}")
    wanted = None if vocab is None else in_order(vocab, "vocab")
    generator = np.random.default_rng(seed)
    with open_stream(Path(path)) as source:
        blocks = _checked(source, _blocks(source, Path(path), limit, tokens))
        vectors = _gather(blocks) if wanted is None else _select(blocks, wanted, generator)
    source.warn(stacklevel=2)
    return vectors


def each_block(path: Path) -> Iterator[VectorBlock]:
    """Yield what `read_vectors(path)` gives, a block at a time."""
    with open_stream(path) as source:
        yield from _checked(source, _blocks(source, path, None, None))
    source.warn(stacklevel=2)


def _blocks(
    source: VectorStream, path: Path, limit: int | None, tokens: object
) -> Iterator[VectorBlock]:
    if arrays.is_array(source.peek(9)):
        listed = arrays.find_tokens(path) if tokens is None else tokens
        if isinstance(listed, str | os.PathLike):
            listed = arrays.read_tokens(Path(listed))
        return arrays.read_blocks(source, in_order(listed, "tokens"), limit)
    if tokens is not None:
        raise ValueError(f"{path} names its own tokens; to choose among them, pass vocab=")
    return detect.read_blocks(source, limit)


def _checked(source: VectorStream, blocks: Iterator[VectorBlock]) -> Iterator[VectorBlock]:
    """Narrow to float32, keep each token's first vector, and note what is amiss."""
    seen: set[str] = set()
    for tokens, values, places in blocks:
        with np.errstate(over="ignore"):
            values = values.astype(np.float32, copy=False)
        if not (finite := np.isfinite(values)).all():
            for row in np.flatnonzero(~finite.all(axis=1)).tolist():
                source.note("vectors that hold NaN or infinity", places[row], tokens[row])
        fresh = set(tokens)
        if len(fresh) == len(tokens) and seen.isdisjoint(fresh):
            seen |= fresh
            yield VectorBlock(tokens, values, places)
            continue
        keep = []
        for row, token in enumerate(tokens):
            if token in seen:
                source.note("duplicate tokens, of which the first is kept", places[row], token)
            else:
                seen.add(token)
                keep.append(row)
        yield VectorBlock(
            [tokens[row] for row in keep], values[keep], [places[row] for row in keep]
        )


def _gather(blocks: Iterator[VectorBlock]) -> Vectors:
    """Join the blocks. No header is trusted with an allocation, and no row is held twice."""
    tokens: list[str] = []
    held = []
    for block in blocks:
        tokens += block.tokens
        # Unlike the heap, a mapping goes back to the system as soon as it is dropped.
        pages = mmap.mmap(-1, max(1, block.values.nbytes), access=mmap.ACCESS_COPY)
        held.append(np.ndarray(block.values.shape, np.float32, pages))
        held[-1][:] = block.values
    weights = torch.empty(len(tokens), held[0].shape[1], dtype=torch.float32, device="cpu")
    end = len(tokens)
    while held:
        values = held.pop()
        weights.numpy()[end - len(values) : end] = values
        end -= len(values)
    return Vectors(tokens, weights, [])


def _select(
    blocks: Iterator[VectorBlock], vocab: list[str], generator: np.random.Generator
) -> Vectors:
    wanted = set(vocab)
    squares, count = 0.0, 0

    def chosen() -> Iterator[VectorBlock]:
        nonlocal squares, count
        for tokens, values, _ in blocks:
            finite = values[np.isfinite(values)]
            squares += float(np.square(finite, dtype=np.float64).sum())
            count += finite.size
            keep = [row for row, token in enumerate(tokens) if token in wanted]
            yield VectorBlock([tokens[row] for row in keep], values[keep], keep)

    found = _gather(chosen())
    present = set(found.tokens)
    missing = [token for token in dict.fromkeys(vocab) if token not in present]
    random = generator.standard_normal((len(missing), found.weights.shape[1]), np.float32)
    random *= math.sqrt(squares / count) if count else 1.0
    rows = {token: row for row, token in enumerate(found.tokens + missing)}
    order = np.array([rows[token] for token in vocab], np.int64)
    weights = found.weights.new_empty(len(vocab), found.weights.shape[1])
    known = order < len(present)
    weights.numpy()[known] = found.weights.numpy()[order[known]]
    weights.numpy()[~known] = random[order[~known] - len(present)]
    return Vectors(vocab, weights, missing)
