"""Getting a model ready for inference."""

import copy
import itertools

import torch
from torch import Tensor

from rowmill.nn.access import table_modules
from rowmill.nn.convert import Model, convert
from rowmill.nn.embedding import Embedding, EmbeddingBag
from rowmill.nn.tables import Tables
from rowmill.ops.layout import Layout
from rowmill.ops.lookup import packed
from rowmill.ops.lookup.dispatch import lookup
from rowmill.ops.state.table import stored_rows, true_values


def _pack_module(module: Embedding | EmbeddingBag, values: Tensor, bits: int, name: str) -> Tensor:
    if module.max_norm is not None:  # every lookup would have done this to its rows
        values = values.renorm(module.norm_type, 0, module.max_norm)
    return packed.pack([(name, values)], bits)


def quantize(model: Model, bits: int = 8) -> Model:
    """Return a copy of `model` for inference, whose tables hold rows of 8, 4 or 2 bits a number.

    Each row has its own scale and bias. Lookups give float32, or the table's own type if other
    parameters have that too. Torch's embeddings are converted on the way. The rest is copied as it
    is, and nothing in the copy requires gradients.

    Args:
        model: any module that has embedding tables. It is left as it is.
        bits: 8, 4 or 2.
    """
    packed.check_bits(bits)
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    # The copy starts out with stand-ins on the tables' own memory, so that none is held twice.
    holders = [
        m for m in model.modules() if isinstance(m, torch.nn.Embedding | torch.nn.EmbeddingBag)
    ]
    tables = [param for module in holders for param in module.parameters(recurse=False)]
    memo: dict[int, object] = {id(param): _frozen(stored_rows(param).detach()) for param in tables}
    originals = {id(memo[id(param)]): param for param in tables}
    other_dtypes = {param.dtype for param in model.parameters() if id(param) not in memo}
    result = convert(copy.deepcopy(model, memo))

    def values_of(weight: Tensor) -> Tensor:
        return true_values(originals.get(id(weight), weight)).detach()

    done: dict[tuple[int, float | None, float], Tensor] = {}
    for name, access in table_modules(result):
        _refuse_quantised(access.bits)
        module, weight = access.module, access.weights[0]
        if weight.dtype in other_dtypes and weight.dtype != torch.float32:
            module._output_dtype = weight.dtype
        if isinstance(module, Tables):
            for stack in module._stacked:
                values = values_of(stack.weight)
                parts = [(table, values[stack.span(table)]) for table in stack.places]
                stack.module.weight = _frozen(packed.pack(parts, bits))
            layout = module._layout
            module._layout = Layout(layout.features, layout.options._replace(bits=bits))
            module._attach()
        else:
            key = (id(weight), module.max_norm, module.norm_type)
            if key not in done:
                done[key] = _frozen(_pack_module(module, values_of(weight), bits, name or "weight"))
            module.embedding_dim = weight.shape[1]
            module.weight, module._bits, module.max_norm = done[key], bits, None
    if not any(param.dtype == torch.uint8 for param in result.parameters()):
        raise ValueError("the model has no embedding table to quantise")

    # What still has a stand-in, such as a tied output layer, gets memory of its own.
    for param in result.parameters():
        if id(param) in originals:
            param.data = values_of(param).clone()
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

    Args:
        model: any module with rowmill's tables.
    """
    for _, access in table_modules(model):
        module, weights = access.module, access.weights
        layout = Layout(access.layout.features, access.layout.options._replace(closed=True))
        if access.key_maps is not None:  # builds the indexes too
            ids = torch.zeros(1, len(layout.features), dtype=torch.int64, device=weights[0].device)
            access.key_maps.lookup(layout, weights, ids, None, None, False)
        features, device = len(layout.features), weights[0].device
        forms: list[tuple[tuple[int, ...], bool]] = [((1, features), False)]
        if not isinstance(module, Embedding):
            forms += [((features,), True), ((features + 1,), True)]
        if isinstance(module, EmbeddingBag):
            forms.append(((1, 2), False))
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
