"""A spreadsheet's totals row is left out, whatever its caption, and no ordinary row is."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rowmill import recipes
from rowmill.recipes.data import limits
from rowmill.recipes.data.reading import totals
from tests.recipes.support import chunks

RNG = np.random.default_rng(0)
SALES = (10 + 5 * (np.arange(300) % 20) + RNG.normal(0, 3, 300)).round(2)
CLICKS = RNG.integers(2, size=300)
BODY = [f"s{n % 20};{CLICKS[n]};{SALES[n]:.2f}" for n in range(300)]
SUM, CLICKED = SALES.sum(), CLICKS.sum()
HEADER = "store;clicked;sales"


@pytest.fixture
def save(tmp_path):
    def save(*lines):
        (path := tmp_path / "export.csv").write_text("".join(f"{line}\n" for line in lines))
        return path

    return save


def lines_of(data, name="store"):
    return [line for chunk in chunks(data, [name]) for line in chunk.lines]


@pytest.mark.parametrize("block", [700, 1 << 20])
@pytest.mark.parametrize(
    "footer",
    [
        [f"Total;;{SUM:.2f}"],
        [f"Итого;{CLICKED};{SUM:.2f}"],
        [f"合計;{CLICKED};"],
        [f";;{SUM:,.2f}"],
        [f"Total;0.5;${SUM + 0.04:.2f}"],
        [f"Total;;{SUM:.0f}"],
        ["300;;"],
        [";;", f"Sum;;{SUM:.2f}", ";;", ";;"],
        [f"Total;;{SUM:.2f}", f"Average;;{SUM / 300:.2f}", "Exported on Monday;;"],
    ],
)
def test_a_totals_row_is_left_out_and_named(save, footer, block, caplog, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_BYTES", block)
    assert lines_of(save(HEADER, *BODY, *footer)) == list(range(2, 302))
    assert f"line {302 + (footer[0] == ';;')}: left out this row" in caplog.text


def test_totals_with_decimal_commas_above_the_rows_or_before_many_empty_ones(save):
    total = f"Summe;;{SUM:_.2f}".replace(".", ",").replace("_", ".")
    body = [row.replace(".", ",") for row in BODY]
    assert lines_of(save(HEADER, *body, total, *[";;"] * 3000)) == list(range(2, 302))
    assert lines_of(save(HEADER, total, *body)) == list(range(3, 303))


def test_totals_below_quoted_values_with_line_breaks(save):
    body = ['"two\nlines ' + row.replace(";", '";', 1) for row in BODY]
    assert lines_of(save(HEADER, *body, f"Total;;{SUM:.2f}")) == list(range(2, 602, 2))


def test_a_row_that_was_added_below_the_totals_stays(save):
    assert lines_of(save(HEADER, *BODY, f"Total;;{SUM:.2f}", "s1;1;15.5"))[-2:] == [301, 303]


def test_subtotals_are_refused(save):
    first, second = (f"Subtotal;;{part.sum():.2f}" for part in np.split(SALES, 2))
    with pytest.raises(ValueError, match=r"line 304: .* grand total.* subtotals"):
        lines_of(save(HEADER, *BODY[:150], first, *BODY[150:], second, f"Total;;{SUM:.2f}"))


@pytest.mark.parametrize(
    ("rows", "kept"),
    [
        (["a;1;1", "b;0;2", "c;1;3"], 3),
        (["a;0;10", "b;1;20", "c;0;30", "d;1;60"], 4),
        (["a;0;1", "b;1;2", "a;0;3", "b;1;4", "a;0;10"], 5),
        (["a;0;10", "b;1;20", "Total;;30"], 2),
        (["a;1;1", "b;1;2", "c;0;3", "d;1;4", "Total;3;10"], 4),
    ],
)
def test_a_short_table_needs_more_evidence_than_a_sum(save, rows, kept):
    assert len(lines_of(save(HEADER, *rows))) == kept


@given(seed=st.integers(0, 10**6), rows=st.integers(3, 60))
def test_ordinary_rows_all_stay(save, seed, rows):
    rng = np.random.default_rng(seed)
    columns = {
        "store": [f"s{n}" for n in rng.integers(5, size=rows)],
        "number": np.arange(rows),
        "count": rng.zipf(1.7, rows),
        "change": rng.integers(-3, 4, rows),
    }
    frame = pl.DataFrame(columns).sort(rng.choice(list(columns)))
    assert len(lines_of(save(frame.write_csv()))) == len(lines_of(frame)) == rows


@pytest.mark.parametrize("form", ["{:.2f}", "{:,.2f}", "€ {:,.2f}", "{:.6e}", "-{:.2f}"])
@pytest.mark.parametrize("commas", [False, True])
def test_the_first_look_passes_over_no_totals_row(save, form, commas):
    marks = str.maketrans(".,", ",.") if commas else {}
    cells = [form.format(value * 10).translate(marks) for value in (*SALES, SUM)]
    rows = [f'"a, b","{cell}"' for cell in cells]
    assert len(lines_of(save("store,sales", *rows, "store,sales", ",", "x,", "y,"))) == 300


def test_ordinary_files_need_only_the_first_look(save, monkeypatch):
    monkeypatch.delattr(totals, "summary_lines")
    ids = ["7161e106", *(f"{n * 2654435761 % 2**32:08x}" for n in range(1, 300))]
    frame = pl.DataFrame({"store": ids, "time": 1.6e9 + np.arange(300), "sales": SALES})
    assert len(lines_of(frame)) == len(lines_of(save(frame.write_csv()))) == 300


@pytest.mark.parametrize(
    "options",
    [
        {"label": "sales", "task": "regression", "ignore": "clicked"},
        {"label": "clicked"},
        {"user": "store", "item": "clicked", "weight": "sales"},
    ],
    ids=["regression", "classification", "retrieval"],
)
def test_every_task_learns_what_it_does_without_the_row(save, tmp_path, options):
    clean = pl.read_csv(save(HEADER, *BODY), separator=";")
    export = save(HEADER, *BODY, f"Total;{CLICKED};{SUM:.2f}")
    results = [
        recipes.train(data, out=tmp_path / "model", overwrite=True, epochs=1, search=0, **options)
        for data in (clean, export, pl.read_csv(export, separator=";"))
    ]
    assert results[0]["validation"] == results[1]["validation"] == results[2]["validation"]


def test_predictions_match_a_frame_row_for_row(save, tmp_path):
    export = save(HEADER, *BODY, f"Total;{CLICKED};{SUM:.2f}")
    recipes.train(export, out=tmp_path / "model", label="clicked", epochs=1, search=0)
    model, frame = recipes.load(tmp_path / "model"), pl.read_csv(export, separator=";")
    assert len(model.predict(export)) == model.evaluate(frame)["rows"] == 300
    assert len(model.predict(frame)) == 301
