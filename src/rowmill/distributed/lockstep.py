"""Keeps the ranks of one model in step, though they may make different lookups.

A lookup is a round: every rank sends its requests, if any, and answers the others'. A rank that has
finished its forward or backward pass goes on answering until all have finished.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NoReturn

import torch

from rowmill.distributed.agreement import agree_on_decay
from rowmill.distributed.communicator import Communicator, Message, Purpose, Received
from rowmill.distributed.owner import ShardOwner
from rowmill.ops import internals
from rowmill.ops.keys.keymap import is_recomputing
from rowmill.ops.keys.pins import PinnedLookup
from rowmill.ops.state.table import stored_rows


class Lockstep:
    """This is one distributed model's exchanges.

    `owners` has an entry for each of its table modules.
    """

    def __init__(self, communicator: Communicator) -> None:
        self.communicator = communicator
        self.owners: list[ShardOwner] = []
        self._pins: list[PinnedLookup] | None = None  # of the forward pass that is running
        self._due: list[PinnedLookup] | None = None  # of the backward pass that is running
        self._aligned = False

    def __reduce__(self) -> NoReturn:
        self.communicator.__reduce__()

    @contextlib.contextmanager
    def forward_pass(self) -> Iterator[list[object]]:
        """Wrap a model's forward, or a lone lookup. The block adds its outputs to the list."""
        outputs: list[object] = []
        if self._pins is not None or is_recomputing():
            yield outputs
            return
        self._pins, self._due = [], None
        try:
            with self.communicator.failing_together():
                self._begin()
                yield outputs
                self._exchange_and_answer(Purpose.ENDING_A_FORWARD_PASS)
            self._follow(outputs, self._pins)
        finally:
            self._pins = None

    @internals.outside_graphs
    def _begin(self) -> None:
        for owner in self.owners:
            owner.collector.clear()  # A backward pass that failed may have left gradients.
        if not self._aligned:
            self.align()

    def align(self) -> None:
        """Make replicated tables equal, which may have been initialised after `distribute`."""
        weights = [weight for owner in self.owners for weight in owner.tables.weights]
        agree_on_decay(self.communicator, Purpose.SETTING_UP, weights)
        for owner in self.owners:
            for weight, rows in zip(
                owner.tables.weights, owner.placement.replicated_rows, strict=True
            ):
                self.communicator.broadcast(stored_rows(weight).detach()[:rows])
        self._aligned = True

    @internals.outside_graphs
    def _follow(self, outputs: list[object], pins: list[PinnedLookup]) -> None:
        """Any backward pass must end with an exchange, also if it reaches no table on this rank."""
        tensors = [
            tensor for tensor in internals.find_tensors(outputs) if tensor.grad_fn is not None
        ]
        for tensor in tensors:
            tensor.register_hook(lambda _: self.expect_gradients(pins))
        for pin in () if tensors else pins:
            pin.wait_for_replay()

    def ask(self, requests: Sequence[Message]) -> list[Received]:
        return self._exchange_and_answer(Purpose.LOOKING_UP, requests)

    @internals.outside_graphs
    def _exchange_and_answer(
        self, purpose: Purpose, messages: Sequence[Message] | None = None
    ) -> list[Received]:
        """Exchange messages, and answer the lookups of any ranks that ask meanwhile.

        A rank that looks up gets its answers. Any other goes on until nobody asks, and then gets
        the other ranks' messages.
        """
        while True:
            purposes, received = self.communicator.exchange(purpose, messages)
            asking = {
                r: received[r] for r, other in enumerate(purposes) if other == Purpose.LOOKING_UP
            }
            if not asking:
                return received
            with self.communicator.failing_together():
                _, answers = self.communicator.exchange(Purpose.ANSWERING, self._answer(asking))
            if purpose == Purpose.LOOKING_UP:
                return answers

    def _answer(self, asking: dict[int, Received]) -> list[Message]:
        by_module: dict[int, dict[int, Received]] = {}
        for source, message in asking.items():
            by_module.setdefault(int(message.integers(1)[0]), {})[source] = message
        answers: list[Message] = [()] * self.communicator.size
        for module, requests in by_module.items():
            replies, pins = self.owners[module].answer(requests)
            for source, reply in replies.items():
                answers[source] = reply
            if self._pins is not None:
                self._pins += pins
        return answers

    def expect_gradients(self, pins: Sequence[PinnedLookup] = ()) -> None:
        """Call this from a backward pass. The exchange is queued before DDP's wait for its own."""
        if self._due is None:
            self._due, again = [], internals.keeps_graph()
            internals.after_backward(lambda: self._end_backward(again))
        self._due += pins

    @torch.no_grad()
    def _end_backward(self, again: bool) -> None:
        pins, self._due = self._due or [], None
        parts = zip(*(owner.collector.messages() for owner in self.owners), strict=True)
        messages = [list(itertools.chain(*own)) for own in parts]
        received = self._exchange_and_answer(Purpose.ENDING_A_BACKWARD_PASS, messages)
        for pin in pins:
            pin.note_backward(again)
        for owner in self.owners:
            owner.collector.deliver(received)
