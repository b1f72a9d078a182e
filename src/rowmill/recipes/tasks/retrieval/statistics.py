"""What is counted in a log: each item's popularity, and its neighbours in users' histories."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rowmill.ops.neighbours import ORDERED, UNORDERED, Neighbours, Sequences
from rowmill.ops.ragged import offsets_of
from rowmill.recipes.data.features.vocabulary import RARE
from rowmill.recipes.tasks.retrieval import recency
from rowmill.recipes.tasks.retrieval.interactions import Interactions
from rowmill.recipes.tasks.retrieval.label import RetrievalLabel

ALL_TIME, RECENT, KINDS_OF_POPULARITY = 0, 1, 3
_WINDOWS = {ORDERED: 10, UNORDERED: 50}  # how far apart two events of a pair may lie
_NEIGHBOURS_AN_EVENT = 16  # So the counts never take more memory than a multiple of the log.
_FADED_SCALE = 3  # Faded counts are small, so a fraction of an event must still show.


@dataclass(frozen=True)
class ItemStatistics:
    popularity: np.ndarray  # [items, 3]: of all time, faded with the half-life, and faded slowly
    neighbours: Neighbours

    @classmethod
    def of_popularity(cls, all_time: np.ndarray, label: RetrievalLabel) -> "ItemStatistics":
        """Return statistics without recent counts or neighbours."""
        popularity = np.zeros((len(all_time), KINDS_OF_POPULARITY), np.float32)
        popularity[:, ALL_TIME] = all_time
        return cls(popularity, Neighbours.none(len(all_time), label.channels))

    @cached_property
    def log_popularity(self) -> np.ndarray:
        """Row `RARE` has the values of an item with the mean popularity, for new ones."""
        counts = self.popularity * np.array([1, _FADED_SCALE, _FADED_SCALE], np.float32)
        counts[RARE] = counts[1:].mean(0)
        return np.log1p(counts)

    @cached_property
    def scales(self) -> np.ndarray:
        """Counts are divided by the roots of both items' popularity, as in a cosine."""
        return (1 + self.popularity[:, ALL_TIME]) ** np.float32(-0.5)

    def without_neighbours(self) -> "ItemStatistics":
        none = Neighbours.none(self.neighbours.catalogue, self.neighbours.channels)
        return ItemStatistics(self.popularity, none)

    def grown(self, items: int) -> "ItemStatistics":
        popularity = np.pad(self.popularity, ((0, items - len(self.popularity)), (0, 0)))
        return ItemStatistics(popularity, self.neighbours.grown(items))

    def with_popularity(self, all_time: np.ndarray, recent: np.ndarray) -> "ItemStatistics":
        popularity = np.column_stack([all_time.clip(0), recent]).astype(np.float32)
        return ItemStatistics(popularity, self.neighbours)

    def recent_with(
        self,
        items: np.ndarray,
        strengths: np.ndarray,
        ages: np.ndarray,
        passed: float,
        half_life: float,
    ) -> np.ndarray:
        """Return the faded counts after some time has `passed`, with these events added."""
        added = recency.faded(ages, half_life) * strengths[:, None]
        sums = [np.bincount(items, column, len(self.popularity)) for column in added.T]
        return self.popularity[:, RECENT:] * recency.faded(passed, half_life) + np.column_stack(
            sums
        )

    def with_pairs(
        self, histories: Interactions, is_new: np.ndarray, most_neighbours: int
    ) -> "ItemStatistics":
        """Count the pairs that the new entries bring. In an ordered history those come last."""
        if not most_neighbours:
            return self
        channels, is_learnt = self.neighbours.channels, histories.amounts > 0
        histories, is_new = histories.where(is_learnt), is_new[is_learnt]
        lengths, window = histories.lengths, _WINDOWS[channels]
        first_new = histories.offsets[1:] - np.diff(offsets_of(is_new)[histories.offsets])
        if channels == UNORDERED:  # The window must hold a fair sample of a long history.
            shuffle = np.random.default_rng(0).random(len(is_new))
            order = np.argsort(2.0 * histories.users() + is_new + shuffle / 2)
            histories = Interactions(
                histories.offsets, histories.items[order], histories.amounts[order]
            )
        else:
            lengths = lengths.clip(max=2 * window)
        # A pair says less the more else its user had.
        weights = (
            np.sqrt(histories.strengths()) * lengths.clip(1).repeat(histories.lengths) ** -0.25
        )
        all_time = self.popularity[:, ALL_TIME]
        keep = np.minimum(np.ceil(_NEIGHBOURS_AN_EVENT * all_time), most_neighbours).astype(
            np.int64
        )
        sequences = Sequences(histories.items, weights, histories.offsets, first_new)
        neighbours = self.neighbours.counted(sequences, window, keep, (1 + all_time) ** -0.3)
        return ItemStatistics(self.popularity, neighbours)
