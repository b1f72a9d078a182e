"""Counts of the values that are still too rare for a row, kept from one update to the next."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl
import xxhash

from rowmill.recipes.data import limits
from rowmill.recipes.models.folder import parts

ROLE = "waiting"


class WaitingRoom:
    """A log of counts with a file for each update. Past `MAX_WAITING` the oldest are forgotten.

    A value stands in it as a hash, which is not Polars' own because that may change with a release.
    """

    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        self._folder, self._names = folder, list(names)
        self._added = [pl.DataFrame(schema={"key": pl.UInt64, "count": pl.Int64})]
        self._log = pl.concat([*self._added, *(parts.read_part(folder / name) for name in names)])

    def enter(self, table: int, seen: pl.DataFrame, least: int) -> np.ndarray:
        """Whether each `token` has come `least` times with this `count`. The others wait on."""
        hashes = (xxhash.xxh3_64_intdigest(token.encode(), table) for token in seen["token"])
        seen = seen.select(key=np.fromiter(hashes, np.uint64, len(seen)), count="count")
        earlier = self._log.join(seen, "key", "semi").group_by("key").agg(earlier=pl.sum("count"))
        both = seen.join(earlier, "key", "left", maintain_order="left").fill_null(0)
        is_due = both["count"] + both["earlier"] >= least
        self._added.append(seen.filter(~is_due))
        return is_due.to_numpy()

    def save(self) -> list[str]:
        """Write what was added, and return the names of all the files that count from now on."""
        names, added = self._names, pl.concat(self._added)
        if len(names) >= parts.MOST_PARTS or len(self._log) + len(added) > limits.MAX_WAITING:
            # With room to spare, or every later update would write the whole log again.
            names, added = [], pl.concat([self._log, added]).tail(limits.MAX_WAITING * 3 // 4)
        return [*names, parts.write_part(self._folder, ROLE, added)] if len(added) else names
