"""`train` and `predict` as scikit-learn estimators. They work without scikit-learn too."""

import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, make_dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from rowmill.recipes.data.names import key
from rowmill.recipes.data.reading import matrices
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
    from sklearn.exceptions import DataConversionWarning, NotFittedError
except ImportError:
    BaseEstimator, ClassifierMixin, RegressorMixin = (type("Plain", (), {}) for _ in range(3))
    DataConversionWarning, NotFittedError = UserWarning, ValueError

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

    _is_sparse = False  # whether it was fitted to a sparse matrix

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        tags.input_tags.sparse = True
        return tags

    def _train(self, data: Any, labels: np.ndarray, weights: np.ndarray | None, task: str) -> None:
        options = {field.name: _plain(getattr(self, field.name)) for field in fields(self)}
        if is_sparse := matrices.is_sparse(data):
            _refuse_column_options(options)
            frame, is_named, width = matrices.as_features(data), False, data.shape[1]
        else:
            frame, is_named = _frame(data)
            width = frame.width
        names = frame.columns
        for option in _LISTS_OF_COLUMNS:
            options[option] = _columns(options[option], names)
        if self.features is not None and np.size(self.features) and not options["features"]:
            raise ValueError("the mask `features` leaves no column to learn from")
        options["time"] = None if self.time is None else _column(self.time, names)
        if len(frame) < 2:
            raise ValueError(f"X has {len(frame)} sample(s), and training needs many more")
        for role, values in {"label": labels, "weight": weights}.items():
            if values is None:
                continue
            if len(values) != len(frame):
                raise ValueError(f"X has {len(frame):,} rows, and y has {len(values):,}")
            options[role] = _free_name(role, frame.columns)
            frame = frame.with_columns(pl.Series(options[role], values))
        settings, ranks = TrainOptions(task=task, **options), RankGroup.join()
        with tempfile.TemporaryDirectory() as folder:
            job = TrainingJob(
                frame,
                None,
                None,
                ReadOptions(),
                settings,
                Path(folder),
                Monitor(),
                ranks,
                draws_curve=False,
            )
            self.result_ = training.run(job, resume=False, overwrite=False)
            self.predictor_ = Predictor.load(folder)
        self._columns, self._is_sparse, self.n_features_in_ = names, is_sparse, width
        self.__dict__.pop("feature_names_in_", None)
        if is_named:
            self.feature_names_in_ = np.array(names, object)

    def _predictions(self, data: Any, top: int | None = None) -> pl.DataFrame:
        """Named columns are found by their names, and others are taken in training's order."""
        if not hasattr(self, "predictor_"):
            raise NotFittedError(f"this {type(self).__name__} is not fitted yet; call `fit` first")
        # A pipeline may hand over a sparse matrix for some rows and a dense one for others.
        if self._is_sparse:
            matrix = data if matrices.is_sparse(data) else np.asarray(data, np.float64)
            self._check_width(matrix.shape)
            return self.predictor_.predict(matrices.as_features(matrix), top=top)
        if matrices.is_sparse(data):
            self._check_width(data.shape)
            data = data.toarray()
        frame, is_named = _frame(data)
        if not (is_named and hasattr(self, "feature_names_in_")):
            self._check_width(frame.shape)
            frame = frame.rename(dict(zip(frame.columns, self._columns, strict=True)))
        return self.predictor_.predict(frame, top=top)

    def _check_width(self, shape: Sequence[int]) -> None:
        if len(shape) != 2:
            raise _not_a_table(shape)
        if shape[1] != self.n_features_in_:
            raise ValueError(
                f"X has {shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input"
            )


@dataclass(kw_only=True, eq=False, repr=False)
class Classifier(ClassifierMixin, _Estimator):
    """A classifier for frames, two-dimensional arrays, sparse matrices, or a list of texts.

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
        if (
            labels.dtype.kind == "f"
            and not (np.isfinite(labels) & (labels == labels.round())).all()
        ):
            raise ValueError("Unknown label type: y is continuous; use Regressor")
        classes, numbers = np.unique(labels, return_inverse=True)
        weights = _weights(sample_weight, len(labels))
        if weights is not None and len(np.unique(numbers[weights != 0])) < 2:
            raise ValueError("only one class has any weight; training needs two or more")
        self._train(X, numbers, weights, "classification")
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
        labels = _labels(y).astype(float)
        self._train(X, labels, _weights(sample_weight, len(labels)), "regression")
        return self

    def predict(self, X: Any) -> np.ndarray:
        """A number for each row."""
        return self._predictions(X)["prediction"].to_numpy(writable=True)


def _frame(data: Any) -> tuple[pl.DataFrame, bool]:
    """The rows, and whether their columns came with names. Others are called x0, x1 and so on."""
    if hasattr(data, "iloc") and data.ndim == 2:  # To scikit-learn, pandas' index is no feature.
        data = data.reset_index(drop=True)
    is_table = getattr(data, "ndim", 2) == 2 and not isinstance(data, pl.Series)
    if is_table and (frame := as_frame(data)) is not None:
        return frame, all(isinstance(name, str) for name in getattr(data, "columns", ()))
    array = data if isinstance(data, np.ndarray) else np.asarray(data, dtype=object)
    if array.ndim == 1 and any(isinstance(cell, str) for cell in array[:100].tolist()):
        array = array[:, None]
    if array.ndim != 2:
        raise _not_a_table(array.shape)
    if not array.shape[1]:
        raise ValueError(
            f"X has 0 feature(s) (shape={array.shape}) while a minimum of 1 is required."
        )
    _refuse_complex(array)
    frame = as_frame({f"x{number}": column for number, column in enumerate(np.asarray(array).T)})
    assert frame is not None
    return frame, False


def _not_a_table(shape: Sequence[int]) -> ValueError:
    return ValueError(
        f"X must be a table or a list of texts, and has the shape {shape}. Reshape your data to "
        "[rows, columns]"
    )


def _refuse_complex(array: np.ndarray) -> None:
    if array.dtype.kind == "c":
        raise ValueError("Complex data not supported")


def _refuse_column_options(options: Mapping[str, object]) -> None:
    for name in (*_LISTS_OF_COLUMNS, "time"):
        if options[name] not in (None, []):
            raise ValueError(
                f"`{name}` names columns, and those of a sparse matrix are all read alike, as "
                "values that weigh lookups; leave it out, or pass a dense table"
            )


def _labels(y: Any) -> np.ndarray:
    _refuse_complex(labels := np.asarray(y))
    if labels.ndim == 2 and labels.shape[1] == 1:
        message = "A column-vector y was passed when a 1d array was expected; it is flattened"
        warnings.warn(message, DataConversionWarning, stacklevel=3)
        return labels[:, 0]
    if labels.ndim != 1:
        raise ValueError(f"y should be a 1d array, with one value a row, not {labels.shape}")
    return labels


def _weights(given: Any, count: int) -> np.ndarray | None:
    if given is None:
        return None
    if (weights := np.asarray(given, float)).shape != (count,):
        raise ValueError(f"y has {count:,} rows, and the weights have the shape {weights.shape}")
    if not weights.any():
        raise ValueError("every sample weight is zero")
    return weights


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
