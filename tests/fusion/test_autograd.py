"""What a caller can ask of autograd about a fused call, besides the gradients of its weights."""

import pytest
import torch
from torch import nn

import rowmill as rm
from tests.fusion.support import Formula, assert_near, assert_same, is_fused, twins


def model_of(function):
    torch.manual_seed(0)
    return Formula(function, first=nn.Linear(4, 4), last=nn.Linear(4, 1))


@pytest.mark.parametrize("finish", [torch.tanh, lambda h: h.tanh().view(-1, 2, 2)])
def test_the_gradient_passes_through_a_hidden_value_that_is_returned(finish):
    def forward(self, x):
        hidden = finish(self.first(x))
        return self.last(hidden.flatten(1)).sigmoid(), hidden

    x, found = torch.randn(6, 4), []
    for model in twins(model_of(forward)):
        output, hidden = model(x)
        hidden.register_hook(torch.neg)
        hidden.retain_grad()
        output.sum().backward()
        found.append((hidden.grad, model.first.weight.grad))
    assert is_fused(output)
    for expected, own in zip(*found, strict=True):
        assert_near(own, expected)


def test_the_gradient_passes_through_a_view_of_a_weight_that_is_returned():
    model = model_of(lambda self, x: (self.last(x @ (view := self.first.weight.t())), view))
    x = torch.randn(6, 4)
    results = [own(x) for own in twins(model)]
    expected, found = (torch.autograd.grad(output.sum(), view)[0] for output, view in results)
    assert_near(found, expected)


def test_a_hook_on_a_layer_can_keep_its_output_for_a_saliency_map():
    x, found = torch.randn(6, 4), []
    for model in twins(model_of(lambda self, x: self.last(self.first(x).tanh())), frozen=False):
        kept = []
        model.first.register_forward_hook(lambda _, __, output, kept=kept: kept.append(output))
        found += torch.autograd.grad(model(x).sum(), kept)
    assert_near(found[1], found[0])


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: torch.cat([self.last(x), self.first(x)], 1)[:, 0].tanh(),
        lambda self, x: self.last(self.first(x).round()),
        lambda self, x: self.last(x).expand_as(self.first(x)).type_as(self.first.bias).tanh(),
    ],
    ids=["sliced away", "rounded", "only measured"],
)
def test_a_gradient_is_zero_or_none_as_in_torch(forward):
    assert_same(*twins(model_of(forward)), torch.randn(6, 4))


@pytest.mark.parametrize(
    "source",
    [
        lambda self, ids: self.table(ids),
        lambda self, ids: self.table.weight("x")[ids[:, 0]],
        lambda self, ids: torch.linalg.cross(*[self.table(ids).tanh()[:, :3]] * 2).repeat(1, 2),
    ],
    ids=["a lookup", "a table's weight", "an earlier stretch"],
)
def test_a_table_behind_an_output_that_the_loss_leaves_out_is_not_stepped(path, source):
    def forward(self, x, ids):
        return self.first(x).tanh(), self.last(source(self, ids)[:, :4]).tanh()

    model = model_of(forward)
    model.table = rm.Tables({"x": rm.Table(9, 4)})
    fused, batch = twins(model)[1], (torch.randn(6, 4), torch.randint(9, (6, 1)))
    optimizer = rm.optim.AdamW(fused.parameters(), lr=0.1, weight_decay=0.5)
    fused(*batch)[0].sum().backward()
    assert [own.grad is not None for own in fused.parameters()] == [True] * 2 + [False] * 3
    optimizer.step()
    assert torch.equal(fused.table.weight("x"), model.table.weight("x"))
