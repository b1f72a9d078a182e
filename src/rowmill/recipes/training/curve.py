"""The picture of the learning curve.

Every run draws it, so it is drawn with Pillow: matplotlib would add most of a second to each.
"""

import io
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from rowmill.recipes.models.folder.record import Progress
from rowmill.recipes.settings import metric_titles
from rowmill.recipes.tasks.base import LearningTask

Points = Sequence[tuple[float, float]]  # epochs and values

# Sizes are in pixels of a drawing that is then halved, which smooths its lines.
_PANEL_WIDTH, _HEIGHT = 1000, 800
_LEFT, _RIGHT, _TOP, _BOTTOM = 160, 960, 100, 690
_COLOURS = {"training": "grey", "validation": "#1f77b4", "kept": "#ff7f0e"}


def draw(progress: Progress, task: LearningTask) -> bytes:
    """Return a PNG of the training and validation loss, and beside it the task's next metric."""
    losses = [(epoch, *task.training_metric(total / rows)) for epoch, total, rows in progress.curve]
    _, loss_name, first_loss = losses[0]
    titles = metric_titles({loss_name: first_loss} | progress.history[0])
    picture = Image.new("RGB", (2 * _PANEL_WIDTH, _HEIGHT), "white")
    for place, name in enumerate(list(titles)[:2]):
        training = [(epoch, loss) for epoch, own, loss in losses if own == name]
        checks = [check for check in progress.history if check.get(name) is not None]
        validation = [(check["epoch"], check[name]) for check in checks]
        panel = _panel(titles[name], training, validation, progress.best_at, losses[-1][0])
        picture.paste(panel, (place * _PANEL_WIDTH, 0))
    picture.reduce(2).save(stored := io.BytesIO(), format="png", compress_level=1)
    return stored.getvalue()


def _panel(
    title: str, training: Points, validation: Points, kept: float, epochs: float
) -> Image.Image:
    training, validation = (
        [point for point in own if math.isfinite(point[1])] for own in (training, validation)
    )
    values = [value for _, value in (*training, *validation)] or [0.0]
    across, upward = _ticks(0, max(epochs, kept)), _ticks(min(values), max(values))

    def x_of(epoch: float) -> float:
        return float(np.interp(epoch, (across[0], across[-1]), (_LEFT, _RIGHT)))

    def y_of(value: float) -> float:
        return float(np.interp(value, (upward[0], upward[-1]), (_BOTTOM, _TOP)))

    panel = Image.new("RGB", (_PANEL_WIDTH, _HEIGHT), "white")
    pen, font, middle = ImageDraw.Draw(panel), ImageFont.load_default(28), (_LEFT + _RIGHT) / 2
    pen.text((middle, _TOP - 60), title, "black", ImageFont.load_default(34), "mm")
    pen.text((middle, _BOTTOM + 70), "epoch", "black", font, "mm")
    for tick in across:
        pen.line([(x_of(tick), _TOP), (x_of(tick), _BOTTOM)], "#e5e5e5", 2)
        pen.text((x_of(tick), _BOTTOM + 26), f"{tick:.6g}", "black", font, "mm")
    for tick in upward:
        pen.line([(_LEFT, y_of(tick)), (_RIGHT, y_of(tick))], "#e5e5e5", 2)
        pen.text((_LEFT - 14, y_of(tick)), f"{tick:.6g}", "black", font, "rm")

    lines: dict[str, Points] = {
        "training": [(x_of(epoch), y_of(value)) for epoch, value in training],
        "validation": [(x_of(epoch), y_of(value)) for epoch, value in validation],
        "kept": [(x_of(kept), _TOP), (x_of(kept), _BOTTOM)],
    }
    for place, name in enumerate(name for name, points in lines.items() if points):
        pen.line(lines[name], _COLOURS[name], 4, joint="curve")
        pen.text((_LEFT + 170 * place, _TOP - 20), name, _COLOURS[name], font, "lm")
    for x, y in lines["validation"]:
        pen.ellipse((x - 8, y - 8, x + 8, y + 8), _COLOURS["validation"])
    return panel


def _ticks(low: float, high: float) -> list[float]:
    """Return about five round numbers, from one at or below `low` to one at or above `high`."""
    if math.isclose(low, high, rel_tol=1e-5, abs_tol=1e-30):
        margin = abs(low) / 100 or 1.0
        low, high = low - margin, high + margin
    least_step = (high - low) / 5
    unit = 10.0 ** math.floor(math.log10(least_step))
    step = next(unit * times for times in (1, 2, 5, 10, 20) if unit * times >= least_step)
    return [step * count for count in range(math.floor(low / step), math.ceil(high / step) + 1)]
