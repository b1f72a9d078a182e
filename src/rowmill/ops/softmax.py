"""The loss of two towers: a softmax over cosines, with negatives that a batch shares."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rowmill.kernels.jit.launch import task_count
from rowmill.kernels.retrieval import softmax as kernels
from rowmill.ops import backend, internals
from rowmill.ops.ragged import as_indices, as_offsets
from rowmill.ops.unused import skipped_if_unused


class _Exclusions(NamedTuple):
    """Query `i` leaves out `negatives[bounds[i, 0] : bounds[i, 1]]`."""

    negatives: Tensor
    bounds: Tensor


def sampled_softmax(
    queries: Tensor,
    positives: Tensor,
    negatives: Tensor,
    *,
    temperature: float = 0.1,
    offsets: Tensor | None = None,
    positive_bias: Tensor | None = None,
    negative_bias: Tensor | None = None,
    weights: Tensor | None = None,
    excluded: tuple[Tensor, Tensor, Tensor] | None = None,
) -> Tensor:
    """The mean cross-entropy of picking each positive from among itself and all the negatives.

    An item's logit is its cosine with the query over `temperature`, plus its bias.

    Args:
        queries: [Q, width]. None of the vectors needs to be normalised.
        positives: [P, width], one for each query unless there are `offsets`.
        negatives: [N, width], shared by all queries.
        offsets: Q + 1 of them. Query `i` has `positives[offsets[i] : offsets[i + 1]]`, and is
            compared with the negatives once for them all.
        positive_bias: [P]. For the log-Q correction, minus the logarithm of how often the item
            is expected among the negatives.
        negative_bias: [N], likewise.
        weights: [P], by which the positives' losses are multiplied.
        excluded: `(negatives, offsets, lists)`, to leave out such as a user's own items. List `j`
            holds the positions `negatives[offsets[j] : offsets[j + 1]]` among the negatives, and
            query `i` is not compared with those in the list `lists[i]`.
    """
    shapes = [list(tensor.shape) for tensor in (queries, positives, negatives)]
    if any(len(shape) != 2 or not all(shape) or shape[1] != shapes[0][1] for shape in shapes):
        raise ValueError(f"the vectors must be matrices of one width, none empty, not {shapes}")
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be a number above 0, not {temperature}")
    arguments = (
        *(queries, positives, negatives),
        _for_each(positives, positive_bias, 0.0, "positive_bias"),
        _for_each(negatives, negative_bias, 0.0, "negative_bias"),
        _for_each(positives, weights, 1.0, "weights") / len(positives),
    )
    is_plain = not (torch.compiler.is_compiling() or internals.is_transformed())
    offsets = _checked(offsets, queries, len(positives))
    exclusions = _exclusions(excluded, len(queries), len(negatives))
    if (
        is_plain
        and all(t.dtype == torch.float32 and backend.suits_kernels(t) for t in arguments)
        and not any(tensor.requires_grad for tensor in arguments[3:])
        and not torch.is_autocast_enabled("cpu")
    ):
        return _FusedSoftmax.apply(temperature, offsets, exclusions, *arguments)
    return _portable(temperature, offsets, exclusions, *arguments)


def _for_each(vectors: Tensor, given: Tensor | None, default: float, name: str) -> Tensor:
    dtype = backend.compute_dtype(vectors.dtype)
    if given is None:
        return vectors.new_full((len(vectors),), default, dtype=dtype)
    if given.shape != (len(vectors),):
        raise ValueError(f"{name} must have shape [{len(vectors)}], not {list(given.shape)}")
    return given.to(dtype)


def _checked(offsets: Tensor | None, queries: Tensor, positives: int) -> Tensor:
    if offsets is None:
        if len(queries) != positives:
            raise ValueError(f"{len(queries)} queries with {positives} positives need offsets")
        return torch.arange(positives + 1, device=queries.device)
    if offsets.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"offsets must be int32 or int64, not {offsets.dtype}")
    is_cut = offsets.shape == (len(queries) + 1,) and bool((offsets.diff() >= 0).all())
    if not is_cut or offsets[0] != 0 or offsets[-1] != positives:
        raise ValueError(f"there must be {len(queries) + 1} offsets, rising from 0 to {positives}")
    return offsets.to(queries.device, torch.int64)


def _exclusions(
    excluded: tuple[Tensor, Tensor, Tensor] | None, queries: int, negatives: int
) -> _Exclusions | None:
    if excluded is None:
        return None
    positions, offsets, lists = (tensor.cpu().numpy() for tensor in excluded)
    positions = as_indices(positions, negatives, "the excluded negatives")
    offsets = as_offsets(offsets, len(positions), name="offsets of excluded negatives")
    lists = as_indices(lists, len(offsets) - 1, "the queries' lists")
    if len(lists) != queries:
        raise ValueError(f"{queries} queries need as many lists to exclude, not {len(lists)}")
    bounds = offsets[lists[:, None] + [0, 1]]
    return _Exclusions(torch.from_numpy(positions), torch.from_numpy(bounds))


def _portable(
    temperature: float, offsets: Tensor, exclusions: _Exclusions | None, *arguments: Tensor
) -> Tensor:
    queries, positives, negatives = (
        functional.normalize(vectors.to(backend.compute_dtype(vectors.dtype)))
        for vectors in arguments[:3]
    )
    positive_bias, negative_bias, weights = arguments[3:]
    owners = torch.repeat_interleave(offsets.diff(), output_size=len(positives))
    cosines = queries @ negatives.t()
    if exclusions is not None:
        starts, ends = exclusions.bounds.unbind(1)
        rows = torch.repeat_interleave(ends - starts)
        entries = torch.arange(len(rows)) + (ends - (ends - starts).cumsum(0))[rows]
        places = rows.to(cosines.device), exclusions.negatives[entries].to(cosines.device)
        cosines = cosines.index_put(places, cosines.new_tensor(kernels.LEFT_OUT))
    rivals = (cosines / temperature + negative_bias).logsumexp(1)
    own = (queries[owners] * positives).sum(1) / temperature + positive_bias
    return (functional.softplus(rivals[owners] - own) * weights).sum()


@skipped_if_unused
class _FusedSoftmax(torch.autograd.Function):
    """Works the gradients out with the loss, while the logits are in the cache."""

    @staticmethod
    def forward(
        ctx: Any,
        temperature: float,
        offsets: Tensor,
        exclusions: _Exclusions | None,
        *arguments: Tensor,
    ) -> Tensor:
        queries, positives, negatives, positive_bias, negative_bias, weights, offsets = (
            tensor.contiguous() for tensor in (*arguments, offsets)
        )
        query_units, negative_units = (
            _by_rows(kernels.normalise, rows, torch.empty_like(rows))
            for rows in (queries, negatives)
        )
        cosines, losses = query_units @ negative_units.t(), torch.empty_like(weights)
        for_queries, for_positives = torch.empty_like(queries), torch.empty_like(positives)
        sharpness = queries.new_tensor(1 / temperature)
        exclusions = exclusions or _Exclusions(offsets, offsets.new_zeros(len(queries), 2))
        kernels.compare()(
            task_count((cosines.numel() + positives.numel()) // 8),
            queries=query_units.data_ptr(),
            count=len(queries),
            width=queries.shape[1],
            cosines=cosines.data_ptr(),
            negatives=len(negatives),
            negative_bias=negative_bias.data_ptr(),
            positives=positives.data_ptr(),
            offsets=offsets.data_ptr(),
            positive_bias=positive_bias.data_ptr(),
            weights=weights.data_ptr(),
            sharpness=sharpness.data_ptr(),
            excluded=exclusions.negatives.data_ptr(),
            excluded_bounds=exclusions.bounds.data_ptr(),
            losses=losses.data_ptr(),
            query_gradients=for_queries.data_ptr(),
            positive_gradients=for_positives.data_ptr(),
        )
        if any(ctx.needs_input_grad):
            _by_rows(kernels.through_norm, queries, for_queries.addmm_(cosines, negative_units))
            for_negatives = _by_rows(kernels.through_norm, negatives, cosines.t() @ query_units)
            ctx.save_for_backward(for_queries, for_positives, for_negatives)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("sampled_softmax has second derivatives only in float64")
        gradients = (own * upstream[0] for own in ctx.saved_tensors)
        return None, None, None, *gradients, None, None, None


def _by_rows(kernel: Any, rows: Tensor, out: Tensor) -> Tensor:
    kernel()(task_count(rows.numel() // 8), rows.data_ptr(), *rows.shape, out.data_ptr())
    return out
