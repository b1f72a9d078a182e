"""Log loss, AUC and accuracy, over any number of batches."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


def loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean log loss. Two classes have one logit, that of the second."""
    if logits.shape[1] == 1:
        return functional.binary_cross_entropy_with_logits(logits[:, 0], labels.to(logits.dtype))
    return functional.cross_entropy(logits, labels.long())


def auc(positives: np.ndarray, negatives: np.ndarray) -> float | None:
    """The chance that a positive outscores a negative, ties counting half; None without both."""
    if not len(positives) or not len(negatives):
        return None
    positives, negatives = np.sort(positives), np.sort(negatives)
    below = negatives.searchsorted(positives, "left").sum()
    not_above = negatives.searchsorted(positives, "right").sum()
    return float((below + not_above) / (2 * len(positives) * len(negatives)))


class Scores:
    """Collects batches. Only the AUC needs memory: four bytes a row."""

    def __init__(self) -> None:
        self.rows, self.correct, self.total_loss = 0, 0, 0.0
        self.positives: list[np.ndarray] = []
        self.negatives: list[np.ndarray] = []

    def add(self, logits: Tensor, labels: np.ndarray) -> None:
        self.rows += len(labels)
        self.total_loss += loss(logits.double(), torch.tensor(labels)).item() * len(labels)
        if logits.shape[1] == 1:
            self.positives.append(logits.numpy()[labels == 1, 0])
            self.negatives.append(logits.numpy()[labels == 0, 0])
        else:
            self.correct += int((logits.argmax(1).numpy() == labels).sum())

    def result(self) -> dict[str, float | None]:
        result: dict[str, float | None] = {
            "rows": self.rows,
            "logloss": self.total_loss / self.rows,
        }
        if self.positives:
            return result | {"auc": auc(*map(np.concatenate, (self.positives, self.negatives)))}
        return result | {"accuracy": self.correct / self.rows}
