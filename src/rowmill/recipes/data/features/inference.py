"""Deciding each column's kind from its name and its first values."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import polars as pl

from rowmill.recipes.data.features.columns import KINDS, Column, Kind
from rowmill.recipes.data.features.integers import meaning_of
from rowmill.recipes.data.names import TYPE_SUFFIX, find, key, shown
from rowmill.recipes.data.reading import libsvm
from rowmill.recipes.data.reading.chunk import Selection
from rowmill.recipes.data.reading.dataset import Dataset
from rowmill.recipes.data.values import dates, lists
from rowmill.recipes.data.values.numbers import CURRENCY, evident_mark, is_missing, is_number
from rowmill.recipes.data.values.rules import ValueRules
from rowmill.recipes.data.values.series import flat
from rowmill.recipes.data.values.weighted import WEIGHTED
from rowmill.recipes.monitor import log
from rowmill.recipes.settings import CRITEO_COLUMNS, ReadOptions, TrainOptions

_SAMPLE_ROWS = 50_000
_SAMPLE_CELLS = 1_000_000
_SAMPLE_BYTES = 64 << 20
_RULES = ValueRules()
_NARROW = 40  # columns. Past that, a second reading of each would cost more than it gains.

# What pandas and R call the row numbers that they store, and what they may call them.
_INDEX = re.compile(r"__index_level_\d+__|Unnamed: 0(\.\d+)?|\.\.\.1")
_MAYBE_INDEX = ("index", "level_0", "X", "_c0", "rownames", "row.names")
_DECLARED = {"token": "categorical", "token_seq": "bag", "float": "numeric", "float_seq": "bag"}


def choose_columns(
    source: Dataset, label: str, settings: TrainOptions, reading: ReadOptions
) -> tuple[list[Column], pl.Series]:
    """Return the model's columns, in the order of its features, and the first labels."""
    given = _stated_kinds(source, label, settings)
    stated = _declared_kinds(source, reading) | given
    if settings.features:
        names = _only_features(source, settings, given)
    else:
        left_out = ("label", "ignore", "weight", "time")
        names = [name for name in source.names if stated.get(name) not in left_out]
    sample, columns = _sample(source, [*names, label]), []
    labels = sample.pop(label)
    for name, cells in sample.items():
        kind = next((kind for kind in KINDS if kind == stated.get(name)), None)
        may_be_index = kind is None and name in _MAYBE_INDEX and not settings.features
        if may_be_index and _counts_rows(_RULES.texts(cells)):
            log.warning(f"the column {shown(name)} only numbers the rows, and is left out")
        else:
            columns += _readings(cells, kind, settings.bigrams, source.separator, len(sample))
    if not columns:
        raise ValueError(f"{source.origin}: there is no column to learn from besides the label")
    for option in ("bigrams", "vectors"):
        if getattr(settings, option) and all(column.kind != "text" for column in columns):
            raise ValueError(f"--{option} needs a text column; name one with --text")
    numbers = [labels, *(sample[column.name] for column in columns if column.kind == "numeric")]
    rules = ValueRules(
        decimal=reading.decimal, doubts_points=not reading.decimal and _have_commas(numbers)
    )
    columns = [replace(column, rules=rules) for column in columns]
    return sorted(columns, key=lambda column: (KINDS.index(column.kind), key(column.name))), labels


def _have_commas(columns: Sequence[pl.Series]) -> bool:
    """Return whether any of these columns shows that its decimal mark is the comma."""
    texts = (cells for cells in columns if cells.dtype == pl.String)
    with_commas = (cells for cells in texts if cells.str.contains(r",|\..*\.").any())
    return any(evident_mark(cells) == "," for cells in with_commas)


def _readings(
    cells: pl.Series, stated: Kind | None, bigrams: bool, separator: str | None, width: int
) -> list[Column]:
    """Return the column as the model reads it: in one way, or as both an id and a quantity."""
    if cells.dtype == WEIGHTED:
        if stated not in (None, "bag"):
            raise ValueError(
                f"{shown(cells.name)} holds items with values, and cannot be --{stated}"
            )
        return [Column(cells.name, "bag", is_weighted=True)]
    name, values = cells.name, _RULES.texts(cells)
    values = values.filter(values != "")
    found: Kind | Literal["both"] = stated or "bag"
    if stated is None and cells.dtype != pl.List:
        found = infer_kind(name, values, separator, is_narrow=width <= _NARROW)
    kind: Kind = "categorical" if found == "both" else found
    column = Column(
        name,
        kind,
        separator=lists.choose_marks(cells) if kind == "bag" else "|",
        bigrams=bigrams and kind == "text",
        caseless=kind == "categorical" and _are_truths(values),
    )
    return [column, replace(column, kind="numeric", is_twin=True)] if found == "both" else [column]


def _declared_kinds(source: Dataset, reading: ReadOptions) -> dict[str, str]:
    """Return the kinds that the format or the header gives."""
    if reading.format == "criteo":
        counts, ids = CRITEO_COLUMNS[1:14], CRITEO_COLUMNS[14:]
        return dict.fromkeys(counts, "numeric") | dict.fromkeys(ids, "categorical")
    if source.is_fasttext:
        return {"text": "text"}
    if source.is_libsvm:  # A query's id groups rows, and new data has other queries.
        return {libsvm.QUERY: "ignore"}
    typed = {name: _DECLARED[m[1]] for name in source.names if (m := TYPE_SUFFIX.search(name))}
    return typed | dict.fromkeys(filter(_INDEX.fullmatch, source.names), "ignore")


def _counts_rows(values: pl.Series) -> bool:
    return len(values) >= 20 and values.str.contains("^[0-9]+$").all() and values.is_unique().all()


def _stated_kinds(source: Dataset, label: str, settings: TrainOptions) -> dict[str, str]:
    stated = {label: "label"}
    for option in (*KINDS, "ignore"):
        for name in _named(getattr(settings, option), source):
            if stated.setdefault(name, option) != option:
                raise ValueError(f"{shown(name)} is both --{stated[name]} and --{option}")
    # These two are no features, unless they are also given a kind.
    for option in ("weight", "time"):
        if (given := getattr(settings, option)) is not None:
            if (name := find(given, source.names, source.origin)) == label:
                raise ValueError(f"{shown(name)} is both --label and --{option}")
            stated.setdefault(name, option)
    return stated


def _only_features(source: Dataset, settings: TrainOptions, stated: dict[str, str]) -> list[str]:
    """Return the columns that `--features` names, unless another option contradicts it."""
    features = _named(settings.features, source)
    for name, option in stated.items():
        if name in features and option in ("label", "ignore"):
            raise ValueError(f"{shown(name)} is both --{option} and --features")
        if name not in features and option in KINDS:
            raise ValueError(f"--{option} names {shown(name)}, which is not among --features")
    return features


def _named(given: Sequence[str], source: Dataset) -> list[str]:
    """Return an option's columns as the source spells them. Commas part all but a whole name."""
    present, names = set(map(key, source.names)), []
    for text in given:
        parts = [text] if key(text) in present else text.split(",")
        names += [find(part, source.names, source.origin) for part in parts]
    return list(dict.fromkeys(names))


def _sample(source: Dataset, names: Sequence[str]) -> dict[str, pl.Series]:
    """Return the first rows: as lists where every file has lists, and otherwise as text."""
    wanted, rows, size = min(_SAMPLE_ROWS, _SAMPLE_CELLS // max(len(names), 1)), 0, 0.0
    parts: dict[str, list[pl.Series]] = {name: [] for name in names}
    for chunk in source.chunks(Selection(names)):
        for name, own in parts.items():
            own.append(cells := chunk.cells[name].head(wanted - rows))
            size += cells.estimated_size()
        if (rows := rows + len(chunk)) >= wanted or size > _SAMPLE_BYTES:
            break
    if not rows:
        raise ValueError(f"{source} has no rows of data")
    for own in parts.values():
        if weighted := [cells for cells in own if cells.dtype == WEIGHTED]:
            own[:] = weighted
        else:
            are_lists = all(cells.dtype == pl.List for cells in own)
            own[:] = map(_RULES.text_lists if are_lists else _RULES.texts, own)
    return {name: pl.concat(own).alias(name) for name, own in parts.items()}


def infer_kind(
    name: str, values: pl.Series, separator: str | None = None, *, is_narrow: bool = True
) -> Kind | Literal["both"]:
    """Return the kind of a column with these values, none empty, in a file with `separator`."""
    plain = values.cast(pl.Float64, strict=False)
    if not plain.has_nulls() and plain.is_finite().all() and (plain != plain.floor()).any():
        return "numeric"  # The tests below would take long over thousands of such columns.
    distinct = values.unique()
    distinct = distinct.filter(~is_missing(distinct))
    if distinct.is_empty():
        return "categorical"
    numbers = _numbers_among(distinct)
    if _are_joined_ids(name, distinct, numbers, separator):
        return "bag"
    # A few words among many numbers are typing errors, which reading will then point out.
    if len(numbers) >= 0.95 * len(distinct):
        meaning = meaning_of(name, values.filter(values.is_in(numbers.implode())))
        if meaning == "few" and is_narrow and len(numbers) == len(distinct):
            return "both"
        if meaning == "either":
            return "both" if len(numbers) == len(distinct) else "categorical"
        return "categorical" if meaning == "ids" else "numeric"
    words = _mean_count(distinct, r"\S+")
    barred = distinct.str.contains("|", literal=True).sum() >= 0.2 * len(distinct)
    if barred and words < 4 * (1 + _mean_count(distinct, r"\|")):
        return "bag"
    printed = distinct.str.contains(lists.PRINTED).all() and not distinct.str.contains('":').any()
    if printed or any(_items_recur(distinct, mark) for mark in "^;,\x01\x02"):
        return "bag"
    if _are_ids_joined_by(distinct, " "):
        return "bag"
    if len(distinct) > 50 and distinct.str.contains(r"^\W?\s?-?[0-9][0-9.,]*\s?\D{0,3}$").all():
        log.warning(
            f"the column {shown(name)} has numbers with units, such as {shown(values[0])}, and is "
            "read as categorical; without the units it would be numeric"
        )
        return "categorical"
    words += _mean_count(distinct, r"[\p{Han}\p{Hiragana}\p{Thai}]") / 2
    is_varied = len(distinct) >= min(1000, len(values) / 10)
    if words >= 3.5 and is_varied:
        return "text"
    return "bag" if _items_recur(distinct, " ") and _items_mix(distinct, " ") else "categorical"


def refuse_lists_of_ids(name: str, ids: pl.Series, *, one_row_each: bool) -> None:
    """Refuse a log's column of items if its cells are lists that were printed or joined.

    Args:
        name: The column's name.
        ids: Its distinct values.
        one_row_each: Almost every user has a single row, as in a file with a line for each user.
    """
    ids = ids.head(_SAMPLE_ROWS)
    found = ids.filter(ids.str.contains(lists.PRINTED) & ids.str.contains(r"^[^(].*[, ]"))
    if len(found) <= len(ids) / 2:
        marks = (mark for mark in lists.MARKS if _items_mix(ids, mark))
        mark = next((m for m in marks if one_row_each or _are_ids_joined_by(ids, m)), None)
        if mark is None:
            return
        found = ids.filter(ids.str.contains(mark, literal=True))
    raise ValueError(
        f"the column {shown(name)} holds lists, such as {shown(found[0])}; give each id its own "
        "row, or name the column with --categorical if each of these is one id"
    )


def _items_mix(distinct: pl.Series, mark: str) -> bool:
    """Return whether values have parts, joined by `mark`, that stand first here and later there.

    A list's items do. The parts of a name, a date or a postcode keep their places.
    """
    joined = distinct.filter(distinct.str.contains(mark, literal=True))
    if len(joined) < max(0.2 * len(distinct), 5):
        return False
    parts = joined.str.split(mark)
    later = flat(parts.list.slice(1))[0].str.strip_chars().unique()
    return parts.list.first().is_in(later.implode()).sum() > len(joined) / 2


def _are_ids_joined_by(distinct: pl.Series, mark: str) -> bool:
    """Return whether these are lists, of several lengths, of items that each have a digit."""
    if not _items_mix(distinct, mark) or distinct.str.contains(dates.MAY_BE_DATE).any():
        return False
    parts = distinct.str.split(mark)
    are_ids = flat(parts)[0].str.contains(r"^ ?[\w-]*[0-9][\w-]*$").all()
    return are_ids and parts.list.len().n_unique() >= 3


def _numbers_among(distinct: pl.Series) -> pl.Series:
    """Return none if they are in several currencies. Plain digits and words are told quickly."""
    if distinct.str.contains("^[0-9]+$").all():
        return distinct
    if distinct.str.contains("^[A-Za-z]+$").all() and not distinct.str.contains("(?i)^inf").any():
        return distinct.clear()
    numbers = distinct.filter(is_number(distinct))
    units = numbers.str.extract(f"({CURRENCY}|%)").drop_nulls().n_unique()
    return numbers if units < 2 else numbers.clear()


def _are_joined_ids(
    name: str, distinct: pl.Series, numbers: pl.Series, separator: str | None
) -> bool:
    """Return whether these are lists of whole numbers. 7,31 may also be a decimal."""
    if not distinct.str.contains(r"^[0-9]+(?:(?:[,;^] ?| )[0-9]+)*$").all():
        return False
    if len(numbers) < 0.95 * len(distinct):
        return not distinct.str.contains("[, ]0[0-9]").any()
    decimals = distinct.str.extract("^[0-9]+,([0-9]+)$").drop_nulls()
    if decimals.str.len_bytes().n_unique() < 2 or decimals.str.starts_with("0").any():
        return False
    # Whoever writes 7,3 for a number does not write 7,30.
    if decimals.str.ends_with("0").any() and len(distinct) > 50:
        return True
    if separator in (",", None):
        example = distinct.filter(distinct.str.contains(",", literal=True)).sort()[0]
        log.warning(
            f"the column {shown(name)} has values such as {shown(example)}, which are read as "
            "numbers with a decimal comma; if they are lists, name the column with --bag"
        )
    return False


def _items_recur(distinct: pl.Series, mark: str) -> bool:
    """Return whether these are many combinations, joined by `mark`, of far fewer short items."""
    if distinct.str.contains(mark, literal=True).sum() < 0.2 * len(distinct):
        return False
    items = flat(distinct.str.split(mark))[0].str.strip_chars().unique()
    return len(items) <= len(distinct) / 2 and _mean_count(items, r"\S+") < 3


def _mean_count(values: pl.Series, pattern: str) -> float:
    return float(values.str.count_matches(pattern).to_numpy().mean())


def _are_truths(values: pl.Series) -> bool:
    """Parquet, pandas and spreadsheets spell these `true`, `True` and `TRUE`."""
    if (distinct := values.unique()).len() > 50:
        return False
    words = distinct.filter(~is_missing(distinct)).str.to_lowercase()
    return len(words) > 0 and words.is_in(["true", "false", "yes", "no"]).all()
