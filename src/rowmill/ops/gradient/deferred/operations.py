"""The operations on a deferred gradient that cost only its touched rows."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rowmill.ops import backend, internals
from rowmill.ops.gradient.deferred.tensor import (
    HANDLERS,
    DeferredGradient,
    GradientContents,
    membership,
)
from rowmill.ops.gradient.rows import RowGradient, TableSpec

aten = torch.ops.aten
Handler = Callable[..., object]
Transform = Callable[..., RowGradient | None]


def _handles(*operations: object) -> Callable[[Handler], Handler]:
    """A handler that returns NotImplemented leaves the operation to the dense fallback."""

    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(operations, handler))
        return handler

    return register


def _rows(value: object) -> RowGradient | None:
    if isinstance(value, DeferredGradient) and value._contents.dense is None:
        return value._contents.rows if value.is_floating_point() else None
    return None


def _number(value: object, like: TableSpec) -> float | None:
    """Return the operand as a number, if it would keep the gradient's shape and type."""
    if type(value) is Tensor and value.numel() == 1 and value.dim() <= 2 and not value.is_sparse:
        value = value.item() if value.dim() == 0 or value.dtype == like.dtype else None
    return value if isinstance(value, int | float) else None


def _transforms(
    new: Sequence[object], in_place: Sequence[object]
) -> Callable[[Transform], Transform]:
    """Register a function from rows to rows, or to None, for an operation's two forms."""

    def register(transform: Transform) -> Transform:
        def apply(
            gradient: DeferredGradient, *args: object, **kwargs: object
        ) -> RowGradient | None:
            rows = _rows(gradient)
            return None if rows is None else transform(rows, *args, **kwargs)

        @_handles(*new)
        def create(gradient: DeferredGradient, *args: object, **kwargs: object) -> object:
            rows = apply(gradient, *args, **kwargs)
            return NotImplemented if rows is None else gradient.derive(rows)

        @_handles(*in_place)
        def change(gradient: DeferredGradient, *args: object, **kwargs: object) -> object:
            if (rows := apply(gradient, *args, **kwargs)) is None:
                return NotImplemented
            gradient._contents.rows = rows
            return gradient

        return transform

    return register


@_handles(aten.alias.default, aten.detach.default)
def _alias(gradient: DeferredGradient) -> Tensor:
    with torch.inference_mode(gradient.is_inference()):  # a view shares its base's version
        return gradient.wrap(gradient._contents)


@_handles(aten.clone.default)
def _clone(gradient: DeferredGradient, memory_format: torch.memory_format | None = None) -> Tensor:
    contents = gradient._contents
    dense = None if contents.dense is None else contents.dense.clone()
    return gradient.derive(GradientContents(contents.rows, dense, contents.everywhere))


@_handles(aten._to_copy.default)
def _convert(
    gradient: DeferredGradient,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: object,
) -> object:
    rows, dtype = gradient.resolve(), dtype or gradient.dtype
    if not isinstance(rows, RowGradient) or not dtype.is_floating_point:
        return NotImplemented
    if device is not None and device.type == "meta":
        return torch.empty(gradient.shape, dtype=dtype, device=device)
    numbers, values = (part.to(device) for part in rows.coalesce())
    table = TableSpec(rows.table.shape, dtype, values.device)
    return gradient.derive(RowGradient.of_rows(table, numbers, values, rows.key_version))


@_handles(aten.zero_.default)
def _zero(gradient: DeferredGradient) -> Tensor:
    gradient._contents.clear()
    return gradient


@_transforms((aten.mul.Tensor, aten.mul.Scalar), ())
def _multiply(rows: RowGradient, other: object) -> RowGradient | None:
    return None if (factor := _number(other, rows.table)) is None else rows.times(factor)


@_handles(aten.mul_.Tensor, aten.mul_.Scalar)
def _scale(gradient: object, other: object) -> object:
    """Clipping does this, which leaves a member of a joined gradient what it is."""
    if not isinstance(gradient, DeferredGradient):
        return NotImplemented
    if (member := membership(gradient))[0] is not None:
        joined, number = member
        if (factor := _number(other, joined.tables.specs[number])) is not None:
            joined.scales[number] *= factor
            return gradient
    if (rows := _rows(gradient)) is None or (scaled := _multiply(rows, other)) is None:
        return NotImplemented
    gradient._contents.rows = scaled
    return gradient


@_transforms((aten.div.Tensor, aten.div.Scalar), (aten.div_.Tensor, aten.div_.Scalar))
def _divide(rows: RowGradient, other: object) -> RowGradient | None:
    return rows.times(1 / divisor) if (divisor := _number(other, rows.table)) else None


@_transforms((aten.neg.default,), (aten.neg_.default,))
def _negate(rows: RowGradient) -> RowGradient:
    return rows.times(-1)


def _map_values(rows: RowGradient, change: Callable[[Tensor], Tensor]) -> RowGradient:
    numbers, values = rows.coalesce()
    return RowGradient.of_rows(rows.table, numbers, change(values), rows.key_version)


@_transforms((aten.clamp.default,), (aten.clamp_.default,))
def _clamp(
    rows: RowGradient, min: float | None = None, max: float | None = None
) -> RowGradient | None:
    keeps_zero = (min is None or min <= 0) and (max is None or max >= 0)
    return _map_values(rows, lambda values: values.clamp_(min, max)) if keeps_zero else None


_transforms((aten.clamp_min.default,), (aten.clamp_min_.default,))(_clamp)
_transforms((aten.clamp_max.default,), (aten.clamp_max_.default,))(
    lambda rows, max: _clamp(rows, None, max)
)


@_transforms((aten.nan_to_num.default,), (aten.nan_to_num_.default,))
def _nan_to_num(rows: RowGradient, *args: float | None, **kwargs: float | None) -> RowGradient:
    return _map_values(rows, lambda values: values.nan_to_num_(*args, **kwargs))


def _addend(value: object, like: Tensor) -> RowGradient | None:
    """Return another gradient of the same table, if it touches only some rows."""
    if not isinstance(value, Tensor) or TableSpec.of(like) != (
        value.shape,
        value.dtype,
        value.device,
    ):
        return None
    if not like.is_floating_point():
        return None
    if isinstance(value, DeferredGradient):
        rows = value.resolve()
        return rows if isinstance(rows, RowGradient) else None
    return RowGradient.of_sparse(TableSpec.of(like), value.clone()) if value.is_sparse else None


@_handles(aten.add_.Tensor)
def _accumulate(target: Tensor, other: object, alpha: float = 1) -> object:
    rows = _addend(other, target) if target.dim() == 2 and not target.is_sparse else None
    if isinstance(target, DeferredGradient):
        contents = target._contents
        if rows is None:
            contents.everywhere = True
            return NotImplemented
        contents.rows = contents.rows.plus(rows.times(alpha))
        if contents.dense is not None:
            contents.dense.index_add_(0, *rows.coalesce(target.dtype), alpha=alpha)
        return target
    if rows is None:
        return NotImplemented
    return target.index_add_(0, *rows.coalesce(target.dtype), alpha=alpha)


@_handles(aten.add.Tensor)
def _add(left: DeferredGradient | Tensor, right: DeferredGradient, alpha: float = 1) -> object:
    like = left if isinstance(left, DeferredGradient) else right
    first, second = _addend(left, like), _addend(right, like)
    if first is None or second is None:
        return NotImplemented
    return like.derive(first.plus(second.times(alpha)))


@_handles(aten.sub_.Tensor)
def _take_away(target: Tensor, other: object, alpha: float = 1) -> object:
    return _accumulate(target, other, -alpha)


@_handles(aten.sub.Tensor)
def _subtract(left: DeferredGradient | Tensor, right: DeferredGradient, alpha: float = 1) -> object:
    return _add(left, right, -alpha)


@_handles(aten.linalg_vector_norm.default)
def _norm(
    gradient: DeferredGradient,
    ord: float = 2,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> object:
    whole = not dim or sorted(axis % 2 for axis in dim) == [0, 1]
    if ord <= 0 or keepdim or not whole:
        return NotImplemented
    joined, number = membership(gradient)
    if joined is not None and ord == 2 and (norm := joined.norm(number)) is not None:
        return torch.scalar_tensor(norm, dtype=dtype or gradient.dtype, device=backend.CPU)
    rows = _rows(gradient)
    if (ranks := gradient._contents.ranks) is not None:
        return ranks.norm(gradient.resolve(), ord).to(dtype or gradient.dtype)
    return NotImplemented if rows is None else rows.norm(ord).to(dtype or gradient.dtype)


@_handles(aten.isnan.default)
def _find_nans(gradient: DeferredGradient) -> object:
    """Anomaly detection asks this of every gradient. The usual answer is a mask with no rows."""
    rows = _rows(gradient)
    if rows is None or not torch.is_anomaly_enabled() or rows.first_nonfinite():
        return NotImplemented
    return gradient.wrap(RowGradient(rows.table._replace(dtype=torch.bool)))


@_handles(internals.private_operator("_is_any_true"))
def _is_any_true(mask: DeferredGradient) -> object:
    if mask._contents.dense is not None or mask._contents.rows.parts:
        return NotImplemented
    return torch.zeros((), dtype=torch.bool, device=mask.device)


@_handles(aten._to_sparse.sparse_dim)
def _to_sparse(gradient: Tensor, sparse_dim: int) -> object:
    rows = _rows(gradient)
    return NotImplemented if rows is None or sparse_dim != 1 else rows.to_sparse()


@_handles(internals.private_operator("_amp_foreach_non_finite_check_and_unscale_"))
def _unscale(gradients: list[Tensor], found: Tensor, inverse_scale: Tensor) -> None:
    """Serve `GradScaler.unscale_`, which sets `found` if any gradient has overflowed."""
    dense = []
    for gradient in gradients:
        if (rows := _rows(gradient)) is None:
            deferred = isinstance(gradient, DeferredGradient)
            dense.append(gradient._contents.dense if deferred else gradient)  # type: ignore[attr-defined]
            continue
        if rows.first_nonfinite():
            found.fill_(1)
        gradient.mul_(inverse_scale)
    if dense:
        internals.unscale_gradients(dense, found, inverse_scale)
    all_contents = (
        gradient._contents for gradient in gradients if isinstance(gradient, DeferredGradient)
    )
    if ranks := next((contents.ranks for contents in all_contents if contents.ranks), None):
        ranks.share_overflow(found)


@_handles(aten._foreach_zero_.default)
def _zero_all(tensors: list[Tensor]) -> None:
    if others := [tensor for tensor in tensors if type(tensor) is not DeferredGradient]:
        internals.zero_all(others)
    for tensor in tensors:
        if type(tensor) is DeferredGradient:
            _zero(tensor)
    internals.increment_versions(tensors)


def _one_by_one(single: Handler, returns: bool = False) -> Handler:
    def handler(tensors: list[Tensor], *args: object, **kwargs: object) -> object:
        results = [single(tensor, *args, **kwargs) for tensor in tensors]
        if returns:
            return results
        return internals.increment_versions(tensors)  # torch leaves that to a foreach kernel

    return handler


# What torch's clipping functions call under `foreach=True`.
HANDLERS[aten._foreach_mul_.Tensor] = HANDLERS[aten._foreach_mul_.Scalar] = _one_by_one(Tensor.mul_)
HANDLERS[aten._foreach_clamp_min_.Scalar] = _one_by_one(Tensor.clamp_min_)
HANDLERS[aten._foreach_clamp_max_.Scalar] = _one_by_one(Tensor.clamp_max_)
HANDLERS[aten._foreach_norm.Scalar] = _one_by_one(
    lambda tensor, ord=2, dtype=None: torch.linalg.vector_norm(tensor, ord, dtype=dtype), True
)
