"""Adding pairs of words to texts that were read as single words, so that a search can try them.

A pair is never commoner than either of its words. So the words' table rows are enough to find the
same pairs as reading the texts with `--bigrams` would.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import polars as pl

from rowmill.recipes.data.features.pairs import PairFeature, keys_of
from rowmill.recipes.data.features.rows import EncodedRows, Ragged
from rowmill.recipes.data.features.schema import Schema
from rowmill.recipes.data.features.tokens import TokenFeature
from rowmill.recipes.data.features.vocabulary import RARE, Vocabulary


def _texts(schema: Schema) -> dict[int, TokenFeature]:
    """Return the text columns, by their place among the rows' bags."""
    pooled = schema.tokens[len(schema.categories) :]
    return {place: feature for place, feature in enumerate(pooled) if feature.column.kind == "text"}


def _with_texts(schema: Schema, texts: dict[int, TokenFeature]) -> Schema:
    places = enumerate(schema.tokens, -len(schema.categories))
    return replace(schema, tokens=tuple(texts.get(place, feature) for place, feature in places))


def _neighbours(words: Ragged) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each word that has a next one in its text, that next word, and the text's row."""
    rows = np.arange(len(words.lengths)).repeat(words.lengths)
    first = np.flatnonzero(rows[:-1] == rows[1:])
    return words.ids[first], words.ids[first + 1], rows[first]


def fit(schema: Schema, parts: Iterable[EncodedRows], min_count: int) -> Schema:
    """Return the schema with the common pairs of words appended to its texts' vocabularies."""
    texts, bags = _texts(schema), [part.bags for part in parts]
    for place, feature in texts.items():
        found = np.concatenate([keys_of(*_neighbours(own[place])[:2]) for own in bags])
        keys, counts = np.unique(found, return_counts=True)
        first, second = np.divmod(keys, 1 << 32)
        is_kept = (counts >= min_count) & (first != RARE) & (second != RARE)
        entries = feature.vocabulary.entries
        tokens = entries["token"].gather(first[is_kept]) + " "
        tokens += entries["token"].gather(second[is_kept])
        added = pl.DataFrame({"token": tokens, "count": counts[is_kept]}, entries.schema)
        column = replace(feature.column, bigrams=True)
        texts[place] = TokenFeature(column, Vocabulary(pl.concat([entries, added])))
    return _with_texts(schema, texts)


def _is_pair(feature: TokenFeature) -> pl.Series:
    return feature.vocabulary.entries["token"].str.contains(" ", literal=True).fill_null(False)


def removed(schema: Schema) -> Schema:
    """Undo `fit`."""
    texts = _texts(schema)
    for place, feature in texts.items():
        words = Vocabulary(feature.vocabulary.entries.filter(~_is_pair(feature)))
        texts[place] = TokenFeature(replace(feature.column, bigrams=False), words)
    return _with_texts(schema, texts)


class BigramEncoder:
    """Turns rows of single words into the rows of a `schema` that `fit` has made."""

    def __init__(self, schema: Schema) -> None:
        self._pairs: dict[int, tuple[int, PairFeature]] = {}  # with the last word's row
        for place, feature in _texts(schema).items():
            pairs = feature.vocabulary.entries.filter(_is_pair(feature))
            first, second = pairs["token"].str.split_exact(" ", 1).struct.unnest()
            keys = keys_of(feature.vocabulary.rows(first), feature.vocabulary.rows(second))
            lookup = PairFeature(feature.column.name, 0, 0, keys, pairs["count"].to_numpy())
            self._pairs[place] = len(feature.vocabulary) - len(pairs) - 1, lookup

    def __call__(self, rows: EncodedRows) -> EncodedRows:
        bags = list(rows.bags)
        for place, (last_word, lookup) in self._pairs.items():
            words = bags[place]
            first, second, pair_rows = _neighbours(words)
            found = lookup.rows(first, second)
            ids = np.append(words.ids, np.where(found == RARE, RARE, last_word + found))
            every_row = np.append(np.arange(len(rows)).repeat(words.lengths), pair_rows)
            lengths = np.bincount(every_row, minlength=len(rows))
            bags[place] = Ragged.of(ids[np.argsort(every_row, kind="stable")], lengths)
        return replace(rows, bags=tuple(bags))
