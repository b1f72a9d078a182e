"""The learning-curve picture. Importing a plotting library would take longer than many runs do."""

import io
import math
from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from rowmill.recipes.settings import METRIC_TITLES
from rowmill.recipes.tasks.base import LearningTask
from rowmill.recipes.training.learner import Progress

_PANEL, _HEIGHT = 500, 400
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 20, 45, 50  # a panel's margins
_GREY, _BLUE, _ORANGE = "#999999", "#1f77b4", "#ff7f0e"


class _Line(NamedTuple):
    name: str
    colour: str
    points: Sequence[tuple[float, float | None]]  # (epoch, value)


def draw(progress: Progress, task: LearningTask) -> bytes:
    """A PNG of the training and validation loss, and beside it the task's next metric."""
    assert progress.best is not None
    names = [name for name in METRIC_TITLES if name in progress.best][:2]
    loss, quality = (
        _Line("validation", _BLUE, [(record["epoch"], record[name]) for record in progress.history])
        for name in names
    )
    points = [(epoch, task.reported(total / rows)) for epoch, total, rows in progress.curve]
    training = _Line("training", _GREY, points)
    panels = [(names[0], [training, loss]), (names[1], [quality])]
    if f"train_{names[0]}" not in progress.best:  # Validation ranks items, and has no loss.
        panels = [("logloss", [training]), (names[0], [loss])]
    image = Image.new("RGB", (2 * _PANEL, _HEIGHT), "white")
    for position, (name, lines) in enumerate(panels):
        image.paste(
            _panel(METRIC_TITLES[name], lines, progress.best["epoch"]), (position * _PANEL, 0)
        )
    image.save(stored := io.BytesIO(), "PNG", compress_level=1)
    return stored.getvalue()


def _panel(title: str, lines: Sequence[_Line], kept: float) -> Image.Image:
    image = Image.new("RGB", (_PANEL, _HEIGHT), "white")
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(14)
    shown = [
        [(x, y) for x, y in line.points if y is not None and math.isfinite(y)] for line in lines
    ]
    values = [y for points in shown for _, y in points] or [0.5]
    epochs = math.ceil(max(x for line in lines for x, _ in line.points))
    margin = (max(values) - min(values)) / 20 or abs(values[0]) / 100 or 0.01
    low, high = min(values) - margin, max(values) + margin
    right, bottom = _PANEL - _RIGHT, _HEIGHT - _BOTTOM

    def place(epoch: float, value: float) -> tuple[float, float]:
        across, up = epoch / (epochs * 1.03), (value - low) / (high - low)
        return _LEFT + across * (right - _LEFT), bottom - up * (bottom - _TOP)

    step = 10.0 ** math.floor(math.log10((high - low) / 2))
    step *= next(factor for factor in (1, 2, 5) if (high - low) / (step * factor) <= 8)
    for tick in range(math.ceil(low / step), math.floor(high / step) + 1):
        y = place(0, tick * step)[1]
        pen.line([(_LEFT, y), (right, y)], "#eeeeee")
        pen.text((_LEFT - 6, y), f"{tick * step:.6g}", "black", font, "rm")
    for epoch in range(0, epochs + 1, math.ceil(epochs / 10)):
        pen.text((place(epoch, low)[0], bottom + 6), str(epoch), "black", font, "mt")
    pen.line([place(kept, low), place(kept, high)], _ORANGE)
    pen.rectangle([(_LEFT, _TOP), (right, bottom)], outline="black")
    pen.text(((_LEFT + right) / 2, _HEIGHT - 8), "epoch", "black", font, "ms")
    for line, points in zip(lines, shown, strict=True):
        pen.line([place(*point) for point in points], line.colour, 2)
        for x, y in (place(*point) for point in points if line.colour == _BLUE):
            pen.ellipse([(x - 4, y - 4), (x + 4, y + 4)], line.colour)
    legend = [(title, "black"), *((line.name, line.colour) for line in lines), ("kept", _ORANGE)]
    for position, (name, colour) in enumerate(legend):
        pen.text((_LEFT + 100 * position, _TOP - 10), name, colour, font, "ls")
    return image
