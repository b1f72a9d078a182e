"""A trained model's answers: each user's best items, and each item's nearest."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import torch
from torch import Tensor

from rowmill.recipes.data import forks
from rowmill.recipes.data.features.rows import EncodedRows, Ragged
from rowmill.recipes.data.features.vocabulary import RARE
from rowmill.recipes.data.limits import MAX_REQUEST_RESULTS
from rowmill.recipes.data.names import key, shown
from rowmill.recipes.data.reading.dataset import Data
from rowmill.recipes.models.folder.description import Description
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.settings import ReadOptions, check_range
from rowmill.recipes.tasks.records.encoder import Record, RecordEncoder, located
from rowmill.recipes.tasks.retrieval import requests
from rowmill.recipes.tasks.retrieval.label import retrieval_label
from rowmill.recipes.tasks.retrieval.log import Entities, InteractionLog
from rowmill.recipes.tasks.retrieval.ranking import BLOCK_QUERIES, Candidates, EntityList
from rowmill.recipes.tasks.retrieval.sides import completed

TOP = 10
OWN_COLUMNS = ("similar", "rank", "score", "basis")
_BASES = ("history", "description", "popularity")
_BLOCK_RESULTS = 1 << 20


class _Found(NamedTuple):
    places: np.ndarray  # [queries, top] among the candidates, and -1 where they have run out
    scores: np.ndarray
    bases: np.ndarray  # each query's place in `_BASES`


def _checked(top: Any) -> int:
    """The number of items asked for, which may be one of NumPy's integers."""
    check_range("top", int(top) if isinstance(top, np.integer) else top, 1, 1 << 30)
    return TOP if top is None else int(top)


class Recommender:
    """Safe in any number of threads. The items' vectors are worked out once, on first use.

    Args:
        strict: Limit the size of an answer.
    """

    def __init__(self, description: Description, module: Any, *, strict: bool = False) -> None:
        self._prior = retrieval_label(description.schema).prior
        self._description, self.module, self._strict = description, module, strict
        self._memory = InteractionLog.of(description.schema, module)
        self._catalogue = Candidates(module, self._memory, self._prior)

    @cached_property
    def _item_names(self) -> list[str]:
        return self._memory.items.names()[1:]

    def _find(
        self, entities: Entities, queries: EntityList, candidates: Candidates, top: int, seen: bool
    ) -> _Found:
        vectors, ids = entities.side.vectors(self.module, queries.rows), queries.rows.ids[:, 0]
        is_blank = ~vectors.numpy().any(1)
        if entities is self._memory.items:
            search, excluded = candidates.by_cosine, Ragged.of(queries.numbers, np.ones_like(ids))
        else:
            search, excluded = (
                candidates.for_users,
                self._memory.interactions.lists.take(ids * (not seen)),
            )
        shape = len(ids), min(top, search.items)
        places, scores = np.empty(shape, np.int64), np.empty(shape, np.float32)
        for own, chosen in ((search, ~is_blank), (candidates.by_popularity, is_blank)):
            if len(rows := np.flatnonzero(chosen)):
                queried = torch.from_numpy(vectors.numpy()[rows])
                places[rows], scores[rows] = candidates.best(own, queried, top, excluded.take(rows))
        return _Found(places, scores, np.where(is_blank, 2, ids == RARE))

    def _listed(self, entities: Entities, data: Any, reading: ReadOptions) -> EntityList:
        if data is None:
            if reading.names:
                raise ValueError("--columns names a file's columns, and no file was given")
            return EntityList(entities.rows.ids[1:, 0], entities.rows[1:], entities.names()[1:])
        return requests.read_listed(self._description, entities, data, reading, merge=False)

    def _candidates(self, data: Any, reading: ReadOptions) -> tuple[Candidates, EntityList | None]:
        if data is None:
            return self._catalogue, None
        # Names for the columns of a file without a header are those of the main input.
        reading = replace(reading, format=None, columns=())
        given = requests.read_listed(
            self._description, self._memory.items, data, reading, merge=True
        )
        if not given.names:
            raise ValueError("--items lists no item to choose among")
        return Candidates(self.module, self._memory, self._prior, given), given

    def frames(
        self,
        data: Any,
        top: int,
        reading: ReadOptions,
        *,
        similar: bool = False,
        seen: bool = False,
        items: Any = None,
        monitor: Monitor | None = None,
    ) -> Iterator[pl.DataFrame]:
        """The results for a block of users, or with `similar` of items, at a time."""
        forks.claim_polars()
        top, monitor = _checked(top), monitor or Monitor()
        if data is None and items is None and (reading.encoding or reading.decimal):
            raise ValueError("--encoding and --decimal are for a file, and none was given")
        memory = self._memory
        entities = memory.items if similar else memory.users
        queries = self._listed(entities, data, reading)
        candidates, given = self._candidates(items, reading)
        if similar and given is not None:
            queries = queries._replace(
                numbers=requests.numbered_as(given, memory.items, queries.names)
            )
        elif similar:
            queries = queries._replace(numbers=queries.rows.ids[:, 0])
        askers = pl.Series(entities.side.name, queries.names, pl.String)
        names = self._item_names if given is None else given.names
        answers = pl.Series("similar" if similar else memory.items.side.name, names, pl.String)
        step = min(max(_BLOCK_RESULTS // min(top, len(names)), 1), BLOCK_QUERIES)
        monitor.stage("Searching")
        for start in range(0, max(len(askers), 1), step):
            block = slice(start, start + step)
            own = EntityList(queries.numbers[block], queries.rows[block], [])
            found = self._find(entities, own, candidates, top, seen)
            who, ranks = np.nonzero(found.places >= 0)
            yield pl.DataFrame(
                [
                    askers.gather(who + start),
                    answers.gather(found.places[who, ranks]),
                    pl.Series("rank", ranks + 1),
                    pl.Series("score", found.scores[who, ranks]),
                    pl.Series("basis", _BASES).gather(found.bases[who]),
                ]
            )
            monitor.advance(len(own.rows), (start + len(own.rows)) / max(len(askers), 1))

    def evaluate(
        self, data: Data, items: Any, monitor: Monitor, reading: ReadOptions
    ) -> dict[str, Any]:
        monitor.stage("Reading")
        rows = requests.read_log(self._description, data, reading, monitor)
        candidates, given = self._candidates(items, reading)
        monitor.stage("Evaluating")
        truth = requests.scorable(requests.truth_in(rows, self._memory, given), "the data")
        return candidates.report(truth, monitor)

    def vectors(self, column: str) -> tuple[list[str], Tensor] | None:
        """If that is the users' or the items' id: vectors whose inner products are the scores."""
        users, items = self._memory.users, self._memory.items
        if key(column) == key(items.side.name):
            parts = [self._catalogue.vectors(), self._catalogue.biases[:, None]]
            return self._item_names, torch.cat(parts, 1)
        if key(column) == key(users.side.name):
            vectors = users.side.vectors(self.module, users.rows[1:])
            return users.names()[1:], torch.cat([vectors, torch.ones_like(vectors[:, :1])], 1)
        return None

    @cached_property
    def _encoders(self) -> list[RecordEncoder]:
        both = self._memory.users, self._memory.items
        return [RecordEncoder(entities.side.schema) for entities in both]

    def warmed(self) -> Record:
        """Lay out the catalogue for each kind of record, and return one of a user."""
        side, items = self._memory.users.side, self._memory.items.side
        self.many([{side.name: None}, {items.name: self._item_names[0]}])
        return {side.name: self._memory.users.spellings.get(1, side.id.vocabulary.tokens[0])}

    def one(self, record: Record, top: int | None = None) -> dict[str, Any]:
        return self.many([record], top)[0]

    def many(self, records: Sequence[Record], top: int | None = None) -> list[dict[str, Any]]:
        """The best items for a record that has a user's id, and the nearest for one of an item."""
        top = _checked(top)
        if self._strict and len(records) * min(top, len(self._item_names)) > MAX_REQUEST_RESULTS:
            raise ValueError(f"a request may ask for {MAX_REQUEST_RESULTS:,} items in all")
        kinds: list[dict[int, EncodedRows]] = [{}, {}]
        for number, record in enumerate(records):
            try:
                kind, rows = self._encoded(record)
            except (ValueError, TypeError) as error:
                raise located(error, number, len(records)) from None
            kinds[kind][number] = rows
        answers = {}
        for entities, asked in zip((self._memory.users, self._memory.items), kinds, strict=True):
            if not asked:
                continue
            rows = entities.side.input_of(EncodedRows.join(list(asked.values())))
            queries = EntityList(rows.ids[:, 0], completed(rows, entities.rows), [])
            found = self._find(entities, queries, self._catalogue, top, seen=False)
            for number, places, scores, basis in zip(asked, *found, strict=True):
                answers[number] = {
                    "items": [self._item_names[place] for place in places[places >= 0].tolist()],
                    "scores": scores[places >= 0].tolist(),
                    "basis": _BASES[basis],
                }
        return [answers[number] for number in range(len(records))]

    def _encoded(self, record: Record) -> tuple[int, EncodedRows]:
        """0 for a user or 1 for an item, and the record as that side's schema encodes it."""
        if not isinstance(record, Mapping):
            raise TypeError(f"a record must map names to values, not be a {type(record).__name__}")
        keys, sides = (
            {key(str(name)) for name in record},
            (self._memory.users.side, self._memory.items.side),
        )
        for kind, side in enumerate(sides):
            if key(side.name) in keys:
                absent = dict.fromkeys(c.name for c in side.columns) if len(record) == 1 else {}
                absent.pop(side.name, None)
                return kind, self._encoders[kind].encode([{**absent, **record}])
        raise ValueError(
            f"the record has neither {shown(sides[0].name)} nor {shown(sides[1].name)}; for one "
            "without an id, pass that column as null"
        )
