"""Operations on neighbouring positions: padding, convolutions and pooling."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rowmill.fusion import graph
from rowmill.fusion.graph import NOWHERE, Node, Scalar
from rowmill.fusion.operations import reductions
from rowmill.fusion.operations.catalogue import operation
from rowmill.fusion.operations.normalisation import affine, by_channel
from rowmill.fusion.operations.products import contraction
from rowmill.fusion.operations.selection import first_extreme
from rowmill.fusion.refusal import UnfusableError

Sizes = int | Sequence[int]
_NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@operation("pad", broadcasts=0, gives_truth=True)
def _pad(
    input: Node, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Node:
    margins = np.zeros((len(input.shape), 2), np.int64)
    margins[::-1][: len(pad) // 2] = np.reshape(pad, (-1, 2))
    if input.sampled and margins[0].any():
        raise graph.mixes_samples()
    cuts, margins = np.maximum(-margins, 0), np.maximum(margins, 0)
    if mode != "constant":
        if cuts.any():
            raise UnfusableError(f"cuts in the mode {mode!r}")
        places = np.pad(input.places(), margins, _NUMPY_MODES[mode])  # type: ignore[call-overload]
        return graph.take([input], places)
    places = np.pad(input.places(), margins, constant_values=input.size if value else NOWHERE)
    ends = np.array(places.shape) - cuts[:, 1]
    return graph.take([input, Scalar(value or 0)], places[tuple(map(slice, cuts[:, 0], ends))])


def _each(sizes: Sizes, rank: int) -> np.ndarray:
    return np.broadcast_to(sizes, rank)


def _windows(
    input: Node, kernel: np.ndarray, stride: Sizes, padding: Sizes | str, dilation: Sizes
) -> np.ndarray:
    """The input's places, as [samples, channels, *positions, *kernel]. Padding is NOWHERE."""
    rank = len(kernel)
    if len(input.shape) != rank + 2:
        raise UnfusableError("has no batch dimension")
    reach = (kernel - 1) * _each(dilation, rank)
    if isinstance(padding, str):
        both = reach if padding == "same" else np.zeros_like(reach)
    else:
        both = 2 * _each(padding, rank)
    margins = [(0, 0), (0, 0), *zip(both // 2, both - both // 2, strict=True)]
    places = np.pad(input.places(), margins, constant_values=NOWHERE)
    windows = sliding_window_view(places, tuple(reach + 1), tuple(range(2, rank + 2)))
    steps = [slice(None, None, step) for step in (*_each(stride, rank), *_each(dilation, rank))]
    windows = windows[(slice(None), slice(None), *steps)]
    graph.check_size(windows.shape)
    return windows


@operation("conv1d", "conv2d", broadcasts=0)
def _convolution(
    input: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Node:
    outputs, channels, *kernel = weight.shape
    windows = _windows(input, np.array(kernel), stride, padding, dilation)
    samples, _, *positions = windows.shape[: -len(kernel)]
    windows = windows.reshape(samples, groups, channels, math.prod(positions), -1)
    filters = graph.reshape(weight, (groups, outputs // groups, channels, -1))
    sums = contraction([(graph.take([input], windows), "bgcpk"), (filters, "gock")], "bgop")
    sums = graph.reshape(sums, (samples, outputs, *positions))
    return affine(sums, None, bias and by_channel(bias, sums))


def _pooled(windows: np.ndarray, rank: int) -> np.ndarray:
    return windows.reshape(*windows.shape[:-rank], -1)


def _max_pool(
    rank: int,
    input: Node,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Node:
    if ceil_mode or return_indices:
        raise UnfusableError("has ceil_mode or return_indices")
    windows = _windows(input, _each(kernel_size, rank), stride or kernel_size, padding, dilation)
    places = _pooled(np.where(windows == NOWHERE, input.size, windows), rank)
    return first_extreme(graph.take([input, Scalar(-math.inf)], places), -1, False, 1)[0]


def _average_pool(
    rank: int,
    input: Node,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Node:
    if ceil_mode or divisor_override or not count_include_pad:
        raise UnfusableError("has windows that it divides by another size than their own")
    windows = _windows(input, _each(kernel_size, rank), stride or kernel_size, padding, 1)
    return reductions.mean(graph.take([input], _pooled(windows, rank)), -1)


def _equal_windows(input: Node, output_size: Sizes, rank: int) -> list[int]:
    if isinstance(output_size, Sequence) and None in output_size:
        raise UnfusableError("leaves a size open")
    kernel, rest = np.divmod(input.shape[-rank:], _each(output_size, rank))
    if rest.any():
        raise UnfusableError("has windows of several sizes")
    return kernel.tolist()


def _adaptive_max_pool(
    rank: int, input: Node, output_size: Sizes, return_indices: bool = False
) -> Node:
    kernel = _equal_windows(input, output_size, rank)
    return _max_pool(rank, input, kernel, return_indices=return_indices)


def _adaptive_average_pool(rank: int, input: Node, output_size: Sizes) -> Node:
    return _average_pool(rank, input, _equal_windows(input, output_size, rank))


for _rank in (1, 2):
    for _name, _rule in (
        ("max", _max_pool),
        ("avg", _average_pool),
        ("adaptive_max", _adaptive_max_pool),
        ("adaptive_avg", _adaptive_average_pool),
    ):
        operation(f"{_name}_pool{_rank}d", broadcasts=0)(functools.partial(_rule, _rank))
