"""A lookup of only some of a `Tables`' features."""

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from rowmill.nn import batches
from rowmill.nn.batches import Flat
from rowmill.ops import backend
from rowmill.ops.layout import Layout
from rowmill.ops.lookup import inputs


class FeatureSelection:
    """This selects the features `names`. Lookups take them in `layout`, in the whole's order."""

    def __init__(self, whole: Layout, names: tuple[str, ...]) -> None:
        known = [feature.name for feature in whole.features]
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"the features are {known}, not {unknown}")
        if not names or len(set(names)) < len(names):
            raise ValueError(f"features must be one or more different names, not {list(names)}")
        self.whole, self.names, self.known = whole, names, known
        own = [feature for feature in whole.features if feature.name in names]
        self.ordered = tuple([feature.name for feature in own])
        self.widths = {feature.name: feature.width for feature in own}
        self.stacks = sorted({feature.stack for feature in own})  # of the whole
        heights = [
            max([f.base + f.rows for f in whole.features if f.stack == stack])
            for stack in self.stacks
        ]
        features = [feature._replace(stack=self.stacks.index(feature.stack)) for feature in own]
        self.layout = Layout(tuple(features), whole.options, tuple(heights))

    def flatten(self, ids: object, offsets: Tensor | None, weights: Tensor | None) -> Flat:
        """Return input for `layout`. Tensors have the features as named; a dict may have more."""
        if not isinstance(ids, Tensor):
            return batches.flatten(ids, self.ordered, self.known)
        if self.names == self.ordered:
            return ids, offsets, weights
        inputs.batch_size(self.layout, ids, offsets, weights)
        if offsets is not None:
            if backend.has_values(offsets) and (offsets[0] != 0 or offsets[-1] != len(ids)):
                raise inputs.OffsetsError(
                    f"offsets must run from 0 to the number of ids, {len(ids)}"
                )
            return batches.reorder(self.names, (ids, offsets, weights), self.ordered)
        columns = [self.names.index(name) for name in self.ordered]
        return ids[:, columns], None, None if weights is None else weights[:, columns]

    def arrange(self, out: Tensor, names: Sequence[str]) -> Tensor:
        """Return the output as it was asked for, from one that has the features `names`."""
        if tuple(names) == self.names:
            return out
        widths = {feature.name: feature.width for feature in self.whole.features}
        parts = dict(zip(names, out.split([widths[name] for name in names], 1), strict=True))
        return torch.cat([parts[name] for name in self.names], 1)

    def widen(self, ids: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Flat:
        """Return input for `layout` as input for the whole, in which other features' bags are
        empty.
        """
        batch = inputs.batch_size(self.layout, ids, offsets, weights)
        if offsets is None:
            bags = batch * len(self.ordered)
            offsets = torch.arange(bags + 1, device=ids.device) * (ids.numel() // max(bags, 1))
            ids = inputs.by_feature(self.layout, ids)
            weights = None if weights is None else inputs.by_feature(self.layout, weights)
        firsts = itertools.accumulate((name in self.names for name in self.known), initial=0)
        parts = [
            offsets[first * batch :][:batch]
            if name in self.names
            else offsets[first * batch].expand(batch)
            for name, first in zip(self.known, firsts, strict=False)
        ]
        return ids, torch.cat([*parts, offsets[-1:]]), weights


_remembered = functools.lru_cache(maxsize=1024)(FeatureSelection)


def select(whole: Layout, features: Sequence[str]) -> FeatureSelection:
    names = (features,) if isinstance(features, str) else tuple(features)
    return (FeatureSelection if torch.compiler.is_compiling() else _remembered)(whole, names)
