"""Other `forward`s for those of torch's layers whose own reads a tensor's values in Python.

No trace can hold such a read, so `rm.fuse` gives these to the layers of the model.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from rowmill.fusion.packed import run_packed

_RECURRENT = (nn.GRU.forward, nn.LSTM.forward, nn.RNN.forward)
_TRANSFORMER_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)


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


class EncoderForward(LayerForward):
    """A transformer encoder reads whether its mask is causal, and whether all padding comes last.

    The first is only a hint for its layers. In inference, the second gives zeros at the padding.
    """

    def __call__(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        encoder, padding = self.layer, src_key_padding_mask
        if is_causal is None and _needs_no_hint(encoder, src):
            is_causal = False
        if padding is None or mask is not None or is_causal or not _skips_padding(encoder, src):
            return type(encoder).forward(encoder, src, mask, padding, is_causal)
        output = src
        for layer in encoder.layers:
            output = layer(output, src_mask=None, is_causal=False, src_key_padding_mask=padding)
        is_zero = padding.bool()
        if encoder.mask_check:
            is_zero = is_zero & ~(is_zero[:, :-1] & ~is_zero[:, 1:]).any()
        output = output.masked_fill(is_zero.unsqueeze(2), 0.0)
        return output if encoder.norm is None else encoder.norm(output)


class DecoderForward(LayerForward):
    """A transformer decoder reads whether its mask is causal, as a hint for its layers."""

    def __call__(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        decoder = self.layer
        if tgt_is_causal is None and _needs_no_hint(decoder, tgt):
            tgt_is_causal = False
        masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
        return type(decoder).forward(decoder, tgt, memory, *masks, tgt_is_causal, memory_is_causal)


def _needs_no_hint(stack: Any, input: Tensor) -> bool:
    """Torch's own layers give the same result from the mask alone."""
    return input.is_cpu and all(type(layer) in _TRANSFORMER_LAYERS for layer in stack.layers)


def _skips_padding(encoder: Any, src: Tensor) -> bool:
    """Whether torch would pack the sequences into a nested tensor, given a suitable mask."""
    first = encoder.layers[0]
    if first.training or not getattr(encoder, "use_nested_tensor", False):
        return False
    if torch.is_grad_enabled() and any(own.requires_grad for own in (src, *first.parameters())):
        return False
    is_plain = src.dim() == 3 and src.is_cpu and not src.is_nested
    return is_plain and torch.backends.mha.get_fastpath_enabled()


def encoder_forward(layer: nn.Module) -> EncoderForward | None:
    return EncoderForward(layer) if type(layer).forward is nn.TransformerEncoder.forward else None


def add_layer_forwards(model: nn.Module) -> None:
    for layer in model.modules():
        if layer is model or "forward" in vars(layer):
            continue
        if type(layer).forward in _RECURRENT:
            vars(layer)["forward"] = PackedForward(layer)
        elif type(layer).forward is nn.BatchNorm1d.forward and layer.momentum is None:
            vars(layer)["forward"] = CumulativeForward(layer)
        elif type(layer).forward is nn.TransformerDecoder.forward:
            vars(layer)["forward"] = DecoderForward(layer)
        elif forward := encoder_forward(layer):
            vars(layer)["forward"] = forward


@contextlib.contextmanager
def temporary_layer_forwards(model: nn.Module) -> Iterator[None]:
    plain = [layer for layer in model.modules() if "forward" not in vars(layer)]
    add_layer_forwards(model)
    try:
        yield
    finally:
        for layer in plain:
            vars(layer).pop("forward", None)


def remove_layer_forwards(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(vars(layer).get("forward"), LayerForward):
            del layer.forward
