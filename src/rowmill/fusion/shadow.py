"""A copy of a model's modules to record on, so that other threads can go on using the model.

The copy shares the parameters. Its lookups only imitate their results.
"""

import contextlib
import functools
import inspect
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from rowmill.fusion import trees
from rowmill.fusion.recording import CallRecorder, place_of_function
from rowmill.fusion.refusal import UnfusableError, UnsuitedError
from rowmill.nn.access import TableAccess
from rowmill.nn.embedding import Embedding, EmbeddingBag
from rowmill.nn.selection import select
from rowmill.nn.tables import Tables
from rowmill.ops.lookup import inputs

LOOKUPS = (Tables, Embedding, EmbeddingBag)
_CALLABLES = (nn.Module, MethodType, FunctionType, functools.partial)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class Compiled:
    """The base of what `rm.fuse` puts in place of `forward`. Recording goes around it."""

    replaced: Any  # the instance's own `forward` before, or None


def home_of_forward(module: nn.Module) -> tuple[dict[str, Any], str]:
    """The dict and the key of the model's own `forward`.

    `rm.distribute` moves that into a module of its own, which DistributedDataParallel may wrap.
    """
    wrapper = getattr(vars(module).get("forward"), "__self__", None)
    wrapper = getattr(wrapper, "module", wrapper)
    if getattr(wrapper, "model", None) is module and "_forward" in vars(wrapper):
        return vars(wrapper), "_forward"
    return vars(module), "forward"


def walk(model: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """As `named_modules`, without going into lookups."""
    yield name, model
    if not isinstance(model, LOOKUPS):
        for own, child in model.named_children():
            yield from walk(child, f"{name}.{own}".lstrip("."))


def hooks_of(module: nn.Module | None) -> list[dict[int, Any]]:
    """The hooks that a call would run now: a module's own, or with None those on all modules."""
    kinds = _HOOKS if torch.is_grad_enabled() else _HOOKS[:2]
    if module is None:
        return [getattr(nn.modules.module, f"_global{kind}") for kind in kinds]
    return [vars(module)[kind] for kind in kinds]


def check_hooks(model: nn.Module) -> None:
    """The model itself and its lookups are still called, so their hooks run. No others would."""
    found = [("every module", hooks) for hooks in hooks_of(None)]
    for name, module in walk(model):
        if module is not model and not isinstance(module, LOOKUPS):
            found += [(f"module {name!r}", hooks) for hooks in hooks_of(module)]
    for owner, hooks in found:
        for hook in hooks.values():
            name = getattr(hook, "__name__", type(hook).__name__)
            what = f"the hook {name} on {owner}, which would be skipped"
            raise UnfusableError(what, place_of_function(hook))


def _sizing(ids: Any, offsets: Any) -> list[Any]:
    """The tensors whose lengths give the batch size. Flat ids are as long as they happen to be."""
    if not isinstance(ids, Mapping):
        return [ids if offsets is None else offsets]
    parts = [given if isinstance(given, tuple | list) else (given, None) for given in ids.values()]
    return [part[0] if part[1] is None else part[1] for part in parts]


def _tables_shape(tables: Tables, given: dict[str, Any]) -> tuple[Sequence[int], list[Any]]:
    ids, offsets, features = given["ids"], given["offsets"], given["features"]
    chosen = select(TableAccess(tables).layout, tables.features if features is None else features)
    batch = inputs.batch_size(chosen.layout, *chosen.flatten(ids, offsets, given["weights"]))
    return (batch, chosen.layout.width), _sizing(ids, offsets)


def _imitate(module: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, list[Any]]:
    call = inspect.signature(type(module).forward).bind(module, *args, **kwargs)
    call.apply_defaults()
    given, access = call.arguments, TableAccess(module)
    if isinstance(module, Tables):
        shape, sizing = _tables_shape(module, given)
    else:
        ids, offsets = given["input"], given.get("offsets")
        inputs.check_integers("ids", ids)
        sizing, width = _sizing(ids, offsets), module.embedding_dim
        if isinstance(module, Embedding) and ids.is_nested:
            raise UnsuitedError
        if isinstance(module, Embedding):
            shape = (*ids.shape, width)
        elif offsets is None:
            shape = (ids.size(0), width)
        else:
            shape = (len(offsets) - module.include_last_offset, width)
    if not access.weights[0].is_cpu:
        raise UnsuitedError
    # Whether the tables are frozen is left to each backward pass.
    zeros = torch.zeros(shape, dtype=access.output_dtype, device="cpu", requires_grad=True)
    return zeros.clone(), sizing


class Shadow:
    """`model` is the copy."""

    def __init__(self, model: nn.Module, recorder: CallRecorder) -> None:
        self._copies: dict[int, Any] = {}
        self._recorder = recorder
        self.model = self._copy(model)
        self._before = [(twin, _contents(twin)) for twin in self._copies.values()]

    def _copy(self, module: nn.Module) -> Any:
        if id(module) in self._copies:
            return self._copies[id(module)]
        twin = self._copies[id(module)] = object.__new__(type(module))
        own = vars(twin)
        own.update(vars(module))
        own.pop("_compiled_call_impl", None)
        forward = dict.get(*home_of_forward(module))
        forward = forward.replaced if isinstance(forward, Compiled) else forward
        own.pop("forward", None)
        if forward is not None:
            own["forward"] = forward
        if isinstance(module, LOOKUPS):
            own.update({kind: {} for kind in _HOOKS})
            own["forward"] = functools.partial(self._look_up, module)
            return twin
        for name, value in own.items():
            if type(value) in (list, tuple, dict, OrderedDict) or isinstance(value, _CALLABLES):
                own[name] = self._redirected(value)
        return twin

    def _redirected(self, tree: Any) -> Any:
        return trees.replace(tree, _CALLABLES, self._copy_callable)

    def _copy_callable(self, value: Any) -> Any:
        """A module's copy, or a function that calls the copies of the modules that it holds."""
        if isinstance(value, nn.Module):
            return self._copy(value)
        if isinstance(value, MethodType):
            return MethodType(value.__func__, trees.replace(value.__self__, nn.Module, self._copy))
        if isinstance(value, functools.partial):
            function, args, kwargs = self._redirected((value.func, value.args, value.keywords))
            return functools.partial(function, *args, **kwargs)
        cells = tuple(map(self._copy_cell, value.__closure__ or ()))
        if all(new is old for new, old in zip(cells, value.__closure__ or (), strict=True)):
            return value
        twin = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, cells)
        twin.__kwdefaults__ = value.__kwdefaults__
        return twin

    def _copy_cell(self, cell: CellType) -> CellType:
        with contextlib.suppress(ValueError):  # from a variable that has no value yet
            if isinstance(cell.cell_contents, nn.Module):
                return CellType(self._copy(cell.cell_contents))
        return cell

    def _look_up(self, module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        if not any(type(module).forward is kind.forward for kind in LOOKUPS):
            self._recorder.refuse(f"{type(module).__name__}, a lookup with a forward of its own")
        return self._recorder.look_up(module, (args, kwargs), functools.partial(_imitate, module))

    def check_changes(self) -> None:
        """A fused call runs no Python of the model's, so it would not make such changes."""
        for twin, before in self._before:
            after = _contents(twin)
            for name in after:
                old, new = before.get(name, ()), after[name]
                if len(old) != len(new) or any(a is not b for a, b in zip(old, new, strict=True)):
                    what = f"a forward pass that changes {type(twin).__name__}.{name}"
                    raise UnfusableError(what, place_of_function(type(twin).forward))


def _contents(module: nn.Module) -> dict[str, list[Any]]:
    def items(value: Any) -> list[Any]:
        if isinstance(value, dict):
            return [value, *value.values()]
        return [value, *value] if type(value) is list else [value]

    return {name: items(value) for name, value in vars(module).items()}
