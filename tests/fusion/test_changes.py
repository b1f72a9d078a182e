"""A setting that changes after a call is noticed, wherever the model's code finds it."""

import functools
import sys
from types import ModuleType

import numpy as np
import pytest
import torch
from torch import nn

import rowmill as rm
from tests.fusion.support import Formula, assert_near, is_fused


class Settings:
    rate = 2.0


class Slotted:
    __slots__ = ("rate",)

    def __init__(self):
        self.rate = 2.0


class Scaling:
    def __init__(self):
        self.rate = 2.0

    def __call__(self, x):
        return x * self.rate


class Scaled(Formula):
    rate = 2.0


def doubled(x):
    return x * 2


CONFIG, SHARED = ModuleType("config"), nn.Sequential(nn.LeakyReLU(2.0))
CONFIG.rate = 2.0

# What the model computes, and how to change that with `put`, which is like `setattr`.
CHANGES = {
    "a Python module": (lambda m, x: x * CONFIG.rate, lambda m, put: put(CONFIG, "rate", 3.0)),
    "a class": (lambda m, x: x * Settings.rate, lambda m, put: put(Settings, "rate", 3.0)),
    "its own class": (lambda m, x: x * m.rate, lambda m, put: put(Scaled, "rate", 3.0)),
    "a default": (lambda m, x: x * m.settings.rate, lambda m, put: put(m.settings, "rate", 3.0)),
    "a slot": (lambda m, x: x * m.slotted.rate, lambda m, put: put(m.slotted, "rate", 3.0)),
    "a callable": (lambda m, x: m.scaling(x), lambda m, put: put(m.scaling, "rate", 3.0)),
    "a computed name": (lambda m, x: x * getattr(m, f"w{0}"), lambda m, put: put(m, "w0", 3.0)),
    "an array": (lambda m, x: x * m.array[0], lambda m, _: m.array.fill(3)),
    "a set": (lambda m, x: x * max(m.chosen), lambda m, _: m.chosen.__ixor__({2.0, 3.0})),
    "a tuple": (lambda m, x: x * m.pair[0]["rate"], lambda m, _: m.pair[0].update(rate=3.0)),
    "a function": (
        lambda m, x: doubled(x),
        lambda m, put: put(sys.modules[__name__], "doubled", lambda x: x * 3),
    ),
    "a global layer": (lambda m, x: SHARED(x), lambda m, put: put(SHARED[0], "negative_slope", 3)),
    "a listed layer": (
        lambda m, x: m.listed[0](x),
        lambda m, put: put(m.listed[0], "negative_slope", 3),
    ),
}


@pytest.mark.parametrize(("function", "change"), CHANGES.values(), ids=list(CHANGES))
@torch.no_grad()
def test_a_changed_setting_is_noticed(function, change, monkeypatch):
    objects = {"settings": Settings(), "slotted": Slotted(), "scaling": Scaling(), "w0": 2.0}
    containers = {"array": np.full(2, 2.0), "chosen": {2.0}, "pair": ({"rate": 2.0},)}
    model = rm.fuse(Scaled(function, **objects, **containers, listed=[nn.LeakyReLU(2.0)]))
    x = -torch.ones(3, 2)
    for _ in range(2):
        assert_near(model(x), x * 2)
    change(model, monkeypatch.setattr)
    assert_near(model(x), x * 3)


def test_lookups_that_are_called_through_functions():
    model = Formula(lambda m, ids: m.first(ids) * m.second(ids), rows=rm.Embedding(5, 4))
    model.first, model.second = lambda ids: model.rows(ids), functools.partial(model.rows)
    found = rm.fuse(model)(torch.tensor([3, 1]))
    assert is_fused(found)
    assert_near(found, model.rows.weight[[3, 1]] ** 2)


@pytest.mark.parametrize("function", [lambda b: b.pop("x"), lambda b: b.setdefault("y", b["x"])])
def test_changing_a_dict_of_arguments_is_refused(function):
    model, batch = rm.fuse(Formula(lambda _, b: function(b) * 2)), {"x": torch.ones(2, 2)}
    with pytest.raises(NotImplementedError, match="changes a list, a dict"):
        model(batch)
    assert list(batch) == ["x"]
