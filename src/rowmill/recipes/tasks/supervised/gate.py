"""Telling a bad day's labels from honest news, by comparing them with the model's predictions."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowmill.recipes.data.features.rows import Targets
from rowmill.recipes.data.names import shown
from rowmill.recipes.data.reading.chunk import Chunk
from rowmill.recipes.models.folder.record import Metrics
from rowmill.recipes.tasks.gate import ENOUGH_ROWS, SURE, lost_signal
from rowmill.recipes.tasks.supervised.label import RowLabel

_FEWEST_EXPECTED = 12  # rows with another label, for their absence to be no chance
# A class's odds are refused when they seem this many times off, and surely are the second.
_SEEMING_ODDS, _SURE_ODDS = 6.0, 2.0
_USUAL_ODDS = 1.25  # Odds swing by this factor from day to day, without any thinning.
_UNIT_FACTOR = 1.8  # between the mean label and the mean prediction
# These are in training's standard deviations: for any one label, for the median label's distance
# from the mean, and for the median error.
_FAR_ALONE, _FAR_TOGETHER, _FAR_FROM_PREDICTION = 100, 10, 1.5
_ENOUGH_FAR = 5  # labels, for their median


class Scored(NamedTuple):
    """Some rows' labels, with the outputs that the model gives for them, in float64."""

    label: RowLabel
    outputs: Tensor
    targets: Targets
    constant: Sequence[float]  # the best outputs for training's labels without any column

    @property
    def weights(self) -> Tensor:
        """A column of the rows' weights, with a mean of 1."""
        weights = torch.from_numpy(self.targets.weights_or_ones())
        return (weights / weights.mean())[:, None]

    def where(self, chosen: np.ndarray) -> "Scored":
        rows = np.flatnonzero(chosen)
        return self._replace(outputs=self.outputs[rows], targets=self.targets.take(rows))

    def derivatives(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The loss's first and second derivatives at each of these outputs.

        The first is the predicted label less the true one. The second is the label's variance, as
        the model sees it.
        """
        with torch.enable_grad():
            outputs = outputs.detach().clone().requires_grad_()
            loss = self.label.row_losses(outputs, self.targets).sum()
            (errors,) = torch.autograd.grad(loss, outputs, create_graph=self.label.outputs == 1)
            if self.label.outputs == 1:
                return errors.detach(), torch.autograd.grad(errors.sum(), outputs)[0]
        chances = self.label.estimates(outputs.detach())["probabilities"]
        return errors, chances * (1 - chances)

    def has_one_label(self) -> bool:
        errors, _ = self.derivatives(torch.zeros_like(self.outputs))
        return bool((errors == errors[0]).all())

    def is_chosen_by_class(self) -> bool:
        """Whether usual classes are absent, and so are the rows that the model would give them.

        A part of a file that is sorted by its label looks so. Its labels are right, but their
        shares say nothing of the rows to come.
        """
        if self.targets.lists is not None or len(self.constant) < 2 or not len(self.outputs):
            return False
        is_absent = np.bincount(self.targets.labels, minlength=len(self.constant)) == 0
        usual = float(torch.tensor(self.constant).softmax(0)[is_absent].sum())
        predicted = float(self.outputs.softmax(1).mean(0)[is_absent].sum())
        return usual > 0.1 and predicted < usual / 2

    def level_shift(self) -> Tensor:
        """What to add to each output so that, on the whole, the predictions match these labels."""
        return _shift(lambda shift: self.derivatives(self.outputs + shift), self.weights)[0]


def _shift(
    derivatives: Callable[[Tensor], tuple[Tensor, Tensor]], weights: Tensor
) -> tuple[Tensor, Tensor]:
    """The best shift of each output and its standard error, by damped Newton steps.

    A weak normal prior keeps the shift finite where a class is absent.
    """
    shift, prior = torch.zeros(1, dtype=torch.float64), 0.25
    for _ in range(20):
        errors, variances = derivatives(shift)
        curvature = (weights * variances).sum(0) + prior
        step = ((weights * errors).sum(0) + prior * shift) / curvature
        shift = shift - (0.7 * step).clamp(-1, 1)
        if step.abs().max() < 0.01:
            break
    return shift, ((weights.square() * variances).sum(0) + prior).sqrt() / curvature


class LabelGate:
    """Refuses labels that do not follow the predictions. A subclass knows its kind of label.

    Each method returns its evidence of a bad day, or None.
    """

    def check_chunk(self, chunk: Chunk, targets: Targets, training_rows: int) -> str | None:
        """Judge rows as they are read, while their lines can still be named."""
        return None

    def check_sample(self, every: Scored, familiar: Scored, validation: Metrics) -> str | None:
        """Judge a sample of the new rows.

        Args:
            every: Those that have a weight.
            familiar: Those of them for which the model's predictions should hold.
            validation: The model's metrics when it was trained.
        """
        found = None
        if len(every.outputs) >= ENOUGH_ROWS and every.has_one_label():
            found = self._one_label(every)
        if not found and len(familiar.outputs) >= ENOUGH_ROWS:
            found = self._other_level(familiar) or _unrelated_labels(familiar, validation)
        return found

    def _one_label(self, rows: Scored) -> str | None:
        return None

    def _other_level(self, rows: Scored) -> str | None:
        return None


class ClassGate(LabelGate):
    """For a label of one class a row, or of several."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._classes = classes

    def _one_label(self, rows: Scored) -> str | None:
        losses = rows.label.row_losses(rows.outputs, rows.targets)
        what = "is the same"
        if rows.targets.lists is None:
            what = f"has one class only, {shown(self._classes[rows.targets.labels[0]])},"
        return _too_few_others(rows, what, 1 - (-losses).exp())

    def _other_level(self, rows: Scored) -> str | None:
        """Thinning a class tenfold moves its odds tenfold, however well the model predicts it."""
        label, weights = rows.label, rows.weights
        estimates = label.estimates(rows.outputs)
        chances = estimates.get("probabilities", estimates["probability"][:, None])
        truth = chances - rows.derivatives(rows.outputs)[0]
        names = [shown(name) for name in self._classes[-label.outputs :]]
        found = _other_odds(label.name, names, chances, truth, weights)
        if found and not rows.is_chosen_by_class():
            if label.outputs == 1 and rows.targets.lists is None:
                return f"{found} Does --negative-rate say what share of the negatives they kept?"
            return found
        if label.outputs > 1 and (found := _swapped_classes(rows, names, truth)):
            return found
        # With several labels a row, the negatives are the rows that have none.
        surely_none = (1 - chances.sum(1, keepdim=True)).clamp(min=0)
        has_none = (truth.sum(1, keepdim=True) < 0.5).double()
        if rows.targets.lists is None or surely_none.mean() <= max(float(has_none.mean()), 0.3):
            return None
        return _other_odds(label.name, ["empty"], surely_none, has_none, weights)


def looks_unthinned(rows: Scored, whole: RowLabel) -> str | None:
    """Say so if the labels surely suit the task for `whole` rows better than the rows' own."""
    if rows.label == whole or len(rows.outputs) < ENOUGH_ROWS:
        return None
    gap = float(rows.label.as_logged(torch.zeros(1)))
    shift, error = _shift(lambda shift: rows.derivatives(rows.outputs + shift), rows.weights)
    if float(shift + 2 * error) > -max(gap / 2, math.log(_USUAL_ODDS)):
        return None
    return (
        "the rows have so many negatives that they seem not to be thinned as training's were; "
        "give the share that they kept as --negative-rate, which is 1 for all"
    )


def _swapped_classes(rows: Scored, names: Sequence[str], truth: Tensor) -> str | None:
    """Find a class that still occurs, but no longer in the rows where it is the likeliest."""
    chances = rows.label.estimates(rows.outputs + rows.level_shift())["probabilities"]
    confidence, guesses = (own.numpy() for own in chances.max(1))
    is_true, count = (truth > 0.5).numpy(), len(names)
    hits = np.bincount(guesses, is_true[np.arange(len(guesses)), guesses], count)
    expected = np.bincount(guesses, confidence, count)
    errors = np.sqrt(np.bincount(guesses, confidence * (1 - confidence), count))
    occurs = np.minimum(is_true.sum(0), expected) >= _FEWEST_EXPECTED
    # A common class is right in some of those rows by chance, which shows nothing.
    by_chance = np.bincount(guesses, minlength=count) * is_true.mean(0)
    least = np.maximum(0.3 * expected, np.where(expected > 2 * by_chance, by_chance, 0))
    is_lost = occurs & (hits < least) & (expected - hits > SURE * errors)
    if not is_lost.any():
        return None
    worst = int(((expected - hits) * is_lost).argmax())
    return (
        f"the label {shown(rows.label.name)} is {names[worst]} in {hits[worst]:,.0f} of the "
        f"{(guesses == worst).sum():,} rows that the model takes for that class, where it expects "
        f"{expected[worst]:,.0f}; are two classes flipped, or are the labels shuffled?"
    )


def _other_odds(
    column: str, names: Sequence[str], chances: Tensor, truth: Tensor, weights: Tensor
) -> str | None:
    """Compare how often each of the named outcomes is true with its predicted chances."""
    logits = chances.logit(1e-12)

    def derivatives(shift: Tensor) -> tuple[Tensor, Tensor]:
        shifted = (logits + shift).sigmoid()
        return shifted - truth, shifted * (1 - shifted)

    shifts, errors = _shift(derivatives, weights)
    sizes = shifts.abs()
    is_off = (sizes > math.log(_SEEMING_ODDS)) & (sizes - 3 * errors > math.log(_SURE_ODDS))
    shares, predicted = (weights * truth).mean(0), (weights * chances).mean(0)
    gaps = (shares - predicted).abs() * is_off
    # One of many small classes may well come into fashion.
    if gaps.sum() <= 0.1 * torch.minimum(shares, 1 - shares).sum():
        return None
    worst = int(gaps.argmax())
    return (
        f"the label {shown(column)} is {names[worst]} in {abs(shares[worst]):.1%} of "
        f"{len(truth):,} rows, where the model expects {predicted[worst]:.1%}; was a class "
        "thinned out, are the labels flipped, or is a column in another unit?"
    )


class NumberGate(LabelGate):
    """For a label that the model predicts in standard units, with this mean and deviation."""

    def __init__(self, centre: float, spread: float) -> None:
        self._centre, self._spread = centre, spread

    def check_chunk(self, chunk: Chunk, targets: Targets, training_rows: int) -> str | None:
        """Name a placeholder such as 999999, which would ruin the model even alone.

        None of n labels can lie more than the root of n standard deviations from their mean.
        """
        counted = np.flatnonzero(targets.weights_or_ones() > 0)
        distances = np.abs(targets.labels[counted])
        is_far = distances > max(_FAR_ALONE, training_rows**0.5)
        if len(counted) >= _ENOUGH_FAR and np.median(distances) > _FAR_TOGETHER:
            is_far = distances > _FAR_TOGETHER
        if not is_far.any():
            return None
        row = int(counted[is_far.argmax()])
        return (
            f"{chunk.where(row)}: the label is {self._raw(targets.labels[row]):.6g}, far from "
            f"training's mean {self._centre:.6g}, whose standard deviation was "
            f"{self._spread:.6g}; is it a placeholder, or in another unit?"
        )

    def _raw(self, standardised: float) -> float:
        return standardised * self._spread + self._centre

    def _one_label(self, rows: Scored) -> str | None:
        squares = (rows.outputs[:, 0] - rows.targets.labels[0]).square()
        what = f"is {round(self._raw(rows.targets.labels[0]), 9):.6g}"
        return _too_few_others(rows, what, squares / (1 + squares))  # Cantelli's inequality

    def _other_level(self, rows: Scored) -> str | None:
        weights, predicted = rows.weights[:, 0], rows.outputs[:, 0]
        errors = torch.from_numpy(rows.targets.labels) - predicted
        bias = float((weights * errors).mean())
        noise = max(float(errors.std()), 1.0) * float(weights.norm()) / len(errors)
        expected = self._raw(float((weights * predicted).mean()))
        found = expected + bias * self._spread
        # A ratio means nothing for labels that lie evenly on both sides of 0. Those that are
        # mostly 0 and never below, such as spending, swing as a rate does.
        factor = math.inf
        if abs(expected) > 0.25 * self._spread:
            factor = _UNIT_FACTOR
        elif expected > 0 and self._raw(rows.targets.labels.min()) > -1e-6 * self._spread:
            factor = _SEEMING_ODDS
        has_ratio = factor < math.inf and abs(bias) > SURE * noise
        is_scaled = has_ratio and not 1 / factor < found / expected < factor
        typical = float(errors.abs().median())
        if not is_scaled and typical <= _FAR_FROM_PREDICTION:
            return None
        return (
            f"the label {shown(rows.label.name)} averages {found:.6g} in {len(errors):,} rows, "
            f"where the model expects {expected:.6g}, and the median error is "
            f"{typical * self._spread:.4g}; is it in another unit?"
        )


def _too_few_others(rows: Scored, what: str, chances_of_another: Tensor) -> str | None:
    if (expected := float(chances_of_another.sum())) < _FEWEST_EXPECTED:
        return None
    return (
        f"the label {shown(rows.label.name)} {what} in {len(rows.outputs):,} rows, where the model "
        f"expects {expected:,.0f} of them to differ"
    )


def _unrelated_labels(rows: Scored, validation: Metrics) -> str | None:
    """Compare how the labels vary with the outputs, and how the model expects them to."""
    label, weights = rows.label, rows.weights
    outputs = rows.outputs + rows.level_shift()
    level = (weights * outputs).mean(0).expand_as(outputs)
    centred = weights * (outputs - level)
    (errors, variances), (plain_errors, _) = rows.derivatives(outputs), rows.derivatives(level)
    shortfalls = (centred * errors).sum(1)
    observed = -float((centred * plain_errors).sum(1).mean())
    expected = observed + float(shortfalls.mean())
    variance = max(float(shortfalls.var()), float((centred.square() * variances).sum(1).mean()))

    # Where the columns that matter do not vary, the outputs are noise and say nothing.
    plain_loss = float((weights[:, 0] * label.row_losses(level, rows.targets)).mean())
    at_stake = max(expected, abs(observed)) / 2
    skill = 1 - label.reported(max(plain_loss - at_stake, 0)) / label.reported(plain_loss + 1e-12)
    constant = validation.get(f"constant_{label.objective}")
    if constant and skill < 0.2 * (1 - validation[label.objective] / constant):
        return None
    if validation.get("beats_constant") is False:
        expected = 0.0
    problem = lost_signal(observed, expected, math.sqrt(variance / len(outputs)))
    return problem and f"the labels in {shown(label.name)} {problem}"
