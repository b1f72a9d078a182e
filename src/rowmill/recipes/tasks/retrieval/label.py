"""What a retrieval model stores of its task, and its metrics."""

from dataclasses import dataclass
from typing import ClassVar

from rowmill.recipes.data.features.schema import Schema
from rowmill.recipes.data.names import shown
from rowmill.recipes.models.folder.record import Metrics
from rowmill.recipes.monitor import log
from rowmill.recipes.tasks.base import LearningTask

CUTOFF = 20
RECALL, NDCG = f"recall@{CUTOFF}", f"ndcg@{CUTOFF}"
BASELINES = {"popularity": "the most popular items", "recent_popularity": "what was popular lately"}


@dataclass(frozen=True)
class RetrievalLabel(LearningTask):
    """The label is the item's id. `ranking` says how an item's score is made."""

    kind: ClassVar = "retrieval"
    objective: ClassVar = RECALL
    usage: ClassVar = "it ranks items, so use `recommend` or `similar`, or export its --vectors"

    user: tuple[str, ...]  # the id's column, then those that describe the user
    item: tuple[str, ...]
    prior: float = 0.0  # the weight of all-time popularity where no weights were fitted
    blend: tuple[float, ...] = ()  # the fitted weights, one `Situation` after the other
    seen: bool = False  # whether repeats are learnt, evaluated and offered
    neighbours: int = 0  # the most that an item has
    time: str | None = None  # the column, if the model follows the order of events
    now: float = 0.0  # the time up to which the recent counts have faded
    half_life: float | None = None  # of those counts, in the times' unit
    favours_recent: bool = False  # whether scores use them; otherwise only a baseline does
    other_columns: tuple[str, ...] = ()  # of the log, which a record may have too

    @property
    def is_ordered(self) -> bool:
        return self.time is not None

    @property
    def channels(self) -> int:
        """The number of counts that each neighbour has."""
        from rowmill.ops.neighbours import ORDERED, UNORDERED

        return ORDERED if self.is_ordered else UNORDERED

    def describe(self) -> str:
        return f"items for each {shown(self.user[0])}"

    def cost(self, metrics: Metrics) -> float:
        """Recall alone cannot tell models apart on a catalogue of hardly more than 20 items."""
        return -(metrics[RECALL] + metrics[NDCG])

    def training_metric(self, mean_loss: float) -> tuple[str, float]:
        return "logloss", mean_loss

    def warn_if_useless(self, metrics: Metrics, split: str = "") -> None:
        recall, ndcg = (next(n for n in metrics if n.startswith(k)) for k in ("recall@", "ndcg@"))
        advice = ""
        are_new = metrics.get("new_user_rows", 0) > metrics["rows"] / 2
        if self.is_ordered and are_new and "events" not in metrics:
            advice = "; most rows are of new users, so `evaluate --next` says more"
        for baseline, title in BASELINES.items():
            if (theirs := metrics.get(f"{baseline}_{recall}")) is None:
                continue
            if metrics[recall] <= theirs and metrics[ndcg] <= metrics[f"{baseline}_{ndcg}"]:
                users = f"{metrics['users']:,} {split}".strip()
                log.warning(
                    f"the model does not beat {title} for the {users} users: its {recall} is "
                    f"{metrics[recall]:.4g}, against {theirs:.4g}{advice}"
                )


def retrieval_label(schema: Schema) -> RetrievalLabel:
    if not isinstance(schema.label, RetrievalLabel):
        raise ValueError(
            f"this model was trained for {schema.label.kind}, and ranks no items; train one with "
            "--task retrieval, --user and --item"
        )
    return schema.label
