"""Ranking a catalogue of items for each user."""

from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

import numpy as np

from rowmill.recipes.monitor import log
from rowmill.recipes.tasks.base import LearningTask

CUTOFF = 20
RECALL, NDCG = f"recall@{CUTOFF}", f"ndcg@{CUTOFF}"


@dataclass(frozen=True)
class Retrieval(LearningTask):
    """The label is the item's id. An item's score for a user is

        cosine(user, item) + prior * log(1 + the item's popularity)

    Rows are not learnt from or scored one by one, so `recipes.tasks.retrieval` does both.
    """

    kind: ClassVar = "retrieval"
    objective: ClassVar = RECALL

    user: tuple[str, ...]  # the id's column, then those that describe the user
    item: tuple[str, ...]
    prior: float = 0.0

    def describe(self) -> str:
        return "the items to recommend"

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(
            "this model ranks items, and has no prediction for a row; use `recommend` or `similar`"
        )

    outputs = property(refuse)
    encode = row_losses = totals = constant = measures = columns = estimates = refuse


def ranking_metrics(hits: np.ndarray, wanted: np.ndarray) -> dict[str, float]:
    """Means over users, from whether each rank [users, up to 20] has one of the `wanted` items."""
    gains = 1 / np.log2(np.arange(CUTOFF) + 2)
    ideal = gains.cumsum()[np.minimum(wanted, CUTOFF) - 1]
    return {
        RECALL: float((hits.sum(1) / wanted).mean()),
        NDCG: float(((hits * gains[: hits.shape[1]]).sum(1) / ideal).mean()),
    }


def warn_if_no_better(scores: dict[str, Any], users: str) -> None:
    """`users` says which users were scored."""
    if all(scores[name] <= scores[f"popularity_{name}"] for name in (RECALL, NDCG)):
        log.warning(
            f"the model does not beat the most popular items for the {scores['users']:,} {users}: "
            f"its {RECALL} is {scores[RECALL]:.4g}, and theirs is "
            f"{scores[f'popularity_{RECALL}']:.4g}"
        )
