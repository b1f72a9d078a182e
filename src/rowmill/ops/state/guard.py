"""The classes that a weight and its aliases have while decay is pending.

They let metadata through. Anything else first has the decay settled, which gives every tensor its
ordinary class back, and then runs as usual. So no reader or writer meets a stale row.
"""

import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, SupportsIndex

import torch
from torch import Tensor
from torch.nn import Parameter

from rowmill.ops import internals
from rowmill.ops.state import tripwire

OWNER = "_rowmill_state"  # the attribute of a guarded tensor that names its `DecayOwner`


class DecayOwner(Protocol):
    def settle(self) -> None: ...

    def follow(self, alias: Tensor) -> None: ...


_ATTRIBUTES = """
    shape dtype device layout ndim itemsize nbytes is_cpu is_cuda is_meta is_mps is_xpu is_sparse
    is_sparse_csr is_nested is_quantized is_mkldnn"""
_METHODS = """
    dim ndimension size stride numel nelement element_size storage_offset get_device __len__
    is_contiguous is_floating_point is_complex is_inference is_shared is_neg is_conj is_pinned
    new_empty new_zeros new_ones new_full"""
_AUTOGRAD = "grad grad_fn requires_grad is_leaf retains_grad output_nr _version _backward_hooks"

# What tells of a tensor's form, and reads none of its values.
DESCRIBING: frozenset[object] = frozenset(
    [getattr(Tensor, name).__get__ for name in _ATTRIBUTES.split()]
    + [getattr(Tensor, name) for name in _METHODS.split()]
    + [torch.numel, torch.is_floating_point, torch.is_complex, torch.zeros_like, torch.ones_like]
)
DIFFERENTIATING = (torch.autograd.grad, torch.autograd.backward)
_VALUELESS = DESCRIBING | {
    *(getattr(Tensor, name).__get__ for name in _AUTOGRAD.split()),
    *(getattr(Tensor, name).__set__ for name in ("grad", "requires_grad")),
    *(Tensor.requires_grad_, Tensor.register_hook, Tensor.register_post_accumulate_grad_hook),
    torch.empty_like,
}


def settle_among(tensors: Iterable[object]) -> list[DecayOwner]:
    """Settle those that are guarded, and return their owners."""
    owners = [vars(tensor).get(OWNER) for tensor in tensors if isinstance(tensor, _Decaying)]
    for owner in filter(None, owners):
        owner.settle()
    return list(filter(None, owners))


def plain_tensors(result: object) -> list[Tensor]:
    """Return the plain tensors that an operation has returned."""
    parts = result if isinstance(result, tuple) else [result]
    return [part for part in parts if type(part) is Tensor]


def _settle_and_call(
    func: Callable[..., object], args: Iterable[object], kwargs: dict[str, object]
) -> object:
    owners = settle_among(internals.tree_leaves((args, kwargs)))
    result = func(*args, **kwargs)
    for owner, alias in itertools.product(owners, plain_tensors(result)):
        owner.follow(alias)
    return result


def _as_edge(weight: Tensor) -> torch.autograd.graph.GradientEdge:
    with internals.ignoring_subclasses(), internals.ignoring_spare_key():
        return torch.autograd.graph.get_gradient_edge(weight)


class _Decaying(Tensor):
    @classmethod
    def __torch_function__(
        cls, func: Callable[..., object], types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        if func in _VALUELESS:
            with internals.ignoring_subclasses():
                return func(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(_settle_and_call)(func, args, kwargs)
        if internals.is_compiler_at_work():  # it inspects a tensor, whose class must then stay
            tripwire.install_by_name()
            with internals.ignoring_subclasses(), internals.ignoring_spare_key():
                return func(*args, **kwargs)
        if func in DIFFERENTIATING and not kwargs.get("materialize_grads"):
            args, kwargs = internals.tree_map_only(DecayingParameter, _as_edge, (args, kwargs))
        return _settle_and_call(func, args, kwargs)

    # These look at the class before they call anything that would settle it.

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        settle_among([self])
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        settle_among([self])
        return self.__reduce_ex__(protocol)


def is_becoming_parameter() -> bool:
    """Return whether the `detach` that asks was called by `Parameter(tensor)`.

    That insists on getting the tensor's own class back, and takes the result for the parameter.
    """
    return sys._getframe(2).f_code is Parameter.__new__.__code__


class DecayingTensor(_Decaying):
    """This is an alias of a weight, such as an entry of a `state_dict`."""


class DecayingParameter(_Decaying, Parameter):
    def detach(self) -> Tensor:
        result = super().detach()
        return Parameter(result, self.requires_grad) if is_becoming_parameter() else result


GUARDED: dict[type, type] = {Tensor: DecayingTensor, Parameter: DecayingParameter}
ORDINARY = {guarded: ordinary for ordinary, guarded in GUARDED.items()}
