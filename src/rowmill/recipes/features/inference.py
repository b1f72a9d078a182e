"""Deciding each column's kind from its name and its first values."""

import re
from collections.abc import Sequence

import polars as pl

from rowmill.recipes.features.columns import KINDS, Column, Kind, whole_numbers
from rowmill.recipes.monitor import log
from rowmill.recipes.names import find, key, shown
from rowmill.recipes.reading.numbers import is_missing, is_number
from rowmill.recipes.reading.source import Dataset
from rowmill.recipes.settings import CRITEO_COLUMNS, ReadOptions, TrainOptions

_SAMPLE_ROWS = 50_000
_SAMPLE_CELLS = 1_000_000
_SAMPLE_BYTES = 64 << 20

# Whole numbers under such a name stand for things, and their order means nothing.
_ID_ENDINGS = {"id", "idx", "key", "code", "zip", "zipcode", "postcode", "sku", "isbn", "hash"}
_ID_NAMES = {
    *("user", "item", "product", "movie", "customer", "account", "ad", "site", "app", "shop"),
    *("store", "song", "track", "artist", "book", "author", "campaign", "device", "session"),
    *("category", "brand", "advertiser", "publisher", "video", "article", "uid", "pid"),
}


def choose_columns(
    source: Dataset, label: str, settings: TrainOptions, reading: ReadOptions
) -> list[Column]:
    """Every column that the model will use, in the order of its features."""
    stated = _stated_kinds(source, label, settings)
    if reading.format == "criteo":
        counts, ids = CRITEO_COLUMNS[1:14], CRITEO_COLUMNS[14:]
        stated = dict.fromkeys(counts, "numeric") | dict.fromkeys(ids, "categorical") | stated
    names = [name for name in source.names if name != label and stated.get(name) != "ignore"]
    if not names:
        raise ValueError(f"{source.origin}: there is no column to learn from besides the label")
    sample = _sample(source, names)
    columns = []
    for name in names:
        values = sample[name].filter(sample[name] != "")
        kind = next((kind for kind in KINDS if kind == stated.get(name)), None)
        kind = kind or infer_kind(name, values)
        separator = _bag_separator(values) if kind == "bag" else "|"
        bigrams = settings.bigrams and kind == "text"
        caseless = kind == "categorical" and _are_truths(values)
        columns.append(Column(name, kind, separator, bigrams, caseless))
    for option in ("bigrams", "vectors"):
        if getattr(settings, option) and all(column.kind != "text" for column in columns):
            raise ValueError(f"--{option} needs a text column; name one with --text")
    return sorted(columns, key=lambda column: (KINDS.index(column.kind), key(column.name)))


def _stated_kinds(source: Dataset, label: str, settings: TrainOptions) -> dict[str, str]:
    stated = {label: "label"}
    for option in (*KINDS, "ignore"):
        for given in getattr(settings, option):
            whole = key(given) in map(key, source.names)
            for part in [given] if whole else given.split(","):
                name = find(part, source.names, source.origin)
                if stated.setdefault(name, option) != option:
                    raise ValueError(f"{shown(name)} is both --{stated[name]} and --{option}")
    return stated


def _sample(source: Dataset, names: Sequence[str]) -> pl.DataFrame:
    wanted = min(_SAMPLE_ROWS, _SAMPLE_CELLS // len(names))
    sample = pl.DataFrame(schema=dict.fromkeys(names, pl.String))
    for chunk in source.chunks(names):
        sample = pl.concat([sample, chunk.cells])
        if len(sample) >= wanted or sample.estimated_size() > _SAMPLE_BYTES:
            break
    return sample.head(wanted)


def infer_kind(name: str, values: pl.Series) -> Kind:
    """The kind of a column with these values, none of them empty."""
    distinct = values.unique()
    distinct = distinct.filter(~is_missing(distinct))
    if distinct.is_empty():
        return "categorical"
    numbers = distinct.filter(is_number(distinct))
    # A few words among many numbers are typing errors, which reading will then point out.
    if len(numbers) >= 0.95 * len(distinct):
        return "categorical" if _are_ids(name, whole_numbers(numbers), len(values)) else "numeric"
    words = _mean_count(distinct, r"\S+")
    barred = distinct.str.contains("|", literal=True).sum() >= 0.2 * len(distinct)
    if barred and words < 4 * (1 + _mean_count(distinct, r"\|")):
        return "bag"
    if distinct.str.contains(r"^\[.*\]$").all():
        return "bag"
    if len(distinct) > 50 and distinct.str.contains(r"^\W?\s?-?[0-9][0-9.,]*\s?\D{0,3}$").all():
        log.warning(
            f"the column {shown(name)} has numbers with units, such as {shown(values[0])}, and is "
            "read as categorical; without the units it would be numeric"
        )
        return "categorical"
    words += _mean_count(distinct, r"[\p{Han}\p{Hiragana}\p{Thai}]") / 2
    is_varied = len(distinct) >= min(1000, len(values) / 10)
    return "text" if words >= 3.5 and is_varied else "categorical"


def _mean_count(values: pl.Series, pattern: str) -> float:
    return float(values.str.count_matches(pattern).to_numpy().mean())


def _are_ids(name: str, numbers: pl.Series, rows: int) -> bool:
    if not numbers.str.contains(r"^-?[0-9]+$").all():
        return False
    if numbers.str.contains(r"^0[0-9]|[0-9]{16}").any():
        return True
    words = key(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).split("_")
    if (
        words[-1] in _ID_ENDINGS
        or words[0] == "id"
        or {key(name), key(name).removesuffix("id")} & _ID_NAMES
    ):
        return True
    # Hundreds of values that fill their range, and each recur, are a numbering.
    integers = numbers.cast(pl.Int64).to_numpy()
    span = integers.max() - integers.min() + 1
    return bool(200 < len(integers) <= rows / 10 and len(integers) >= 0.8 * span)


def _are_truths(values: pl.Series) -> bool:
    """Parquet, pandas and spreadsheets spell these `true`, `True` and `TRUE`."""
    distinct = values.unique()
    words = distinct.filter(~is_missing(distinct)).str.to_lowercase()
    return len(words) > 0 and words.is_in(["true", "false", "yes", "no"]).all()


def _bag_separator(values: pl.Series) -> str:
    return next((s for s in "|;, " if values.str.contains(s, literal=True).any()), "|")
