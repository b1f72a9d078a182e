"""Input that could pass for something else is read as what it is, or refused with the cause."""

import datetime
import gzip
import io
import json
import tarfile

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rowmill import recipes
from rowmill.recipes.data import limits
from rowmill.recipes.data.values.identity import identities
from rowmill.recipes.data.values.lists import items_in, items_of
from tests.recipes.support import chunks, texts


@pytest.fixture
def save(tmp_path):
    def save(content, name="data"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def log_of(words):
    """Mostly ASCII, as logs are."""
    rows = (f"{i % 2},https://example.com/shop/item,{words[i % len(words)]}\n" for i in range(60))
    return "y,page,a\n" + "".join(rows)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("value", ["'x'", "[[]]", "{}|{}", "Ã©€", "a\x01\x02", "北京"])
def test_unicode_is_read_however_little_it_looks_like_prose(save, encoding, value):
    for rows in (1, 2, 9):
        path = save(("y,a\n" + f"1,{value}\n" * rows).encode(encoding))
        assert texts(path, ["y", "a"], encoding=encoding) == [("1", value)] * rows


@pytest.mark.parametrize(
    ("words", "encoding"),
    [
        (["été", "créée"], "cp1252"),
        (["“so”", "20 €"], "cp1252"),
        (["Łódź", "Gdańsk"], "cp1250"),
        (["Москва", "Казань"], "cp1251"),
        (["Αθήνα", "Πάτρα"], "cp1253"),
        (["北京", "上海"], "gbk"),
        (["東京", "大阪"], "shift_jis"),
    ],
)
def test_a_code_page_is_refused_until_it_is_named(save, words, encoding):
    path = save(log_of(words).encode(encoding))
    with pytest.raises(ValueError, match=r"line 2: .*--encoding cp1252 for Excel"):
        texts(path, ["y", "a"])
    assert [a for _, a in texts(path, ["y", "a"], encoding=encoding)] == words * 30


@given(
    text=st.text(st.characters(min_codepoint=0x410, max_codepoint=0x44F), min_size=1),
    encoding=st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]),
)
def test_a_byte_order_mark_wins_over_the_named_encoding(save, text, encoding):
    marked = save(f"\ufeffy,a\n1,{text}\n".encode(encoding), "marked")
    named = save(f"y,a\n1,{text}\n".encode("cp1251"), "named")
    assert texts([marked, named], ["y", "a"], encoding="cp1251") == [("1", text)] * 2


@pytest.mark.parametrize("joint", [" ", ", ", ",", "; ", "\t"])
def test_what_joins_fasttexts_labels_is_no_part_of_them(save, joint):
    path = save(f"__label__pie{joint}__label__a,b, so good, really\n__label__pie; yes\n")
    (chunk,) = chunks(path, ["label", "text"])
    assert chunk.cells["label"].to_list() == [["pie", "a,b"], ["pie"]]
    assert chunk.cells["text"].to_list() == ["so good, really", "yes"]


def test_fasttexts_labels_in_a_csv_file_are_refused_until_the_columns_are_named(save):
    path = save("__label__spam,Buy now\n__label__ham,See you\n")
    with pytest.raises(ValueError, match="--columns label,text"):
        texts(path, ["label", "text"])
    assert texts(path, ["text"], columns="label,text") == [("Buy now",), ("See you",)]


def test_a_delta_table_is_refused_for_its_outdated_files(save, tmp_path):
    save("y\n1\n", "part-0.csv")
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(ValueError, match="Delta table"):
        texts(tmp_path, ["y"])


@pytest.mark.parametrize("word", ["café", "München", "it\u2019s", "北京"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_damaged_byte_does_not_change_the_encoding(save, word, encoding):
    with pytest.raises(ValueError, match="line 62: the text is not valid utf-8"):
        texts(save(log_of([word]).encode(encoding) + b"1,x,caf\xe9\n"), ["y", "a"])


def test_what_a_compressed_file_holds_is_named(save):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        archive.add(save("y,a\n1,x\n"), "rows.csv")
    pl.DataFrame({"y": [1]}).write_parquet(stored := io.BytesIO())
    for content, kind in (
        (packed.getvalue(), "tar"),
        (gzip.compress(stored.getvalue()), "Parquet"),
    ):
        with pytest.raises(ValueError, match=f"is (a )?{kind}"):
            texts(save(content), ["y"])
    assert texts(save("ORCID,y\n7,1\n"), ["y"]) == [("1",)]


@pytest.mark.parametrize("separator", ",\t")
def test_a_stray_quote_in_a_sorted_file_keeps_its_rows(save, separator):
    rows = [(str(i % 2), f"day{i // 100}", f"t{i}") for i in range(400)]
    rows[310], rows[350] = ("0", "day3", '"big'), ("0", "day3", 'a 27"')
    path = save("".join(separator.join(row) + "\n" for row in [("y", "day", "a"), *rows]))
    assert texts(path, ["y", "day", "a"]) == rows


def test_a_faulty_row_does_not_hide_a_stray_quote(save):
    plain = "".join(f"{i % 2},t{i}\n" for i in range(20))
    path = save(f'y,a\n{plain}1,"big\n{plain}1,c, d\n{plain}0,27"\n')
    with pytest.raises(ValueError, match="line 43: 3 fields"):
        texts(path, ["y", "a"])


def test_many_lines_of_the_tables_width_in_one_value_get_a_warning(save, caplog):
    path = save("y,a\n" + "no,k\nyes,l\n" * 10 + 'maybe,"big\n' + "maybe,m\n" * 9 + 'no,27"\n')
    assert len(texts(path, ["y", "a"])) == 21
    assert "line 22: a quoted value runs over lines" in caplog.text


def test_joined_files_with_their_columns_in_another_order_are_refused(save):
    path = save("y,a,b\n1,x,2\ny,b,a\n1,2,x\n")
    for cells, numbers in ((["a"], []), (["y"], ["b"])):
        with pytest.raises(ValueError, match=r"line 3: the header comes again .* another order"):
            chunks(path, cells, numbers)


def test_a_field_that_the_header_lacks_gets_a_warning(save, caplog):
    assert texts(save("y,a\n7,0,x\n8,1,z\n9,0,x\n"), ["y"]) == [("0",), ("1",), ("0",)]
    assert "one field more than the header" in caplog.text


@pytest.mark.parametrize(
    ("above", "below"), [("# exported\n", ""), ("Clicks, May\n", ""), ("```json\n", "```\n\n")]
)
@pytest.mark.parametrize("block", [8, 1 << 20])
def test_notes_above_json_lines_are_skipped(save, caplog, monkeypatch, above, below, block):
    monkeypatch.setattr(limits, "CHUNK_BYTES", block)
    path = save(above + '{"y": 1, "a": "x"}\n{"y": 0, "a": "z"}\n' + below)
    assert texts(path, ["y", "a"]) == [("1", "x"), ("0", "z")]
    assert "skipped what stands above line 2" in caplog.text
    assert [line for chunk in chunks(path, ["y"]) for line in chunk.lines] == [2, 3]


def test_json_by_columns_is_named(save):
    with pytest.raises(ValueError, match="JSON, but not JSON Lines"):
        texts(save(json.dumps({"y": {"0": 1}, "a": {"0": "x"}})), ["y"])


def test_a_key_that_is_null_in_a_whole_part_is_a_missing_value(save, tmp_path):
    save('{"y": 1, "a": "x"}\n', "part-0.json")
    save('{"y": 0, "b": "z"}\n', "part-1.json")
    assert texts(tmp_path, ["y", "a", "b"]) == [("1", "x", ""), ("0", "", "z")]
    save('{"rows": 2}\n', "summary.json")
    with pytest.raises(ValueError, match=r"summary\.json: no column 'y'"):
        texts(tmp_path, ["y"])


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (torch.tensor([3, 4]), [3, 4]),
        (torch.tensor([0.7, 2], requires_grad=True), [0.7, 2]),
        ([torch.tensor(3), None], [3, np.nan]),
        (np.array([60_000, "NaT"], "m8[ms]"), [60, np.nan]),
        ([datetime.timedelta(hours=1), np.timedelta64(2, "m")], [3600, 120]),
        (np.ma.array([1, 2], mask=[False, True]), [1, np.nan]),
        (np.array([b"1", b"2.5"]), [1, 2.5]),
    ],
)
def test_a_column_is_read_by_its_values_and_not_as_it_prints(column, expected):
    (chunk,) = chunks({"y": [0, 1], "a": column}, ["y"], ["a"])
    np.testing.assert_array_equal(chunk.numbers[0], expected)


def test_pandas_own_types_are_read_as_in_its_csv(tmp_path):
    pd, pa = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    months = pd.period_range("2024-01", periods=2, freq="M")
    frame = pd.DataFrame({"month": months, "band": pd.cut([1, 9], [0, 5, 10])})
    rows = [("2024-01", "(0, 5]"), ("2024-02", "(5, 10]")]
    assert texts(frame, ["month", "band"]) == rows
    assert texts(frame.iloc[1], ["month", "band"]) == rows[1:]
    frame[["month"]].to_parquet(path := tmp_path / "months.parquet")
    with pytest.raises(ValueError, match=r"'month' holds .*period.*--ignore"):
        texts(path, ["month"])
    assert texts({"a": pa.array([1, None])}, ["a"]) == [("1",), ("",)]


def test_printed_items_lose_their_wrappers():
    cells = pl.Series(["[1.e+05 2.e+00]", "[Decimal('7'), Timestamp('2024-03-25 00:00:00')]"])
    assert identities(items_of(cells, "|", str)[0]).to_list() == ["100000", "2", "7", "2024-03-25"]


NOON = datetime.datetime(2024, 3, 25, 12, 5)


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        (str(np.array(["a", None, "b c"], object)), ["a", "b c"]),
        (str(np.array([np.nan, "a", 7, True, None], object)), ["a", "7", "true"]),
        (str(np.array([None, None])), []),
        (str([NOON.date(), None, NOON]), ["2024-03-25", "2024-03-25 12:05:00"]),
        (str(np.array([NOON.date(), NOON.time()])), ["2024-03-25", "12:05:00"]),
        (str([NOON.replace(tzinfo=datetime.UTC)]), ["2024-03-25 12:05:00"]),
        ("[Timestamp('2024-03-25 13:05:00+0100', tz='Europe/Rome')]", ["2024-03-25 12:05:00"]),
        (str(["datetime.date(2024, 3, 25)"]), ["datetime.date(2024, 3, 25)"]),
        (str([datetime.timedelta(1, 5)]), None),
        (str([NOON.replace(tzinfo=datetime.timezone(datetime.timedelta(hours=1)))]), None),
    ],
)
def test_a_printed_list_of_objects_gives_its_items_or_the_cause(printed, expected):
    for read in (
        lambda: items_of(pl.Series([printed]), "|", str)[0],
        lambda: pl.Series(items_in(printed, "|"), dtype=pl.String),
    ):
        if expected is None:
            with pytest.raises(ValueError, match=r"the Python object 'datetime\."):
                read()
        else:
            assert identities(read()).to_list() == expected


def test_ids_that_went_through_a_spreadsheet(save, tmp_path, caplog):
    def log(*spellings):
        return save("y;id\n" + "".join(f"{y};{one}\n" for y, one in enumerate(spellings)) * 40)

    options = {"label": "y", "categorical": "id", "model": "linear", "epochs": 1, "overwrite": True}
    recipes.train(log('="007"', '"=""08"""'), out=tmp_path / "m", **options)
    model = recipes.load(tmp_path / "m")
    assert set(model.description.schema.tokens[0].vocabulary.tokens) == {"007", "08"}
    assert model.score({"id": '="007"'}) == model.score({"id": "007"}) != model.score({"id": "x"})
    assert model.predict(log('="007"', '="08"')).equals(model.predict(log("007", "08")))
    model.predict({"id": ["1e+15", "1.23456789012E+11"]})
    assert "last digits" not in caplog.text
    model.save(tmp_path / "kept")
    for use in (
        lambda rounded: recipes.train(log("5", rounded), out=tmp_path / "m", **options),
        lambda rounded: recipes.load(tmp_path / "kept").predict(log("5", rounded)),
        lambda rounded: recipes.load(tmp_path / "kept").score({"id": rounded}),
    ):
        for rounded in ("1.23457E+18", "1,23457E+18"):
            caplog.clear()
            use(rounded)
            assert caplog.text.count(f"ids such as '{rounded}', whose last digits") == 1


@pytest.mark.parametrize(("cells", "warns"), [(["Film Noir", "War"], 1), (["a b|c", "c"], 0)])
def test_labels_that_are_cut_at_spaces_get_a_warning(tmp_path, caplog, cells, warns):
    data = {"y": cells * 20, "x": ["u", "v"] * 20}
    recipes.train(data, label="y", task="multilabel", out=tmp_path, model="linear", epochs=1)
    assert caplog.text.count(f"cut at spaces, so '{cells[0]}' is several") == warns
