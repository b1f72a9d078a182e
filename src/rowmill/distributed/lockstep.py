"""Keeps the ranks of one model in step, though they may make different lookups.

A lookup is a round: every rank sends its requests, if any, and answers the others'. A rank that has
finished its forward or backward pass goes on answering until all have finished.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from rowmill.distributed.agreement import agree_on_decay
from rowmill.distributed.owner import Owner
from rowmill.distributed.peers import Doing, Message, Peers, Received
from rowmill.ops import internals
from rowmill.ops.keys.keymap import is_recomputing
from rowmill.ops.keys.pins import PinnedLookup
from rowmill.ops.state.table import stored_rows


class Rounds:
    """One distributed model's exchanges. `owners` has an entry for each of its table modules."""

    def __init__(self, peers: Peers) -> None:
        self.peers = peers
        self.owners: list[Owner] = []
        self._pins: list[PinnedLookup] | None = None  # of the forward pass that is running
        self._due: list[PinnedLookup] | None = None  # of the backward pass that is running
        self._aligned = False

    def __reduce__(self) -> Any:
        return self.peers.__reduce__()

    @contextlib.contextmanager
    def forward_pass(self) -> Iterator[list[Any]]:
        """Wraps a model's forward, or a lone lookup. The block adds its outputs to the list."""
        outputs: list[Any] = []
        if self._pins is not None or is_recomputing():
            yield outputs
            return
        self._pins, self._due = [], None
        try:
            with self.peers.failing_together():
                self._begin()
                yield outputs
                self._meet(Doing.ENDING_A_FORWARD_PASS)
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
        """Make small tables equal, which may have been initialised after `distribute`."""
        weights = [weight for owner in self.owners for weight in owner.weights()]
        agree_on_decay(self.peers, Doing.SETTING_UP, weights)
        for owner in self.owners:
            for weight, rows in zip(owner.weights(), owner.placement.small_rows, strict=True):
                self.peers.copy_from_first(stored_rows(weight).detach()[:rows])
        self._aligned = True

    @internals.outside_graphs
    def _follow(self, outputs: list[Any], pins: list[PinnedLookup]) -> None:
        """Any backward pass must end with an exchange, also if it reaches no table on this rank."""
        tensors = [
            tensor for tensor in internals.find_tensors(outputs) if tensor.grad_fn is not None
        ]
        for tensor in tensors:
            tensor.register_hook(lambda _: self.expect_gradients(pins))
        for pin in () if tensors else pins:
            pin.wait_for_replay()

    def ask(self, requests: Sequence[Message]) -> list[Received]:
        return self._meet(Doing.LOOKING_UP, requests)

    @internals.outside_graphs
    def _meet(self, doing: Doing, messages: Sequence[Message] | None = None) -> list[Received]:
        """Exchange messages, and answer the lookups of any ranks that ask meanwhile.

        A rank that looks up gets its answers. Any other goes on until nobody asks, and then gets
        the other ranks' messages.
        """
        while True:
            doings, received = self.peers.exchange(doing, messages)
            asking = {r: received[r] for r, other in enumerate(doings) if other == Doing.LOOKING_UP}
            if not asking:
                return received
            with self.peers.failing_together():
                _, answers = self.peers.exchange(Doing.ANSWERING, self._answer(asking))
            if doing == Doing.LOOKING_UP:
                return answers

    def _answer(self, asking: dict[int, Received]) -> list[Message]:
        by_module: dict[int, dict[int, Received]] = {}
        for source, message in asking.items():
            by_module.setdefault(int(message.integers(1)[0]), {})[source] = message
        answers: list[Message] = [()] * self.peers.size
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
        received = self._meet(Doing.ENDING_A_BACKWARD_PASS, messages)
        for pin in pins:
            pin.note_backward(again)
        for owner in self.owners:
            owner.collector.deliver(received)
