"""Answering with tables: many users' best items, or many items' nearest."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from rowmill.recipes.data import forks
from rowmill.recipes.data.features.rows import Ragged
from rowmill.recipes.data.names import key, shown
from rowmill.recipes.data.reading.dataset import Data
from rowmill.recipes.models.folder.description import Description
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.settings import ReadOptions
from rowmill.recipes.tasks.base import Record
from rowmill.recipes.tasks.retrieval import filters, requests
from rowmill.recipes.tasks.retrieval.answering import (
    OPTIONS,
    RecordAnswerer,
    checked_seen,
    checked_top,
)
from rowmill.recipes.tasks.retrieval.interactions import Interactions
from rowmill.recipes.tasks.retrieval.log import Entities
from rowmill.recipes.tasks.retrieval.offers import Offer
from rowmill.recipes.tasks.retrieval.queries import Queries
from rowmill.recipes.tasks.retrieval.ranking import BASES, BLOCK_QUERIES, EntityList, Found, Ranker
from rowmill.recipes.tasks.retrieval.requests import beside, is_list_of_ids
from rowmill.recipes.tasks.retrieval.side_tables import KeptColumns

OWN_COLUMNS = ("similar", "rank", "score", "basis")
_BLOCK_RESULTS = 1 << 20


@dataclass
class ListOptions:
    """What `Predictor.recommend` and `similar` are asked, besides for whom."""

    top: int | None = None
    seen: bool | None = None
    history: Data = None
    exclude: Data = None
    items: Data = None
    where: Mapping[str, object] | None = None
    keep: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.history, self.exclude, self.items = map(
            requests.rereadable, (self.history, self.exclude, self.items)
        )


class Lister:
    """Any number of threads may share one.

    Args:
        answerer: Returns what answers records, which only some requests need.
    """

    def __init__(
        self, description: Description, ranker: Ranker, answerer: Callable[[], RecordAnswerer]
    ) -> None:
        self._description, self._ranker, self._log = description, ranker, ranker.log
        self._answerer = answerer

    def recommend(
        self, users: Data, options: ListOptions, reading: ReadOptions, monitor: Monitor
    ) -> Iterator[pl.DataFrame]:
        """Yield the best items for a block of users at a time."""
        forks.claim_polars()
        ids = self._log.users.side.name, self._log.items.side.name
        users, kept = requests.rereadable(users), self._kept(options, {name: name for name in ids})
        if (records := self._records_with_options(users, reading)) is not None:
            yield kept.added_to(self._answered(records, options))
            return
        ranker, top = self._ranker, checked_top(options.top)
        _check_reading(reading, users, options.history, options.items, options.exclude)
        if users is None and is_list_of_ids(options.history):
            raise ValueError(
                "a list of items is the history of some users; name them, or use score"
            )
        listed = self._listed(
            self._log.users,
            options.history if users is None else users,
            reading,
            expects_new=options.history is not None,
        )
        offer = Offer.of(self._description, ranker, options.items, options.where, reading)
        fresh, excluded = None, None
        if options.history is not None:
            fresh = self._events(
                options.history, listed, reading if users is None else beside(reading)
            )
        if options.exclude is not None and self._is_log(options.exclude, reading):
            excluded = self._events(options.exclude, listed, beside(reading)).lists
        elif options.exclude is not None:
            offer = self._without(offer, options.exclude, reading)
        queries = Queries.of(listed.rows, self._log.interactions, fresh)
        seen = checked_seen(ranker.label.seen if options.seen is None else options.seen)

        def find(block: slice) -> Found:
            own = excluded and excluded.take(block)
            return ranker.recommended(
                queries.take(block), top, offer.candidates, offer.among(), seen, own
            )

        askers = pl.Series(self._log.users.side.name, listed.names, pl.String)
        frames = self._frames(askers, self._log.items.side.name, offer, top, find, monitor)
        yield from map(kept.added_to, frames)

    def similar(
        self, items: Data, options: ListOptions, reading: ReadOptions, monitor: Monitor
    ) -> Iterator[pl.DataFrame]:
        """Yield the nearest items for a block of items at a time."""
        forks.claim_polars()
        _check_reading(reading, items, options.items, options.exclude)
        kept = self._kept(options, {self._log.items.side.name: "similar"})
        top, listed = checked_top(options.top), self._listed(self._log.items, items, reading)
        offer = Offer.of(self._description, self._ranker, options.items, options.where, reading)
        if options.exclude is not None:
            offer = self._without(offer, options.exclude, reading)
        numbers = offer.numbers_of(self._log.items, listed.names)

        def find(block: slice) -> Found:
            own = EntityList(numbers[block], listed.rows[block], [])
            return self._ranker.nearest(own, top, offer.candidates, offer.among(), None)

        askers = pl.Series(self._log.items.side.name, listed.names, pl.String)
        yield from map(kept.added_to, self._frames(askers, "similar", offer, top, find, monitor))

    def _frames(
        self,
        askers: pl.Series,
        column: str,
        offer: Offer,
        top: int,
        find: Callable[[slice], Found],
        monitor: Monitor,
    ) -> Iterator[pl.DataFrame]:
        names = pl.Series(
            column, self._item_names if offer.given is None else offer.given.names, pl.String
        )
        step = min(max(_BLOCK_RESULTS // min(top, len(names)), 1), BLOCK_QUERIES)
        monitor.stage("Searching")
        for start in range(0, max(len(askers), 1), step):
            found = find(slice(start, start + step))
            who, ranks = np.nonzero(found.places >= 0)
            yield pl.DataFrame(
                [
                    askers.gather(who + start),
                    names.gather(found.places[who, ranks]),
                    pl.Series("rank", ranks + 1),
                    pl.Series("score", found.scores[who, ranks], pl.Float32),
                    pl.Series("basis", BASES).gather(found.situations[who]),
                ]
            )
            monitor.advance(len(found.places), (start + len(found.places)) / max(len(askers), 1))

    @cached_property
    def _item_names(self) -> list[str]:
        return self._log.items.names()

    def _records_with_options(self, users: Data, reading: ReadOptions) -> list[Record] | None:
        """Return the users as records, if they have a column such as `history`."""
        label = self._ranker.label
        options = {*OPTIONS} - {
            key(name) for name in (*label.user, *label.item, *label.other_columns)
        }
        if isinstance(users, Mapping) and not filters.is_list(users.get(label.user[0], ())):
            users = [users]
        if isinstance(users, list | tuple) and all(isinstance(own, Mapping) for own in users):
            has_options = any(key(str(name)) in options for own in users for name in own)
            return list(users) if has_options else None
        if users is not None:
            source = requests.open_listed(self._description, self._log.users.side, users, reading)
            if found := [name for name in source.names if key(name) in options]:
                raise ValueError(
                    f"{source}: {shown(found[0])} is an option, and no column of the users; pass "
                    f"it as --{key(found[0])}, or in Python give the users as a list of dicts"
                )
        return None

    def _answered(self, records: Sequence[Record], options: ListOptions) -> pl.DataFrame:
        user, item = self._log.users.side, self._log.items.side
        answers = self._answerer().many(
            [{user.name: None, **_with_options(record, options)} for record in records]
        )
        rows = [
            (
                user.id.column.spellings_in(record.get(user.name))[0],
                name,
                rank,
                score,
                answer["basis"],
            )
            for record, answer in zip(records, answers, strict=True)
            for rank, (name, score) in enumerate(
                zip(answer["items"], answer["scores"], strict=True), 1
            )
        ]
        kinds = pl.String, pl.String, pl.Int64, pl.Float32, pl.String
        return pl.DataFrame(
            rows,
            dict(zip((user.name, item.name, *OWN_COLUMNS[1:]), kinds, strict=True)),
            orient="row",
        )

    def _kept(self, options: ListOptions, ids: Mapping[str, str]) -> KeptColumns:
        return KeptColumns(self._description.schema.side_tables, options.keep, ids, OWN_COLUMNS)

    def _listed(
        self, entities: Entities, data: Data, reading: ReadOptions, *, expects_new: bool = False
    ) -> EntityList:
        if data is None:
            if reading.names:
                raise ValueError("--columns names a file's columns, and no file was given")
            return EntityList(entities.rows.ids[1:, 0], entities.rows[1:], entities.names()[1:])
        return requests.read_listed(
            self._description, entities, data, reading, merge=False, expects_new=expects_new
        )[0]

    def _is_log(self, data: Data, reading: ReadOptions) -> bool:
        """Return whether these are pairs of a user and an item, and not items alone."""
        source = requests.open_listed(
            self._description, self._log.items.side, data, beside(reading)
        )
        return key(self._log.users.side.name) in map(key, source.names)

    def _without(self, offer: Offer, data: Data, reading: ReadOptions) -> Offer:
        names = self._listed(self._log.items, data, beside(reading)).names
        return offer.without(offer.numbers_of(self._log.items, names))

    def _events(self, data: Data, users: EntityList, reading: ReadOptions) -> Interactions:
        """Return each user's events in a log. A bare list of items is that of them all."""
        if is_list_of_ids(data):
            items = np.array(self._answerer().known_items("history", data), np.int32)
            lengths = np.full(len(users.names), len(items))
            return Interactions.of_lists(Ragged.of(np.tile(items, len(lengths)), lengths))
        rows = requests.read_log(self._description, data, reading, Monitor(), is_request=True)
        return requests.events_of(rows, users, self._log)


def _with_options(record: Record, options: ListOptions) -> Record:
    """A record's own `top` or `seen` wins. Its filter must not silently replace that of all."""
    merged = dict(record)
    for option in OPTIONS:
        if (shared := getattr(options, option)) is None:
            continue
        if option in ("history", "exclude", "items") and not is_list_of_ids(shared):
            raise ValueError(f"where records have options, {option} must be a list of ids")
        if all(value is None for name, value in record.items() if key(str(name)) == option):
            merged[option] = shared
        elif option not in ("top", "seen"):
            raise ValueError(f"{option} is given both in a record and for all; give one of them")
    return merged


def _check_reading(reading: ReadOptions, *inputs: Data) -> None:
    if all(data is None for data in inputs) and (
        reading.encoding or reading.decimal or reading.separator
    ):
        raise ValueError("--encoding, --decimal and --separator are for a file, and none was given")
