"""The kernels read bare text as Polars does, and leave all else to it."""

import re

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rowmill import recipes
from rowmill.ops import backend
from rowmill.recipes.data import limits
from rowmill.recipes.data.features.columns import Column, hashed_spellings
from rowmill.recipes.data.features.numbering import hashes_of
from rowmill.recipes.data.reading import fields
from rowmill.recipes.data.reading.blocks import TextBlock
from rowmill.recipes.data.reading.fields import FieldCells, Fields
from rowmill.recipes.data.values import identity
from tests.recipes.support import chunks, texts

pytestmark = pytest.mark.skipif(not backend.kernels_allowed(), reason="needs the kernels")

TOKENS = st.text("ab01~ -", max_size=20).map(str.strip)
NUMBERS = st.sampled_from(["", "0", "-7", "12.5", ".5", "3.", "007", "0.1", "999999999999999"])
ODD = st.sampled_from([" a", "a ", "é", '"a"', "a\x0b", "NA", "1e3", "0.12345678901234567", "-"])


def read(path, monkeypatch, from_bytes):
    monkeypatch.setattr(fields, "KERNELS_FROM_BYTES", from_bytes)
    try:
        parts = chunks(path, ["a", "b"], ["n"])
    except ValueError as error:
        return str(error), []
    columns = [Column(name, "categorical") for name in "ab"]
    found = []
    for chunk in parts:
        for name, (tokens, _, hashes, *_) in zip(
            "ab", hashed_spellings(columns, chunk), strict=True
        ):
            written = tokens.gather(np.arange(len(chunk)))
            assert written.str.strip_chars().to_list() == chunk.text(name).to_list()
            assert (hashes == hashes_of(written)).all()
        found += zip(chunk.lines, *map(chunk.text, "ab"), map(str, chunk.numbers[0]), strict=True)
    return found, [isinstance(chunk.cells, FieldCells) for chunk in parts]


@given(
    rows=st.lists(st.tuples(TOKENS.map("x{}y".format), NUMBERS, TOKENS, TOKENS), min_size=1),
    odd=st.none() | st.tuples(st.integers(0, 99), st.integers(0, 4), ODD),
    separator=st.sampled_from(",;\t"),
    block=st.sampled_from([40, 300, 10_000]),
)
def test_both_parsers_agree(tmp_path, monkeypatch, rows, odd, separator, block):
    monkeypatch.setattr(limits, "CHUNK_BYTES", block)
    rows = [list(row) for row in rows]
    if odd:  # a cell is replaced, or one is added
        rows[odd[0] % len(rows)][odd[1] : odd[1] + 1] = [odd[2]]
    path = tmp_path / "log"
    path.write_text("".join(separator.join(row) + "\n" for row in ["anzb", *rows]), "utf-8")
    (found, native), (expected, _) = (read(path, monkeypatch, size) for size in (0, 1 << 30))
    assert found == expected
    assert all(native) or odd or separator != ","


@pytest.mark.parametrize("from_bytes", [0, 1 << 30])
def test_rows_that_are_no_data_are_noticed(tmp_path, monkeypatch, from_bytes):
    monkeypatch.setattr(fields, "KERNELS_FROM_BYTES", from_bytes)
    (path := tmp_path / "log").write_text("y,user_id\n1,a\nY,User ID\n,\n0,Y\n")
    assert texts(path, ["y", "user_id"]) == [("1", "a"), ("0", "Y")]
    path.write_text("y,user_id\n1,a\nUSER_ID,Y\na,1\n")
    with pytest.raises(ValueError, match=r"line 3: the header comes again .* another order"):
        texts(path, ["y"])
    path.write_text("y,a,b\n1,2,3\n1,2\n1,2,3,4\n1,2,3\n")
    with pytest.raises(ValueError, match="line 3: 2 fields"):
        texts(path, ["y"])


def one_column(cells):
    text = "".join(f"{cell},\n" for cell in cells).encode()
    return Fields.of_lines(text, TextBlock.of(text, 1, 0.0).ends, ",", 2)


@given(st.lists(st.text("0123456789", max_size=15) | st.text("019/:.-", max_size=9), min_size=1))
def test_numbers_are_those_that_python_reads(cells):
    found = one_column(cells).numbers([0])
    if all(re.fullmatch(r"|-?([0-9]+\.?[0-9]*|\.[0-9]+)", cell) for cell in cells):
        np.testing.assert_array_equal(found[0], [float(cell or "nan") for cell in cells])
    else:
        assert found is None


WORDS = st.sampled_from([*identity.NULLS, "FALSE", "1e10", "9E99", "000123", "1Jan2024", "0x12ab"])


@given(st.lists(WORDS | st.text("0019azAZeE_.-/:@[`{", max_size=12), min_size=1))
def test_no_rule_respells_a_code(cells):
    found = one_column(cells).are_codes(0, np.arange(len(cells)))
    assert found.tolist() == [bool(re.fullmatch(r"(?!0\d*$)\w{6,}", cell)) for cell in cells]
    assert not identity.may_change(pl.Series(cells).filter(found)).any()


@given(st.lists(st.text(max_size=30)))
def test_hashes_are_the_same_without_the_kernels(monkeypatch, tokens):
    native = hashes_of(tokens := pl.Series(tokens, dtype=pl.String))
    with monkeypatch.context() as patch:
        patch.setattr("rowmill.kernels.jit.availability.is_portable", True)
        assert hashes_of(tokens).tolist() == native.tolist()


@given(st.text("ab\n", max_size=300))
def test_every_line_end_is_found(monkeypatch, text):
    monkeypatch.setattr(fields, "KERNELS_FROM_BYTES", 0)
    expected = [place for place, letter in enumerate(text) if letter == "\n"]
    assert fields.line_ends(text.encode()).tolist() == expected


@given(st.lists(st.text("ab1", max_size=150), min_size=1), st.data())
def test_cells_of_any_length_are_copied_whole(cells, data):
    rows = data.draw(st.lists(st.integers(0, len(cells) - 1)))
    expected = "".join(f"{cells[row]}\n" for row in rows)
    assert one_column(cells).lines(0, np.array(rows, int)).decode() == expected


@given(st.lists(WORDS | st.text("019aZ_.-/:+e \n\t\x1f", min_size=1, max_size=12), max_size=20))
def test_a_few_spellings_are_judged_as_many_are(cells):
    few, column = pl.Series(cells, dtype=pl.String), Column("a", "categorical")
    many = pl.concat([few, pl.Series(["é"])])
    for judge in (identity.may_change, column.cleaned):
        assert judge(few).to_list() == judge(many).to_list()[:-1]


def test_distinct_texts_get_distinct_hashes():
    numbers = pl.int_range(100_000, eager=True).cast(pl.String)
    forms = [numbers, numbers + "\0", numbers.str.zfill(8), "abcdefgh" + numbers + "12345678"]
    assert len(np.unique(hashes_of(pl.concat(forms)))) == 400_000


def test_the_parser_does_not_change_the_model(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    users = [f"u{n}" for n in rng.zipf(1.3, 2000)]
    users[900] = "José"  # so one chunk in the middle is not bare
    data = {"y": rng.integers(2, size=2000), "user": users, "n": rng.integers(500, size=2000) / 4}
    pl.DataFrame(data).write_csv(path := tmp_path / "log.csv")
    monkeypatch.setattr(limits, "CHUNK_BYTES", 4000)
    results = []
    for size in (0, 1 << 30):
        monkeypatch.setattr(fields, "KERNELS_FROM_BYTES", size)
        recipes.train(path, label="y", out=tmp_path / str(size), model="linear", epochs=1)
        results.append(recipes.load(tmp_path / str(size)).predict(path))
    assert results[0].equals(results[1])
    # Both routes and the portable path give the rows the same fingerprints.
    monkeypatch.setattr("rowmill.kernels.jit.availability.is_portable", True)
    assert recipes.update(tmp_path / "0", path, dry_run=True)["skipped_rows"] == 2000
