"""The exchange of messages between ranks, on gloo's `all_to_all_single`."""

import collections
import itertools
import os
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rowmill.distributed.buffers import empty_bytes

_POLLING = 2e-3  # seconds. A core that has gone idle is slow to wake, so a rank polls, then sleeps.
_HEAD, _LEAST_ROOM, _MOST_ROOM = 24, 40, 2 << 20  # bytes of a frame
_ZEROS = np.zeros(_MOST_ROOM, np.uint8)
Pieces = Sequence[np.ndarray]  # of bytes, in all a multiple of 8


def _wait(work: "torch.distributed.Work") -> None:
    deadline = time.perf_counter() + _POLLING
    while sys.platform == "linux" and not work.is_completed() and time.perf_counter() < deadline:
        os.sched_yield()
    work.wait()


def _pack(messages: Sequence[Pieces]) -> np.ndarray:
    pieces = list(itertools.chain(*messages))
    packed = empty_bytes(sum(map(len, pieces)))
    return np.concatenate(pieces, out=packed) if pieces else packed


class _Frames:
    """This is the room for a message to or from each rank, at one point of a step.

    A collective must know its sizes. Both ends derive the same from the last two messages, so in a
    steady loop no exchange of sizes has to go first. What does not fit follows in a second one.
    """

    def __init__(self, ranks: int) -> None:
        self.room = [_LEAST_ROOM] * ranks
        self._last: Sequence[int] = [0] * ranks

    def overflow(self, sizes: Sequence[int]) -> list[int]:
        return [size if size > room else 0 for size, room in zip(sizes, self.room, strict=True)]

    def learn(self, sizes: Sequence[int]) -> None:
        wanted = (size + size // 128 * 8 + _LEAST_ROOM for size in map(min, sizes, self._last))
        self.room = [room if room <= _MOST_ROOM else _LEAST_ROOM for room in wanted]
        self._last = sizes


class AllToAll:
    """This sends a message of any size from each rank of a process group to each other."""

    def __init__(self, group: Any) -> None:
        # The group's method is quicker than torch's function. Older versions have another name.
        self._all_to_all = getattr(group, "all_to_all_single", None) or group.alltoall_base
        self._rank, size = group.rank(), group.size()
        self.bytes_sent = 0
        # The ranks' tags in the last two exchanges, which mark a point of a step.
        self._latest: tuple[frozenset[int], ...] = (frozenset(),) * 2
        self._frames: dict[object, tuple[_Frames, _Frames]] = collections.defaultdict(
            lambda: (_Frames(size), _Frames(size))
        )

    def _send(self, data: np.ndarray, sent: list[int], expected: list[int]) -> list[np.ndarray]:
        result = empty_bytes(sum(expected))
        _wait(self._all_to_all(torch.from_numpy(result), torch.from_numpy(data), expected, sent))
        ends = itertools.accumulate(expected, initial=0)
        return [result[first:end] for first, end in itertools.pairwise(ends)]

    def exchange(
        self, tag: int, messages: Sequence[Pieces]
    ) -> tuple[Sequence[int], list[np.ndarray]]:
        """Return each rank's tag and message. The message to this rank itself must be empty."""
        sizes = [sum(map(len, message)) for message in messages]
        going, coming = self._frames[self._latest]
        later = going.overflow(sizes)
        framed = [
            # The tag, how much this rank sends, and whether any of that comes later.
            (
                np.array([tag, size, any(later)]).view(np.uint8),
                *(() if late else message),
                _ZEROS[: room if late else room - size],
            )
            for message, size, late, room in zip(messages, sizes, later, going.room, strict=True)
        ]
        sent, expected = ([_HEAD + room for room in way.room] for way in (going, coming))
        frames = self._send(_pack(framed), sent, expected)
        heads = [frame[:_HEAD].view(np.int64).tolist() for frame in frames]
        tags, arriving, busy = zip(*heads, strict=True)
        pieces = [frame[_HEAD:] for frame in frames]
        if any(busy):
            rest = _pack(list(itertools.compress(messages, later)))
            late_pieces = self._send(rest, later, coming.overflow(arriving))
            pieces = [b if len(b) else a for a, b in zip(pieces, late_pieces, strict=True)]
        going.learn(sizes)
        coming.learn(arriving)
        self._latest = self._latest[1], frozenset(tags)
        self.bytes_sent += sum(later) + sum(sent) - sent[self._rank]
        return tags, pieces
