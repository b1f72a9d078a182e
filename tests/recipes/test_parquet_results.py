"""Results as Parquet, read back with Arrow."""

import polars as pl
import pyarrow.parquet as pq
import pytest

from rowmill import recipes
from rowmill.recipes.data import limits


def test_predictions_keep_their_order_and_the_users_text(trained, rowmill, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_BYTES", 1000)
    ids = [f"=SUM({n})\x1b\n@{n}" for n in range(300)]
    rows = pl.read_csv(trained.test, infer_schema=False).with_columns(id=pl.Series(ids))
    rows.write_csv(data := tmp_path / "rows.csv")
    out = tmp_path / "scores [1].parquet"
    report = rowmill("predict", trained.model, data, "--keep", "id", "--out", out, "--json").json
    found = pq.read_table(out).to_pydict()
    assert found == recipes.load(trained.model).predict(data, keep="id").to_dict(as_series=False)
    assert (found["id"], report["rows"]) == (ids, 300)
    assert set(tmp_path.iterdir()) == {data, out}


def test_a_failure_leaves_the_old_file(trained, rowmill, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_BYTES", 1000)
    (data := tmp_path / "rows.csv").write_text(trained.test.read_text() + "1,007,dear,a,b\n")
    (out := tmp_path / "scores.parquet").write_text("old")
    assert "'dear'" in rowmill("predict", trained.model, data, "--out", out, status=2).err
    assert (out.read_text(), set(tmp_path.iterdir())) == ("old", {data, out})


def test_no_rows_give_the_columns(trained, rowmill, tmp_path):
    (data := tmp_path / "rows.csv").write_text("user_id,price,tags,note\n")
    rowmill("predict", trained.model, data, "--out", out := tmp_path / "scores.parquet")
    assert pq.read_table(out).to_pydict() == {"probability": []}


@pytest.mark.parametrize("name", ["scores.parquet.gz", "scores.csv.zst"])
def test_other_formats_are_refused(trained, rowmill, tmp_path, name):
    result = rowmill("predict", trained.model, trained.test, "--out", tmp_path / name, status=2)
    assert "written as" in result.err


def test_recommendations_and_similar_items(rowmill, tmp_path):
    log = {"user": [n % 20 for n in range(200)], "item": [f"={n * n % 31}" for n in range(200)]}
    recipes.train(log, user="user", item="item", out=tmp_path / "model", epochs=1, search=0)
    model, out = recipes.load(tmp_path / "model"), tmp_path / "lists.parquet"
    for command in ("recommend", "similar"):
        rowmill(command, tmp_path / "model", "--top", 3, "--out", out)
        expected = getattr(model, command)(k=3).to_dict(as_series=False)
        assert pq.read_table(out).to_pydict() == expected
