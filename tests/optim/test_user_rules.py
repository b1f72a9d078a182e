"""Rules that users write are compiled like the built-in ones."""

import functools
import math

import numpy as np
import pytest
import torch

import rowmill as rm
from tests.reference import bag_of, close, seeded

WIDTH = 19


def optimizer_with(rule, params, kinds=None, **shared):
    class Custom(rm.optim.RowOptimizer):
        def declare_state(self, h):
            return kinds or {}

    Custom.rule = lambda self, w, g, state, h: rule(w, g, state, h)
    return Custom(params, {"lr": 0.1}, **shared)


def one_step(rule, kinds=None, width=WIDTH, **shared):
    """Returns the weight before, the gradient, and the weight after."""
    before, gradient = torch.randn(2, 5, width, generator=seeded())
    bag = bag_of(before)
    optimizer = optimizer_with(rule, bag.parameters(), kinds, **shared)
    bag(torch.arange(5)[:, None]).backward(gradient)
    optimizer.step()
    return before.double(), gradient.double(), bag.state_dict()["weight"]


ROW = {"dim": -1, "keepdim": True}
EXPRESSIONS = {
    "arithmetic": lambda w, g: (2 - w) * g / 3 + 1 / (g * g + 1) - (-w),
    "powers": lambda w, g: (w.abs() + 1) ** 0.3 + g**2 + 2**g + (g * g + 1).rsqrt() + w**3,
    "exp and log": lambda w, g: torch.exp(g) * (1 + w.square()).log() + g.mean(**ROW).exp(),
    "choices": lambda w, g: torch.where((w > 0) & ~(g <= 0.5) | (g < -1), w, g.sign()),
    "limits": lambda w, g: g.clamp(-0.5, 0.5) + torch.maximum(w, g) - torch.minimum(w, g),
    "reductions": lambda w, g: w / g.norm(**ROW) + g.amax(**ROW) * (w - w.mean(**ROW)).sum(**ROW),
    "two passes": lambda w, g: ((g - g.mean(**ROW)) ** 2).mean(**ROW).sqrt() * w,
    "agreeing signs": lambda w, g: ((w > 0) == (g > 0)) * g + ((w > 1) != (g > 1)) * w,
    "NaN in a maximum": lambda w, g: torch.where((g + 2).log().amax(**ROW) > 0, w, g),
    "comparisons as numbers": lambda w, g: (w > g) * w + np.float32(0.5) * g,
}


@pytest.mark.parametrize("name", EXPRESSIONS)
@pytest.mark.parametrize("width", [WIDTH, 600])
def test_a_rule_means_what_it_would_on_tensors(name, width, path):
    before, gradient, after = one_step(lambda w, g, *_: EXPRESSIONS[name](w, g), width=width)
    close(after, EXPRESSIONS[name](before, gradient), 1e-4 if name == "reductions" else 1e-5)


def test_a_rule_gets_state_and_the_shared_options(path):
    def lion(w, g, state, h):
        direction = (0.9 * state.momentum + 0.1 * g).sign()
        state.momentum = 0.99 * state.momentum + 0.01 * g
        state.seen += 1
        return w - h.lr / state.seen * direction

    kinds = {"momentum": "vector", "seen": "count"}
    before, gradient, after = one_step(lion, kinds, weight_decay=0.5, decay="exact", max_norm=3.0)
    close(after, (0.95 * before - 0.1 * gradient.sign()).renorm(2, 0, 3.0))


def test_a_rule_without_a_source_file_compiles():
    names = {}
    exec("def rule(w, g, state, h):\n    return w - 3 * h.lr * g", names)  # as in a notebook
    before, gradient, after = one_step(names["rule"])
    close(after, before - 0.3 * gradient)


def test_an_edit_takes_effect_in_the_same_optimizer():
    bag, settings = bag_of(torch.ones(1, WIDTH)), {"size": 1.0}
    optimizer = optimizer_with(lambda w, g, *_: w - settings["size"] * g, bag.parameters())

    def step():
        bag(torch.tensor([[0]])).backward(torch.full((1, WIDTH), 2.0))
        optimizer.step()
        optimizer.zero_grad()
        return bag.weight[0, 0].item()

    assert step() == -1
    settings["size"] = 5.0
    assert step() == -11
    type(optimizer).rule = lambda self, w, g, *_: w * g
    assert step() == -22


@pytest.mark.parametrize("use", [lambda new, old: new & old, lambda new, old: new == old])
def test_a_comparison_kept_from_an_earlier_step_is_refused(use):
    kept = []
    one_step(lambda w, g, *_: kept.append(g > 0) or w)
    with pytest.raises(TypeError, match="earlier step"):
        one_step(lambda w, g, *_: use(w > 0, kept[0]) * g)


def set_state(name, value):
    def rule(w, g, state, h):
        setattr(state, name, value(g))
        return w

    return rule


@pytest.mark.parametrize(
    ("rule", "advice"),
    [
        (lambda w, g, s, h: w if g.norm() > 1 else g, "use torch.where"),
        (lambda w, g, s, h: w - g / math.sqrt(s.total), r"methods such as \.sqrt"),
        (lambda w, g, s, h: w - np.tanh(g), "NumPy"),
        (lambda w, g, s, h: w - g[0], "cannot be indexed"),
        (lambda w, g, s, h: w - torch.cumsum(g, 0), "torch.cumsum is not available"),
        (lambda w, g, s, h: w.sub_(g), r"no \.sub_.*none in place"),
        (lambda w, g, s, h: w - g * torch.ones(WIDTH), "not with Tensor"),
        (lambda w, g, s, h: w - g.sum(0), "one row"),
        (lambda w, g, s, h: w - h.missing * g, "missing"),
        (lambda w, g, s, h: None, "must return"),
        (set_state("total", lambda g: g * g), "is a scalar, but gets a whole row"),
        (set_state("other", lambda g: g), r"undeclared state \['other'\]"),
    ],
)
def test_a_rule_that_cannot_be_compiled_says_why(rule, advice):
    bag = bag_of(torch.ones(1, WIDTH))
    optimizer = optimizer_with(rule, bag.parameters(), {"total": "scalar"})
    bag(torch.tensor([[0]])).sum().backward()
    with pytest.raises(TypeError, match=rf"Custom\.rule cannot be compiled: .*{advice}"):
        optimizer.step()
    assert (bag.weight == 1).all()
    assert not optimizer.state[bag.weight]


@pytest.mark.parametrize("kinds", [{"total": "matrix"}, {"iter": "count"}])
def test_bad_declarations_are_refused(kinds):
    with pytest.raises(ValueError, match="cannot declare"):
        one_step(lambda w, *_: w, kinds)


def test_a_subclass_of_a_built_in_rule_runs_at_every_step():
    class Scaled(rm.optim.SGD):
        size = 1.0

        @functools.wraps(rm.optim.SGD.rule)
        def rule(self, w, g, state, h):
            return super().rule(w, g * self.size * h.iter, state, h)

    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer, weight.grad = Scaled([weight], lr=1.0), torch.ones(1)
    for optimizer.size in (1.0, 10.0, 100.0):
        optimizer.step()
    assert weight.item() == -321


def test_an_option_that_is_a_tensor_may_change_in_place():
    weight, rate = torch.nn.Parameter(torch.zeros(1)), torch.tensor(1.0)
    optimizer, weight.grad = rm.optim.SGD([weight], lr=rate), torch.ones(1)
    for _ in range(3):
        optimizer.step()
        rate.mul_(10)
    assert weight.item() == -111


def test_parameters_of_one_group_keep_their_own_clocks(path):
    weights = [torch.nn.Parameter(torch.ones(2, 3)) for _ in range(2)]
    optimizer = rm.optim.AdagradW(weights)
    for frozen in (True, True, False):
        weights[1].requires_grad_(not frozen)
        sum(weight.sum() for weight in weights).backward()
        optimizer.step()
    assert [optimizer.state[w]["prev_iter"].tolist() for w in weights] == [[3, 3], [1, 1]]


def test_a_steady_rule_runs_again_only_when_an_option_changes(path):
    runs = []

    class Fading(rm.optim.RowOptimizer):
        def steady(self, h):
            return True

        def rule(self, w, g, state, h):
            runs.append(h.lr)
            return w - h.lr / h.iter * g

    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer, weight.grad = Fading([weight], {"lr": 6.0}), torch.ones(1)
    for _ in range(3):
        optimizer.step()
    optimizer.param_groups[0]["lr"] = 400.0
    optimizer.step()
    assert weight.item() == -(6 + 3 + 2 + 100)
    assert runs == [6, 400]


@pytest.mark.parametrize("sizes", [np.ones(2), (torch.tensor(1.0),)], ids=["array", "tuple"])
def test_a_steady_rule_sees_options_that_change_in_place(sizes):
    class Sized(rm.optim.RowOptimizer):
        def steady(self, h):
            return True

        def rule(self, w, g, state, h):
            return w - float(h.sizes[0]) * g

    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer, weight.grad = Sized([weight], {"lr": 1.0, "sizes": sizes}), torch.ones(1)
    changing = sizes[0] if isinstance(sizes, tuple) else sizes
    for _ in range(3):
        optimizer.step()
        changing *= 10
    assert weight.item() == -111
