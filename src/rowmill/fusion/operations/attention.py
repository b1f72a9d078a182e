"""Torch's attention and transformer layers, as products and softmax within a sample."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from rowmill.fusion import graph
from rowmill.fusion.graph import Constant, Node
from rowmill.fusion.operations import elementwise as each
from rowmill.fusion.operations import reductions
from rowmill.fusion.operations.catalogue import BatchAxes, Described, Dtypes, operation
from rowmill.fusion.operations.normalisation import layer_norm
from rowmill.fusion.operations.products import linear, matmul
from rowmill.fusion.refusal import UnfusableError

_KEY_PADDING = 1  # as the `mask_type` of torch's fast paths: the mask is [batch, keys]


def _as_bias(mask: Node, dtype: torch.dtype) -> Node:
    """What to add to the scores, for a mask that is true where attention is forbidden."""
    return each.where(mask, -math.inf, 0) if dtype == torch.bool else mask


def _causal_bias(queries: int, keys: int) -> Node:
    return Constant(np.where(np.tri(queries, keys, dtype=bool), 0, -math.inf))


def _scores(query: Node, key: Node, biases: Sequence[Node], scale: float | None = None) -> Node:
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = matmul(query, graph.transpose(key)) * scale
    for bias in biases:
        scores += bias
    return scores


def _softmax_or_zeros(scores: Node) -> Node:
    """A query that may attend to nothing gets zeros, as in `scaled_dot_product_attention`."""
    powers = each.exp(scores - reductions.finite_peak(scores, -1))
    sums = reductions.total(powers, -1, keepdim=True)
    return powers * (1 / each.where(each.equal(sums, 0), 1, sums))


@operation("scaled_dot_product_attention", broadcasts=3)
def _dot_product_attention(
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Node | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    dtypes: Dtypes,
) -> Node:
    if enable_gqa:
        axis = reductions.inner_axis(query, -3)
        key, value = (
            graph.take([node], node.places().repeat(query.shape[axis] // node.shape[-3], -3))
            for node in (key, value)
        )
    biases = [_causal_bias(query.shape[-2], key.shape[-2])] if is_causal else []
    if attn_mask is not None:
        is_mask = dtypes["attn_mask"] == torch.bool
        biases.append(each.where(attn_mask, 0, -math.inf) if is_mask else attn_mask)
    weights = _softmax_or_zeros(_scores(query, key, biases, scale))
    return matmul(each.dropout(weights, dropout_p), value)


def _in_heads(node: Node, heads: int) -> Node:
    """From [samples, positions, width] to [samples, heads, positions, width of a head]."""
    return graph.take([node], node.places().reshape(*node.shape[:2], heads, -1).swapaxes(1, 2))


def _projected(
    inputs: Sequence[Node], weights: Sequence[Node], bias: Node | None, heads: int
) -> list[Node]:
    """The queries, keys and values, in heads."""
    biases = [None] * 3 if bias is None else graph.split(bias, 3, 0)
    return [_in_heads(linear(*own), heads) for own in zip(inputs, weights, biases, strict=True)]


def _attended(weights: Node, value: Node, weight: Node, bias: Node | None) -> Node:
    heads = graph.transpose(matmul(weights, value), 1, 2)
    return linear(graph.reshape(heads, (*heads.shape[:2], -1)), weight, bias)


def _reported(weights: Node, averages: bool) -> Node:
    return reductions.mean(weights, 1) if averages else weights


def _tensors_of(
    rule: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, Described]:
    """The recorded tensors by their parameters' names, in the order in which they were given."""
    named = dict(zip(inspect.signature(rule).parameters, args, strict=False)) | dict(kwargs)
    return {name: value for name, value in named.items() if getattr(value, "shape", ())}  # type: ignore[misc]


def _sequences_first(*args: object, **kwargs: object) -> BatchAxes:
    tensors = _tensors_of(_multi_head_attention, args, kwargs)
    if len(tensors["query"].shape) != 3:
        raise UnfusableError("has no batch dimension")
    axes = {"query": 1, "key": 1, "value": 1, "key_padding_mask": 0}
    if "attn_mask" in tensors and len(tensors["attn_mask"].shape) == 3:
        axes["attn_mask"] = 0
    return list(map(axes.get, tensors)), [1, 0] if kwargs.get("need_weights", True) else [1]


@operation("multi_head_attention_forward", broadcasts=0, batch_axes=_sequences_first)
def _multi_head_attention(
    query: Node,
    key: Node,
    value: Node,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Node | None,
    in_proj_bias: Node | None,
    bias_k: Node | None,
    bias_v: Node | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Node,
    out_proj_bias: Node | None,
    *,
    training: bool = True,
    key_padding_mask: Node | None = None,
    need_weights: bool = True,
    attn_mask: Node | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Node | None = None,
    k_proj_weight: Node | None = None,
    v_proj_weight: Node | None = None,
    static_k: Node | None = None,
    static_v: Node | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
    dtypes: Dtypes,
) -> tuple[Node, Node | None]:
    if bias_k or bias_v or add_zero_attn or static_k or static_v:
        raise UnfusableError("has added or static keys")
    if in_proj_weight is None or use_separate_proj_weight:
        matrices = [own for own in (q_proj_weight, k_proj_weight, v_proj_weight) if own]
    else:
        matrices = graph.split(in_proj_weight, 3, 0)
    query, key, value = _projected((query, key, value), matrices, in_proj_bias, num_heads)
    queries, keys, biases = query.shape[2], key.shape[2], []
    if is_causal and key_padding_mask is None and not need_weights:  # torch trusts the hint
        biases.append(_causal_bias(queries, keys))
    elif attn_mask is not None:
        shape = (-1, num_heads, queries, keys) if len(attn_mask.shape) == 3 else attn_mask.shape
        biases.append(_as_bias(graph.reshape(attn_mask, shape), dtypes["attn_mask"]))
    if key_padding_mask is not None:
        padding = graph.reshape(key_padding_mask, (-1, 1, 1, keys))
        biases.append(_as_bias(padding, dtypes["key_padding_mask"]))
    scores = _scores(query, key, biases)
    weights = reductions.softmax(scores, -1) if need_weights else _softmax_or_zeros(scores)
    weights = each.dropout(weights, dropout_p, training)
    output = _attended(weights, value, out_proj_weight, out_proj_bias)
    return output, _reported(weights, average_attn_weights) if need_weights else None


@operation("native_multi_head_attention", broadcasts=0)
def _fast_attention(
    query: Node,
    key: Node,
    value: Node,
    embed_dim: int,
    num_head: int,
    qkv_weight: Node,
    qkv_bias: Node,
    proj_weight: Node,
    proj_bias: Node,
    mask: Node | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Node, Node | None]:
    """The fast path of evaluation. It forbids attention wherever the mask is not zero."""
    matrices = graph.split(qkv_weight, 3, 0)
    query, key, value = _projected((query, key, value), matrices, qkv_bias, num_head)
    scores = _scores(query, key, [])
    if mask is not None:
        if mask_type == _KEY_PADDING:
            mask = graph.reshape(mask, (mask.shape[0], 1, 1, -1))
        scores = each.where(mask, -math.inf, scores)
    weights = reductions.softmax(scores, -1)
    output = _attended(weights, value, proj_weight, proj_bias)
    return output, _reported(weights, average_attn_weights) if need_weights else None


@operation("transformer_encoder_layer_fwd", broadcasts=0)
def _fast_encoder_layer(
    src: Node,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Node,
    qkv_bias: Node,
    proj_weight: Node,
    proj_bias: Node,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Node,
    norm_bias_1: Node,
    norm_weight_2: Node,
    norm_bias_2: Node,
    ffn_weight_1: Node,
    ffn_bias_1: Node,
    ffn_weight_2: Node,
    ffn_bias_2: Node,
    mask: Node | None = None,
    mask_type: int | None = None,
) -> Node:
    def attend(x: Node) -> Node:
        weights = qkv_weight, qkv_bias, proj_weight, proj_bias
        return _fast_attention(
            x, x, x, embed_dim, num_heads, *weights, mask, False, False, mask_type
        )[0]

    def feed_forward(x: Node) -> Node:
        hidden = linear(x, ffn_weight_1, ffn_bias_1)
        hidden = each.gelu(hidden) if use_gelu else each.relu(hidden)
        return linear(hidden, ffn_weight_2, ffn_bias_2)

    for block, weight, bias in (
        (attend, norm_weight_1, norm_bias_1),
        (feed_forward, norm_weight_2, norm_bias_2),
    ):
        if norm_first:
            src += block(layer_norm(src, [embed_dim], weight, bias, eps))
        else:
            src = layer_norm(src + block(src), [embed_dim], weight, bias, eps)
    return src
