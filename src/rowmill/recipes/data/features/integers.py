"""Whether a column of whole numbers holds ids or quantities."""

import re
from typing import Literal

import numpy as np
import polars as pl

from rowmill.recipes.data.names import key
from rowmill.recipes.data.values.identity import identities

Meaning = Literal["ids", "quantities", "either"]

# Whole numbers under such a name stand for things, and their order means nothing.
_ID_ENDINGS = {"id", "idx", "key", "code", "zip", "zipcode", "postcode", "sku", "isbn", "hash"}
_ID_NAMES = {
    *("user", "item", "product", "movie", "customer", "account", "ad", "site", "app", "shop"),
    *("store", "song", "track", "artist", "book", "author", "campaign", "device", "session"),
    *("category", "brand", "advertiser", "publisher", "video", "article", "uid", "pid"),
}
_ROUGH = 1.8
_FEW = 32  # So few values each get a range of their own, even when they are read as numbers.


def meaning_of(name: str, cells: pl.Series) -> Meaning:
    """Judge a column by its name and a sample of its cells, all of them numbers."""
    tally = cells.alias("token").value_counts()
    spellings = tally["token"]
    tally = tally.with_columns(token=identities(spellings)).group_by("token").sum()
    if not tally["token"].str.contains(r"^-?[0-9]+$").all():
        return "quantities"
    if spellings.str.contains(r"^0[0-9]|^-?[0-9]{16}").any() or _names_ids(name):
        return "ids"
    tally = tally.with_columns(pl.col("token").cast(pl.Int64, strict=False)).sort("token")
    if len(tally) < 5 or tally["token"].has_nulls():
        return "quantities"
    values, counts = tally["token"].to_numpy(), tally["count"].to_numpy().astype(float)
    is_rough = _roughness(values, counts) > _ROUGH
    # Hundreds of values that fill their range, and each recur, may be a numbering.
    if 200 < len(values) <= len(cells) / 10 and len(values) >= 0.8 * (np.ptp(values) + 1):
        return "ids" if is_rough else "either"
    if not is_rough:
        return "quantities"
    # Amounts that recur are mostly small or round, as 0, 40 and 1999 are.
    common = values[np.argsort(-counts, kind="stable")[:20]]
    if np.median(common) >= 10_000 and np.isin(common % 10, (0, 5, 9)).mean() <= 0.6:
        return "ids"
    return "either" if len(values) > _FEW else "quantities"


def _names_ids(name: str) -> bool:
    words = key(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).split("_")
    whole = {key(name), key(name).removesuffix("id")}
    return words[-1] in _ID_ENDINGS or words[0] == "id" or bool(whole & _ID_NAMES)


def _roughness(values: np.ndarray, counts: np.ndarray) -> float:
    """Measure how much more each value's count differs from the next's than chance explains.

    Neighbouring amounts are about as common as each other, which gives about 1. Ids are not. Each
    term is capped, so that one spike, at zero for instance, does not decide.
    """
    gaps = np.diff(values)
    following = np.where(gaps == np.gcd.reduce(gaps), counts[1:], 0)
    terms = (counts[:-1] - following) ** 2 / (counts[:-1] + following)
    return float(np.minimum(terms, 10).mean())
