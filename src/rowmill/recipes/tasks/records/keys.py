"""Matching a record's keys to a model's columns, in time that follows the number of its keys."""

import collections
import difflib
from collections.abc import Collection, Iterable, Mapping

from rowmill.recipes.data.names import LONGEST_NAME, key, listed, shown
from rowmill.recipes.monitor import log

_MOST_KEYS = 1 << 14  # that are remembered


class KeyMatcher:
    """Renames a record's keys as the columns are named. Any number of threads may use one.

    Args:
        names: The columns' names.
        label: The label's name, which a record may have as a key and is no slip for a column.
        optional: Further columns, which a record is expected to leave out.
    """

    def __init__(self, names: Iterable[str], label: str, optional: Collection[str] = ()) -> None:
        self._nulls: dict[str, object] = dict.fromkeys([*names, *optional])
        self._optional = set(optional)
        self._names, self._label = set(self._nulls), key(label)
        self._by_key = {key(name): name for name in self._names}
        self._by_variant: dict[str, list[str]] | None = None
        self._unrelated: set[object] = set()  # keys that are like no column's name
        self._related: dict[object, list[str]] = {}
        self._warned = set(optional)

    def completed(self, record: Mapping[str, object]) -> Mapping[str, object]:
        """Return the record with every column. An absent one is null, unless a key is like it."""
        if type(record) is not dict and not isinstance(record, Mapping):
            raise TypeError(f"a record must map names to values, not be a {type(record).__name__}")
        if record.keys() >= self._names:
            return record
        whole, absent = {**self._nulls, **record}, self._names.difference(record)
        others = set(record).difference(self._names, self._unrelated)
        similar = [(own, name) for own in others for name in self._like(own) if name in absent]
        renamed = {name: own for own, name in similar if key(str(own)) == key(name)}
        whole.update({name: record[own] for name, own in renamed.items()})
        absent.difference_update(renamed)
        if len(absent) == len(self._names):
            raise ValueError(f"the record has none of the model's columns, {listed(self._nulls)}")
        slips = [(name, str(own)) for own, name in similar if key(str(own)) not in self._by_key]
        if slips := [(name, own) for name, own in slips if name in absent - self._optional]:
            name, own = min(slips)
            raise ValueError(
                f"the record has no column {shown(name)} (is it {shown(own)}?); if the value is "
                "missing, pass the column as null"
            )
        if not absent <= self._warned:
            unwarned = [name for name in self._nulls if name in absent and name not in self._warned]
            self._warned.update(unwarned)
            log.warning(f"a record lacks {listed(unwarned)}; absent values are taken as missing")
        return whole

    def _like(self, own: object) -> list[str]:
        """Return the column that a key is another spelling of, or those it may be a slip for."""
        if (names := self._related.get(own)) is not None:
            return names
        if len(text := str(own)) > LONGEST_NAME:
            return []
        if (folded := key(text)) in self._by_key:
            names = [self._by_key[folded]]
        else:
            names = [] if folded == self._label else self._nearly(folded)
        if len(self._related) + len(self._unrelated) >= _MOST_KEYS:
            self._related, self._unrelated = {}, set()
        if names:
            self._related[own] = names
        else:
            self._unrelated.add(own)
        return names

    def _nearly(self, folded: str) -> list[str]:
        """Return the columns that a letter or two, or a short word, set apart from this key."""
        if self._by_variant is None:
            by_variant = collections.defaultdict(list)
            for own, name in self._by_key.items():
                for variant in _variants(own[:LONGEST_NAME]):
                    by_variant[variant].append(name)
            self._by_variant = dict(by_variant)
        found = {name for own in _variants(folded) for name in self._by_variant.get(own, ())}
        return [n for n in found if difflib.SequenceMatcher(None, key(n), folded).ratio() >= 0.8]


def _variants(name: str) -> set[str]:
    """Return the name, and it without any one letter or without an ending such as `_id`."""
    shorter = (name[:place] + name[place + 1 :] for place in range(len(name)))
    stem, _, ending = name.rpartition("_")
    return {name, *shorter, stem if stem and ending.isalpha() and len(ending) < 5 else name}
