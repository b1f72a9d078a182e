"""A column's table rows, for one token at a time."""

import collections
import functools
from collections.abc import Callable, Iterator

import numpy as np

from rowmill.kernels.jit import memory
from rowmill.kernels.keys.index import SLOT_SIZE, slot_count
from rowmill.kernels.records import encode as kernels
from rowmill.ops import backend
from rowmill.recipes.data import forks
from rowmill.recipes.data.features.tokens import TokenFeature
from rowmill.recipes.data.features.vocabulary import RARE, Vocabulary
from rowmill.recipes.data.values.identity import identity, likeness, may_change_text

_PIECE = 1 << 13  # tokens, after which a server's other threads get the interpreter's lock


class TokenIndex:
    """Does `TokenFeature.rows` without Polars. It keeps the tokens' hashes, and no strings."""

    def __init__(self, feature: TokenFeature) -> None:
        self._column, vocabulary = feature.column, feature.vocabulary
        self._warn_if_rounded = feature.warn_if_rounded
        alike = stand_ins(vocabulary) if self._column.has_identities else {}
        self.room = len(vocabulary) + len(alike)
        self._portable: dict[str, int] | None = None if backend.kernels_allowed() else {}
        self._find: Callable[[str], int | None]
        if self._portable is None:
            self._slots = memory.zeros(slot_count(self.room) * SLOT_SIZE)
            self.slots = self._slots.ctypes.data
            self._find = functools.partial(kernels.find_token(), self.slots, self.room)
        else:
            self._find = self._portable.get
        for first, tokens in _pieces(vocabulary):
            self._enter(tokens, np.arange(first, first + len(tokens), dtype=np.int32))
        self._enter(list(alike), np.array(list(alike.values()), np.int32))

    def _enter(self, tokens: list[str], rows: np.ndarray) -> None:
        if self._portable is None:
            kernels.enter_tokens()(self.slots, self.room, rows.ctypes.data, len(tokens), tokens)
        else:
            for token, row in zip(tokens, rows.tolist(), strict=True):
                self._portable.setdefault(token, row)

    def exact_row(self, token: str) -> int | None:
        """Return the row if the text is a token as it stands, which needs no cleaning."""
        return self._find(token)

    def row(self, spelling: str) -> int:
        row, column = self._find(spelling), self._column
        if not row and column.has_identities and may_change_text(spelling):
            self._warn_if_rounded([spelling])
            token = identity(spelling, column.day_first)
            row = self._find(token) or self._find(likeness(token))
        return row or RARE


def stand_ins(vocabulary: Vocabulary) -> dict[str, int]:
    """Return the row for each likeness that just one token has, and is spelled otherwise."""
    if forks.has_lost_polars():
        pairs = [
            (alike, row)
            for first, tokens in _pieces(vocabulary)
            for row, token in enumerate(tokens, first)
            if may_change_text(token) and (alike := likeness(token)) != token
        ]
    else:
        pairs = vocabulary.respelled.select("likeness", "row").rows()
    counts = collections.Counter(alike for alike, _ in pairs)
    return {alike: row for alike, row in pairs if counts[alike] == 1}


def _pieces(vocabulary: Vocabulary) -> Iterator[tuple[int, list[str]]]:
    """Yield tokens, behind the row of the first. Slicing needs none of Polars' threads."""
    tokens = vocabulary.entries.get_column("token")
    for first in range(1, len(tokens), _PIECE):
        yield first, tokens.slice(first, _PIECE).to_list()
