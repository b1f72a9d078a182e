"""Many tables behind one call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from rowmill.kernels.keys.index import PADDING
from rowmill.nn import batches, drawing, interception
from rowmill.nn.base import output_dtype_after
from rowmill.nn.handle import TableHandle
from rowmill.nn.key_maps import KeyMaps
from rowmill.nn.selection import select
from rowmill.nn.stacks import StackedTables, _Stack
from rowmill.nn.table import Table
from rowmill.nn.table_weight import table_weight
from rowmill.ops import internals
from rowmill.ops.layout import Feature, Layout, Options
from rowmill.ops.lookup.dispatch import lookup
from rowmill.ops.state.table import state_of


def _place(tables: Mapping[str, Table]) -> tuple[list[Feature], list[Table]]:
    """Give each table its stack and first row. Returns the features, and a table of each stack."""
    features: list[Feature] = []
    stacks: dict[tuple[int, bool, bool], tuple[int, int, Table]] = {}
    for name, table in tables.items():
        if not isinstance(name, str) or not isinstance(table, Table):
            raise TypeError(f"tables must map names to rm.Table, not {name!r} to {table!r}")
        kind = (table.dim, table.freeze, table.pooling == "max")
        stack, base, _ = stacks.get(kind, (len(stacks), 0, table))
        stacks[kind] = stack, base + table.rows, table
        keyed = table.keys is not None
        padding = PADDING if keyed and table.padding_idx is not None else table.padding_idx
        place = Feature(
            name, name, stack, base, table.rows, table.dim, table.pooling, padding, keyed
        )
        features += [place._replace(name=feature) for feature in table.features or (name,)]
    return features, [table for _, _, table in stacks.values()]


def _check_one_column(ids: Tensor) -> None:
    if ids.dim() == 2 and ids.shape[1] != 1:
        raise ValueError(f"without offsets, ids must be [batch, 1], not {list(ids.shape)}")


class Tables(torch.nn.Module):
    """This pools the features of named tables, side by side as [batch, sum of widths].

    `features` gives their order. The input is one of:

    - `ids` [batch, features], with one id for each feature, and optional `weights` alike;
    - flat `ids`, feature by feature, with features * batch + 1 `offsets` and optional `weights`;
    - a dict from feature to ids, [batch] or [batch, length], or to (ids, offsets[, weights]) with
      batch + 1 offsets;
    - TorchRec's `KeyedJaggedTensor`.

    With `features=[...]`, only those are looked up, and the input and output have that order.

    Gradients are sparse. Tables of one width share a parameter, so that the cost in Python does not
    grow with their number; `state_dict` has an entry "<table>.weight" for each, and for raw keys
    also "<table>.keys", "<table>.seed" and, with a `min_count`, "<table>.waiting". Those names are
    also attributes, as in `tables.user.weight`, unless a module already has one of the table's.

    Args:
        tables: an `rm.Table` for each name, in the order of the output.
        dtype: the floating-point type of the rows.
        device: where the rows are made. On "meta" they take no memory until they are loaded.
    """

    key_maps: KeyMaps | None
    _stacked: list[StackedTables]
    _remote: Any = None  # answers lookups once `rm.distribute` has spread the rows over ranks
    _output_dtype: torch.dtype | None = None  # of quantised tables' lookups, unless that is float32

    def __init__(
        self,
        tables: Mapping[str, Table],
        dtype: torch.dtype = torch.float32,
        device: torch.types.Device = None,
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
        self._attach()
        self._initialise(origins)
        self._untouched = [internals.version(weight) for weight in self._weights() if meta]

    def _attach(self) -> None:
        """Derive what is never pickled, after any change of the stacks, tables or keys."""
        modules: list[Any] = list(self.stacks)
        stacked = vars(self).setdefault("_stacked", [StackedTables(module) for module in modules])
        places = sorted(self._tables.values(), key=lambda place: place.base)
        for number, stack in enumerate(stacked):
            stack.places = {place.table: place for place in places if place.stack == number}
            stack.bits, stack.origins = self._layout.options.bits, self._origins
            stack.distributed = self._remote is not None
            if not stack.distributed:
                state_of(stack.weight).stack = self._layout.stacks[number]
        if self.key_maps is not None:
            self.key_maps.attach(modules)
        if "_handles" not in vars(self):
            self._handles: dict[str, TableHandle] = {}
            for name, place in self._tables.items():
                if not hasattr(self, name):
                    self._handles[name] = vars(self)[name] = TableHandle(name, stacked[place.stack])
        self._refresh_handles()

    def _refresh_handles(self) -> None:
        for handle in self._handles.values():
            handle.attach(self.key_maps)

    def _stack_of(self, name: str) -> StackedTables:
        if name not in self._tables:
            raise ValueError(f"there is no table {name!r}; there are {list(self._tables)}")
        return self._stacked[self._tables[name].stack]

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
            drawing.fill(self._stack_of(name).rows(name), table, origins[name])

    def reset_parameters(self) -> None:
        """Draw every table afresh, pretrained and frozen ones too, and forget all raw keys."""
        if self._remote is not None:
            raise RuntimeError("reset the parameters before rm.distribute")
        self._initialise(dict(zip(self._tables, drawing.new_seeds(len(self._tables)), strict=True)))
        if self.key_maps is not None:
            self.key_maps.clear(self._weights()[0].is_meta)

    @property
    def features(self) -> list[str]:
        """Return the names of the features: tables in order, and each table's features in order."""
        return list(self._names)

    def _weights(self) -> list[Tensor]:
        stacks: Any = self._modules["stacks"]
        return [stack._parameters["weight"] for stack in stacks._modules.values()]

    def weight(self, name: str) -> Tensor:
        """Return a live [rows, dim] view of a table, which also serves names that are no
        attributes.
        """
        stack = self._stack_of(name)
        if torch.compiler.is_compiling() or internals.is_transformed():
            return stack.weight[stack.span(name)]
        return table_weight(stack, name, lasting=False)

    def forward(
        self,
        ids: Any,
        offsets: Tensor | None = None,
        weights: Tensor | None = None,
        features: Sequence[str] | None = None,
    ) -> Tensor:
        if interception.is_active():
            if hasattr(ids, "weights_or_none") and offsets is weights is features is None:
                ids, offsets, weights = batches.flatten(ids, self._names)
            return interception.look_up(self, ids, offsets, weights, features)
        selection = None if features is None else select(self._layout, features)
        if not isinstance(ids, Tensor):
            if offsets is not None or weights is not None:
                raise TypeError(
                    f"with offsets or weights, ids must be a tensor, not {type(ids).__name__}"
                )
            if selection is None:
                ids, offsets, weights = batches.flatten(ids, self._names)
        elif offsets is None and len(self._names if selection is None else selection.names) == 1:
            _check_one_column(ids)
        layout, stacks = self._layout, self._weights()
        front: Any = self._remote or self._modules["key_maps"]
        if selection is not None:
            ids, offsets, weights = selection.flatten(ids, offsets, weights)
            if self._remote is None:
                layout, stacks = selection.layout, [stacks[number] for number in selection.stacks]
            else:
                ids, offsets, weights = selection.widen(ids, offsets, weights)
        compiling = torch.compiler.is_compiling()
        if not compiling and internals.is_tracing() and torch.onnx.is_in_onnx_export():
            # That exporter knows only the tensors of the `state_dict`. Others must be constants.
            stacks = [stack.data for stack in stacks]
        if front is None:
            call = lookup
        elif compiling and not internals.is_exporting():
            call = torch.compiler.disable(front.lookup)
        else:
            call = front.lookup
        out = call(layout, stacks, ids, offsets, weights, self.training)
        if selection is not None:
            out = selection.arrange(out, selection.ordered if self._remote is None else self._names)
        return out if self._output_dtype is None else out.to(self._output_dtype)

    def split(self, out: Tensor, features: Sequence[str] | None = None) -> dict[str, Tensor]:
        """Return views of an output, by feature.

        `features` are those of the lookup, if it had any.
        """
        selection = select(self._layout, self._names if features is None else features)
        if out.dim() == 0 or out.shape[-1] != selection.layout.width:
            width = selection.layout.width
            raise ValueError(f"the output must be {width} wide, not {list(out.shape)}")
        widths = [selection.widths[name] for name in selection.names]
        return dict(zip(selection.names, out.split(widths, -1), strict=True))

    def _save_to_state_dict(
        self, destination: dict[str, Tensor], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        entries = [stack.entries(keep_vars) for stack in self._stacked]
        for name, table in self._tables.items():
            destination[f"{prefix}{name}.weight"] = entries[table.stack][name]
        for name, values in self.key_maps.entries().items() if self.key_maps is not None else ():
            destination[prefix + name] = values

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        metadata: dict[str, bool],
        strict: bool,
        *reports: list[str],
    ) -> None:
        missing, unexpected, errors = reports
        weights = {f"{prefix}{name}.weight": name for name in self._tables}
        maps = {prefix + name: name for name in self.key_maps.views()} if self.key_maps else {}
        known, reported = weights | maps, len(unexpected)
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, *reports)
        unexpected[reported:] = [key for key in unexpected[reported:] if key not in known]
        inner = (f"{prefix}stacks.", f"{prefix}key_maps.")
        for key in (key for key in state_dict if key.startswith(inner) and key not in known):
            if not self._is_own(state_dict[key]):  # torch.distributed.checkpoint adds those
                unexpected.append(key)
        missing += [key for key in known if key not in state_dict]
        if fault := self._fault_in(state_dict, prefix):
            errors.append(fault)
            return
        given = {name: state_dict[key] for key, name in weights.items() if key in state_dict}
        for stack in self._stacked:
            stack.load(given, assign=metadata.get("assign_to_params_buffers", False))
        if self.key_maps is not None and (found := maps.keys() & state_dict.keys()):
            self.key_maps.load_entries({maps[key]: state_dict[key] for key in found})
        self._refresh_handles()

    def _is_own(self, values: object) -> bool:
        own = (*self.parameters(), *self.buffers())
        return isinstance(values, Tensor) and any(values.is_set_to(tensor) for tensor in own)

    def _fault_in(self, state_dict: Mapping[str, Tensor], prefix: str) -> str | None:
        for name, table in self._tables.items():
            keys, rows = f"{prefix}{name}.keys", f"{prefix}{name}.weight"
            if table.allows_absent and (keys in state_dict) != (rows in state_dict):
                return f"{keys} and {rows} mean nothing apart; load both or neither"
            if rows not in state_dict:
                continue
            values, own = state_dict[rows], self._stack_of(name).weight
            if not isinstance(values, Tensor) or values.shape != (table.rows, own.shape[1]):
                found = list(getattr(values, "shape", ()))
                return (
                    f"size mismatch for table {name!r}: {found}, not {[table.rows, own.shape[1]]}"
                )
            if values.is_floating_point() != own.is_floating_point():
                return f"table {name!r} is {own.dtype}, and cannot load {values.dtype}"
        return None if self.key_maps is None else self.key_maps.fault_in(state_dict, prefix)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self._layout.options.bits:
            self._output_dtype = output_dtype_after(fn, self._output_dtype)
        super()._apply(fn, recurse)
        self._refresh_handles()
        return self

    def __getstate__(self) -> dict[str, Any]:
        derived = ("_stacked", "_handles")
        return {
            name: value
            for name, value in super().__getstate__().items()
            if name not in derived and not isinstance(value, TableHandle)
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._attach()
        if self.key_maps is not None:
            self.key_maps.note_load()

    def __repr__(self) -> str:
        bits = self._layout.options.bits
        lines = []
        for name, table in self._tables.items():
            facts = [f"{table.rows} x {table.width}", table.pooling]
            if table.allows_absent:
                facts.append("raw keys")
            if bits:
                facts.append(f"{bits} bits")
            lines.append(f"  ({name}): {', '.join(facts)}")
        return "\n".join([f"{type(self).__name__}(", *lines, ")"])
