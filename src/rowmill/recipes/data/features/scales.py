"""How the values of a weighted bag become the weights of its lookups.

Raw values may be of any size, so each item's are standardised. That is an affine map, and leaves a
linear model linear in the values. Only an item that most rows have is centred, so rows stay sparse.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from rowmill.recipes.data.features.rows import Ragged
from rowmill.recipes.data.features.vocabulary import MOMENTS, RARE

_PRIOR_VALUES = 4  # of the column's typical size, which an item with small values is also given
_LEAST_VARIATION = 1e-12  # as a share of the mean square; less is an error of rounding
_MOST_EXPONENT = 127
_MOST_WEIGHT = 1e30


class ValueMoments(NamedTuple):
    """For each table row, the number of its values, their sum and the sum of their squares."""

    number: np.ndarray
    total: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, counts: pl.DataFrame, rows: np.ndarray, size: int) -> "ValueMoments":
        """Add up a `Tally`'s counts, whose spellings have these `rows` in a table of `size`."""
        return cls(*(np.bincount(rows, counts[name].to_numpy(), size) for name in MOMENTS))

    def log_sizes(self) -> np.ndarray:
        """Return the binary logarithm of each root mean square."""
        return _log_root(self.squares / np.maximum(self.number, 1))


@dataclass(frozen=True)
class ItemScales:
    """An item's weight is `(value - centre) / 2**exponent / sqrt(max(length, 1))`.

    Scales are powers of two, so the order in which values were added up does not show in them.
    The row `RARE` has no weight, because the items that share it have no common unit.

    Attributes:
        exponents: One for each table row.
        centred: The rows that have a centre. Every bag has them, with the value 0 if need be.
        centres: Those centres.
        length: The mean number of items in one of training's bags.
    """

    exponents: np.ndarray
    centred: np.ndarray
    centres: np.ndarray
    length: float

    @classmethod
    def fit(cls, moments: ValueMoments, bags: int) -> "ItemScales":
        """Fit the scales to the values of this many bags."""
        number, total, squares = moments
        exponents = _exponents(moments, _typical(moments.log_sizes()[1:]))
        # An item that always has the same value only marks its rows, and stays a plain lookup.
        varies = squares * number - total**2 > _LEAST_VARIATION * squares * number
        is_centred = varies & (number > bags / 2)
        is_centred[RARE] = False
        means = total[is_centred] / bags
        variances = squares[is_centred] / bags - means**2
        # Where a bag repeats an item, the squares are too small for that formula.
        variances = np.where(variances > 0, variances, means**2)
        exponents[is_centred] = _log_root(variances).round()
        steps = 2.0 ** (exponents[is_centred] - 4)
        length = float(f"{number[1:].sum() / bags:.3g}")
        return cls(exponents, np.flatnonzero(is_centred), (means / steps).round() * steps, length)

    def grown(self, moments: ValueMoments) -> "ItemScales":
        """Return the scales with more rows, for the items that an update has brought."""
        new = _exponents(moments, _typical(self.exponents[1:]))[len(self.exponents) :]
        return replace(self, exponents=np.append(self.exponents, new))

    @cached_property
    def factors(self) -> np.ndarray:
        """What each row's centred values are multiplied by."""
        factors = 2.0**-self.exponents / np.sqrt(max(self.length, 1))
        factors[RARE] = 0
        return factors

    def weighted(self, bags: Ragged, values: np.ndarray) -> Ragged:
        """Return the bags with weights, given the value of each of their ids."""
        if len(self.centred):
            bags, values = self._with_centred_items(bags, values)
        weights = np.clip(values * self.factors[bags.ids], -_MOST_WEIGHT, _MOST_WEIGHT)
        return bags._replace(weights=weights.astype(np.float32))

    @cached_property
    def _places(self) -> np.ndarray:
        """Each row's place among the centred ones, or -1."""
        places = np.full(len(self.exponents), -1, np.int32)
        places[self.centred] = np.arange(len(self.centred))
        return places

    def _with_centred_items(self, bags: Ragged, values: np.ndarray) -> tuple[Ragged, np.ndarray]:
        """Start every bag with all the centred items, whose values lose their centres."""
        count, width = len(bags.offsets) - 1, len(self.centred)
        owners, places = np.arange(count).repeat(bags.lengths), self._places[bags.ids]
        is_other = places < 0
        lengths = width + np.bincount(owners[is_other], minlength=count)
        starts = lengths.cumsum() - lengths
        # Each other item comes after those before it, and after the centred ones up to its bag.
        targets = starts[owners] + places
        targets[is_other] = np.arange(is_other.sum()) + width * (owners[is_other] + 1)
        ids, fronts = np.empty(lengths.sum(), bags.ids.dtype), starts[:, None] + np.arange(width)
        ids[fronts], ids[targets] = self.centred, bags.ids
        sums = np.bincount(targets, values, len(ids)).astype(np.float64, copy=False)
        sums[fronts] -= self.centres
        return Ragged.of(ids, lengths), sums


def _exponents(moments: ValueMoments, typical: float) -> np.ndarray:
    """Return each row's scale. A few tiny values must not make a later usual one enormous."""
    own, number = moments.log_sizes(), moments.number
    drawn = (number * own + _PRIOR_VALUES * typical) / (number + _PRIOR_VALUES)
    return np.maximum(own, drawn).round().astype(np.int64)


def _typical(exponents: np.ndarray) -> float:
    return float(np.median(exponents)) if len(exponents) else 0.0


def _log_root(squares: np.ndarray) -> np.ndarray:
    return np.log2(np.maximum(squares, 4.0**-_MOST_EXPONENT)) / 2
