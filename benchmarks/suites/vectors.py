"""Reading 400,000 x 50 pretrained vectors, beside gensim.

The file is made up, in the shape of glove.6B.50d: lower-case words and five significant digits.
Every read runs in a fresh process, with the file in the page cache. rowmill's time and memory
include loading Polars; neither side's include importing torch or gensim.
"""

import tempfile
from pathlib import Path

import numpy as np
import xxhash

import rowmill as rm
from benchmarks.footprint import footprint, in_fresh_process
from benchmarks.timing import Figure

ROWS, WIDTH = 400_000, 50


def make_files(paths):
    rng = np.random.default_rng(0)
    letters = rng.integers(ord("a"), ord("z") + 1, (2 * ROWS, 12), np.uint8)
    lengths = rng.integers(4, 13, 2 * ROWS)
    words = (row[:length].tobytes().decode() for row, length in zip(letters, lengths, strict=True))
    tokens = list(dict.fromkeys(words))[:ROWS]
    weights = rng.normal(0, 0.65, (ROWS, WIDTH))
    scale = 10 ** (4 - np.floor(np.log10(np.abs(weights))))
    for path in paths:
        rm.write_vectors(path, tokens, np.round(weights * scale) / scale)


def digest(tokens, weights):
    return xxhash.xxh3_64_hexdigest(" ".join(tokens).encode() + weights.tobytes())


def read_with_rowmill(path):
    read = rm.read_vectors
    with footprint() as cost:
        vectors = read(path)
    return cost, digest(vectors.tokens, vectors.weights.numpy())


def read_with_gensim(path):
    from gensim.models import KeyedVectors

    with footprint() as cost:
        vectors = KeyedVectors.load_word2vec_format(str(path), binary=path.suffix == ".bin")
    return cost, digest(vectors.index_to_key, vectors.vectors)


def run():
    with tempfile.TemporaryDirectory() as folder:
        paths = {"text": Path(folder, "vectors.txt"), "binary": Path(folder, "vectors.bin")}
        in_fresh_process(make_files, list(paths.values()))
        for kind, path in paths.items():
            readers = [read_with_rowmill, read_with_gensim] * 3
            costs, digests = zip(*(in_fresh_process(read, path) for read in readers), strict=True)
            assert len(set(digests)) == 1, "the readers disagree"
            ours, theirs = (Figure(c.seconds for c in costs[i::2]) for i in (0, 1))
            peaks = [max(c.peak for c in costs[i::2]) / (4 * ROWS * WIDTH) for i in (0, 1)]
            yield {
                "format": kind,
                "file_mb": path.stat().st_size / 1e6,
                "rowmill_s": ours,
                "gensim_s": theirs,
                "speedup": theirs / ours,
                "rowmill_peak_over_weights": peaks[0],
                "gensim_peak_over_weights": peaks[1],
            }
