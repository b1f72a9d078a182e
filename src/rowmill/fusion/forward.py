"""`rm.fuse`, and the `forward` that it gives a model."""

import inspect
import threading
from types import CodeType, MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from rowmill.fusion import trees
from rowmill.fusion.modes import kernels_can_run
from rowmill.fusion.recording import where_now
from rowmill.fusion.refusal import UnfusableError, UnsuitedError
from rowmill.fusion.replay import PLAIN
from rowmill.fusion.shadow import LOOKUPS, Compiled, home_of_forward
from rowmill.fusion.trace import JaggedBatch, Shortcut, Trace
from rowmill.kernels.dense import halves

Model = TypeVar("Model", bound=nn.Module)

_MOST_FORMS, _MOST_LENGTHS = 64, 512
_NO_LENGTH = -1
_recording = threading.RLock()  # one at a time, because each restores torch's random state


class CallForm:
    """A call's arguments as their tensors, the first dimensions of those, and all else."""

    __slots__ = ("form", "lengths", "tensors")

    def __init__(self, training: bool) -> None:
        self.form: list[Any] = [training, torch.is_grad_enabled()]
        self.lengths: list[int] = []
        self.tensors: list[Any] = []

    def add(self, values: Any) -> None:
        form = self.form
        for value in values:
            kind = type(value)
            if (kind is Tensor or kind is nn.Parameter) and not value.is_nested:
                shape = value.shape
                form += value.dtype, len(shape), shape[1:], value.requires_grad, value.is_cpu
                self.lengths.append(shape[0] if shape else _NO_LENGTH)
                self.tensors.append(value)
            elif isinstance(value, PLAIN):
                form += kind, value
            else:
                self._add_other(value)

    def _add_other(self, value: Any) -> None:
        self.form.append(type(value))
        if isinstance(value, torch.fx.Proxy) or (isinstance(value, Tensor) and not value.is_nested):
            raise UnsuitedError
        if isinstance(value, Tensor | JaggedBatch):
            self.lengths.append(
                value.size(0) if isinstance(value, Tensor) else len(value.offsets())
            )
            self.tensors.append(value)
        elif (items := trees.items_of(value)) is not None:
            self.form.append(tuple(value) if isinstance(value, dict) else len(items))
            self.add(items)
        else:
            raise UnfusableError(
                f"a call with a {type(value).__name__} as an argument", where_now()
            )


class _Traces:
    """The traces of one form of call, by the lengths of the arguments that count."""

    def __init__(self, counted: frozenset[int]) -> None:
        self.counted = sorted(counted)
        self.by_lengths: dict[tuple[int, ...], Trace] = {}
        self.general: dict[tuple[int, ...], Trace] = {}  # those for any batch, by `pattern`

    def pattern(self, lengths: list[int]) -> tuple[int, ...]:
        """Which lengths are equal, and which are 0 or 1, for broadcasting treats those apart."""
        counted = [0, 1, *(lengths[number] for number in self.counted)]
        return tuple(map(counted.index, counted))


class FusedForward(Compiled):
    """Stands in for a model's `forward`. A copy or a pickle of it starts without traces."""

    def __init__(self, model: nn.Module, precision: str, replaced: Any) -> None:
        self.model, self.precision, self.replaced = model, precision, replaced
        self._forms: dict[tuple[Any, ...], _Traces] = {}
        self.shortcut: Shortcut | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedForward, (self.model, self.precision, self.replaced)

    @property
    def __wrapped__(self) -> Any:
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
        if torch.compiler.is_compiling():
            return self._run_unfused(args, kwargs)
        shortcut = self.shortcut
        if shortcut is not None and not kwargs and (outputs := shortcut.run(args)):
            return outputs[0] if shortcut.trace.gives_one else shortcut.assemble(args, outputs)
        if not kernels_can_run():
            return self._run_unfused(args, kwargs)
        self.shortcut = None
        call = CallForm(self.model.training)
        try:
            call.add(args)
            if kwargs:
                call.add((kwargs,))
            trace = self._trace_for(call, (args, kwargs))
            if trace.fused is not None:
                result, shortcut = trace.run(call.tensors)
                if shortcut is not None and not kwargs and all(type(a) is Tensor for a in args):
                    self.shortcut = shortcut
                return result
        except UnsuitedError:
            self._forms.pop(tuple(call.form), None)
        except UnfusableError:
            self.remove()
            raise
        return self._run_unfused(args, kwargs)

    def _run_unfused(self, args: Any, kwargs: Any) -> Any:
        """As `__wrapped__`, in a form that `torch.compile` can follow."""
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        return type(self.model).forward(self.model, *args, **kwargs)

    def _trace_for(self, call: CallForm, arguments: Any) -> Trace:
        form, lengths = tuple(call.form), call.lengths
        if (traces := self._forms.get(form)) is not None:
            key = tuple([lengths[number] for number in traces.counted])
            trace = traces.by_lengths.get(key) or traces.general.get(traces.pattern(lengths))
            if trace is not None and trace.guard.holds():
                return trace
        if not all(tensor.is_cpu for tensor in call.tensors if isinstance(tensor, Tensor)):
            raise UnsuitedError
        with _recording:
            in_halves = self.precision == "bf16" and halves.available()
            trace = Trace(self.model, arguments, lengths, in_halves)
        if traces is None or not trace.counted.issubset(traces.counted):
            if len(self._forms) >= _MOST_FORMS:
                self._forms.clear()
            traces = _Traces(trace.counted.union(traces.counted if traces else ()))
            self._forms[form] = traces
        if len(traces.by_lengths) >= _MOST_LENGTHS:
            traces.by_lengths.clear()
        traces.by_lengths[tuple([lengths[number] for number in traces.counted])] = trace
        if trace.any_batch:
            traces.general[traces.pattern(lengths)] = trace
        return trace

    def remove(self) -> None:
        own, place = home_of_forward(self.model)
        if own.get(place) is self:
            own[place] = self.__wrapped__
            if place == "forward" and self.replaced is None:
                del own[place]


def fuse(model: Model, precision: str = "fp32") -> Model:
    """Compile a model that treats each sample alone, forward and backward, and return it.

    The model keeps its parameters and its `state_dict`, and is called and trained as before. The
    first call of each form records what `forward` does. If that cannot be fused, the call raises a
    `NotImplementedError` that names the operation and its line, and the model is no longer fused.

    Args:
        model: any module, with or without tables. It is changed in place.
        precision: "fp32", or "bf16" to round the factors of large matrix products to bfloat16 on
            processors that multiply those directly. Other processors compute in float32.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if precision not in ("fp32", "bf16"):
        raise ValueError(f"precision must be 'fp32' or 'bf16', not {precision!r}")
    if not isinstance(model, LOOKUPS):  # those are compiled already
        own, place = home_of_forward(model)
        replaced = own.get(place)
        replaced = replaced.replaced if isinstance(replaced, Compiled) else replaced
        own[place] = FusedForward(model, precision, replaced)
    return model
