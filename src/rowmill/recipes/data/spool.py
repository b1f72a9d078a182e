"""Encoded rows on disk, so that epochs parse nothing and shuffle in bounded memory."""

import math
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import xxhash

from rowmill.recipes.data.features.rows import EncodedRows

PAGE_ROWS = 256
WINDOW_BYTES = 24 << 20
_MIN_WINDOW_PAGES = 16


class Spool:
    """Pages of consecutive rows in a nameless file, which vanishes however the process ends.

    The file holds whatever flat arrays `EncodedRows.flat` gives, many pages of each at a time.
    """

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._lock = threading.Lock()  # of the file's position
        self._pages: list[np.ndarray] = []  # for each, its arrays' [place in the file, length]
        self._forms: list[np.ndarray] = []  # an empty array of each one's type and width
        self._open_page: list[EncodedRows] = []
        self._bytes = self._rows = 0
        # An unfinished run is known by this, so what goes into it must stay as it is.
        self.digest = xxhash.xxh3_128()

    def __len__(self) -> int:
        return self._rows

    def close(self) -> None:
        with self._lock:
            self._file.close()

    def append(self, rows: EncodedRows) -> None:
        self._rows += len(rows)
        if self._open_page:
            room = PAGE_ROWS - len(self._open_page[0])
            self._open_page, rows = [EncodedRows.join([*self._open_page, rows[:room]])], rows[room:]
            if len(self._open_page[0]) < PAGE_ROWS:
                return
            self._write(self._open_page.pop())
        whole = len(rows) - len(rows) % PAGE_ROWS
        self._write(rows[:whole])
        self._open_page = [rows[whole:]] if whole < len(rows) else []

    def finish(self) -> None:
        while self._open_page:
            self._write(self._open_page.pop())

    def _write(self, rows: EncodedRows) -> None:
        if not len(rows):
            return
        arrays = [np.ascontiguousarray(array) for array in rows.flat()]
        self._forms = self._forms or [array[:0].copy() for array in arrays]
        cuts = rows.flat_cuts(np.append(np.arange(0, len(rows), PAGE_ROWS), len(rows)))
        self._note(rows, arrays)
        places = []
        for array, own in zip(arrays, cuts, strict=True):
            row_bytes = array.itemsize * math.prod(array.shape[1:])
            places.append(self._file.tell() + own[:-1] * row_bytes)
            self._file.write(array.data)
        self._pages += list(np.stack([np.transpose(places), np.diff(cuts).T], axis=2))

    def _note(self, rows: EncodedRows, flat: list[np.ndarray]) -> None:
        """Add each page's `arrays` to the digest. Without lists, they are the flat ones."""
        has_lists = rows.bags or rows.targets.lists is not None
        flat = [array for array in flat if array.size]
        for start in range(0, len(rows), PAGE_ROWS):
            page = slice(start, start + PAGE_ROWS)
            for array in rows[page].arrays() if has_lists else [whole[page] for whole in flat]:
                self.digest.update(np.ascontiguousarray(array).data)
                self._bytes += array.nbytes

    def _read(self, pages: Sequence[int]) -> EncodedRows:
        arrays, extents = [], np.stack([self._pages[page] for page in pages], axis=1)
        for form, own in zip(self._forms, extents, strict=True):
            arrays.append(array := np.empty((own[:, 1].sum(), *form.shape[1:]), form.dtype))
            start = 0
            with self._lock:
                for place, length in own.tolist() if array.size else ():
                    self._file.seek(place)
                    self._file.readinto(array[start : (start := start + length)].data)
        return EncodedRows.of_flat(arrays)

    def in_order(self) -> Iterator[EncodedRows]:
        pages = range(len(self._pages))
        return (self._read(pages[p : p + _MIN_WINDOW_PAGES]) for p in pages[::_MIN_WINDOW_PAGES])

    def shuffled(self, rng: np.random.Generator) -> Iterator[EncodedRows]:
        """Every row once, a shuffled window at a time.

        Each window takes one random page from every stretch of the file. So it has the file's mix
        of labels even when the file is sorted by them, which a sliding buffer would not have.
        """
        pages = len(self._pages)
        windows = min(math.ceil(self._bytes / WINDOW_BYTES), math.ceil(pages / _MIN_WINDOW_PAGES))
        stretches = np.arange(math.ceil(pages / windows) * windows).reshape(-1, windows)
        for chosen in rng.permuted(stretches, axis=1).T:
            window = self._read([page for page in chosen if page < pages])
            order = rng.permutation(len(window))
            for part in np.array_split(order, math.ceil(len(order) / (1 << 14))):
                yield window[part]
