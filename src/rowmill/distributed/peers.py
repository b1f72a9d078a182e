"""The one way in which ranks talk: each sends a message to each, on torch's `all_to_all_single`.

Every exchange says what its sender is doing. So an error on one rank reaches the others wherever
they are waiting, and ranks that have fallen out of step are told so.
"""

import builtins
import collections
import contextlib
import enum
import itertools
import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rowmill.distributed.buffers import empty_bytes
from rowmill.distributed.joining import polite_threads
from rowmill.ops import internals
from rowmill.ops.lookup.inputs import OffsetsError

Message = Sequence[np.ndarray]  # contiguous arrays
_HEAD, _LEAST_ROOM, _MOST_ROOM = 24, 40, 2 << 20  # bytes of a frame
_POLLING = 2e-3  # seconds
_ZEROS = np.zeros(_MOST_ROOM, np.uint8)
# An error reaches the other ranks as the nearest of its classes that has a name here.
_ERROR_CLASSES = vars(builtins) | {OffsetsError.__name__: OffsetsError}


class Doing(enum.IntEnum):
    """The purpose of an exchange. Errors spell these names out."""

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


_ABLE_TO_ANSWER = {Doing.LOOKING_UP, Doing.ENDING_A_FORWARD_PASS, Doing.ENDING_A_BACKWARD_PASS}


def _wait(work: Any) -> None:
    """Poll before sleeping: a core that has gone idle is slow to wake, and gloo wakes it often."""
    deadline = time.perf_counter() + _POLLING
    while sys.platform == "linux" and not work.is_completed() and time.perf_counter() < deadline:
        os.sched_yield()
    work.wait()


def as_array(tensor: Tensor) -> np.ndarray:
    """The bytes of a contiguous tensor of any type."""
    if tensor.dtype is torch.float32:  # the usual case, in fewer calls of torch
        return tensor.detach().numpy().reshape(-1).view(np.uint8)
    return tensor.detach().reshape(-1).view(torch.uint8).numpy()


class Received:
    """A message, to be read part by part, in the order in which it was put together."""

    def __init__(self, pieces: Message) -> None:
        """Another rank's message comes in one piece, and a rank's own as its separate parts."""
        self._pieces = [_bytes(piece) for piece in reversed(pieces) if piece.size]

    def _take(self, size: int) -> np.ndarray:
        if size == 0:
            return np.empty(0, np.uint8)
        piece = self._pieces.pop()
        if len(piece) > _padded(size):
            self._pieces.append(piece[_padded(size) :])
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


def _bytes(array: np.ndarray) -> np.ndarray:
    return array.ravel().view(np.uint8)


def _padded(size: int) -> int:
    return -(-size // 8) * 8


def _encode(value: Any) -> Message:
    data = np.frombuffer(json.dumps(value).encode(), np.uint8)
    return [np.array([len(data)]), data]


def _pack(messages: Sequence[Message]) -> np.ndarray:
    pieces = []
    for part in (part for message in messages for part in message):
        pieces.append(_bytes(part))
        if part.nbytes % 8:
            pieces.append(np.zeros(-part.nbytes % 8, np.uint8))
    if len(pieces) == 1:
        return pieces[0]
    packed = empty_bytes(sum(map(len, pieces)))
    return np.concatenate(pieces, out=packed) if pieces else packed


class _Frames:
    """The room for a message to or from each rank, at one point of a step.

    A collective must know its sizes. Both ends derive the same from the last two messages, so in a
    steady loop no exchange of sizes has to go first. What does not fit follows in a second one.
    """

    def __init__(self, ranks: int) -> None:
        self.room = [_LEAST_ROOM] * ranks
        self._last: Sequence[int] = [0] * ranks

    def overflow(self, sizes: Sequence[int]) -> list[int]:
        return [size if size > room else 0 for size, room in zip(sizes, self.room, strict=True)]

    def learn(self, sizes: Sequence[int]) -> None:
        wanted = (_padded(size + size // 16) + _LEAST_ROOM for size in map(min, sizes, self._last))
        self.room = [room if room <= _MOST_ROOM else _LEAST_ROOM for room in wanted]
        self._last = sizes


class Peers:
    """All ranks, on a process group of their own, so that DDP's traffic cannot get in between."""

    def __init__(self) -> None:
        timeout = internals.default_group_timeout()
        with polite_threads():
            self.group: Any = dist.new_group(backend="gloo", timeout=timeout)
        # The group's method is quicker than torch's function. Older versions have another name.
        self._all_to_all = (
            getattr(self.group, "all_to_all_single", None) or self.group.alltoall_base
        )
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.bytes_sent = 0
        # What the ranks were doing in the last two exchanges, which marks a point of a step.
        self._latest: tuple[frozenset[int], ...] = (frozenset(),) * 2
        self._frames: dict[Any, tuple[_Frames, _Frames]] = collections.defaultdict(
            lambda: (_Frames(self.size), _Frames(self.size))
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a distributed model cannot be copied, pickled or quantised, since each rank has only "
            "its own rows; use rm.save, and rm.load it into a model in one process"
        )

    def _swap(self, data: np.ndarray, sent: list[int], expected: list[int]) -> list[np.ndarray]:
        result = empty_bytes(sum(expected))
        tensors = torch.from_numpy(result), torch.from_numpy(data)
        try:
            _wait(self._all_to_all(*tensors, expected, sent))
        except RuntimeError as error:  # A rank has died, so the error cannot be passed on.
            raise _known_to_all(error) from None
        ends = itertools.accumulate(expected, initial=0)
        return [result[first:end] for first, end in itertools.pairwise(ends)]

    @internals.outside_graphs
    def exchange(
        self, doing: Doing, messages: Sequence[Message] | None = None
    ) -> tuple[list[Doing], list[Received]]:
        """Send `messages[r]` to rank r. Returns what each rank is doing, and its message."""
        others = list(messages or [()] * self.size)
        own, others[self.rank] = others[self.rank], ()
        sizes = [sum(_padded(part.nbytes) for part in message) for message in others]
        going, coming = self._frames[self._latest]
        later = going.overflow(sizes)
        framed = [
            # What this rank is doing, how much it sends, and whether any of that comes later.
            (np.array([doing, size, any(later)]), *(() if late else message), _ZEROS[:spare])
            for message, size, late, room in zip(others, sizes, later, going.room, strict=True)
            for spare in [room if late else room - size]
        ]
        sent, expected = ([_HEAD + room for room in way.room] for way in (going, coming))
        frames = self._swap(_pack(framed), sent, expected)
        heads = [frame[:_HEAD].view(np.int64).tolist() for frame in frames]
        doings, arriving, busy = zip(*heads, strict=True)
        pieces = [frame[_HEAD:] for frame in frames]
        if any(busy):
            rest = _pack(list(itertools.compress(others, later)))
            late_pieces = self._swap(rest, later, coming.overflow(arriving))
            pieces = [b if len(b) else a for a, b in zip(pieces, late_pieces, strict=True)]
        going.learn(sizes)
        coming.learn(arriving)
        self._latest = self._latest[1], frozenset(doings)
        self.bytes_sent += sum(later) + sum(sent) - sent[self.rank]
        received = [Received(own if r == self.rank else [p]) for r, p in enumerate(pieces)]
        result = [Doing(number) for number in doings], received
        if doing != Doing.FAILING:
            _check(*result)
        return result

    def gather(self, doing: Doing, value: Any = None) -> list[Any]:
        """Every rank's value, which must suit JSON."""
        _, received = self.exchange(doing, [_encode(value)] * self.size)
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
                self.exchange(Doing.FAILING, [_encode([kind.__name__, str(error)])] * self.size)
                _known_to_all(error)
            raise

    def copy_from_first(self, tensor: Tensor) -> None:
        if tensor.numel():
            dist.broadcast(torch.from_numpy(as_array(tensor)), 0, self.group)


def _can_rebuild(kind: type) -> bool:
    plain = not issubclass(kind, UnicodeError | BaseExceptionGroup)  # those take more than a text
    return plain and _ERROR_CLASSES.get(kind.__name__) is kind


def _known_to_all(error: Exception) -> Exception:
    error._known_to_all = True  # type: ignore[attr-defined]
    return error


def _check(doings: list[Doing], received: list[Received]) -> None:
    if Doing.FAILING in doings:
        rank = doings.index(Doing.FAILING)
        kind, text = received[rank].value()
        raise _known_to_all(_ERROR_CLASSES[kind](f"on rank {rank}: {text}"))
    kinds = set(doings)
    if len(kinds) > 1 and not (
        len(kinds) == 2 and Doing.LOOKING_UP in kinds and kinds <= _ABLE_TO_ANSWER
    ):
        told = (f"rank {doings.index(k)} is {k.name.lower().replace('_', ' ')}" for k in kinds)
        raise _known_to_all(
            RuntimeError(
                f"the ranks are out of step: {' and '.join(sorted(told))}. All must make the same "
                "calls; one that has run out of data passes an empty batch"
            )
        )
