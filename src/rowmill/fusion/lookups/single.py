"""The recorded lookups that can be joined: torch's two functions, and rowmill's two modules."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rowmill.fusion.calls import RecordedCall, Traced
from rowmill.fusion.imitation import by_name
from rowmill.kernels.jit import memory
from rowmill.kernels.jit.checks import Probe
from rowmill.nn.access import TableAccess
from rowmill.nn.embedding import Embedding, EmbeddingBag
from rowmill.nn.interception import own_forward
from rowmill.ops import backend
from rowmill.ops.layout import Layout, Options, single_table

Probes = list[tuple[Probe, object, object]]

_MODULE_SETTINGS = (
    *("_parameters", "_remote", "_bits", "_output_dtype", "embedding_dim", "padding_idx", "sparse"),
    *("max_norm", "scale_grad_by_freq", "mode", "include_last_offset", "training"),
)


@functools.lru_cache(maxsize=4096)
def _use_huge_pages(address: int, size: int) -> None:
    """Ask once for each table, as `rm.convert` does for its own. Asking takes a while."""
    memory.use_huge_pages(address, size, populated=True)


class FunctionLookup:
    """Torch's `embedding` or `embedding_bag`, with all arguments but the ids and offsets."""

    def __init__(
        self, function: Callable[..., Tensor], weight: Tensor, options: dict[str, Any]
    ) -> None:
        self._function, self.weight, self._options = function, weight, options
        if backend.in_memory(weight) and weight.is_contiguous():
            _use_huge_pages(weight.data_ptr(), weight.nbytes)
        self.pools = function is functional.embedding_bag
        self.limits_norms = options["max_norm"] is not None
        self.identity: Hashable = function, id(weight), *options.items()

    def __call__(self, ids: Tensor, *offsets: Tensor) -> Tensor:
        return self._function(ids, self.weight, *offsets, **self._options)

    def layout(self) -> Layout | None:
        """Return the layout of the lookup as it is now, or None if it must be made by itself."""
        given = self._options
        if given["max_norm"] is not None or self.weight.dim() != 2:
            return None
        options = Options(
            sparse=given["sparse"],
            closed=given.get("include_last_offset", True),
            reads_padding=not self.pools,
            by_frequency=given["scale_grad_by_freq"],
        )
        kind, mode = ("EmbeddingBag", given["mode"]) if self.pools else ("Embedding", "sum")
        return single_table(kind, *self.weight.shape, mode, given["padding_idx"], options)

    def watch(self, probes: Probes, found: list[object]) -> None:
        """Nothing but the weight can change."""


class ModuleLookup:
    """A call of `rm.Embedding` or `rm.EmbeddingBag`, whose settings may change at any time."""

    def __init__(self, module: Embedding | EmbeddingBag) -> None:
        self._module, self._access = module, TableAccess(module)
        self._forward = own_forward(module)
        self.pools = isinstance(module, EmbeddingBag)
        self.limits_norms = module.max_norm is not None
        self.identity: Hashable = id(module)

    def __call__(self, ids: Tensor, *offsets: Tensor) -> Tensor:
        return self._forward(ids, *offsets)

    @property
    def weight(self) -> Tensor:
        return self._access.weights[0]

    def layout(self) -> Layout | None:
        module, access = self._module, self._access
        if "weight" not in vars(module)["_parameters"] or access.remote is not None:
            return None
        if module.max_norm is not None or access.output_dtype != torch.float32:
            return None
        if access.bits and module.training and torch.is_grad_enabled():
            return None  # the module refuses to be trained
        return access.layout

    def watch(self, probes: Probes, found: list[object]) -> None:
        """Add probes of all that `layout` and `weight` read, and the objects that they find."""
        attributes = vars(self._module)
        items = [(attributes, name) for name in _MODULE_SETTINGS if name in attributes]
        items.append((attributes["_parameters"], "weight"))
        probes.append((Probe.LENGTH, attributes, None))  # the others have their class's defaults
        probes += [(Probe.ITEM, holder, name) for holder, name in items]
        found += [holder[name] for holder, name in items]


SingleLookup = FunctionLookup | ModuleLookup


class RecordedLookup(NamedTuple):
    call: RecordedCall
    single: SingleLookup
    ids: Traced
    offsets: Traced | None
    is_weighted: bool


def read_lookup(call: RecordedCall) -> RecordedLookup | None:
    """Return what a call looks up, unless it is of a kind that is never joined."""
    function: object = call.function
    single: SingleLookup
    if isinstance(function, Embedding | EmbeddingBag):
        given, single = by_name(own_forward(function), *call.arguments), ModuleLookup(function)
    elif function is functional.embedding or function is functional.embedding_bag:
        given = by_name(function, *call.arguments)
        tensors = ("input", "weight", "offsets", "per_sample_weights")
        options = {name: value for name, value in given.items() if name not in tensors}
        weight = given["weight"].outside
        if weight is None or any(isinstance(value, Traced) for value in options.values()):
            return None
        single = FunctionLookup(function, weight, options)
    else:
        return None
    is_weighted = given.get("per_sample_weights") is not None
    return RecordedLookup(call, single, given["input"], given.get("offsets"), is_weighted)
