"""What a retrieval model stores of its task, and its metrics."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from rowmill.recipes.data.features.schema import Schema
from rowmill.recipes.data.names import shown
from rowmill.recipes.models.folder.record import Metrics
from rowmill.recipes.monitor import log
from rowmill.recipes.tasks.base import LearningTask

CUTOFF = 20
RECALL, NDCG = f"recall@{CUTOFF}", f"ndcg@{CUTOFF}"


@dataclass(frozen=True)
class RetrievalLabel(LearningTask):
    """The label is the item's id. An item's score for a user is

    cosine(user, item) + prior * log(1 + the item's popularity)
    """

    kind: ClassVar = "retrieval"
    objective: ClassVar = RECALL
    usage: ClassVar = "it ranks items, so use `recommend` or `similar`, or export its --vectors"

    user: tuple[str, ...]  # the id's column, then those that describe the user
    item: tuple[str, ...]
    prior: float = 0.0

    def describe(self) -> str:
        return f"items for each {shown(self.user[0])}"

    def cost(self, metrics: Metrics) -> float:
        """Recall alone cannot tell models apart on a catalogue of hardly more than 20 items."""
        return -(metrics[RECALL] + metrics[NDCG])

    def training_metric(self, mean_loss: float) -> tuple[str, float]:
        return "logloss", mean_loss

    def warn_if_useless(self, metrics: Metrics, split: str = "") -> None:
        if all(metrics[name] <= metrics[f"popularity_{name}"] for name in (RECALL, NDCG)):
            users = f"{metrics['users']:,} {split}".strip()
            log.warning(
                f"the model does not beat the most popular items for the {users} users: its "
                f"{RECALL} is {metrics[RECALL]:.4g}, and theirs is "
                f"{metrics[f'popularity_{RECALL}']:.4g}"
            )


def retrieval_label(schema: Schema) -> RetrievalLabel:
    if not isinstance(schema.label, RetrievalLabel):
        raise ValueError(
            f"this model was trained for {schema.label.kind}, and ranks no items; train one with "
            "--task retrieval, --user and --item"
        )
    return schema.label


def ranking_metrics(hits: np.ndarray, wanted: np.ndarray) -> dict[str, float]:
    """Means over users, from whether each rank [users, up to 20] has one of the `wanted` items."""
    gains = 1 / np.log2(np.arange(CUTOFF) + 2)
    ideal = gains.cumsum()[np.minimum(wanted, CUTOFF) - 1]
    return {
        RECALL: float((hits.sum(1) / wanted).mean()),
        NDCG: float(((hits * gains[: hits.shape[1]]).sum(1) / ideal).mean()),
    }
