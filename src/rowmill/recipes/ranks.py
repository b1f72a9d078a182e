"""The processes that train one model: a single one, or several under `torchrun`."""

from __future__ import annotations

import contextlib
import heapq
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from rowmill.recipes.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor

Item = TypeVar("Item")


class RankGroup:
    """This is the process group of a single process. `join` gives the group that suits."""

    rank, size = 0, 1

    @staticmethod
    def join() -> RankGroup:
        if "torch" not in sys.modules and int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return ALONE
        from rowmill.distributed.joining import join

        return ALONE if join() == 1 else _Several()

    def together(self) -> contextlib.AbstractContextManager[None]:
        """All ranks wait at the end of the block, and an error in it is raised on all."""
        return contextlib.nullcontext()

    def once(self, function: Callable[..., object], *args: object) -> None:
        """Let the first rank change the shared files, while no other reads them."""
        self.gather(None)
        with self.together():
            if self.rank == 0:
                function(*args)

    def gather(self, value: Item) -> list[Item]:
        """Return every rank's value, which may be an array or anything else that pickles."""
        return [value]

    def in_order(self, own: Iterable[tuple[int, Item]]) -> Iterator[Item]:
        """Merge all ranks' items by the number that comes with each. A rank's own are in order."""
        return (item for _, item in own)

    def require_same(self, value: object) -> None:
        if any(other != value for other in self.gather(value)):
            raise ValueError("every rank must be given the same data and the same options")

    def first_row(self, held: Tensor, rows: int) -> int:
        """Return where this rank's part of a table of `rows` rows begins."""
        return 0 if len(held) == rows else self.share(rows).start

    def share(self, rows: int) -> slice:
        """Return this rank's part of a batch of so many rows."""
        from rowmill.distributed.placement import Shard

        return slice(*Shard.of(rows, self.rank, self.size)[:2])

    def backward(self, loss: Tensor, parameters: Sequence[Tensor]) -> None:
        """Do as `loss.backward()` does, for parameters that have no gradients yet.

        Before torch first stores a table's gradient itself, it imports all of its distributed
        tensors, which takes a second.
        """
        gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient


ALONE = RankGroup()


class _Several(RankGroup):
    def __init__(self) -> None:
        from rowmill.distributed.communicator import Communicator

        self._communicator = Communicator()
        self.rank, self.size = self._communicator.rank, self._communicator.size

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        from rowmill.distributed.communicator import Purpose

        with self._communicator.failing_together():
            yield
            self._communicator.exchange(Purpose.SETTING_UP)

    def gather(self, value: Item) -> list[Item]:
        from rowmill.distributed.communicator import Purpose

        data = np.frombuffer(pickle.dumps(value, protocol=5), np.uint8)
        message = [np.array([len(data)]), data]
        _, received = self._communicator.exchange(Purpose.SETTING_UP, [message] * self.size)
        return [pickle.loads(m.array(int(m.integers(1)[0]), np.uint8).data) for m in received]

    def in_order(self, own: Iterable[tuple[int, Item]]) -> Iterator[Item]:
        def items_of(rank: int) -> Iterator[tuple[int, Item]]:
            items = iter(own if rank == self.rank else ())
            while (item := self.gather(next(items, None))[rank]) is not None:
                yield item

        merged = heapq.merge(*map(items_of, range(self.size)), key=lambda item: item[0])
        return (item for _, item in merged)

    def backward(self, loss: Tensor, parameters: Sequence[Tensor]) -> None:
        loss.backward()
