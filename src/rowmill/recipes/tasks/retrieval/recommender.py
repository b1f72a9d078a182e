"""A trained model's answers: each user's best items, and each item's nearest."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from rowmill.ops.ragged import offsets_of
from rowmill.ops.search import Subset
from rowmill.recipes.data import forks
from rowmill.recipes.data.features.vocabulary import RARE
from rowmill.recipes.data.names import key, shown
from rowmill.recipes.data.reading.dataset import Data
from rowmill.recipes.models.folder.description import Description
from rowmill.recipes.models.folder.record import Metrics
from rowmill.recipes.models.towers import TwoTowers
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.settings import EvaluateOptions, ReadOptions
from rowmill.recipes.tasks.base import Answer, Record
from rowmill.recipes.tasks.retrieval import filters, requests
from rowmill.recipes.tasks.retrieval.answering import OPTIONS, RecordAnswerer, checked_top
from rowmill.recipes.tasks.retrieval.evaluation import Evaluation
from rowmill.recipes.tasks.retrieval.interactions import Interactions
from rowmill.recipes.tasks.retrieval.label import CUTOFF, retrieval_label
from rowmill.recipes.tasks.retrieval.log import Entities, InteractionLog
from rowmill.recipes.tasks.retrieval.queries import Queries
from rowmill.recipes.tasks.retrieval.ranking import (
    BASES,
    BLOCK_QUERIES,
    Candidates,
    EntityList,
    Found,
    Ranker,
    Situation,
)
from rowmill.recipes.tasks.retrieval.side_tables import KeptColumns
from rowmill.recipes.tasks.retrieval.statistics import KINDS_OF_POPULARITY

OWN_COLUMNS = ("similar", "rank", "score", "basis")
_BLOCK_RESULTS = 1 << 20


@dataclass(frozen=True)
class ListOptions:
    """What `Predictor.recommend` and `similar` are asked, besides for whom."""

    top: int | None = None
    seen: bool | None = None
    history: Data = None
    exclude: Data = None
    items: Data = None
    where: Mapping[str, object] | None = None
    keep: Sequence[str] = ()


class _Offer(NamedTuple):
    """The items to choose among."""

    candidates: Candidates
    allowed: np.ndarray  # whether each candidate may be found
    given: EntityList | None  # unless they are the whole catalogue

    def among(self) -> Subset:
        return self.candidates.search.only(self.allowed)


class Recommender:
    """Any number of threads may share one.

    Args:
        strict: Limit the size of a record's answer.
    """

    def __init__(
        self, description: Description, module: nn.Module, *, strict: bool = False
    ) -> None:
        label = retrieval_label(description.schema)
        assert isinstance(module, TwoTowers)
        self._description, self._strict, self.module = description, strict, module
        self._log = InteractionLog.of(description.schema, module)
        self._ranker = Ranker(module.eval(), self._log, label)

    @cached_property
    def _answerer(self) -> RecordAnswerer:
        return RecordAnswerer(self._ranker, strict=self._strict)

    def one(self, record: Record, top: int | None = None) -> Answer:
        return self._answerer.many([record], top)[0]

    def many(self, records: Sequence[Record], top: int | None = None) -> list[Answer]:
        return self._answerer.many(records, top)

    def in_context(
        self, records: Sequence[Record], context: Record, top: int | None = None
    ) -> list[Answer]:
        return self._answerer.in_context(records, context, top)

    def _kept(self, options: ListOptions, ids: Mapping[str, str]) -> KeptColumns:
        return KeptColumns(self._description.schema.side_tables, options.keep, ids, OWN_COLUMNS)

    def warmed(self) -> Record:
        """Compile what each kind of record needs, and return one of a user."""
        users, item = self._log.users, self._log.items.side.id.vocabulary.tokens[0]
        for count in (1, 2):
            self.many([{}, {self._log.items.side.name: item}] * count)
            self.many([{"history": [item]}] * count)
        return {users.side.name: users.spellings.get(1, users.side.id.vocabulary.tokens[0])}

    def _listed(
        self, entities: Entities, data: Data, reading: ReadOptions, *, merge: bool = False
    ) -> EntityList:
        if data is None:
            if reading.names:
                raise ValueError("--columns names a file's columns, and no file was given")
            return EntityList(entities.rows.ids[1:, 0], entities.rows[1:], entities.names()[1:])
        return requests.read_listed(self._description, entities, data, reading, merge=merge)[0]

    def _offer(self, options: ListOptions, reading: ReadOptions) -> _Offer:
        log, given, attributes = self._log, None, self._log.attributes
        if options.items is None:
            candidates = self._ranker.catalogue
        else:
            given, values = requests.read_listed(
                self._description, log.items, options.items, _beside(reading), merge=True
            )
            if not given.names:
                catalogue = self._ranker.catalogue
                return _Offer(catalogue, catalogue.numbers < 0, None)
            candidates = Candidates(self._ranker.model, log, given)
            if options.where and attributes is not None:
                numbered = {
                    table: own.with_columns(owner=given.numbers[own["owner"].to_numpy()])
                    for table, own in values.items()
                }
                attributes = attributes.updated(log.items.side.columns[1:], numbered)
        if options.where is None:
            return _Offer(candidates, candidates.numbers != RARE, given)
        count = max(len(log.items.rows), candidates.numbers[-1] + 1)
        is_match = filters.matching(options.where, log.items, attributes, count)
        is_match[RARE] = False
        return _Offer(candidates, is_match[candidates.numbers], given)

    def _is_log(self, data: Data, reading: ReadOptions) -> bool:
        """Return whether these are pairs of a user and an item, and not items alone."""
        source = requests.open_listed(
            self._description, self._log.items.side, data, _beside(reading)
        )
        return key(self._log.users.side.name) in map(key, source.names)

    def _without(self, offer: _Offer, data: Data, reading: ReadOptions) -> _Offer:
        names = self._listed(self._log.items, data, _beside(reading)).names
        if offer.given is None:
            numbers = self._log.items.side.id.rows(pl.Series(names, dtype=pl.String))
        else:
            numbers = requests.numbered_as(offer.given, self._log.items, names)
        return offer._replace(allowed=offer.allowed & ~np.isin(offer.candidates.numbers, numbers))

    def _events(self, data: Data, users: EntityList, reading: ReadOptions) -> Interactions:
        """Return each user's events in a log. A bare list of items is that of them all."""
        if _is_list_of_ids(data):
            answer = self._answerer.known_items("history", data)
            items, lengths = (
                np.tile(answer, len(users.names)),
                np.full(len(users.names), len(answer)),
            )
            return Interactions(
                offsets_of(lengths), items.astype(np.int32), np.ones(len(items), np.float32)
            )
        rows = requests.read_log(self._description, data, reading, Monitor(), is_request=True)
        return requests.events_of(rows, users, self._log)

    def recommend(
        self, users: Data, options: ListOptions, reading: ReadOptions, monitor: Monitor
    ) -> Iterator[pl.DataFrame]:
        """Yield the best items for a block of users at a time."""
        forks.claim_polars()
        ids = self._log.users.side.name, self._log.items.side.name
        kept = self._kept(options, {name: name for name in ids})
        if (records := self._records_with_options(users, reading)) is not None:
            yield kept.added_to(self._answered(records, options))
            return
        ranker, top = self._ranker, checked_top(options.top)
        _check_reading(reading, users, options.history, options.items, options.exclude)
        if users is None and _is_list_of_ids(options.history):
            raise ValueError(
                "a list of items is the history of some users; name them, or use score"
            )
        listed = self._listed(self._log.users, options.history if users is None else users, reading)
        offer, fresh, excluded = self._offer(options, reading), None, None
        if options.history is not None:
            fresh = self._events(
                options.history, listed, reading if users is None else _beside(reading)
            )
        if options.exclude is not None and self._is_log(options.exclude, reading):
            excluded = self._events(options.exclude, listed, _beside(reading)).lists
        elif options.exclude is not None:
            offer = self._without(offer, options.exclude, reading)
        queries = Queries.of(listed.rows, self._log.interactions, fresh)
        seen = ranker.label.seen if options.seen is None else options.seen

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
        offer, numbers = self._offer(options, reading), listed.rows.ids[:, 0]
        if options.exclude is not None:
            offer = self._without(offer, options.exclude, reading)
        if offer.given is not None:
            numbers = requests.numbered_as(offer.given, self._log.items, listed.names)

        def find(block: slice) -> Found:
            own = EntityList(numbers[block], listed.rows[block], [])
            return self._ranker.nearest(own, top, offer.candidates, offer.among(), None)

        askers = pl.Series(self._log.items.side.name, listed.names, pl.String)
        yield from map(kept.added_to, self._frames(askers, "similar", offer, top, find, monitor))

    def _frames(
        self,
        askers: pl.Series,
        column: str,
        offer: _Offer,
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
        if (
            isinstance(users, list | tuple)
            and users
            and all(isinstance(own, Mapping) for own in users)
        ):
            return (
                list(users)
                if any(key(str(name)) in options for own in users for name in own)
                else None
            )
        if users is not None and not isinstance(users, Iterator):
            source = requests.open_listed(self._description, self._log.users.side, users, reading)
            if found := [name for name in source.names if key(name) in options]:
                raise ValueError(
                    f"{source}: {shown(found[0])} is an option, and no column of the users; pass "
                    f"it as --{key(found[0])}, or in Python give the users as a list of dicts"
                )
        return None

    def _answered(self, records: Sequence[Record], options: ListOptions) -> pl.DataFrame:
        shared = {name: value for name, value in vars(options).items() if value is not None}
        del shared["keep"]
        user, item = self._log.users.side, self._log.items.side
        answers = self.many([{user.name: None, **shared, **own} for own in records])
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

    def evaluate(
        self, data: Data, options: EvaluateOptions, monitor: Monitor, reading: ReadOptions
    ) -> Metrics:
        top = CUTOFF if options.top is None else checked_top(options.top)
        monitor.stage("Reading")
        rows = requests.read_log(self._description, data, reading, monitor)
        offer = self._offer(ListOptions(items=options.items), reading)
        if options.items is not None and offer.given is None:
            raise ValueError("--items lists no item to choose among")
        monitor.stage("Evaluating")
        later, seen = requests.later_rows(rows, self._log, offer.given), self._ranker.label.seen
        truth = later.truth(self._log, seen=seen, by_event=options.next)
        evaluation = Evaluation(self._ranker, offer.candidates, top=top)
        return evaluation.report(requests.scorable(truth, "the data"), monitor)

    def vectors(self, column: str) -> tuple[list[str], Tensor] | None:
        """For the users' or the items' id, return vectors whose inner products are the scores.

        Those lack the terms that a user's history adds through neighbours and repeats.
        """
        ranker, users, items = self._ranker, self._log.users, self._log.items
        if key(column) == key(items.side.name):
            catalogue = ranker.catalogue
            biases = catalogue.popularity @ ranker.weights[Situation.STORED, :KINDS_OF_POPULARITY]
            vectors = np.column_stack([catalogue.vectors(catalogue.numbers), biases])
            return self._item_names[1:], torch.from_numpy(vectors[1:])
        if key(column) == key(users.side.name):
            queries = Queries.of(users.rows[1:], self._log.interactions)
            vectors = np.pad(ranker.vectors(queries), ((0, 0), (0, 1)), constant_values=1)
            return users.names()[1:], torch.from_numpy(vectors)
        return None


def _beside(reading: ReadOptions) -> ReadOptions:
    """Return how to read a further file. `--columns` names those of the main input alone."""
    return replace(reading, format=None, columns=())


def _check_reading(reading: ReadOptions, *inputs: Data) -> None:
    if all(data is None for data in inputs) and (
        reading.encoding or reading.decimal or reading.separator
    ):
        raise ValueError("--encoding, --decimal and --separator are for a file, and none was given")


def _is_list_of_ids(data: Data) -> bool:
    if isinstance(data, list | tuple):
        return not any(
            isinstance(own, os.PathLike | Mapping) or hasattr(own, "columns") for own in data
        )
    return len(getattr(data, "shape", ())) == 1
