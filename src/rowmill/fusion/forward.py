"""`rm.fuse`, and the `forward` that it gives a model."""

import inspect
import warnings
from collections.abc import Callable
from types import CodeType, MethodType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

from rowmill.fusion.findings import Findings
from rowmill.fusion.frozen import FrozenCalls, NeedsTracerError
from rowmill.fusion.layer_forwards import add_layer_forwards, encoder_forward, remove_layer_forwards
from rowmill.fusion.modes import kernels_can_run
from rowmill.fusion.prepared import PinnedCall
from rowmill.fusion.refusal import Cause, StrictError, UnsuitedError
from rowmill.fusion.trace import Trace
from rowmill.kernels.dense import halves
from rowmill.nn.access import TableModule
from rowmill.ops import internals

if TYPE_CHECKING:
    from rowmill.fusion.traced_model import TracedCalls

Model = TypeVar("Model", bound=nn.Module)


def home_of_forward(module: nn.Module) -> tuple[dict[str, Any], str]:
    """Return the dict and the key of the model's own `forward`.

    `rm.distribute` moves that into a module of its own, which DistributedDataParallel may wrap.
    """
    wrapper = getattr(vars(module).get("forward"), "__self__", None)
    wrapper = getattr(wrapper, "module", wrapper)
    if getattr(wrapper, "model", None) is module and "_forward" in vars(wrapper):
        return vars(wrapper), "_forward"
    return vars(module), "forward"


class FusedForward:
    """Stands in for a model's `forward`. A copy or a pickle of it starts without traces.

    Args:
        replaced: the instance's own `forward` before, or None.

    Attributes:
        latest: the trace of the last call, if that was recorded directly and took only tensors.
        may_be_lazy: the next call may initialise lazy layers. It then runs as it is written,
            because a tracer would take back the random draws of their weights.
    """

    def __init__(
        self,
        model: nn.Module,
        precision: str,
        replaced: Callable[..., Any] | None,
        strict: bool = False,
        frozen: bool = False,
    ) -> None:
        self.model, self.precision, self.replaced, self.frozen = model, precision, replaced, frozen
        self.findings, self.latest = Findings(strict), None
        self._in_halves = precision == "bf16" and halves.available()
        self._direct = FrozenCalls(model, self._as_written, self._in_halves, frozen, self.findings)
        self._traced: TracedCalls | None = None
        self._can_trace = True
        self.may_be_lazy = True

    latest: Trace | None

    def __reduce__(self) -> tuple[Any, ...]:
        options = self.precision, self.replaced, self.findings.strict, self.frozen
        return FusedForward, (self.model, *options)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The model's own `forward`, whose signature this has."""
        return self.replaced or MethodType(type(self.model).forward, self.model)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    @property
    def __code__(self) -> CodeType:
        """`torch.export` asks where `forward` is written."""
        return type(self.model).forward.__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._as_written(*args, **kwargs)
        trace = self.latest
        if trace and not kwargs and (call := trace.whole_call) and (outputs := call.run(args)):
            return outputs[0] if trace.gives_one else trace.assemble(args, outputs)
        try:
            if kernels_can_run():
                return self._fused(args, kwargs)
        except UnsuitedError:
            pass
        except StrictError:
            self.remove()
            raise
        return self._as_written(*args, **kwargs)

    def _as_written(self, /, *args: Any, **kwargs: Any) -> Any:
        """As `__wrapped__`, in a form that `torch.compile` can follow."""
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        return type(self.model).forward(self.model, *args, **kwargs)

    @internals.never_compiled
    def _fused(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.may_be_lazy:
            self.may_be_lazy = False
            if any(map(nn.parameter.is_lazy, self.model.parameters())):
                raise UnsuitedError
        if not self._direct.obstacle and (self.frozen or self.replaced is None):
            self.latest = None
            try:
                result, trace = self._direct.run(args, kwargs)
            except NeedsTracerError:
                pass
            else:
                if not kwargs and all(type(argument) is Tensor for argument in args):
                    self.latest = trace
                return result
        return (self._traced or self._start_tracing()).run(args, kwargs)

    def _start_tracing(self) -> "TracedCalls":
        if self._can_trace:
            try:
                from rowmill.fusion.traced_model import TracedCalls  # loads torch's compiler

                traced = TracedCalls(self.model, self.replaced, self._in_halves, self.findings)
            except (ImportError, AttributeError, TypeError, RuntimeError) as error:
                self._can_trace = False
                self.findings.add_cause(Cause(f"any Python, for TorchDynamo fails here ({error})"))
                self.findings.check()
                warnings.warn(
                    f"rm.fuse cannot use TorchDynamo here ({error}), so the model runs unfused; "
                    "rm.fuse(model, frozen=True) does without it",
                    stacklevel=2,
                )
            else:
                self._traced = traced
                return traced
        raise UnsuitedError

    def remove(self) -> None:
        remove_layer_forwards(self.model)
        own, place = home_of_forward(self.model)
        if own.get(place) is self:
            own[place] = self.__wrapped__
            if place == "forward" and self.replaced is None:
                del own[place]


def replaced_forward(model: nn.Module) -> Callable[..., Any] | None:
    """Return the `forward` that the instance has of its own, apart from any fusing, or None."""
    forward = dict.get(*home_of_forward(model))
    forward = forward.replaced if isinstance(forward, FusedForward) else forward
    is_of_class = getattr(forward, "__func__", None) is type(model).forward
    return None if is_of_class and getattr(forward, "__self__", None) is model else forward


def fuse(
    model: Model, precision: str = "fp32", strict: bool = False, frozen: bool = False
) -> Model:
    """Compile a model, forward and backward, and return it.

    The model keeps its class, its parameters and its `state_dict`, and is called and trained as
    before. What cannot be compiled runs in torch; `rm.explain` says what that is.

    Args:
        model: any module, with rowmill's tables, torch's embeddings or neither. It is changed in
            place.
        precision: "fp32", or "bf16" to round the factors of large matrix products to bfloat16 on
            processors that multiply those directly. Other processors compute in float32.
        strict: if any part must be left to torch, the call raises a `NotImplementedError` that
            names every cause, and the model is no longer fused.
        frozen: your word that the Python in `forward` reads nothing that changes, and changes
            nothing. It is then not watched, which makes the first call and small calls quicker.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if precision not in ("fp32", "bf16"):
        raise ValueError(f"precision must be 'fp32' or 'bf16', not {precision!r}")
    for name, option in (("strict", strict), ("frozen", frozen)):
        if not isinstance(option, bool):
            raise TypeError(f"{name} must be True or False, not {option!r}")
    if not isinstance(model, TableModule):  # those are compiled already
        own, place = home_of_forward(model)
        replaced = replaced_forward(model) or encoder_forward(model)
        own[place] = FusedForward(model, precision, replaced, strict, frozen)
        add_layer_forwards(model)
    return model


def pin(model: nn.Module, *arguments: Tensor) -> PinnedCall | None:
    """Return the fused model's last call, if it was prepared, gave one tensor and was like this."""
    trace = getattr(vars(model).get("forward"), "latest", None)
    with torch.no_grad():
        if trace and trace.gives_one and (call := trace.whole_call) and call.run(arguments):
            return PinnedCall(call, arguments)
    return None
