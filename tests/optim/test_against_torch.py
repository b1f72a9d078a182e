"""An optimizer that has torch's name takes torch's arguments, and its steps where all rows move."""

import copy
import inspect
import itertools
import pickle

import pytest
import torch

import rowmill as rm
from tests.reference import bag_of, close, seeded

NAMESAKES = sorted(set(rm.optim.__all__) & set(dir(torch.optim)))


def arguments_of(kind):
    return {name: (p.kind, p.default) for name, p in inspect.signature(kind).parameters.items()}


@pytest.mark.parametrize("name", NAMESAKES)
def test_the_arguments_are_torchs_in_torchs_order_with_torchs_defaults(name):
    ours, theirs = getattr(rm.optim, name), arguments_of(getattr(torch.optim, name))
    own = arguments_of(ours)
    positional = [
        [(key, default) for key, (kind, default) in found.items() if kind < kind.KEYWORD_ONLY]
        for found in (own, theirs)
    ]
    assert positional[0] == positional[1]
    keywords = {key: default for key, (_, default) in theirs.items() if key != "params"}
    params = [torch.nn.Parameter(torch.ones(2))]
    assert ours(params, **keywords).defaults == ours(params).defaults


@pytest.mark.parametrize(
    ("name", "keyword"),
    [*((name, "differentiable") for name in NAMESAKES), ("AdamW", "capturable")],
)
def test_a_keyword_that_cannot_be_honoured_is_refused_by_name(name, keyword):
    with pytest.raises(ValueError, match=f"{name} does not support {keyword}"):
        getattr(rm.optim, name)([torch.nn.Parameter(torch.ones(2))], **{keyword: True})


def test_adagrad_moves_as_far_as_torchs_on_a_tiny_gradient():
    weight = torch.nn.Parameter(torch.zeros(4))
    weight.grad = torch.full((4,), 1e-9)
    rm.optim.Adagrad([weight]).step()
    assert weight.tolist() == pytest.approx([-0.01 * 1e-9 / (1e-9 + 1e-10)] * 4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1, "foreach": True}),
        ("SGD", {"momentum": 0.5, "nesterov": True}),
        ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.4, "maximize": True}),
        ("Adagrad", {"weight_decay": 0.1}),
        ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 2.0, "weight_decay": 0.1}),
        ("Adam", {"lr": 0.05, "weight_decay": 0.1, "maximize": True}),
        ("Adam", {"lr": 0.05, "weight_decay": 0.1, "decoupled_weight_decay": True, "fused": True}),
        ("AdamW", {"lr": 0.05, "betas": (0.8, 0.5), "amsgrad": True}),
    ],
)
def test_matches_torch_when_every_row_is_touched(name, options, path):
    """Half-way, rowmill's optimizer goes on from the state of torch's."""
    generator = seeded()
    start = torch.randn(6, 19, generator=generator)
    bag, dense = bag_of(start), torch.nn.Parameter(start.clone())
    ours = getattr(rm.optim, name)(bag.parameters(), **options)
    theirs = getattr(torch.optim, name)([dense], **options)
    schedules = [torch.optim.lr_scheduler.StepLR(each, 7, 0.5) for each in (ours, theirs)]
    for step in range(24):
        upstream = torch.randn(6, 19, generator=generator)
        bag(torch.arange(6)[:, None]).backward(upstream)
        dense.backward(upstream.clone())
        for optimizer, schedule in zip((ours, theirs), schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        if step == 11:
            ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    close(bag.weight, dense)


@pytest.mark.parametrize(
    ("name", "stored", "gained", "step"),
    [
        ("SGD", {"lr": 0.01}, ["dampening", "maximize"], 0.01 * 1e-8),
        ("Adagrad", {"eps": 1e-8}, ["lr_decay", "initial_accumulator_value", "maximize"], 0.005),
    ],
)
def test_an_optimizer_of_an_earlier_release_keeps_its_own_defaults(name, stored, gained, step):
    kind = getattr(rm.optim, name)
    old, new = (kind([torch.nn.Parameter(torch.zeros(1))], **own) for own in (stored, {}))
    for options, key in itertools.product((old.defaults, *old.param_groups), gained):
        del options[key]
    new.load_state_dict(old.state_dict())
    for optimizer in (new, pickle.loads(pickle.dumps(old))):
        (weight,) = optimizer.param_groups[0]["params"]
        weight.grad = torch.full((1,), 1e-8)
        optimizer.step()
        assert weight.item() == pytest.approx(-step, rel=1e-5, abs=0)
