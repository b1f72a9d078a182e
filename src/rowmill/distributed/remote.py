"""One module's lookups across ranks.

A rank asks the owners for the distinct rows of its batch, lays them out as small tables of its
own, and runs the ordinary lookup on those. So every pooling and form of input works unchanged.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from rowmill.distributed import gradients
from rowmill.distributed.buffers import empty_rows
from rowmill.distributed.peers import Doing, Message, Received, as_array
from rowmill.distributed.placement import LocalStack, Placement
from rowmill.kernels.keys import PADDING
from rowmill.kernels.lookup import ABSENT
from rowmill.nn.tables import Tables
from rowmill.ops import backend, inputs, key_index, ledger
from rowmill.ops.flat import FlatIds
from rowmill.ops.key_rows import Ticket, put_rows
from rowmill.ops.layout import Feature, Layout, Options
from rowmill.ops.lookup import lookup

if TYPE_CHECKING:
    from rowmill.distributed.rounds import Rounds


def _stable_order(numbers: np.ndarray, limit: int) -> np.ndarray:
    """NumPy sorts narrow integers by radix."""
    return numbers.astype(np.min_scalar_type(limit)).argsort(kind="stable")


class Request:
    """The distinct ids of one batch, which are its *entries*, and whom to ask for them."""

    def __init__(self, placement: Placement, flat: FlatIds, learns: bool) -> None:
        self.placement, self.learns = placement, learns
        self.distinct = key_index.distinct(flat.values, flat.bounds, flat.tables.largest)
        self.tables = np.arange(len(placement.tables)).repeat(self.distinct.sizes)
        self.owners = placement.owners(self.distinct.keys, self.distinct.sizes)
        # A row of the owner's stack; for a raw key, the key until the owner has answered.
        slots = self.owners * len(placement.tables) + self.tables
        self.rows = self.distinct.keys + placement.shifts.reshape(-1)[slots]

    def messages(self, module: int) -> list[Message]:
        """For each rank: the module, whether it learns, each table's count, ids, their counts."""
        size, tables = self.placement.size, len(self.placement.tables)
        entries, targets = np.arange(len(self.rows)), self.owners
        if self.learns:  # every copy of a small table must see the same keys
            copied = np.flatnonzero((self.placement.small & self.placement.keyed)[self.tables])
            others = np.delete(np.arange(size), self.placement.rank)
            entries = np.concatenate([entries, np.tile(copied, len(others))])
            targets = np.concatenate([targets, others.repeat(len(copied))])
        slots = targets * tables + self.tables[entries]
        counts = np.bincount(slots, minlength=size * tables).reshape(size, tables)
        entries = entries[_stable_order(slots, size * tables)]
        ends = itertools.accumulate(counts.sum(1).tolist(), initial=0)
        parts = [entries[first:end] for first, end in itertools.pairwise(ends)]
        self.asked = [p[self.owners[p] == r] if self.learns else p for r, p in enumerate(parts)]
        head = np.array([module, self.learns])
        return [
            [head, own, self.rows[part], *([self.distinct.counts[part]] if self.learns else [])]
            for own, part in zip(counts, parts, strict=True)
        ]


class Question:
    """One rank's request, as an owner reads it."""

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
        return self.module._weights() if isinstance(self.module, Tables) else [self.module.weight]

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
        """As `ops.lookup.lookup`, where `layout` is that of the whole tables."""
        if backend.is_transformed() or torch.compiler.is_exporting():
            raise RuntimeError("a distributed model cannot be exported, traced or transformed")
        with self.rounds.forward_pass() as outputs:
            batch = inputs.batch_size(layout, ids, offsets, sample_weights)
            flat = FlatIds(layout, ids, offsets, batch)
            flat.check()
            learns = training and self.key_maps is not None and self.key_maps.learns(weights)
            request = Request(self.placement, flat, learns)
            replies = self.rounds.ask(request.messages(self.number))

            self._room = np.maximum(self._room, 1 << np.frexp(request.distinct.sizes)[1])
            skips = not layout.options.reads_padding
            small = _small_layout(layout.features, layout.options, tuple(self._room.tolist()))
            places = self._places(small, request)
            buffers = self._lay_out(small, weights, request, places, replies)
            numbers = self._numbers(flat, request, skips)
            fetched = [
                self.collector.attach(stack, weight, buffer, request, places)
                for stack, (weight, buffer) in enumerate(zip(weights, buffers, strict=True))
            ]
            out = lookup(small, fetched, flat.shaped(numbers), offsets, sample_weights, training)
            outputs.append(out := out.to(weights[0].dtype))
        return out

    def _places(self, small: Layout, request: Request) -> np.ndarray:
        """Each entry's row in its stack's buffer."""
        sizes = request.distinct.sizes
        bases = np.array(list({f.table: f.base for f in small.features}.values()))
        return np.arange(len(request.rows)) + (bases - (sizes.cumsum() - sizes)).repeat(sizes)

    def _lay_out(
        self,
        small: Layout,
        weights: Sequence[Tensor],
        request: Request,
        places: np.ndarray,
        replies: Sequence[Received],
    ) -> list[Tensor]:
        dtype = backend.compute_dtype(weights[0].dtype)
        buffers = [empty_rows(*stack.shape, dtype) for stack in small.stacks]
        for asked, reply in zip(request.asked, replies, strict=True):
            if self.key_maps is not None:
                request.rows[asked] = reply.integers(len(asked))
            by_stack = self._by_stack(asked, request.tables[asked])
            for own, buffer in zip(by_stack, buffers, strict=True):
                values = reply.rows(len(own), buffer.shape[1], weights[0].dtype)
                put_rows(buffer, torch.from_numpy(places[own]), values)
        return buffers

    def _by_stack(self, values: np.ndarray, tables: np.ndarray) -> list[np.ndarray]:
        if len(self.stacks) == 1:
            return [values]
        stacks = self.placement.stacks[tables]
        return [values[stacks == stack] for stack in range(len(self.stacks))]

    def _numbers(self, flat: FlatIds, request: Request, skips_padding: bool) -> np.ndarray:
        """The ids for the small tables. Marks entries that get no gradient, by a row below 0."""
        numbers, ends = request.distinct.inverse, request.distinct.sizes.cumsum()
        for number, table in enumerate(flat.tables.features):
            if table.padding is None and not table.allows_absent:
                continue
            own = slice(ends[number] - request.distinct.sizes[number], ends[number])
            rows, span = request.rows[own], slice(*flat.spans[number])
            if not table.allows_absent:
                rows[request.distinct.keys[own] == table.padding] = PADDING
            if skips_padding and rows.min(initial=0) < 0:
                numbers[span] = np.where(rows < 0, rows, np.arange(len(rows)))[numbers[span]]
        return numbers

    def answer(self, questions: Sequence[Question]) -> tuple[list[Message], list[Ticket]]:
        """For each question: its rows if the module has raw keys, then each stack's values."""
        weights, tickets = self.weights(), []
        replies: list[Message] = []
        if self.key_maps is not None:
            for learns in (True, False):
                if group := [question for question in questions if question.learns == learns]:
                    tickets += self._translate(group, weights)
        for question in questions:
            rows, tables = question.rows, question.tables
            if question.learns and question.source != self.placement.rank:
                wanted = ~self.placement.small[tables]
                rows, tables = rows[wanted], tables[wanted]
            values = map(_read, weights, self._by_stack(rows, tables))
            replies.append([*([] if self.key_maps is None else [rows]), *values])
        return replies, tickets

    def _translate(self, questions: Sequence[Question], weights: Sequence[Tensor]) -> list[Ticket]:
        """Put rows in place of raw keys. All ranks' keys count as one batch, as in one process."""
        assert self.key_maps is not None
        placement, learns = self.placement, questions[0].learns
        tables = np.concatenate([question.tables for question in questions])
        order = _stable_order(tables, len(placement.tables))
        keys = np.concatenate([question.rows for question in questions])[order]
        sizes = np.bincount(tables, minlength=len(placement.tables))
        spans = np.stack([sizes.cumsum() - sizes, sizes.cumsum()], 1)[placement.keyed]
        times = np.concatenate([q.times for q in questions])[order] if learns else None
        batch, tickets = key_index.Batch(keys, spans, keys.copy(), times), []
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
def _small_layout(features: tuple[Feature, ...], options: Options, room: tuple[int, ...]) -> Layout:
    """The same features on tables with room for one batch's rows. Room only grows, in doublings."""
    places: dict[str, tuple[int, int]] = {}
    ends = dict.fromkeys((feature.stack for feature in features), 0)
    for (name, feature), rows in zip({f.table: f for f in features}.items(), room, strict=True):
        places[name] = ends[feature.stack], rows
        ends[feature.stack] += rows
    small = tuple(
        feature._replace(
            base=places[feature.table][0],
            rows=places[feature.table][1],
            padding=None if feature.padding is None or options.reads_padding else PADDING,
        )
        for feature in features
    )
    return Layout(small, options._replace(sparse=True, reads_padding=False))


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
