"""Scoring recommendations against what users went on to have."""

from typing import NamedTuple

import numpy as np

from rowmill.ops.ragged import offsets_of
from rowmill.ops.search import Subset
from rowmill.recipes.data.features.rows import EncodedRows
from rowmill.recipes.data.features.vocabulary import RARE
from rowmill.recipes.models.folder.record import Metrics
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.tasks.retrieval.interactions import Events, Interactions
from rowmill.recipes.tasks.retrieval.label import BASELINES, CUTOFF
from rowmill.recipes.tasks.retrieval.log import InteractionLog
from rowmill.recipes.tasks.retrieval.queries import Queries
from rowmill.recipes.tasks.retrieval.ranking import Candidates, Ranker


class GroundTruth(NamedTuple):
    """Queries, and the items that each is to be recommended."""

    queries: Queries
    wanted: Interactions  # whose users are the queries, and whose items are numbers
    counts: dict[str, int]  # for the report
    event_users: np.ndarray | None = None  # where each query is one event, whose it is

    @property
    def is_by_event(self) -> bool:
        return self.event_users is not None

    @property
    def size(self) -> int:
        return len(self.queries.starts)

    def take(self, chosen: np.ndarray) -> "GroundTruth":
        wanted = self.wanted.of_users(chosen)
        users = None if self.event_users is None else self.event_users[chosen]
        return GroundTruth(self.queries.take(chosen), wanted, {"rows": len(wanted.items)}, users)

    def at_most(self, count: int) -> "GroundTruth":
        if self.size <= count:
            return self
        return self.take(np.sort(np.random.default_rng(0).permutation(self.size)[:count]))


class LaterRows(NamedTuple):
    """Events that the log lacks. Their users are places in `users`, and their items are numbers."""

    users: EncodedRows
    events: Events  # by user and time
    is_asked: np.ndarray  # whether each one's item is among those that are ranked

    def truth(self, log: InteractionLog, *, seen: bool, by_event: bool) -> GroundTruth:
        return self.one_by_one(log, seen=seen) if by_event else self.together(log, seen=seen)

    def together(self, log: InteractionLog, *, seen: bool) -> GroundTruth:
        """Have each user want all its events' items, given only its history in the log."""
        events = self.events
        is_seen = log.interactions.has(self.users.ids[events.users, 0], events.items)
        counted = self.is_asked & (events.amounts > 0) & (seen | ~is_seen)
        wanted = Interactions.of(events.take(counted).distinct(), len(self.users))
        chosen = np.flatnonzero(wanted.lengths)
        queries = Queries.of(self.users[chosen], log.interactions)
        return GroundTruth(queries, wanted.of_users(chosen), self._counts(log, is_seen))

    def one_by_one(self, log: InteractionLog, *, seen: bool) -> GroundTruth:
        """Have each event wanted given all before it. One that nothing comes before is left out."""
        events, present = self.events, np.unique(self.events.users)
        events = events._replace(users=present.searchsorted(events.users))
        is_known = (events.items > RARE) & (events.items < len(log.items.rows))
        fresh = Interactions.of(events.take(is_known), len(present))
        histories = Queries.of(self.users[present], log.interactions, fresh)
        queries = histories.take(events.users)
        earlier = offsets_of(is_known)[:-1] - fresh.offsets[events.users]
        queries = queries._replace(ends=queries.fresh_from + earlier)

        own = Interactions.of(events, len(present))
        is_seen = log.interactions.has(queries.users.ids[:, 0], events.items) | ~own.is_first()
        has_past = (np.arange(len(is_seen)) > own.offsets[events.users]) | (
            queries.ends > queries.starts
        )
        counted = np.flatnonzero(
            self.is_asked & (events.amounts > 0) & (seen | ~is_seen) & has_past
        )
        wanted = Interactions(
            np.arange(len(counted) + 1), events.items[counted], events.amounts[counted]
        )
        counts = self._counts(log, is_seen)
        return GroundTruth(queries.take(counted), wanted, counts, events.users[counted])

    def _counts(self, log: InteractionLog, is_seen: np.ndarray) -> dict[str, int]:
        return {
            "rows": len(is_seen),
            "seen_rows": int(is_seen.sum()),
            "new_user_rows": int((self.users.ids[self.events.users, 0] == RARE).sum()),
            "new_item_rows": int((self.events.items >= len(log.items.rows)).sum()),
        }


def ranking_metrics(found: np.ndarray, wanted: Interactions, top: int) -> dict[str, float]:
    """Return means over the queries, from the items [queries, up to `top`] that each was given."""
    hits = wanted.has(np.arange(len(found))[:, None], found)
    gains = 1 / np.log2(np.arange(min(top, max(found.shape[1], wanted.lengths.max()))) + 2)
    ideal = gains.cumsum()[np.minimum(wanted.lengths, top) - 1]
    return {
        f"recall@{top}": float((hits.sum(1) / wanted.lengths).mean()),
        f"ndcg@{top}": float((hits @ gains[: hits.shape[1]] / ideal).mean()),
        f"hit_rate@{top}": float(hits.any(1).mean()),
        f"mrr@{top}": float((hits.any(1) / (hits.argmax(1) + 1)).mean()),
    }


class Evaluation(NamedTuple):
    ranker: Ranker
    candidates: Candidates
    among: Subset | None = None  # as `Ranker.best` takes it
    top: int = CUTOFF

    def report(self, truth: GroundTruth, monitor: Monitor, *, baselines: bool = True) -> Metrics:
        """Return the metrics, beside those of giving everyone the most popular items."""
        ranker, lists = self.ranker, dict[str, list[np.ndarray]]()
        rivals = dict(zip(BASELINES, (False, True), strict=True)) if baselines else {}
        for block in ranker.blocks(truth.queries, self.top):
            queries = ranker.encode(truth.queries.take(block), seen=ranker.label.seen)
            found = {"": ranker.best(queries, self.top, self.candidates, self.among)}
            for name, is_recent in rivals.items():
                if ranker.label.half_life or not is_recent:
                    blank = queries._replace(vectors=queries.vectors[:, :0])
                    weights = ranker.popularity_weights(recent=is_recent)
                    found[name] = ranker.best(blank, self.top, self.candidates, self.among, weights)
            for name, (places, _) in found.items():
                lists.setdefault(name, []).append(
                    np.where(places < 0, -1, self.candidates.numbers[places])
                )
            monitor.advance(len(queries.vectors), block.stop / truth.size)
        own = np.concatenate(lists.pop(""))
        offered = np.count_nonzero(self.candidates.numbers != RARE)
        result: Metrics = {"rows": truth.counts["rows"], "users": truth.size}
        result |= ranking_metrics(own, truth.wanted, self.top)
        result[f"coverage@{self.top}"] = len(np.unique(own[own >= 0])) / int(offered)
        for name, parts in lists.items():
            scores = ranking_metrics(np.concatenate(parts), truth.wanted, self.top)
            result |= {f"{name}_{metric}": scores[metric] for metric in list(scores)[:2]}
        if truth.event_users is not None:
            result |= {"users": len(np.unique(truth.event_users)), "events": truth.size}
        return result | truth.counts
