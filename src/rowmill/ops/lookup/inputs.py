"""The input of a lookup: its checks, and its flat form.

Without offsets, ids are [batch, length] for one feature and [batch, features] for several. With
offsets they are flat, feature by feature.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rowmill.kernels.tables.lookup import ABSENT
from rowmill.ops.layout import Layout

_INDEX_DTYPES = (torch.int64, torch.int32)


class OffsetsError(ValueError, RuntimeError):
    """The offsets do not divide the ids into bags. Torch raises a RuntimeError for that."""


def check_integers(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dtype not in _INDEX_DTYPES:
        raise TypeError(f"{name} must be int32 or int64, not {value.dtype}")


def check_dense(name: str, value: object) -> None:
    if isinstance(value, Tensor) and (value.is_nested or value.layout is not torch.strided):
        kind = "nested" if value.is_nested else value.layout
        raise TypeError(f"{name} must be a dense tensor, not {kind}") from None


def check_sample_weights(ids: Tensor, sample_weights: object) -> None:
    if not isinstance(sample_weights, Tensor) or not sample_weights.is_floating_point():
        kind = getattr(sample_weights, "dtype", type(sample_weights).__name__)
        raise TypeError(f"sample weights must be a floating-point tensor, not {kind}")
    if sample_weights.shape != ids.shape:
        raise ValueError(
            f"sample weights have shape {tuple(sample_weights.shape)}, "
            f"but the ids have {tuple(ids.shape)}"
        )


def batch_size(
    layout: Layout, ids: Tensor, offsets: Tensor | None, sample_weights: Tensor | None
) -> int:
    """Return the number of samples, after all the checks that need not read any values."""
    for name, value in (("ids", ids), ("offsets", offsets), ("sample weights", sample_weights)):
        check_dense(name, value)
    check_integers("ids", ids)
    if sample_weights is not None:
        check_sample_weights(ids, sample_weights)
    features, shape = len(layout.features), ids.shape
    if offsets is None:
        if len(shape) != 2 or (features > 1 and shape[1] != features):
            wanted = f"[batch, {features if features > 1 else 'ids in a bag'}]"
            raise ValueError(f"without offsets, ids must be {wanted}, not {list(shape)}")
        return shape[0]
    check_integers("offsets", offsets)
    if len(shape) != 1 or offsets.dim() != 1:
        raise OffsetsError(
            f"ids and their offsets must be 1-D, not {list(shape)} and {list(offsets.shape)}"
        )
    bags = offsets.shape[0] - (1 if layout.options.closed else 0)
    if bags < 0 or bags % features:
        raise OffsetsError(
            f"{features} feature(s) need {features} * batch + 1 offsets, not {offsets.shape[0]}"
        )
    if bags == 0 and shape[0] != 0:
        raise OffsetsError(f"the offsets describe no bag, but there are {shape[0]} ids")
    return bags // features


def by_feature(layout: Layout, values: Tensor) -> Tensor:
    """Return ids or sample weights, flat and feature by feature."""
    return (values.t() if len(layout.features) > 1 else values).reshape(-1)


def bag_numbers(layout: Layout, ids: Tensor, offsets: Tensor | None, batch: int) -> Tensor:
    """Return for each flat id its feature's position times the batch size, plus its sample."""
    positions = torch.arange(ids.numel(), device=ids.device)
    if offsets is not None:
        bags = torch.searchsorted(offsets.long().contiguous(), positions, right=True) - 1
        return bags.clamp(0, len(layout.features) * batch - 1)
    return positions if len(layout.features) > 1 else positions // ids.shape[1]


def bad_offsets(layout: Layout, ids: Tensor, offsets: Tensor, batch: int) -> Tensor:
    """Return a flag for each offset that does not start at 0, decreases, or misses the end."""
    count, place = ids.shape[0], torch.arange(offsets.shape[0], device=offsets.device)
    bad = (offsets > count) | (offsets < offsets.roll(1, 0)) & (place > 0)
    bad = bad | (place == 0) & (offsets != 0)
    if layout.options.closed:
        bad = bad | (place == offsets.shape[0] - 1) & (offsets != count)
        # A traced graph has lost the check that the offsets divide among the features.
        bad = bad | (place > len(layout.features) * batch)
    return bad


class ClassifiedIds:
    """This has each flat id's stack and row, and whether it is padding, absent or bad."""

    def __init__(self, layout: Layout, ids: Tensor, positions: Tensor) -> None:
        facts = [
            [
                f.stack,
                f.base,
                f.rows,
                int(f.padding is not None),
                f.padding or 0,
                int(f.allows_absent),
            ]
            for f in layout.features
        ]
        self.stack, base, rows, has_padding, padding, allows_absent = (
            column[positions] for column in torch.tensor(facts, device=ids.device).unbind(1)
        )
        self.padding = (ids == padding) & (has_padding != 0)
        self.absent = (ids == ABSENT) & (allows_absent != 0)
        inside = (ids >= 0) & (ids < rows)
        self.bad = ~(inside | self.padding | self.absent)
        self.rows = torch.where(inside, ids + base, base)


def check_values(
    layout: Layout,
    ids: Tensor,
    offsets: Tensor | None,
    batch: int,
    shape: Sequence[int] | None = None,
) -> None:
    """Raise for the first bad offset or id. Kernels only find that there is one.

    `shape` is that of the caller's ids, if these have been reshaped.
    """
    if offsets is not None and (bad := bad_offsets(layout, ids, offsets, batch)).any():
        at = int(bad.nonzero()[0])
        bag = min(at // max(batch, 1), len(layout.features) - 1)
        ending = "end at" if layout.options.closed else "stay within"
        raise OffsetsError(
            f"offsets[{at}] is {int(offsets[at])}, for table {layout.features[bag].table!r}: "
            f"offsets must start at 0, never decrease, and {ending} the number of ids, {len(ids)}"
        )
    if ids.numel() == 0:
        return
    flat, positions = by_feature(layout, ids), bag_numbers(layout, ids, offsets, batch) // batch
    if (bad := ClassifiedIds(layout, flat, positions).bad).any():
        at = int(bad.nonzero()[0])
        feature = layout.features[int(positions[at])]
        place: object = at
        if ids.dim() == 2 and len(layout.features) > 1:
            place = list(divmod(at, batch)[::-1])
        elif len(shape := shape or ids.squeeze(-1).shape) > 1:
            place = [int(index) for index in np.unravel_index(at, shape)]
        through = "" if feature.name == feature.table else f" (feature {feature.name!r})"
        raise IndexError(
            f"id {int(flat[at])} at position {place}{through} is outside table "
            f"{feature.table!r}, which has {feature.rows} rows"
        ) from None
