"""From spooled rows to what a model is trained and validated on."""

from collections.abc import Iterator

import numpy as np

from rowmill.recipes.data import parallel
from rowmill.recipes.data.features.rows import EncodedRows, regroup
from rowmill.recipes.data.features.schema import Schema
from rowmill.recipes.data.features.vocabulary import RARE
from rowmill.recipes.data.spool import Spool

_HIDDEN_PER_RARE = 2.0
_MOST_HIDDEN = 0.25


def hidden_shares(schema: Schema) -> dict[int, float]:
    """For each categorical column of the ids, how often training puts the shared row in its place.

    Unseen ids get the row that rare ones share. Rare ids are a peculiar kind, such as those who
    rate a single film, so that row is made to learn mostly from ordinary ones.
    """
    shares = {}
    for column, feature in enumerate(schema.categories, len(schema.numbers)):
        least = min(0.01, 500 / max(feature.counts.sum(), 1))
        shares[column] = min(max(_HIDDEN_PER_RARE * feature.rare_share, least), _MOST_HIDDEN)
    return shares


def batches(
    rows: Spool, schema: Schema, size: int, seed: int, epoch: int, *, hides_ids: bool = True
) -> Iterator[EncodedRows]:
    """An epoch's batches, which depend on nothing but the arguments."""
    shares = hidden_shares(schema) if hides_ids else {}

    def parts() -> Iterator[EncodedRows]:
        rng = np.random.default_rng([seed, epoch, 1])
        for part in rows.shuffled(np.random.default_rng([seed, epoch])):
            for column, share in shares.items():
                hidden = rng.integers(len(part), size=rng.binomial(len(part), share))
                part.ids[hidden, column] = RARE
            yield schema.paired(part)

    return regroup(parallel.ahead(parts()), size)


class ValidationRows:
    """The held-out rows as new ones would come.

    Where the saved model is to learn from them too, their values are in the vocabulary. Those that
    no training row has are then given the shared row, as unseen values are.
    """

    def __init__(self, rows: Spool, schema: Schema, training: Spool | None) -> None:
        self._rows, self._first = rows, len(schema.numbers)
        self._seen = [np.zeros(len(f.counts), bool) for f in schema.tokens if training]
        for part in training.in_order() if training else ():
            for seen, ids in zip(self._seen, self._token_ids(part), strict=True):
                seen[ids] = True

    def _token_ids(self, part: EncodedRows) -> list[np.ndarray]:
        return [*part.ids[:, self._first :].T, *(bag.ids for bag in part.bags)]

    def for_model(self, schema: Schema) -> Iterator[EncodedRows]:
        for part in self._rows.in_order():
            for seen, ids in zip(self._seen, self._token_ids(part), strict=False):
                ids[~seen[ids]] = RARE
            yield schema.paired(part)
