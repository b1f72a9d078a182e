"""Files as people save them read as the clean one does, and faults are named with their line."""

import bz2
import csv
import gzip
import io
import lzma
import unicodedata
import zipfile

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rowmill.io.opening import zstd
from rowmill.recipes.data import limits
from tests.recipes.support import chunks, texts

NAMES = ["clicked", "user_id", "price", "note"]
ROWS = [
    ("1", "007", "12.5", "café, please"),
    ("0", "7", "", 'a "quoted"\nline'),
    ("1", "99999999999999999999", "1250.75", "x"),
]


def written(rows=(NAMES, *ROWS), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def zipped(files):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return packed.getvalue()


def rows_of(path, names=NAMES, **reading):
    return texts(path, names, **reading)


@pytest.fixture
def save(tmp_path):
    def save(content, name="data.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


CLEAN = written()
FORMS = {
    "clean": CLEAN,
    "semicolons": written(delimiter=";"),
    "tabs": written(delimiter="\t"),
    "bars": written(delimiter="|"),
    "all quoted": written(quoting=csv.QUOTE_ALL),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final line end": CLEAN[:-1],
    "utf-8 mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16, big end first": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "gzip": gzip.compress(CLEAN.encode("utf-16")),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": zstd.compress(CLEAN.encode()),
    "zip": zipped({"README": "", "__MACOSX/._a.csv": "", "log/a.csv": CLEAN}),
    "empty rows": "\n" + CLEAN.replace("\n0,", "\n\n  \n,,,\n0,") + "\n\n",
    "bare separators": CLEAN + ",,,\n,,,\n",
    "title": "Clicks; May, 2024\n\n" + CLEAN,
    "title that is the label": "Clicked\n" + CLEAN,
    "export notes": "Label,clicked\nRows,3\n" + CLEAN,
    "separator line": "sep=;\n" + written(delimiter=";"),
    "header spelling": written([["Clicked ", " User ID", "PRICE", "Note"], *ROWS]),
    "column order": written([row[::-1] for row in (NAMES, *ROWS)]),
    "index column": written([["", *NAMES], *([i, *row] for i, row in enumerate(ROWS))]),
    "separator after each row": written([NAMES, *([*row, ""] for row in ROWS)]),
    "separator after the header": written([[*NAMES, ""], *ROWS]),
    "spaces": CLEAN.replace("1,007,12.5,", "1 , 007 , 12.5, "),
    "joined files": written([NAMES, ROWS[0]]) + "\ufeff" + written([NAMES, *ROWS[1:]]),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_saved_form_reads_as_the_clean_file(save, form):
    assert rows_of(save(FORMS[form])) == ROWS


def test_files_without_a_header_are_named_by_columns(save):
    assert rows_of(save(written(ROWS)), columns=NAMES) == ROWS
    assert rows_of(save("|a title\n" + written(ROWS, delimiter=";")), columns=NAMES) == ROWS
    assert rows_of(save(FORMS["column order"]), columns=NAMES) == ROWS
    with pytest.raises(ValueError, match=r"line 1: the rows have 4 fields.* 5 columns are named"):
        rows_of(save(written(ROWS)), columns=[*NAMES, "more"])


def test_parquet_frames_and_folders_read_as_their_csv(save, tmp_path):
    frame = pl.DataFrame(ROWS, schema=NAMES, orient="row")
    frame = frame.cast({"clicked": pl.Int8, "price": pl.Float32}, strict=False)
    save(FORMS["column order"], "a [1].csv")
    frame.write_parquet(tmp_path / "b [1].data")
    save("", "_SUCCESS")
    assert rows_of([tmp_path, frame]) == ROWS * 3
    lists = pl.DataFrame({"tags": [[1, 2], [], None], "point": [{"x": 1}] * 3})
    assert rows_of(lists, ["tags"]) == [("1|2",), ("",), ("",)]
    with pytest.raises(ValueError, match=r"'point' holds Struct.*--ignore"):
        rows_of(lists, ["point"])


def test_quotes_that_are_part_of_the_text(save):
    names = ["label", "text"]
    path = save('label\ttext\n1\t"Great" film\n0\t"never closed\n1\tfine\n')
    assert [text for _, text in rows_of(path, names)] == ['"Great" film', '"never closed', "fine"]
    assert rows_of(save('label,text\n1,a 5" nail\n0,b\n'), names) == [
        ("1", 'a 5" nail'),
        ("0", "b"),
    ]


def test_a_single_column_keeps_its_commas_and_quoted_empty_rows(save):
    assert rows_of(save('text\nyes, please\n""\n\nno\n'), ["text"]) == [
        ("yes, please",),
        ("",),
        ("no",),
    ]


@given(
    rows=st.lists(st.tuples(*[st.text('ab,;"\né', max_size=5).map("x{}y".format)] * 3), min_size=1),
    separator=st.sampled_from(",;\t"),
    line_end=st.sampled_from(["\n", "\r\n", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-16", "cp1252"]),
    block=st.integers(24, 90),
)
def test_any_table_survives_any_cut_into_blocks(
    tmp_path, monkeypatch, rows, separator, line_end, encoding, block
):
    monkeypatch.setattr(limits, "CHUNK_BYTES", block)
    parts = [written([row], delimiter=separator)[:-1] + line_end for row in ["abc", *rows]]
    (path := tmp_path / "any.csv").write_bytes("".join(parts).encode(encoding))
    assert rows_of(path, ["a", "b", "c"], encoding=encoding) == rows
    lines = 1 + np.cumsum([part.count("\n") for part in parts[:-1]])
    assert [n for chunk in chunks(path, ["a"], encoding=encoding) for n in chunk.lines] == list(
        lines
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "1,2,3\n", "line 6: 3 fields where the table has 4"),
        (CLEAN + "1,2,3,4,5\n", "line 6: 5 fields where the table has 4.*needs quotes"),
        ("clicked,user_id,price,note\n1,2,3\n1,2,3,4,5\n", "line 2: 3 fields"),
        (CLEAN + '1,2,3,"cut\nshort\n', "line 6: a quote opens"),
        (CLEAN + '1,2,3,"cut short', "line 6: a quote opens"),
        (CLEAN + '1,2,3,"a, b" c\n', "line 6: text follows a closing quote"),
        (CLEAN.replace("price", "prize"), "line 1: no column 'price' .is it 'prize'"),
        (CLEAN.replace("note", "Price"), "more than one column is named 'price'"),
        (written(ROWS), "line 1: no column 'clicked'.*--columns"),
        ("", "is empty"),
        ('[{"clicked": 1, "price": 2}]\n', "JSON, but not JSON Lines"),
        (zipped({"[Content_Types].xml": "", "xl/workbook.xml": ""}), "Excel"),
        (zipped({"a.csv": CLEAN, "b.csv": CLEAN}), "found a.csv, b.csv; unpack the one"),
        (zipped({"a.csv": CLEAN})[:-9], "cut short"),
        (zstd.compress(CLEAN.encode())[:-9], "cut short"),
        (bz2.compress(CLEAN.encode())[:-30] + bytes(30), "cut short or damaged"),
        (CLEAN.encode("cp1252"), "line 2: the text is not valid utf-8.*--encoding cp1252"),
        (CLEAN.replace("\n", "\r").encode("mac_roman"), "line 2: .*--encoding"),
        (CLEAN.replace("é", "e").encode("utf-16-le"), "line 1: .*--encoding.*utf-16-le"),
        (CLEAN.replace("é", "e").encode("utf-32-be"), "line 1: .*--encoding"),
        (b"PAR1\x15 and no more", "cannot be read"),
        (gzip.compress(CLEAN.encode())[:-9], "cut short"),
        pytest.param((CLEAN * 900).encode("utf-16")[:-1], "line 4500: .* utf-16", id="cut utf-16"),
        pytest.param((CLEAN * 900).encode() + b"1,2,3,\xe9\n", "line 4501: .* utf-8", id="mixed"),
        (written([NAMES, [1, 2, 3, "東京、大阪"]]).encode("cp932"), "line 2: .*--encoding"),
        ("clicked" + ",c" * 5000 + "\n", "5,001 columns, past the limit of 5,000"),
        pytest.param(CLEAN + "x" * (9 << 20), "line 6: the row is longer", id="endless line"),
        pytest.param(
            CLEAN + '1,2,3,"' + ("x" * 999 + "\n") * 9000, "line 6: the row is", id="open"
        ),
    ],
)
def test_a_fault_is_named_with_its_line(save, content, message):
    with pytest.raises(ValueError, match=message):
        rows_of(save(content))


def test_a_named_encoding_is_used(save):
    path = save(written([NAMES, [1, 2, 3, "Привет"]]).encode("cp1251"))
    assert rows_of(path, encoding="cp1251") == [("1", "2", "3", "Привет")]


def numbers(save, *columns, delimiter=";", **reading):
    names = [f"c{i}" for i in range(len(columns))]
    rows = [["id", *names], *zip(range(99), *columns, strict=False)]
    path = save(written(rows, delimiter=delimiter))
    return chunks(path, ["id"], names, **reading)[0].numbers[0].tolist()


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ([["12.5", "-1e3", "+4", ".5", "inf"]], [12.5, -1000, 4, 0.5, np.inf]),
        ([["1", "NA", "?", "", "n/a", "#DIV/0!", "NaN"]], [1] + [np.nan] * 6),
        ([["12,5", "1,250", "1.250", "1.234,5", "1\xa0234,5"]], [12.5, 1.25, 1250, 1234.5, 1234.5]),
        ([["12.5", "1,250", "1,234,567.5", "1'250"]], [12.5, 1250, 1234567.5, 1250]),
        ([["0,125", "1,250", "1,5E+3"]], [0.125, 1.25, 1500]),
        ([["\uff11\uff12", "\u22123"]], [12, -3]),
        ([["1.250", "999"], ["2,5", "3"]], [1250, 999]),
        ([["1,250", "999"], ["2.5", "3"]], [1250, 999]),
        ([["1.5", "1.250"], ["2,5", "3"]], [1.5, 1.25]),
        ([["7", "1.250", "1.250.000"]], [7, 1250, 1250000]),
        ([["7.000", "1.250"]], [7, 1.25]),
        ([["7", "1.250"], ["2.5", "3"]], [7, 1.25]),
    ],
)
def test_numbers_as_people_write_them(save, columns, expected):
    np.testing.assert_array_equal(numbers(save, *columns), expected)


def test_an_ambiguous_number_needs_the_decimal_option(save):
    with pytest.raises(ValueError, match=r"line 3: the comma in '1,250'.*--decimal"):
        numbers(save, ["7", "1,250"])
    assert numbers(save, ["7", "1,250"], decimal=",") == [7, 1.25]
    assert numbers(save, ["7", "1,250"], decimal=".") == [7, 1250]
    for delimiter in ";\t|":
        with pytest.raises(ValueError, match=r"line 3: the point in '1.250'.*--decimal"):
            numbers(save, ["7", "1.250"], delimiter=delimiter)
        assert numbers(save, ["7", "1.250"], delimiter=delimiter, decimal=",") == [7, 1250]
        assert numbers(save, ["7", "1.250", "0.125"], delimiter=delimiter) == [7, 1.25, 0.125]
    assert numbers(save, ["7", "1.250"], delimiter=",") == [7, 1.25]


@pytest.mark.parametrize("value", ["about 3", "3 kg", "1.2.3", "2,5", "e5", "1 2"])
def test_a_word_among_numbers_is_refused(save, value):
    with pytest.raises(ValueError, match=f"line 4: '{value}' in the numeric column 'c0'"):
        numbers(save, ["1.5", "2.5", value])
