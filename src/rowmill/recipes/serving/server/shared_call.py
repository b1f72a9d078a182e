"""Scoring together the requests that arrive together.

A model takes little longer for sixteen records than for four. No request waits for a timer: the
first gives way until a turn of the event loop brings no other.
"""

import asyncio
import contextlib
from typing import Any

from rowmill.recipes.serving.server.reloading import LoadedModel
from rowmill.recipes.tasks.records.native import GROUP_RECORDS
from rowmill.recipes.tasks.records.scorer import Answer


class SharedCall:
    """Requests to one version of the model."""

    def __init__(self, model: LoadedModel) -> None:
        self.model, self.is_open = model, True
        self._records: list[Any] = []
        self._answers: list[Answer] | None = None
        self._scored = asyncio.Event()

    async def answers(self, records: list[Any]) -> list[Answer]:
        """`records` must not be empty."""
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
            while self.is_open and count < (count := len(self._records)):
                await asyncio.sleep(0)
            with contextlib.suppress(Exception):  # which only the request at fault must get
                self._answers = self.model.scorer.many(self._records)
        finally:
            self.is_open = False
            self._scored.set()
