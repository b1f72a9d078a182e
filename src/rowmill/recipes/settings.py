"""The options. Each is declared here once, for Python, the command line and the estimators.

This module loads neither torch nor Polars, so that the command line starts fast.
"""

import codecs
import math
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

CRITEO_COLUMNS = ("label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27)))
MODELS = ("deepfm", "dcn", "dlrm", "linear")

DURATION_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}  # in seconds

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
# The titles of those metrics that reports do not show under their own names.
_METRIC_TITLES = {
    "logloss": "log loss",
    "rmse": "RMSE",
    "mae": "MAE",
    "auc": "AUC",
    "gauc": "GAUC",
    "average_precision": "average precision",
    "f1": "F1",
    "macro_f1": "macro F1",
    "thinned_logloss": "log loss of the thinned rows",
    "mean_prediction": "mean prediction",
    "mean_label": "mean label",
}

DAMPED = "adagradw-damped"  # With weight decay, it fits a linear model as an L2 penalty would.
# Each one's class in `rowmill.optim`, and its learning rate for a text or for many rows.
OPTIMIZERS = {
    "adagradw": ("AdagradW", 0.06),
    DAMPED: ("AdagradW", 0.3),
    "rowwise-adagrad": ("RowwiseAdagrad", 0.3),
    "adagrad": ("Adagrad", 0.3),
    "adam": ("Adam", 0.03),
    "adamw": ("AdamW", 0.03),
    "sgd": ("SGD", 3.0),
    "lamb": ("Lamb", 0.01),
    "lars": ("Lars", 1.0),
    "ftrl": ("Ftrl", 0.3),
    "rowwise-rmsprop": ("RowwiseRMSprop", 0.03),
    "counter-adagrad": ("CounterAdagrad", 0.3),
    "cowclip": ("CowClip", 0.3),
}


class Option(NamedTuple):
    """What `--help` says of an option, and which values it takes."""

    help: str
    metavar: str | None = None
    limits: tuple[float, float] | None = None
    choices: Collection[str] = ()
    flag_type: object = None  # on the command line, if that is not the field's own type
    panel: str | None = None


def _option(panel: str | None, default: object, help: str, **more: Any) -> Any:
    return field(default=default, metadata={"option": Option(help, panel=panel, **more)})


def _names(panel: str, default: object, help: str, metavar: str = "A,B,...") -> Any:
    return _option(panel, default, help, metavar=metavar, flag_type=list[str] | None)


_COUNT = (1, 1 << 30)
_BY_DATA = "Default: by the data."
_PLOT_FORMATS = ("png", "svg", "pdf")
NEGATIVE_RATES = (1e-6, 1.0)


@dataclass
class ReadOptions:
    """How to read text files, where they do not show it themselves."""

    format: str | None = _option("Reading", None, "Read Criteo's click logs.", metavar="criteo")
    columns: Sequence[str] = _option(
        "Reading", (), "Of files without a header.", metavar="A,B,...", flag_type=str | None
    )
    encoding: str | None = _option("Reading", None, "Of files that are not UTF-8, such as cp1252.")
    decimal: str | None = _option("Reading", None, "The decimal mark: . or , (a model keeps it)")
    separator: str | None = _option("Reading", None, "What separates fields, such as tab or ::.")

    @classmethod
    def of(cls, function: str, keywords: Mapping[str, Any]) -> Self:
        """Build them from the keywords that the public `function` has not taken itself."""
        if unknown := sorted(keywords.keys() - {option.name for option in fields(cls)}):
            raise TypeError(f"{function}() got an unexpected keyword argument {unknown[0]!r}")
        return cls(**keywords)

    def __post_init__(self) -> None:
        names = self.columns.split(",") if isinstance(self.columns, str) else self.columns
        names = () if names is None else names
        self.columns = tuple(name.strip() for name in names)
        if self.format is not None:
            choose("format", self.format, ("criteo",))
            if self.columns:
                raise ValueError("--format criteo names the columns itself; leave out --columns")
        if self.decimal is not None and self.decimal not in (".", ","):
            raise ValueError(f"--decimal must be '.' or ',', not {self.decimal!r}")
        if self.separator is not None:
            self.separator = _SEPARATOR_NAMES.get(self.separator, self.separator)
            if not self.separator or set(self.separator) & set('"\r\n'):
                raise ValueError("--separator must be characters other than quotes and line ends")
        if self.encoding is not None:
            try:
                "".encode(codecs.lookup(self.encoding).name)
            except LookupError:
                raise ValueError(f"--encoding {self.encoding} is not a text encoding") from None

    @property
    def names(self) -> tuple[str, ...]:
        """The columns of a file without a header, if any were named."""
        return CRITEO_COLUMNS if self.format == "criteo" else tuple(self.columns)


@dataclass
class EvaluateOptions:
    importance: bool = _option(None, False, "Show how much the model relies on each column.")
    items: object = _option(
        None, None, "Rank only this file's items.", metavar="FILE", flag_type=list[Path] | None
    )
    top: int | None = _option(None, None, "Score lists of K items. Default: 20.", metavar="K")
    next: bool = _option(None, False, "Predict each event from those before it.")
    by: str | None = _option(None, None, "Also score each value's rows apart.", metavar="COLUMN")
    group: str | None = _option(None, None, "Add GAUC: the AUC within each id.", metavar="COLUMN")
    plot: str | os.PathLike[str] | None = _option(  # noqa: RUF009
        None, None, "Draw a .png, .svg or .pdf file.", metavar="FILE", flag_type=Path | None
    )
    negative_rate: float | None = _option(
        None, None, "The share of the negative rows that these files kept. Default: 1."
    )

    def __post_init__(self) -> None:
        check_range("top", self.top, 1, 1 << 30)
        check_range("negative_rate", self.negative_rate, *NEGATIVE_RATES)
        for name, column in (("--by", self.by), ("--group", self.group)):
            if column is not None and not (isinstance(column, str) and column):
                raise ValueError(f"{name} takes the name of one column, not {column!r}")
        if self.plot is not None and self.plot_format not in _PLOT_FORMATS:
            raise ValueError(f"--plot must name a .png, .svg or .pdf file, not {str(self.plot)!r}")

    @property
    def plot_format(self) -> str:
        return Path(str(self.plot)).suffix[1:].lower()


@dataclass(kw_only=True)
class TrainOptions:
    """The options of `rowmill train` that shape the model. None leaves a choice to the data."""

    label: str | None = _option(None, None, "The column to predict.")
    task: str | None = _option(None, None, "What to learn. Default: by the label and the options.")

    categorical: Sequence[str] = _names("Columns", (), "Ids and categories.")
    numeric: Sequence[str] = _names("Columns", (), "Quantities.")
    bag: Sequence[str] = _names("Columns", (), "Lists, such as Drama|War.")
    text: Sequence[str] = _names("Columns", (), "Free text.")
    features: Sequence[str] = _names("Columns", (), "The only columns to learn from.")
    ignore: Sequence[str] = _names("Columns", (), "Columns to leave out.")
    weight: str | None = _option("Columns", None, "Each row's weight.", metavar="COLUMN")
    time: str | None = _option("Columns", None, "Validate on the latest rows.", metavar="COLUMN")
    positive: str | None = _option("Columns", None, "The class to give the probability of.")
    negative_rate: float | None = _option(
        "Columns", None, "The share of the negative rows that the log kept.", limits=NEGATIVE_RATES
    )
    bigrams: bool = _option("Columns", False, "Use word pairs too.")
    min_count: int = _option("Columns", 2, "Rarer values share a row.", limits=_COUNT)

    user: Sequence[str] | None = _names(
        "Retrieval", None, "The user's id, then columns that describe the user.", "ID,A,..."
    )
    item: Sequence[str] | None = _names(
        "Retrieval", None, "The item's id, then columns that describe the item.", "ID,A,..."
    )
    temperature: float | None = _option(
        "Retrieval", None, f"The softmax's temperature. {_BY_DATA}", limits=(0.01, 10.0)
    )
    split: str | None = _option(
        "Retrieval",
        None,
        "What to validate on. Default: date with --time, but last if that is a position.",
        choices=("date", "last", "random"),
    )
    half_life: str | float | None = _option(
        "Retrieval",
        None,
        f"How fast popularity fades, such as 7d, or none. {_BY_DATA}",
        flag_type=str | None,
    )
    seen: bool = _option("Retrieval", False, "Learn, evaluate and offer repeats.")
    neighbours: int = _option(
        "Retrieval", 100, "How many other items each one is counted with.", limits=(0, 1000)
    )

    vectors: str | None = _option("Model", None, "Pretrained word vectors.", metavar="FILE")
    freeze: bool = _option("Model", False, "Do not fine-tune the pretrained vectors.")
    model: str | None = _option("Model", None, f"The architecture. {_BY_DATA}", choices=MODELS)
    dim: int | None = _option("Model", None, f"The tables' width. {_BY_DATA}", limits=(1, 4096))
    hidden: Sequence[int] | None = _option(
        "Model", None, "The hidden layers. Default: 128,64.", metavar="N,N", flag_type=str | None
    )

    optimizer: str = _option("Fitting", "adagradw", "The tables' optimizer.", choices=OPTIMIZERS)
    lr: float | None = _option("Fitting", None, f"The tables' learning rate. {_BY_DATA}")
    dense_lr: float | None = _option("Fitting", None, f"That of the dense layers. {_BY_DATA}")
    weight_decay: float | None = _option(
        "Fitting", None, "The tables' weight decay. Default: the optimizer's.", limits=(0.0, 1000.0)
    )
    batch_size: int | None = _option("Fitting", None, f"Rows in a step. {_BY_DATA}", limits=_COUNT)
    epochs: int = _option("Fitting", 30, "The most passes over the data.", limits=_COUNT)
    patience: int | None = _option(
        "Fitting", None, f"Stop after so many epochs without a gain. {_BY_DATA}", limits=_COUNT
    )
    search: int | None = _option(
        "Fitting", None, f"The most settings to try, or 0 for none. {_BY_DATA}", limits=(0, 1000)
    )
    valid_fraction: float | None = _option(
        "Fitting", None, f"The share of rows to validate on. {_BY_DATA}", limits=(1e-6, 0.5)
    )
    precision: str = _option(
        "Fitting", "auto", "The dense layers' precision.", choices=("auto", "fp32", "bf16")
    )
    seed: int = _option("Fitting", 0, "Decides the split, start and order.", limits=(0, 2**32 - 1))

    def __post_init__(self) -> None:
        for own in fields(self):
            option, value = own.metadata["option"], getattr(self, own.name)
            if option.limits:
                check_range(own.name, value, *option.limits)
            elif option.choices and value is not None:
                setattr(self, own.name, choose(own.name, value, option.choices))
            elif option.flag_type == list[str] | None:
                names = (value,) if isinstance(value, str) else () if value is None else value
                setattr(self, own.name, tuple(names) or own.default)
        self.vectors = None if self.vectors is None else os.fspath(self.vectors)
        self.positive = None if self.positive is None else str(self.positive)
        self.hidden = None if self.hidden is None else _widths(self.hidden)
        for name, rate in (("--lr", self.lr), ("--dense-lr", self.dense_lr)):
            if rate is not None and not 0 < rate < math.inf:
                raise ValueError(f"{name} must be a number above 0, not {rate}")
        if self.half_life not in (None, "none"):
            duration_of(self.half_life)
        if self.freeze and not self.vectors:
            raise ValueError("--freeze keeps pretrained vectors as they are, and needs --vectors")
        if self.hidden is not None and self.model == "linear":
            raise ValueError("--model linear has no hidden layers; leave out --hidden")

    def choosing(self, chosen: Mapping[str, Any]) -> Self:
        """Return a copy with those of the `chosen` values that are options."""
        return replace(self, **{name: chosen[name] for name in chosen.keys() & vars(self).keys()})

    def trials_for(self, size: float, affordable: Mapping[int, int]) -> int:
        """Return how many settings to try, given how many are `affordable` up to each size."""
        if self.search is not None:
            return self.search
        counts = (count for most, count in affordable.items() if size <= most)
        return next(counts, 0) if self.epochs > 1 else 0


def duration_of(given: str | float | None) -> tuple[float, str]:
    """Return a half-life's number and its unit, which is empty for that of the times themselves."""
    match = re.fullmatch(r"([0-9]*\.?[0-9]+(?:e[-+]?[0-9]+)?) ?([smhdw]?)", str(given).strip())
    if match is None or not 0 < float(match[1]) < math.inf:
        raise ValueError(
            f"--half-life takes a length such as 36h, 7d or 2w, or none, not {given!r}"
        )
    return float(match[1]), match[2]


def _widths(given: str | Sequence[int]) -> tuple[int, ...]:
    try:
        widths = tuple(map(int, given.split(",")) if isinstance(given, str) else given)
    except ValueError:
        raise ValueError(f"--hidden takes widths such as 256,128, not {given!r}") from None
    for width in widths or (0,):
        check_range("hidden", width, 1, 16384)
    return widths


def metric_titles(result: Mapping[str, object]) -> dict[str, str]:
    """Return the titles of a result's metrics, by name. Counts and baselines are not metrics."""
    others = ("epoch", "train_", "constant_", "popularity_", "recent_popularity_")
    return {
        name: _METRIC_TITLES.get(name, name)
        for name, value in result.items()
        if isinstance(value, float | None) and not name.startswith(others)
    }


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def choose(option: str, value: str, choices: Collection[str]) -> str:
    """Take `RowwiseAdagrad` and `rowwise_adagrad` for `rowwise-adagrad`."""
    bare = value.lower().replace("-", "").replace("_", "")
    for choice in choices:
        if choice.replace("-", "") == bare:
            return choice
    raise ValueError(f"--{option} must be one of {', '.join(choices)}, not {value!r}")


def check_range(option: str, value: float | None, low: float, high: float) -> None:
    if value is None:
        return
    if not low <= value <= high or (isinstance(low, int) and not isinstance(value, int)):
        kind = "a whole number" if isinstance(low, int) else "a number"
        raise ValueError(f"{flag(option)} must be {kind} from {low:,} to {high:,}, not {value}")
