"""Whether a column of whole numbers holds ids or quantities."""

import re
from typing import Literal

import numpy as np
import polars as pl

from rowmill.recipes.data.names import key
from rowmill.recipes.data.values.identity import identities

Meaning = Literal["ids", "quantities", "either", "few"]

# Whole numbers under such a name stand for things, and their order means nothing.
_ID_ENDINGS = {"id", "idx", "key", "code", "zip", "zipcode", "postcode", "sku", "isbn", "hash"}
_ID_NAMES = {
    *("user", "item", "product", "movie", "customer", "account", "ad", "site", "app", "shop"),
    *("store", "song", "track", "artist", "book", "author", "campaign", "device", "session"),
    *("category", "brand", "advertiser", "publisher", "video", "article", "uid", "pid"),
}
_ROUGH = 1.8
_TRENDING = 0.5  # the correlation between the logarithms of neighbouring values' counts
_FEW, _ROWS_FOR_EACH = 32, 10  # So few values may be codes, if each has so many rows on average.


def meaning_of(name: str, cells: pl.Series) -> Meaning:
    """Judge a column by its name and a sample of its cells, all of them numbers.

    A handful of values is "few". Those may be codes or amounts, and their counts cannot tell.
    """
    tally = cells.alias("token").value_counts()
    spellings = tally["token"]
    tally = tally.with_columns(token=identities(spellings)).group_by("token").sum()
    if not tally["token"].str.contains(r"^-?[0-9]+$").all():
        return "quantities"
    if spellings.str.contains(r"^0[0-9]|^-?[0-9]{16}").any() or _names_ids(name):
        return "ids"
    tally = tally.with_columns(pl.col("token").cast(pl.Int64, strict=False)).sort("token")
    if tally["token"].has_nulls():
        return "quantities"
    is_few = 2 <= len(tally) <= min(_FEW, len(cells) / _ROWS_FOR_EACH)
    amounts: Meaning = "few" if is_few else "quantities"
    if len(tally) < 5:
        return amounts
    values, counts = tally["token"].to_numpy(), tally["count"].to_numpy().astype(float)
    is_rough = _roughness(values, counts) > _ROUGH
    # Hundreds of values that fill their range, and each recur, may be a numbering.
    if 200 < len(values) <= len(cells) / 10 and len(values) >= 0.8 * (np.ptp(values) + 1):
        return "ids" if is_rough and not _has_trend(counts) else "either"
    if not is_rough:
        return amounts
    # Amounts that recur are mostly small or round, as 0, 40 and 1999 are.
    common = values[np.argsort(-counts, kind="stable")[:20]]
    if np.median(common) >= 10_000 and np.isin(common % 10, (0, 5, 9)).mean() <= 0.6:
        return "ids"
    return "either" if len(values) > _FEW else amounts


def _names_ids(name: str) -> bool:
    words = key(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).split("_")
    whole = {key(name), key(name).removesuffix("id")}
    return words[-1] in _ID_ENDINGS or words[0] == "id" or bool(whole & _ID_NAMES)


def _has_trend(counts: np.ndarray) -> bool:
    """Return whether the counts rise or fall along the values, under whatever noise.

    Those of a number of days do, in spite of their weekly peaks. Those of arbitrary ids do not.
    """
    centred = np.log(counts) - np.log(counts).mean()
    return bool(centred[1:] @ centred[:-1] > _TRENDING * (centred @ centred))


def _roughness(values: np.ndarray, counts: np.ndarray) -> float:
    """Measure how much more each value's count differs from the next's than chance explains.

    Neighbouring amounts are about as common as each other, which gives about 1. Ids are not. Each
    term is capped, so that one spike, at zero for instance, does not decide.
    """
    gaps = np.diff(values)
    following = np.where(gaps == np.gcd.reduce(gaps), counts[1:], 0)
    terms = (counts[:-1] - following) ** 2 / (counts[:-1] + following)
    return float(np.minimum(terms, 10).mean())
