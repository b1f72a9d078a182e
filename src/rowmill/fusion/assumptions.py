"""TorchDynamo's guards on a model's Python, as native probes that are quicker and stricter.

A guard names an object by the way to it, such as `L['model']._modules['top'].p`. If every step of
every way leads to the same object as before, and the containers are as full, then all guards hold.
"""

import ast
import enum
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType, MappingProxyType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rowmill.fusion.guard import Guard, has_keys
from rowmill.kernels.jit.checks import Probe
from rowmill.ops.dynamo.tracing import Assumption

_IMMUTABLE = (
    *(bool, int, float, str, bytes, type(None), type(...), range, enum.Enum),
    *(torch.dtype, torch.device, torch.layout),
)
_ON_IDENTITY = {
    *("TYPE_MATCH", "ID_MATCH", "CLASS_MATCH", "MODULE_MATCH", "BUILTIN_MATCH", "NN_MODULE"),
    *("NONE_MATCH", "NOT_NONE_MATCH", "BOOL_MATCH", "DUPLICATE_INPUT", "FUNCTION_MATCH"),
    "CLOSURE_MATCH",
}
_ON_VALUE = {"CONSTANT_MATCH", "EQUALS_MATCH"}
_ON_LENGTH = {"SEQUENCE_LENGTH", "EMPTY_NN_MODULE_HOOKS_DICT"}
_ON_KEYS = {"DICT_KEYS_MATCH", "MAPPING_KEYS_CHECK"}
_ON_MEMBERS = {"DICT_CONTAINS", "DICT_NOT_CONTAINS", "SET_CONTAINS", "SET_NOT_CONTAINS"}
# The caller compares the arguments' whole form, and the modes of running.
_ON_FORM = {"TENSOR_MATCH", "TYPE_MATCH", "NONE_MATCH", "NOT_NONE_MATCH", "BOOL_MATCH"}
_ON_FORM |= _ON_VALUE | _ON_LENGTH | _ON_KEYS | _ON_MEMBERS
_ON_MODES = {
    *("GRAD_MODE", "DETERMINISTIC_ALGORITHMS", "GLOBAL_STATE", "TORCH_FUNCTION_STATE"),
    *("DEFAULT_DEVICE", "AUTOGRAD_SAVED_TENSORS_HOOKS", "SHAPE_ENV", "FSDP_TRAINING_STATE"),
}


class UnknownGuardError(Exception):
    """Only TorchDynamo itself can check this guard."""


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_immutable, value))
    return isinstance(value, _IMMUTABLE)


def is_of_arguments(way: str) -> bool:
    return "L['args']" in way or "L['kwargs']" in way


class _Translator:
    def __init__(self, guard: Guard, scope: Mapping[str, Mapping[str, Any]]) -> None:
        self._guard, self._scope = guard, scope
        self._seen: set[tuple[Any, int, Any]] = set()

    def _probe(self, kind: Probe, first: Any, second: Any = None) -> None:
        if (kind, id(first), second) not in self._seen:
            self._seen.add((kind, id(first), second))
            self._guard.probe(kind, first, second)

    def _ask(self, holder: Any, question: Callable[[Any], object], about: Any, name: Any) -> None:
        if (name, id(holder), None) not in self._seen:
            self._seen.add((name, id(holder), None))
            self._guard.probe(Probe.RESULT, question, about)

    def _watch_member(self, holder: Any, key: Any) -> None:
        self._ask(holder, holder.__contains__, key, ("member", key))

    def _watch_keys(self, mapping: Any) -> None:
        self._ask(mapping, has_keys(mapping), mapping, "keys")

    def _attribute(self, holder: Any, name: str) -> Any:
        value, own = getattr(holder, name), getattr(holder, "__dict__", None)
        if type(own) is dict and own.get(name, self) is value:
            self._probe(Probe.ATTRIBUTE, holder, "__dict__")
            self._probe(Probe.ITEM, own, name)
        elif getattr(holder, name) is value:
            self._probe(Probe.ATTRIBUTE, holder, name)
        elif not isinstance(value, MappingProxyType | MethodType):
            raise UnknownGuardError  # each reading makes a new object
        elif type(own) is dict:  # The session watches the class.
            self._watch_member(own, name)
        return value

    def _item(self, holder: Any, key: Any) -> Any:
        if isinstance(holder, tuple):
            return tuple.__getitem__(holder, key)
        lookup = type(holder).__getitem__
        is_plain = lookup in (dict.__getitem__, list.__getitem__, MappingProxyType.__getitem__)
        if not is_plain or (isinstance(holder, dict) and key not in holder):
            raise UnknownGuardError
        self._probe(Probe.ITEM, holder, key)
        return holder[key]

    def _array(self, array: Any) -> None:
        """The graph reads an array in place, so only its form and address need be watched."""
        if not isinstance(array, np.ndarray | np.generic):
            raise UnknownGuardError
        if isinstance(array, np.ndarray):
            form = array.__array_interface__
            self._ask(array, lambda own: own.__array_interface__ == form, array, "form")

    def _follow(self, node: ast.expr) -> Any:
        """Return an expression's value, and watch the way to it."""
        match node:
            case ast.Constant(value):
                return value
            case ast.Subscript(ast.Name("L"), ast.Constant(str(name))):
                return self._scope["L"][name]
            case ast.Name("G"):
                return self._scope["G"]
            case ast.Attribute(holder, name):
                return self._attribute(self._follow(holder), name)
            case ast.Subscript(holder, key):
                return self._item(self._follow(holder), self._follow(key))
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
                return -number
            case ast.Call(ast.Name("type"), [inner]):
                self._probe(Probe.TYPE, value := self._follow(inner))
                return type(value)
            case ast.Call(ast.Name("dict"), [ast.Attribute(_, "__dict__") as inner]):
                return self._follow(inner)
            case ast.Call(ast.Name("___from_numpy"), [inner]):
                return self._array(self._follow(inner))
            case ast.Call(inner, []) if isinstance(reference := self._follow(inner), weakref.ref):
                self._ask(reference, operator.call, reference, "target")
                return reference()
            case ast.Call(ast.Name("___as_tensor"), [inner]):
                return self._follow(inner)
            case ast.Call(ast.Attribute(ast.Name("dict" | "list"), "__getitem__"), [holder, key]):
                return self._item(self._follow(holder), self._follow(key))
            case ast.Call(
                ast.Name("list"), [ast.Call(ast.Attribute(ast.Name("dict"), "keys"), [own])]
            ):
                self._watch_keys(mapping := self._follow(own))
                return tuple(mapping)
        raise UnknownGuardError

    def add(self, assumption: Assumption) -> None:
        kind, way, key = assumption
        if kind in _ON_MODES:
            return
        if is_of_arguments(way):
            if kind not in _ON_FORM or "]." in way or "L['model']" in way or "G[" in way:
                raise UnknownGuardError
            return
        value = self._follow(ast.parse(way, mode="eval").body)
        if not (_is_immutable(value) or isinstance(value, MethodType | MappingProxyType)):
            self._probe(Probe.TYPE, value)
        if isinstance(function := getattr(value, "__func__", value), FunctionType):
            self._probe(Probe.ATTRIBUTE, function, "__code__")
        if kind in _ON_IDENTITY or _is_immutable(value):
            return
        if kind in _ON_LENGTH:
            self._probe(Probe.LENGTH, value)
        elif kind in _ON_KEYS:
            self._watch_keys(value)
        elif kind in _ON_MEMBERS:
            self._watch_member(value, key)
        elif kind == "NOT_PRESENT_IN_GENERIC_DICT":
            self._probe(Probe.ATTRIBUTE, value, "__dict__")
            self._watch_member(vars(value), key)
        elif kind == "HASATTR":
            self._ask(value, lambda name: hasattr(value, name), key, ("attribute", key))
        elif kind == "TENSOR_MATCH" and isinstance(value, Tensor):
            self._probe(Probe.ATTRIBUTE, value, "requires_grad")
            if value.layout is torch.strided:
                self._probe(Probe.TENSOR, value)
        else:
            raise UnknownGuardError


def guard_on(assumptions: Iterable[Assumption], scope: Mapping[str, Mapping[str, Any]]) -> Guard:
    """Return a guard that holds only while these do, given that they hold now.

    Args:
        scope: the traced function's variables as "L", and its globals as "G".
    """
    translator = _Translator(guard := Guard(), scope)
    try:
        for assumption in assumptions:
            translator.add(assumption)
    except (SyntaxError, LookupError, AttributeError, TypeError):
        raise UnknownGuardError from None
    return guard
