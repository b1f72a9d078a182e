"""One table's rows of its stack's gradient: reading them, replacing them, and hooks on them."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from rowmill.ops import internals
from rowmill.ops.gradient.deferred import DeferredGradient
from rowmill.ops.gradient.delivery import GradientTarget
from rowmill.ops.gradient.rows import RowGradient, TableSpec


class _SparseRows(Tensor):
    """A COO tensor has no views, so this copy of some rows writes any change back."""

    _weight: Tensor
    _span: slice

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., object], types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> object:
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0]
        copies = [leaf for leaf in internals.tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
        with internals.ignoring_subclasses():
            versions = list(map(internals.version, copies))
            result = func(*args, **kwargs or {})
            for own, before in zip(copies, versions, strict=True):
                if internals.version(own) != before or func.__name__ == "__set__":
                    own._weight.grad = with_rows(own._weight, own._weight.grad, own._span, own._new)
        return result

    def _new(self, _: Tensor) -> Tensor:
        return self


def rows_of(weight: Tensor, whole: Tensor, span: slice) -> Tensor:
    if not whole.is_sparse:
        return whole[span]
    rows = internals.make_subclass(
        _SparseRows, whole.narrow_copy(0, span.start, span.stop - span.start)
    )
    rows._weight, rows._span = weight, span
    return rows


def register_hook(
    weight: Tensor, span: slice, hook: Callable[[Tensor], Tensor | None]
) -> RemovableHandle:
    owner = weakref.ref(weight)

    def replaced(own: Tensor) -> Tensor:
        return own if (result := hook(own)) is None else result

    return weight.register_hook(
        lambda whole: None if whole is None else with_rows(owner(), whole, span, replaced)
    )


def with_rows(
    weight: Any, whole: Tensor | None, span: slice, change: Callable[[Tensor], Tensor | None]
) -> Tensor:
    """Return a stack's gradient with other values for some rows, or none.

    Sparse ones stay sparse.
    """
    spec = TableSpec.of(weight)
    found: RowGradient | Tensor = RowGradient(spec) if whole is None else whole
    if isinstance(whole, DeferredGradient):
        found = whole.resolve()
    elif whole is not None and whole.is_sparse:
        found = RowGradient.of_sparse(spec, whole)
    if isinstance(found, Tensor):
        found = found.clone()
        new = change(found[span].clone())
        found[span] = 0 if new is None else new.to_dense()
        return found
    numbers, values = found.coalesce(spec.dtype)
    inside = (numbers >= span.start) & (numbers < span.stop)
    own = values.new_zeros(span.stop - span.start, spec.shape[1])
    own[numbers[inside] - span.start] = values[inside]
    parts = [(numbers[~inside], values[~inside])]
    if (new := change(own)) is not None:
        if (new := new.to_dense()).shape != own.shape:
            raise ValueError(f"the gradient must be {list(own.shape)}, not {list(new.shape)}")
        touched = (
            (new != 0).any(1).index_fill_(0, numbers[inside] - span.start, True).nonzero()[:, 0]
        )
        parts.append((touched + span.start, new[touched].detach()))
    numbers, values = (torch.cat(column) for column in zip(*parts, strict=True))
    return GradientTarget(weight, spec, None, sparse=True).deliver_rows(numbers, values)
