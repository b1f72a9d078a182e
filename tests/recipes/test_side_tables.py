"""A model with side tables does what one does that was given the same rows joined by hand."""

import os
import pickle
import shutil
import signal
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from rowmill import recipes
from rowmill.recipes.data.features.table_files import join_requests
from rowmill.recipes.data.reading import fields
from rowmill.recipes.training.updating import versions
from tests.serving.support import assert_same

QUICK = {"label": "y", "epochs": 2, "search": 0, "text": "title"}


def items_table(count=60, seed=0):
    rng, words = np.random.default_rng(seed), ["red", "big", "old", "tea", "jam", "café"]
    return pl.DataFrame(
        {
            "item": [f"{n:03}" for n in range(count)],
            "brand": [None if n % 9 == 0 else f"b{n % 5}" for n in range(count)],
            "price": pl.Series(rng.lognormal(1, 1, count).round(2)).scatter([3, 4], None),
            "tags": ["|".join(rng.choice(list("abcd"), n % 3, False)) for n in range(count)],
            "title": [" ".join(rng.choice(words, 4)) for _ in range(count)],
        }
    )


USERS = pl.DataFrame(
    {"user": range(25), "age": np.arange(25) * 1.5 + 18, "city": list("xyzvw") * 5}
)
ITEMS = items_table()


def log(count, seed=0, items=64):
    """Users from 25 on, and items from 60 on, are in no table."""
    rng = np.random.default_rng(seed)
    user, item = rng.integers(30, size=count), rng.integers(items, size=count)
    labels = rng.logistic(size=count) < 2.0 * (item % 5 < 2) + (user % 5 == 0) - 1.5
    columns = {"user": user, "item": [f"{n:03}" for n in item], "hour": rng.random(count) * 24}
    return pl.DataFrame(columns | {"y": labels.astype(int)})


def by_hand(rows, items=ITEMS):
    rows = rows.join(USERS, "user", "left", maintain_order="left")
    return rows.join(items, "item", "left", maintain_order="left")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sides")
    log(900).write_csv(folder / "log.csv")
    USERS.write_csv(folder / "users.csv")
    ITEMS.write_parquet(folder / "items.parquet")
    tables = [folder / "users.csv", f"{folder / 'items.parquet'}:item"]
    recipes.train(folder / "log.csv", join=tables, out=folder / "joined", **QUICK)
    recipes.train(by_hand(log(900)), out=folder / "hand", **QUICK)
    joined, hand = recipes.load(folder / "joined"), recipes.load(folder / "hand")
    return SimpleNamespace(folder=folder, joined=joined, hand=hand)


@pytest.fixture
def copies(pair, tmp_path):
    return [shutil.copytree(pair.folder / name, tmp_path / name) for name in ("joined", "hand")]


def test_training_predicting_and_evaluating_match(pair, caplog):
    rows = log(200, 1)
    keep = ["item", "brand"]
    expected = pair.hand.predict(by_hand(rows), keep=keep)
    assert_frame_equal(pair.joined.predict(rows, keep=keep), expected, check_exact=True)
    assert f"missing in {(rows['user'] >= 25).sum()} of 200 rows" in caplog.text
    assert pair.joined.evaluate(rows, by="city") == pair.hand.evaluate(by_hand(rows), by="city")
    assert_frame_equal(pair.joined.predict(by_hand(rows)), expected.drop(keep), check_exact=True)


def test_a_log_that_the_kernels_read_matches(pair, monkeypatch):
    monkeypatch.setattr(fields, "KERNELS_FROM_BYTES", 0)
    expected = pair.hand.predict(by_hand(log(900)))
    assert_frame_equal(pair.joined.predict(pair.folder / "log.csv"), expected)


@pytest.mark.parametrize("count", [1, 7, 100])
def test_records_need_only_their_ids(pair, count):
    rows = log(count, 2).drop("y")
    expected = pair.hand.predict(by_hand(rows))
    assert_same(pair.joined.score(rows.to_dicts()), expected)
    assert_same(pair.joined.score(by_hand(rows)), expected)
    assert_same([pair.joined.score(rows.row(0, named=True))], expected[:1])


@pytest.mark.parametrize("count", [5, 60])
def test_a_value_in_the_request_wins_and_a_gap_does_not(pair, count):
    rows = log(count, 3).drop("y")
    given = {"price": [99.0, None, None], "brand": [None, "b1", ""], "tags": [["d"], [], None]}
    given = pl.DataFrame({name: (values * count)[:count] for name, values in given.items()})
    expected = pair.hand.predict(
        by_hand(rows).with_columns(
            price=pl.coalesce(given["price"], "price"),
            brand=pl.coalesce(given["brand"].replace("", None), "brand"),
            tags=pl.coalesce(given["tags"].list.join("|").replace("", None), "tags"),
        )
    )
    rows = rows.hstack(given).rename({"brand": "Brand"})
    assert_frame_equal(pair.joined.predict(rows), expected)
    assert_same(pair.joined.score(rows.to_dicts()), expected)


def test_keys_match_as_ids_do(pair):
    spellings = [(7, "007"), ("7.0", 7), (" 07", 7.0), (np.int8(7), "7")]
    records = [{"user": user, "item": item, "hour": 1} for user, item in spellings] * 8
    expected = pair.hand.predict(
        by_hand(pl.DataFrame({"user": 7, "item": ["007"] * 32, "hour": 1}))
    )
    assert_frame_equal(pair.joined.predict(records), expected)
    assert_same(pair.joined.score(records), expected)
    assert_same(pair.joined.score(records[:4]), expected[:4])


def test_an_empty_id_is_not_the_id_na(tmp_path):
    countries = pl.DataFrame({"code": ["NA", "FR", None], "name": ["Namibia", "France", "none"]})
    rows = pl.DataFrame({"country": ["NA", "FR", None, "DE"] * 30, "y": [1, 0, 0] * 40})
    recipes.train(rows, join=(countries, "country=code"), out=tmp_path, label="y", epochs=1)
    model = recipes.load(tmp_path)
    found = model.predict(rows[:4], keep="name")
    assert found["name"].to_list() == ["Namibia", "France", "", ""]
    assert_same(model.score(rows[:4].to_dicts()), found.drop("name"))


def test_copies_keep_the_tables(pair, tmp_path):
    rows = log(50, 4).drop("y")
    pair.joined.quantize(8).save(tmp_path / "small")
    expected = pair.hand.quantize(8).predict(by_hand(rows))
    assert_frame_equal(recipes.load(tmp_path / "small").predict(rows), expected)
    assert_same(recipes.load(tmp_path / "small").score(rows), expected)
    assert_same(pickle.loads(pickle.dumps(pair.joined)).score(rows), pair.joined.predict(rows))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_scores_from_ids(pair):
    rows = log(40, 5).drop("y")
    expected, records = pair.joined.predict(rows), rows.to_dicts()
    cold, warm = (recipes.load(pair.folder / "joined") for _ in range(2))
    warm.score(records)
    if not (child := os.fork()):
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            for model in (cold, warm):
                found = [answer["probability"] for answer in model.score(rows)]
                np.testing.assert_allclose(found, expected["probability"].to_list(), atol=1e-5)
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_onnx_takes_the_ids_alone(pair, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    from rowmill.recipes.serving.export.onnx_file import export_onnx

    names = export_onnx(pair.joined, tmp_path / "model.onnx")
    assert sorted(names["inputs"]) == ["hour", "item", "user"]
    rows = log(100, 6)
    feed = {name: rows[name].cast(pl.String).to_numpy() for name in ("user", "item")}
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    (found,) = session.run(["probability"], feed | {"hour": rows["hour"].to_numpy()})
    np.testing.assert_allclose(found, pair.hand.predict(by_hand(rows))["probability"], atol=1e-5)


@pytest.mark.parametrize("padded", ["log", "table"])
def test_onnx_knows_a_key_as_the_log_and_as_the_table_write_it(padded, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    from rowmill.recipes.serving.export.onnx_file import export_onnx

    ids = np.arange(600) % 20  # The table has four more, which the log lacks.
    frames = {
        "log": pl.DataFrame({"item": ids, "y": ids % 2}),
        "table": pl.DataFrame({"item": range(24), "kind": ["even", "odd"] * 12}),
    }
    frames[padded] = frames[padded].with_columns(pl.col("item").cast(pl.String).str.zfill(4))
    options = {"label": "y", "categorical": ["item"], "search": 0, "epochs": 1}
    recipes.train(frames["log"], join=frames["table"], out=tmp_path / "m", **options)
    export_onnx(model := recipes.load(tmp_path / "m"), tmp_path / "model.onnx")
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    expected = model.predict({"item": list(range(24))})["probability"]
    for width in (1, 4):
        items = np.array([str(number).zfill(width) for number in range(24)])
        np.testing.assert_allclose(session.run(None, {"item": items})[0], expected, atol=1e-5)


def test_categories_that_have_become_floats_are_no_change(tmp_path):
    ids = np.arange(300) % 100
    table = pl.DataFrame({"item": range(100), "maker": [7, 8] * 50})
    options = {"label": "y", "categorical": ["maker"], "search": 0, "epochs": 1}
    recipes.train({"item": ids, "y": ids % 2}, join=table, out=tmp_path, **options)
    floats = table.with_columns(pl.col("maker").cast(pl.Float64))
    assert not recipes.update(tmp_path, join=floats)["saved"]
    floats[3, "maker"] = 7.0
    assert recipes.update(tmp_path, join=floats)["side_tables"][0]["changed_rows"] == 1


def changed_items():
    changed = items_table(70).tail(12).with_columns(brand=pl.lit("new"))
    return changed, pl.concat([ITEMS.head(58), changed])


def test_an_update_with_rows_and_a_table_matches(copies):
    (joined, hand), (changed, whole), rows = copies, changed_items(), log(400, 7, items=70)
    result = recipes.update(joined, rows, join=changed)
    assert result["side_tables"] == [{"table": "items.parquet", "new_rows": 10, "changed_rows": 2}]
    recipes.update(hand, by_hand(rows, whole))
    expected = recipes.load(hand).predict(by_hand(rows, whole))
    assert_frame_equal(recipes.load(joined).predict(rows), expected, check_exact=True)
    # A row is still the same one after its item has changed.
    again = recipes.update(joined, rows, join=changed.with_columns(brand=pl.lit("b0")))
    assert (again["rows"], again["skipped_rows"], again["saved"]) == (0, 400, True)


def test_a_table_alone_makes_a_version(pair, copies, rowmill, tmp_path):
    folder, (changed, whole), rows = copies[0], changed_items(), log(100, 8, items=70)
    changed.with_columns(pl.col("tags").str.split("|")).write_parquet(tmp_path / "new.parquet")
    command = "update", folder, "--join", tmp_path / "new.parquet"
    assert not rowmill(*command, "--dry-run", "--json").json["saved"]
    assert "10 new rows and 2 changed" in rowmill(*command).out
    assert_frame_equal(recipes.load(folder).predict(rows), pair.hand.predict(by_hand(rows, whole)))
    assert "stays as it is" in rowmill(*command).out
    assert "items.parquet: 70 rows by item" in rowmill("info", folder).out
    assert recipes.update(folder, log(900))["skipped_rows"] == 900
    recipes.rollback(folder)
    assert [table["rows"] for table in versions.info(folder)["side_tables"]] == [25, 60]
    assert_frame_equal(recipes.load(folder).predict(rows), pair.hand.predict(by_hand(rows)))
    assert len(list(folder.glob("side-*"))) == 2


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (ITEMS.drop("price"), "lacks 'price'"),
        (pl.concat([ITEMS, ITEMS[5]]), "row 61: the key '005' in 'item' is repeated.* row 6;"),
        (ITEMS.with_columns(pl.col("price") * 100), "'price' has 100 times"),
        (ITEMS.with_columns(brand=None), "'brand' has 0 values that the model knows"),
        (pl.DataFrame({"shop": [1]}), "none of the model's side tables"),
    ],
)
def test_an_update_refuses_a_broken_table(pair, table, message):
    before = (pair.folder / "joined" / "model.json").read_bytes()
    with pytest.raises(ValueError, match=message):
        recipes.update(pair.folder / "joined", join=table)
    assert (pair.folder / "joined" / "model.json").read_bytes() == before


@pytest.mark.parametrize(
    ("join", "message"),
    [
        (pl.DataFrame({"user": ["7", "8", "7.0"], "a": 1}), "row 3: the key '7.0'.* after '7'"),
        (USERS.with_columns(hour=1), "share the columns 'user', 'hour'; name the key"),
        (USERS.rename({"user": "id"}), "no column of ids"),
        ((USERS, "usr"), "no column 'usr'"),
        (USERS.with_columns(pl.col("user") + 100), "lacks the 'user'.* and all the others"),
        ([USERS, ITEMS.rename({"brand": "city"})], "have a column 'city'"),
        (USERS.select("user"), "no column to learn from"),
        (
            USERS.with_columns(age=pl.Series(["old", *map(str, np.arange(24) + 0.5)])),
            "row 1.*'old'",
        ),
    ],
)
def test_training_refuses_a_doubtful_table(tmp_path, join, message):
    with pytest.raises(ValueError, match=message):
        recipes.train(log(200), join=join, out=tmp_path / "model", label="y")


def test_ignored_columns_and_labels_are_not_kept(tmp_path):
    users = USERS.with_columns(email=pl.lit("secret@example.com"), y=1)
    recipes.train(log(200), join=users, ignore=["email", "user"], out=tmp_path, label="y", epochs=1)
    (table,) = recipes.load(tmp_path).description.schema.side_tables
    assert table.names == ["age", "city"]


def test_the_forms_of_join(tmp_path):
    (path := tmp_path / "a.csv").touch()
    records = [{"user": 1}]
    assert join_requests(f"{path}:id:token") == [(str(path), "id:token")]
    assert join_requests((path, str(path))) == [(str(path), None)] * 2
    assert join_requests((path, "id")) == [(path, "id")]
    assert join_requests(records) == [(records, None)]
    assert join_requests([{"user": [1]}, records]) == [({"user": [1]}, None), (records, None)]


def test_an_interrupted_search_goes_on_with_its_tables(pair, tmp_path, rowmill):
    class Interrupting(recipes.Monitor):
        def checked(self, record):
            signal.raise_signal(signal.SIGINT)

    rows, tables = pair.folder / "log.csv", [pair.folder / "users.csv"]
    options = {"label": "y", "epochs": 2, "search": 1, "model": "linear"}
    with pytest.raises(KeyboardInterrupt):
        recipes.train(rows, join=tables, out=tmp_path / "a", monitor=Interrupting(), **options)
    flags = [text for name, value in options.items() for text in (f"--{name}", value)]
    rowmill("train", rows, "--join", tables[0], "--out", tmp_path / "a", "--resume", *flags)
    recipes.train(rows, join=tables, out=tmp_path / "b", **options)
    assert_frame_equal(*(recipes.load(tmp_path / name).predict(rows) for name in "ab"))
