import numpy as np
import polars as pl
import pytest

from rowmill import recipes
from tests.updating.support import day

TEST = day(20_000, 99)


def loss(folder, rows=TEST):
    model = recipes.load(folder)
    return model.evaluate(rows)[model.description.schema.label.objective]


def chances(folder, rows):
    return recipes.load(folder).predict(rows)["probability"].to_numpy()


@pytest.mark.parametrize("kind", ["binary", "regression"])
def test_few_good_rows_do_no_harm_and_many_help(model_of, shop_models, kind):
    before = loss(shop_models(kind))
    for count in (1, 10, 1025, 4000):
        recipes.update(folder := model_of(kind), day(count, count))
        assert loss(folder) < before * (0.995 if count == 4000 else 1.003), count


def test_one_surprising_row_moves_common_ids_little(model_of):
    before = chances(folder := model_of("binary"), TEST[:500])
    recipes.update(folder, {"user": ["u0"], "ad": ["a0"], "clicked": [1]})
    change = chances(folder, TEST[:500]) - before
    assert 0 < change.max() < 0.01


def test_a_day_of_one_new_ad_teaches_that_ad_and_spares_the_others(model_of):
    before, rows = loss(folder := model_of("binary")), day(2000, 1, shift=3)
    rows = rows.with_columns(ad=pl.lit("kites"))
    recipes.update(folder, rows)
    assert chances(folder, rows).mean() == pytest.approx(rows["clicked"].mean(), abs=0.1)
    assert loss(folder) < 1.05 * before


@pytest.mark.parametrize(("count", "share"), [(300, 1 / 11), (9000, 3 / 4)])
def test_a_days_level_counts_by_its_share_of_the_rows(model_of, count, share):
    def level():
        return float(np.log(1 / chances(folder, TEST[:2000]) - 1).mean())

    folder = model_of("binary")
    before = level()
    recipes.update(folder, day(count, 1, shift=1.0))
    assert before - level() == pytest.approx(share, abs=0.12)


def test_held_out_rows_say_how_long_to_learn(tmp_path):
    """The first training's single epoch has no say."""

    def rows(seed, appeal):
        rng = np.random.default_rng(seed)
        ads = rng.choice(list(appeal), 2000)
        return {"ad": ads, "clicked": rng.random(2000) < [appeal[ad] for ad in ads]}

    even = {"shoes": 0.3, "pens": 0.3}
    recipes.train(rows(0, even), label="clicked", out=tmp_path, epochs=1, model="linear")
    assert recipes.update(tmp_path, rows(1, even))["epochs"] == 1
    assert recipes.update(tmp_path, rows(2, even | {"kites": 0.9}))["epochs"] > 1
    assert chances(tmp_path, {"ad": ["shoes", "kites"]}) == pytest.approx([0.3, 0.9], abs=0.1)


def test_look_alike_ids_stay_apart_if_both_come(tmp_path):
    skus = np.random.default_rng(0).integers(1, 10, 1000)
    options = {"task": "regression", "categorical": ["sku"], "search": 0, "epochs": 3}
    recipes.train({"sku": list(map(str, skus)), "y": skus}, label="y", out=tmp_path, **options)
    assert recipes.update(tmp_path, {"sku": ["7", "007"] * 500, "y": [7, 1] * 500})["new_ids"] == 1
    answers = recipes.load(tmp_path).score([{"sku": "7"}, {"sku": "007"}])
    assert [own["prediction"] for own in answers] == pytest.approx([7, 1], abs=0.5)


def sparse_day(rows, seed):
    """Here the same user and ad seldom meet twice, and the labels are mostly noise."""
    rng = np.random.default_rng(seed)
    user, ad, price = rng.integers(300, size=rows), rng.integers(60, size=rows), rng.random(rows)
    clicked = rng.random(rows) < 0.1 + ad / 150
    return pl.DataFrame({"user": user, "ad": ad, "price": price, "clicked": clicked})


def test_copies_of_rows_are_not_learnt_by_heart(tmp_path, caplog):
    options = {"categorical": ["user", "ad"], "search": 0, "epochs": 2, "batch_size": 128}
    recipes.train(sparse_day(4000, 0), label="clicked", out=tmp_path, **options)
    before, rows = loss(tmp_path, test := sparse_day(10_000, 9)), sparse_day(1000, 1)
    recipes.update(tmp_path, rows, dry_run=True)
    assert "copies" not in caplog.text
    near = [rows.with_columns(pl.col("price") + step / 100) for step in range(3)]
    for copies in ([rows] * 3, near, [rows[:15]] * 100):
        caplog.clear()
        recipes.update(tmp_path, pl.concat(copies), force=True)
        assert "taken for copies" in caplog.text
        assert loss(tmp_path, test) < 1.003 * before
        recipes.rollback(tmp_path)


def test_a_part_of_a_sorted_file_passes_and_spares_the_other_classes(tmp_path):
    def rows(seed):
        rng = np.random.default_rng(seed)
        topic = rng.integers(10, size=3000)
        word = np.where(rng.random(3000) < 0.8, topic, rng.integers(10, size=3000))
        return pl.DataFrame({"word": word, "topic": topic}).cast(pl.String)

    options = {"categorical": ["word"], "search": 1, "epochs": 5, "batch_size": 64}
    recipes.train(rows(0), label="topic", out=tmp_path, model="linear", **options)
    before = loss(tmp_path, test := rows(9))
    swapped = rows(1).with_columns(pl.col("topic").replace({"1": "2", "2": "1"}))
    with pytest.raises(ValueError, match="are two classes flipped"):
        recipes.update(tmp_path, swapped)
    with pytest.raises(ValueError, match="thinned out"):
        recipes.update(tmp_path, rows(1).with_columns(pl.col("topic").replace(["1", "2"], "3")))
    recipes.update(tmp_path, rows(1).sort("topic")[:1200])
    assert loss(tmp_path, test) < 1.01 * before
