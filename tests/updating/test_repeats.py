import gzip

import numpy as np
import polars as pl
import pytest

from rowmill import recipes
from rowmill.recipes.data import limits
from rowmill.recipes.data.features.fingerprints import source_of
from rowmill.recipes.models.folder import ledger, parts
from rowmill.recipes.tasks import catalogue
from rowmill.recipes.training.updating import repeats
from tests.updating.support import contents, day


def counts(folder, data, **options):
    report = recipes.update(folder, data, epochs=1, **options)
    return report["rows"], report["skipped_rows"]


@pytest.mark.parametrize("kind", ["weighted", "regression", "multilabel", "retrieval"])
def test_the_same_rows_in_any_form_are_skipped(model_of, shop_models, tmp_path, rowmill, kind):
    folder, rows = model_of(kind), day(300, 1, users=range(400))
    rows.write_csv(first := tmp_path / "monday.csv")
    assert counts(folder, first) == (300, 0)
    before = contents(folder)
    (packed := tmp_path / "renamed.csv.gz").write_bytes(gzip.compress(first.read_bytes()))
    rows.reverse().select(rows.columns[::-1]).write_parquet(typed := tmp_path / "other.parquet")
    for again in (first, packed, typed, rows.with_columns(exported=1), [rows[:5], rows[5:]]):
        assert counts(folder, again) == (0, 300)
    assert counts(folder, [shop_models(kind).with_name("train.csv"), first]) == (0, 3300)
    assert kind != "weighted" or recipes.update(folder, first)["auc"] > 0.5
    said = rowmill("update", folder, first)
    assert "All 300 rows were learnt already" in said.out
    assert "skipped 300 rows" in said.err
    assert contents(folder) == before
    assert counts(folder, first, force=True) == (300, 0)


@pytest.mark.parametrize("kind", ["binary", "retrieval"])
def test_only_the_new_part_is_learnt(model_of, tmp_path, kind):
    monday, tuesday = day(300, 1), day(200, 2, users=range(300))
    pl.concat([monday, tuesday]).write_csv(grown := tmp_path / "grown.csv")
    answers = []
    for retry, skipped in ((tuesday, 0), ([monday, tuesday, tuesday], 500), (grown, 300)):
        recipes.update(folder := model_of(kind), monday, epochs=1)
        assert counts(folder, retry) == (200, skipped)
        assert counts(folder, [tuesday, grown]) == (0, 700)
        answers.append(recipes.load(folder).evaluate(day(300, 3)))
    assert answers[0] == answers[1] == answers[2]
    recipes.rollback(folder)
    assert counts(folder, grown) == (200, 300)


def test_a_common_row_alone_is_a_retry_only_at_once(model_of):
    folder, (first, second) = model_of("binary"), day(2, 1).iter_slices(1)
    learnt = [counts(folder, row)[0] for row in (first, first, second, first)]
    assert learnt == [1, 0, 1, 1]
    folder = model_of("regression")  # Its rows seldom come twice by chance.
    assert [counts(folder, row)[0] for row in (first, second, first)] == [1, 1, 0]


def test_an_error_names_the_line_although_rows_before_it_are_skipped(model_of, tmp_path):
    recipes.update(folder := model_of("classes"), monday := day(50, 1))
    pl.concat([monday, day(5, 2).with_columns(grade=pl.lit("odd"))]).write_csv(tmp_path / "a.csv")
    with pytest.raises(ValueError, match="line 52: the label 'odd'"):
        recipes.update(folder, tmp_path / "a.csv")


def test_checksums_outlast_fingerprints_and_merged_parts(model_of, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FINGERPRINTS", 50)
    monkeypatch.setattr(parts, "MOST_PARTS", 2)
    folder, days = model_of("binary"), [day(40, seed) for seed in range(1, 5)]
    for rows in days:
        assert counts(folder, rows) == (40, 0)
    saved = catalogue.read(folder)
    assert len(saved.files[ledger.ROLE]) <= 2
    assert sum(len(entry.source.fingerprints) for entry in ledger.read(saved)) <= 100
    assert counts(folder, [day(3000, 0), *days]) == (0, 3160)


def test_the_fingerprint_is_a_stored_format(shop_models):
    """If it changes, stored models no longer know their rows."""
    entries = ledger.read(catalogue.read(shop_models("binary")))
    assert entries[0].source.checksum == 4752648844839973278


def draws(rng, count, kinds):
    """Rows of so many equally common kinds, as well mixed as fingerprints are."""
    table = np.random.default_rng(0).integers(1 << 64, size=kinds, dtype=np.uint64)
    return rng.choice(table, count)


def new_of(rows, *learnt):
    sources = [source_of("old", own) for own in learnt]
    return rows[repeats.new_rows([source_of("new", rows)], sources)[0]]


@pytest.mark.parametrize("kinds", [6, 60, 600, 6000, 600_000])
def test_honest_repeats_of_common_rows_count(kinds):
    rng = np.random.default_rng(kinds)
    for _ in range(40):
        learnt = [draws(rng, count, kinds) for count in (3000, 200, 20, 1)]
        rows = draws(rng, rng.choice([17, 30, 500, 5000]), kinds)
        for order in (np.asarray, np.sort)[: 1 + (kinds > 60)]:
            assert len(new_of(order(rows), *map(order, learnt))) == len(rows)


@pytest.mark.parametrize("kinds", [60, 600_000])
def test_overlaps_are_found(kinds):
    rng = np.random.default_rng(1)
    old, older, new = (draws(rng, count, kinds) for count in (500, 700, 300))
    forms = [[old, new], [new, old], [older, old, new], [old[200:], new], [older[600:], old, new]]
    for form in forms:
        np.testing.assert_array_equal(new_of(np.concatenate(form), older, old), new)
    assert not len(new_of(old[100:200], older, old))
    if kinds > 60:
        mixed = rng.permutation(np.concatenate([older, old, new]))
        np.testing.assert_array_equal(np.sort(new_of(mixed, older, old)), np.sort(new))
        assert not len(new_of(rng.permutation(old)[:100], older, old))
