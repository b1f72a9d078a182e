"""Many tables behind one call."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rowmill.kernels.keys.index import PADDING
from rowmill.nn import batches, drawing
from rowmill.nn.base import HoldsTable
from rowmill.nn.keys import KeyMaps
from rowmill.nn.table import Table
from rowmill.ops import backend
from rowmill.ops.gradient.delivery import TableView
from rowmill.ops.layout import Feature, Layout, Options
from rowmill.ops.lookup.dispatch import lookup
from rowmill.ops.state import decay


class _Stack(HoldsTable, torch.nn.Embedding):
    """Tables of one width, one under the other. `Tables` saves and loads them by name.

    It is an `Embedding` because that is how DistributedDataParallel knows a sparse gradient.
    """

    def _save_to_state_dict(self, *args: Any) -> None:
        pass

    def _load_from_state_dict(self, *args: Any) -> None:
        pass

    def reset_parameters(self) -> None:
        backend.use_huge_pages(self.weight, populated=False)


def _place(tables: Mapping[str, Table]) -> tuple[list[Feature], list[Table]]:
    """Give each table its stack and first row. Returns the features, and a table of each stack."""
    features: list[Feature] = []
    stacks: dict[Any, tuple[int, int, Table]] = {}
    for name, table in tables.items():
        if not isinstance(name, str) or not isinstance(table, Table):
            raise TypeError(f"tables must map names to rm.Table, not {name!r} to {table!r}")
        kind = (table.dim, table.freeze, table.pooling == "max")
        stack, base, _ = stacks.get(kind, (len(stacks), 0, table))
        stacks[kind] = stack, base + table.rows, table
        keyed = table.keys is not None
        padding = PADDING if keyed and table.padding_idx is not None else table.padding_idx
        place = (stack, base, table.rows, table.dim, table.pooling, padding, keyed)
        features += [Feature(feature, name, *place) for feature in table.features or (name,)]
    return features, [table for _, _, table in stacks.values()]


class Tables(torch.nn.Module):
    """Named tables whose pooled features come out side by side, as [batch, sum of widths].

    `features` gives their order. The input is one of:

    - `ids` [batch, features], with one id for each feature, and optional `weights` alike;
    - flat `ids`, feature by feature, with features * batch + 1 `offsets` and optional `weights`;
    - a dict from feature to ids, [batch] or [batch, length], or to (ids, offsets[, weights]) with
      batch + 1 offsets;
    - TorchRec's `KeyedJaggedTensor`.

    Gradients are sparse. Tables of one width share a parameter, so that the cost in Python does not
    grow with their number; `state_dict` has an entry "<table>.weight" for each, and for raw keys
    also "<table>.keys", "<table>.seed" and, with a `min_count`, "<table>.waiting".
    """

    key_maps: KeyMaps | None
    _remote: Any = None  # answers lookups once `rm.distribute` has spread the rows over ranks

    def __init__(
        self, tables: Mapping[str, Table], dtype: torch.dtype = torch.float32, device: Any = None
    ) -> None:
        super().__init__()
        if not isinstance(tables, Mapping):
            raise TypeError(f"tables must be a dict of rm.Table, not {type(tables).__name__}")
        if not tables:
            raise ValueError("there must be at least one table")
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise TypeError(f"dtype must be a floating-point type, not {dtype}")
        features, examples = _place(tables)
        self._layout = Layout(tuple(features), Options())
        self._names = tuple(feature.name for feature in features)
        self._tables = {feature.table: feature for feature in features}
        if len(set(self._names)) != len(self._names):
            repeated = sorted({name for name in self._names if self._names.count(name) > 1})
            raise ValueError(f"the features {repeated} appear more than once")

        self.stacks = torch.nn.ModuleList(
            _Stack(*stack.shape, sparse=True, dtype=dtype, device=device).requires_grad_(
                not like.freeze
            )
            for stack, like in zip(self._layout.stacks, examples, strict=True)
        )
        seeds = dict(zip(tables, drawing.new_seeds(len(tables)), strict=True))
        meta = self._weights()[0].is_meta
        self.register_module("key_maps", self._new_key_maps(tables, seeds, meta))
        origins = {
            name: seeds[name] if t.weight is None else t.weight for name, t in tables.items()
        }
        self._origins = origins if meta else {}  # for `rm.distribute`, which makes the rows
        self._initialise(origins)
        self._untouched = [weight._version for weight in self._weights() if meta]

    def _new_key_maps(
        self, tables: Mapping[str, Table], seeds: Mapping[str, int], meta: bool
    ) -> KeyMaps | None:
        keyed, own_seeds = [], []
        for name, table in tables.items():
            if (keys := table.keys) is not None:
                own = self._tables[name]
                keyed.append(keys._describe(name, own.stack, own.base, own.rows, table.padding_idx))
                own_seeds.append(seeds[name] if keys.seed is None else keys.seed)
        return KeyMaps(keyed, own_seeds, meta) if keyed else None

    @torch.no_grad()
    def _initialise(self, origins: Mapping[str, Tensor | int]) -> None:
        for name, table in self._tables.items():
            drawing.fill(self.weight(name), table, origins[name])

    def reset_parameters(self) -> None:
        """Draw every table afresh, pretrained and frozen ones too, and forget all raw keys."""
        if self._remote is not None:
            raise RuntimeError("reset the parameters before rm.distribute")
        for weight in self._weights():
            decay.settle(weight)
        self._initialise(dict(zip(self._tables, drawing.new_seeds(len(self._tables)), strict=True)))
        if self.key_maps is not None:
            self.key_maps.clear(self._weights()[0].is_meta)

    @property
    def features(self) -> list[str]:
        """The names of the features: tables in order, and each table's features in order."""
        return list(self._names)

    def _weights(self) -> list[Tensor]:
        stacks: Any = self._modules["stacks"]
        return [stack._parameters["weight"] for stack in stacks._modules.values()]

    def weight(self, name: str) -> Tensor:
        """A live [rows, dim] view of a table."""
        if name not in self._tables:
            raise ValueError(f"there is no table {name!r}; there are {list(self._tables)}")
        table = self._tables[name]
        weight, first, end = self._weights()[table.stack], table.base, table.base + table.rows
        if torch.compiler.is_compiling() or backend.is_transformed():
            return weight[first:end]
        return TableView.apply(weight, first, end)

    def forward(
        self, ids: Any, offsets: Tensor | None = None, weights: Tensor | None = None
    ) -> Tensor:
        if not isinstance(ids, Tensor):
            if offsets is not None or weights is not None:
                raise TypeError(
                    f"with offsets or weights, ids must be a tensor, not {type(ids).__name__}"
                )
            ids, offsets, weights = batches.flatten(ids, self._names)
        elif offsets is None and len(self._names) == 1 and ids.dim() == 2 and ids.shape[1] != 1:
            raise ValueError(f"without offsets, ids must be [batch, 1], not {list(ids.shape)}")
        call = (self._layout, self._weights(), ids, offsets, weights, self.training)
        front: Any = self._remote or self._modules["key_maps"]
        if front is None:
            return lookup(*call)
        if torch.compiler.is_compiling() and not torch.compiler.is_exporting():
            return torch.compiler.disable(front.lookup)(*call)
        return front.lookup(*call)

    def split(self, out: Tensor) -> dict[str, Tensor]:
        """Views of an output, by feature."""
        if out.dim() == 0 or out.shape[-1] != self._layout.width:
            raise ValueError(f"the output must be {self._layout.width} wide, not {list(out.shape)}")
        widths = [feature.width for feature in self._layout.features]
        return dict(zip(self._names, out.split(widths, -1), strict=True))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        values = [decay.for_state_dict(weight) for weight in self._weights()]
        for name, table in self._tables.items():
            rows = values[table.stack][table.base : table.base + table.rows]
            destination[f"{prefix}{name}.weight"] = rows if keep_vars else rows.detach()
        destination.update({prefix + name: values for name, values in self._key_entries().items()})

    def _key_entries(self) -> dict[str, Tensor]:
        return {} if self.key_maps is None else self.key_maps.entries()

    @torch.no_grad()
    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Any, strict: bool, *reports: list[str]
    ) -> None:
        missing, unexpected, errors = reports
        keys = {f"{prefix}{name}.weight": name for name in self._tables}
        maps = {prefix + name: own for name, own in self._key_entries().items()}
        known, reported = keys.keys() | maps.keys(), len(unexpected)
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, *reports)
        unexpected[reported:] = [key for key in unexpected[reported:] if key not in known]
        inner = (f"{prefix}stacks.", f"{prefix}key_maps.")
        unexpected += [key for key in state_dict if key.startswith(inner) and key not in known]
        missing += [key for key in (*keys, *maps) if key not in state_dict]
        if fault := _fault_in_keys(maps, state_dict):
            errors.append(fault)
            return

        given = {name: state_dict[key] for key, name in keys.items() if key in state_dict}
        for name, values in given.items():
            own = self.weight(name)
            if not isinstance(values, Tensor) or values.shape != own.shape:
                found = list(getattr(values, "shape", ()))
                errors.append(f"size mismatch for table {name!r}: {found}, not {list(own.shape)}")
                return
            if values.is_floating_point() != own.is_floating_point():
                errors.append(f"table {name!r} is {own.dtype}, and cannot load {values.dtype}")
                return
        if self.key_maps is not None and (found := maps.keys() & state_dict.keys()):
            self.key_maps.load_entries({key.removeprefix(prefix): state_dict[key] for key in found})
        stack: Any
        for number, stack in enumerate(self.stacks):
            names = [name for name, table in self._tables.items() if table.stack == number]
            names.sort(key=lambda name: self._tables[name].base)
            if metadata.get("assign_to_params_buffers") and any(name in given for name in names):
                decay.settle(stack.weight)
                joined = torch.cat([given.get(name, self.weight(name)) for name in names])
                stack.weight = torch.nn.Parameter(joined, stack.weight.requires_grad)
                backend.use_huge_pages(joined)
            elif loaded := [name for name in names if name in given]:
                # The values may be views of this very stack, in another order.
                sources = [_apart(given[name], stack.weight, self.weight(name)) for name in loaded]
                decay.settle(stack.weight)
                for name, values in zip(loaded, sources, strict=True):
                    self.weight(name).copy_(values)
                decay.restore_saved(stack.weight)

    def __repr__(self) -> str:
        bits = self._layout.options.bits
        lines = [
            f"  ({name}): {table.rows} x {table.width}, {table.pooling}"
            + ", raw keys" * table.allows_absent
            + f", {bits} bits" * bool(bits)
            for name, table in self._tables.items()
        ]
        return "\n".join([f"{type(self).__name__}(", *lines, ")"])


def _fault_in_keys(own: Mapping[str, Tensor], given: Mapping[str, Any]) -> str | None:
    for key, tensor in own.items():
        if key.endswith(".keys") and (key in given) != ((rows := key[:-4] + "weight") in given):
            return f"{key} and {rows} mean nothing apart; load both or neither"
        values = given.get(key, tensor)
        if not isinstance(values, Tensor) or values.dtype != torch.int64:
            return f"{key} must be an int64 tensor"
        if values.shape != tensor.shape:
            return f"size mismatch for {key}: {list(values.shape)}, not {list(tensor.shape)}"
    return None


def _apart(values: Tensor, stack: Tensor, target: Tensor) -> Tensor:
    """`values`, copied if writing to other rows of the stack could change them."""
    if not (backend.in_memory(values) and backend.in_memory(stack)):
        return values
    inside = 0 <= values.data_ptr() - stack.data_ptr() < stack.nbytes
    return values.clone() if inside and values.data_ptr() != target.data_ptr() else values
