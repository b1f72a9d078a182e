"""The pictures of `evaluate --plot`. Each collects rows as the metrics do, and is then drawn."""

import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from rowmill.recipes.data.features.rows import Targets
from rowmill.recipes.data.names import printable
from rowmill.recipes.monitor import log
from rowmill.recipes.tasks.supervised.label import sigmoid
from rowmill.recipes.tasks.supervised.ranking_metrics import RocCurve, SortedScores

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Names from the data are never read as formulas, and in an SVG file they stay text.
_STYLE = {"text.parse_math": False, "svg.fonttype": "none", "figure.dpi": 110}
_GUIDE: dict[str, Any] = {"color": "grey", "linestyle": "--", "linewidth": 1}
_LONGEST_NAME = 32
_BINS = 10  # of equal weight, in which predictions are compared with labels
_CURVE_POINTS = 500
_LOGIT_LIMIT, _LOGIT_STEPS = 24, 1024  # Logits are counted in this many steps for each unit.
_MOST_CLASSES, _MOST_WITH_FIGURES = 100, 25
_MOST_DOTS = 5000


class Plot(ABC):
    @abstractmethod
    def add(self, outputs: np.ndarray, targets: Targets) -> None:
        """Take in some rows, with their weights."""

    @abstractmethod
    def draw(self, figure: "Figure") -> None: ...

    def save(self, stream: BinaryIO, format: str, label: str, rows: int) -> None:
        """Draw the picture under a title that names the `label` column."""
        from matplotlib import style
        from matplotlib.figure import Figure

        with style.context(["default", _STYLE]), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            figure = Figure(layout="constrained")
            figure.suptitle(f"{_name(label)}, on {rows:,} rows")
            self.draw(figure)
            figure.savefig(stream, format=format)
        if format != "svg" and any("Glyph" in str(warning.message) for warning in caught):
            log.warning("the plot's font lacks letters of some names; an .svg file has them all")


class CurvesPlot(Plot):
    """Calibration, and the ROC and precision-recall curves, over all the outputs together.

    Args:
        truth: Returns for each of the rows' outputs whether its label is positive.
    """

    def __init__(self, truth: Callable[[Targets], np.ndarray]) -> None:
        self._truth = truth
        self._weights = np.zeros((2, 2 * _LOGIT_LIMIT * _LOGIT_STEPS + 1))  # by class and logit

    def add(self, outputs: np.ndarray, targets: Targets) -> None:
        steps = (outputs.clip(-_LOGIT_LIMIT, _LOGIT_LIMIT) + _LOGIT_LIMIT) * _LOGIT_STEPS
        cells = steps.round().astype(int) + self._weights.shape[1] * (self._truth(targets) > 0)
        weights = targets.weights_or_ones().repeat(outputs.shape[1])
        self._weights += np.bincount(cells.ravel(), weights, self._weights.size).reshape(2, -1)

    def draw(self, figure: "Figure") -> None:
        figure.set_size_inches(12.5, 4.5)
        calibration, roc, precision = figure.subplots(1, 3)
        logits = np.linspace(-_LOGIT_LIMIT, _LOGIT_LIMIT, self._weights.shape[1])
        self._draw_calibration(calibration, sigmoid(logits))
        limits = {"xlim": (-0.02, 1.02), "ylim": (-0.02, 1.02)}
        roc.set(title="ROC", xlabel="false positive rate", ylabel="true positive rate", **limits)
        precision.set(title="Precision and recall", xlabel="recall", ylabel="precision", **limits)
        curve = RocCurve(*(SortedScores(logits, weights) for weights in self._weights))
        if not curve.has_both_classes:
            for axes in (roc, precision):
                axes.text(0.5, 0.5, "undefined for rows of one class", ha="center")
            return
        negatives, positives = curve
        thresholds = np.union1d(_quantiles(negatives), _quantiles(positives))[::-1]
        recall = np.append(0, positives.at_least(thresholds) / positives.total)
        fallout = np.append(0, negatives.at_least(thresholds) / negatives.total)
        roc.plot(fallout, recall, label=f"AUC {curve.auc():.3f}")
        roc.plot([0, 1], [0, 1], label="chance", **_GUIDE)
        roc.legend(loc="lower right")
        precisions = curve.precision(thresholds)
        title = f"average precision {curve.average_precision():.3f}"
        precision.step(recall, np.append(precisions[0], precisions), label=title)
        share = positives.total / (positives.total + negatives.total)
        precision.axhline(share, label="chance", **_GUIDE)
        precision.legend(loc="upper right" if share < 0.3 else "lower left")

    def _draw_calibration(self, axes: "Axes", chances: np.ndarray) -> None:
        weights = self._weights.sum(0)
        # Where positives are rare, bins of equal weight would all lie at 0. So half of a bin's
        # size is its rows, and half is the positives that the model expects in it.
        sizes = weights / weights.sum() + weights * chances / (weights * chances).sum()
        bins = _bins(sizes)
        totals = np.bincount(bins, weights)
        predicted = np.bincount(bins, weights * chances)[totals > 0] / totals[totals > 0]
        observed = np.bincount(bins, self._weights[1])[totals > 0] / totals[totals > 0]
        end = min(1.1 * max(predicted.max(), observed.max()), 1)
        axes.plot(predicted, observed, "o-", label="model", clip_on=False)
        axes.plot([0, end], [0, end], label="true probabilities", **_GUIDE)
        axes.set(title="Calibration", xlabel="predicted probability", ylabel="share of positives")
        axes.set(xlim=(0, end), ylim=(0, end))
        axes.legend(loc="lower right" if observed[0] > end / 2 else "upper left")


class ConfusionPlot(Plot):
    """The confusion matrix of the commonest classes."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._classes = classes
        self._weights: Counter[int] = Counter()  # by true class * classes + predicted class

    def add(self, outputs: np.ndarray, targets: Targets) -> None:
        cells = targets.labels.astype(int) * len(self._classes) + outputs.argmax(1)
        distinct, places = np.unique(cells, return_inverse=True)
        weights = np.bincount(places, targets.weights_or_ones())
        self._weights.update(dict(zip(distinct.tolist(), weights.tolist(), strict=True)))

    def matrix(self) -> tuple[list[str], np.ndarray]:
        """Return the names of the classes that are shown, and weights by [true, predicted]."""
        count, weights = len(self._classes), np.array(list(self._weights.values()))
        true, predicted = np.divmod(list(self._weights), count)
        commonest = np.argsort(-np.bincount(true, weights, count), kind="stable")
        shown = np.sort(commonest[:_MOST_CLASSES])
        names = [_name(self._classes[number]) for number in shown]
        if count > len(shown):
            names.append(f"({count - len(shown):,} more)")
        places = np.full(count, len(shown))
        places[shown] = np.arange(len(shown))
        matrix = np.zeros((len(names), len(names)))
        np.add.at(matrix, (places[true], places[predicted]), weights)
        return names, matrix

    def draw(self, figure: "Figure") -> None:
        from matplotlib.colors import PowerNorm  # It lets small shares show.

        names, matrix = self.matrix()
        totals = matrix.sum(1, keepdims=True)
        percents = 100 * matrix / np.where(totals > 0, totals, 1)
        has_figures = len(names) <= _MOST_WITH_FIGURES
        cell = 0.3 if has_figures else 0.13  # in inches
        side = max(cell * len(names), 3) + 0.07 * max(map(len, names)) + 1.5
        figure.set_size_inches(side + 0.8, side)
        axes = figure.subplots()
        image = axes.imshow(percents, cmap="Blues", norm=PowerNorm(0.5, 0, 100))
        figure.colorbar(image, shrink=0.7, label="% of the true class")
        for (row, column), percent in np.ndenumerate(percents):
            if percent and has_figures:
                text = f"{percent:.0f}" if percent >= 1 else "<1"
                color = "white" if percent > 35 else "black"
                axes.text(column, row, text, ha="center", va="center", color=color, fontsize=8)
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names)), names)
        axes.tick_params(labelsize=10 if has_figures else 7)
        axes.set(title="Confusion matrix", xlabel="predicted class", ylabel="true class")


class ErrorsPlot(Plot):
    """A regression's errors against its predictions, and their distribution.

    Args:
        centre: The label that an output of 0 stands for.
        spread: The outputs' unit.
    """

    def __init__(self, centre: float, spread: float) -> None:
        self._centre, self._spread = centre, spread
        self._parts: list[np.ndarray] = []

    def add(self, outputs: np.ndarray, targets: Targets) -> None:
        part = np.stack([outputs[:, 0], targets.labels - outputs[:, 0], targets.weights_or_ones()])
        self._parts.append(part[:, part[2] > 0])

    def draw(self, figure: "Figure") -> None:
        rows = np.hstack(self._parts)
        outputs, errors, weights = rows[:, np.argsort(rows[0])]
        predicted, errors = outputs * self._spread + self._centre, errors * self._spread
        figure.set_size_inches(10.5, 4.8)
        scatter, histogram = figure.subplots(1, 2, sharey=True, width_ratios=(3, 1))
        # A heavier row is likelier to be drawn.
        lots = np.random.default_rng(0).exponential(size=len(weights)) / weights
        dots = np.argsort(lots)[:_MOST_DOTS]
        title = "rows" if len(dots) == len(weights) else f"{len(dots):,} of the rows"
        opacity = np.clip(300 / len(dots), 0.2, 0.8)
        scatter.scatter(predicted[dots], errors[dots], 9, alpha=opacity, linewidths=0, label=title)
        _, bins = np.unique(_bins(weights)[outputs.searchsorted(outputs)], return_inverse=True)
        totals = np.bincount(bins, weights)
        means = (np.bincount(bins, weights * own) / totals for own in (predicted, errors))
        scatter.plot(*means, "o-", color="C1", label="mean error")
        scatter.axhline(0, **_GUIDE)
        scatter.set(title="Errors", xlabel="prediction", ylabel="label less prediction")
        scatter.legend(loc="upper right")
        histogram.hist(errors, 40, weights=100 * weights / weights.sum(), orientation="horizontal")
        histogram.set(title="Their distribution", xlabel="% of the rows")


def _bins(sizes: np.ndarray) -> np.ndarray:
    """Number consecutive bins of about equal summed size, and return each place's bin."""
    middles = (sizes.cumsum() - sizes / 2) / sizes.sum()
    return np.minimum(middles * _BINS, _BINS - 1).astype(int)


def _quantiles(scores: SortedScores) -> np.ndarray:
    places = scores.weights.cumsum().searchsorted(np.linspace(0, scores.total, _CURVE_POINTS))
    return scores.scores[places.clip(max=len(scores.scores) - 1)]


def _name(text: str) -> str:
    """Return a name from the data on one short line, with its control characters spelled out."""
    if len(text) > _LONGEST_NAME:
        text = f"{text[: _LONGEST_NAME // 2]}…{text[1 - _LONGEST_NAME // 2 :]}"
    return printable(text)
