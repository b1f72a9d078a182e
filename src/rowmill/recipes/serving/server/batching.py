"""Dynamic batching: requests that arrive together are scored in one call.

A model takes little longer for sixteen records than for four. No request waits for a timer: the
first gives way until a turn of the event loop brings no other.
"""

import asyncio
import contextlib

from rowmill.recipes.serving.server.messages import Query
from rowmill.recipes.serving.server.reloading import LoadedModel
from rowmill.recipes.tasks.records.encoder import Record
from rowmill.recipes.tasks.records.native import GROUP_RECORDS
from rowmill.recipes.tasks.records.scorer import Answer


class Batcher:
    """Every protocol's requests reach the model through `score`."""

    def __init__(self) -> None:
        self._batch: _Batch | None = None
        self._last_client: object = None

    async def score(self, model: LoadedModel, query: Query, client: object) -> list[Answer]:
        # A connection that asks twice in a row has nobody to be scored with.
        is_alone, self._last_client = client == self._last_client, client
        if query.context:
            return model.scorer.in_context(query.records, query.context, query.top)
        if is_alone or query.top is not None or not 0 < len(query.records) < GROUP_RECORDS:
            return model.scorer.many(query.records, query.top)
        batch = self._batch
        if not (batch and batch.is_open and batch.model is model):
            batch = self._batch = _Batch(model)
        try:
            return await batch.answers(query.records)
        finally:
            if self._batch is batch:
                self._batch = None  # It would keep a replaced model in memory.


class _Batch:
    """The records of several requests to one version of the model."""

    def __init__(self, model: LoadedModel) -> None:
        self.model, self.is_open = model, True
        self._records: list[Record] = []
        self._answers: list[Answer] | None = None
        self._scored = asyncio.Event()

    async def answers(self, records: list[Record]) -> list[Answer]:
        start = len(self._records)
        self._records += records
        self.is_open = len(self._records) < GROUP_RECORDS
        await (self._scored.wait() if start else self._score())
        if self._answers is None:
            return self.model.scorer.many(records)
        return self._answers[start : start + len(records)]

    async def _score(self) -> None:
        try:
            count = 0
            while self.is_open and count < len(self._records):
                count = len(self._records)
                await asyncio.sleep(0)
            # After an error each request is scored alone, so that only the one at fault gets it.
            with contextlib.suppress(Exception):
                self._answers = self.model.scorer.many(self._records)
        finally:
            self.is_open = False
            self._scored.set()
