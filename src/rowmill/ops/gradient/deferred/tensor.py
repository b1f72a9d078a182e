"""The tensor subclass, and the dense fallback for any operation that has no handler."""

import copy
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol, SupportsIndex

import numpy as np
import torch
from torch import Tensor

from rowmill.ops import backend, internals
from rowmill.ops.gradient.joined import JoinedGradient
from rowmill.ops.gradient.rows import RowGradient, TableSpec

_DETACH, _inferring = torch.ops.aten.detach.default, torch.is_inference_mode_enabled
HANDLERS: dict[object, Callable[..., object]] = {}


class OtherRanks(Protocol):
    """These ranks hold the rest of a sharded table. All must make these calls together."""

    def norm(self, own: RowGradient | Tensor, order: float) -> Tensor:
        """Return the norm of the whole table's gradient, given this rank's part."""

    def share_overflow(self, found: Tensor) -> None:
        """Set `GradScaler`'s flag on every rank if it is set on any."""


class GradientContents:
    """This is the value that a gradient and its detached aliases share."""

    __slots__ = ("_rows", "dense", "everywhere", "ranks")

    def __init__(self, rows: RowGradient, dense: Tensor | None = None, everywhere: bool = False):
        self._rows = rows
        self.dense = dense  # once set it holds the values, and `rows` only which were looked up
        self.everywhere = everywhere  # a dense gradient was added, and that touches every row
        self.ranks: OtherRanks | None = None  # set if these are one rank's rows of a table

    @property
    def rows(self) -> RowGradient:
        if self._rows.key_version is not None:
            self._rows = self._rows.for_current_keys()
        return self._rows

    @rows.setter
    def rows(self, rows: RowGradient) -> None:
        self._rows = rows

    @internals.never_compiled
    def expanded(self, keep: bool) -> Tensor:
        if self.dense is not None:
            return self.dense
        with torch.inference_mode(False):
            dense = self.rows.to_dense()
        if keep:
            self.dense = dense
        return dense

    def clear(self) -> None:
        self.rows, self.everywhere = RowGradient(self._rows.table), False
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
    """This is a table's gradient that holds its lookups, and has no memory of the table's size."""

    __torch_function__ = internals.no_torch_function
    # While nothing has used it, the gradient of a joined lookup's table is only a number in that.
    _member: tuple[JoinedGradient, int] | tuple[None, None] = (None, None)

    @functools.cached_property
    def _contents(self) -> GradientContents:
        """`wrap` assigns this. A member gets it here, and is independent from then on."""
        joined, number = self._member
        assert joined is not None
        assert number is not None
        contents = self._contents = GradientContents(joined.of_table(number))
        del self._member
        return contents

    @staticmethod
    def members_of(joined: JoinedGradient) -> list["DeferredGradient"]:
        """Return a gradient for each of the tables, without a Python instruction for each."""
        members = list(map(_new_member, joined.tables.shapes))
        places = zip(itertools.repeat(joined), itertools.count())
        list(map(setattr, members, itertools.repeat("_member"), places))
        return members

    @staticmethod
    def wrap(value: RowGradient | GradientContents) -> "DeferredGradient":
        contents = value if isinstance(value, GradientContents) else GradientContents(value)
        shape, dtype, device = contents._rows.table
        result = internals.make_wrapper_subclass(
            DeferredGradient, shape, dtype=dtype, device=device
        )
        result._contents = contents
        return result

    def derive(self, value: RowGradient | GradientContents) -> "DeferredGradient":
        """Return a new gradient that was computed from this one, and so is spread over the same
        ranks.
        """
        result = self.wrap(value)
        result._contents.ranks = self._contents.ranks
        return result

    def resolve(self) -> RowGradient | Tensor:
        """Return what an optimizer is to apply: some rows, or a dense tensor that touches all."""
        contents = self._contents
        if contents.dense is None:
            return contents.rows
        if contents.everywhere:
            return contents.dense
        # Having been looked at densely must not change which rows decay or count as seen.
        touched = (
            (contents.dense != 0).any(1).index_fill_(0, contents.rows.coalesce().numbers, True)
        )
        numbers = touched.nonzero()[:, 0]
        return RowGradient.of_rows(contents.rows.table, numbers, contents.dense[numbers])

    @classmethod
    @internals.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Any,
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: Any = None,
    ) -> Any:
        if func is _DETACH and not _inferring():  # autograd does this to all that it stores
            return cls.wrap(args[0]._contents)
        kwargs = kwargs or {}
        handler = HANDLERS.get(func)
        result = NotImplemented if handler is None else handler(*args, **kwargs)
        if result is not NotImplemented:
            return result
        result = _run_densely(func, args, kwargs)
        if handler is not None and torch.Tag.pointwise in func.tags:
            return _keeping_ranks(args[0], result)
        return result

    # These do not go through the dispatcher, and would find no memory behind the tensor.

    @property
    def data(self) -> Tensor:
        return self.wrap(self._contents)

    @data.setter
    def data(self, new: Tensor) -> None:
        if not isinstance(new, DeferredGradient):
            if new.dim() != 2:
                raise ValueError(f"a table's gradient must be [rows, dim], not {list(new.shape)}")
            table, new = TableSpec.of(new), new.detach()
            if new.layout is torch.strided:
                new = self.wrap(
                    GradientContents(RowGradient(table), new.contiguous(), everywhere=True)
                )
            else:
                new = self.wrap(RowGradient.of_sparse(table, new.clone()))
        internals.set_data(self, new)
        new._contents.ranks = new._contents.ranks or self._contents.ranks
        self._contents = new._contents

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return self._contents.expanded(keep=True).numpy(force=force)

    def tolist(self) -> list[list[float]]:
        return self._contents.expanded(keep=False).tolist()

    def data_ptr(self) -> int:
        return self._contents.expanded(keep=True).data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._contents.expanded(keep=True).untyped_storage()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._contents.expanded(keep=True).__dlpack__(*args, **kwargs)

    def to_dense(
        self, dtype: torch.dtype | None = None, *, masked_grad: bool | None = None
    ) -> Tensor:
        return self._contents.expanded(keep=False).to(dtype or self.dtype)

    def _snapshot(self) -> Tensor:
        value = self.resolve()
        return value.to_sparse() if isinstance(value, RowGradient) else value

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return copy.copy(self._snapshot()).__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: str | None = None) -> str:  # type: ignore[override]
        return f"DeferredGradient({self._snapshot()!r})"


_new_member = functools.partial(
    internals.make_wrapper_subclass, DeferredGradient, dtype=torch.float32, device=backend.CPU
)
membership = operator.attrgetter("_member")


def _keeping_ranks(source: object, result: Tensor) -> Tensor:
    """A scaled or clamped copy of a shard's gradient is a shard's gradient, even if dense."""
    if not isinstance(source, DeferredGradient) or source._contents.ranks is None:
        return result
    table = source._contents.rows.table
    if type(result) is not Tensor or (result.shape, result.dtype) != (table.shape, table.dtype):
        return result
    return source.derive(GradientContents(RowGradient(table), result.contiguous(), everywhere=True))


def _run_densely(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run any operation on dense values, keeping those that it may write to or return a view of."""
    if torch.Tag.inplace_view in func.tags and isinstance(args[0], DeferredGradient):
        raise RuntimeError(f"a deferred gradient keeps its shape and memory, so not {func}")
    wrappers: dict[int, Tensor] = {}
    written: list[tuple[GradientContents, Tensor]] = []

    def unwrap(value: Any, argument: Any) -> Any:
        def expand(gradient: DeferredGradient) -> Tensor:
            dense = gradient._contents.expanded(keep=argument.alias_info is not None)
            if argument.is_write:
                dense = dense.detach()  # which `out=` may resize
                wrappers[id(dense)] = gradient
                written.append((gradient._contents, dense))
            return dense

        return internals.tree_map_only(DeferredGradient, expand, value)

    schema = func._schema.arguments
    named = {argument.name: argument for argument in schema}
    args = tuple(unwrap(value, argument) for value, argument in zip(args, schema, strict=False))
    result = func(*args, **{key: unwrap(value, named[key]) for key, value in kwargs.items()})
    for contents, dense in written:
        if dense.shape != contents.rows.table.shape:
            raise RuntimeError(f"a deferred gradient cannot take the shape {list(dense.shape)}")
    return internals.tree_map_only(Tensor, lambda tensor: wrappers.get(id(tensor), tensor), result)
