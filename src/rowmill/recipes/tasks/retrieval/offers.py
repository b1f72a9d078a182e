"""The items that a table of results or an evaluation may choose among."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from rowmill.ops.search import Subset
from rowmill.recipes.data.features.vocabulary import RARE
from rowmill.recipes.data.reading.dataset import Data
from rowmill.recipes.models.folder.description import Description
from rowmill.recipes.settings import ReadOptions
from rowmill.recipes.tasks.retrieval import filters, requests
from rowmill.recipes.tasks.retrieval.log import Entities
from rowmill.recipes.tasks.retrieval.ranking import Candidates, EntityList, Ranker


class Offer(NamedTuple):
    candidates: Candidates
    allowed: np.ndarray  # whether each candidate may be found
    given: EntityList | None  # unless the candidates are the whole catalogue

    @classmethod
    def of(
        cls,
        description: Description,
        ranker: Ranker,
        items: Data,
        where: Mapping[str, object] | None,
        reading: ReadOptions,
    ) -> "Offer":
        """Offer those of the `items`, or else of the catalogue, that meet the conditions."""
        log, given, attributes = ranker.log, None, ranker.log.attributes
        if items is not None:
            given, values = requests.read_listed(
                description, log.items, items, requests.beside(reading), merge=True
            )
            if not given.names:
                whole = cls.of(description, ranker, None, where, reading)
                return whole._replace(allowed=np.zeros_like(whole.allowed))
            if where and attributes is not None:
                numbered = {
                    table: own.with_columns(owner=given.numbers[own["owner"].to_numpy()])
                    for table, own in values.items()
                }
                attributes = attributes.updated(log.items.side.columns[1:], numbered)
        candidates = ranker.catalogue if given is None else Candidates(ranker.model, log, given)
        allowed = candidates.numbers != RARE
        if where is not None:
            count = max(len(log.items.rows), candidates.numbers[-1] + 1)
            allowed &= filters.matching(where, log.items, attributes, count)[candidates.numbers]
        return cls(candidates, allowed, given)

    def among(self) -> Subset:
        return self.candidates.search.only(self.allowed)

    def numbers_of(self, items: Entities, names: Sequence[str]) -> np.ndarray:
        """Return these ids' numbers as the candidates have them. Others' match no allowed one."""
        if self.given is None:
            return items.side.id.rows(pl.Series(names, dtype=pl.String))
        return requests.numbered_as(self.given, items, list(names))

    def without(self, numbers: np.ndarray) -> "Offer":
        return self._replace(allowed=self.allowed & ~np.isin(self.candidates.numbers, numbers))
