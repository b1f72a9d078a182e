"""How well scores put positive rows above negative ones: AUC, average precision and GAUC."""

from typing import NamedTuple

import numpy as np


class SortedScores:
    """One class's scores in rising order, with their weights.

    Args:
        weights: By default each score weighs 1.
    """

    def __init__(self, scores: np.ndarray, weights: np.ndarray | None = None) -> None:
        if weights is None:
            self.scores, self.weights = np.sort(scores), np.ones(len(scores))
        else:
            counted = np.flatnonzero(weights)
            order = counted[np.argsort(scores[counted])]
            self.scores, self.weights = scores[order], weights[order].astype(float)
        self._below = np.append(0, self.weights.cumsum())
        self.total = float(self._below[-1])

    def at_least(self, thresholds: np.ndarray) -> np.ndarray:
        """Return the weight of the scores that reach each threshold."""
        return self.total - self._below[self.scores.searchsorted(thresholds, "left")]

    def above(self, thresholds: np.ndarray) -> np.ndarray:
        """Return the weight of the scores that exceed each threshold."""
        return self.total - self._below[self.scores.searchsorted(thresholds, "right")]


class RocCurve(NamedTuple):
    """The scores of both classes, from which the ROC and precision-recall curves follow."""

    negatives: SortedScores
    positives: SortedScores

    @property
    def has_both_classes(self) -> bool:
        return self.negatives.total > 0 and self.positives.total > 0

    def auc(self) -> float | None:
        """Return the chance that a positive outscores a negative, with ties counting half."""
        if not self.has_both_classes:
            return None
        negatives, positives = self
        ahead = (negatives.at_least(positives.scores) + negatives.above(positives.scores)) / 2
        return 1 - float((ahead * positives.weights).sum()) / (positives.total * negatives.total)

    def average_precision(self) -> float | None:
        """Return the mean over the positives of the precision at each one's own score."""
        if not self.has_both_classes:
            return None
        positives = self.positives
        return float((self.precision(positives.scores) * positives.weights).sum()) / positives.total

    def precision(self, thresholds: np.ndarray) -> np.ndarray:
        right, wrong = self.positives.at_least(thresholds), self.negatives.at_least(thresholds)
        return np.divide(right, right + wrong, out=np.ones(len(right)), where=wrong > 0)


def grouped_auc(
    groups: np.ndarray, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> tuple[float | None, int]:
    """Return the mean AUC of the groups that have both classes, and the number of those groups.

    Each group counts by the summed weight of its rows.
    """
    if not len(groups):
        return None, 0
    order = np.lexsort((scores, groups))
    groups, scores, labels, weights = groups[order], scores[order], labels[order], weights[order]
    starts_group = np.append(True, groups[1:] != groups[:-1])
    # A run holds the rows of one group that have the same score.
    runs = np.flatnonzero(starts_group | np.append(True, scores[1:] != scores[:-1]))
    positive = np.add.reduceat(np.where(labels, weights, 0), runs, dtype=float)
    negative = np.add.reduceat(np.where(labels, 0, weights), runs, dtype=float)
    group_of_run = starts_group[runs].cumsum() - 1
    earlier = negative.cumsum() - negative
    below = earlier - earlier[starts_group[runs]][group_of_run]

    wins = np.bincount(group_of_run, positive * (below + negative / 2))
    positives, negatives = np.bincount(group_of_run, positive), np.bincount(group_of_run, negative)
    has_both = (positives > 0) & (negatives > 0)
    if not has_both.any():
        return None, 0
    aucs = wins[has_both] / (positives * negatives)[has_both]
    return float(np.average(aucs, weights=(positives + negatives)[has_both])), int(has_both.sum())
