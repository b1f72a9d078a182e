"""The launches of a lookup by one of rowmill's modules, for a prepared call."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from rowmill.kernels.jit.checks import Probe
from rowmill.kernels.jit.launch import Launch
from rowmill.nn.access import TableAccess, TableModule
from rowmill.ops import backend
from rowmill.ops.lookup import forward, inputs
from rowmill.ops.state import table

_SETTINGS = (
    *("_layout", "_remote", "_output_dtype", "_bits", "embedding_dim", "mode", "padding_idx"),
    *("max_norm", "include_last_offset"),
)


class LookupMemory(Protocol):
    probes: list[tuple[Probe, Any, Any]]

    def address(self, tensor: Tensor) -> int: ...

    def length(self, ids: Tensor, weights: Tensor | None = None) -> int: ...

    def table(self, words: Sequence[int]) -> int: ...

    def keep(self, thing: object) -> None: ...


def _is_plain(access: TableAccess) -> bool:
    weights = access.weights
    return (
        access.remote is None
        and access.key_maps is None
        and getattr(access.module, "max_norm", None) is None
        and all(type(w) is nn.Parameter and table.pending_decay(w) is None for w in weights)
        and all(backend.in_memory(w) and w.is_contiguous() for w in weights)
        and all(any(w is own for own in access.module.parameters()) for w in weights)
        and access.output_dtype == torch.float32
        and (access.bits > 0 or weights[0].dtype == torch.float32)
    )


def _watch(access: TableAccess, memory: LookupMemory) -> None:
    for module in access.module.modules():
        own = vars(module)
        memory.probes.append((Probe.LENGTH, own, None))
        items = [(own, name) for name in _SETTINGS if name in own]
        items += [(own[kind], name) for kind in ("_parameters", "_modules") for name in own[kind]]
        memory.probes += [(Probe.ITEM, holder, name) for holder, name in items]
        memory.keep([holder[name] for holder, name in items])
    for weight in access.weights:
        # Its class comes first, since a table with pending decay must not be asked for more.
        memory.probes += (Probe.TYPE, weight, None), (Probe.TENSOR, weight, None)
        if torch.is_grad_enabled():
            memory.probes.append((Probe.ATTRIBUTE, weight, "requires_grad"))


def module_launches(
    module: TableModule,
    memory: LookupMemory,
    result: Tensor,
    ids: Tensor,
    offsets: Tensor | None = None,
    factors: Tensor | None = None,
    features: Sequence[str] | None = None,
) -> Launch | None:
    """Return None for a lookup that needs Python, or a conversion of its input."""
    access = TableAccess(module)
    if features is not None or not isinstance(ids, Tensor) or not _is_plain(access):
        return None
    layout, weights = access.layout, access.weights
    if isinstance(module, nn.Embedding):
        try:
            ids = ids.view(-1, 1)
        except RuntimeError:
            return None
    batch = inputs.batch_size(layout, ids, offsets, factors)
    has_plain_factors = factors is None or (
        factors.dtype == torch.float32
        and factors.is_contiguous()
        and (offsets is not None or len(layout.features) == 1)
    )
    if not (has_plain_factors and forward.accepts(layout, weights, ids, offsets, factors, batch)):
        return None
    tidy = forward.normalise_input(layout, ids, offsets)
    if tidy[0] is not ids or tidy[1] is not offsets:
        return None
    decays = [None] * len(weights)
    plan = forward.LookupPlan(layout, weights, decays, *tidy, factors is not None, False, batch)
    memory.keep(plan)
    _watch(access, memory)
    launches = plan.launches(
        weights,
        decays,
        single=offsets is None and ids.numel() == plan.bags,
        ids=memory.address(ids),
        count=ids.numel(),
        offsets=0 if offsets is None else memory.address(offsets),
        factors=0 if factors is None else memory.address(factors),
        out=memory.address(result),
        id_count=None if offsets is None else memory.length(ids, factors),
    )
    return b"".join(launches)
