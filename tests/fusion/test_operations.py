"""Operations, their spellings and their edge cases, beside torch's."""

import math
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import rowmill as rm
from rowmill.recipes.models import DCN, DLRM, DeepFM, Field, Linear
from tests.fusion.support import Formula, assert_near, assert_same, outputs_and_gradients, twins

EDGES = [0.0, -0.0, 1e-42, 1e-30, 1e-6, 0.2, 0.3, 0.5, 1, 2, 9, 30, 88, 100, 1e30, math.inf]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "function",
    [torch.exp, torch.log, torch.log1p, torch.tanh, torch.sigmoid, torch.erf, torch.relu],
    ids=lambda function: function.__name__,
)
def test_functions_over_the_whole_range(function):
    x = torch.cat([torch.tensor([*EDGES, math.nan]), torch.logspace(-8, 2, 300)])
    x = torch.cat([x, -x])[:, None]
    found = rm.fuse(Formula(lambda _, x: function(x)), frozen=True)(x)
    expected = function(x.double()).float()
    torch.testing.assert_close(found, expected, rtol=2e-6, atol=1e-38, equal_nan=True)


def spellings(self, x):
    a, b, c = x.chunk(3, dim=-1)
    a = a.clone()
    a += b
    a.mul_(2).relu_()
    return [
        torch.add(a, b, alpha=2) - torch.sub(b, c, alpha=3) + 2 / (1 + c * c) + 2**b,
        torch.maximum(a, b) + torch.minimum(c, c) + b.where(~(b > c) & (a != 0), c),
        (a + 1).pow(1.7) + (a + 1) ** -2 + (a + 1).rsqrt() + torch.lerp(a, b, 0.3),
        b.masked_fill(self.mask, -1e9).softmax(-1) + c.sum(axis=1, keepdims=True),
        functional.cosine_similarity(b, c) + b.norm(dim=1) + functional.normalize(c, p=1)[:, 0],
        torch.stack(x.unbind(1)[:2], -1).flip(1).repeat(1, 2) + torch.ones_like(a),
        self.matrix @ x.view(-1, 4, 3),
        x.index_select(1, self.chosen) @ self.matrix[0],
    ]


def test_other_spellings():
    model = Formula(spellings, matrix=nn.Parameter(torch.randn(5, 4)))
    model.register_buffer("mask", torch.tensor([True, False, False, True]))
    model.register_buffer("chosen", torch.tensor([3, 3, 0, 11]))
    plain, fused = twins(model)
    assert_same(plain, fused, torch.randn(7, 12))
    for twin in (plain, fused):
        twin.chosen[1] = 5
    assert_same(plain, fused, torch.randn(7, 12))


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: torch.stack([x, x * m.matrix[0]]).mean(dim=0) + torch.max(x, m.matrix[1]),
        lambda m, x: torch.einsum("...d,de", x, m.matrix) + torch.einsum("...,...", x, +x),
        lambda m, x: torch.addmm(x, x, mat2=m.matrix, beta=0.5, alpha=np.float32(2)),
        lambda m, x: torch.linalg.norm(x, dim=np.int64(1)) / (x > 0).sum(1).clamp(min=1),
        lambda m, x: torch.cat(tensors=[functional.glu(x), x.new_ones(len(x), 1)], dim=1),
        lambda m, x: x * ((x > 0) * x.bool() ^ (x > 1)),
        lambda m, x: x.relu().amax(1) + x.relu().amin(-1),
    ],
)
def test_common_idioms(function):
    plain, fused = twins(Formula(function, matrix=nn.Parameter(torch.randn(4, 4))))
    assert_same(plain, fused, torch.randn(19, 4))


def test_a_view_that_is_made_without_gradients_passes_none():
    def forward(self, x):
        y = self.layer(x)
        with torch.no_grad():
            whole, matrix = y[:, :], self.layer.weight.t()
        return y + whole + x @ matrix

    assert_same(*twins(Formula(forward, layer=nn.Linear(3, 3))), torch.randn(5, 3))


def test_a_vector_of_zeros_and_a_relu_at_zero_get_torchs_gradients():
    plain, fused = twins(Formula(lambda _, x: functional.normalize(x, eps=0.5) + x.relu()))
    assert_same(plain, fused, torch.zeros(3, 4))


def test_what_has_no_gradient_in_torch_has_none_here():
    def forward(self, x):
        with torch.no_grad():
            fixed = self.first(x)
        return self.second(x).detach() + fixed + self.third(x), fixed

    layers = {name: nn.Linear(3, 3) for name in ("first", "second", "third", "unused")}
    plain, fused = twins(Formula(forward, **layers))
    assert_same(plain, fused, torch.randn(5, 3))
    assert not fused(torch.randn(5, 3))[1].requires_grad


def test_a_head_that_the_loss_leaves_out_gets_no_gradient():
    layers = {name: nn.Linear(3, 3) for name in ("trunk", "a", "b")}
    model = Formula(lambda m, x: {"a": m.a(h := m.trunk(x)), "b": m.b(h).log()}, **layers)
    x, models = torch.randn(5, 3), twins(model)
    for twin in models:
        twin(x)["a"].sum().backward()
    for ours, theirs in zip(*(twin.parameters() for twin in models[::-1]), strict=True):
        assert_near(ours.grad, theirs.grad)
    assert models[1].b.weight.grad is None


@pytest.mark.parametrize("kind", [DeepFM, DCN, DLRM, Linear])
@pytest.mark.parametrize("numbers", [0, 13])
def test_stock_models(kind, numbers):
    fields = [Field("a", 5, 8), Field("b", 7, 8), Field("words", 9, 20, text=True)]
    plain, fused = twins(kind(fields, numbers, 3 if numbers else 1))
    for batch in (1, 70):
        given, ids = torch.randn(batch, numbers), torch.randint(5, (batch, 3))
        assert_same(plain, fused, given, ids)
    flat = ids.T.flatten(), torch.arange(211)
    assert not torch.equal(fused(given, *flat), fused(given, *flat))
    assert_same(plain.eval(), fused.eval(), given, *flat)


class Jagged:
    """The part of TorchRec's `KeyedJaggedTensor` that lookups use."""

    def __init__(self, keys, values, offsets):
        self.keys, self.values = lambda: keys, lambda: values
        self._offsets = offsets

    def offsets(self):
        return self._offsets

    def weights_or_none(self):
        return None


class Batch(NamedTuple):
    numbers: torch.Tensor
    jagged: Jagged
    history: torch.Tensor
    bags: tuple


def test_every_form_of_lookup():
    def forward(self, batch, *, scale):
        mask = (batch.history != 0).unsqueeze(-1)
        rows = self.rows(batch.history.view(-1) % 7).view(len(mask), -1, 4)
        weights = self.gate(batch.numbers).sigmoid()
        parts = [
            *self.tables.split(self.tables(batch.jagged)).values(),
            self.tables({"b": batch.history}, features=["b"]) * self.rows(torch.arange(7)).sum(0),
            (rows * mask).sum(1) / mask.sum(1).clamp(min=1),
            self.bag(*batch.bags) + self.bag(batch.history, per_sample_weights=weights),
        ]
        return self.head(torch.cat(parts, 1)) * scale

    model = Formula(
        forward,
        tables=rm.Tables({"a": rm.Table(9, 4), "b": rm.Table(9, 4, pooling="max")}),
        rows=rm.Embedding(7, 4, padding_idx=0),
        bag=rm.EmbeddingBag(9, 4, mode="sum"),
        gate=nn.Linear(2, 3),
        head=nn.Linear(20, 3),
    )
    plain, fused = twins(model)
    for size, scale in ((6, 2.0), (1, 2.0), (40, 0.5)):
        offsets = functional.pad(torch.randint(1, 3, (2 * size,)).cumsum(0), (1, 0))
        ids = torch.randint(9, (int(offsets[-1]),))
        jagged, history = Jagged(["a", "b"], ids, offsets), torch.randint(9, (size, 3))
        batch = Batch(torch.randn(size, 2), jagged, history, (ids, offsets[:size]))
        assert_same(plain, fused, batch, scale=scale)


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: x * 2 / len(x),
        lambda _, x: x * 2 if x.shape[0] > 4 else x + 1,
        lambda _, x: x.sum(1, keepdim=True).squeeze(),
    ],
)
def test_a_model_that_looks_at_the_batch_size(function):
    plain, fused = twins(Formula(function))
    for batch in (3, 9, 1, 3):
        assert_same(plain, fused, torch.randn(batch, 5))


def test_one_user_against_many_items():
    model = Formula(lambda m, u, v: (m.user(u) * v).sum(1), user=nn.Linear(5, 4))
    plain, fused = twins(model)
    for users, items in ((6, 6), (1, 40), (1, 1), (1, 7), (9, 9)):
        assert_same(plain, fused, torch.randn(users, 5), torch.randn(items, 4))
    with pytest.raises(RuntimeError, match="must match"):
        fused(torch.randn(3, 5), torch.randn(4, 4))


def test_strided_inputs_and_parameters():
    plain, fused = twins(nn.Linear(20, 7))
    x = torch.randn(20, 40).T
    assert_same(plain, fused, x)
    fused.weight.data = fused.weight.data.T.contiguous().T
    assert_same(plain, fused, x)
    assert_near(fused(x[:1].expand(9, -1)), plain(x[:1].expand(9, -1)))


def test_one_samples_nan_stays_its_own():
    plain, fused = twins(nn.Sequential(nn.Linear(20, 7), nn.ReLU(), nn.Linear(7, 3)))
    x = torch.randn(37, 20)
    x[[3, -1], 2] = torch.tensor([math.inf, math.nan])
    found, expected = (outputs_and_gradients(twin, x) for twin in (fused, plain))
    assert_near(found["output 0"], expected["output 0"])
    assert_near(found["input 0"][4:-1], expected["input 0"][4:-1])
