import numpy as np
import polars as pl
import pytest

from rowmill import recipes
from tests.updating.support import KINDS, contents, day


def changed(name, expression):
    return lambda rows: rows.with_columns(expression.alias(name))


def shuffled(name):
    return changed(name, pl.col(name).shuffle(0))


def thinned(is_negative):
    return lambda rows: rows.filter(~is_negative | (pl.int_range(pl.len()) % 10 == 0))


AMOUNT, WEIGHT = pl.col("amount"), pl.col("weight")
BAD_DAYS = [
    ("binary", changed("clicked", pl.lit(0)), "one class only, '0', in 2,000 rows"),
    ("binary", changed("clicked", pl.lit(1)), "one class only, '1'"),
    ("binary", changed("clicked", 1 - pl.col("clicked")), "flipped"),
    ("binary", shuffled("clicked"), "shuffled"),
    ("binary", thinned(pl.col("clicked") == 0), r"'1' in 8\d\.\d% .* thinned"),
    ("binary", thinned(pl.col("clicked") == 1), "thinned"),
    ("weighted", changed("weight", WEIGHT * 100), r"'weight' average 1\d\d\..* another unit"),
    ("weighted", changed("weight", WEIGHT / 10), "another unit"),
    ("weighted", lambda rows: rows[:3].with_columns(WEIGHT * 1000), "another unit"),
    ("classes", changed("grade", pl.lit("mid")), "one class only, 'mid'"),
    ("classes", changed("grade", pl.col("grade").replace({"low": "top", "top": "low"})), "flipped"),
    ("classes", shuffled("grade"), "shuffled"),
    ("classes", thinned(pl.col("grade") == "low"), "'low' .* thinned"),
    ("regression", changed("amount", pl.lit(0)), "is 0 in 2,000 rows"),
    ("regression", changed("amount", 100 - AMOUNT), "flipped"),
    ("regression", shuffled("amount"), "shuffled"),
    ("regression", changed("amount", AMOUNT * 100), "another unit"),
    ("regression", changed("amount", AMOUNT * 2.2), "another unit"),
    ("regression", changed("amount", AMOUNT / 100), "another unit"),
    ("regression", changed("amount", AMOUNT + 32), "another unit"),
    ("multilabel", changed("topics", pl.lit("")), "is the same in 2,000 rows"),
    ("multilabel", shuffled("topics"), "shuffled|flipped"),
    ("multilabel", thinned(pl.col("topics") == ""), "thinned"),
    ("retrieval", changed("film", pl.lit("f7")), "one value only, 'f7'"),
    ("retrieval", shuffled("film"), "shuffled"),
    ("retrieval", lambda rows: rows.rename({"user": "film", "film": "user"}), "swapped"),
    ("retrieval", changed("weight", WEIGHT * 100), "another unit"),
]


@pytest.mark.parametrize(("kind", "spoil", "evidence"), BAD_DAYS)
def test_a_bad_day_is_refused_and_the_model_stays(model_of, kind, spoil, evidence):
    before = contents(folder := model_of(kind))
    with pytest.raises(ValueError, match=f"refused.*({evidence}).*--force"):
        recipes.update(folder, spoil(day(2000, 1)))
    assert contents(folder) == before


def test_new_users_do_not_hide_bad_labels(shop_models):
    rows = day(3000, 1, users=range(1000, 9000))
    for spoil in (shuffled("clicked"), thinned(pl.col("clicked") == 0)):
        with pytest.raises(ValueError, match="refused"):
            recipes.update(shop_models("binary"), spoil(rows), dry_run=True)


@pytest.mark.parametrize("kind", KINDS)
def test_honest_days_pass(shop_models, kind):
    hit = day(700, 2).with_columns(ad=pl.lit("new"), clicked=1, grade=pl.lit("top"), amount=110.0)
    days = {
        "ordinary": day(2000, 1),
        "new users": day(1000, 1, users=range(1000, 1300)),
        "a new hit": pl.concat([day(700, 1), hit], how="vertical_relaxed"),
        "a drift": day(2000, 1, shift=0.8),
        "one taste": day(1000, 1, users=range(0, 200, 5)),
        "one user": day(200, 1, users=[7]),
        "a handful of one class": day(200, 1).filter(clicked=1)[:12],
        "one row": day(1, 1),
    }
    for name, rows in days.items():
        report = recipes.update(shop_models(kind), rows, dry_run=True, epochs=1)
        assert report["rows"] == len(rows), name


def test_rare_clicks_may_be_absent_by_chance(tmp_path):
    rng = np.random.default_rng(0)
    rows = pl.DataFrame({"ad": rng.choice(list("abc"), 4000), "clicked": rng.random(4000) < 0.01})
    recipes.train(rows, label="clicked", out=tmp_path, search=0, epochs=1, model="linear")
    quiet = rows.reverse().with_columns(clicked=False)
    assert recipes.update(tmp_path, quiet[:300])["saved"]
    with pytest.raises(ValueError, match="one class only"):
        recipes.update(tmp_path, quiet)


@pytest.mark.parametrize(("kind", "label"), [("binary", "clicked"), ("retrieval", "film")])
def test_check_refuses_a_worse_model_even_with_force(model_of, kind, label):
    before, trusted = contents(folder := model_of(kind)), day(2000, 9)
    wrong = pl.concat([shuffled(label)(day(6000, 1)), day(10, 2)])
    with pytest.raises(ValueError, match="clearly worse on the 2,000 rows of --check"):
        recipes.update(folder, wrong, force=True, check=trusted)
    assert contents(folder) == before
    old = recipes.load(folder).evaluate(trusted)
    report = recipes.update(folder, day(1000, 3), check=trusted)
    assert report["check"]["before"] == pytest.approx(old)
    assert report["check"]["after"] == pytest.approx(recipes.load(folder).evaluate(trusted))


def test_the_command_refuses_reports_and_is_forced(model_of, rowmill, tmp_path):
    before, good, bad = (
        contents(folder := model_of("binary")),
        tmp_path / "a.csv",
        tmp_path / "b.csv",
    )
    day(500, 1, users=range(220)).write_csv(good)
    day(500, 2).with_columns(clicked=1 - pl.col("clicked")).write_csv(bad)
    warning = rowmill("evaluate", folder, bad).err
    assert "does not clearly beat a constant" in warning
    for flags in ([], ["--dry-run"]):
        refusal = rowmill("update", folder, bad, *flags, status=2).err
        assert warning in refusal
        assert "log loss is" in refusal
    tried = rowmill("update", folder, good, "--dry-run", "--json").json
    assert (
        "rows to check, after" in rowmill("update", folder, good, "--dry-run", "--check", good).out
    )
    assert contents(folder) == before
    done = rowmill("update", folder, good, "--json").json
    assert tried["new_ids"] > 5
    assert done == tried | {"saved": True, "updates": 1, "version": done["version"]}
    assert rowmill("update", folder, bad, "--force", "--json").json["updates"] == 2


def test_a_label_that_is_mostly_zero_has_a_unit_too(tmp_path):
    def spending(seed, factor=1.0):
        rng = np.random.default_rng(seed)
        spent = factor * rng.lognormal(3, 0.7, 4000) * (rng.random(4000) < 0.05)
        return {"shop": rng.choice(list("abc"), 4000), "spent": spent}

    options = {"task": "regression", "search": 0, "epochs": 1, "model": "linear"}
    recipes.train(spending(0), label="spent", out=tmp_path, **options)
    with pytest.raises(ValueError, match="another unit"):
        recipes.update(tmp_path, spending(1, 0.01))
    assert recipes.update(tmp_path, spending(1, 2))["saved"]
