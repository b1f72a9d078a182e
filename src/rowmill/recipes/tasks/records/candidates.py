"""Scoring many candidates that share a context, and records that need their side tables."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from typing import cast

import torch
from torch import nn

from rowmill.recipes.data import forks
from rowmill.recipes.data.features.schema import Schema
from rowmill.recipes.models.base import TableModel
from rowmill.recipes.tasks.records.columnwise import (
    ColumnEncoder,
    FrameRecords,
    ValueList,
    by_column,
)
from rowmill.recipes.tasks.records.encoder import Record, located
from rowmill.recipes.tasks.records.joining import RecordJoiner, with_context
from rowmill.recipes.tasks.records.scorer import Answer, RecordScorer
from rowmill.recipes.tasks.supervised import scoring
from rowmill.recipes.tasks.supervised.label import row_label

MANY_RECORDS = 24  # From so many on, they are encoded sooner by column than one by one.


class CandidateScorer(RecordScorer):
    """Many records with the same keys are encoded by column. What they share is looked up once."""

    def __init__(self, schema: Schema, module: nn.Module, *, is_ours: bool = False) -> None:
        super().__init__(schema, module, is_ours=is_ours)
        self._joiner, self._columns = RecordJoiner(schema), None
        if not (schema.side_tables and forks.has_lost_polars()):
            self._columns = ColumnEncoder(self._encoder, self._joiner)

    def warmed(self) -> Record:
        record = dict(super().warmed())
        for table in self._schema.side_tables:
            record[table.key] = table.keys.vocabulary.tokens[0]
        record = {name: record[name] for name in self._schema.inputs}
        self.in_context([record] * MANY_RECORDS, {})
        return record

    def in_context(
        self, records: Sequence[Record], context: Record, top: int | None = None
    ) -> list[Answer]:
        are_plain = isinstance(records, FrameRecords) or set(map(type, records)) == {dict}
        if self._columns and are_plain and len(records) >= MANY_RECORDS:
            # Whatever is faulty goes one by one below, where the error names its record.
            with contextlib.suppress(ValueError, TypeError):
                return self._in_groups(records, context, top)
        return self._one_by_one(records, context, top)

    def _one_by_one(
        self, records: Sequence[Record], context: Record, top: int | None
    ) -> list[Answer]:
        return super().many([with_context(record, context) for record in records], top)

    def _in_groups(
        self, records: Sequence[Record], context: Record, top: int | None
    ) -> list[Answer]:
        """Score together the records that have the same keys, as usually all do."""
        if (columns := by_column(records)) is not None:
            return self._group_of(records, columns, context, top)
        groups: dict[frozenset[str], list[int]] = defaultdict(list)
        for position, record in enumerate(records):
            groups[frozenset(record)].append(position)
        answers: dict[int, Answer] = {}
        for positions in groups.values():
            own = self.in_context([records[position] for position in positions], context, top)
            answers.update(zip(positions, own, strict=True))
        return [answers[position] for position in range(len(records))]

    def _group_of(
        self,
        records: Sequence[Record],
        columns: dict[str, ValueList],
        context: Record,
        top: int | None,
    ) -> list[Answer]:
        assert self._columns is not None
        inputs = self._columns.encode(columns, context, len(records))
        if not any(inputs.varies):
            return self._one_by_one(records, context, top)
        with torch.inference_mode():
            outputs = scoring.finite(cast(TableModel, self.module).in_context(inputs))
        return row_label(self._schema).answers(outputs.numpy(), top)


class JoiningScorer(CandidateScorer):
    """The scorer of a model with side tables."""

    def one(self, record: Record, top: int | None = None) -> Answer:
        return super().one(self._joiner.joined(record), top)

    def many(self, records: Sequence[Record], top: int | None = None) -> list[Answer]:
        return self.in_context(records, {}, top)

    def _one_by_one(
        self, records: Sequence[Record], context: Record, top: int | None
    ) -> list[Answer]:
        joined: list[Record] = []
        try:
            for record in records:
                joined.append(self._joiner.joined(with_context(record, context)))
        except (ValueError, TypeError) as error:
            raise located(error, len(joined), len(records)) from None
        return RecordScorer.many(self, joined, top)
