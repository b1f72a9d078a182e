import json
import os
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
import torch

from rowmill import recipes
from rowmill.io.checkpoint.reader import Reader
from rowmill.recipes.data import limits
from rowmill.recipes.models.folder import commit, description, parts
from rowmill.recipes.tasks import catalogue
from rowmill.recipes.tasks.supervised.gate import Scored
from rowmill.recipes.training.trainer import Trainer
from tests.serving.conftest import KINDS
from tests.serving.support import assert_same, log, odd_records

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
FIXTURES = Path(__file__).parents[1] / "recipes"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def tokens(folder, column="user"):
    schema = catalogue.read(folder).description.schema
    return next(f for f in schema.tokens if f.column.name == column).vocabulary.tokens.to_list()


def with_users(*users):
    return log(len(users)).with_columns(user=pl.Series(users))


@pytest.mark.parametrize("kind", [*KINDS, "derived"])
def test_an_update_scores_first_and_then_learns_new_ids(copy_of, kind):
    folder = copy_of(kind)
    later = log(600, seed=1, users=60).with_columns(pl.col("note", "tags") + "|fresh")
    old = recipes.load(folder)
    expected, result = old.evaluate(later), recipes.update(folder, later, epochs=6)
    expected.pop("classes", None)
    assert {name: result[name] for name in expected} == pytest.approx(expected)
    new, objective = recipes.load(folder, mmap=True), old.description.schema.label.objective
    held = log(400, seed=2, users=60).filter(pl.col("user") >= 30_000)
    assert new.evaluate(held)[objective] < 0.97 * old.evaluate(held)[objective]

    before, after = (description.entries_of(model.description.schema) for model in (old, new))
    assert sum(map(len, after)) - sum(map(len, before)) == result["new_ids"] >= 30
    for was, now in zip(before, after, strict=True):
        assert now["token"][: len(was)].equals(was["token"])
        assert (now["count"] >= 0).all()
    assert after[0]["count"].sum() == before[0]["count"].sum() + 600
    pairs = zip(old.description.schema.pairs, new.description.schema.pairs, strict=True)
    assert kind != "derived" or any(len(now.keys) > len(was.keys) for was, now in pairs)
    records = odd_records(100, 0) + later[:50].to_dicts()
    for model in (new, new.quantize()):
        assert_same(model.score(records), model.predict(records))


def test_the_size_of_the_chunks_does_not_change_an_update(folders, tmp_path, monkeypatch):
    monkeypatch.setattr("rowmill.recipes.tasks.supervised.update._MOST_SAMPLED", 500)
    (later := log(1500, seed=1)).write_csv(path := tmp_path / "later.csv")
    found = []
    for size in (4000, 1 << 20):
        monkeypatch.setattr(limits, "CHUNK_BYTES", size)
        recipes.update(
            folder := shutil.copytree(folders(next(iter(KINDS))), tmp_path / str(size)), path
        )
        found.append(recipes.load(folder).predict(later[:20]))
    assert found[0].equals(found[1])


def test_new_rows_start_as_the_shared_one_and_the_state_goes_on(copy_of, monkeypatch):
    folder, later, learners = copy_of("binary"), log(100, seed=1, users=60), []
    expected = recipes.load(folder).predict(later)
    with Reader(catalogue.read(folder).weights) as reader:
        reader.verify()
        sums = {name: reader.tensor(name) for name in reader.index.tensors if "sum" in name}
    monkeypatch.setattr(Trainer, "fit", lambda trainer, *_: learners.append(trainer))
    monkeypatch.setattr(Scored, "level_shift", lambda rows: torch.zeros(1))
    assert recipes.update(folder, later)["new_ids"] > 5
    assert_same(recipes.load(folder).predict(later).to_dicts(), expected, 1e-7)
    assert learners[0].dense_optimizer.state
    with Reader(catalogue.read(folder).weights) as reader:
        reader.verify()
        assert len(sums) > 5
        for name, values in sums.items():
            assert values.any()
            assert torch.equal(reader.tensor(name)[: len(values)], values)


def test_rare_ids_are_counted_across_updates_within_a_bound(tmp_path, monkeypatch):
    frame = pl.DataFrame({"user": ["a", "b"] * 20, "clicked": [0, 1] * 20})
    recipes.train(frame, label="clicked", out=tmp_path, epochs=1, min_count=3)
    monkeypatch.setattr(limits, "MAX_WAITING", 40)
    monkeypatch.setattr(parts, "MOST_PARTS", 2)
    for users, new in [
        (["1", "old", "old"], []),
        (["1.0", "x", "x", "x"], ["x"]),
        (["1e+00"], ["1"]),
        ([f"u{number}" for number in range(100)], []),
        (["old", "u99", "u99"], ["u99"]),
    ]:
        before = tokens(tmp_path)
        recipes.update(tmp_path, with_users(*users))
        assert tokens(tmp_path) == before + new
        files = catalogue.read(tmp_path).files
        assert sum(len(pl.read_parquet(tmp_path / name)) for name in files["waiting"]) <= 40
        assert len(files["vocabulary"]) <= 3
    assert len(list(tmp_path.glob("weights*"))) == 4


def test_only_what_changed_is_written_and_tables_stay_mapped(tmp_path):
    def frame(users):
        ids = [f"user{user * 7919:x}" for user in users]
        return pl.DataFrame({"a": ids, "b": ids[::-1], "clicked": [n % 2 for n in users]})

    recipes.train(
        frame(range(30_000)), label="clicked", out=tmp_path, epochs=1, min_count=1, hidden=[8]
    )
    for day in range(2):
        before = {path.stat().st_ino: path.stat().st_size for path in contents(tmp_path)}
        kept = [path.open("rb") for path in contents(tmp_path)]  # so that no inode is used again
        assert (
            recipes.update(tmp_path, frame(range(29_900 + 70 * day, 30_070 + 70 * day)))["new_ids"]
            >= 140
        )
        written = [p.stat().st_size for p in contents(tmp_path) if p.stat().st_ino not in before]
        assert sum(written) < 0.04 * sum(before.values())
        recipes.load(tmp_path, mmap=True)  # which would warn of rows that it had to copy
        for file in kept:
            file.close()


@pytest.mark.parametrize("name", ["model-v1", "model-v2", "model-v2-updated"])
def test_every_stored_format_opens_and_is_updated(tmp_path, rowmill, name):
    folder, data = shutil.copytree(FIXTURES / name, tmp_path / name), FIXTURES / f"{name}.csv"
    frame, old = pl.read_csv(data, infer_schema=False), recipes.load(folder)
    schema = old.description.schema
    column = schema.categories[0].column.name
    labels = {schema.label.name: pl.Series(np.resize(old.classes, len(frame)))}
    later = frame.with_columns(**labels, **{column: pl.lit("novel")})
    later.write_csv(tmp_path / "later.csv")
    result = rowmill("update", folder, tmp_path / "later.csv", "--json").json
    assert result["logloss"] == pytest.approx(old.evaluate(later)["logloss"])
    assert tokens(folder, column) == [*schema.categories[0].vocabulary.tokens, "novel"]
    assert recipes.load(folder).evaluate(later)["logloss"] < result["logloss"]
    recipes.rollback(folder)
    assert recipes.load(folder).predict(later).equals(old.predict(later))
    assert "before learning" in rowmill("update", folder, tmp_path / "later.csv").out
    for _ in range(commit.KEPT_VERSIONS if name == "model-v1" else 0):
        recipes.update(folder, later, force=True)
    assert not {"weights", "vocabulary.parquet"} & set(os.listdir(folder))


def test_refusals_change_nothing(folders, tmp_path):
    recipes.load(folders("binary")).quantize().save(tmp_path / "quantised")
    for kind in ("classes", "multilabel"):
        shutil.copytree(folders(kind), tmp_path / kind)
    before, later = contents(tmp_path), log(50)
    for name, data, cause in [
        ("quantised", later, "quantised to 8 bits"),
        (
            "classes",
            later.with_columns(later["grade"].scatter(40, "odd")),
            "row 41: the label 'odd'",
        ),
        ("multilabel", later.with_columns(later["topics"].scatter(9, "t1|odd")), "row 10: .*odd"),
        ("classes", later.drop("grade"), "no column 'grade'"),
        ("classes", later[:0], "no rows"),
    ]:
        with pytest.raises(ValueError, match=cause):
            recipes.update(tmp_path / name, data)
    with pytest.raises(ValueError, match="--epochs"):
        recipes.update(tmp_path / "classes", later, epochs=0)
    with pytest.raises(FileNotFoundError, match="no such folder"):
        recipes.update(tmp_path / "absent" / "model", later)
    with commit.writing(tmp_path / "classes"), pytest.raises(FileExistsError, match="in use"):
        recipes.update(tmp_path / "classes", later)
    assert contents(tmp_path) == before
    assert not (tmp_path / "absent").exists()


def test_a_damaged_part_is_named(copy_of):
    recipes.update(folder := copy_of("binary"), log(100, 1, users=70))
    files = json.loads((folder / "model.json").read_text())["files"]
    for name in (files["waiting"][0], files["vocabulary"][1]):
        (folder / name).write_bytes((folder / name).read_bytes()[:-1])
        with pytest.raises(ValueError, match=f"{name} is damaged"):
            recipes.update(folder, log(10))


@pytest.mark.parametrize("optimizer", ["adam", "ftrl"])
def test_weights_and_the_optimizer_are_trainings(tmp_path, optimizer):
    """The heavy rows of a new id say the opposite of its many light ones."""
    first = pl.DataFrame({"user": ["a", "b"] * 100, "clicked": [0, 1] * 100, "w": 1.0})
    later = pl.DataFrame(
        {"user": "c", "clicked": [0, 0, 0, 1] * 50, "w": [0.01, 0.01, 0.01, 3] * 50}
    )
    options = {"label": "clicked", "weight": "w", "optimizer": optimizer, "model": "linear"}
    recipes.train(first, out=tmp_path / "model", epochs=1, **options)
    recipes.load(tmp_path / "model").save(tmp_path / "without-state")
    for folder in tmp_path.iterdir():
        before = recipes.load(folder).score([{"user": user} for user in "abc"])
        recipes.update(folder, pl.concat([first[:150], later]), epochs=2)
        after = recipes.load(folder).score([{"user": user} for user in "abc"])
        gains = [
            now["probability"] - was["probability"] for was, now in zip(before, after, strict=True)
        ]
        assert gains[0] < 0 < min(gains[1:])


def test_frozen_vectors_gain_no_words(tmp_path):
    (vectors := tmp_path / "vectors.txt").write_text("good 1 0\nbad 0 1\n")
    (lines := tmp_path / "lines.txt").write_text("__label__a good day\n__label__b bad day\n" * 20)
    recipes.train(lines, out=(folder := tmp_path / "model"), vectors=vectors, freeze=True, epochs=1)
    lines.write_text("__label__a good novel\n" * 5)
    [before] = recipes.load(folder).module.tables.parameters()
    assert recipes.update(folder, lines)["new_ids"] == 0
    assert torch.equal(next(recipes.load(folder).module.tables.parameters()), before)


def test_a_new_date_is_read_in_the_order_that_known_ones_show(copy_of):
    later = log(4).with_columns(day=pl.Series(["14/03/2024", "01/04/2024"] * 2))
    recipes.update(folder := copy_of("binary"), later)
    assert tokens(folder, "day")[-1] == "2024-04-01"


def test_a_stream_that_gives_its_rows_once_is_learnt_from(copy_of):
    table = with_users(777, 777).to_arrow()
    stream = pa.RecordBatchReader.from_batches(table.schema, table.to_batches())
    result = recipes.update(folder := copy_of("binary"), [log(3), stream])
    assert result["rows"] == 5
    row = 1 + tokens(folder).index("777")
    table = recipes.load(folder).module.tables.weight("user")
    assert not torch.equal(table[row], table[0])


def test_a_lazy_frame_is_run_once(copy_of):
    runs = []
    query = log(30).lazy().map_batches(lambda frame: runs.append(len(frame)) or frame)
    assert recipes.update(copy_of("binary"), query)["rows"] == sum(runs) == 30


def test_labels_far_from_trainings_are_refused(copy_of):
    folder, later = copy_of("regression"), log(50)
    task, before = recipes.load(folder).description.schema.label, contents(folder)
    labels = later[task.name].cast(pl.Float64)
    for changed, row in [
        (labels.clone().scatter(7, task.centre + 1000 * task.spread), 8),
        (labels.clone().scatter(7, -1e300), 8),
        (labels + 20 * task.spread, 1),
    ]:
        with pytest.raises(ValueError, match=f"row {row}: the label .* far from training's mean"):
            recipes.update(folder, later.with_columns(changed))
    assert contents(folder) == before
    outlier = labels.clone().scatter(7, task.centre + 30 * task.spread)
    assert recipes.update(folder, later.with_columns(outlier))["updates"] == 1
