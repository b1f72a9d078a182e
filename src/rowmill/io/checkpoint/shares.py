"""Which rows of a stored table are this rank's. A checkpoint always holds whole tables."""

import collections
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from rowmill.distributed.communicator import Communicator
from rowmill.distributed.owner import ShardOwner
from rowmill.distributed.placement import Shard
from rowmill.distributed.setup import lockstep_of
from rowmill.nn.access import table_modules
from rowmill.ops.keys.keymap import KeyedTable


class TensorRow(NamedTuple):
    """This is a row of a parameter or buffer, which is known by its `id`."""

    holder: int
    row: int


class Share(NamedTuple):
    """These are this rank's rows of a table, of its keys, or of its waiting keys."""

    shard: Shard
    base: int  # the whole table's first row in the stack that a single process has
    replicated: bool  # every rank has these rows
    keys: TensorRow | None = None  # the records whose keys decide on which rank a row belongs
    keyed: KeyedTable | None = None
    table: str = ""  # its name, if these are rows of weights


def communicator_of(model: object) -> Communicator | None:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return next((lockstep.communicator for lockstep in map(lockstep_of, modules) if lockstep), None)


class Shares:
    """This finds a model's shares by where they lie in this rank's memory."""

    def __init__(self, model: nn.Module) -> None:
        remotes = filter(None, (tables.remote for _, tables in table_modules(model)))
        self.all = [pair for remote in remotes for pair in _shares(remote.owner)]
        self._held = {start: share for start, share in self.all if share.shard.rows}
        # Tables that are whole on other ranks take no room here. Their names tell them apart, or
        # else their order, if a hook has renamed them.
        empty = collections.defaultdict[int, dict[str, Share]](dict)
        for start, share in self.all:
            if not share.shard.rows:
                empty[start.holder][share.table] = share
        self._empty = dict(empty)
        self._turns = {holder: itertools.cycle(own.values()) for holder, own in empty.items()}

    def take(self, name: str, start: TensorRow, rows: int) -> Share | None:
        """Return the share of the `state_dict`'s next entry, if that is distributed."""
        if rows or start.holder not in self._empty:
            return self._held.get(start) if rows else None
        table = name.removesuffix(".weight").rpartition(".")[2]
        return self._empty[start.holder].get(table, next(self._turns[start.holder]))


def _shares(owner: ShardOwner) -> Iterator[tuple[TensorRow, Share]]:
    placement, weights, maps = owner.placement, owner.tables.weights, owner.key_maps
    shards = {t.table: placement.shard(n, placement.rank) for n, t in enumerate(placement.tables)}
    replicated = {
        table.table for table in itertools.compress(placement.tables, placement.replicated)
    }
    records: dict[str, Share] = {}
    if maps is not None:
        own = [shards[table.name] for table in maps.tables]
        for table, (start, share) in zip(maps.tables, _stacked(maps.records, own), strict=True):
            records[table.name] = share._replace(keys=start, keyed=table)
            yield start, records[table.name]
        rings = [placement.waiting[table.name] for table in maps.tables]
        for start, share in _stacked(maps.waiting, [ring for ring in rings if ring.total]):
            yield start, share._replace(keys=start)
    for whole, local in zip(placement.tables, placement.local, strict=True):
        share = records.get(whole.table, Share(shards[whole.table], 0, whole.table in replicated))
        start = TensorRow(id(weights[local.stack]), local.base)
        yield start, share._replace(base=whole.base, table=whole.table)


def _stacked(holder: torch.Tensor, shards: list[Shard]) -> Iterator[tuple[TensorRow, Share]]:
    starts = itertools.accumulate((shard.rows for shard in shards), initial=0)
    bases = itertools.accumulate((shard.total for shard in shards), initial=0)
    for shard, start, base in zip(shards, starts, bases, strict=False):
        yield TensorRow(id(holder), start), Share(shard, base, replicated=shard.rows == shard.total)
