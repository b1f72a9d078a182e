"""A lookup that is like the last one skips Python's checks. One that is not must not."""

import pytest
import torch
from torch import nn

import rowmill as rm

IDS, OFFSETS = torch.tensor([3, 1, 4, 1, 5, 9]), torch.tensor([0, 2, 2])


@pytest.fixture
def twins():
    torch.manual_seed(0)
    theirs = nn.EmbeddingBag(10, 6, mode="sum")
    ours = rm.EmbeddingBag.from_pretrained(theirs.weight.detach().clone(), False, mode="sum")
    for _ in range(3):
        ours(IDS, OFFSETS)
    assert ours._layout(ours.weight, "sum", False).plans
    return ours, theirs


def _with_weight(change):
    def call(bag):
        bag.weight.data = change(bag.weight.data)
        return bag(IDS, OFFSETS)

    return call


CALLS = {
    "more ids": lambda bag: bag(IDS.repeat(50), OFFSETS),
    "no ids": lambda bag: bag(IDS[:0], OFFSETS * 0),
    "strided ids": lambda bag: bag(IDS[::2], OFFSETS),
    "int32": lambda bag: bag(IDS.int(), OFFSETS.int()),
    "fewer bags": lambda bag: bag(IDS, OFFSETS[:2]),
    "no offsets": lambda bag: bag(IDS.view(3, 2)),
    "sample weights": lambda bag: bag(IDS, OFFSETS, IDS / 10),
    "no gradients": lambda bag: torch.no_grad()(bag)(IDS, OFFSETS),
    "frozen": lambda bag: bag.requires_grad_(False)(IDS, OFFSETS),
    "moved weight": _with_weight(lambda weight: weight * 2),
    "strided weight": _with_weight(lambda weight: weight.repeat(1, 2)[:, 3:9]),
    "float64 weight": _with_weight(torch.Tensor.double),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_changed_call_gives_what_torch_does(twins, name):
    found, expected = map(CALLS[name], twins)
    torch.testing.assert_close(found, expected)
    assert found.requires_grad == expected.requires_grad
    if expected.requires_grad and found.dtype == torch.float32:
        (found.square().sum() + expected.square().sum()).backward()
        torch.testing.assert_close(*(bag.weight.grad for bag in twins))


@pytest.mark.parametrize(
    "ids", [IDS + 1, IDS.float(), IDS.to("meta"), IDS.to_sparse(), IDS.tolist(), IDS[0], None]
)
def test_bad_ids_are_still_refused(twins, ids, capfd):
    with pytest.raises((IndexError, TypeError, ValueError, RuntimeError)):
        twins[0](ids, OFFSETS)
    assert not capfd.readouterr().err


def test_decay_that_has_become_pending_is_applied():
    bag = rm.EmbeddingBag.from_pretrained(torch.ones(10, 6), False, mode="sum", sparse=True)
    optimizer = rm.optim.SGD(bag.parameters(), lr=0.5, weight_decay=1, decay="exact")
    for _ in range(3):
        (bag(IDS * 0, OFFSETS) * 0).sum().backward()
    optimizer.step()
    assert bag(IDS, OFFSETS)[:, 0].tolist() == [1, 0, 2]
