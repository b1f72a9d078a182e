"""The keywords that the optimizers share, with one another and with torch's."""

from typing import TypedDict

from rowmill.optim.engine.base import Names, Row, RowOptimizer


class StepKeywords(TypedDict, total=False):
    """`RowOptimizer` describes these, and those of the next two classes."""

    nonfinite: str
    stochastic_rounding: bool
    seed: int | None


class SharedKeywords(StepKeywords, total=False):
    max_norm: float | None


class DecayKeywords(SharedKeywords, total=False):
    weight_decay: float
    decay: str


class TorchNamesake(RowOptimizer):
    """This is an optimizer that torch has too, and whose arguments and defaults it takes.

    Torch's `foreach` and `fused` choose among implementations of the same step. Here the step is
    always one fused kernel, so any value of them is accepted.
    """

    def _gradient(self, g: Row, h: Names) -> Row:
        return -g if h.maximize else g

    def _refuse(self, **unsupported: bool) -> None:
        for name, wanted in unsupported.items():
            if wanted:
                raise ValueError(f"{type(self).__name__} does not support {name}=True")
