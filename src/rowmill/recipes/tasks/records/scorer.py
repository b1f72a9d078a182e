"""From records to their task's answers."""

import copy
import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import nn

import rowmill as rm
from rowmill.fusion.forward import pin
from rowmill.recipes.data.features.schema import Schema
from rowmill.recipes.models.inputs import ModelInput
from rowmill.recipes.tasks.records.encoder import Record, RecordEncoder, located, typical_record
from rowmill.recipes.tasks.records.native import (
    GROUP_RECORDS,
    GroupWorkspace,
    RecordPlan,
    Workspace,
)
from rowmill.recipes.tasks.supervised import scoring
from rowmill.recipes.tasks.supervised.label import row_label

Answer = dict[str, Any]

_FEW = 4  # records, which the model takes sooner one by one than in a group


class RecordScorer:
    """Answers records. It is safe in any number of threads, and in forked processes.

    Without bags and texts, each record takes two native calls: one encodes it, and one runs the
    fused model, which several records share. Other records are encoded in Python, and go through
    the fused model together.

    Args:
        is_ours: Nobody else has the module, so one native call does both without a check.
    """

    def __init__(self, schema: Schema, module: nn.Module, *, is_ours: bool = False) -> None:
        self.module, self._answer, self._is_ours = module, row_label(schema).answer, is_ours
        self._schema = schema
        self._encoder = RecordEncoder(schema)
        self._plan, self._idle = RecordPlan.of(self._encoder), list[Workspace]()
        self._idle_groups: list[GroupWorkspace] = []
        self._fused = rm.fuse(copy.copy(module.eval()))

    def warmed(self) -> Record:
        return typical_record(self._schema)

    def one(self, record: Record, top: int | None = None) -> Answer:
        if self._plan is None:
            return self._together([record], top)[0]
        if type(record) is not dict:
            record = dict(self._encoder.completed(record))
        try:
            space = self._idle.pop()
        except IndexError:
            space = Workspace(self._plan, *self._plan.inputs(1))
        try:
            if left := space.encode(record):
                space.finish(record, left)
            if (call := space.call) and (self._is_ours or (call.holds() and not call.run())):
                outputs: list[float] = space.outputs.tolist()  # type: ignore[assignment]
            else:
                outputs = self._pin(space)
        finally:
            self._idle.append(space)
        if not math.isfinite(sum(outputs)):
            raise FloatingPointError("the model's output is not finite")
        return self._answer(outputs, top)

    def many(self, records: Sequence[Record], top: int | None = None) -> list[Answer]:
        if self._plan is None:
            return self._together(records, top) if records else []
        if len(records) == 1:
            return [RecordScorer.one(self, records[0], top)]
        answers: list[Answer] = []
        while len(records) - len(answers) > _FEW:
            answers += self._group(self._plan, records, len(answers), top)
        try:
            for record in records[len(answers) :]:
                answers.append(RecordScorer.one(self, record, top))
        except (ValueError, TypeError) as error:
            raise located(error, len(answers), len(records)) from None
        return answers

    def _group(
        self, plan: RecordPlan, records: Sequence[Record], first: int, top: int | None
    ) -> list[Answer]:
        """Answer as many records from the `first` on as a group takes."""
        try:
            group = self._idle_groups.pop()
        except IndexError:
            group = GroupWorkspace(plan)
        count = min(len(records) - first, GROUP_RECORDS)
        try:
            for number, space in zip(range(first, first + count), group.rows, strict=False):
                if type(record := records[number]) is not dict:
                    record = dict(self._encoder.completed(record))
                if left := space.encode(record):
                    space.finish(record, left)
        except (ValueError, TypeError) as error:
            self._idle_groups.append(group)
            raise located(error, number, len(records)) from None
        if (call := group.call) and (self._is_ours or call.holds()) and not call.run():
            outputs = group.outputs[:count].tolist()
        else:
            outputs = self._outputs(*group.inputs)[:count].tolist()
            group.call = pin(self._fused, *group.inputs)
            if group.call:
                group.outputs = group.call.output.numpy()
        self._idle_groups.append(group)
        if not math.isfinite(sum(map(sum, outputs))):
            raise FloatingPointError("the model's output is not finite")
        return [self._answer(own, top) for own in outputs]

    def _pin(self, space: Workspace) -> list[float]:
        """Return the outputs by an ordinary call, after which the next takes the short way."""
        outputs = self._outputs(*space.inputs)
        if (call := pin(self._fused, *space.inputs)) is not None:
            space.outputs = cast("memoryview[float]", call.output.numpy()[0].data)
            if self._is_ours:
                space.include(call.launches)
        space.call = call
        return outputs[0].tolist()

    def _together(self, records: Sequence[Record], top: int | None) -> list[Answer]:
        outputs = scoring.finite(self._outputs(*ModelInput.of(self._encoder.encode(records))))
        return [self._answer(own, top) for own in outputs.tolist()]

    def _outputs(self, *inputs: torch.Tensor | None) -> torch.Tensor:
        if self.module.training:
            self.module.eval()
        with torch.no_grad():
            return self._fused(*inputs)
