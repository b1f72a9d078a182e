"""What training does differently under `torchrun`: each rank takes its share of every batch."""

import contextlib
import heapq
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

import rowmill as rm
from rowmill.distributed.communicator import Communicator, Purpose, as_array
from rowmill.distributed.joining import join
from rowmill.distributed.placement import Shard
from rowmill.recipes.data.features.rows import EncodedRows, regroup
from rowmill.recipes.models.base import INITIAL_SCALE, TableModel
from rowmill.recipes.models.folder.description import Description
from rowmill.recipes.tasks.base import LearningTask
from rowmill.recipes.tasks.metrics import Scores
from rowmill.recipes.tasks.supervised import scoring

Item = TypeVar("Item")

UNLIKE_RANKS = "every rank must be given the same data and the same options"


class RankGroup:
    """The processes that train one model. This class is for a single one."""

    rank, size = 0, 1

    @staticmethod
    def join() -> "RankGroup":
        return RankGroup() if join() == 1 else _Several()

    def together(self) -> contextlib.AbstractContextManager[None]:
        """All ranks wait at the end of the block, and an error in it is raised on all."""
        return contextlib.nullcontext()

    def once(self, function: Callable[..., object], *args: Any) -> None:
        """Let the first rank change the shared files, while no other reads them."""
        self.gather(None)
        with self.together():
            if self.rank == 0:
                function(*args)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, which must suit JSON."""
        return [value]

    def gather_objects(self, value: Item) -> list[Item]:
        """The same for arrays, frames and whatever else can be pickled."""
        return [value]

    def in_order(self, own: Iterable[tuple[int, Item]]) -> Iterator[Item]:
        """All ranks' items, by the number that comes with each. A rank's own are in order."""
        return (item for _, item in own)

    def build(self, description: Description) -> TableModel:
        return description.architecture.build(description.schema)

    def first_row(self, held: Tensor, rows: int) -> int:
        """Where this rank's part of a table of `rows` rows begins."""
        return 0 if len(held) == rows else Shard.of(rows, self.rank, self.size).first

    def share(self, rows: EncodedRows) -> EncodedRows:
        return rows

    def loss(self, task: LearningTask, outputs: Tensor, own: EncodedRows, total: int) -> Tensor:
        """Its mean over the ranks is the mean loss of a batch of `total` rows."""
        return task.loss(outputs, own.targets)

    def backward(self, loss: Tensor, parameters: Sequence[Tensor]) -> None:
        """`loss.backward()` for parameters that have no gradients yet.

        Before torch first stores a table's gradient itself, it imports all of its distributed
        tensors, which takes a second.
        """
        gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient

    def score(
        self, model: nn.Module, scores: Scores, parts: Iterable[EncodedRows]
    ) -> dict[str, Any]:
        return scoring.score(model, scores, parts)


class _Several(RankGroup):
    def __init__(self) -> None:
        self._communicator = Communicator()
        self.rank, self.size = self._communicator.rank, self._communicator.size

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        with self._communicator.failing_together():
            yield
            self._communicator.exchange(Purpose.SETTING_UP)

    def gather(self, value: Any) -> list[Any]:
        return self._communicator.gather(Purpose.STEPPING, value)

    def gather_objects(self, value: Item) -> list[Item]:
        data = np.frombuffer(pickle.dumps(value, protocol=5), np.uint8)
        message = [np.array([len(data)]), data]
        _, received = self._communicator.exchange(Purpose.SETTING_UP, [message] * self.size)
        return [pickle.loads(m.array(int(m.integers(1)[0]), np.uint8).data) for m in received]

    def in_order(self, own: Iterable[tuple[int, Item]]) -> Iterator[Item]:
        def items_of(rank: int) -> Iterator[tuple[int, Item]]:
            items = iter(own if rank == self.rank else ())
            while (item := self.gather_objects(next(items, None))[rank]) is not None:
                yield item

        merged = heapq.merge(*map(items_of, range(self.size)), key=lambda item: item[0])
        return (item for _, item in merged)

    @torch.no_grad()
    def build(self, description: Description) -> TableModel:
        """Each rank makes only its own rows, whose values do not depend on the number of ranks."""
        with torch.device("meta"), scoring.SkipRandomInit():
            model = super().build(description)
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                layer.to_empty(device="cpu").reset_parameters()
        rm.distribute(model, placement="auto", find_unused_parameters=False)
        for stack in model.tables.parameters():
            stack.mul_(INITIAL_SCALE)
        return model

    def share(self, rows: EncodedRows) -> EncodedRows:
        return rows[slice(*Shard.of(len(rows), self.rank, self.size)[:2])]

    def loss(self, task: LearningTask, outputs: Tensor, own: EncodedRows, total: int) -> Tensor:
        mean = super().loss(task, outputs, own, total) if len(own) else outputs.sum()
        return mean * (len(own) * self.size / total)

    def backward(self, loss: Tensor, parameters: Sequence[Tensor]) -> None:
        loss.backward()

    def score(
        self, model: nn.Module, scores: Scores, parts: Iterable[EncodedRows]
    ) -> dict[str, Any]:
        """Every rank gets all outputs, so that all come to the same decisions."""
        model.eval()
        for rows in regroup(parts, scoring.BATCH_ROWS * self.size):
            with torch.no_grad():
                own = model(*self.share(rows).batch())
            _, received = self._communicator.exchange(
                Purpose.STEPPING, [[as_array(own)]] * self.size
            )
            outputs = [
                message.rows(Shard.of(len(rows), rank, self.size).rows, own.shape[1], own.dtype)
                for rank, message in enumerate(received)
            ]
            scores.add(scoring.finite(torch.cat(outputs)), rows.targets)
        return scores.result()
