"""Which user had which item: a log's events, and each user's history of them."""

from typing import NamedTuple

import numpy as np

from rowmill.ops.ragged import offsets_of, spans
from rowmill.recipes.data.features.rows import Ragged

_LOG_2 = np.log1p(np.float32(1))


class Events(NamedTuple):
    """Rows of a log. Users and items are numbered as their tables' rows are."""

    users: np.ndarray
    items: np.ndarray
    amounts: np.ndarray  # each row's weight, which is 1 on average
    times: np.ndarray

    def take(self, index: np.ndarray) -> "Events":
        return Events(*(values[index] for values in self))

    def by_user(self) -> "Events":
        """Sort them by user, and then by time. Rows with equal times keep their order."""
        return self.take(np.lexsort((self.times, self.users)))

    def distinct(self) -> "Events":
        """Merge each pair's events, adding their amounts up, and sort them by user and item."""
        keys = keys_of(self.users, self.items)
        _, firsts, pairs = np.unique(keys, return_index=True, return_inverse=True)
        return self.take(firsts)._replace(amounts=np.bincount(pairs, self.amounts, len(firsts)))


class Interactions(NamedTuple):
    """User `u` had `items[offsets[u] : offsets[u + 1]]`.

    In an ordered log those are events, the oldest first. Otherwise they are distinct, and ascend.
    """

    offsets: np.ndarray
    items: np.ndarray
    amounts: np.ndarray

    @classmethod
    def of(cls, events: Events, users: int) -> "Interactions":
        """From events that are sorted by user, for so many `users`."""
        offsets = offsets_of(np.bincount(events.users, minlength=users))
        return cls(offsets, events.items.astype(np.int32), events.amounts.astype(np.float32))

    @classmethod
    def of_lists(cls, lists: Ragged) -> "Interactions":
        """From each user's items, which all count as one row."""
        return cls(lists.offsets, lists.ids, np.ones(len(lists.ids), np.float32))

    @property
    def lists(self) -> Ragged:
        return Ragged(self.items, self.offsets)

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def users(self) -> np.ndarray:
        """Return the user of each entry."""
        return np.arange(len(self.offsets) - 1, dtype=np.int32).repeat(self.lengths)

    def strengths(self) -> np.ndarray:
        return strengths_of(self.amounts)

    def is_first(self) -> np.ndarray:
        """Return whether each entry is its user's first with its item."""
        is_first = np.zeros(len(self.items), bool)
        is_first[np.unique(keys_of(self.users(), self.items), return_index=True)[1]] = True
        return is_first

    def popularity(self, items: int) -> np.ndarray:
        return np.bincount(self.items, self.strengths(), items)

    def where(self, chosen: np.ndarray) -> "Interactions":
        offsets = offsets_of(chosen)[self.offsets]
        return Interactions(offsets, self.items[chosen], self.amounts[chosen])

    def of_users(self, users: np.ndarray) -> "Interactions":
        """Return these users' histories, numbered by their places among them."""
        starts, ends = self.offsets[users], self.offsets[users + 1]
        entries = spans(starts, ends)
        return Interactions(offsets_of(ends - starts), self.items[entries], self.amounts[entries])

    def followed_by(self, later: "Interactions") -> "Interactions":
        """Append to each user's history. `later` may have more users."""
        ends = np.pad(self.offsets, (0, len(later.offsets) - len(self.offsets)), "edge")
        places = ends[1:].repeat(later.lengths)
        items = np.insert(self.items, places, later.items)
        return Interactions(
            ends + later.offsets, items, np.insert(self.amounts, places, later.amounts)
        )

    def has(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return whether each of these users had the item beside it. The arrays broadcast."""
        asked = np.unique(users)
        own = self.of_users(asked)
        keys = np.append(np.sort(keys_of(asked[own.users()], own.items)), np.iinfo(np.int64).max)
        wanted = keys_of(users, items)
        return (keys[keys.searchsorted(wanted)] == wanted) & (items >= 0)


def strengths_of(amounts: np.ndarray) -> np.ndarray:
    """Return what each amount counts for: 1 for one row, and only 2 for three."""
    return np.log1p(amounts) / _LOG_2


def keys_of(users: np.ndarray, items: np.ndarray) -> np.ndarray:
    return (users.astype(np.int64) << 32) + items
