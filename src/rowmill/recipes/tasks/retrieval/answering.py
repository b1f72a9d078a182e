"""Answering records: a user's or an item's columns, with options such as a history and filters."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rowmill.ops.ragged import offsets_of
from rowmill.ops.search import Subset
from rowmill.recipes.data.features.rows import EncodedRows, Ragged
from rowmill.recipes.data.features.vocabulary import RARE
from rowmill.recipes.data.limits import MAX_REQUEST_RESULTS
from rowmill.recipes.data.names import key, listed, shown
from rowmill.recipes.settings import check_range
from rowmill.recipes.tasks.base import Answer, Record
from rowmill.recipes.tasks.records.encoder import RecordEncoder, located
from rowmill.recipes.tasks.records.joining import with_context
from rowmill.recipes.tasks.retrieval import filters
from rowmill.recipes.tasks.retrieval.interactions import Interactions
from rowmill.recipes.tasks.retrieval.log import Entities
from rowmill.recipes.tasks.retrieval.queries import Queries
from rowmill.recipes.tasks.retrieval.ranking import BASES, Candidates, EntityList, Ranker
from rowmill.recipes.tasks.retrieval.sides import completed

TOP = 10
OPTIONS = ("history", "exclude", "items", "where", "seen", "top")
_REMEMBERED_FILTERS = 64
_COPIED_CATALOGUES = 2  # The remembered filters copy at most so many times the items.


class _Filter(NamedTuple):
    allowed: np.ndarray  # by item
    among: Subset
    strangers: Sequence[str] = ()  # listed items that the model lacks, which score 0


class _Request(NamedTuple):
    is_item: bool
    top: int
    seen: bool
    filter: _Filter
    rows: EncodedRows  # the tower's input
    history: list[int]
    excluded: list[int]


def checked_top(top: object) -> int:
    """Return the number of items asked for, which may be one of NumPy's integers."""
    top = int(top) if isinstance(top, np.integer) else TOP if top is None else top
    if type(top) is not int:
        raise ValueError(f"--top must be a whole number, not {top!r}")
    check_range("top", top, 1, 1 << 30)
    return top


def checked_seen(seen: object) -> bool:
    if not isinstance(seen, bool | np.bool_):
        raise ValueError(f"seen must be true or false, not {shown(str(seen))}")
    return bool(seen)


class _RecordSide:
    """Reads the users' or the items' columns of a record."""

    def __init__(self, entities: Entities) -> None:
        self._entities, side = entities, entities.side
        self._encoder, self.name = RecordEncoder(side.schema), side.name
        self._nulls = dict.fromkeys(column.name for column in side.columns)
        self._position = [feature is side.id for feature in side.schema.features].index(True)
        self._stranger = entities.rows[RARE : RARE + 1]

    def rows(self, values: Record) -> EncodedRows:
        side = self._entities.side
        if not values:
            return self._stranger
        if values.keys() == {self.name}:
            row = self._encoder.rows(self._nulls | dict(values), self._position)[0]
            return self._entities.rows[row : row + 1]
        rows = side.input_of(self._encoder.encode([self._nulls | dict(values)]))
        return completed(rows, self._entities.rows)

    def ids(self, option: str, given: object) -> list[tuple[str, int]]:
        """Return the spelling and the table row of each id in an option's list."""
        if not filters.is_list(given):
            raise ValueError(f"{option} must be a list of ids, not {shown(str(given))}")
        column, index = self._entities.side.id.column, self._encoder.indexes[self._position]
        found = []
        for value in given:
            spelling = str(value) if type(value) is int else value
            if not (type(spelling) is str and (row := index.exact_row(spelling))):
                try:
                    (spelling,) = column.spellings_in(value)
                except ValueError as error:
                    raise ValueError(f"{option}: {error}") from None
                row = index.row(spelling)
            found.append((spelling, row))
        return found


class RecordAnswerer:
    """Any number of threads may share one.

    Args:
        strict: Limit the size of an answer.
    """

    def __init__(self, ranker: Ranker, *, strict: bool) -> None:
        self._ranker, self._strict, log = ranker, strict, ranker.log
        self._users, self._items = _RecordSide(log.users), _RecordSide(log.items)
        self._names = log.items.names()
        label = ranker.label
        self._columns = {
            key(name): name for name in (*label.other_columns, *label.user, *label.item)
        }
        self._own = {key(name) for name in (*label.user, *label.item)}
        self._everything = _Filter(ranker.catalogue.numbers != RARE, ranker.catalogue.everything)
        self._filters: dict[str, _Filter] = {}
        self._copied = 0  # items, by those filters

    def many(self, records: Sequence[Record], top: int | None = None) -> list[Answer]:
        """Answer a user's record with the best items, and an item's with the nearest."""
        top, requests = checked_top(top), []
        for number, record in enumerate(records):
            try:
                requests.append(self._request(record, top))
            except (ValueError, TypeError) as error:
                raise located(error, number, len(records)) from None
        if (
            self._strict
            and sum(min(own.top, len(self._names) - 1) for own in requests) > MAX_REQUEST_RESULTS
        ):
            raise ValueError(f"a request may ask for {MAX_REQUEST_RESULTS:,} items in all")
        groups: dict[tuple[int, ...], list[int]] = {}
        for number, own in enumerate(requests):
            groups.setdefault((own.is_item, own.top, own.seen, id(own.filter)), []).append(number)
        answers: dict[int, Answer] = {}
        for numbers in groups.values():
            answers.update(zip(numbers, self._answers([requests[n] for n in numbers]), strict=True))
        return [answers[number] for number in range(len(records))]

    def in_context(
        self, records: Sequence[Record], context: Record, top: int | None
    ) -> list[Answer]:
        """Score items' records for the user of the context. Other records take its values on."""
        label = self._ranker.label
        item_keys = set(map(key, label.item))
        shared = {key(str(name)) for name in context}
        own = {key(str(n)) for record in records if isinstance(record, Mapping) for n in record}
        names_user = shared & {"history", *map(key, label.user)}
        if not (
            names_user
            and own & item_keys
            and own <= self._columns.keys() - set(map(key, label.user))
        ):
            return self.many([with_context(record, context) for record in records], top)
        if idle := sorted(shared & {*OPTIONS} - {"history"} - self._own) or (top and ["top"]):
            raise ValueError(f"{shown(idle[0])} does not apply where each candidate gets its score")
        of_items = {name: v for name, v in context.items() if key(str(name)) in item_keys}
        user = self._request({label.user[0]: None, **context}, TOP)
        rows = []
        for number, record in enumerate(records):
            try:
                values = self._item_values(with_context(record, of_items))
                rows.append(self._items.rows(values))
            except (ValueError, TypeError) as error:
                raise located(error, number, len(records)) from None
        return self._pair_scores(user, EncodedRows.join(rows))

    def _item_values(self, record: Record) -> Record:
        if not isinstance(record, Mapping):
            raise TypeError(f"a record must map names to values, not be a {type(record).__name__}")
        values = {self._columns[key(str(name))]: value for name, value in record.items()}
        return {name: values[name] for name in self._ranker.label.item if name in values}

    def _pair_scores(self, user: _Request, items: EncodedRows) -> list[Answer]:
        """Score the items as a list would, also those that the user has had."""
        ranker, ids, history = self._ranker, items.ids[:, 0], _packed([user.history])
        fresh = history and Interactions.of_lists(history)
        queries = ranker.encode(Queries.of(user.rows, ranker.log.interactions, fresh), seen=True)
        numbers = np.where(ids == RARE, len(self._names) + np.arange(len(ids)), ids)
        scores, left = np.empty(len(ids), np.float32), np.arange(len(ids))
        while len(left):  # A search takes each item once, so a repeated one waits for the next.
            distinct, firsts = np.unique(numbers[left], return_index=True)
            given = EntityList(distinct, items[left[firsts]], [])
            (places,), (found,) = ranker.best(
                queries, len(distinct), Candidates(ranker.model, ranker.log, given)
            )
            scores[left[firsts][places]], left = found, np.delete(left, firsts)
        basis = BASES[queries.situations[0]]
        return [{"score": score, "basis": basis} for score in scores.tolist()]

    def _answers(self, requests: Sequence[_Request]) -> list[Answer]:
        """Answer requests that differ only in their rows, histories and exclusions."""
        ranker, first = self._ranker, requests[0]
        rows = EncodedRows.join([own.rows for own in requests]) if len(requests) > 1 else first.rows
        excluded = _packed([own.excluded for own in requests])
        history = _packed([own.history for own in requests])
        if first.is_item:
            items = EntityList(rows.ids[:, 0], rows, [])
            found = ranker.nearest(items, first.top, ranker.catalogue, first.filter.among, excluded)
        else:
            fresh = history and Interactions.of_lists(history)
            queries = Queries.of(rows, ranker.log.interactions, fresh)
            found = ranker.recommended(
                queries, first.top, ranker.catalogue, first.filter.among, first.seen, excluded
            )
        answers = []
        for places, scores, situation in zip(*(own.tolist() for own in found), strict=True):
            names = [self._names[place] for place in places if place >= 0]
            scores = scores[: len(names)]
            if strangers := first.filter.strangers:
                cut = sum(score >= 0 for score in scores)
                names[cut:cut], scores[cut:cut] = strangers, [0.0] * len(strangers)
            answers.append(
                {
                    "items": names[: first.top],
                    "scores": scores[: first.top],
                    "basis": BASES[situation],
                }
            )
        return answers

    def _request(self, record: Record, top: int) -> _Request:
        if not isinstance(record, Mapping):
            raise TypeError(f"a record must map names to values, not be a {type(record).__name__}")
        values, options, label = {}, {}, self._ranker.label
        for name, value in record.items():
            if (own := key(str(name))) in OPTIONS and own not in self._own:
                options[own] = value
            elif own in self._columns:
                values[self._columns[own]] = value
            else:
                raise ValueError(
                    f"{shown(str(name))} is neither a column of the model, "
                    f"{listed([*label.user, *label.item])}, nor an option, {listed(OPTIONS)}"
                )
        options = {name: value for name, value in options.items() if value is not None}
        describes_item = values.keys() & {*label.item} and not values.keys() & {*label.user}
        is_item = label.user[0] not in values and bool(label.item[0] in values or describes_item)
        if is_item and (idle := options.keys() & {"history", "seen"}):
            raise ValueError(f"{shown(min(idle))} is for a user's record, and this is an item's")
        side, names = (self._items, label.item) if is_item else (self._users, label.user)
        excluded = self._items.ids("exclude", options.get("exclude", ()))
        return _Request(
            is_item,
            checked_top(options.get("top", top)),
            checked_seen(options.get("seen", label.seen)),
            self._filter(options, {spelling for spelling, _ in excluded}),
            side.rows({name: values[name] for name in names if name in values}),
            self.known_items("history", options.get("history", ())),
            [row for _, row in excluded],
        )

    def known_items(self, option: str, given: object) -> list[int]:
        return [row for _, row in self._items.ids(option, given) if row != RARE]

    def _filter(self, options: Record, excluded: set[str]) -> _Filter:
        found = self._where(options["where"]) if "where" in options else self._everything
        if "items" not in options:
            return found
        listed = self._items.ids("items", options["items"])
        rows = np.array([row for _, row in listed], int)
        among = self._ranker.catalogue.search.only(rows[found.allowed[rows]])
        strangers = {spelling for spelling, row in listed if row == RARE} - excluded - {""}
        return _Filter(found.allowed, among, () if options.get("where") else sorted(strangers))

    def _where(self, where: object) -> _Filter:
        """A filter that comes again gets a copy of its items, so that a search reads no others."""
        log, search = self._ranker.log, self._ranker.catalogue.search
        text = repr(where := filters.conditions(where))
        if (found := self._filters.get(text)) is None:
            allowed = filters.matching(where, log.items, log.attributes, search.items)
            allowed[RARE] = False
            if len(self._filters) >= _REMEMBERED_FILTERS:
                self._filters, self._copied = {}, 0
            found = self._filters[text] = _Filter(allowed, search.only(allowed))
        elif found.among.panels is self._everything.among.panels:
            count = int(np.count_nonzero(found.allowed))
            if (
                2 * count < search.items
                and self._copied + count <= _COPIED_CATALOGUES * search.items
            ):
                self._copied += count
                found = self._filters[text] = _Filter(found.allowed, search.compact(found.allowed))
        return found


def _packed(lists: Sequence[list[int]]) -> Ragged | None:
    if not any(lists):
        return None
    ids = np.array([row for own in lists for row in own], np.int32)
    return Ragged(ids, offsets_of(np.array([len(own) for own in lists])))
