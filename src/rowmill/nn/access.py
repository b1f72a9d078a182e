"""What other packages may know of a module with tables. It is the same for every such module."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rowmill.nn import drawing
from rowmill.nn.embedding import Embedding, EmbeddingBag
from rowmill.nn.key_maps import KeyMaps
from rowmill.nn.tables import Tables
from rowmill.ops import internals
from rowmill.ops.layout import Feature, Layout
from rowmill.ops.lookup.flat import tables_of

TableModule = Tables | Embedding | EmbeddingBag


class TableAccess:
    def __init__(self, module: TableModule) -> None:
        self.module = module

    @property
    def weights(self) -> list[Tensor]:
        """Return the weight of each stack."""
        module = self.module
        return module._weights() if isinstance(module, Tables) else [module._table_weight()]

    @property
    def layout(self) -> Layout:
        """Return the layout of the module's lookups, which is that of the whole tables if they are
        sharded.
        """
        module = self.module
        if isinstance(module, Tables):
            return module._layout
        if isinstance(module, EmbeddingBag):
            return module._layout(self.weights[0], module.mode, module.include_last_offset)
        return module._layout(self.weights[0], None, True)

    @property
    def tables(self) -> list[Feature]:
        """Return each table as its first feature, in the order of their ids."""
        return tables_of(self.layout).features

    @property
    def bits(self) -> int:
        """Return the bits of a number in quantised rows, or 0 for floats."""
        return self.layout.options.bits

    @property
    def output_dtype(self) -> torch.dtype:
        return self.module._output_dtype or (torch.float32 if self.bits else self.weights[0].dtype)

    @property
    def key_maps(self) -> KeyMaps | None:
        return self.module.key_maps if isinstance(self.module, Tables) else None

    @property
    def remote(self) -> Any:
        """Return what answers the module's lookups once it is distributed, or None."""
        return self.module._remote

    def connect(self, remote: Any) -> None:
        self.module._remote = remote
        if isinstance(self.module, Tables):
            self.module._attach()

    def was_written_on_meta(self) -> bool:
        """Return whether values were given to tables that had no memory to keep them in."""
        if not isinstance(self.module, Tables):
            return False
        versions = [internals.version(weight) for weight in self.weights if weight.is_meta]
        return bool(versions) and versions != self.module._untouched

    def origins(self) -> Sequence[Tensor | int]:
        """Return the values or the seed that each table on the meta device is to start from."""
        if isinstance(self.module, Tables):
            return list(self.module._origins.values())
        return drawing.new_seeds(1)

    def hold(self, tables: Sequence[Feature], key_maps: KeyMaps | None) -> None:
        """Note that the weights now have just these rows of each table, with these keys."""
        if isinstance(module := self.module, Tables):
            module._tables, module._origins = {table.table: table for table in tables}, {}
            module.key_maps = key_maps
            for stack in module._stacked:
                stack.module.num_embeddings = len(stack.weight)
            module._attach()


def table_modules(model: torch.nn.Module) -> Iterator[tuple[str, TableAccess]]:
    """Return rowmill's modules in a model, with their names."""
    for name, module in model.named_modules():
        if isinstance(module, TableModule):
            yield name, TableAccess(module)
