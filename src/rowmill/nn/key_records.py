"""The buffers that hold raw keys, as tools that average or copy a model meet them.

Such tools blend weights row by row and then copy the buffers. A row whose key changes in that copy
would be left with the old key's average, so it takes the new key's row from the source too.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, SupportsIndex

import torch
from torch import Tensor

from rowmill.ops import internals
from rowmill.ops.keys.eviction import COUNT, KEY

_ALIASING = (Tensor.detach, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined]


class KeyedRows(NamedTuple):
    """This is one table's part of a buffer of records."""

    records: slice
    weight: Callable[[], Tensor]  # gives its stack's parameter
    base: int


class KeyRecords(Tensor):
    _tables: tuple[KeyedRows, ...] = ()  # none for waiting keys and seeds

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> object:
        if func is Tensor.copy_:
            _before_copy(*args[:2])
        elif func is internals.copy_all:
            for pair in zip(*args[:2], strict=True):
                _before_copy(*pair)
        with internals.ignoring_subclasses():
            if (
                func in _ALIASING
            ):  # `.data` too shares the version, by which the index notices writes
                return as_records(args[0], args[0]._tables)
            result = func(*args, **kwargs or {})
            # transformers assigns this to a buffer that a file lacks. Zeros mean no keys.
            return result.zero_() if func is torch.empty_like else result

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return plain(self).__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: str | None = None) -> str:  # type: ignore[override]
        return repr(plain(self))


def as_records(tensor: Tensor, tables: tuple[KeyedRows, ...] = ()) -> KeyRecords:
    result = internals.make_subclass(KeyRecords, plain(tensor))
    result._tables = tables
    return result


def plain(tensor: Tensor) -> Tensor:
    with internals.ignoring_subclasses():
        return tensor.detach()


def _before_copy(target: Tensor, source: object) -> None:
    if not isinstance(target, KeyRecords) or not isinstance(source, Tensor):
        return
    if source.is_floating_point():
        raise TypeError(
            "raw keys cannot be averaged; average the parameters and copy the buffers, as "
            "AveragedModel does with use_buffers=False"
        )
    if not isinstance(source, KeyRecords) or source.shape != target.shape:
        return
    for own, other in zip(target._tables, source._tables, strict=False):
        old, new = plain(target)[own.records], plain(source)[other.records]
        changed = ((old[:, KEY] != new[:, KEY]) | (old[:, COUNT] <= 0)) & (new[:, COUNT] > 0)
        if len(rows := changed.nonzero()[:, 0]):
            weight = own.weight().detach()
            weight[rows + own.base] = other.weight().detach()[rows + other.base].to(weight)
