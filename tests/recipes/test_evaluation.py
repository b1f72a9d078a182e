"""`evaluate`'s segments, groups, classes and pictures, and thinned negatives."""

import shutil
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from sklearn import clone, metrics

from rowmill import recipes
from rowmill.recipes.data import limits
from rowmill.recipes.data.features.rows import Targets
from rowmill.recipes.tasks.supervised import plots, scoring
from rowmill.recipes.tasks.supervised.ranking_metrics import grouped_auc

QUICK = {"search": 1, "epochs": 3, "model": "linear", "lr": 0.1, "batch_size": 128}
CLASSES = [r"$\frac{1$", "<b>&", "a\nb", "_猫"]
TASKS = {"clicked": None, "kind": None, "amount": "regression", "labels": "multilabel"}


def log(rows, seed):
    """Rows whose true `chance` of a click averages 0.11."""
    rng = np.random.default_rng(seed)
    ad = rng.integers(8, size=rows)
    chance = 1 / (1 + np.exp(4 - ad * 0.45))
    kind = (ad // 2 + (rng.random(rows) < 0.3)) % 4
    return pl.DataFrame(
        {
            "ad": [f"a{n}" for n in ad],
            "tags": rng.choice(["x|y", "y", "z|x|z", ""], rows),
            "user": rng.integers(30, size=rows),
            "w": rng.integers(4, size=rows),
            "chance": chance,
            "clicked": (rng.random(rows) < chance).astype(int),
            "kind": np.array(CLASSES)[kind],
            "amount": ad + rng.normal(size=rows),
            "labels": np.array(["p", "p|q", "q|r", ""])[kind],
        }
    )


def thinned(rows, rate):
    is_kept = np.random.default_rng(99).random(len(rows)) < rate
    return rows.filter(is_kept | (rows["clicked"].to_numpy() == 1))


NEW = log(900, 1)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A weighted model of each task, by its label."""
    root, rows = tmp_path_factory.mktemp("evaluated"), log(2000, 0)
    for label, task in TASKS.items():
        data = rows.select("ad", "tags", "w", label)
        recipes.train(data, label=label, task=task, weight="w", out=root / label, **QUICK)
    return {label: root / label for label in TASKS}


def gauc(rows):
    aucs, weights = [], []
    for _, own in rows.filter(pl.col("w") > 0).group_by("user"):
        if own["clicked"].n_unique() == 2:
            aucs.append(metrics.roc_auc_score(own["clicked"], own["p"], sample_weight=own["w"]))
            weights.append(own["w"].sum())
    return np.average(aucs, weights=weights), len(aucs)


@pytest.mark.parametrize("seed", range(3))
def test_gauc_is_the_weighted_mean_of_the_groups_aucs(seed):
    rng = np.random.default_rng(seed)
    sizes = {"user": 25, "p": 4, "clicked": 2, "w": 3}
    rows = pl.DataFrame({name: rng.integers(size, size=150) for name, size in sizes.items()})
    assert grouped_auc(*rows.to_numpy().T) == pytest.approx(gauc(rows))
    assert grouped_auc(*rows.with_columns(clicked=1).to_numpy().T) == (None, 0)


def test_segments_and_groups_in_pieces(folders, monkeypatch, tmp_path):
    model = recipes.load(folders["clicked"])
    rows = NEW.with_columns(p=model.predict(NEW)["probability"])
    # A user is the same as 7 and as 7.0, and rows without one are in no group.
    rows[:400].write_csv(tmp_path / "a.csv")
    later = rows[400:].with_columns(pl.col("user").cast(float))
    anonymous = rows[:100].with_columns(user=None)
    monkeypatch.setattr(limits, "CHUNK_BYTES", 9000)
    monkeypatch.setattr(scoring, "MOST_OUTPUTS", 170)
    result = model.evaluate([tmp_path / "a.csv", later, anonymous], group="User")
    assert (result["gauc"], result["groups"]) == pytest.approx(gauc(rows))

    result = model.evaluate([tmp_path / "a.csv", later], by="Tags", group="user")
    assert [own["segment"] for own in result["segments"]][-2:] in (["z", ""], ["", "z"])
    assert len(result["segments"]) == 4
    for found in result["segments"]:
        own = rows.filter(pl.col("tags").str.split("|").list.contains(found["segment"]))
        scored = {"y_true": own["clicked"], "y_score": own["p"], "sample_weight": own["w"]}
        assert found["rows"] == len(own)
        assert found["auc"] == pytest.approx(metrics.roc_auc_score(**scored))
        assert found["average_precision"] == pytest.approx(
            metrics.average_precision_score(**scored)
        )
        assert found["gauc"] == pytest.approx(gauc(own)[0])


@pytest.mark.parametrize("label", TASKS)
def test_a_segment_is_scored_as_its_rows_alone_are(folders, label):
    model = recipes.load(folders[label])
    segments = {own.pop("segment"): own for own in model.evaluate(NEW, by="w")["segments"]}
    assert segments["0"] == {"rows": (NEW["w"] == 0).sum()}
    alone = model.evaluate(NEW.filter(w=2))
    alone.pop("classes", None)
    assert segments["2"] == pytest.approx(alone)


@pytest.mark.parametrize("label", ["kind", "labels"])
def test_each_classs_precision_recall_and_f1(folders, label):
    model = recipes.load(folders[label])
    top, classes = model.predict(NEW, top=3), model.classes
    if label == "kind":
        truth = [[value == name for name in classes] for value in NEW[label]]
        predicted = [[value == name for name in classes] for value in top["label_1"]]
    else:
        truth = [[name in value for name in classes] for value in NEW[label]]
        chances = [dict(zip(row[::2], row[1::2], strict=True)) for row in top.rows()]
        predicted = [[own[name] > 0.5 for name in classes] for own in chances]
    *expected, _ = metrics.precision_recall_fscore_support(truth, predicted, sample_weight=NEW["w"])
    result = model.evaluate(NEW)
    table = pl.DataFrame(result["classes"])
    assert tuple(table["class"]) == classes
    assert table["rows"].to_list() == np.sum(truth, 0).tolist()
    np.testing.assert_allclose(table["precision", "recall", "f1"].to_numpy().T, expected)
    assert result["macro_f1"] == pytest.approx(expected[2].mean())


def test_the_command_prints_tables_and_draws_names_as_text(rowmill, folders, tmp_path):
    NEW.write_csv(path := tmp_path / "new.csv")
    done = rowmill("evaluate", folders["kind"], path, "--by", "w", "--plot", tmp_path / "a.SVG")
    assert all(text in done.out for text in ("macro F1", "precision", r"a\nb", CLASSES[0]))
    texts = {element.text for element in ElementTree.parse(tmp_path / "a.SVG").iter()}
    assert {CLASSES[0], "<b>&", r"a\nb", "_猫"} <= texts


@pytest.mark.parametrize(
    ("label", "name", "start"),
    [("clicked", "a.png", b"\x89PNG"), ("amount", "a.pdf", b"%PDF"), ("labels", "a.svg", b"<?xml")],
)
def test_every_task_has_a_picture(folders, tmp_path, label, name, start):
    rows = NEW.filter(clicked=0)  # One class is enough.
    recipes.load(folders[label]).evaluate(rows, plot=tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)


def test_the_curves_are_scikit_learns():
    rng, plot = np.random.default_rng(0), plots.CurvesPlot(lambda own: own.labels[:, None])
    logits, weights = rng.integers(-8, 8, 400) / 4, rng.integers(1, 4, 400)
    labels = (rng.logistic(size=400) < logits).astype(int)
    plot.add(logits[:, None], Targets(labels, weights=weights))
    plot.draw(figure := Figure())
    calibration, roc, precision = (axes.lines[0].get_xydata().T for axes in figure.axes)
    expected = metrics.roc_curve(labels, logits, sample_weight=weights, drop_intermediate=False)
    np.testing.assert_allclose(roc, expected[:2])
    expected = metrics.precision_recall_curve(labels, logits, sample_weight=weights)
    np.testing.assert_allclose(precision[::-1, :0:-1], np.array(expected[:2])[:, :-1])
    # The top bin holds the highest logit alone.
    share = np.average(labels[logits == 1.75], weights=weights[logits == 1.75])
    assert calibration[:, -1] == pytest.approx([1 / (1 + np.exp(-1.75)), share])


def test_the_confusion_matrix_joins_rare_classes(monkeypatch):
    monkeypatch.setattr(plots, "_MOST_CLASSES", 2)
    plot, weights = plots.ConfusionPlot("abcd"), np.array([1, 5, 2, 4, 1])
    plot.add(np.eye(4)[[2, 1, 0, 3, 1]], Targets(np.array([0, 1, 2, 3, 3]), weights=weights))
    names, matrix = plot.matrix()
    assert (names, matrix.tolist()) == (["b", "d", "(2 more)"], [[5, 0, 0], [1, 4, 0], [0, 0, 3]])


@pytest.mark.parametrize(
    ("label", "options", "message"),
    [
        ("kind", {"group": "user"}, "--group needs two classes"),
        ("kind", {"negative_rate": 0.5}, "--negative-rate needs two classes"),
        ("amount", {"group": "user"}, "--group does not apply to regression"),
        ("labels", {"negative_rate": 0.5}, "--negative-rate does not apply to multilabel"),
        ("clicked", {"negative_rate": 0}, "--negative-rate must be a number from"),
        ("clicked", {"by": "usr"}, "no column 'usr'"),
        ("clicked", {"by": ["ad"]}, "--by takes the name of one column"),
        ("clicked", {"by": "amount"}, "more than 1,000 different values"),
        ("clicked", {"plot": "new.csv"}, "--plot must name a .png"),
    ],
)
def test_what_cannot_be_honoured_is_refused(folders, label, options, message):
    with pytest.raises(ValueError, match=message):
        recipes.load(folders[label]).evaluate(log(1100, 2), **options)


@pytest.mark.parametrize("label", ["kind", "amount", "labels"])
def test_only_two_classes_have_negatives(folders, tmp_path, label):
    with pytest.raises(ValueError, match="--negative-rate"):
        recipes.train(NEW, label=label, task=TASKS[label], negative_rate=0.1, out=tmp_path)
    with pytest.raises(ValueError, match="--negative-rate"):
        recipes.update(folders[label], NEW, negative_rate=0.1)


def test_a_mean_prediction_far_from_the_mean_label_is_pointed_out(folders, caplog):
    clicks, amounts = recipes.load(folders["clicked"]), recipes.load(folders["amount"])
    assert clicks.evaluate(NEW)["means_agree"]
    assert clicks.evaluate(NEW[:5])["means_agree"]  # Few rows show nothing.
    assert amounts.evaluate(NEW)["means_agree"]
    assert "far from" not in caplog.text
    assert not amounts.evaluate(NEW.with_columns(pl.col("amount") + 1))["means_agree"]
    assert "is far from the mean label" in caplog.text
    assert not clicks.evaluate(thinned(log(3000, 3), 0.1))["means_agree"]
    assert "give it as --negative-rate" in caplog.text


WHOLE = log(30_000, 4).select("ad", "clicked", "chance", "user")
THINNED = {"label": "clicked", "negative_rate": 0.1, "ignore": "chance,user"}


def assert_true_probabilities(folder):
    ads = WHOLE.unique("ad")
    found = recipes.load(folder).predict(ads)["probability"]
    np.testing.assert_allclose(found, ads["chance"], rtol=0.25)
    assert found.mean() == pytest.approx(ads["chance"].mean(), rel=0.1)


@pytest.fixture(scope="module")
def from_thinned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinned")
    return folder, recipes.train(thinned(WHOLE, 0.1), out=folder, **THINNED, **QUICK)


def test_thinned_negatives_give_true_probabilities_and_metrics(from_thinned, caplog):
    folder, result = from_thinned
    assert_true_probabilities(folder)
    model, rows = recipes.load(folder), thinned(WHOLE, 0.2)
    whole = model.evaluate(WHOLE)
    for name in ("logloss", "auc", "average_precision", "mean_label", "constant_logloss"):
        assert result[name] == pytest.approx(whole[name], rel=0.12)
    rows = rows.with_columns(p=model.predict(rows)["probability"], w=5 - 4 * pl.col("clicked"))
    found = model.evaluate(rows, negative_rate=0.2, group="user")
    loss = metrics.log_loss(rows["clicked"], rows["p"], sample_weight=rows["w"])
    assert (found["logloss"], found["gauc"]) == pytest.approx((loss, gauc(rows)[0]))
    assert not caplog.text


@pytest.mark.parametrize(("search", "rate"), [(0, 1), (1, 1), (1, 0.1)])
def test_other_files_may_be_whole_or_thinned(tmp_path, caplog, search, rate):
    other = thinned(log(8000, 5), rate)
    options = THINNED | QUICK | {"valid": other, "test": other, "search": search}
    result = recipes.train(thinned(WHOLE, 0.1), out=tmp_path, **options)
    assert_true_probabilities(tmp_path)
    expected = recipes.load(tmp_path).evaluate(other, negative_rate=rate)["logloss"]
    assert result["logloss"] == pytest.approx(expected)
    assert result["validation"]["logloss"] == pytest.approx(expected, rel=1e-5)
    assert ("not applied to the rows of --valid" in caplog.text) == (rate == 1)


def test_updates_keep_the_probabilities_true(rowmill, from_thinned, tmp_path):
    folder = shutil.copytree(from_thinned[0], tmp_path / "model")
    check = log(3000, 9)
    before = recipes.load(folder).evaluate(check)["logloss"]
    result = recipes.update(folder, thinned(log(12_000, 6), 0.1), check=check)
    assert result["check"]["before"]["logloss"] == pytest.approx(before)
    assert_true_probabilities(folder)
    log(6000, 7).write_csv(whole := tmp_path / "whole.csv")
    assert "--negative-rate" in rowmill("update", folder, whole, status=2).err
    rowmill("update", folder, whole, "--negative-rate", 1)
    assert_true_probabilities(folder)
    assert recipes.update(folder, thinned(log(4000, 8), 0.1), dry_run=True)["means_agree"]


def test_whole_rows_are_not_taken_for_mildly_thinned_ones(tmp_path):
    options = THINNED | QUICK | {"negative_rate": 0.5}
    recipes.train(thinned(WHOLE, 0.5), out=tmp_path, **options)
    with pytest.raises(ValueError, match="seem not to be thinned"):
        recipes.update(tmp_path, log(6000, 7))
    assert recipes.update(tmp_path, log(6000, 7), negative_rate=1)["saved"]
    assert recipes.update(tmp_path, thinned(log(6000, 8), 0.5))["saved"]
    assert_true_probabilities(tmp_path)


def test_the_classifier_takes_a_negative_rate():
    rows = thinned(WHOLE, 0.1)
    classifier = clone(recipes.Classifier(negative_rate=0.1, **QUICK))
    chances = classifier.fit(rows.select("ad"), rows["clicked"]).predict_proba(WHOLE.select("ad"))
    assert chances[:, 1].mean() == pytest.approx(WHOLE["chance"].mean(), rel=0.1)
