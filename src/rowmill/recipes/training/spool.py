"""Encoded rows on disk, so that epochs parse nothing and shuffle in bounded memory."""

import math
import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash

from rowmill.recipes.features.rows import EncodedRows, regroup

PAGE_ROWS = 256
WINDOW_BYTES = 24 << 20
_MIN_WINDOW_PAGES = 16


class Spool:
    """Pages of consecutive rows in a nameless file, which vanishes however the process ends."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._starts: list[int] = []
        self._open_page: list[EncodedRows] = []
        self._bytes = self._rows = 0
        self.digest = xxhash.xxh3_128()

    def __len__(self) -> int:
        return self._rows

    def close(self) -> None:
        self._file.close()

    def append(self, rows: EncodedRows) -> None:
        self._rows += len(rows)
        pages, self._open_page = regroup([*self._open_page, rows], PAGE_ROWS), []
        for page in pages:
            if len(page) == PAGE_ROWS:
                self._write(page)
            else:
                self._open_page = [page]

    def finish(self) -> None:
        while self._open_page:
            self._write(self._open_page.pop())

    def _write(self, page: EncodedRows) -> None:
        self._starts.append(self._file.tell())
        pickle.dump(page, self._file, protocol=5)
        for array in page.arrays():
            self.digest.update(np.ascontiguousarray(array).data)
            self._bytes += array.nbytes

    def _read(self, page: int) -> EncodedRows:
        self._file.seek(self._starts[page])
        return pickle.load(self._file)

    def in_order(self) -> Iterator[EncodedRows]:
        for first in range(0, len(self._starts), _MIN_WINDOW_PAGES):
            pages = range(len(self._starts))[first : first + _MIN_WINDOW_PAGES]
            yield EncodedRows.join([self._read(page) for page in pages])

    def shuffled(self, rng: np.random.Generator) -> Iterator[EncodedRows]:
        """Every row once, a shuffled window at a time.

        Each window takes one random page from every stretch of the file. So it has the file's mix
        of labels even when the file is sorted by them, which a sliding buffer would not have.
        """
        pages = len(self._starts)
        windows = min(math.ceil(self._bytes / WINDOW_BYTES), math.ceil(pages / _MIN_WINDOW_PAGES))
        stretches = np.arange(math.ceil(pages / windows) * windows).reshape(-1, windows)
        for chosen in rng.permuted(stretches, axis=1).T:
            window = EncodedRows.join([self._read(page) for page in chosen if page < pages])
            order = rng.permutation(len(window))
            for part in np.array_split(order, math.ceil(len(order) / (1 << 14))):
                yield window[part]
