"""What a user may choose. Loads neither torch nor Polars, so that the command line starts fast."""

import codecs
import math
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass

CRITEO_COLUMNS = ("label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27)))
TASKS = ("classification", "regression", "multilabel", "retrieval")
MODELS = ("deepfm", "dcn", "dlrm", "linear")

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
_ONLY_FOR_RETRIEVAL = ("user", "item", "temperature")
_NOT_FOR_RETRIEVAL = ("label", "positive", "model", "hidden", "dense_lr", "vectors", "freeze")

# The metrics as reports name them, in their order there.
METRIC_TITLES = {
    "logloss": "log loss",
    "rmse": "RMSE",
    "mae": "MAE",
    "auc": "AUC",
    "accuracy": "accuracy",
    **{name: name for name in ("precision@1", "precision@5", "recall@5", "recall@20", "ndcg@20")},
    "mean_prediction": "mean prediction",
    "mean_label": "mean label",
}

# Each one's class in `rowmill.optim`, and its learning rate for a text or for many rows.
OPTIMIZERS = {
    "adagradw": ("AdagradW", 0.06),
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


@dataclass
class ReadOptions:
    """How to read text files, where they do not show it themselves."""

    format: str | None = None
    columns: Sequence[str] = ()
    encoding: str | None = None
    decimal: str | None = None
    separator: str | None = None

    def __post_init__(self) -> None:
        names = self.columns.split(",") if isinstance(self.columns, str) else self.columns
        self.columns = tuple(name.strip() for name in names)
        if self.format is not None:
            _choose("format", self.format, ("criteo",))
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
class TrainOptions:
    """The options of `rowmill train` that shape the model. None leaves a choice to the data."""

    label: str | None = None
    positive: str | None = None
    categorical: Sequence[str] = ()
    numeric: Sequence[str] = ()
    bag: Sequence[str] = ()
    text: Sequence[str] = ()
    ignore: Sequence[str] = ()
    bigrams: bool = False
    min_count: int = 2
    vectors: str | None = None
    freeze: bool = False
    model: str | None = None
    dim: int | None = None
    hidden: Sequence[int] | None = None
    optimizer: str = "adagradw"
    lr: float | None = None
    dense_lr: float | None = None
    weight_decay: float | None = None
    batch_size: int | None = None
    epochs: int = 30
    patience: int | None = None
    valid_fraction: float | None = None
    precision: str = "auto"
    seed: int = 0
    task: str | None = None
    weight: str | None = None
    time: str | None = None
    search: int | None = None
    user: Sequence[str] | None = None
    item: Sequence[str] | None = None
    temperature: float | None = None

    def __post_init__(self) -> None:
        for option in ("categorical", "numeric", "bag", "text", "ignore"):
            names = getattr(self, option)
            setattr(self, option, (names,) if isinstance(names, str) else tuple(names))
        self.vectors = None if self.vectors is None else os.fspath(self.vectors)
        self.positive = None if self.positive is None else str(self.positive)
        self.model = None if self.model is None else _choose("model", self.model, MODELS)
        self.task = None if self.task is None else _choose("task", self.task, TASKS)
        self.optimizer = _choose("optimizer", self.optimizer, OPTIMIZERS)
        self.precision = _choose("precision", self.precision, ("auto", "fp32", "bf16"))
        self._check_ranges()
        self._check_retrieval()
        if self.freeze and not self.vectors:
            raise ValueError("--freeze keeps pretrained vectors as they are, and needs --vectors")
        if self.hidden is not None and self.model == "linear":
            raise ValueError("--model linear has no hidden layers; leave out --hidden")

    def _check_retrieval(self) -> None:
        """`--user` and `--item` imply the task. Each task refuses the others' options."""
        self.user, self.item = (
            (names,) if isinstance(names, str) else tuple(names or ()) or None
            for names in (self.user, self.item)
        )
        self.task = self.task or ("retrieval" if self.user or self.item else None)
        foreign = _NOT_FOR_RETRIEVAL if self.task == "retrieval" else _ONLY_FOR_RETRIEVAL
        given = [name for name in foreign if getattr(self, name) not in (None, False)]
        given += ["precision bf16"] * (self.task == "retrieval" and self.precision == "bf16")
        if given:
            flag, task = given[0].replace("_", "-"), self.task or "classification"
            raise ValueError(f"--{flag} does not apply to {task}")
        if self.task == "retrieval" and not (self.user and self.item):
            raise ValueError("retrieval needs the columns of the ids, as --user and --item")

    def _check_ranges(self) -> None:
        for option in ("min_count", "batch_size", "epochs", "patience"):
            check_range(option, getattr(self, option), 1, 1 << 30)
        check_range("seed", self.seed, 0, (1 << 32) - 1)
        check_range("search", self.search, 0, 1000)
        check_range("dim", self.dim, 1, 4096)
        for width in () if self.hidden is None else self.hidden or (0,):
            check_range("hidden", width, 1, 16384)
        check_range("valid_fraction", self.valid_fraction, 1e-6, 0.5)
        check_range("temperature", self.temperature, 0.01, 10.0)
        check_range("weight_decay", self.weight_decay, 0.0, 1000.0)
        for option, rate in (("--lr", self.lr), ("--dense-lr", self.dense_lr)):
            if rate is not None and not 0 < rate < math.inf:
                raise ValueError(f"{option} must be a number above 0, not {rate}")


def _choose(option: str, value: str, choices: Collection[str]) -> str:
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
        flag = option.replace("_", "-")
        raise ValueError(f"--{flag} must be {kind} from {low:,} to {high:,}, not {value}")
