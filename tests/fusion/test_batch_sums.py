"""BatchNorm in training, and other sums over the batch, beside torch's."""

import copy

import pytest
import torch
from torch import nn

import rowmill as rm
from tests.fusion.random_models import scattered
from tests.fusion.support import Formula, assert_near, assert_same, outputs_and_gradients, twins


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_trains_alike(model, *shapes, strict=True):
    plain, fused = twins(model, strict=strict)
    for shape in shapes:
        x = torch.randn(shape) * 2 + 1
        expected, found = (outputs_and_gradients(twin, x) for twin in (plain, fused))
        assert found["output 0"].grad_fn.name() == "FusedBackward"
        with torch.no_grad():
            expected["without gradients"], found["without gradients"] = plain(x), fused(x)
        expected.update(plain.named_buffers())
        found.update(fused.named_buffers())
        for name in expected:
            assert_near(found[name], expected[name], what=name)
    assert_same(plain.eval(), fused.eval(), x)


@pytest.mark.parametrize(
    "options",
    [{}, {"affine": False, "momentum": 0.7, "eps": 0.1}, {"track_running_stats": False}],
    ids=str,
)
def test_layers_with_batch_norm(options):
    first, second = (scattered(nn.BatchNorm1d(width, **options)) for width in (70, 5))
    model = nn.Sequential(nn.Linear(9, 70), first, nn.Tanh(), nn.Linear(70, 5), second)
    assert_trains_alike(model, (3, 9), (300, 9), (17, 9))


def test_batch_norm_with_a_cumulative_average():
    norm = scattered(nn.BatchNorm2d(3, momentum=None))
    model = nn.Sequential(nn.Conv2d(2, 3, 1), norm, nn.Tanh())
    assert_trains_alike(model, (5, 2, 4, 3), (9, 2, 4, 3), strict=False)


def test_dice_normalises_over_the_samples_and_their_positions():
    def dice(self, x):
        x = self.layer(x).transpose(1, 2)
        gate = self.norm(x).sigmoid()
        return self.alpha * (1 - gate) * x + gate * x

    parts = {"layer": nn.Linear(4, 7), "norm": scattered(nn.BatchNorm1d(7))}
    model = Formula(dice, **parts, alpha=nn.Parameter(torch.randn(7, 1)))
    assert_trains_alike(model, (21, 11, 4), (1, 11, 4))


def test_a_layer_that_is_used_twice_moves_its_statistics_twice():
    def towers(self, x):
        return self.norm(x.reshape(-1, 3)) * self.norm(x.reshape(-1, 3).square())

    assert_trains_alike(Formula(towers, norm=scattered(nn.BatchNorm1d(3))), (20, 6))


def test_the_variance_is_accurate_beside_a_large_mean():
    x, layer = torch.randn(4000, 3) + 3000, nn.BatchNorm1d(3, momentum=1.0)
    exact = copy.deepcopy(layer).double()
    assert_near(rm.fuse(layer)(x), exact(x.double()).float(), 1e-3)
    assert_near(layer.running_var, exact.running_var.float(), 1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: x - x.mean(0),
        lambda m, x: x / m.layer(x).square().sum(),
        lambda m, x: (x - x.mean((0, 1), keepdim=True)) / x.std(0).mean(),
        lambda m, x: (m.layer(x), m.layer(x).sigmoid().mean(0).square().sum() + x.var(False)),
        lambda m, x: m.layer(m.layer(x).sum(0).tanh()) * x.norm(dim=0)[:, :1] + x,
    ],
)
def test_sums_and_means_over_the_batch(function):
    plain, fused = twins(Formula(function, layer=nn.Linear(4, 4)), strict=True)
    for batch in (2, 70):
        assert_same(plain, fused, torch.randn(batch, 3, 4))


def test_the_bits_do_not_depend_on_the_threads(set_threads):
    model = nn.Sequential(nn.Linear(30, 60), nn.BatchNorm1d(60), nn.ReLU(), nn.Linear(60, 3))
    x, found = torch.randn(1500, 30), []
    for threads in (1, 3):
        set_threads(threads)
        fused = rm.fuse(copy.deepcopy(model))
        found.append(outputs_and_gradients(fused, x) | fused.state_dict())
    torch.testing.assert_close(*found, atol=0, rtol=0)
