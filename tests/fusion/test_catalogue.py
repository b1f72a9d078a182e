"""Products, selections, convolutions and the rarer functions, each beside torch's."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

import rowmill as rm
from tests.fusion.random_models import scattered
from tests.fusion.support import Formula, assert_near, assert_same, twins


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_fused_alike(function, x, **parts):
    """A batch of two runs sample by sample, and the whole batch in tiles."""
    plain, fused = twins(Formula(function, **parts), strict=True)
    for given in (x, x[:2]):
        assert_same(plain, fused, given)


def weight(*shape):
    return nn.Parameter(torch.randn(shape) / 2)


def test_products_with_weights():
    def products(self, x):
        return [
            torch.tensordot(x, self.fields, dims=([1, 2], [0, 1])),
            torch.tensordot(x, self.matrix, dims=([-1], [0])),
            torch.einsum("bfd,fde->bfe", x, self.fields),
            torch.einsum("bd,fde->bfe", x[:, 0], self.fields),
            torch.einsum("bfd,de,bge->bfg", x, self.matrix[:, :6], x),
            self.matrix.t() @ x.mT,
            self.bilinear(x, x[..., :4]),
        ]

    parts = {"fields": weight(9, 6, 5), "matrix": weight(6, 19), "bilinear": nn.Bilinear(6, 4, 3)}
    assert_fused_alike(products, torch.randn(19, 9, 6), **parts)


@pytest.mark.parametrize("shape", [(2, 3, 2), (5, 7, 3), (20, 4, 17), (3, 33, 9)], ids=str)
def test_products_within_a_sample(shape):
    def products(_, x):
        left, right = x.split(shape[:2], 2)
        scores = left @ right.mT
        return scores, scores.softmax(-1) @ right, torch.cat([left, left * 2], 3).mT @ left

    assert_fused_alike(products, torch.randn(19, 2, shape[0] + shape[1], shape[2]))


def test_a_product_that_is_deeper_than_one_block():
    layers = nn.Sequential(nn.Linear(1100, 7), nn.Linear(7, 600))
    assert_fused_alike(lambda m, x: m.layers(x), torch.randn(18, 9, 1100), layers=layers)


def test_only_the_elements_that_are_read_are_computed():
    def last(self, x):
        attended = (x @ x.mT).softmax(-1) @ x
        return self.norm(x + self.layers(attended))[:, -1]

    layers = nn.Sequential(nn.Linear(4, 60), nn.ReLU(), nn.Linear(60, 4))
    assert_fused_alike(last, torch.randn(19, 9, 4), layers=layers, norm=nn.LayerNorm(4))


def test_two_outputs_with_one_value_both_pass_their_gradients():
    assert_fused_alike(lambda _, x: (y := x.exp(), y.clone()), torch.randn(5, 3))


def test_extremes_and_ranks():
    def chosen(_, x):
        values, indices = x.topk(3, dim=1)
        return [
            values * indices,
            x.max(1).values * x.min(1).indices + x.argmax(1) + torch.min(x, dim=1)[0],
            x.sort(2, descending=True).values + x.argsort(1) + x.gather(1, x.argsort(1)),
            torch.zeros_like(x).scatter(1, indices, values.softmax(1)),
            x.topk(2, largest=False).values.prod(1),
            x.prod(1) + x.cumsum(1)[:, 3] + x.logsumexp(1) + x.var(1) + x.std(1, correction=0),
            functional.one_hot(x.argmin(2), 5) * x + x.triu(1) + 2 * x.tril(),
        ]

    assert_fused_alike(chosen, torch.randn(19, 7, 5))


def test_ties_and_nan_are_ordered_as_in_torch():
    def chosen(_, x):
        (top, place), (ordered, order) = x.max(1), x.sort(dim=1, stable=True)
        return top, place + x.argmin(1) / 8, ordered, order.float()

    x = torch.randint(3, (40, 6)).float()
    x[::3, 2], x[::6, 4], x[1::4, 1], x[5] = math.nan, math.nan, math.inf, -math.inf
    assert_same(*twins(Formula(chosen), strict=True), x)


def test_indices_from_outside():
    def indexed(_, x, index):
        along = index[:, :1, None].expand(-1, -1, 3)
        return [
            x.gather(1, along),
            x[..., 0].gather(1, index) + x[..., 1].take_along_dim(index, 1),
            x[..., 0].scatter_add(1, index, x[:, :4, 1]) + x[..., 0].scatter(1, index, x[:, :4, 2]),
        ]

    plain, fused = twins(Formula(indexed), strict=True)
    for batch in (19, 2):
        x, index = torch.randn(batch, 6, 3), torch.randint(6, (batch, 4))
        assert_same(plain, fused, x, index)
        for wrong in (-1, 6, 1 << 40):
            index[-1, 0] = wrong
            with pytest.raises(RuntimeError, match="out of bounds"):
                fused(x, index)
            with torch.no_grad(), pytest.raises(RuntimeError, match="out of bounds"):
                fused(x, index)


def test_casts_and_counts():
    def counted(_, x):
        length = (x > 0).long().sum(1, keepdim=True)
        last = x.gather(1, (length - 1).clamp(min=0))
        kept = (x * 3).long().float() + x.int().to(torch.bool) + x.bool().type_as(x)
        return last + kept * (x > 1).any(1, keepdim=True) + (x < 1).all(1, keepdim=True)

    assert_fused_alike(counted, torch.randn(19, 5))


def test_convolutions_and_pooling():
    def layers(self, x):
        image = x.unsqueeze(1)
        return [
            *(layer(x) for layer in self.lines),
            self.plane(image),
            functional.max_pool1d(x, 3, 2, 1) + functional.avg_pool1d(x, 3, 2, 1),
            functional.adaptive_max_pool1d(x, 1) + functional.adaptive_avg_pool1d(x, 3),
            functional.max_pool2d(image, 2) + functional.avg_pool2d(image, 2),
            functional.pad(x, (2, -1, 0, 1), value=3.0),
            functional.pad(x, (1, 2), mode="reflect") + functional.pad(x, (3, 0)),
        ]

    lines = [nn.Conv1d(4, 7, 1), nn.Conv1d(4, 6, 3, 2, 2, 2, groups=2), nn.GroupNorm(2, 4)]
    lines += [nn.Conv1d(4, 4, 3, padding="same", groups=4, bias=False), nn.RMSNorm(9)]
    parts = {"lines": scattered(nn.ModuleList(lines)), "plane": nn.Conv2d(1, 3, (2, 9))}
    assert_fused_alike(layers, torch.randn(19, 4, 9), **parts)


def test_more_activations():
    kinds = [nn.ELU(0.5), nn.SELU(), nn.CELU(2), nn.Mish(), nn.Hardtanh(), nn.ReLU6()]
    kinds += [nn.Hardsigmoid(), nn.Hardswish(), nn.LogSigmoid(), nn.Softsign(), torch.sin]
    kinds += [torch.cos, torch.expm1, lambda x: x.abs().add(1).log2() + x.exp().log10()]
    x = torch.cat([torch.randn(30, 4) * 3, torch.tensor([[0.0, 1, -1, 6], [3, -3, 0, 0]])])
    assert_same(*twins(Formula(lambda _, x: [kind(x) for kind in kinds]), strict=True), x)


def test_rounding_and_angles_over_the_whole_range():
    kinds = [torch.floor, torch.ceil, torch.round, torch.trunc, torch.sin, torch.cos]
    kinds += [torch.nan_to_num, lambda x: x.isinf() * 2.0 + x.isfinite()]
    edges = torch.tensor([0, 0.5, 1.5, 2.5, 0.49999997, 8388607.5, math.inf, math.nan])
    x = torch.cat([edges, torch.logspace(-8, 9, 200)])
    x = torch.cat([x, -x])[:, None]
    found = rm.fuse(Formula(lambda _, x: [kind(x) for kind in kinds]), frozen=True)(x)
    for kind, own in zip(kinds, found, strict=True):
        assert_near(own, kind(x), 3e-7 if kind in (torch.sin, torch.cos) else 0, str(kind))


def test_losses():
    def losses(self, x):
        logits, labels, weights = x[:, 0] * 20, x[:, 1].sigmoid(), x[:, 2].detach()
        with_logits = functional.binary_cross_entropy_with_logits
        return [
            with_logits(logits, labels.detach(), weights, pos_weight=self.positive),
            with_logits(logits, labels, reduction="none"),
            functional.binary_cross_entropy(x[:, 0].sigmoid(), labels, reduction="sum"),
            functional.binary_cross_entropy((x[:, 0] > 0).float(), labels.detach().round()),
            functional.mse_loss(logits, labels) + functional.l1_loss(logits, labels),
        ]

    assert_fused_alike(losses, torch.randn(19, 3, 4), positive=torch.rand(4))


def test_a_probability_outside_its_range_is_an_error():
    model = Formula(lambda _, x: functional.binary_cross_entropy(x[:, 0] * 1, x[:, 1] * 1))
    fused = rm.fuse(model, strict=True, frozen=True)
    fused(torch.rand(5, 2))
    for wrong in ([1.5, 0], [0.5, -1], [math.nan, 1]):
        with pytest.raises(RuntimeError, match="between 0 and 1"):
            fused(torch.tensor([wrong] * 5))
