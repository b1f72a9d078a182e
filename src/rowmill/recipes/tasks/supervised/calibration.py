"""Correcting a model's confidence on held-out rows, inside its own last layers."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from rowmill.recipes.data.features.rows import EncodedRows, Targets
from rowmill.recipes.models.base import TableModel
from rowmill.recipes.tasks.supervised import scoring
from rowmill.recipes.tasks.supervised.label import RowLabel

# How far the slope and the shift are expected to lie from 1 and 0. Few rows move them little.
_PRIOR_SPREAD = (0.5, 0.15)


class Calibration(NamedTuple):
    """Each output `z` becomes `slope * z + offset`."""

    slope: float
    offsets: list[float]

    @torch.no_grad()
    def fold_into(self, model: TableModel) -> None:
        layers = model.output_layers()
        for parameter in (p for layer in layers for p in layer.parameters()):
            parameter.mul_(self.slope)
        layers[0].bias.add_(torch.tensor(self.offsets))


def fit(model: TableModel, task: RowLabel, held: Iterable[EncodedRows]) -> Calibration:
    """One slope, about each output's mean, and one shift for all outputs: Platt's scaling."""
    outputs, targets = scoring.first_outputs(model, task, held)
    means = outputs.mean(0)
    stretch, shift = _newton(task, outputs, outputs - means, targets)
    return Calibration(1 + stretch, (shift - stretch * means).tolist())


def _newton(task: RowLabel, outputs: Tensor, centred: Tensor, targets: Targets) -> list[float]:
    def cost(change: Tensor) -> Tensor:
        loss = task.loss(outputs + change[0] * centred + change[1], targets)
        return (
            loss.double() * len(outputs) + (change / torch.tensor(_PRIOR_SPREAD)).square().sum() / 2
        )

    change = torch.zeros(2)
    for _ in range(8):
        value = cost(change.requires_grad_())
        (slope,) = torch.autograd.grad(value, change, create_graph=True)
        curvature = torch.stack(
            [torch.autograd.grad(s, change, retain_graph=True)[0] for s in slope]
        )
        with torch.no_grad():
            step = torch.linalg.solve_ex(curvature, slope)[0]
            if not step @ slope > 0.01:  # too little is left to gain
                break
            shorter = (change - step / 2**halvings for halvings in range(6))
            change = next((c for c in shorter if c[0] > -1 and cost(c) < value), change).detach()
    return change.tolist()
