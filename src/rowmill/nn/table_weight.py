"""One table's rows of a stack, as a tensor whose writes and hooks reach the stack's parameter."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, SupportsIndex

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils.hooks import RemovableHandle

from rowmill.nn import packed_rows, table_gradient
from rowmill.nn.stacks import StackedTables
from rowmill.ops import internals
from rowmill.ops.gradient.delivery import GradientTarget
from rowmill.ops.gradient.rows import TableSpec
from rowmill.ops.state import guard, storages
from rowmill.ops.state.table import pending_decay, state_of
from rowmill.ops.unused import skipped_if_unused

# In place, these would change only the view.
_RESHAPING = {"set_", "resize_", "resize_as_", "as_strided_", "t_", "transpose_", "swapaxes_"}
_RESHAPING |= {"swapdims_", "squeeze_", "unsqueeze_", "detach_"}


@skipped_if_unused
class _TableView(torch.autograd.Function):
    """These are rows of a stack, sharing its memory. Their gradient touches those rows alone."""

    @staticmethod
    def forward(ctx: internals.Context, weight: Tensor, span: slice) -> Tensor:
        ctx.weight, ctx.span = weight, span
        return weight[span].detach()

    @staticmethod
    def backward(ctx: internals.Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        numbers = torch.arange(ctx.span.start, ctx.span.stop, device=gradient.device)
        gradient_target = GradientTarget(ctx.weight, TableSpec.of(ctx.weight), None, sparse=True)
        return gradient_target.deliver_rows(numbers, gradient.to_dense().clone()), None


def table_weight(stack: StackedTables, name: str, *, lasting: bool) -> "TableWeight":
    """Unless it is `lasting`, it has a gradient only if gradients are being recorded now."""
    with torch.inference_mode(False):
        result: Any = torch.empty(0, device="cpu")
    result.__class__ = TableWeight
    result._stack, result._name, result._lasting, result._shown = stack, name, lasting, None
    result._differentiable = lasting or torch.is_grad_enabled()
    result.refresh()
    return result


def _disguised_parameter(values: Tensor, requires_grad: bool) -> Tensor:
    """It passes `Parameter`'s check of its class, and drops the disguise when that marks it."""
    result: Any = Parameter(values, requires_grad)
    result.__class__ = TableWeight
    return result


def _call(func: Callable[..., Any], args: Any, kwargs: dict[str, object]) -> object:
    leaves = internals.tree_leaves((args, kwargs))
    tables = [leaf for leaf in leaves if isinstance(leaf, TableWeight)]
    if getattr(func, "__name__", "") in _RESHAPING and args[0] is tables[0]:
        tables[0]._refuse(f"{func.__name__} cannot change")
    if func in guard.DIFFERENTIATING and (lasting := [t for t in tables if t._lasting]):
        lasting[0]._refuse("a lookup has no gradient for")
    for table in tables:
        table.refresh()
    if func in guard.DESCRIBING:
        with internals.ignoring_subclasses():
            return func(*args, **kwargs)
    weights = [table._stack.weight for table in tables]
    guard.settle_among([*weights, *leaves])
    if quantised := [table for table in tables if table._stack.bits]:
        return packed_rows.call_on_rows(func, args, kwargs, quantised[0].shape[1])
    with internals.ignoring_subclasses():
        result = func(*args, **kwargs)
        if func is torch.empty_like and not args[0].is_meta:
            # transformers assigns this to a table that a file lacks, and then leaves its stack be.
            result.data.copy_(args[0].data)
    for weight, alias in itertools.product(weights, guard.plain_tensors(result)):
        state_of(weight).follow(alias)
    return result


class TableWeight(Tensor):
    """This shows a table's true values, also after its stack is moved, converted or replaced."""

    _stack: StackedTables
    _name: str
    _lasting: bool
    _differentiable: bool
    _shown: tuple[object, ...] | None

    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Any:
        """Loaders make a module's new weight with the class of the old one."""
        return Parameter(data, requires_grad)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., object], types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> object:
        call = torch.compiler.disable(_call) if torch.compiler.is_dynamo_compiling() else _call
        return call(func, args, kwargs or {})

    def refresh(self) -> None:
        """Point at the stack as it is now. An operation in place may have changed `grad_fn`."""
        stack, weight = self._stack, self._stack.weight
        with internals.ignoring_subclasses(), internals.ignoring_spare_key():
            if self._shown == (stack.identity(), self.grad_fn):
                return
            # The old view goes first: it keeps autograd's record of the parameter's old shape.
            internals.swap_contents(self, torch.empty(0, device="cpu"))
            if pending_decay(weight) is None:
                storages.hide_root(weight)
            with torch.inference_mode(weight.is_inference()):
                with torch.set_grad_enabled(self._differentiable and not weight.is_inference()):
                    internals.swap_contents(self, _TableView.apply(weight, stack.span(self._name)))
            self._shown = stack.identity(), self.grad_fn
        state_of(weight).follow(self)

    def _refuse(self, what: str) -> NoReturn:
        raise TypeError(f"{what} table {self._name!r} alone, which is part of a stacked parameter")

    def detach(self) -> Tensor:
        result = super().detach()
        if guard.is_becoming_parameter():
            vars(result)["requires_grad_"] = functools.partial(_disguised_parameter, result.data)
        return result

    @property
    def _is_param(self) -> bool:
        """By this, `isinstance` takes a handle's lasting weight for a parameter."""
        return self._lasting

    @_is_param.setter
    def _is_param(self, _: bool) -> None:
        self.__class__ = Parameter  # type: ignore[assignment]

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        self._stack.write(self._name, values)

    @property
    def requires_grad(self) -> bool:
        return self._differentiable and self._stack.weight.requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted != self._stack.weight.requires_grad and len(self._stack.places) > 1:
            raise TypeError(
                f"table {self._name!r} shares a parameter with {list(self._stack.places)}, which "
                "train or rest together; build it with rm.Table(..., freeze=True)"
            )
        self._stack.weight.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> "TableWeight":
        self.requires_grad = requires_grad
        return self

    @property
    def grad(self) -> Tensor | None:
        """Return this table's rows of the stack's gradient.

        Writing to them in place changes that.
        """
        weight = self._stack.weight
        if weight.grad is None or len(self._stack.places) == 1:
            return weight.grad
        return table_gradient.rows_of(weight, weight.grad, self._stack.span(self._name))

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        weight = self._stack.weight
        if len(self._stack.places) == 1:
            weight.grad = gradient
        elif gradient is not None or weight.grad is not None:
            span = self._stack.span(self._name)
            weight.grad = table_gradient.with_rows(weight, weight.grad, span, lambda _: gradient)

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        """The hook gets the table's whole gradient as a dense tensor, and may return another."""
        if self._stack.distributed:
            raise TypeError(f"a hook cannot see the gradient of distributed table {self._name!r}")
        return table_gradient.register_hook(self._stack.weight, self._stack.span(self._name), hook)

    def register_post_accumulate_grad_hook(self, hook: Callable[[Tensor], None]) -> NoReturn:
        self._refuse("a hook after accumulation cannot follow")

    def __repr__(self, *, tensor_contents: str | None = None) -> str:  # type: ignore[override]
        return f"Table {self._name!r} containing:\n{self.detach()!r}"

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self.detach().clone().__reduce_ex__(protocol)
