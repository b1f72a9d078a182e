"""Reading and writing 16-bit floats, for every value that there is."""

import pytest
import torch

import rowmill as rm
from tests.reference import bag_of, seeded

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
ROWS = torch.arange(4096)[:, None]


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(4096, 16)


def stepped(weight, change, **options):
    """`weight - change` in float32, as the kernel then stores it."""
    bag = bag_of(weight, dtype=weight.dtype)
    optimizer = rm.optim.SGD(bag.parameters(), lr=change, nonfinite="ignore", **options)
    bag(ROWS).backward(torch.ones_like(weight))
    optimizer.step()
    return bag.weight.detach()


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_a_lookup_returns_every_value(dtype):
    same(bag_of(every_value(dtype), dtype=dtype)(ROWS).detach(), every_value(dtype))


@pytest.mark.parametrize("change", [2.0**-25, 3e-8, 2.0**-9, 0.3, 16.0, 1e38])
def test_rounding_to_nearest_is_torchs(dtype, change):
    values = every_value(dtype)
    same(stepped(values, change, stochastic_rounding=False), (values.float() - change).to(dtype))


@pytest.mark.parametrize("size", [1.0, -300.0, 1e-6])
def test_stochastic_rounding_is_unbiased(dtype, size):
    start = torch.full((4096, 16), size).to(dtype)
    below = start[0, 0].nextafter(torch.tensor(-torch.inf, dtype=dtype))
    gap = start[0, 0].item() - below.item()
    moved = (result := stepped(start, 0.3 * gap, seed=1)) == below
    assert (moved | (result == start)).all()
    assert moved.float().mean() == pytest.approx(0.3, abs=0.01)
    assert (moved.float().mean(0) - 0.3).abs().max() < 0.03


def test_stochastic_rounding_keeps_what_is_exact(dtype):
    values = every_value(dtype).flatten()[torch.randperm(2**16, generator=seeded())].view(-1, 16)
    same(stepped(values, 0.0, seed=1), values)
