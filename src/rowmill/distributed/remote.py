"""One module's lookups across ranks, and its answers to the other ranks' lookups.

A request has the module's number, how many `Bags` follow, whether a request for rows follows them,
and whether that learns raw keys. Both routes share it, so a lookup is always one round.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from rowmill.distributed import gradients, routes
from rowmill.distributed.bags import Bags, partial_sums
from rowmill.distributed.fetching import Request
from rowmill.distributed.peers import Doing, Message, Received, as_array
from rowmill.distributed.placement import LocalStack, Placement, stable_order
from rowmill.distributed.pooling import Pooling
from rowmill.distributed.splitting import weights_of
from rowmill.kernels.tables.lookup import ABSENT
from rowmill.nn.tables import Tables
from rowmill.ops import backend
from rowmill.ops.keys import index as key_index
from rowmill.ops.keys.rows import Ticket
from rowmill.ops.layout import Feature, Layout, Options
from rowmill.ops.lookup import inputs
from rowmill.ops.lookup.dispatch import lookup
from rowmill.ops.lookup.flat import FlatIds
from rowmill.ops.state import ledger

if TYPE_CHECKING:
    from rowmill.distributed.rounds import Rounds

Input = tuple[Tensor, Tensor | None, Tensor | None]  # ids, offsets, sample weights


class Question:
    """One rank's request for rows, as an owner reads it."""

    def __init__(self, source: int, learns: bool, message: Received, tables: int) -> None:
        self.source, self.learns = source, learns
        self.tables = np.arange(tables).repeat(message.integers(tables))
        self.rows = message.integers(len(self.tables))
        self.times = message.integers(len(self.tables)) if learns else None


class Remote:
    """Stands in for a module's lookup, and answers the other ranks from the module's rows."""

    def __init__(self, rounds: "Rounds", module: Any, placement: Placement) -> None:
        self.rounds, self.module, self.placement = rounds, module, placement
        self.number = len(rounds.remotes)
        self.key_maps = module.key_maps if isinstance(module, Tables) else None
        self.stacks = [LocalStack(placement, n) for n in range(len(placement.widths))]
        self.collector = gradients.Collector(self)
        self._room = np.ones(len(placement.tables), np.int64)  # for each table's distinct rows
        for weight, stack in zip(self.weights(), self.stacks, strict=True):
            ledger.of(weight).stack = stack
        rounds.remotes.append(self)

    def __reduce__(self) -> Any:
        return self.rounds.peers.__reduce__()

    def weights(self) -> list[Tensor]:
        return weights_of(self.module)

    @torch._disable_dynamo
    def lookup(
        self,
        layout: Layout,
        weights: Sequence[Tensor],
        ids: Tensor,
        offsets: Tensor | None,
        sample_weights: Tensor | None,
        training: bool,
    ) -> Tensor:
        """As `ops.lookup.dispatch.lookup`, where `layout` is that of the whole tables."""
        if backend.is_transformed() or torch.compiler.is_exporting():
            raise RuntimeError("a distributed model cannot be exported, traced or transformed")
        with self.rounds.forward_pass() as outputs:
            out = self._lookup(layout, weights, (ids, offsets, sample_weights), training)
            outputs.append(out)
        return out

    def _lookup(
        self, layout: Layout, weights: Sequence[Tensor], given: Input, training: bool
    ) -> Tensor:
        batch = inputs.batch_size(layout, *given)
        flat = FlatIds(layout, *given[:2], batch)
        flat.check()
        placement, dtype, pooling = self.placement, weights[0].dtype, None
        rest: Input | None = given
        if tables := routes.pooled_tables(placement, layout, flat, batch, dtype, given[2]):
            pooling = Pooling(placement, layout, tables, flat, batch, given[2])
            if (rest := pooling.rest()) is not None:
                flat = FlatIds(layout, *rest[:2], batch)
        learns = training and self.key_maps is not None and self.key_maps.learns(weights)
        request = None if rest is None else Request(placement, flat, learns)
        replies = self.rounds.ask(self._messages(pooling, request, learns))

        sums = [] if pooling is None else pooling.add_up(replies, weights, self.collector)
        out: Any = None
        if request is not None and rest is not None:
            fetched = request.receive(layout, weights, replies, self._room, self.collector)
            out = lookup(*fetched, *rest[1:], training).to(dtype)
        return out if pooling is None else pooling.join(sums, out)

    def _messages(
        self, pooling: Pooling | None, request: Request | None, learns: bool
    ) -> list[Message]:
        messages: list[Message] = []
        for owner, rows in enumerate(request.messages() if request else [()] * self.placement.size):
            bags = pooling.bags_for(owner) if pooling else []
            head = np.array([self.number, len(bags), request is not None, learns])
            messages.append([head, *(part for own in bags for part in own.parts()), *rows])
        return messages

    def answer(
        self, requests: Mapping[int, Received]
    ) -> tuple[Mapping[int, Message], list[Ticket]]:
        """For each rank: partial sums; its rows if the module has raw keys; each stack's values."""
        weights, placement = self.weights(), self.placement
        replies: dict[int, list[np.ndarray]] = {}
        questions, tickets = [], []
        for source, message in requests.items():
            count, wants_rows, learns = message.integers(3).tolist()
            pooled = [Bags.read(message) for _ in range(count)]
            replies[source] = [partial_sums(bags, weights[bags.stack]) for bags in pooled]
            if wants_rows:
                questions.append(Question(source, bool(learns), message, len(placement.tables)))
        if self.key_maps is not None:
            for learns in (True, False):
                if group := [question for question in questions if question.learns == learns]:
                    tickets += self._translate(group, weights)
        for question in questions:
            rows, tables = question.rows, question.tables
            if question.learns and question.source != placement.rank:
                wanted = ~placement.small[tables]
                rows, tables = rows[wanted], tables[wanted]
            values = map(_read, weights, placement.by_stack(rows, tables))
            replies[question.source] += [*([] if self.key_maps is None else [rows]), *values]
        return replies, tickets

    def _translate(self, questions: Sequence[Question], weights: Sequence[Tensor]) -> list[Ticket]:
        """Put rows in place of raw keys. All ranks' keys count as one batch, as in one process."""
        assert self.key_maps is not None
        placement, learns = self.placement, questions[0].learns
        tables = np.concatenate([question.tables for question in questions])
        order = stable_order(tables, len(placement.tables))
        keys = np.concatenate([question.rows for question in questions])[order]
        sizes = np.bincount(tables, minlength=len(placement.tables))
        spans = np.stack([sizes.cumsum() - sizes, sizes.cumsum()], 1)[placement.keyed]
        times = np.concatenate([q.times for q in questions])[order] if learns else None
        batch, tickets = key_index.KeyBatch(keys, spans, keys.copy(), times), []
        if learns:
            # If one rank has no room, the others' copies of a small table must not change either.
            agree = functools.partial(self.rounds.peers.exchange, Doing.ADMITTING_KEYS)
            tickets.append(self.key_maps.map().learn(batch, weights, agree))
        else:
            self.key_maps.map().find(batch)
        bases = np.array([table.base * table.allows_absent for table in placement.local])
        rows = np.empty_like(keys)
        rows[order] = batch.rows + bases.repeat(sizes) * (batch.rows >= 0)
        ends = np.cumsum([len(question.rows) for question in questions])
        for question, own in zip(questions, np.split(rows, ends[:-1]), strict=True):
            question.rows = own
        return tickets


@functools.lru_cache(maxsize=256)
def _reading_layout(rows: int, width: int) -> Layout:
    return Layout((Feature("rows", "rows", 0, 0, rows, width, "sum", None, True),), Options())


@torch.no_grad()
def _read(weight: Tensor, rows: np.ndarray) -> np.ndarray:
    """The bytes of these rows, with any pending decay applied. A row below 0 is zeros."""
    if not len(rows):
        return np.empty(0, np.uint8)
    ids = torch.from_numpy(np.maximum(rows, ABSENT))[:, None]
    return as_array(lookup(_reading_layout(*weight.shape), [weight], ids, None, None, False))
