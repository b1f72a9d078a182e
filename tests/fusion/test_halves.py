"""`precision="bf16"`. Without bfloat16 products, that one instruction is imitated."""

import pytest
import torch
from torch import nn

import rowmill as rm
from rowmill.kernels.dense import halves, products
from rowmill.kernels.dense.tiles import Geometry
from rowmill.kernels.jit import compiler, host
from rowmill.kernels.jit.code import F32, I32
from tests.fusion.support import assert_near, outputs_and_gradients, twins


def imitated_dot(total, left, right):
    for half in (lambda pairs: pairs & -0x10000, lambda pairs: pairs << 16):
        total += half(left.view(I32)).view(F32) * half(right.view(I32)).view(F32)
    return total


@pytest.fixture
def with_products(monkeypatch):
    if not halves.available():
        monkeypatch.setattr(halves, "available", lambda: True)
        monkeypatch.setattr(halves, "dot", imitated_dot)


def rounded(tensor):
    return tensor.detach().bfloat16().double()


@pytest.mark.parametrize(("batch", "inputs", "outputs"), [(5, 3, 4), (97, 75, 37), (64, 32, 70)])
def test_factors_are_rounded_and_sums_are_not(with_products, batch, inputs, outputs):
    torch.manual_seed(0)
    layer = rm.fuse(nn.Linear(inputs, outputs), precision="bf16")
    x, seed = torch.randn(batch, inputs, requires_grad=True), torch.randn(batch, outputs)
    for _ in range(2):
        layer.weight.data.normal_()
        out = layer(x)
        found = out, *torch.autograd.grad(out, (x, layer.weight, layer.bias), seed)
        weight = rounded(layer.weight)
        expected = rounded(x) @ weight.T + layer.bias, rounded(seed) @ weight
        expected += rounded(seed).T @ rounded(x), seed.sum(0)
        for ours, theirs in zip(found, expected, strict=True):
            assert_near(ours, theirs.float(), 1e-6)
        with torch.no_grad():
            assert torch.equal(layer(x), out)


def test_the_later_layers_of_a_model_on_distinct_rows(with_products):
    torch.manual_seed(0)
    tables = rm.Tables({f"f{n}": rm.Table(40, 16) for n in range(6)})
    model = nn.Sequential(tables, nn.Linear(96, 64), nn.Tanh(), nn.Linear(64, 32))
    ids = torch.randint(9, (600, 6))
    expected, found = (outputs_and_gradients(own, ids) for own in twins(model, precision="bf16"))
    for name in expected:
        assert_near(found[name], expected[name], 0.02, name)
    with torch.no_grad():  # Only the last layer's factors are rounded.
        last = rounded(model[:3](ids)) @ rounded(model[3].weight).T + model[3].bias
    assert (found["output 0"] - last).abs().median() < 1e-6


def test_without_the_products_it_is_float32(monkeypatch):
    monkeypatch.setattr(halves, "available", lambda: False)
    plain, fused = twins(nn.Linear(20, 7), precision="bf16")
    x = torch.randn(9, 20)
    found, expected = (outputs_and_gradients(model, x) for model in (fused, rm.fuse(plain)))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize("routine", [products.multiply, products.add_outer])
def test_the_code_for_such_a_processor_has_the_instruction(monkeypatch, tmp_path, routine):
    if not host.target().triple.startswith("x86_64"):
        pytest.skip("LLVM's x86 target is not loaded")
    target = host.target()._replace(cpu="cooperlake", flags="", features={"avx512f", "avx512bf16"})
    listings, compile_as_usual = [], compiler._machine_code

    def compile_and_list(source):
        listings.append(compiler._machine().emit_assembly(compiler.llvm.parse_assembly(source)))
        return compile_as_usual(source)

    monkeypatch.setenv("ROWMILL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(host, "target", lambda: target)
    monkeypatch.setattr(compiler, "_machine_code", compile_and_list)
    routine.__wrapped__(Geometry.of_host(), True)
    assert listings[0].count("vdpbf16ps") >= 24
