"""A trained model at work: its answers to records and tables, its metrics and its vectors."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from rowmill.recipes.data.names import key
from rowmill.recipes.data.reading.dataset import Data
from rowmill.recipes.models.folder.description import Description
from rowmill.recipes.models.folder.record import Metrics
from rowmill.recipes.models.towers import TwoTowers
from rowmill.recipes.monitor import Monitor, log
from rowmill.recipes.settings import EvaluateOptions, ReadOptions
from rowmill.recipes.tasks.base import Answer, Record
from rowmill.recipes.tasks.retrieval import requests
from rowmill.recipes.tasks.retrieval.answering import RecordAnswerer, checked_top
from rowmill.recipes.tasks.retrieval.evaluation import Evaluation
from rowmill.recipes.tasks.retrieval.label import CUTOFF, retrieval_label
from rowmill.recipes.tasks.retrieval.listing import Lister
from rowmill.recipes.tasks.retrieval.log import InteractionLog
from rowmill.recipes.tasks.retrieval.offers import Offer
from rowmill.recipes.tasks.retrieval.queries import Queries
from rowmill.recipes.tasks.retrieval.ranking import Ranker, Situation
from rowmill.recipes.tasks.retrieval.statistics import KINDS_OF_POPULARITY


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
        self._description, self._strict = description, strict
        self.module: nn.Module = module
        self._log = InteractionLog.of(description.schema, module)
        self._ranker = Ranker(module.eval(), self._log, label)

    @cached_property
    def _answerer(self) -> RecordAnswerer:
        return RecordAnswerer(self._ranker, strict=self._strict)

    @cached_property
    def lister(self) -> Lister:
        return Lister(self._description, self._ranker, lambda: self._answerer)

    def one(self, record: Record, top: int | None = None) -> Answer:
        return self._answerer.many([record], top)[0]

    def many(self, records: Sequence[Record], top: int | None = None) -> list[Answer]:
        return self._answerer.many(records, top)

    def in_context(
        self, records: Sequence[Record], context: Record, top: int | None = None
    ) -> list[Answer]:
        return self._answerer.in_context(records, context, top)

    def warmed(self) -> Record:
        """Compile what each kind of record needs, and return one of a user."""
        users, item = self._log.users, self._log.items.side.id.vocabulary.tokens[0]
        for count in (1, 2):
            self.many([{}, {self._log.items.side.name: item}] * count)
            self.many([{"history": [item]}] * count)
        return {users.side.name: users.spellings.get(1, users.side.id.vocabulary.tokens[0])}

    def evaluate(
        self, data: Data, options: EvaluateOptions, monitor: Monitor, reading: ReadOptions
    ) -> Metrics:
        top = CUTOFF if options.top is None else checked_top(options.top)
        monitor.stage("Reading")
        rows = requests.read_log(self._description, data, reading, monitor)
        offer = Offer.of(self._description, self._ranker, options.items, None, reading)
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
        if key(column) not in (key(users.side.name), key(items.side.name)):
            return None
        if ranker.label.neighbours or ranker.label.seen:
            log.warning(
                "these vectors give a score without its counts of neighbours and repeats; for the "
                "whole score, train with --neighbours 0 and without --seen"
            )
        if key(column) == key(users.side.name):
            queries = Queries.of(users.rows[1:], self._log.interactions)
            vectors = np.pad(ranker.vectors(queries), ((0, 0), (0, 1)), constant_values=1)
            return users.names()[1:], torch.from_numpy(vectors)
        catalogue = ranker.catalogue
        biases = catalogue.popularity @ ranker.weights[Situation.STORED, :KINDS_OF_POPULARITY]
        vectors = np.column_stack([catalogue.vectors(catalogue.numbers), biases])
        return items.names()[1:], torch.from_numpy(vectors[1:])
