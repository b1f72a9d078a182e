"""Batches that name their features, brought into the flat form of a lookup."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rowmill.ops import backend
from rowmill.ops.lookup import inputs

FeatureInput = Tensor | Sequence[Tensor | None]  # ids, or (ids, offsets[, sample weights])
Flat = tuple[Tensor, Tensor | None, Tensor | None]  # ids, offsets, sample weights


def flatten(batch: Any, features: Sequence[str], others: Sequence[str] = ()) -> Flat:
    """Return the input of a lookup of `features`.

    A dict may also have `others`, which are ignored.
    """
    if isinstance(batch, Mapping):
        if unknown := [name for name in batch if name not in features and name not in others]:
            raise ValueError(f"the features are {list(others or features)}, not {unknown}")
        try:
            return _from_mapping(batch, features)
        except RuntimeError:
            _check_joinable(batch)
            raise
    if hasattr(batch, "weights_or_none"):
        return _from_jagged(batch, features)
    raise TypeError(
        f"ids must be a tensor, a dict or a KeyedJaggedTensor, not {type(batch).__name__}"
    )


def _check_joinable(batch: Mapping[str, FeatureInput]) -> None:
    devices = {}
    for name, given in batch.items():
        for part in given if isinstance(given, tuple | list) else (given,):
            inputs.check_dense(f"each part of feature {name!r}", part)
            if isinstance(part, Tensor):
                devices[str(part.device)] = name
    if len(devices) > 1:
        raise ValueError(f"a batch must be on one device, not on {devices}") from None


def _from_jagged(batch: Any, features: Sequence[str]) -> Flat:
    """Flatten TorchRec's `KeyedJaggedTensor`.

    Modules often share one, so it may have other keys too.
    """
    if hasattr(batch, "variable_stride_per_key") and batch.variable_stride_per_key():
        raise ValueError("every feature of a KeyedJaggedTensor must have the same batch size")
    flat = batch.values(), batch.offsets(), batch.weights_or_none()
    return flat if list(batch.keys()) == list(features) else reorder(batch.keys(), flat, features)


def reorder(
    keys: Sequence[str], flat: tuple[Tensor, Tensor, Tensor | None], features: Sequence[str]
) -> Flat:
    """Turn flat input that has the features `keys` into that for `features`."""
    ids, offsets, weights = flat
    size, parts = (offsets.shape[0] - 1) // max(len(keys), 1), {}
    for position, key in enumerate(keys):
        own = offsets[position * size : (position + 1) * size + 1]
        # A trace would keep an int as a constant.
        span = slice(*(end if torch.jit.is_tracing() else int(end) for end in (own[0], own[-1])))
        parts[key] = (ids[span], own - own[0], None if weights is None else weights[span])
    return _from_mapping(parts, features)


def _one_feature(name: str, given: FeatureInput) -> Flat:
    """Return flat ids, batch + 1 offsets, and sample weights or None."""
    parts: Any = tuple(given) if isinstance(given, tuple | list) else (given, None)
    if len(parts) not in (2, 3):
        raise ValueError(f"feature {name!r} must be ids or (ids, offsets[, weights])")
    ids, offsets, weights = parts[0], parts[1], parts[2] if len(parts) == 3 else None
    inputs.check_integers(f"the ids of feature {name!r}", ids)
    if weights is not None:
        inputs.check_sample_weights(ids, weights)
        weights = weights.reshape(-1)
    if offsets is None:
        if ids.dim() not in (1, 2):
            raise ValueError(f"the ids of feature {name!r} must be [batch] or [batch, length]")
        length = 1 if ids.dim() == 1 else ids.shape[1]
        return ids.reshape(-1), torch.arange(ids.shape[0] + 1, device=ids.device) * length, weights
    inputs.check_integers(f"the offsets of feature {name!r}", offsets)
    if ids.dim() != 1 or offsets.dim() != 1 or offsets.shape[0] == 0:
        raise inputs.OffsetsError(f"feature {name!r} needs 1-D ids and batch + 1 offsets")
    return ids, offsets.long(), weights


def _from_mapping(batch: Mapping[str, FeatureInput], features: Sequence[str]) -> Flat:
    if missing := [name for name in features if name not in batch]:
        raise ValueError(f"the batch lacks the features {missing}")
    given = [batch[name] for name in features]
    columns = [ids for ids in given if isinstance(ids, Tensor) and ids.dim() == 1]
    if len(columns) == len(given) and all(
        (ids.shape, ids.dtype) == (columns[0].shape, columns[0].dtype) for ids in columns
    ):
        return torch.stack(columns).t(), None, None

    ids, offsets, weights = zip(*map(_one_feature, features, given), strict=True)
    for name, own in zip(features, offsets, strict=True):
        if own.shape != offsets[0].shape:
            raise inputs.OffsetsError(
                f"feature {name!r} has {len(own) - 1} samples and {features[0]!r} has "
                f"{len(offsets[0]) - 1}; a feature's offsets end with its number of ids"
            )
    flat_weights = None
    if (example := next((own for own in weights if own is not None), None)) is not None:
        filled = [
            example.new_ones(i.shape) if w is None else w for i, w in zip(ids, weights, strict=True)
        ]
        flat_weights = torch.cat(filled)
    return torch.cat(ids), _join_offsets(features, ids, torch.stack(offsets)), flat_weights


def _join_offsets(features: Sequence[str], ids: Sequence[Tensor], offsets: Tensor) -> Tensor:
    """Join the features' rows of offsets, and check them, since joining would hide a wrong first or
    last.
    """
    counts = [own.shape[0] for own in ids]
    if torch.jit.is_tracing():  # `torch.tensor` would keep the counts as constants.
        starts = torch.stack([offsets.new_full((), count) for count in (0, *counts)]).cumsum(0)
    else:
        starts = torch.tensor(list(itertools.accumulate(counts, initial=0)), device=offsets.device)
    bad = (offsets[:, 0] != 0) | (offsets[:, -1] != starts[1:] - starts[:-1])
    joined = torch.cat([(offsets[:, :-1] + starts[:-1, None]).reshape(-1), starts[-1:]])
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or not backend.has_values(offsets):
        return joined.masked_fill(bad.any(), -1)  # the lookup refuses these
    if bad.any():
        at = int(bad.nonzero()[0])
        raise inputs.OffsetsError(
            f"the offsets of feature {features[at]!r} run from {int(offsets[at, 0])} to "
            f"{int(offsets[at, -1])}, but must run from 0 to its number of ids, {counts[at]}"
        )
    return joined
