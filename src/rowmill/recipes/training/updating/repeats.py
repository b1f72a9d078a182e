"""Finding the rows of an update that the model has learnt already.

A single row that comes again proves nothing, because two visitors may do the same thing. So rows
count as repeats only together, where chance could not have brought them all back.
"""

from collections.abc import Sequence

import numpy as np

from rowmill.recipes.data.features.fingerprints import Source, source_of
from rowmill.recipes.models.folder import ledger

_FEWEST_BY_CHECKSUM = 8  # rows of an earlier file, for it to be known as a part of a larger one
_FEWEST_BY_ROW = 16
_FEWEST_DISTINCT = 8  # in a run of rows, since a sorted file has long runs of one common row
_USUAL_COPIES = 0.05  # If this share of the learnt rows are copies, honest rows do come again.


def new_rows(
    sources: Sequence[Source], learnt: Sequence[Source], latest: Sequence[Source] = ()
) -> list[np.ndarray]:
    """For each source, whether each of its rows is not among the `learnt` ones.

    Where equal rows are usual, a tiny input is a retry only if the `latest` update had it.
    Otherwise a stream of single rows would have each common row learnt once and never again.
    """
    everything = np.concatenate([source.fingerprints for source in sources])
    history, known = _History(learnt), learnt
    if _copy_share(history.ascending) > _USUAL_COPIES:
        known = [*(source for source in learnt if source.rows >= _FEWEST_BY_CHECKSUM), *latest]
    checksums = _Checksums(known)
    is_new = checksums.unknown(everything)
    # These are views, so a change to either shows in the other.
    by_source = np.split(is_new, np.cumsum([source.rows for source in sources[:-1]], dtype=int))
    for source, own in zip(sources, by_source, strict=True):
        own &= checksums.unknown(source.fingerprints)
        checksums.add(source)  # The same file may be named twice.
        if own.any():
            start = int(own.argmax())
            own[start : start + history.overlap(source.fingerprints[start:])] = False
    _drop_scattered(everything, is_new, learnt)
    for source, own in zip(sources, by_source, strict=True):
        if _lies_within(source.fingerprints[own], history.ascending):
            own[:] = False
    return by_source


def rows_recur(learnt: Sequence[Source]) -> bool:
    """Whether most of the learnt rows equal an earlier one, so that later rows will too."""
    return _copy_share(_History(learnt).ascending) > 0.5


def _copy_share(ascending: np.ndarray) -> float:
    return int((ascending[1:] == ascending[:-1]).sum()) / max(len(ascending), 1)


def entries_for(
    update: int, sources: Sequence[Source], is_new: Sequence[np.ndarray]
) -> list[ledger.Entry]:
    """The ledger's entries for an update that learnt these rows of its sources."""
    learnt = [
        source_of(source.name, source.fingerprints[own])
        for source, own in zip(sources, is_new, strict=True)
        if own.any()
    ]
    # The input as it came, with the rows that were skipped, is what a retry will bring.
    groupings = [learnt, sources, *([source] for source in sources)]
    known, others = {(source.rows, source.checksum) for source in learnt}, []
    for whole in map(ledger.checksum_of, groupings):
        if (whole.rows, whole.checksum) not in known:
            known.add((whole.rows, whole.checksum))
            others.append(whole)
    return [ledger.Entry(update, source) for source in (*learnt, *others)]


class _Checksums:
    """Recognises whole files of any size, with their rows in any order."""

    def __init__(self, learnt: Sequence[Source]) -> None:
        self._rows = np.array([source.rows for source in learnt], np.int64)
        self._sums = np.array([source.checksum for source in learnt], np.uint64)

    def add(self, source: Source) -> None:
        self._rows = np.append(self._rows, source.rows)
        self._sums = np.append(self._sums, np.uint64(source.checksum))

    def unknown(self, fingerprints: np.ndarray) -> np.ndarray:
        """Whether each row is left once known files are taken off the start and the end."""
        start = self._known_start(fingerprints)
        stop = len(fingerprints) - self._known_start(fingerprints[start:][::-1])
        is_left = np.zeros(len(fingerprints), bool)
        is_left[start:stop] = True
        return is_left

    def _known_start(self, fingerprints: np.ndarray) -> int:
        count, start = len(fingerprints), 0
        running = np.append(np.uint64(0), fingerprints.cumsum())
        is_evidence = (self._rows >= _FEWEST_BY_CHECKSUM) | (self._rows == count)
        while True:
            fits = is_evidence & (self._rows <= count - start)
            stops = start + self._rows[fits]
            matches = stops[running[stops] - running[start] == self._sums[fits]]
            if not len(matches):
                return start
            start = int(matches.max())


class _History:
    """The latest rows that were learnt, in their order."""

    def __init__(self, learnt: Sequence[Source]) -> None:
        kept = [source.fingerprints for source in learnt]
        self._rows = np.concatenate([np.empty(0, np.uint64), *kept])
        self._ends = np.cumsum([len(own) for own in kept])
        self._order = np.argsort(self._rows)
        self.ascending = self._rows[self._order]

    def overlap(self, fingerprints: np.ndarray) -> int:
        """How many rows at the start repeat the end of a learnt file, as in a sliding window.

        They may also end within that file, if no others follow them.
        """
        if len(fingerprints) < _FEWEST_BY_ROW:
            return 0
        first, stop = (self.ascending.searchsorted(fingerprints[0], s) for s in ("left", "right"))
        starts = self._order[first:stop]
        starts = starts[starts + _FEWEST_BY_ROW <= len(self._rows)]
        for offset in range(1, _FEWEST_BY_ROW):
            starts = starts[self._rows[starts + offset] == fingerprints[offset]]
        if len(starts) > _FEWEST_DISTINCT:  # These rows are commonplace.
            return 0
        longest = 0
        for start in starts:
            learnt = self._rows[start : start + len(fingerprints)]
            same = int(np.append(learnt == fingerprints[: len(learnt)], False).argmin())
            ends = self._ends[(self._ends >= start + _FEWEST_BY_ROW) & (self._ends <= start + same)]
            length = same if same == len(fingerprints) else int(ends.max(initial=start) - start)
            if len(np.unique(fingerprints[:length])) >= _FEWEST_DISTINCT:
                longest = max(longest, length)
        return longest


def _drop_scattered(fingerprints: np.ndarray, is_new: np.ndarray, learnt: Sequence[Source]) -> None:
    """Clear `is_new` for the rows of each learnt file that lies whole among the new ones."""
    files = [own.fingerprints for own in learnt if 0 < len(own.fingerprints) < len(fingerprints)]
    if not files:
        return
    places = np.flatnonzero(is_new)
    places = places[np.argsort(fingerprints[places])]
    ascending = fingerprints[places]
    for own in files:
        if _lies_within(own, ascending):
            own = np.sort(own)
            # The n-th copy of a row in that file takes the n-th copy among the new ones.
            found = ascending.searchsorted(own) + np.arange(len(own)) - own.searchsorted(own)
            is_new[places[found]] = False
            places, ascending = np.delete(places, found), np.delete(ascending, found)


def _lies_within(some: np.ndarray, ascending: np.ndarray) -> bool:
    """Whether `some` rows are all among the others, and mostly there only once.

    Common rows would all be there by chance, but then they would be there many times.
    """
    if not _FEWEST_BY_ROW <= len(some) <= len(ascending):
        return False
    if not _copies(some[:_FEWEST_BY_ROW], ascending).all():  # the quick way out
        return False
    distinct, counts = np.unique(some, return_counts=True)
    copies = _copies(distinct, ascending)
    return bool((copies >= counts).all() and (copies == 1).sum() >= len(some) / 2)


def _copies(fingerprints: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    return ascending.searchsorted(fingerprints, "right") - ascending.searchsorted(fingerprints)
