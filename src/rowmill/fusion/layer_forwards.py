"""Other `forward`s for those of torch's layers whose own reads a tensor's values in Python.

No trace can hold such a read, so `rm.fuse` gives these to the layers of the model.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from rowmill.fusion.packed import run_packed

_RECURRENT = (nn.GRU.forward, nn.LSTM.forward, nn.RNN.forward)


class LayerForward:
    replaced = None  # as in `FusedForward`: the layer had no `forward` of its own

    def __init__(self, layer: Any) -> None:
        self.layer = layer


class PackedForward(LayerForward):
    """A recurrent layer reads the lengths of a packed sequence."""

    def __call__(self, input: Tensor | PackedSequence, hx: Any = None) -> Any:
        if isinstance(input, PackedSequence):
            return run_packed(self.layer, input, hx)
        return type(self.layer).forward(self.layer, input, hx)


class CumulativeForward(LayerForward):
    """BatchNorm with `momentum=None` reads its count of batches."""

    def __call__(self, input: Tensor) -> Tensor:
        layer = self.layer
        averages = layer.training and layer.momentum is None and layer.track_running_stats
        if not averages or layer.num_batches_tracked is None or not _is_plain(input):
            return type(layer).forward(layer, input)
        layer._check_input_dim(input)
        output = functional.batch_norm(
            input, None, None, layer.weight, layer.bias, True, 0.0, layer.eps
        )
        values, dims = input.detach(), [0, *range(2, input.dim())]
        share = 1 / layer.num_batches_tracked.add_(1)
        layer.running_mean.lerp_(values.mean(dims), share)
        layer.running_var.lerp_(values.var(dims), share)
        return output


def _is_plain(input: Tensor) -> bool:
    """An empty batch leaves the statistics alone, and other types have them in another type."""
    return input.dtype == torch.float32 and input.size(0) > 0


def add_layer_forwards(model: nn.Module) -> None:
    for layer in model.modules():
        if layer is model or "forward" in vars(layer):
            continue
        if type(layer).forward in _RECURRENT:
            vars(layer)["forward"] = PackedForward(layer)
        elif type(layer).forward is nn.BatchNorm1d.forward and layer.momentum is None:
            vars(layer)["forward"] = CumulativeForward(layer)


def remove_layer_forwards(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(vars(layer).get("forward"), LayerForward):
            del layer.forward
