"""Cutting texts into words."""

import functools
import itertools
from collections.abc import Set

import numpy as np
import polars as pl
import regex

from rowmill.recipes.data.values.series import flat
from rowmill.recipes.data.values.text import normalized

# A word, or any other visible character. Scripts without spaces go by the character.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = rf"[\w--[{_UNSPACED}]]+|[^\s\p{{C}}]"
_LONGEST_COMPOUND = 8  # words and marks


def folded(texts: pl.Series) -> pl.Series:
    """Return the form in which texts and a pretrained file's tokens are compared."""
    return texts.str.normalize("NFKC").str.to_lowercase().str.replace_all("\u2019", "'")


def are_compounds(tokens: pl.Series) -> pl.Series:
    """Return which tokens would be cut although they have no space: e-mail, n't, 3.5, 北京."""
    return (tokens.str.count_matches(_WORD) > 1) & ~tokens.str.contains(r"\s")


def words_of(texts: pl.Series, compounds: Set[str]) -> tuple[pl.Series, np.ndarray]:
    """Return `words_in` for a column: all the words, and the row that each is from."""
    if not compounds:
        return flat(folded(texts).str.extract_all(_WORD))
    spans, rows = flat(folded(texts).str.extract_all(r"\S+"))
    distinct = spans.unique()
    pieces = distinct.str.extract_all(_WORD)
    several = pieces.list.len() > 1
    cut = map(functools.partial(joined, compounds=compounds), pieces.filter(several).to_list())
    words = pl.concat([pieces.filter(~several), pl.Series(list(cut), dtype=pl.List(pl.String))])
    distinct = pl.concat([distinct.filter(~several), distinct.filter(several)])
    places = spans.replace_strict(distinct, range(len(distinct)), return_dtype=pl.UInt32)
    words, of_span = flat(words.gather(places))
    return words, rows[of_span]


def words_in(text: str, compounds: Set[str], bigrams: bool) -> list[str]:
    """Return a text's words, then perhaps their pairs. The `compounds` stay whole."""
    text = normalized("NFKC", text).lower().replace("\u2019", "'")
    if compounds:
        spans = map(_word_pattern().findall, regex.findall(r"\P{White_Space}+", text))
        words = [word for pieces in spans for word in joined(pieces, compounds)]
    else:
        words = _word_pattern().findall(text)
    return words + list(map(" ".join, itertools.pairwise(words))) if bigrams else words


@functools.cache
def _word_pattern() -> regex.Pattern[str]:
    return regex.compile(_WORD, regex.VERSION1)


def joined(pieces: list[str], compounds: Set[str]) -> list[str]:
    """Join the pieces of a text without spaces, from the left, into the longest compounds."""
    words: list[str] = []
    start = 0
    while start < len(pieces):
        ends = range(min(start + _LONGEST_COMPOUND, len(pieces)), start + 1, -1)
        end = next((e for e in ends if "".join(pieces[start:e]) in compounds), start + 1)
        word = "".join(pieces[start:end])
        # Files that were cut as the Penn Treebank is have "do" and "n't" for "don't".
        if word[1:].endswith("n") and pieces[end : end + 2] == ["'", "t"] and "n't" in compounds:
            words += word[:-1], "n't"
            start = end + 2
        else:
            words.append(word)
            start = end
    return words


def with_bigrams(words: pl.Series, rows: np.ndarray) -> tuple[pl.Series, np.ndarray]:
    first = np.flatnonzero(rows[:-1] == rows[1:])
    pairs = words.gather(first) + " " + words.gather(first + 1)
    rows = np.concatenate([rows, rows[first]])
    order = np.argsort(rows, kind="stable")
    return pl.concat([words, pairs]).gather(order), rows[order]
