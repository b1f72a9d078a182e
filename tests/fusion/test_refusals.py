"""What cannot be fused gets an error that names it and its line, and changes nothing."""

import copy

import pytest
import torch
from torch import nn

import rowmill as rm
from tests.fusion.support import Formula, assert_same, is_fused


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2


def changes_a_view(self, x):
    y = x * 2
    y[:, :2].zero_()
    return y + 1


def changes_data(self, x):
    y = x * 2
    y.data.clamp_(0, 1)
    return y + 1


def hides_a_change(self, x):
    y = self.layer(x)
    with torch.no_grad():
        y.clamp_(0, 1)
    return y


def keeps_a_value(self, x):
    self.last = x * 2
    return self.last


def catches_the_error(self, x):
    try:
        return x * float(x[0, 0])
    except RuntimeError:
        return x * 2


REFUSED = {
    "softmax, which mixes": lambda _, x: x.softmax(-2),
    "T, which mixes": lambda _, x: x @ x.T,
    "flip, which mixes": lambda _, x: x.flip(0),
    "getitem, which mixes": lambda _, x: x + x[0],
    "mul, which mixes": lambda _, x: x * x.sum(1),
    "matmul, which mixes": lambda _, x: x @ x,
    "indices that are not constant": lambda _, x: x[x > 0],
    "control flow on values": lambda _, x: x if x[0, 0] > 0 else -x,
    "double, which is not": lambda _, x: x.double(),
    "to, which gives torch.float16": lambda _, x: x.to(torch.float16),
    "relu, which changes an argument": lambda _, x: x.relu_(),
    "add, which changes an argument, a parameter": lambda m, x: x + m.count.add_(1),
    "clamp, which changes an argument": lambda m, x: x + m.layer.bias.data.clamp_(0, 0.1),
    "setting .data": lambda m, x: setattr(m.layer.bias, "data", x[0]),
    "getitem, which has indices": lambda m, x: x[:, torch.empty(4).uniform_().argsort()],
    "index_select, which has indices": lambda m, x: x.index_select(1, m.layer.bias.argsort()),
    "register_hook": lambda m, x: m.layer(x).register_hook(print),
    "table's weight": lambda m, x: x @ m.rows.weight.T,
    "rm.convert": lambda m, x: m.theirs(x.long() * 0),
}


def model_of(function):
    parts = {"layer": nn.Linear(4, 4), "norm": nn.BatchNorm1d(4), "rows": rm.Embedding(3, 4)}
    model = Formula(function, **parts, theirs=nn.Embedding(3, 4))
    model.register_buffer("count", torch.zeros(()))
    return model


def refused(model, message):
    """The error of the first call, which must leave everything as it was."""
    x = torch.randn(4, 4)
    names, before = set(vars(model)), copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    with pytest.raises(NotImplementedError, match=message) as caught:
        rm.fuse(model)(x)
    torch.testing.assert_close(
        (model.state_dict(), x, torch.get_rng_state()), before, atol=0, rtol=0
    )
    assert set(vars(model)) == names
    return str(caught.value)


@pytest.mark.parametrize(("message", "function"), REFUSED.items(), ids=list(REFUSED))
def test_the_error_names_the_operation_and_its_line(message, function):
    text = refused(model_of(function), message)
    assert f'File "{__file__}", line {function.__code__.co_firstlineno}: ' in text


@pytest.mark.parametrize(
    ("message", "function"),
    [
        ("Doubled, an autograd function", lambda m, x: Doubled.apply(m.layer(x)) + 1),
        (r"changed through another view.*\n.*return y \+ 1", changes_a_view),
        ("changed through another view", changes_data),
        (r"unseen by its gradient\n.*y.clamp_", hides_a_change),
        ("changes Formula.last", keeps_a_value),
        (r"control flow.*\n.*float\(x", catches_the_error),
        ("returns a Normal", lambda _, x: torch.distributions.Normal(x, x, validate_args=False)),
    ],
)
def test_other_things_that_a_fused_call_would_skip(message, function):
    refused(model_of(function), message)


def test_a_slice_that_only_cuts_larger_batches():
    model = rm.fuse(Formula(lambda _, x: x[:8] * 2))
    assert model(torch.ones(4, 2)).shape == (4, 2)
    with pytest.raises(NotImplementedError, match="mixes the samples"):
        model(torch.ones(9, 2))


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward"])
def test_hooks_that_would_be_skipped(kind):
    def spy(*_):
        pass

    model = rm.fuse(model_of(lambda m, x: m.layer(x)))
    assert is_fused(model(torch.ones(4, 4)))
    getattr(model.layer, f"register_{kind}_hook")(spy)
    with pytest.raises(NotImplementedError, match=r"hook spy on module 'layer'.*\n.*def spy"):
        model(torch.ones(4, 4))
    assert not is_fused(model(torch.ones(4, 4)))


def test_hooks_on_the_model_its_lookups_and_its_parameters_run():
    model, seen = rm.fuse(model_of(lambda m, ids: m.layer(m.rows(ids)))), []
    model.register_forward_hook(lambda *_: seen.append("model"))
    model.rows.register_forward_hook(lambda *_: seen.append("rows"))
    model.layer.bias.register_hook(lambda _: seen.append("bias"))
    model(torch.tensor([0, 1])).sum().backward()
    with torch.no_grad():
        model(torch.tensor([0, 1]))
    assert seen == ["rows", "model", "bias", "rows", "model"]


def test_the_submodules_around_it_can_be_fused():
    torch.manual_seed(0)
    towers = [nn.Sequential(nn.Linear(4, 4), nn.ReLU()) for _ in range(2)]
    plain = nn.Sequential(towers[0], nn.BatchNorm1d(4), towers[1])
    model = copy.deepcopy(plain)
    refused(model, r"in BatchNorm1d")
    rm.fuse(model[0])
    rm.fuse(model[2])
    assert_same(plain, model, torch.randn(9, 4))
    plain.load_state_dict(model.state_dict())
    assert_same(plain.eval(), rm.fuse(model).eval(), torch.randn(9, 4))


def test_symbolic_tracing_sees_the_unfused_model():
    model, x = nn.Sequential(rm.fuse(Formula(lambda _, x: x * 2))), torch.randn(3, 2)
    assert torch.equal(torch.fx.symbolic_trace(model)(x), x * 2)
    assert is_fused(model(x.requires_grad_()))


def test_second_derivatives_and_bad_arguments():
    model = rm.fuse(nn.Linear(4, 4))
    with pytest.raises(RuntimeError, match="second derivatives"):
        torch.autograd.grad(model(torch.ones(2, 4)).sum(), model.weight, create_graph=True)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(torch.ones(2, 5))
    assert is_fused(model(torch.ones(2, 4)))
    with pytest.raises(ValueError, match="'fp32' or 'bf16'"):
        rm.fuse(model, precision="fp16")
    with pytest.raises(TypeError, match="Module"):
        rm.fuse(print)
