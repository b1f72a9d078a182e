"""libsvm's lines, as in `+1 qid:3 7:0.5 12:1 # note`, and libffm's, as in `1 0:7:0.5 1:12:1`.

The label may be a list joined by commas, or be absent. libsvm's features are one weighted bag, and
each of libffm's fields is one.
"""

import functools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from rowmill.recipes.data.limits import MAX_COLUMNS
from rowmill.recipes.data.names import key, shown
from rowmill.recipes.data.reading.blocks import TextBlock, TextFile
from rowmill.recipes.data.reading.chunk import Chunk, Deferred
from rowmill.recipes.data.reading.layout import Expected
from rowmill.recipes.data.reading.lines import filled_lines
from rowmill.recipes.data.reading.numbers import NumberReader
from rowmill.recipes.data.values.series import flat, nested
from rowmill.recipes.data.values.weighted import LARGEST, WeightedItems

LABEL, QUERY, FEATURES = "label", "qid", "features"

_FIELD = re.compile(r"field_([0-9]+)")
_SAMPLE_LINES = 200
_NUMBER = r"[-+]?+(?:[0-9]++\.?+[0-9]*+|\.[0-9]++)(?:[eE][-+]?+[0-9]++)?+"
# A line's start: numeric labels, a query, and the first feature or else the line's end.
_START = re.compile(
    rf"(?:{_NUMBER}(?:,{_NUMBER})*+(?:\s++|$))?(?P<query>qid:\S++\s*+)?"
    rf"(?:(?P<field>[0-9]++:)?(?P<feature>[0-9]++:{_NUMBER})(?:\s|$)|$)"
)


class Dialect(NamedTuple):
    """What a file's first lines show."""

    has_fields: bool
    has_queries: bool

    @property
    def name(self) -> str:
        return "libffm" if self.has_fields else "libsvm"


def dialect_of(head: str, expected: Expected) -> Dialect | None:
    """Return None unless the first line, which is thus no header, and most others are libsvm's."""
    lines = (line.partition("#")[0].strip() for line in head.split("\n", _SAMPLE_LINES)[:-1])
    sample = [_START.match(line) for line in lines if line]
    starts = [start for start in sample if start]
    if len(starts) <= len(sample) / 2 or not sample[0]:
        return None
    has_queries = any(start["query"] for start in starts)
    if first := next((start for start in starts if start["feature"]), None):
        return Dialect(bool(first["field"]), has_queries)
    # Bare labels are rows without features only to a model that was trained on such files.
    if not expected.weighted:
        return None
    return Dialect(any(map(_FIELD.fullmatch, expected.weighted)), has_queries)


class _ParsedLines(NamedTuple):
    lines: np.ndarray  # their numbers
    labels: pl.Series
    queries: pl.Series
    features: WeightedItems
    fields: np.ndarray  # of each feature; empty in libsvm's format


class LibsvmFile:
    """Has the columns `label`, perhaps `qid`, and `features` or else `field_0` and so on."""

    def __init__(self, file: TextFile, dialect: Dialect, expected: Expected) -> None:
        self.file, self.size, self._dialect = file, file.size, dialect
        self.title = self.origin = str(file.path)
        self._fields: set[int] = set()
        if dialect.has_fields and expected.weighted:
            named = (_FIELD.fullmatch(key(name)) for name in expected.names)
            self._fields = {int(match[1]) for match in named if match}
        if dialect.has_fields and not self._fields:
            for block in file.blocks():
                self._fields.update(np.unique(self._parsed(block).fields).tolist())
                if len(self._fields) > MAX_COLUMNS:  # The dataset refuses so many.
                    break
        self.names = self._names()

    def _names(self) -> tuple[str, ...]:
        others = (LABEL, QUERY) if self._dialect.has_queries else (LABEL,)
        if not self._dialect.has_fields:
            return (*others, FEATURES)
        return (*others, *(f"field_{number}" for number in sorted(self._fields)))

    @staticmethod
    def share_fields(parts: Sequence["LibsvmFile"]) -> None:
        """Give the parts of one table the same columns. A field may be empty in a whole file."""
        fields = {number for part in parts for number in part._fields}
        for part in parts:
            part._fields = fields
            part.names = part._names()

    def deferred(
        self, spellings: Mapping[str, str], numeric: Collection[str]
    ) -> Iterator[Deferred]:
        return (functools.partial(self._chunks, block, spellings) for block in self.file.blocks())

    def _chunks(self, block: TextBlock, spellings: Mapping[str, str]) -> list[Chunk]:
        parsed = self._parsed(block)
        by_field = np.argsort(parsed.fields, kind="stable")
        fields = parsed.fields[by_field]

        def column(own: str) -> pl.Series:
            if own in (LABEL, QUERY):
                return parsed.labels if own == LABEL else parsed.queries
            features = parsed.features
            if match := _FIELD.fullmatch(own):
                start, end = fields.searchsorted([int(match[1]), int(match[1]) + 1])
                features = features.take(by_field[start:end])
            return features.nonzero().column(len(parsed.lines))

        cells = {name: column(own).alias(name) for name, own in spellings.items()}
        return [Chunk(cells, f"{self.title}, line", parsed.lines, block.done, NumberReader("."))]

    def _parsed(self, block: TextBlock) -> _ParsedLines:
        words, rows, lines = _words_of(block)
        first, second, third = words.str.splitn(":", 3).struct.unnest()
        is_label = second.is_null().to_numpy() & (np.diff(rows, prepend=-1) > 0)
        is_query = (first == QUERY).to_numpy() & ~is_label
        labels, places = flat(first.filter(is_label).str.split(","))
        queries = pl.repeat("", len(lines), eager=True)
        queries.scatter(rows[is_query], second.filter(is_query))

        is_feature = ~(is_label | is_query)
        if self._dialect.has_fields:
            numbers = first.filter(is_feature).cast(pl.UInt32, strict=False)
            fields, is_valid = numbers.fill_null(0).to_numpy(), numbers.is_not_null()
            items, written = second.filter(is_feature), third.filter(is_feature)
        else:
            fields, is_valid = np.empty(0, np.uint32), third.filter(is_feature).is_null()
            items, written = first.filter(is_feature), second.filter(is_feature)
        values = written.cast(pl.Float64, strict=False).to_numpy()
        is_valid &= items.fill_null("") != ""
        if not (are_valid := is_valid.to_numpy() & (abs(values) <= LARGEST)).all():
            place = int(np.flatnonzero(is_feature)[are_valid.argmin()])
            raise self._fault(words[place], lines[rows[place]])
        return _ParsedLines(
            lines,
            nested(labels, rows[is_label][places], len(lines)),
            queries,
            WeightedItems(items, values, rows[is_feature]),
            fields,
        )

    def _fault(self, word: str, line: int) -> ValueError:
        form = "field:index:value" if self._dialect.has_fields else "index:value"
        return ValueError(
            f"{self.title}, line {line}: {shown(word)} is not {form}, as {self._dialect.name}'s "
            "format has it, with a finite value within the range of float32"
        )


def _words_of(block: TextBlock) -> tuple[pl.Series, np.ndarray, np.ndarray]:
    """Return the words outside comments, the row of each, and the line of each row."""
    texts, lines = filled_lines(block)
    if b"#" in block.text:
        texts = texts.str.replace("#.*", "")
        is_filled = texts.str.contains(r"\S")
        texts, lines = texts.filter(is_filled), lines[is_filled.to_numpy()]
    if b"\t" in block.text or not block.text.isascii():
        texts = texts.str.replace_all(r"[\s--[ ]]", " ")
    words, rows = flat(texts.str.split(" "))
    is_word = words != ""
    return words.filter(is_word), rows[is_word.to_numpy()], lines
