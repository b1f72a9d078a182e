"""`train` and `predict` as scikit-learn estimators. They work without scikit-learn too."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, fields, make_dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from rowmill.recipes.data.names import key
from rowmill.recipes.data.reading.frames import as_frame
from rowmill.recipes.data.values.identity import class_name
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.ranks import RankGroup
from rowmill.recipes.serving.predictor import Predictor
from rowmill.recipes.settings import ReadOptions, TrainOptions
from rowmill.recipes.tasks import catalogue
from rowmill.recipes.tasks.base import TrainingJob
from rowmill.recipes.tasks.classification import Classification
from rowmill.recipes.tasks.regression import Regression
from rowmill.recipes.training import run as training

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.exceptions import NotFittedError
except ImportError:
    BaseEstimator, ClassifierMixin, RegressorMixin = (type("Plain", (), {}) for _ in range(3))
    NotFittedError = ValueError

_LISTS_OF_COLUMNS = ("categorical", "numeric", "bag", "text", "features", "ignore")
# The estimator itself and the arguments of `fit` say what the first three would.
_NOT_OPTIONS = {"task", "label", "weight", *catalogue.foreign_options(Regression)}

_Options: Any = make_dataclass(
    "_Options",
    [(f.name, f.type, f.default) for f in fields(TrainOptions) if f.name not in _NOT_OPTIONS],
    kw_only=True,
    eq=False,
    repr=False,
)


class _Estimator(_Options, BaseEstimator):
    """What both estimators share. Their parameters are `rowmill train`'s options."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        return tags

    def _train(self, data: Any, labels: np.ndarray, weights: Any, task: str) -> None:
        frame, is_named = _frame(data)
        names = frame.columns
        options = {field.name: _plain(getattr(self, field.name)) for field in fields(self)}
        for option in _LISTS_OF_COLUMNS:
            options[option] = _columns(options[option], names)
        options["time"] = None if self.time is None else _column(self.time, names)
        weights = None if weights is None else np.asarray(weights, float)
        for role, values in {"label": labels, "weight": weights}.items():
            if values is None:
                continue
            if np.shape(values) != (len(frame),):
                raise ValueError(
                    f"X has {len(frame):,} rows, and the {role}s have the shape {np.shape(values)}"
                )
            options[role] = _free_name(role, frame.columns)
            frame = frame.with_columns(pl.Series(options[role], values))
        settings, ranks = TrainOptions(task=task, **options), RankGroup.join()
        with tempfile.TemporaryDirectory() as folder:
            job = TrainingJob(
                frame, None, None, ReadOptions(), settings, Path(folder), Monitor(), ranks
            )
            self.result_ = training.run(job, resume=False, overwrite=False, draws_curve=False)
            self.predictor_ = Predictor.load(folder)
        self._columns, self.n_features_in_ = names, len(names)
        self.__dict__.pop("feature_names_in_", None)
        if is_named:
            self.feature_names_in_ = np.array(names, object)

    def _predictions(self, data: Any, top: int | None = None) -> pl.DataFrame:
        """Named columns are found by their names, and others are taken in training's order."""
        if not hasattr(self, "predictor_"):
            raise NotFittedError(f"this {type(self).__name__} is not fitted yet; call `fit` first")
        frame, is_named = _frame(data)
        if not (is_named and hasattr(self, "feature_names_in_")):
            if frame.width != self.n_features_in_:
                raise ValueError(
                    f"X has {frame.width} features, but {type(self).__name__} is expecting "
                    f"{self.n_features_in_} features as input"
                )
            frame = frame.rename(dict(zip(frame.columns, self._columns, strict=True)))
        return self.predictor_.predict(frame, top=top)


@dataclass(kw_only=True, eq=False, repr=False)
class Classifier(ClassifierMixin, _Estimator):
    """A classifier for frames, two-dimensional arrays, or a list of texts.

    The keywords are those of `recipes.train`, and a column may also be given by its position. After
    `fit`, `predictor_` is the model as `recipes.load` gives it, and `result_` is training's report.
    """

    negative_rate: float | None = None  # Of two classes, the first in `classes_` is the negative.

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on the rows `X`.

        Args:
            X: The rows. Each column's kind is inferred, unless a keyword names it.
            y: One class for each row.
            sample_weight: One weight for each row.
        """
        labels = _labels(y)
        # pandas' NA is neither equal nor unequal to itself.
        if any(label is None or (label == label) is not True for label in _plain(labels)):
            raise ValueError("y has missing values")
        if labels.dtype.kind == "f" and (labels % 1).any():
            raise ValueError("Unknown label type: y is continuous; use Regressor")
        classes, numbers = np.unique(labels, return_inverse=True)
        self._train(X, numbers, sample_weight, "classification")
        self.classes_, description = classes, self.predictor_.description
        # Training saw the classes' numbers. A saved model must answer with their names.
        names = [class_name(str(label)) for label in classes]
        if len(set(names)) < len(names):
            names = [str(label) for label in classes]
        task = Classification(
            description.schema.label.name, tuple(names), self.negative_rate or 1.0
        )
        schema = replace(description.schema, label=task)
        self.predictor_ = Predictor(replace(description, schema=schema), self.predictor_.module)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """[rows, classes], in the order of `classes_`."""
        ranked = self._predictions(X, top=len(getattr(self, "classes_", ())))
        places = self._places(ranked)
        chances = np.empty(places.shape)
        np.put_along_axis(chances, places, ranked.select("^probability_.*$").to_numpy(), axis=1)
        return chances / chances.sum(1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class of each row."""
        places = self._places(self._predictions(X, top=1))
        return self.classes_[places[:, 0]]

    def _places(self, ranked: pl.DataFrame) -> np.ndarray:
        """Where each of the ranked labels stands in `classes_`."""
        places = {name: place for place, name in enumerate(self.predictor_.classes)}
        labels = pl.col("^label_.*$").replace_strict(places, return_dtype=pl.Int64)
        return ranked.select(labels).to_numpy()


class Regressor(RegressorMixin, _Estimator):
    """Predicts a number. The keywords, inputs and attributes are those of `Classifier`."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on the rows `X`.

        Args:
            X: The rows. Each column's kind is inferred, unless a keyword names it.
            y: One number for each row.
            sample_weight: One weight for each row.
        """
        self._train(X, _labels(y).astype(float), sample_weight, "regression")
        return self

    def predict(self, X: Any) -> np.ndarray:
        """A number for each row."""
        return self._predictions(X)["prediction"].to_numpy(writable=True)


def _frame(data: Any) -> tuple[pl.DataFrame, bool]:
    """The rows, and whether their columns came with names. Others are called x0, x1 and so on."""
    if hasattr(data, "toarray"):
        raise TypeError("sparse input is not supported; pass the categories or texts themselves")
    if hasattr(data, "iloc") and data.ndim == 2:  # To scikit-learn, pandas' index is no feature.
        data = data.reset_index(drop=True)
    is_table = getattr(data, "ndim", 2) == 2 and not isinstance(data, pl.Series)
    if is_table and (frame := as_frame(data)) is not None:
        return frame, all(isinstance(name, str) for name in getattr(data, "columns", ()))
    array = data if isinstance(data, np.ndarray) else np.asarray(data, dtype=object)
    if array.ndim == 1 and any(isinstance(cell, str) for cell in array[:100].tolist()):
        array = array[:, None]
    if array.ndim != 2 or not array.shape[1]:
        raise ValueError(f"X must be a table or a list of texts, and has the shape {array.shape}")
    frame = as_frame({f"x{number}": column for number, column in enumerate(np.asarray(array).T)})
    assert frame is not None
    return frame, False


def _labels(y: Any) -> np.ndarray:
    labels = np.asarray(y)
    if labels.ndim == 2 and labels.shape[1] == 1:
        return labels[:, 0]
    if labels.ndim != 1:
        raise ValueError(f"y should be a 1d array, with one value a row, not {labels.shape}")
    return labels


def _plain(value: Any) -> Any:
    """A search over parameters may hand over NumPy's numbers."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _columns(given: Any, names: Sequence[str]) -> list[str]:
    """From names, positions or, as scikit-learn also has it, a truth value for every column."""
    if given is None:
        return []
    given = [given] if isinstance(given, str | int) else _plain(list(given))
    if not any(isinstance(column, bool) for column in given):
        return [_column(column, names) for column in given]
    if len(given) != len(names) or not all(isinstance(column, bool) for column in given):
        raise ValueError(f"a mask of columns needs {len(names)} truth values, not {given}")
    return [name for name, is_chosen in zip(names, given, strict=True) if is_chosen]


def _column(given: str | int, names: Sequence[str]) -> str:
    if isinstance(given, str):
        return given
    if not -len(names) <= given < len(names):
        raise ValueError(f"there is no column {given}: X has {len(names)} columns")
    return names[given]


def _free_name(name: str, taken: Sequence[str]) -> str:
    while key(name) in map(key, taken):
        name += "'"
    return name
