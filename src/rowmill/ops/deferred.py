"""The tensor that `weight.grad` is while a rowmill optimizer owns a sparse table.

To torch it is an ordinary dense gradient. Accumulating, scaling, clipping and clearing it cost only
the touched rows. Any other operation runs on a dense copy, which it keeps from then on if the
operation writes to it or returns a view.
"""

import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rowmill.ops import backend
from rowmill.ops.gradient import RowGradient, Table

aten = torch.ops.aten
_DETACH, _inferring = aten.detach.default, torch.is_inference_mode_enabled


class _Cell:
    """The value that a gradient and its detached aliases share."""

    __slots__ = ("dense", "everywhere", "rows", "whole_norm")

    def __init__(self, rows: RowGradient, dense: Tensor | None = None, everywhere: bool = False):
        self.rows = rows
        self.dense = dense  # once set it holds the values, and `rows` only which were looked up
        self.everywhere = everywhere  # a dense gradient was added, and that touches every row
        # For one rank's rows of a table: gives the norm over all ranks, for an order.
        self.whole_norm: Callable[[RowGradient | Tensor, float], Tensor] | None = None

    @backend.never_compiled
    def expanded(self, keep: bool) -> Tensor:
        if self.dense is not None:
            return self.dense
        with torch.inference_mode(False):
            dense = self.rows.to_dense()
        if keep:
            self.dense = dense
        return dense

    def clear(self) -> None:
        self.rows, self.everywhere = RowGradient(self.rows.table), False
        if self.dense is None:
            return
        # The dense copy goes, unless a view that was handed out still has to follow the gradient.
        memory, offset = weakref.ref(self.dense.untyped_storage()), self.dense.storage_offset()
        self.dense = None
        if (shared := memory()) is not None:
            shape, dtype, device = self.rows.table
            with torch.inference_mode(False):
                dense = torch.empty(0, dtype=dtype, device=device)
                self.dense = dense.set_(shared, offset, shape, (shape[1], 1)).zero_()


class DeferredGradient(Tensor):
    _cell: _Cell
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def wrap(value: RowGradient | _Cell) -> "DeferredGradient":
        cell = value if isinstance(value, _Cell) else _Cell(value)
        shape, dtype, device = cell.rows.table
        result = Tensor._make_wrapper_subclass(DeferredGradient, shape, dtype=dtype, device=device)
        result._cell = cell
        return result

    def resolve(self) -> RowGradient | Tensor:
        """What an optimizer is to apply: some rows, or a dense tensor that touches all."""
        cell = self._cell
        if cell.dense is None:
            return cell.rows
        if cell.everywhere:
            return cell.dense
        # Having been looked at densely must not change which rows decay or count as seen.
        touched = (cell.dense != 0).any(1).index_fill_(0, cell.rows.coalesce().numbers, True)
        numbers = touched.nonzero()[:, 0]
        return RowGradient.of_rows(cell.rows.table, numbers, cell.dense[numbers])

    @classmethod
    @backend.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is _DETACH and not _inferring():  # autograd does this to all that it stores
            return cls.wrap(args[0]._cell)
        kwargs = kwargs or {}
        handler = _HANDLERS.get(func)
        result = NotImplemented if handler is None else handler(*args, **kwargs)
        return _run_densely(func, args, kwargs) if result is NotImplemented else result

    # These do not go through the dispatcher, and would find no memory behind the tensor.

    @property
    def data(self) -> Tensor:
        return self.wrap(self._cell)

    @data.setter
    def data(self, new: Tensor) -> None:
        if not isinstance(new, DeferredGradient):
            if new.dim() != 2:
                raise ValueError(f"a table's gradient must be [rows, dim], not {list(new.shape)}")
            table, new = Table.of(new), new.detach()
            if new.layout is torch.strided:
                new = self.wrap(_Cell(RowGradient(table), new.contiguous(), everywhere=True))
            else:
                new = self.wrap(RowGradient.of_sparse(table, new.clone()))
        torch._C.TensorBase.data.__set__(self, new)  # type: ignore[attr-defined]
        self._cell = new._cell

    def numpy(self, *, force: bool = False) -> Any:
        return self._cell.expanded(keep=True).numpy(force=force)

    def tolist(self) -> Any:
        return self._cell.expanded(keep=False).tolist()

    def data_ptr(self) -> int:
        return self._cell.expanded(keep=True).data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._cell.expanded(keep=True).untyped_storage()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._cell.expanded(keep=True).__dlpack__(*args, **kwargs)

    def to_dense(self, dtype: Any = None, *, masked_grad: Any = None) -> Tensor:
        return self._cell.expanded(keep=False).to(dtype or self.dtype)

    def _snapshot(self) -> Tensor:
        value = self.resolve()
        return value.to_sparse() if isinstance(value, RowGradient) else value

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.copy(self._snapshot()).__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"DeferredGradient({self._snapshot()!r})"


def _run_densely(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run any operation on dense values, keeping those that it may write to or return a view of."""
    if torch.Tag.inplace_view in func.tags and isinstance(args[0], DeferredGradient):
        raise RuntimeError(f"a deferred gradient keeps its shape and memory, so not {func}")
    wrappers: dict[int, Tensor] = {}
    written: list[tuple[_Cell, Tensor]] = []

    def unwrap(value: Any, argument: Any) -> Any:
        def expand(gradient: DeferredGradient) -> Tensor:
            dense = gradient._cell.expanded(keep=argument.alias_info is not None)
            if argument.is_write:
                dense = dense.detach()  # which `out=` may resize
                wrappers[id(dense)] = gradient
                written.append((gradient._cell, dense))
            return dense

        return tree_map_only(DeferredGradient, expand, value)

    schema = func._schema.arguments
    named = {argument.name: argument for argument in schema}
    args = tuple(unwrap(value, argument) for value, argument in zip(args, schema, strict=False))
    result = func(*args, **{key: unwrap(value, named[key]) for key, value in kwargs.items()})
    for cell, dense in written:
        if dense.shape != cell.rows.table.shape:
            raise RuntimeError(f"a deferred gradient cannot take the shape {list(dense.shape)}")
    return tree_map_only(Tensor, lambda tensor: wrappers.get(id(tensor), tensor), result)


_HANDLERS: dict[Any, Callable[..., Any]] = {}


def _handles(*operations: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A handler that returns NotImplemented leaves the operation to `_run_densely`."""

    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        _HANDLERS.update(dict.fromkeys(operations, handler))
        return handler

    return register


def _rows(value: Any) -> RowGradient | None:
    sparse = isinstance(value, DeferredGradient) and value._cell.dense is None
    return value._cell.rows if sparse else None


def _number(value: Any, like: Table) -> float | None:
    """An operand that scales the whole gradient, and changes neither its shape nor its type."""
    if type(value) is Tensor and value.numel() == 1 and value.dim() <= 2 and not value.is_sparse:
        value = value.item() if value.dim() == 0 or value.dtype == like.dtype else None
    return value if isinstance(value, int | float) else None


def _transforms(new: Any, in_place: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a function from rows to rows, or to None, for an operation's two forms."""

    def register(transform: Callable[..., RowGradient | None]) -> Callable[..., Any]:
        def apply(gradient: Any, *args: Any, **kwargs: Any) -> RowGradient | None:
            rows = _rows(gradient)
            return None if rows is None else transform(rows, *args, **kwargs)

        @_handles(*new)
        def create(gradient: Any, *args: Any, **kwargs: Any) -> Any:
            rows = apply(gradient, *args, **kwargs)
            return NotImplemented if rows is None else DeferredGradient.wrap(rows)

        @_handles(*in_place)
        def change(gradient: Any, *args: Any, **kwargs: Any) -> Any:
            if (rows := apply(gradient, *args, **kwargs)) is None:
                return NotImplemented
            gradient._cell.rows = rows
            return gradient

        return transform

    return register


@_handles(aten.alias.default, _DETACH)
def _alias(gradient: DeferredGradient) -> Tensor:
    with torch.inference_mode(gradient.is_inference()):  # a view shares its base's version
        return gradient.wrap(gradient._cell)


@_handles(aten.clone.default)
def _clone(gradient: DeferredGradient, memory_format: Any = None) -> Tensor:
    cell = gradient._cell
    dense = None if cell.dense is None else cell.dense.clone()
    return gradient.wrap(_Cell(cell.rows, dense, cell.everywhere))


@_handles(aten._to_copy.default)
def _convert(gradient: DeferredGradient, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    rows, dtype = gradient.resolve(), dtype or gradient.dtype
    if not isinstance(rows, RowGradient) or not dtype.is_floating_point:
        return NotImplemented
    if device is not None and device.type == "meta":
        return torch.empty(gradient.shape, dtype=dtype, device=device)
    numbers, values = (part.to(device) for part in rows.coalesce())
    table = Table(rows.table.shape, dtype, values.device)
    return gradient.wrap(RowGradient.of_rows(table, numbers, values))


@_handles(aten.zero_.default)
def _zero(gradient: DeferredGradient) -> Tensor:
    gradient._cell.clear()
    return gradient


@_transforms((aten.mul.Tensor, aten.mul.Scalar), (aten.mul_.Tensor, aten.mul_.Scalar))
def _multiply(rows: RowGradient, other: Any) -> RowGradient | None:
    return None if (factor := _number(other, rows.table)) is None else rows.times(factor)


@_transforms((aten.div.Tensor, aten.div.Scalar), (aten.div_.Tensor, aten.div_.Scalar))
def _divide(rows: RowGradient, other: Any) -> RowGradient | None:
    return rows.times(1 / divisor) if (divisor := _number(other, rows.table)) else None


@_transforms((aten.neg.default,), (aten.neg_.default,))
def _negate(rows: RowGradient) -> RowGradient:
    return rows.times(-1)


def _map_values(rows: RowGradient, change: Callable[[Tensor], Tensor]) -> RowGradient:
    numbers, values = rows.coalesce()
    return RowGradient.of_rows(rows.table, numbers, change(values))


@_transforms((aten.clamp.default,), (aten.clamp_.default,))
def _clamp(rows: RowGradient, min: Any = None, max: Any = None) -> RowGradient | None:
    keeps_zero = (min is None or min <= 0) and (max is None or max >= 0)
    return _map_values(rows, lambda values: values.clamp_(min, max)) if keeps_zero else None


_transforms((aten.clamp_min.default,), (aten.clamp_min_.default,))(_clamp)
_transforms((aten.clamp_max.default,), (aten.clamp_max_.default,))(
    lambda rows, max: _clamp(rows, None, max)
)


@_transforms((aten.nan_to_num.default,), (aten.nan_to_num_.default,))
def _nan_to_num(rows: RowGradient, *args: Any, **kwargs: Any) -> RowGradient:
    return _map_values(rows, lambda values: values.nan_to_num_(*args, **kwargs))


def _addend(value: Any, like: Tensor) -> RowGradient | None:
    """Another gradient of the same table, if it touches only some rows."""
    if not isinstance(value, Tensor) or Table.of(like) != (value.shape, value.dtype, value.device):
        return None
    if isinstance(value, DeferredGradient):
        rows = value.resolve()
        return rows if isinstance(rows, RowGradient) else None
    return RowGradient.of_sparse(Table.of(like), value.clone()) if value.is_sparse else None


@_handles(aten.add_.Tensor)
def _accumulate(target: Tensor, other: Any, alpha: float = 1) -> Any:
    rows = _addend(other, target) if target.dim() == 2 and not target.is_sparse else None
    if isinstance(target, DeferredGradient):
        cell = target._cell
        if rows is None:
            cell.everywhere = True
            return NotImplemented
        cell.rows = cell.rows.plus(rows.times(alpha))
        if cell.dense is not None:
            cell.dense.index_add_(0, *rows.coalesce(target.dtype), alpha=alpha)
        return target
    if rows is None:
        return NotImplemented
    return target.index_add_(0, *rows.coalesce(target.dtype), alpha=alpha)


@_handles(aten.add.Tensor)
def _add(left: Any, right: Any, alpha: float = 1) -> Any:
    like = left if isinstance(left, DeferredGradient) else right
    first, second = _addend(left, like), _addend(right, like)
    if first is None or second is None:
        return NotImplemented
    return DeferredGradient.wrap(first.plus(second.times(alpha)))


@_handles(aten.sub_.Tensor)
def _take_away(target: Tensor, other: Any, alpha: float = 1) -> Any:
    return _accumulate(target, other, -alpha)


@_handles(aten.sub.Tensor)
def _subtract(left: Any, right: Any, alpha: float = 1) -> Any:
    return _add(left, right, -alpha)


@_handles(aten.linalg_vector_norm.default)
def _norm(
    gradient: Any, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    rows = _rows(gradient)
    whole = not dim or sorted(axis % 2 for axis in dim) == [0, 1]
    if ord <= 0 or keepdim or not whole:
        return NotImplemented
    if (whole_norm := gradient._cell.whole_norm) is not None:
        return whole_norm(gradient.resolve(), ord).to(dtype or gradient.dtype)
    return NotImplemented if rows is None else rows.norm(ord).to(dtype or gradient.dtype)


@_handles(aten._to_sparse.sparse_dim)
def _to_sparse(gradient: Tensor, sparse_dim: int) -> Any:
    rows = _rows(gradient)
    return NotImplemented if rows is None or sparse_dim != 1 else rows.to_sparse()


@_handles(aten._amp_foreach_non_finite_check_and_unscale_.default)
def _unscale(gradients: list[Tensor], found: Tensor, inverse_scale: Tensor) -> None:
    """`GradScaler.unscale_`."""
    dense = []
    for gradient in gradients:
        if (rows := _rows(gradient)) is None:
            deferred = isinstance(gradient, DeferredGradient)
            dense.append(gradient._cell.dense if deferred else gradient)  # type: ignore[attr-defined]
            continue
        if rows.first_nonfinite():
            found.fill_(1)
        gradient.mul_(inverse_scale)
    if dense:
        torch._amp_foreach_non_finite_check_and_unscale_(dense, found, inverse_scale)


@_handles(aten._foreach_zero_.default)
def _zero_all(tensors: list[Tensor]) -> None:
    if others := [tensor for tensor in tensors if type(tensor) is not DeferredGradient]:
        torch._foreach_zero_(others)
    for tensor in tensors:
        if type(tensor) is DeferredGradient:
            _zero(tensor)
    torch._C._increment_version(tensors)


def _one_by_one(single: Callable[..., Any], returns: bool = False) -> Callable[..., Any]:
    def handler(tensors: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        results = [single(tensor, *args, **kwargs) for tensor in tensors]
        if returns:
            return results
        return torch._C._increment_version(tensors)  # torch leaves that to a foreach kernel

    return handler


# What torch's clipping functions call under `foreach=True`.
_HANDLERS[aten._foreach_mul_.Tensor] = _HANDLERS[aten._foreach_mul_.Scalar] = _one_by_one(
    Tensor.mul_
)
_HANDLERS[aten._foreach_clamp_min_.Scalar] = _one_by_one(Tensor.clamp_min_)
_HANDLERS[aten._foreach_clamp_max_.Scalar] = _one_by_one(Tensor.clamp_max_)
_HANDLERS[aten._foreach_norm.Scalar] = _one_by_one(
    lambda tensor, ord=2, dtype=None: torch.linalg.vector_norm(tensor, ord, dtype=dtype), True
)
