"""Which features a lookup has, and where their rows and outputs lie."""

import functools
import itertools
from array import array
from typing import Any, NamedTuple

import torch

from rowmill.kernels.tables.lookup import FeatureRecord
from rowmill.kernels.tables.sort import TableRecord

POOLINGS = ("sum", "mean", "max")


class Feature(NamedTuple):
    name: str
    table: str
    stack: int  # which weight holds its table
    base: int  # the table's first row in that weight
    rows: int
    width: int
    pooling: str
    padding: int | None = None
    allows_absent: bool = False  # the id -1 stands for a row of zeros


class StackLayout:
    """These are the features that read one weight, in the form that the kernels take.

    The features of a table are adjacent in the input, and tables come in the order of their rows.
    A stack is all max pooling or none. `height` is its number of rows, if it has other tables too.
    """

    def __init__(self, features: tuple[Feature, ...], number: int, height: int = 0) -> None:
        columns = list(itertools.accumulate((f.width for f in features), initial=0))
        self.positions = [i for i, feature in enumerate(features) if feature.stack == number]
        self.features = own = [features[position] for position in self.positions]
        self.columns = [columns[position] for position in self.positions]
        self.width = own[0].width
        self.shape = (height or max(feature.base + feature.rows for feature in own), self.width)
        self.is_whole = not height
        self.lines = 1 + self.width // 16  # a measure of the work that one row is
        self.maximum = own[0].pooling == "max"
        self.skips = any(f.padding is not None or f.allows_absent for f in own)

        self.feature_records, self.table_records = array("q"), array("q")
        for position, column, f in zip(self.positions, self.columns, own, strict=True):
            options = (f.pooling == "mean", f.padding is not None, f.padding or 0, f.allows_absent)
            self.feature_records.extend(FeatureRecord(position, f.base, f.rows, column, *options))
        for _, group in itertools.groupby(self.positions, lambda i: features[i].table):
            shared = list(group)
            first = features[shared[0]]
            self.table_records.extend(
                table_record(shared[0], shared[-1] + 1, first.base, first.rows)
            )

        self.table_count = len(self.table_records) // len(TableRecord._fields)
        self.paired_records = renumber_bounds(self.table_records, step=2)

    def describe_row(self, row: int) -> str:
        feature = next(f for f in self.features if f.base <= row < f.base + f.rows)
        return f"row {row - feature.base} of table {feature.table!r}"


def table_record(first: int, end: int, base: int, rows: int) -> TableRecord:
    return TableRecord(first, end, base, max(1, (rows - 1).bit_length()))


def renumber_bounds(tables: array, step: int) -> array:
    """Return the same tables, where table t's entries run from bounds[step * t] to the bound after
    it.
    """
    result, fields = tables[:], len(TableRecord._fields)
    end = step * len(tables) // fields
    result[0::fields] = array("q", range(0, end, step))
    result[1::fields] = array("q", range(1, end + 1, step))
    return result


@functools.lru_cache(maxsize=1024)
def _stacks(features: tuple[Feature, ...], heights: tuple[int, ...]) -> tuple[StackLayout, ...]:
    heights = heights or (0,) * (max(feature.stack for feature in features) + 1)
    return tuple(StackLayout(features, number, height) for number, height in enumerate(heights))


class Options(NamedTuple):
    sparse: bool = True
    closed: bool = True  # the offsets end with the number of ids
    reads_padding: bool = False  # the padding row is returned, as `torch.nn.Embedding` does
    by_frequency: bool = False
    bits: int = 0  # of quantised rows; 0 for floats


class Layout:
    """This is everything about a lookup but its tensors.

    `heights` are the stacks' numbers of rows, for a lookup that leaves out some of their tables.
    """

    def __init__(
        self, features: tuple[Feature, ...], options: Options, heights: tuple[int, ...] = ()
    ) -> None:
        self.features, self.options, self.heights = features, options, heights
        self.width = sum([feature.width for feature in features])

    @functools.cached_property
    def plans(self) -> dict[Any, Any]:
        """Return how to run the forms of call that have been seen."""
        return {}

    @functools.cached_property
    def stacks(self) -> tuple[StackLayout, ...]:
        return _stacks(self.features, self.heights)

    def __reduce__(self) -> tuple[object, ...]:
        return Layout, (self.features, self.options, self.heights)


def _single_table(
    kind: str, rows: int, width: int, pooling: str, padding: int | None, options: Options
) -> Layout:
    if pooling not in POOLINGS:
        raise ValueError(f"mode must be 'sum', 'mean' or 'max', not {pooling!r}")
    if padding is not None and not -rows <= padding < rows:
        raise ValueError(f"padding_idx {padding} is outside a table of {rows} rows")
    rows, width = int(rows), int(width)  # `jit.trace` gives sizes as tensors
    name = f"{kind}({rows}, {width})"
    padding = None if padding is None else padding % rows
    return Layout((Feature(name, name, 0, 0, rows, width, pooling, padding),), options)


_remembered = functools.lru_cache(maxsize=1024)(_single_table)


def single_table(*settings: Any) -> Layout:
    """Return the layout of an `Embedding` or `EmbeddingBag`, whose attributes may change at any
    time.
    """
    return (_single_table if torch.compiler.is_compiling() else _remembered)(*settings)
