"""The one way in which ranks talk: each sends a message to each.

Every exchange says what its sender is doing. So an error on one rank reaches the others wherever
they are waiting, and ranks that have fallen out of step are told so.
"""

import builtins
import contextlib
import enum
import json
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rowmill.distributed.collective import AllToAll
from rowmill.distributed.joining import batch_scheduling
from rowmill.ops import internals
from rowmill.ops.lookup.inputs import OffsetsError

Item = TypeVar("Item")
Message = Sequence[np.ndarray]  # contiguous arrays
_PADDING = np.zeros(8, np.uint8)
# An error reaches the other ranks as the nearest of its classes that has a name here.
_ERROR_CLASSES = vars(builtins) | {OffsetsError.__name__: OffsetsError}


class Purpose(enum.IntEnum):
    """This is the purpose of an exchange. Errors spell these names out."""

    FAILING = 0
    LOOKING_UP = 1
    ANSWERING = 2
    ENDING_A_FORWARD_PASS = 3
    ENDING_A_BACKWARD_PASS = 4
    TAKING_A_NORM = 5
    STEPPING = 6
    SAVING = 7
    LOADING = 8
    SETTING_UP = 9
    ADMITTING_KEYS = 10
    UNSCALING_GRADIENTS = 11


_ABLE_TO_ANSWER = {
    Purpose.LOOKING_UP,
    Purpose.ENDING_A_FORWARD_PASS,
    Purpose.ENDING_A_BACKWARD_PASS,
}


def as_array(tensor: Tensor) -> np.ndarray:
    """Return the bytes of a contiguous tensor of any type."""
    if tensor.dtype is torch.float32:  # the usual case, in fewer calls of torch
        return tensor.detach().numpy().reshape(-1).view(np.uint8)
    return tensor.detach().reshape(-1).view(torch.uint8).numpy()


class Received:
    """This is a message, to be read part by part, in the order in which it was put together."""

    def __init__(self, pieces: Message) -> None:
        """Another rank's message comes in one piece, and a rank's own as its separate parts."""
        self._pieces = [piece for piece in reversed(pieces) if piece.size]

    def _take(self, size: int) -> np.ndarray:
        if size == 0:
            return np.empty(0, np.uint8)
        piece, padded = self._pieces.pop().ravel().view(np.uint8), size + -size % 8
        if len(piece) > padded:
            self._pieces.append(piece[padded:])
        return piece[:size]

    def integers(self, count: int) -> np.ndarray:
        return self._take(8 * count).view(np.int64)

    def array(self, count: int, dtype: type[np.number]) -> np.ndarray:
        return self._take(count * np.dtype(dtype).itemsize).view(dtype)

    def rows(self, count: int, width: int, dtype: torch.dtype) -> Tensor:
        if count == 0:
            return torch.empty(0, width, dtype=dtype, device="cpu")
        data = self._take(count * width * dtype.itemsize)
        if dtype is torch.float32:
            return torch.from_numpy(data.view(np.float32).reshape(count, width))
        return torch.from_numpy(data).view(dtype).view(count, width)

    def value(self) -> Any:
        return json.loads(self._take(int(self.integers(1)[0])).tobytes())


def _encode(value: object) -> Message:
    data = np.frombuffer(json.dumps(value).encode(), np.uint8)
    return [np.array([len(data)]), data]


def _pieces(message: Message) -> list[np.ndarray]:
    """Return a message's bytes, with each part starting at a multiple of 8."""
    pieces = []
    for part in message:
        pieces.append(piece := part.ravel().view(np.uint8))
        if spare := -len(piece) % 8:
            pieces.append(_PADDING[:spare])
    return pieces


class Communicator:
    """This connects all ranks, on a process group of its own that DDP's traffic stays out of."""

    def __init__(self) -> None:
        with batch_scheduling():
            self.group = dist.new_group(backend="gloo", timeout=internals.default_group_timeout())
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.all_to_all = AllToAll(self.group)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a distributed model cannot be copied, pickled or quantised, since each rank has only "
            "its own rows; use rm.save, and rm.load it into a model in one process"
        )

    @internals.outside_graphs
    def exchange(
        self, purpose: Purpose, messages: Sequence[Message] | None = None
    ) -> tuple[list[Purpose], list[Received]]:
        """Send `messages[r]` to rank r. Returns what each rank is doing, and its message."""
        others = list(messages or [()] * self.size)
        own, others[self.rank] = others[self.rank], ()
        try:
            purposes, pieces = self.all_to_all.exchange(purpose, list(map(_pieces, others)))
        except RuntimeError as error:  # A rank has died, so the error cannot be passed on.
            raise _known_to_all(error) from None
        received = [Received(own if r == self.rank else [p]) for r, p in enumerate(pieces)]
        result = [Purpose(number) for number in purposes], received
        if purpose != Purpose.FAILING:
            _check(*result)
        return result

    def gather(self, purpose: Purpose, value: Item) -> list[Item]:
        """Return every rank's value, which must suit JSON."""
        _, received = self.exchange(purpose, [_encode(value)] * self.size)
        return [message.value() for message in received]

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """An error in the block is raised on the other ranks too, from their next exchange.

        So the block must end with an exchange, or be followed by one.
        """
        try:
            yield
        except Exception as error:
            if not getattr(error, "_known_to_all", False):
                kind = next(k for k in type(error).__mro__ if _can_rebuild(k))
                self.exchange(Purpose.FAILING, [_encode([kind.__name__, str(error)])] * self.size)
                _known_to_all(error)
            raise

    def broadcast(self, tensor: Tensor) -> None:
        if tensor.numel():
            dist.broadcast(torch.from_numpy(as_array(tensor)), 0, self.group)


def _can_rebuild(kind: type) -> bool:
    plain = not issubclass(kind, UnicodeError | BaseExceptionGroup)  # those take more than a text
    return plain and _ERROR_CLASSES.get(kind.__name__) is kind


def _known_to_all(error: Exception) -> Exception:
    error._known_to_all = True  # type: ignore[attr-defined]
    return error


def _check(purposes: list[Purpose], received: list[Received]) -> None:
    if Purpose.FAILING in purposes:
        rank = purposes.index(Purpose.FAILING)
        kind, text = received[rank].value()
        raise _known_to_all(_ERROR_CLASSES[kind](f"on rank {rank}: {text}"))
    kinds = set(purposes)
    if len(kinds) > 1 and not (
        len(kinds) == 2 and Purpose.LOOKING_UP in kinds and kinds <= _ABLE_TO_ANSWER
    ):
        told = (f"rank {purposes.index(k)} is {k.name.lower().replace('_', ' ')}" for k in kinds)
        raise _known_to_all(
            RuntimeError(
                f"the ranks are out of step: {' and '.join(sorted(told))}. All must make the same "
                "calls; one that has run out of data passes an empty batch"
            )
        )
