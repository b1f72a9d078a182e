"""Replaces a module's tables by this rank's rows of them."""

import itertools
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from rowmill.distributed.balancing import choose_whole_tables
from rowmill.distributed.communicator import Communicator, Purpose, as_array
from rowmill.distributed.placement import Placement, Shard
from rowmill.nn import drawing
from rowmill.nn.access import TableAccess
from rowmill.nn.key_maps import KeyMaps
from rowmill.ops import backend, internals
from rowmill.ops.state.table import state_of


def place(module: TableAccess, limit: int, auto: bool, rank: int, size: int) -> Placement:
    tables, itemsize = module.tables, module.weights[0].element_size()
    replicated = [t.rows * t.width * itemsize <= limit or t.rows < size for t in tables]
    maps = module.key_maps
    waiting = {table.name: table.max_waiting for table in maps.tables} if maps else {}
    for table, is_replicated in zip(tables, replicated, strict=True):
        if not is_replicated and 0 < waiting.get(table.table, 0) < size:
            raise ValueError(f"table {table.table!r} needs a max_waiting of at least one a rank")
    copies = {table.table for table in itertools.compress(tables, replicated)}
    whole_on = choose_whole_tables(module.layout.features, copies, size) if auto else {}
    return Placement(tables, waiting, replicated, whole_on, rank, size)


def check(name: str, module: TableAccess) -> None:
    """Refuse what would be lost, or be wrong, once the rows are spread."""
    for weight in module.weights:
        if not (weight.is_cpu or weight.is_meta):
            raise ValueError(f"{name} is on {weight.device}, but rm.distribute needs the CPU")
        trained = any(optimizer.state.get(weight) for optimizer in state_of(weight).optimizers)
        if trained or weight.grad is not None:
            raise ValueError(
                f"{name} has a gradient or optimizer state; call rm.distribute first, then rm.load"
            )
    maps = module.key_maps
    if maps is not None and not maps.records.is_meta and maps.has_keys():
        raise ValueError(f"{name} already holds raw keys; call rm.distribute first, then rm.load")
    if module.was_written_on_meta():
        raise ValueError(
            f"{name} was written to on the meta device, where values are lost; initialise it after "
            "rm.distribute"
        )


@torch.no_grad()
def split(module: TableAccess, placement: Placement, communicator: Communicator | None) -> None:
    """Leave the module with this rank's rows, taken from the first rank's values as in DDP.

    Without a communicator, this only gives values to a module on the meta device.
    """
    wholes = module.weights
    parts = []
    for whole, shape in zip(wholes, placement.shapes, strict=True):
        parts.append(torch.empty(shape, dtype=whole.dtype, device="cpu"))
        backend.use_huge_pages(parts[-1], populated=False)
    own = [parts[table.stack][table.base : table.base + table.rows] for table in placement.local]

    origins = module.origins() if wholes[0].is_meta else []
    seeds = [origin if isinstance(origin, int) else None for origin in origins]
    if communicator is not None:
        seeds = communicator.gather(Purpose.SETTING_UP, seeds)[0]
    for number, (table, rows) in enumerate(zip(placement.tables, own, strict=True)):
        first = placement.shard(number, placement.rank).first
        if table.allows_absent:
            rows.zero_()
        elif origins:
            seed = seeds[number]
            drawing.fill(rows, table, origins[number] if seed is None else seed, first)
        else:
            assert communicator is not None
            whole = wholes[table.stack][table.base : table.base + table.rows]
            _scatter(
                whole,
                rows,
                [placement.shard(number, r) for r in range(communicator.size)],
                communicator,
            )

    for whole, part in zip(wholes, parts, strict=True):
        # The parameter stays the same object, so an optimizer that has it already goes on working.
        if whole.is_meta:
            internals.swap_contents(whole, part.requires_grad_(whole.requires_grad))
        else:
            whole.data = part
    module.hold(placement.local, _own_keys(module.key_maps, placement, communicator))


def _scatter(
    whole: Tensor, rows: Tensor, shards: Sequence[Shard], communicator: Communicator
) -> None:
    if communicator.rank:
        if len(rows):
            dist.recv(torch.from_numpy(as_array(rows)), 0, communicator.group)
        return
    rows.copy_(whole[shards[0].first : shards[0].end])
    for rank, shard in enumerate(shards[1:], 1):
        if len(part := whole[shard.first : shard.end].contiguous()):
            dist.send(torch.from_numpy(as_array(part)), rank, communicator.group)


def _own_keys(
    maps: KeyMaps | None, placement: Placement, communicator: Communicator | None
) -> KeyMaps | None:
    if maps is None:
        return None
    local = {table.table: table for table in placement.local}
    seeds = maps.first_seeds if maps.seeds.is_meta else maps.seeds.tolist()
    if communicator is not None:
        seeds = communicator.gather(Purpose.SETTING_UP, seeds)[0]
    tables = []
    for table in maps.tables:
        own, waiting = local[table.name], placement.waiting[table.name].rows
        tables.append(table._replace(base=own.base, rows=own.rows, max_waiting=waiting))
    return KeyMaps(tables, seeds, meta=False)
