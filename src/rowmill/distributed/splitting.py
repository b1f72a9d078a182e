"""Replaces a module's tables by this rank's rows of them."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rowmill.distributed.peers import Doing, Peers, as_array
from rowmill.distributed.placement import Placement, Shard
from rowmill.nn import drawing
from rowmill.nn.embedding import Embedding, EmbeddingBag
from rowmill.nn.keys import KeyMaps
from rowmill.nn.tables import Tables
from rowmill.ops import backend
from rowmill.ops.layout import Feature
from rowmill.ops.lookup.flat import tables_of
from rowmill.ops.state import decay, ledger

TableModule = Tables | Embedding | EmbeddingBag


def weights_of(module: TableModule) -> list[Tensor]:
    return module._weights() if isinstance(module, Tables) else [module.weight]


def tables_in(module: TableModule) -> list[Feature]:
    if isinstance(module, Tables):
        return tables_of(module._layout).features
    mode = module.mode if isinstance(module, EmbeddingBag) else None
    return list(module._layout(module.weight, mode, True).features)


def place(module: TableModule, limit: int, rank: int, size: int) -> Placement:
    tables, itemsize = tables_in(module), weights_of(module)[0].element_size()
    small = [t.rows * t.width * itemsize <= limit or t.rows < size for t in tables]
    maps = module.key_maps if isinstance(module, Tables) else None
    waiting = {table.name: table.max_waiting for table in maps.tables} if maps else {}
    for table, copied in zip(tables, small, strict=True):
        if not copied and 0 < waiting.get(table.table, 0) < size:
            raise ValueError(f"table {table.table!r} needs a max_waiting of at least one a rank")
    return Placement(tables, waiting, small, rank, size)


def check(name: str, module: TableModule) -> None:
    """Refuse what would be lost, or be wrong, once the rows are spread."""
    for weight in weights_of(module):
        if not (weight.is_cpu or weight.is_meta):
            raise ValueError(f"{name} is on {weight.device}, but rm.distribute needs the CPU")
        trained = any(optimizer.state.get(weight) for optimizer in ledger.of(weight).optimizers)
        if trained or weight.grad is not None:
            raise ValueError(
                f"{name} has a gradient or optimizer state; call rm.distribute first, then rm.load"
            )
    if not isinstance(module, Tables):
        return
    maps = module.key_maps
    if maps is not None and not maps.records.is_meta and maps.has_keys():
        raise ValueError(f"{name} already holds raw keys; call rm.distribute first, then rm.load")
    versions = [weight._version for weight in module._weights() if weight.is_meta]
    if versions and versions != module._untouched:
        raise ValueError(
            f"{name} was written to on the meta device, where values are lost; initialise it after "
            "rm.distribute"
        )


def origins_of(module: TableModule) -> Sequence[Tensor | int]:
    """For each table of a module on the meta device, its given values or its seed."""
    return list(module._origins.values()) if isinstance(module, Tables) else drawing.new_seeds(1)


@torch.no_grad()
def split(module: TableModule, placement: Placement, peers: Peers | None) -> None:
    """Leave the module with this rank's rows, taken from the first rank's values as in DDP.

    Without peers, this only gives values to a module on the meta device.
    """
    wholes = weights_of(module)
    shapes = {t.stack: t for t in sorted(placement.local, key=lambda table: table.base)}
    parts = []
    for stack, whole in enumerate(wholes):
        decay.settle(whole)
        shape = (shapes[stack].base + shapes[stack].rows, whole.shape[1])
        parts.append(torch.empty(shape, dtype=whole.dtype, device="cpu"))
        backend.use_huge_pages(parts[-1], populated=False)
    own = [parts[table.stack][table.base : table.base + table.rows] for table in placement.local]

    origins = origins_of(module) if wholes[0].is_meta else []
    seeds = [origin if isinstance(origin, int) else None for origin in origins]
    if peers is not None:
        seeds = peers.gather(Doing.SETTING_UP, seeds)[0]
    for number, (table, rows) in enumerate(zip(placement.tables, own, strict=True)):
        first = placement.shard(number, placement.rank).first
        if table.allows_absent:
            rows.zero_()
        elif origins:
            seed = seeds[number]
            drawing.fill(rows, table, origins[number] if seed is None else seed, first)
        else:
            assert peers is not None
            whole = wholes[table.stack][table.base : table.base + table.rows]
            _scatter(whole, rows, [placement.shard(number, r) for r in range(peers.size)], peers)

    for whole, part in zip(wholes, parts, strict=True):
        # The parameter stays the same object, so an optimizer that has it already goes on working.
        if whole.is_meta:
            torch._C._swap_tensor_impl(whole, part.requires_grad_(whole.requires_grad))
        else:
            whole.data = part
    if isinstance(module, Tables):
        _adopt(module, placement, peers)


def _scatter(whole: Tensor, rows: Tensor, shards: Sequence[Shard], peers: Peers) -> None:
    if peers.rank:
        dist.recv(torch.from_numpy(as_array(rows)), 0, peers.group)
        return
    rows.copy_(whole[shards[0].first : shards[0].end])
    for rank, shard in enumerate(shards[1:], 1):
        part = whole[shard.first : shard.end].contiguous()
        dist.send(torch.from_numpy(as_array(part)), rank, peers.group)


def _adopt(module: Tables, placement: Placement, peers: Peers | None) -> None:
    module._tables, module._origins = {table.table: table for table in placement.local}, {}
    stack: Any
    for stack in module.stacks:
        stack.num_embeddings = len(stack.weight)
    if (maps := module.key_maps) is None:
        return
    seeds = maps.first_seeds if maps.seeds.is_meta else maps.seeds.tolist()
    if peers is not None:
        seeds = peers.gather(Doing.SETTING_UP, seeds)[0]
    tables = []
    for table in maps.tables:
        own, waiting = module._tables[table.name], placement.waiting[table.name].rows
        tables.append(table._replace(base=own.base, rows=own.rows, max_waiting=waiting))
    module.key_maps = KeyMaps(tables, seeds, meta=False)
