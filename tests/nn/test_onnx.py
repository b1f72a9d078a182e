"""ONNX export by both of torch's exporters, run on other sizes than the traced ones.

An export takes seconds, so one model has many lookups. Expected values are torch's where it has the
same lookup, and otherwise the kernels', which share no code with the exported graph.
"""

import copy
import io

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import rowmill as rm
from rowmill.ops.lookup import exportable

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore::FutureWarning",
    "ignore::UserWarning",
    "ignore:.*trace",
)
onnxruntime.set_default_logger_severity(4)
ROWS, PADDING = 6, 2
EXPORTERS = pytest.mark.parametrize("dynamo", [False, True], ids=["traced", "dynamo"])
OUTSIDE = r"out of (data )?bounds|[Oo]ut of range"
RUNTIME_ERRORS = tuple(
    getattr(onnxruntime.capi.onnxruntime_pybind11_state, name)
    for name in ("Fail", "InvalidArgument")
)


def export(model, inputs, dynamo, fixed=(), **options):
    """A function that runs the exported model. All axes may vary but the `fixed` inputs' second."""
    names = [f"input{n}" for n in range(len(inputs))]
    axes = [range(1 if n in fixed else x.dim()) for n, x in enumerate(inputs)]
    if not dynamo and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    if dynamo:
        shapes = [dict.fromkeys(own, torch.export.Dim.DYNAMIC) for own in axes]
        program = torch.onnx.export(
            model.eval(),
            inputs,
            input_names=names,
            dynamic_shapes=shapes,
            verbose=False,
            **options,
        )
        data = program.model_proto.SerializeToString()
    else:
        shapes = {
            name: {a: f"{name}_{a}" for a in own} for name, own in zip(names, axes, strict=True)
        }
        torch.onnx.export(
            model.eval(),
            inputs,
            file := io.BytesIO(),
            dynamo=False,
            input_names=names,
            dynamic_axes=shapes,
            **options,
        )
        data = file.getvalue()
    session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])

    def run(*given):
        feed = {own.name: given[names.index(own.name)].numpy() for own in session.get_inputs()}
        return [torch.from_numpy(out) for out in session.run(None, feed)]

    return run


def assert_same(run, reference, inputs):
    with torch.no_grad():
        torch.testing.assert_close(run(*inputs), list(reference(*inputs)), rtol=1e-5, atol=1e-5)


def ragged(seed, bags, longest):
    """Ids, closed offsets and sample weights. Bags are often empty, and ids repeat."""
    rng = np.random.default_rng(seed)
    offsets = np.concatenate([[0], rng.integers(longest + 1, size=bags).cumsum()])
    parts = rng.integers(ROWS, size=offsets[-1]), offsets, rng.normal(size=offsets[-1])
    ids, offsets, weights = map(torch.from_numpy, parts)
    return ids, offsets, weights.float()


def square(seed, *shape):
    rng = np.random.default_rng(seed)
    return torch.from_numpy(rng.integers(ROWS, size=shape)), torch.from_numpy(
        rng.normal(size=shape)
    ).float()


SIZES = [(1, 1), (1, 9), (7, 2), (4, 0), (300, 5)]  # of a batch, and of its longest bag


class Lookups(nn.Module):
    """torch's modules, each with the form of input that its name says."""

    def __init__(self, names):
        super().__init__()
        torch.manual_seed(0)
        self.parts = nn.ModuleDict()
        for name in names:
            mode, options = name.split()[0], {"padding_idx": PADDING if "padded" in name else None}
            if mode != "rows":
                options |= {"mode": mode, "include_last_offset": "closed" in name}
            kind = nn.Embedding if mode == "rows" else nn.EmbeddingBag
            self.parts[name] = kind.from_pretrained(torch.randn(ROWS, 3), freeze=False, **options)

    def forward(self, ids, offsets, weights, grid, grid_weights):
        outputs = []
        for name, part in self.parts.items():
            if "grid" in name:
                given = (grid, None, grid_weights) if "weighted" in name else (grid,)
            else:
                given = (ids.int(), offsets.int()) if "closed" in name else (ids, offsets[:-1])
                given += (weights,) * ("weighted" in name)
            outputs.append(part(*given))
        return outputs


EVERY_LOOKUP = [
    f"{mode} {form}"
    for mode in ("sum", "sum weighted", "mean", "max")
    for form in ("grid padded", "grid whole", "open padded", "closed whole")
] + ["rows grid padded"]
# The newer exporter gets the same graph, and takes ten times as long over it.
SOME_LOOKUPS = ["sum weighted open padded", "mean closed whole", "max grid padded"]


@EXPORTERS
def test_converted_modules_equal_torchs(dynamo):
    theirs = Lookups(SOME_LOOKUPS if dynamo else EVERY_LOOKUP)
    run = export(rm.convert(copy.deepcopy(theirs)), (*ragged(0, 5, 4), *square(0, 3, 4)), dynamo)
    for seed, (batch, longest) in enumerate(SIZES):
        assert_same(run, theirs, (*ragged(seed, batch, longest), *square(seed, batch, longest + 1)))

    ids, offsets, weights = ragged(0, 5, 4)
    for fault in ((ids * 0 + ROWS, offsets), (ids * 0 - 1, offsets), (ids, offsets.flip(0))):
        with pytest.raises(RUNTIME_ERRORS, match=OUTSIDE):
            run(*fault, weights, *square(0, 3, 4))


def tables():
    torch.manual_seed(0)
    return rm.Tables(
        {
            "a": rm.Table(ROWS, 3, features=["a", "b"], padding_idx=PADDING),
            "c": rm.Table(ROWS + 1, 5, pooling="max", padding_idx=PADDING),
            "d": rm.Table(ROWS + 2, 3, pooling="mean", padding_idx=PADDING),
        }
    )


class Forms(nn.Module):
    """`Tables` with each form of input, and each on another number of bits."""

    def __init__(self, *bits):
        super().__init__()
        self.flat, self.grid, self.named = (
            rm.quantize(tables(), b) if b else tables() for b in bits
        )

    def forward(self, ids, offsets, weights, grid, own_ids, own_offsets):
        batch = {
            "a": grid[:, 0],
            "b": grid,
            "c": (own_ids, own_offsets),
            "d": (own_ids, own_offsets, own_ids / 2),
        }
        return self.flat(ids, offsets, weights), self.grid(grid), self.named(batch)


def forms(seed, batch, longest):
    return (
        *ragged(seed, 4 * batch, longest),
        square(seed, batch, 4)[0],
        *ragged(seed + 1, batch, longest)[:2],
    )


@pytest.mark.parametrize("bits", [(0, 0, 0), (8, 2, 4)])
def test_tables_in_every_form_and_quantised(bits):
    model = Forms(*bits)
    run = export(model, forms(0, 5, 4), False, fixed=[3])
    for seed, size in enumerate(SIZES):
        assert_same(run, model, forms(seed, *size))

    ids, offsets, *others, own_offsets = forms(0, 5, 4)
    one_more = torch.cat([offsets[:1], offsets])
    for fault in ((ids, one_more, *others, own_offsets), (ids, offsets, *others, own_offsets + 1)):
        with pytest.raises(RUNTIME_ERRORS, match=OUTSIDE):
            run(*fault)


def test_quantised_tables_by_the_newer_exporter():
    specifications = {
        "a": rm.Table(ROWS, 3, pooling="max"),
        "b": rm.Table(ROWS + 1, 3, pooling="max"),
    }
    model = rm.quantize(rm.Tables(specifications), 4)
    run = export(model, ragged(0, 2 * 5, 4), True)
    for seed, (batch, longest) in enumerate(SIZES):
        assert_same(run, lambda *given: [model(*given)], ragged(seed, 2 * batch, longest))


def test_an_exported_program_has_the_kernels_gradients():
    model, given = Forms(0, 0, 0), forms(0, 5, 4)
    program = torch.export.export(copy.deepcopy(model), given).module()
    for own in (model, program):
        sum(out.square().sum() for out in own(*given)).backward()
    gradients = [
        {n: p.grad.to_dense() for n, p in own.named_parameters()} for own in (model, program)
    ]
    torch.testing.assert_close(*gradients)


def test_an_old_opset_takes_bags_of_one_length_and_refuses_offsets():
    theirs = nn.EmbeddingBag(ROWS, 3)
    ours = rm.convert(copy.deepcopy(theirs))
    run = export(ours, square(0, 3, 4)[:1], False, opset_version=13)
    assert_same(run, lambda ids: [theirs(ids)], square(1, 5, 9)[:1])
    with pytest.raises(torch.onnx.errors.UnsupportedOperatorError, match="version 16"):
        export(ours, ragged(0, 5, 4)[:2], False, opset_version=15)


@EXPORTERS
def test_pending_decay_is_exported(dynamo):
    model = rm.Embedding.from_pretrained(torch.ones(ROWS, 2), freeze=False, sparse=True)
    optimizer = rm.optim.SGD(model.parameters(), lr=0.5, weight_decay=1, decay="exact")
    model(torch.tensor([0])).sum().backward()
    optimizer.step()
    [rows] = export(model, (torch.tensor([0, 1]),), dynamo)(torch.arange(ROWS))
    assert rows.tolist() == [[0, 0]] + [[0.5, 0.5]] * (ROWS - 1)


@EXPORTERS
def test_raw_keys_are_refused(dynamo):
    model = rm.Tables({"t": rm.Table(ROWS, 2, keys=rm.Keys())})
    with pytest.raises(RuntimeError, match="raw keys"):
        export(model, square(0, 3, 1)[:1], dynamo, fixed=[0])


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_floats_are_read_from_their_bytes_exactly(dtype):
    size = np.dtype(dtype).itemsize
    data = np.random.default_rng(0).integers(256, size=(20_000, size), dtype=np.uint8)
    data = data[np.isfinite(data.view(dtype)[:, 0])]
    found = exportable._floats(torch.from_numpy(data).long(), size)
    assert np.array_equal(found.numpy(), data.view(dtype)[:, 0])
