"""Raw keys: the option, and the module that holds the maps of one `Tables`."""

import math
import numbers
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from rowmill.kernels.jit import memory
from rowmill.ops import backend
from rowmill.ops.keys import keymap
from rowmill.ops.keys.index import COUNT, KeyBatch
from rowmill.ops.keys.keymap import KeyedTable, KeyMap
from rowmill.ops.layout import Layout
from rowmill.ops.lookup import inputs
from rowmill.ops.lookup.dispatch import lookup
from rowmill.ops.lookup.flat import FlatIds

_LEAST_WAITING = 1 << 16
_building = threading.Lock()


def as_integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


class Keys:
    """Lets a `Table` take any int64 as an id. A key without a row contributes zeros.

    - `min_count`: a key gets a row in the batch that brings its occurrences in training to this.
    - `evict`: which key a full table drops, the least recently ("lru") or least often ("lfu")
      used. With None it raises.
    - `std`, `seed`: a key's row starts as N(0, std^2), drawn from the key and the seed alone. The
      default seed comes from torch's generator.
    - `max_waiting`: a key's count is forgotten once this many others have begun to wait after it.
      By default, the table's number of rows and at least 65,536.
    """

    def __init__(
        self,
        min_count: int = 1,
        evict: str | None = "lru",
        *,
        std: float = 1.0,
        seed: int | None = None,
        max_waiting: int | None = None,
    ) -> None:
        self.min_count, self.evict = as_integer("min_count", min_count), evict
        self.seed = None if seed is None else as_integer("seed", seed)
        self.max_waiting = None if max_waiting is None else as_integer("max_waiting", max_waiting)
        if not isinstance(std, numbers.Real):
            raise TypeError(f"std must be a number, not {std!r}")
        self.std: float = float(std)
        if not 1 <= self.min_count < 2**63:
            raise ValueError(f"min_count must be at least 1, not {min_count}")
        if evict not in ("lru", "lfu", None):
            raise ValueError(f"evict must be 'lru', 'lfu' or None, not {evict!r}")
        if not 0 <= self.std < math.inf:
            raise ValueError(f"std must be finite and not negative, not {std}")
        if self.seed is not None and not -(2**63) <= self.seed < 2**63:
            raise ValueError(f"seed must fit in an int64, not {seed}")
        if self.max_waiting is not None and (self.max_waiting < 1 or self.min_count == 1):
            raise ValueError("max_waiting must be at least 1, and needs a min_count above 1")

    def _describe(self, name: str, stack: int, base: int, rows: int, padding: Any) -> KeyedTable:
        waiting = (self.max_waiting or max(rows, _LEAST_WAITING)) if self.min_count > 1 else 0
        options = (self.min_count, self.evict, self.std, waiting)
        return KeyedTable(name, stack, base, rows, padding, *options)

    def __repr__(self) -> str:
        return f"Keys({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


def _blank(*shape: int) -> Tensor:
    """Zeros that take up memory only once they are written."""
    with torch.inference_mode(False):
        return torch.from_numpy(memory.zeros(8 * math.prod(shape)).view(np.int64).reshape(shape))


class KeyMaps(torch.nn.Module):
    """The keys of a `Tables`, which saves and loads them by table. They stay on the CPU."""

    records: Tensor
    waiting: Tensor
    seeds: Tensor

    def __init__(self, tables: Sequence[KeyedTable], seeds: Sequence[int], meta: bool) -> None:
        super().__init__()
        self.tables, self.first_seeds = tuple(tables), tuple(seeds)
        self.clear(meta)

    def clear(self, meta: bool = False) -> None:
        """Forget every key."""
        shapes = {
            "records": (sum(table.rows for table in self.tables), 3),
            "waiting": (sum(table.max_waiting for table in self.tables), 3),
            "seeds": (len(self.tables),),
        }
        for name, shape in shapes.items():
            blank = torch.empty(shape, dtype=torch.int64, device="meta") if meta else _blank(*shape)
            self.register_buffer(name, blank)
        self.seeds.copy_(torch.tensor(self.first_seeds, device="cpu"))
        self._derived: tuple[Any, KeyMap] | None = None

    def _stored(self) -> Iterator[tuple[Tensor, ...]]:
        records = self.records.split_with_sizes([table.rows for table in self.tables])
        waiting = self.waiting.split_with_sizes([table.max_waiting for table in self.tables])
        return zip(records, waiting, self.seeds.split(1), strict=True)

    def entries(self) -> dict[str, Tensor]:
        """Live views, by their names in the `state_dict`."""
        return {
            f"{table.name}.{kind}": tensor
            for table, stored in zip(self.tables, self._stored(), strict=True)
            for kind, tensor in zip(("keys", "waiting", "seed"), stored, strict=True)
            if len(tensor)
        }

    def has_keys(self) -> bool:
        return bool(self.records[:, COUNT].any() or self.waiting[:, COUNT].any())

    def load_entries(self, given: dict[str, Tensor]) -> None:
        if self.records.is_meta:
            self.clear()
        own = self.entries()
        # The values may be views of these very buffers, in another order.
        inside = {buffer.untyped_storage().data_ptr() for buffer in self.buffers()}
        moved = {
            name: values.clone() if values.untyped_storage().data_ptr() in inside else values
            for name, values in given.items()
            if values.data_ptr() != own[name].data_ptr()
        }
        for name, values in moved.items():
            own[name].copy_(values)

    def map(self) -> KeyMap:
        """The indexes, which are built again after anything else has written to the buffers."""
        buffers: Any = self._buffers.values()
        mark = [backend.forced_portable, *((b.data_ptr(), b._version) for b in buffers)]
        with _building:
            if self._derived is None or self._derived[0] != mark:
                if self.records.is_meta:
                    raise ValueError("the tables are on the meta device, and have no keys yet")
                self._derived = None  # frees the old indexes first
                stored = [(rows.numpy(), ring.numpy()) for rows, ring, _ in self._stored()]
                seeds, compiled = self.seeds.numpy(), not backend.forced_portable
                self._derived = mark, KeyMap(self.tables, stored, seeds, compiled)
            return self._derived[1]

    def learns(self, weights: Sequence[Tensor]) -> bool:
        """Whether this call, if in training mode, counts and admits keys."""
        return keymap.is_learning() and any(weights[t.stack].requires_grad for t in self.tables)

    def lookup(
        self,
        layout: Layout,
        weights: Sequence[Tensor],
        ids: Tensor,
        offsets: Tensor | None,
        sample_weights: Tensor | None,
        training: bool,
    ) -> Tensor:
        """As `ops.lookup.dispatch.lookup`, with keys in place of rows."""
        if backend.is_transformed() or torch.compiler.is_exporting():
            raise RuntimeError(
                f"table {self.tables[0].name!r} has raw keys, which cannot be exported, traced or "
                "used under torch.func"
            )
        size = inputs.batch_size(layout, ids, offsets, sample_weights)
        if not backend.has_values(ids):
            return lookup(layout, weights, ids, offsets, sample_weights, training)
        learns, ticket = training and self.learns(weights), None
        flat = FlatIds(layout, ids, offsets, size)
        if flat.tables.all_keyed:
            batch = KeyBatch(flat.values, flat.spans, np.empty(len(flat.values), np.int64))
        else:
            batch = KeyBatch(flat.values, flat.spans[flat.tables.keyed], flat.values.copy())
        if learns:
            _refuse_copies(self.tables[0].name, weights)
            flat.check()
            ticket = self.map().learn(batch, weights)
        elif training and keymap.is_recomputing():
            ticket = self.map().replay(batch, weights)
        else:
            self.map().find(batch)
        out = lookup(layout, weights, flat.shaped(batch.rows), offsets, sample_weights, training)
        if ticket is not None:
            ticket.follow(out)
        return out

    def _save_to_state_dict(self, *args: Any) -> None:
        pass

    def _load_from_state_dict(self, *args: Any) -> None:
        pass

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if (meta := fn(self.seeds.clone()).is_meta) != self.seeds.is_meta:
            self.clear(meta)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_derived": None}


def _refuse_copies(name: str, weights: Sequence[Tensor]) -> None:
    if DistributedDataParallel._active_ddp_module is not None:
        raise RuntimeError(
            f"table {name!r} has raw keys, and under DistributedDataParallel each rank would give "
            "a key another row; use rm.distribute(model)"
        )
    if any(weight.is_cpu and weight.is_shared() for weight in weights):
        raise RuntimeError(
            f"table {name!r} has raw keys, which processes that share its memory would not share; "
            "use rm.distribute(model)"
        )
