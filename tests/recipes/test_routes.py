"""A value means what is stated here, whichever file, frame or record brings it."""

import csv
import datetime
import decimal
import json
import math
import random
import subprocess
import sys
import unicodedata
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

from rowmill import recipes
from rowmill.migrations.values import Version1Rules, Version2Rules
from rowmill.recipes.data.features.columns import Column
from rowmill.recipes.data.features.inference import infer_kind, refuse_lists_of_ids
from rowmill.recipes.data.limits import MAX_VALUE_BYTES
from rowmill.recipes.data.names import listed
from rowmill.recipes.data.reading import fields
from rowmill.recipes.data.values import identity, lists, numbers, text
from rowmill.recipes.data.values.objects import PLAIN
from rowmill.recipes.data.values.rules import ValueRules
from rowmill.recipes.tasks.quantities import numbers_of, times_of
from rowmill.recipes.tasks.records.keys import KeyMatcher
from tests.recipes.support import chunk_of, chunks, tokens_of

NOON = datetime.datetime(2024, 3, 25, 12, 5, 0, 250_000)
TOKYO = datetime.timezone(datetime.timedelta(hours=9))

# Each token, and the values that stand for it.
CATEGORIES = {
    "7": [7, 7.0, "7.0", b"7", b" 7", b"7\0\0", np.int8(7), decimal.Decimal("7.00"), "\u20037"],
    "37": [37, bytearray(b"37"), np.bytes_(b"37"), torch.tensor(37), "3.7e+01", '="37"'],
    "San José": ["San\xa0José", "San\u2009Jose\u0301", "San\u3000José\u2003", "San José".encode()],
    "ff00": [b"\xff\x00"],
    "0001": [b"\x00\x01"],
    "a\0b": ["a\0b", b"a\0b", b"a\0b\0\0"],
    "\u05d0\u05d1": ["\u05d0\u05d1", "\u200f\u05d0\u05d1\u200e"],
    "0100": ["0100"],
    "true": [True, "TRUE", np.True_, b"True"],
    "09:30:00": [datetime.time(9, 30), "09:30:00.000"],
    "09:30:00.25": [datetime.time(9, 30, 0, 250_000), "09:30:00.250000000", "9:30:00.25\u202fAM"],
    "2024-03-25 12:05:00.25": [
        *(NOON, NOON.replace(hour=21, tzinfo=TOKYO), np.datetime64(NOON)),
        "3/25/2024, 12:05:00.25\u202fPM",
    ],
    "90": [datetime.timedelta(seconds=90), np.timedelta64(90_000, "ms")],
    "0.00001": [1e-5, "1e-05"],
    "": [None, math.nan, "\u2003", b"", np.datetime64("NaT"), "NA"],
}
NUMBERS = {
    2.0: [2, "2", b"2", np.uint8(2), "\u20032", "\uff12", "+2.", "2e0", torch.tensor(2.0)],
    0.7: [0.7, np.float32(0.7), ".7", "0,7", b"0.7", "70%", decimal.Decimal("0.70")],
    1234.5: ["1,234.5", "1.234,5", "1\u202f234,5", "1\u2019234.5", "$1,234.50", "1.234,5\xa0€"],
    1250.0: ["$1,250", "1.25E+3"],
    -3.0: ["\u22123", -3],
    90.0: [datetime.timedelta(seconds=90)],
    math.nan: [None, "", "n/a", b"NA", "#DIV/0!", math.nan, "\u2003"],
}
BAGS = {
    ("7", "a b"): [
        *(["7", "a b"], [7, "a\xa0b"], [b"7", b"a b"], (7.0, None, " a b"), "7|a\u2009b"),
        *(b"7;a b", "['7', 'a\\xa0b']", '[7, "a b"]', "['7' 'a b']", np.array(["7", "a b"])),
    ],
    ("09:30:00.25",): [[datetime.time(9, 30, 0, 250_000)], "[datetime.time(9, 30, 0, 250000)]"],
    ("90",): [[datetime.timedelta(seconds=90)], 90],
    (): [[], None, "[]", "NA", ""],
}
RECORD = {"c": "7", "n": 2.0, "b": ["7"]}


def train(folder, data, **options):
    """A linear model whose rows all differ, so that its answers tell which were used."""
    recipes.train(data, label="y", out=folder, model="linear", search=0, epochs=1, **options)
    model = recipes.load(folder)
    with torch.no_grad():
        for weight in model.module.tables.parameters():
            weight.normal_(std=0.5, generator=torch.Generator().manual_seed(0))
    return model


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """One model is scored in Python, for its bag, and the other by the kernels."""
    rows = range(20 * len(CATEGORIES))
    data = {
        "c": list(CATEGORIES) * 20,
        "n": [[-4, 0.5, 1, 3, 80, 2000][row % 6] for row in rows],
        "b": [list(list(BAGS)[row % len(BAGS)]) for row in rows],
        "y": [row % 2 for row in rows],
    }
    kinds = {"categorical": "c", "numeric": "n"}
    pooled = train(tmp_path_factory.mktemp("pooled"), data, **kinds)
    assert set(pooled.description.schema.tokens[0].vocabulary.tokens) == set(CATEGORIES)
    return pooled, train(tmp_path_factory.mktemp("plain"), data, ignore="b", **kinds)


def routes(name, value, folder):
    """Yield the value as the first row of each kind of input that can hold it."""
    record = RECORD | {name: value}
    yield [record]
    yield [record, RECORD | {name: "2"}, RECORD | {name: 2}]
    kinds = set(map(type, value)) if type(value) is list else {type(value)}
    if len(kinds) == 1 and kinds <= {*PLAIN, decimal.Decimal}:
        (frame := pl.DataFrame([record])).write_parquet(folder / "rows.parquet")
        yield folder / "rows.parquet"
        yield frame.to_pandas()
    if isinstance(value, str | int | float | None):
        (folder / "rows.jsonl").write_text(json.dumps(record) + "\n")
        yield folder / "rows.jsonl"
        with (folder / "rows.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([record, ({**record, "b": "7"} | {name: value}).values()])
        yield folder / "rows.csv"


def encoded(model, data):
    schema = model.description.schema
    selection = schema.selection(labelled=False)
    chunk = chunks(data, selection=selection)[0]
    return chunk, schema.encode(chunk)


@pytest.mark.parametrize(("name", "stated"), [("c", CATEGORIES), ("n", NUMBERS), ("b", BAGS)])
def test_every_route_gives_the_stated_value(models, tmp_path, monkeypatch, name, stated):
    monkeypatch.setattr(fields, "KERNELS_FROM_BYTES", 0)
    categories, items = (f.vocabulary.entries["token"] for f in models[0].description.schema.tokens)
    for expected, values in stated.items():
        answers = [model.predict([RECORD | {name: expected}])[0, 0] for model in models]
        for value in values:
            for data in routes(name, value, tmp_path):
                chunk, rows = encoded(models[0], data)
                found = {
                    "c": categories[int(rows.ids[0, 1])],
                    "n": chunk.numbers[0, 0],
                    "b": tuple(items.gather(rows[:1].bags[0].ids)),
                }
                np.testing.assert_equal(found[name], expected, err_msg=f"{value!r} in {data}")
            for model, answer in zip(models, answers, strict=True):
                scored = model.score(RECORD | {name: value})["probability"]
                assert scored == pytest.approx(answer, abs=1e-6), value


def test_labels_weights_and_times_are_the_same_numbers():
    for expected, values in NUMBERS.items():
        for value in values:
            (chunk,) = chunks({"y": [value], "x": [1]}, ["y"])
            if math.isnan(expected):
                with pytest.raises(ValueError, match="the weight 'y' is missing"):
                    numbers_of(chunk, "y", "weight")
            else:
                assert numbers_of(chunk, "y", "label")[0] == times_of(chunk, "y")[0] == expected
    for value in [*CATEGORIES["2024-03-25 12:05:00.25"], b"2024-03-25T12:05:00.25Z"]:
        assert times_of(chunks({"y": [value]}, ["y"])[0], "y")[0] == 1711368300.25


def written(number, mark, group):
    return f"{number:,.2f}".translate(str.maketrans({",": group, ".": mark}))


@pytest.mark.parametrize(("mark", "groups"), [(".", ["", ",", "'"]), (",", ["", ".", "\xa0"])])
def test_random_numbers_are_read_as_they_were_written(mark, groups):
    rng = random.Random(0)
    stated = [round(rng.uniform(-1, 1) * 10 ** rng.randrange(9), 2) for _ in range(500)]
    cells = [written(number, mark, rng.choice(groups)) for number in stated]
    assert list(map(ValueRules().number, cells)) == stated
    assert chunks({"x": cells}, [], ["x"])[0].numbers[0].tolist() == stated


def test_random_lists_are_read_as_they_were_printed():
    rng, column = random.Random(0), Column("c", "bag", "|")
    pieces = [*"ab7,'\"\\[]é😀", "a b", "1.5", "None"]
    stated = [
        ["".join(rng.choices(pieces, k=rng.randint(1, 3))) for _ in range(rng.randrange(5))]
        for _ in range(500)
    ]
    forms = [repr, json.dumps, lambda row: str(np.array(row)), lambda row: repr(tuple(row))]
    cells = [rng.choice(forms)(row) for row in stated]
    assert tokens_of(column, cells) == list(map(column.spellings_in, cells)) == stated


PIECES = [
    *"ab7 ,|;'\"[]{}()\\.-\n\t",
    *("NA", "None", "nan", "1.0", "007", "c(", "np.str_(", "array([", "])", ", dtype=x", "\\u00e9"),
    *("\x1f", "\xa0", "\u2003", "e\u0301", "É", "ΟΣ", "İ", "ﬁ", "北京", "ไทย", "🙂", "\u200d", "_"),
    *("don\u2019t", "e-mail", "3.5", "True", "None ", "'b' ", '="007"', "1,23457E+18", "\u2000"),
]
WRAPPINGS = ["{}", "{}", "[{}]", "['{}']", '["{}", 1]', "{{{}}}", "c({})", "array([{}], dtype=o)"]


def junk(count, pieces=PIECES, wrappings=WRAPPINGS):
    rng = random.Random(0)
    inner = ("".join(rng.choices(pieces, k=rng.randrange(6))) for _ in range(count))
    return [rng.choice(wrappings).format(cell) for cell in inner if "..." not in cell]


@pytest.mark.parametrize("rules", [ValueRules(), Version2Rules(), Version1Rules()])
def test_a_columns_shortcuts_agree_with_the_definition_on_junk(rules):
    cells = junk(3000)
    for options in (
        {"kind": "categorical"},
        {"kind": "categorical", "caseless": True},
        {"kind": "bag", "separator": "|;, " if rules.has_identities else "|"},
        {"kind": "text", "bigrams": True},
        {"kind": "text", "compounds": ("e-mail", "n't", "3.5", "北京")},
    ):
        column = Column("x", **options, rules=rules)
        for cell, found in zip(cells, tokens_of(column, cells), strict=True):
            assert found == column.spellings_in(cell), (options, cell)


def test_the_shortcuts_for_numbers_and_identities_agree_on_junk():
    cells = junk(
        4000,
        [*"0127,,..-+e '_", "250", "000", "inf", "nan", "\u2212", "\uff11", "$", "%", "€"],
        ["{}"],
    )
    for mark in ".,":
        expected = [numbers.number_with(cell, mark) for cell in cells]
        assert numbers.numbers_with(pl.Series(cells), mark).to_list() == expected
    cells += junk(2000, wrappings=["{}"])
    for cell, may_change in zip(cells, identity.may_change(pl.Series(cells)), strict=True):
        clean = ValueRules().cleaned(cell)
        is_own = identity.likeness(identity.identity(clean)) == clean
        assert may_change or (is_own and clean == cell), cell
        assert identity.may_change_text(clean) or is_own, cell


@pytest.mark.parametrize("name", ["c", "n"])
def test_a_list_where_one_value_belongs_is_refused(models, tmp_path, name):
    for value in ([7], (7, 2), np.array([7]), torch.tensor([7]), {7}, []):
        for model in models:
            with pytest.raises(ValueError, match=f"'{name}': it takes one value, not a list"):
                model.score(RECORD | {name: value})
        with pytest.raises(ValueError, match=f"row 2: the column '{name}' holds lists"):
            models[0].predict([RECORD, RECORD | {name: value}])
    (path := tmp_path / "rows").write_text(json.dumps(RECORD | {name: [7]}))
    for data in (path, pl.DataFrame([RECORD | {name: [7]}])):
        with pytest.raises(ValueError, match=f"1: the column '{name}' holds lists"):
            models[0].predict(data)
    path.write_text(json.dumps(RECORD | {"c": "[7]"}))
    assert models[0].predict(path).equals(models[0].predict([RECORD | {"c": "unseen"}]))
    for read in (models[0].score, models[0].predict):
        with pytest.raises(ValueError, match="nested too deeply"):
            read([RECORD | {"b": [["7"]]}])


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("n", "\ud800", "not a number"),
        ("n", (1).to_bytes(4, "little"), "not a number"),
        ("n", b"\x10\x80", "not a number"),
        ("c", object(), "type object is not a value"),
        ("c", (item for item in "ab"), "an iterator is not a value"),
    ],
)
def test_what_has_no_reading_is_refused(models, name, value, cause):
    record = RECORD | {name: value}
    for model in models:
        with pytest.raises(ValueError, match=cause):
            model.score(record)
    for rows in ([record], [RECORD, record]):
        with pytest.raises(ValueError, match=f"row {len(rows)}.*{cause}"):
            models[0].predict(rows)


def test_a_value_past_the_limit_is_refused(models):
    long = "x" * (MAX_VALUE_BYTES + 1)
    odd = [{"c": long}, {"c": long.encode()}, {"n": long}, {"c": "é" * (len(long) // 2 + 1)}]
    for own in [*odd, {"b": [long]}]:
        record = RECORD | own
        for model in models[: 1 if "b" in own else 2]:
            with pytest.raises(ValueError, match="longer than the limit of 4 MiB"):
                model.score(record)
        for data in ([RECORD, record], pl.DataFrame([record])):
            with pytest.raises(ValueError, match=r"row \d, column .* the limit of 4 MiB"):
                models[0].predict(data)
    assert models[1].score(RECORD | {"c": long[1:]}) == models[1].score(RECORD | {"c": "unseen"})


def test_long_odd_values_get_their_results():
    """In quadratic time, each of these would take many minutes."""
    size, rules = 300_000, ValueRules()
    assert identity.likeness("0" * size + ".50") == "0.5"
    assert identity.likeness(cell := "1" * size + ".0x") == identity.identity(cell) == cell
    assert identity.may_change_text("0" * size + ".50")
    assert numbers.number_with("1" + ",00" * size, ".") is None
    for cell in ("(1" + "," * size + "]", "[" + "], dtype=" * size + "}"):
        assert lists.items_in(cell, "|") == [cell]
    for inside in ("np.a(" * size, "a(" + '\\"' * size, "a" + " " * size + "b"):
        assert lists.items_in(f"[{inside}\n]", "|") == [inside]
    marks = "a" + "\u0301\u0316" * size
    assert rules.cleaned(marks) == "á" + "\u0316" * size + "\u0301" * (size - 1)


def test_many_marks_are_normalised_as_unicode_says():
    rng = random.Random(0)
    for _ in range(50):
        cell = "".join(
            rng.choices("aカ\u0301\u0316\u0344\u0f73\u0903\uff9e", [1, 1] + [30] * 6, k=200)
        )
        for form in ("NFC", "NFKC"):
            assert text.normalized(form, cell) == unicodedata.normalize(form, cell)


def test_absent_keys_are_null_and_slips_are_refused(caplog):
    matcher = KeyMatcher(["country", "price", "price", "user_id"], "prices")
    for _ in range(2):
        whole = matcher.completed({"User ID": 7, "prices": 1, "page": 2, 5: 5, "x" * 999: 0})
        assert (whole["user_id"], whole["price"], whole["country"]) == (7, None, None)
    assert caplog.messages == [
        "a record lacks 'country', 'price'; absent values are taken as missing"
    ]
    for slip in ("prize", "prcie", "country_id", "Contry"):
        with pytest.raises(ValueError, match=f"is it '{slip}'"):
            matcher.completed({"user_id": 7, slip: 1})


def test_a_message_names_a_column_once_although_it_is_read_in_two_ways():
    assert listed(["age", "town", "age"]) == "'age', 'town'"


def prices(folder, cells, separator=";"):
    rows = (f"{cell}{separator}{row % 2}\n" for row, cell in enumerate(cells))
    (path := folder / "prices.csv").write_text(f"price{separator}y\n" + "".join(rows))
    return path


def test_the_model_remembers_its_decimal_mark(tmp_path):
    cells = [f"{n % 9 + 1}.{n:03}" for n in range(200)]
    model = train(tmp_path / "model", prices(tmp_path, cells), decimal=",", numeric="price")
    (lines := tmp_path / "rows.jsonl").write_text('{"price": "8.125"}\n{"price": 8.125}\n')
    for data, stated in [
        (lambda: prices(tmp_path, ["8.125"]), [8125]),
        (lambda: prices(tmp_path, ["8.125"], ","), [8125]),
        (lambda: prices(tmp_path, ["8,125"]), [8.125]),
        (lambda: prices(tmp_path, ["8.125", "0.5"]), [8.125, 0.5]),
        (lambda: {"price": [8.125]}, [8.125]),
        (lambda: {"price": ["8.125", 8.125]}, [8125, 8.125]),
        (lambda: lines, [8125, 8.125]),
    ]:
        assert encoded(model, data())[0].numbers[0].tolist() == stated
    assert model.score({"price": "8.125"}) == model.score({"price": 8125})
    assert model.score({"price": "8,125"}) == model.score({"price": 8.125})
    assert model.score({"price": 8125}) != model.score({"price": 8.125})
    path = prices(tmp_path, ["8.125", "2.000"])
    assert model.evaluate(path) == model.evaluate({"price": [8125, 2000], "y": [0, 1]})
    assert model.predict(path, decimal=".").equals(model.predict({"price": [8.125, 2]}))
    recipes.update(tmp_path / "model", prices(tmp_path, cells[::-1]))
    assert encoded(recipes.load(tmp_path / "model"), path)[0].numbers[0, 0] > 1000


def test_after_decimal_commas_a_lone_point_is_not_guessed(tmp_path):
    model = train(tmp_path / "model", prices(tmp_path, ["8.125", "2,5", "40", "7,25"] * 20))
    assert model.score({"price": "2.5"}) == model.score({"price": 2.5})
    with pytest.raises(ValueError, match=r"the point in '8\.125'"):
        model.score({"price": "8.125"})
    with pytest.raises(ValueError, match=r"the point in '8\.125'.*--decimal"):
        model.predict(prices(tmp_path, ["8.125"]))


def test_a_kept_column_keeps_its_text(models):
    kept = models[0].predict([RECORD | {"c": "San\xa0Jose\u0301"}], keep="c")
    assert kept["c"].to_list() == ["San\xa0Jose\u0301"]


def test_stored_models_keep_their_own_reading():
    cells = [b"7", datetime.time(9, 30, 0, 250_000), "\u2003a\xa0b", datetime.timedelta(seconds=1)]
    for rules, stated in [
        (ValueRules(), ["7", "09:30:00.25", "a b", "1.0"]),
        (Version2Rules(), ["37", "09:30:00", "\u2003a\xa0b", "1.0"]),
        (Version1Rules(), ["37", "09:30:00", "\u2003a\xa0b", "1000000"]),
    ]:
        column = Column("c", "categorical", rules=rules)
        for cell, token in zip(cells, stated, strict=True):
            assert tokens_of(column, [cell]) == [column.spellings_in(cell)] == [[token]]
    assert Version2Rules().text("a\ud800") == "a?"
    assert chunk_of([b"yes"]).text("y").to_list() == ["yes"]


def test_items_that_only_spaces_join_are_a_list():
    rng = random.Random(0)
    ids = [" ".join(f"p{n}" for n in rng.sample(range(300), rng.randint(1, 6))) for _ in range(400)]
    genres = [" ".join(rng.sample(["war", "noir", "epic", "kids", "sport"], 2)) for _ in range(400)]
    postcodes = [f"N{rng.randrange(20)} {rng.randrange(9)}AB" for _ in range(400)]
    people = [f"{rng.choice('ABCDEFG')}nn {rng.choice('HIJKLMN')}ay" for _ in range(400)]
    kinds = [infer_kind("x", pl.Series(cells)) for cells in (ids, genres, postcodes, people)]
    assert kinds == ["bag", "bag", "categorical", "categorical"]
    for cells, one_row_each in ((ids, False), (genres, True)):
        with pytest.raises(ValueError, match="'x' holds lists, such as"):
            refuse_lists_of_ids("x", pl.Series(cells).unique(), one_row_each=one_row_each)
    for cells, one_row_each in ((genres, False), (postcodes, True), (people, True)):
        refuse_lists_of_ids("x", pl.Series(cells).unique(), one_row_each=one_row_each)


def test_a_file_is_read_and_hashed_by_the_kernels_without_torch(tmp_path):
    (path := tmp_path / "log.csv").write_text("a,n\n" + "x,1\nz,2\n" * 5)
    program = f"""
import sys
from rowmill.recipes.data import parallel
from rowmill.recipes.data.features import columns, inference, schema, vocabulary
from rowmill.recipes.data.reading import fields
from tests.recipes.support import chunks

fields.KERNELS_FROM_BYTES = 0
(chunk,) = parallel.mapped(lambda chunk: chunk, chunks({str(path)!r}, ["a"], ["n"]))
(own,) = columns.hashed_spellings([columns.Column("a", "categorical")], chunk)
ids = vocabulary.Tally().add(own.tokens, own.hashes)
print(ids.sum(), chunk.numbers.sum(), "torch" in sys.modules)
"""
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=root)
    assert done.stdout.split() == ["5", "15.0", "False"], done.stderr
