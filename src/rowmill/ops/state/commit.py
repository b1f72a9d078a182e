"""Writes that happen all together or not at all, whenever Ctrl-C comes.

Python runs a signal's handler only between two of its own instructions. A commit is a list of
native callables, which one call of a built-in works through, so no handler can fall between them.
"""

import collections
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from rowmill.kernels.jit import launch

_exhaust = collections.deque[object](maxlen=0).extend


class Commit:
    """This collects writes, which `run` makes in order.

    All that can fail must be done beforehand.
    """

    __slots__ = ("_calls", "_launches", "_memory")

    def __init__(self) -> None:
        self._calls: list[tuple[Any, ...]] = []  # each a function and its arguments
        self._launches: list[launch.Launch] = []
        self._memory: list[object] = []

    def launch(self, prepared: launch.Launch, memory: object = None) -> None:
        """Run a kernel that reports nothing. `memory` is kept alive for it."""
        self._launches.append(prepared)
        self._memory.append(memory)

    def call(self, function: Callable[..., object], /, *arguments: object) -> None:
        """Call a function that is not written in Python, such as a tensor's method."""
        if self._launches:
            self._calls.append(launch.as_call(b"".join(self._launches)))
            self._launches.clear()
        self._calls.append((function, *arguments))

    def note(self, *call: object) -> None:
        """Add a call whose write no kernel reads or makes, so that launches may pass it."""
        self._calls.append(call)

    def note_each(self, function: Callable[..., object], /, *arguments: Iterable[object]) -> None:
        """Add, as `note` does, each call that `map` would make."""
        self._calls.append((_exhaust, map(function, *arguments)))

    def update(self, owner: object, /, **attributes: object) -> None:
        """Assign plain attributes of an object."""
        self._calls.append((vars(owner).update, attributes))

    def run(self) -> None:
        if self._launches:
            self._calls.append(launch.as_call(b"".join(self._launches)))
        _exhaust(itertools.starmap(operator.call, self._calls))
