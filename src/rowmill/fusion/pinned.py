"""Repeating a small fused call on tensors that the caller refills, with nothing left to prepare."""

import functools

import torch
from torch import Tensor, nn

from rowmill.fusion.forward import FusedForward
from rowmill.fusion.program import new_tensor
from rowmill.fusion.trace import Shortcut
from rowmill.kernels.jit import launch
from rowmill.kernels.jit.memory import Scratch


class PinnedCall:
    """`run()` computes `output` from what the arguments now hold, and gives 0 unless ids are bad.

    It may run only while `holds()`, or if nobody can have changed the model. One thread at a time
    may use it, and the arguments must keep their memory.
    """

    def __init__(self, shortcut: Shortcut, arguments: tuple[Tensor, ...]) -> None:
        joined = shortcut.joined
        self._guard, self._checks = (
            shortcut.trace.guard,
            (joined.guard_checks, joined.direct.checks),
        )
        self.output = new_tensor(joined.shapes[0])
        tensors = [arguments[cell.number] for cell in joined.direct.cells]
        words, memory = joined.filled(tensors, [self.output])
        self._held: tuple[object, Scratch] = (shortcut, arguments, words), memory
        self.launches = joined.launches_in(words)
        function, *prepared = launch.as_call(self.launches)
        self.run = functools.partial(function, *prepared)

    def holds(self) -> bool:
        model, tables = self._checks
        return bool(model.holds() and tables.holds()) and self._guard.values_hold()


def pin(model: nn.Module, *arguments: Tensor) -> PinnedCall | None:
    """The fused model's last call, if it was small, without gradients and like this one."""
    fused = vars(model).get("forward")
    shortcut = fused.shortcut if isinstance(fused, FusedForward) else None
    with torch.no_grad():
        if shortcut is None or not (shortcut.trace.gives_one and shortcut.run(arguments)):
            return None
    return PinnedCall(shortcut, arguments)
