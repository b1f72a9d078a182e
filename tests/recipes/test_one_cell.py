"""What reads one cell in plain Python gives the same as what reads a column with Polars."""

import math
import time

import numpy as np
import polars as pl
import pytest

from rowmill.recipes.data.features import lists, values
from rowmill.recipes.data.features.columns import Column
from rowmill.recipes.data.reading.chunk import cleaned_text
from rowmill.recipes.data.reading.numbers import number_in
from tests.recipes.support import chunks, tokens_of

PIECES = [
    *"ab7 ,|;'\"[]{}()\\.-\n\t",
    *("NA", "None", "nan", "1.0", "007", "c(", "np.str_(", "array([", "])", ", dtype=x", "\\u00e9"),
    *("\x1f", "\xa0", "\u2003", "e\u0301", "É", "ΟΣ", "İ", "ﬁ", "北京", "ไทย", "🙂", "\u200d", "_"),
    *("don\u2019t", "e-mail", "3.5", "True"),
    *("None ", "'b' ", '="007"', "1,23457E+18"),
]
WRAPPINGS = ["{}", "{}", "[{}]", "['{}']", '["{}", 1]', "{{{}}}", "c({})", "array([{}], dtype=o)"]


def cells(seed, count, pieces=PIECES, wrappings=WRAPPINGS):
    rng = np.random.default_rng(seed)
    inner = ("".join(rng.choice(pieces, rng.integers(6))) for _ in range(count))
    return [rng.choice(wrappings).format(text) for text in inner]


@pytest.mark.parametrize(
    "column",
    [
        Column("x", "categorical"),
        Column("x", "categorical", caseless=True, by_value=True),
        Column("x", "bag"),
        Column("x", "bag", separator="|;, ", by_value=True),
        Column("x", "text", bigrams=True, by_value=True),
        Column("x", "text", compounds=("e-mail", "n't", "3.5", "北京")),
    ],
)
def test_tokens(column):
    given = [cell for cell in cells(0, 3000) if "..." not in cell]
    for cell, expected in zip(given, tokens_of(column, given), strict=True):
        assert column.spellings_in(cleaned_text(cell)) == expected, cell


def test_which_spellings_may_change():
    given = [cleaned_text(cell) for cell in cells(1, 3000, wrappings=["{}"])]
    assert list(map(values.may_change_text, given)) == values.may_change(pl.Series(given)).to_list()


def test_numbers():
    pieces = [*"0127,,..-+e '_", "250", "000", "inf", "nan", "N/A", "\u2212", "\uff11", "x"]
    for cell in {*cells(2, 150, pieces, ["{}"]), "1,250", "1.250", "12,5", "1,250.5", "1.250.000"}:
        try:
            expected = chunks(pl.DataFrame({"x": [cell]}), [], ["x"])[0].numbers[0, 0]
        except ValueError:
            with pytest.raises(ValueError, match=r"not a number|decimals or thousands"):
                number_in(cleaned_text(cell))
        else:
            number = number_in(cleaned_text(cell))
            assert number == expected or (math.isnan(number) and math.isnan(expected)), cell


def test_an_abridged_or_tangled_list_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="tolist"):
        lists.items_in("[1 2 3 ... 8 9]", "|")
    monkeypatch.setattr(lists, "_PATTERN_SECONDS", 0.01)
    started = time.process_time()
    with pytest.raises(ValueError, match="tangled"):
        lists.items_in("[" + "np.a(" * 200_000 + "]", "|")
    assert time.process_time() - started < 5
