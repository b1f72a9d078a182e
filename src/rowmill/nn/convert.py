"""Turning a model's own torch embeddings into rowmill's."""

import functools
from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from rowmill.nn.embedding import Embedding, EmbeddingBag
from rowmill.nn.stacks import _Stack
from rowmill.ops import backend
from rowmill.ops.state.table import stored_rows

Model = TypeVar("Model", bound=torch.nn.Module)

_OURS: dict[type[torch.nn.Module], type[torch.nn.Module]] = {
    torch.nn.Embedding: Embedding,
    torch.nn.EmbeddingBag: EmbeddingBag,
}


@functools.cache
def _converted_class(original: type) -> type:
    """Return rowmill's class for torch's, or for a user's subclass one that is both."""
    if original in _OURS:
        return _OURS[original]
    ours = next(ours for theirs, ours in _OURS.items() if issubclass(original, theirs))

    def reduce(self: torch.nn.Module, protocol: int) -> tuple[object, ...]:
        return _blank, (original,), self.__getstate__()  # pickle cannot find this class by name

    members = {"__reduce_ex__": reduce, "__module__": original.__module__}
    return type(original.__name__, (original, ours), members)


def _blank(original: type) -> object:
    return object.__new__(_converted_class(original))


def _is_plain(module: torch.nn.Module, kinds: Iterable[type[torch.nn.Module]]) -> bool:
    return (
        any(isinstance(module, kind) and type(module).forward is kind.forward for kind in kinds)
        and "forward" not in vars(module)
        and "weight" in module._parameters  # not computed, as under pruning or a parametrization
        and not isinstance(module, _Stack)
    )


def convert(model: Model, sparse: bool = True) -> Model:
    """Make every `torch.nn.Embedding` and `EmbeddingBag` in `model` rowmill's, in place.

    The modules stay the same objects, so parameters, ties and hooks survive; each gets this
    `sparse`. One with its own `forward`, or whose weight is computed from others, is left alone.

    This changes the modules' class to a subclass of torch's. `isinstance(m, nn.Embedding)` still
    holds, but `type(m) == nn.Embedding` does not. For a model whose code makes that test, use
    `rm.fuse` alone, which takes torch's embeddings as they are.

    Args:
        model: any module, which may itself be an embedding.
        sparse: whether the tables get gradients for the looked-up rows alone.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    module: Any
    for module in model.modules():
        if _is_plain(module, _OURS):
            original: Any = type(module)
            module.__class__ = _converted_class(original)
        if _is_plain(module, _OURS.values()):
            module.sparse = sparse
            module._adopt_weight()
            backend.use_huge_pages(stored_rows(module._table_weight()))
    return model
