"""What a quantised table's `weight` is: bytes that refuse to be taken for numbers.

Whole rows can be selected, joined, copied, compared, saved and given to torch's quantised
operators. A range of their columns is ordinary bytes again, for code that knows the layout.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

import torch
from torch import Tensor
from torch.nn import Parameter

from rowmill.ops import internals

_ARITHMETIC = frozenset(
    [
        "add",
        "sub",
        "rsub",
        "mul",
        "div",
        "true_divide",
        "floor_divide",
        "truediv",
        "floordiv",
        "neg",
        "pow",
        "square",
        "matmul",
        "mm",
        "mv",
        "bmm",
        "addmm",
        "dot",
        "inner",
        "einsum",
        "tensordot",
        "linear",
        "sum",
        "prod",
        "cumsum",
        "index_add",
        "scatter_add",
    ]
)
_NO_VALUES = ("new_", "empty_like", "zeros_like", "ones_like", "full_like")
_views: weakref.WeakValueDictionary[int, "PackedRows"] = weakref.WeakValueDictionary()


def _refusal(name: str) -> RuntimeError:
    """The error is no TypeError, which an operator such as `*` would replace with one of Python's
    own.
    """
    return RuntimeError(
        f"the weight of a quantised table holds packed bytes, which {name} would take for numbers; "
        "look the rows up instead, as in table(torch.arange(rows)), or leave this table unquantised"
    )


def call_on_rows(func: Callable[..., object], args: Any, kwargs: Any, row_bytes: int) -> object:
    """Run an operation that has packed rows of this size among its arguments, or refuse it."""
    name = getattr(func, "__name__", "").strip("_")
    writes_numbers = name in ("copy", "setitem") and args[0].dtype != torch.uint8
    if writes_numbers or name in _ARITHMETIC or (name[:1] in "ri" and name[1:] in _ARITHMETIC):
        raise _refusal(name)
    with internals.ignoring_subclasses():
        result = func(*args, **kwargs)
        knows_layout = (
            name == "view" or name.startswith("embedding_") or name.startswith(_NO_VALUES)
        )
        given = {id(leaf) for leaf in internals.tree_leaves((args, kwargs))}

        def mark(tensor: Tensor) -> Tensor:
            if tensor.is_floating_point() and (not knows_layout or name == "embedding_bag"):
                raise _refusal(name)
            sizes = tuple(tensor.shape)
            if name in ("getitem", "narrow") and args[0].shape[-1:] == (row_bytes,):
                # The bytes stay last, so a table with as many rows as a row has bytes is no match.
                sizes = tuple(size for size in sizes if size != 1)[-1:]
            whole = tensor.dtype != torch.bool and row_bytes in sizes
            if whole and id(tensor) not in given and not tensor.is_floating_point():
                return _packed(tensor, row_bytes)
            return tensor

        return internals.tree_map_only(Tensor, mark, result)


class PackedRows(Tensor):
    _row_bytes: int
    _parameter: Parameter | None = None  # of the module whose `weight` this is

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., object], types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> object:
        own = next(leaf for leaf in internals.tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        if func == Tensor.data.__set__ and own._parameter is not None:  # type: ignore[attr-defined]
            own._parameter.data = args[1]
        return call_on_rows(func, args, kwargs or {}, own._row_bytes)

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Any:
        """Loaders make a module's new weight with the class of the old one."""
        return Parameter(plain(data), requires_grad)

    def __repr__(self, *, tensor_contents: str | None = None) -> str:  # type: ignore[override]
        return f"PackedRows({plain(self)!r})"

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return plain(self).__reduce_ex__(protocol)


def _packed(tensor: Tensor, row_bytes: int) -> PackedRows:
    result = internals.make_subclass(PackedRows, tensor)
    result._row_bytes = row_bytes
    return result


def plain(tensor: Tensor) -> Tensor:
    with internals.ignoring_subclasses():
        return tensor.detach() if isinstance(tensor, PackedRows) else tensor


def view_of(parameter: Parameter) -> PackedRows:
    """Return a packed parameter as users get it: one object, for as long as they hold it."""
    view = _views.get(id(parameter))
    if view is None:
        view = _views[id(parameter)] = _packed(parameter, parameter.shape[-1])
        view._parameter, view._is_param = parameter, True
    else:
        with internals.ignoring_subclasses():
            view.data = parameter.data
    return view


def parameter_of(given: Parameter) -> Parameter:
    """Return the parameter behind a weight that is assigned to another module."""
    if not isinstance(given, PackedRows):
        return given
    return Parameter(plain(given), False) if given._parameter is None else given._parameter
