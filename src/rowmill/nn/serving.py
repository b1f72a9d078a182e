"""Getting a model ready for inference."""

import copy
import itertools
from typing import Any

import torch
from torch import Tensor

from rowmill.nn.convert import Model, convert
from rowmill.nn.embedding import Embedding, EmbeddingBag
from rowmill.nn.tables import Tables
from rowmill.ops.layout import Layout
from rowmill.ops.lookup import packed
from rowmill.ops.lookup.dispatch import lookup
from rowmill.ops.state import decay


def _pack_module(module: Embedding | EmbeddingBag, weight: Tensor, bits: int, name: str) -> Tensor:
    values = decay.true_values(weight).detach()
    if module.max_norm is not None:  # every lookup would have done this to its rows
        values = values.renorm(module.norm_type, 0, module.max_norm)
    return packed.pack([(name, values)], bits)


def _pack_stack(tables: Tables, number: int, bits: int) -> Tensor:
    values = decay.true_values(tables._weights()[number]).detach()
    own = [(name, t) for name, t in tables._tables.items() if t.stack == number]
    return packed.pack([(name, values[t.base : t.base + t.rows]) for name, t in own], bits)


def quantize(model: Model, bits: int = 8) -> Model:
    """A copy of `model` for inference, whose tables hold rows of 8, 4 or 2 bits a number.

    Each row has its own scale and bias, and lookups give float32. Torch's embeddings are converted
    on the way. The rest is copied as it is, and nothing in the copy requires gradients.
    """
    packed.check_bits(bits)
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    # The copy starts out sharing all large weights, so that no table is ever held twice.
    holders = [
        m for m in model.modules() if isinstance(m, torch.nn.Embedding | torch.nn.EmbeddingBag)
    ]
    shared = {id(p): p for module in holders for p in module.parameters(recurse=False)}
    memo: dict[int, Any] = dict(shared)
    for weight in shared.values():
        if (pending := decay.pending(weight)) is not None:
            memo[id(pending.stamps)] = pending.stamps
    result = convert(copy.deepcopy(model, memo))

    done: dict[Any, Tensor] = {}
    for name, module in result.named_modules():
        if isinstance(module, Tables):
            _refuse_quantised(module._layout.options.bits)
            for number, stack in enumerate(module.stacks):
                stack.weight = _frozen(_pack_stack(module, number, bits))
            module._layout = Layout(
                module._layout.features, module._layout.options._replace(bits=bits)
            )
        elif isinstance(module, Embedding | EmbeddingBag):
            _refuse_quantised(module._bits)
            key = (id(module.weight), module.max_norm, module.norm_type)
            if key not in done:
                done[key] = _frozen(_pack_module(module, module.weight, bits, name or "weight"))
            module.embedding_dim = module.weight.shape[1]
            module.weight, module._bits, module.max_norm = done[key], bits, None
    if not any(param.dtype == torch.uint8 for param in result.parameters()):
        raise ValueError("the model has no embedding table to quantise")

    # What still shares a weight with the original, such as a tied output layer, gets its own.
    copies: dict[int, Tensor] = {}
    for module in result.modules():
        for name, param in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if id(param) in shared:
                if id(param) not in copies:
                    copies[id(param)] = _frozen(decay.true_values(param).detach().clone())
                setattr(module, name, copies[id(param)])
    return result.requires_grad_(False).eval()


def _frozen(values: Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(values, requires_grad=False)


def _refuse_quantised(bits: int) -> None:
    if bits:
        raise ValueError(f"the model is already quantised to {bits} bits; quantise its original")


@torch.no_grad()
def precompile(model: torch.nn.Module) -> None:
    """Compile and load the kernels for every form of input that the model's tables take.

    No later lookup without gradients waits for the compiler. The kernels also go to the disk cache,
    so this can be run while building an image, on the same kind of processor.
    """
    for module in model.modules():
        if isinstance(module, Tables):
            layout, weights = module._layout, module._weights()
            if module.key_maps is not None:  # builds the indexes too
                ids = torch.zeros(
                    1, len(layout.features), dtype=torch.int64, device=weights[0].device
                )
                module.key_maps.lookup(layout, weights, ids, None, None, False)
        elif isinstance(module, Embedding | EmbeddingBag):
            mode = module.mode if isinstance(module, EmbeddingBag) else None
            layout, weights = module._layout(module.weight, mode, True), [module.weight]
        else:
            continue
        features, device = len(layout.features), weights[0].device
        forms: list[tuple[tuple[int, ...], bool]] = [((1, features), False)]
        if not isinstance(module, Embedding):
            forms += [((features,), True), ((features + 1,), True)]
            forms += [((1, 2), False)] * isinstance(module, EmbeddingBag)
        weighted = (False,) if isinstance(module, Embedding) else (False, True)
        for (shape, jagged), dtype, weigh in itertools.product(
            forms, (torch.int64, torch.int32), weighted
        ):
            ids = torch.zeros(shape, dtype=dtype, device=device)
            offsets = ids.new_tensor([*range(features), len(ids)]) if jagged else None
            lookup(
                layout,
                weights,
                ids,
                offsets,
                torch.ones(shape, device=device) if weigh else None,
                False,
            )
