"""The estimators in scikit-learn's own machinery, and without it."""

import importlib.util
import pickle
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import base, feature_extraction, model_selection, pipeline, preprocessing
from sklearn.exceptions import NotFittedError
from sklearn.utils.estimator_checks import parametrize_with_checks

from rowmill import recipes
from rowmill.recipes import estimators

QUICK = {"search": 1, "epochs": 4, "model": "linear", "lr": 0.2, "batch_size": 32}
RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 2))

_NOT_REPEATS = (
    "A weight of 2 is not a row given twice, as with any estimator that takes random steps and "
    "holds rows out: the split, the batches and the counts of rare values go by rows."
)
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": _NOT_REPEATS,
    "check_sample_weight_equivalence_on_sparse_data": _NOT_REPEATS,
}


@parametrize_with_checks(
    [kind(model="linear", search=0, epochs=1) for kind in (recipes.Classifier, recipes.Regressor)],
    expected_failed_checks=lambda _: EXPECTED_FAILURES,
)
def test_scikit_learns_own_checks(estimator, check):
    # Only these two ask how well it has learnt, so one step is enough for the others.
    if check.func.__name__ in ("check_classifiers_train", "check_regressors_train"):
        check(base.clone(estimator).set_params(epochs=8, batch_size=32, lr=0.1, dense_lr=0.03))
    else:
        check(estimator)


def test_texts_go_through_a_vectorizer_as_a_sparse_matrix(clicks, tmp_path):
    notes, y = clicks["note"].to_list(), clicks["note"].str.contains("good").to_numpy()
    steps = feature_extraction.text.TfidfVectorizer(), recipes.Classifier(**QUICK)
    fitted = pipeline.make_pipeline(*steps).fit(notes[:900], y[:900])
    assert fitted.score(notes[900:], y[900:]) > 0.98
    matrix, classifier = fitted[0].transform(notes[900:]), fitted[1]
    chances = classifier.predict_proba(matrix)
    for same in (matrix.toarray(), sparse.dok_array(matrix), matrix.tocsc()):
        np.testing.assert_allclose(classifier.predict_proba(same), chances, atol=1e-6)
    classifier.predictor_.save(tmp_path)
    saved = recipes.load(tmp_path)
    np.testing.assert_allclose(saved.predict(matrix)["probability"], chances[:, 1], atol=1e-6)
    with pytest.raises(ValueError, match=f"expecting {matrix.shape[1]} features"):
        classifier.predict(matrix[:, 1:])
    # The file's indices may have started at 1.
    (tmp_path / "rows.svm").write_text("1 1:0.5\n")
    with pytest.raises(ValueError, match="need not be those of the sparse matrix"):
        saved.predict(tmp_path / "rows.svm")


def test_a_sparse_matrix_is_taken_for_the_dense_one_that_training_had():
    fitted = recipes.Regressor(**QUICK).fit(rows := X.clip(0), X[:, 0])
    np.testing.assert_array_equal(fitted.predict(sparse.csr_array(rows)), fitted.predict(rows))
    with pytest.raises(ValueError, match="`ignore` names columns"):
        recipes.Regressor(ignore=0).fit(sparse.csr_array(rows), X[:, 0])
    with pytest.raises(ValueError, match=r"nan at \[1, 0\]"):
        recipes.Regressor().fit(sparse.csr_array([[1.0], [np.nan]]), [1, 2])


def test_a_frame_is_cross_validated(clicks):
    frame = clicks.to_pandas().rename(columns={"price": "label"}).rename_axis("row")
    y = frame.pop("clicked").map({0: "stayed", 1: "clicked"})
    classifier = recipes.Classifier(**QUICK)
    assert (
        model_selection.cross_val_score(classifier, frame, y, cv=2, scoring="roc_auc").min() > 0.8
    )
    fitted = pickle.loads(pickle.dumps(classifier.fit(frame, y)))
    assert fitted.feature_names_in_.tolist() == ["user_id", "label", "tags", "note"]
    assert fitted.classes_.tolist() == ["clicked", "stayed"]
    chances = classifier.predict_proba(frame)
    for same in (frame.iloc[:, ::-1], frame.to_numpy(), frame.to_dict("records")):
        np.testing.assert_array_equal(fitted.predict_proba(same), chances)
    assert (fitted.predict(frame) == fitted.classes_[chances.argmax(1)]).all()


def test_arrays_go_through_a_pipeline_and_a_grid_search():
    steps = pipeline.make_pipeline(preprocessing.StandardScaler(), recipes.Regressor(**QUICK))
    grid = {"regressor__lr": np.array([1e-6, 0.2]), "regressor__seed": np.arange(1)}
    split = [(np.arange(200), np.arange(200, 300))]
    search = model_selection.GridSearchCV(steps, grid, cv=split).fit(X, 1e4 * (X[:, 0] > 0))
    assert search.best_params_["regressor__lr"] == 0.2
    assert search.best_score_ > 0.5
    assert base.is_regressor(steps)


def test_texts_classes_in_their_order_and_weights():
    y = np.arange(360) % 12 * 5
    texts = [f"about the topic t{label}" for label in y]
    weights = (y != 55).astype(float)
    classifier = recipes.Classifier(text=[0], **QUICK).fit(texts, y, sample_weight=weights)
    chances = classifier.predict_proba(texts[:12])
    assert chances.argmax(1)[:11].tolist() == list(range(11))
    assert chances[:, 11].max() < 0.1
    np.testing.assert_allclose(chances.sum(1), 1)


@pytest.mark.parametrize("classes", [[1, 2, 3], ["No", "Yes"], ["1", "1.0"]])
def test_a_saved_classifier_answers_with_the_classes_names(tmp_path, classes):
    y = np.array(classes * 60)
    rows = {"x": [f"is {label}" for label in y]}
    fitted = recipes.Classifier(categorical="x", **QUICK).fit(rows, y)
    assert (fitted.predict(rows) == y).all()
    fitted.predictor_.save(tmp_path)
    answers = recipes.load(tmp_path).predict(rows, top=1)["label_1"]
    assert answers.to_list() == [str(label).lower() for label in y]


def test_options_as_scikit_learns_tools_pass_them():
    options = {"ignore": np.array([False, True]), "text": None, "hidden": (np.int64(4),)}
    fitted = recipes.Regressor(epochs=1, **options).fit(X, X[:, 0], np.ones(300, object))
    assert [f.column.name for f in fitted.predictor_.description.schema.features] == ["x0"]
    with pytest.raises(ValueError, match="needs 2 truth values"):
        recipes.Regressor(ignore=[True]).fit(X, X[:, 0])
    with pytest.raises(ValueError, match="leaves no column"):
        recipes.Regressor(features=[False, False]).fit(X, X[:, 0])


def test_parameters_are_kept_as_given():
    classifier = recipes.Classifier(hidden=[8], categorical=["a"]).set_params(dim=4)
    assert base.clone(classifier).get_params() == classifier.get_params()
    assert repr(classifier) == "Classifier(categorical=['a'], dim=4, hidden=[8])"
    with pytest.raises(NotFittedError):
        classifier.predict_proba(X)


@pytest.mark.parametrize(
    ("rows", "y", "message"),
    [
        (X, X[:, 0], "continuous"),
        (X, [0, 1], "300 rows"),
        (X, [0, None] * 150, "missing"),
        (X, pd.Series(["a", "b", None] * 100, dtype="string"), "missing"),
        (X, np.zeros((300, 2)), "1d array"),
        (X[:, 0], [0, 1] * 150, "must be a table"),
    ],
)
def test_bad_input_is_refused(rows, y, message):
    with pytest.raises(ValueError, match=message):
        recipes.Classifier().fit(rows, y)


def test_scikit_learn_is_optional(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.base", None)
    spec = importlib.util.find_spec(estimators.__name__)
    spec.loader.exec_module(bare := importlib.util.module_from_spec(spec))
    fitted = bare.Classifier(**QUICK).fit(X, X[:, 1] > 0)
    assert not isinstance(fitted, base.BaseEstimator)
    assert (fitted.predict(X) == (X[:, 1] > 0)).mean() > 0.8
    with pytest.raises(ValueError, match="expecting 2 features"):
        fitted.predict(X[:, :1])
