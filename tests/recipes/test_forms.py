"""One table, as each tool exports it, is one table."""

import csv
import datetime
import gzip
import json
import logging
import random

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rowmill as rm
from rowmill import recipes
from rowmill.recipes.data import limits
from rowmill.recipes.data.reading.chunk import Selection
from rowmill.recipes.data.reading.dataset import Dataset
from rowmill.recipes.data.reading.layout import Expected
from rowmill.recipes.settings import ReadOptions
from tests.recipes.support import chunks, texts


def table(seed, count):
    r, start = random.Random(seed), datetime.datetime(2024, 3, 20)
    words = ["good", "bad", "café,", 'a 5"', '"so"', "it's", "line\nbreak"]
    columns = {
        "y": lambda: r.randrange(2),
        "user_id": lambda: r.choice([None, *range(99_995, 100_005)]),
        "price": lambda: r.choice([None, 0.7, 12.5, 3.0, round(r.uniform(0, 50), 2)]),
        "when": lambda: start + datetime.timedelta(hours=12 * r.randrange(8)),
        "member": lambda: r.random() < 0.5,
        "tags": lambda: r.sample(["Drama", "Film Noir", "kids'", "é"], r.randrange(4)),
        "note": lambda: " ".join(r.choices(words, k=5)),
        "country": lambda: r.choice(["de", "new zealand"]),
    }
    frame = pl.DataFrame([{name: draw() for name, draw in columns.items()} for _ in range(count)])
    types = {"user_id": pl.Int64, "price": pl.Float64, "tags": pl.List(pl.String)}
    return frame.cast(types).sort("country", maintain_order=True)


def forms(frame, folder):
    """The frame in each form that rowmill reads."""

    def saved(name, write):
        write(folder / name)
        return folder / name

    def delimited(name, header=frame.columns, first=lambda row: [], spell=None, **dialect):
        with (folder / name).open(
            "w", newline="", encoding=dialect.pop("encoding", "utf-8")
        ) as file:
            writer = csv.writer(file, **dialect)
            writer.writerow(header)
            for number, row in enumerate(frame.iter_rows(named=True)):
                own = [(spell or {}).get(name, lambda v: v)(value) for name, value in row.items()]
                writer.writerow([*first(number), *own])
        return folder / name

    def partitioned(path):
        for (country,), part in frame.group_by("country"):
            (own := path / f"country={country.replace(' ', '%20')}").mkdir(parents=True)
            part.drop("country").write_parquet(own / "part-0.parquet")
            (own / "part-1.parquet").touch()
            (own / "part-2.csv.gz").write_bytes(gzip.compress(b""))
        (path / "_SUCCESS").touch()

    pandas = frame.to_pandas().set_axis(np.arange(len(frame))[::-1] ** 2)
    other_types = {"user_id": pl.Float64, "price": pl.Float32, "when": pl.Datetime("ns")}
    zoned = pl.col("when").dt.replace_time_zone("UTC").dt.convert_time_zone("Asia/Tokyo")
    in_r = {
        "user_id": lambda id: {None: "NA", 100_000: "1e+05"}.get(id, id),
        "price": lambda price: "NA" if price is None else price,
        "member": lambda member: str(member).upper(),
        "tags": ";".join,
    }
    in_excel = {
        "price": lambda price: str(price or "").replace(".", ",").replace("None", ""),
        "when": lambda when: f"{when:%d.%m.%Y %H:%M}",
        "tags": "^".join,
    }
    typed = [f"{n}:token" if n == "user_id" else n for n in frame.columns]
    backslashes = {"doublequote": False, "escapechar": "\\", "quoting": csv.QUOTE_ALL}
    python_json = "".join(
        json.dumps(row, default=str) + "\n"
        for row in pandas.assign(tags=frame["tags"].to_list()).to_dict("records")
    )
    return {
        "parquet": saved("a.parquet", frame.write_parquet),
        "other types": frame.cast(other_types | {"country": pl.Categorical}).with_columns(zoned),
        "pandas' parquet": saved("b.parquet", pandas.to_parquet),
        "pandas' csv": saved("a.csv", pandas.to_csv),
        "python's csv": delimited("b.csv"),
        "r": delimited("r.tsv", first=lambda row: [row + 1], spell=in_r, delimiter="\t"),
        "excel": delimited("c.csv", spell=in_excel, delimiter=";", encoding="utf-16"),
        "spark's csv": delimited("d.csv", spell={"tags": "|".join}, **backslashes),
        "typed header": delimited("a.inter", typed, spell={"tags": json.dumps}, delimiter="\t"),
        "partitions": saved("parts", partitioned),
        "json lines": saved("a.data", frame.write_ndjson),
        "python's json": saved("b.data", lambda path: path.write_text(python_json)),
        "pandas": pandas,
        "pandas with an index": pandas.set_index("user_id"),
        "arrow": frame.to_arrow(),
        "lazy": frame.lazy().filter(pl.col("y") >= 0),
        "dict": frame.to_dict(as_series=False),
        "records": frame.to_dicts(),
        "several": [frame[:3], frame[3:].to_dicts()],
    }


def train(data, out):
    options = {"label": "y", "epochs": 1, "model": "linear", "batch_size": 128, "overwrite": True}
    recipes.train(data, out=out, **options)
    return recipes.load(out)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return train(table(0, 400), tmp_path_factory.mktemp("model"))


@settings(max_examples=3)
@given(seed=st.integers(1, 1000), count=st.integers(4, 60))
def test_a_random_table_gets_the_same_predictions_in_every_form(
    model, tmp_path_factory, seed, count
):
    frame = table(seed, count)
    expected = model.predict(frame)["probability"].to_numpy()
    assert len(set(expected)) > count / 2
    for name, data in forms(frame, tmp_path_factory.mktemp("forms")).items():
        np.testing.assert_allclose(model.predict(data)["probability"], expected, 1e-6, err_msg=name)


def test_other_forms_give_the_same_columns_and_vocabulary(model, tmp_path):
    def learnt(model):
        schema = model.description.schema
        # R's word for a missing value is kept as it is, and stands in for an empty cell.
        tokens = [set(f.vocabulary.tokens.replace("NA", "")) for f in schema.tokens]
        return [f.column.kind for f in schema.features], tokens, schema.numbers[0].edges.tolist()

    written = forms(table(0, 400), tmp_path)
    for name in ("other types", "pandas' csv", "r", "excel", "partitions", "json lines", "pandas"):
        assert learnt(train(written[name], tmp_path / "model")) == learnt(model), name


def test_a_dict_of_single_values_is_one_record(model):
    frame = table(1, 5)
    assert model.predict(frame.row(2, named=True)).equals(model.predict(frame[2]))


@pytest.mark.parametrize("separator", ",\t")
@pytest.mark.parametrize("first", [3, 250])
@pytest.mark.parametrize("size", [700, 1 << 20])
@pytest.mark.parametrize(
    "strays",
    [['"so loud', 'is 27"'], ['"so loud'], ['27" wide'], ['"Great" film', '"a'], ['"a', '"b']],
    ids=str,
)
def test_stray_quotes_take_no_row_away(tmp_path, monkeypatch, separator, first, size, strays):
    monkeypatch.setattr(limits, "CHUNK_BYTES", size)
    rows = [(str(i % 2), f"item {i}") for i in range(300)]
    for position, text in zip((first, first + 40), strays, strict=False):
        rows[position] = ("0", text)
    (path := tmp_path / "data").write_text("".join(separator.join(r) + "\n" for r in ["yt", *rows]))
    assert texts(path, ["y", "t"]) == rows


def test_what_may_be_one_row_or_two_is_named(tmp_path, caplog):
    (path := tmp_path / "data").write_text('a,b\nx,"one\ntwo, three"\n')
    assert texts(path, ["a", "b"]) == [("x", "one\ntwo, three")]
    assert "line 2: a quoted value runs over lines that could each be a row" in caplog.text
    path.write_text("a\nx\n\ny\n")
    assert texts(path, ["a"]) == [("x",), ("y",)]
    assert "line 3: skipped blank lines" in caplog.text


def test_r_writes_spaces_row_names_and_backslashes(tmp_path):
    (path := tmp_path / "data").write_text('"y" "t"\n"1" 0 "a \\"b\\" c"\n"2" 1 "d"\n')
    assert texts(path, ["y", "t"]) == [("0", 'a "b" c'), ("1", "d")]


def test_an_accent_after_much_ascii_is_read(tmp_path):
    for encoding in ("utf-8", "cp1252"):
        (path := tmp_path / encoding).write_bytes(
            ("y,t\n" + "1,tea\n" * 20_000 + "0,café\n").encode(encoding)
        )
        assert texts(path, ["y", "t"], encoding=encoding)[-1] == ("0", "café")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"a": 1', "line 3 is damaged"),
        ("[1]", "line 3 is not a JSON object"),
        ('{"a": ' + "[" * 9999 + "]" * 9999 + "}", "line 3 is nested too deeply"),
        ('{"a": {"b": 1}}', "'a' holds objects.*--ignore"),
    ],
    ids=range(4),
)
def test_faulty_json_lines_are_named(tmp_path, line, message):
    (path := tmp_path / "data").write_text(f'{{"a": 1}}\n\n{line}\n')
    with pytest.raises(ValueError, match=message):
        chunks(path, ["a"])


def test_fasttexts_lines_train_without_options(tmp_path):
    path, new = tmp_path / "train", tmp_path / "new"
    path.write_text('__label__up good, "fine\nbad, very __label__down\n' * 60)
    assert recipes.train(path, out=tmp_path / "m", epochs=3)["auc"] == 1
    new.write_text('good, "fine\nbad, very\n')
    model = recipes.load(tmp_path / "m")
    assert model.classes == ("down", "up")
    assert model.predict(new).equals(model.predict({"text": ['good, "fine', "bad, very"]}))
    path.write_text("__label__a x\n__label__a __label__b y\n")
    with pytest.raises(ValueError, match="line 2: the label 'label' has several values"):
        recipes.train(path, out=tmp_path / "other", task="classification")


def test_chunks_are_sized_in_bytes_and_ranks_take_turns(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_BYTES", 5000)
    frame = pl.DataFrame(
        {"n": range(600), "t": ["x" * (500 if 100 < n < 250 else 5) for n in range(600)]}
    )
    for write in (frame.write_csv, frame.write_parquet, frame.write_ndjson):
        write(path := tmp_path / write.__name__)
        source = Dataset(path, ReadOptions(), Expected(["n"]))
        turns = [list(source.chunks(Selection(["t"], ["n"]), rank, 2)) for rank in range(2)]
        merged = sorted(turns[0] + turns[1], key=lambda chunk: chunk.batch)
        assert np.hstack([chunk.numbers for chunk in merged]).tolist() == [list(range(600))]
        assert max(chunk.cells["t"].str.len_bytes().sum() for chunk in merged) < 6000


def test_new_values_are_noticed_anywhere_in_the_input(model, caplog):
    known = table(1, 100)
    odd = known.with_columns(country=pl.lit("DEU"))
    for data, place in [
        (pl.concat([known] * 50 + [odd] * 50), "row 5001 onward"),
        ([known, *odd.iter_slices(7)], "row 1 onward"),
    ]:
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            model.predict(data)
        (warning,) = caplog.messages
        assert f"{place}: 100% of the column 'country' is new" in warning


def test_a_cased_files_vectors_reach_their_words(tmp_path):
    tokens = ["Hund", "US", "us", "E-Mail", "n't", "unused-word"]
    rm.write_vectors(path := tmp_path / "vectors", tokens, torch.arange(6.0)[:, None].expand(6, 2))
    data = {"y": [0, 1] * 20, "t": ["hund US, don't e-mail"] * 40}
    recipes.train(
        data, label="y", text="t", vectors=path, freeze=True, out=tmp_path / "m", epochs=1
    )
    model = recipes.load(tmp_path / "m")
    (feature,) = model.description.schema.tokens
    rows = feature.rows(pl.Series(["hund", "us", "e-mail", "n't"]))
    assert model.module.tables.weight("t")[rows, 0].tolist() == [0, 2, 3, 4]
    assert feature.column.compounds == ("e-mail", "n't")


def test_large_inputs_are_fused_and_give_the_same_scores(model, tmp_path, monkeypatch):
    frame = table(0, 400)
    expected = model.predict(frame)["probability"]
    monkeypatch.setattr("rowmill.recipes.tasks.supervised.scoring.FUSE_FROM_ROWS", 1)
    monkeypatch.setattr("rowmill.recipes.training.trainer.FUSE_FROM_ROWS", 1)
    np.testing.assert_allclose(model.predict(frame)["probability"], expected, 1e-5)
    assert "forward" not in vars(model.module)
    plain = frame.drop("note")  # fused, dropout draws other numbers
    fused = train(plain, tmp_path / "fused").predict(plain)["probability"]
    monkeypatch.undo()
    np.testing.assert_allclose(
        fused, train(plain, tmp_path / "m").predict(plain)["probability"], 1e-3
    )
