"""Made-up results of lookups. A real one might admit keys, limit norms or talk to other ranks."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rowmill.nn.access import TableAccess, TableModule
from rowmill.nn.interception import own_forward
from rowmill.nn.selection import select
from rowmill.nn.tables import Tables
from rowmill.ops.lookup import inputs

TORCH_LOOKUPS = (functional.embedding, functional.embedding_bag)


class Outline(NamedTuple):
    """The form of a lookup's result. The lengths of the `sizing` inputs decide its batch size."""

    shape: Sequence[int]
    dtype: torch.dtype
    sizing: list[Any]

    def example(self) -> Tensor:
        """Whether the tables are frozen is left to each backward pass."""
        values = torch.randn(self.shape, dtype=self.dtype, device="cpu", requires_grad=True)
        return values.clone()


def by_name(function: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def sizing_inputs(ids: Any, offsets: Any) -> list[Any]:
    """Flat ids are as long as they happen to be, so with offsets only those tell the batch size."""
    if not isinstance(ids, Mapping):
        return [ids if offsets is None else offsets]
    parts = [given if isinstance(given, tuple | list) else (given, None) for given in ids.values()]
    return [part[0] if part[1] is None else part[1] for part in parts]


def _rows(given: dict[str, Any], width: int, dtype: torch.dtype, closed: bool) -> Outline:
    ids, offsets = given["input"], given.get("offsets")
    inputs.check_integers("ids", ids)
    if "offsets" not in given:
        shape = ids.shape
    else:
        shape = (ids.shape[0] if offsets is None else offsets.shape[0] - int(closed),)
    return Outline((*shape, width), dtype, sizing_inputs(ids, offsets))


def outline_of_module(module: TableModule, args: Any) -> Outline:
    given, access = by_name(own_forward(module), args, {}), TableAccess(module)
    if not isinstance(module, Tables):
        closed = getattr(module, "include_last_offset", False)
        return _rows(given, access.layout.width, access.output_dtype, closed)
    ids, offsets, features = given["ids"], given["offsets"], given["features"]
    chosen = select(access.layout, module.features if features is None else features)
    if isinstance(ids, Mapping):  # whatever is wrong with it, the real lookup says so
        first = ids[chosen.names[0]]
        first, bounds = first[:2] if isinstance(first, tuple | list) else (first, None)
        batch = first.shape[0] if bounds is None else bounds.shape[0] - 1
    else:
        batch = inputs.batch_size(chosen.layout, *chosen.flatten(ids, offsets, given["weights"]))
    return Outline((batch, chosen.layout.width), access.output_dtype, sizing_inputs(ids, offsets))


def outline_of_function(function: Callable[..., Tensor], args: Any, kwargs: Any) -> Outline:
    given = by_name(function, args, kwargs)
    weight, closed = given["weight"], given.get("include_last_offset", False)
    return _rows(given, weight.shape[1], weight.dtype, closed)
