"""What cannot be compiled runs in torch. `rm.explain` and `strict=True` say what that is."""

import copy

import pytest
import torch
from torch import nn

import rowmill as rm
from tests.fusion.support import Formula, assert_near, is_fused, outputs_and_gradients, twins


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 5


def changes_a_view(self, x):
    y = x * 2
    before = (y[:, 1:] + 1).tanh().exp().sigmoid()
    y[:, :2].zero_()
    return y[:, 1:] * before


def changes_data(self, x):
    y = x * 2
    y.data.clamp_(0, 1)
    return y + 1


def hides_a_change(self, x):
    y = self.layer(x)
    with torch.no_grad():
        y.clamp_(0, 1)
    return y


def averages_in_a_buffer(self, x):
    centred = (x - self.mean).tanh().exp().sigmoid()
    self.mean.mul_(0.5).add_(x.detach().amax(0))
    return centred * self.mean.clone()


def fills_a_constant(self, x):
    y = torch.zeros(4)
    y[:2].add_(x[0, :2])
    return x * y


def writes_after_a_break(self, x):
    y = x * 2
    part = y[:, :2]
    if x.sum() < 1e9:
        z = (y + 1).tanh().exp().sigmoid()
        if x.sum() < 1e9:
            part.mul_(3)
    return y + z


def catches_the_error(self, x):
    try:
        return x * float(x.detach()[0, 0])
    except Exception:
        return x * 2


def scales_a_gradient(self, x):
    y = self.layer(x)
    if y.requires_grad:
        y.register_hook(lambda gradient: gradient * 3)
    return y + 1


def in_lower_precision(self, x):
    with torch.autocast("cpu"):
        return self.layer(x.round()).float().round()


LEFT = {
    "cummax, which is not among": lambda _, x: x.cummax(1).values,
    "softmax, which mixes": lambda _, x: x.softmax(-2),
    "matmul, which mixes": lambda _, x: x @ x.T,
    "flip, which mixes": lambda _, x: x.flip(0),
    "getitem, which mixes": lambda _, x: x + x[0],
    "getitem, which has indices": lambda _, x: x[x > 0],
    "control flow on a tensor's values": lambda _, x: x if x[0, 0] > 0 else -x,
    "double, which": lambda _, x: x.double(),
    "index_select, which has indices": lambda m, x: x.index_select(1, m.layer.bias.argsort()),
}
UNNAMED = [
    *(changes_a_view, changes_data, hides_a_change, averages_in_a_buffer, fills_a_constant),
    *(writes_after_a_break, catches_the_error, scales_a_gradient, in_lower_precision),
    lambda _, x: x * torch.exp(x.detach(), out=torch.empty(0)),
    lambda m, x: Doubled.apply(m.layer(x)) + 1,
    lambda m, x: x + m.count.add_(1),
    lambda m, x: x + m.layer.bias.data.mul_(0.5),
    lambda m, x: x @ m.rows.weight.T + m.rows(torch.tensor([1]))[:, :3],
    lambda _, x: x * torch.BoolTensor(x > 0),
    lambda _, x: x[x[:, 0] > 0].sum(0) / max(len(x[x[:, 0] > 0]), 1),
    lambda _, x: x[:8] * 2,
    lambda _, x: x[:, torch.empty(4).uniform_().argsort()] + torch.rand(4),
]


def model_of(function):
    """The function stands between two parts that can be compiled."""

    def forward(self, x):
        return self.function_between(self, self.first(x).tanh() * 2).tanh().exp() * 2

    parts = {"first": nn.Linear(4, 4), "layer": nn.Linear(4, 4), "rows": rm.Embedding(3, 4)}
    model = Formula(forward, **parts, function_between=function)
    model.register_buffer("count", torch.zeros(()))
    model.register_buffer("mean", torch.zeros(4))
    return model


def assert_alike(plain, fused, sizes=(6, 6, 11)):
    for size in sizes:
        x, results = torch.randn(size, 4), []
        for model in (plain, fused):
            torch.manual_seed(size)
            results.append(outputs_and_gradients(model, x) | model.state_dict())
        for name, expected in results[0].items():
            assert_near(results[1][name], expected, what=name)


@pytest.mark.parametrize("function", [*LEFT.values(), *UNNAMED])
def test_the_results_and_the_state_are_the_plain_models(function):
    plain, fused = twins(model_of(function))
    assert_alike(plain, fused)
    assert fused.forward.findings.failure is None


@pytest.mark.parametrize(("message", "function"), LEFT.items(), ids=list(LEFT))
def test_the_explanation_names_the_operation_and_its_line(message, function):
    found = rm.explain(rm.fuse(model_of(function), frozen=True), torch.randn(6, 4))
    assert message in str(found)
    assert f'File "{__file__}", line {function.__code__.co_firstlineno}: ' in str(found)
    assert found.stretches


def test_independent_calls_for_torch_share_their_two_stretches():
    def towers(self, x):
        sides = [self.layer(x * n).cummax(1).values.tanh().exp() for n in (1, 2, 3)]
        return sides[0] * sides[1] + sides[2]

    found = rm.explain(Formula(towers, layer=nn.Linear(4, 4)), torch.randn(6, 4))
    assert found.stretches == [6, 8]
    assert len(found.left_to_torch) == 1


@pytest.mark.parametrize("frozen", [False, True])
def test_strict_names_every_cause_and_changes_nothing(frozen):
    model = model_of(lambda m, x: x.cummax(1).values.flip(0) + m.count.add_(1))
    names, x = set(vars(model)), torch.randn(6, 4)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    with pytest.raises(NotImplementedError, match=r"(?s)cummax.*line \d+.*flip.*line \d+"):
        rm.fuse(model, strict=True, frozen=frozen)(x)
    after = model.state_dict(), x, torch.get_rng_state()
    torch.testing.assert_close(after, before, atol=0, rtol=0)
    assert set(vars(model)) == names


def test_strict_names_the_causes_on_both_sides_of_control_flow():
    model = model_of(lambda _, x: x.cummax(1).values if x.flip(0).sum() < 1e9 else x)
    with pytest.raises(NotImplementedError) as caught:
        rm.fuse(model, strict=True)(torch.randn(6, 4))
    assert all(word in str(caught.value) for word in ("control flow", "cummax", "flip"))
    assert is_fused(rm.fuse(model_of(lambda _, x: x), strict=True)(torch.randn(6, 4)))


def test_the_explanation_says_what_makes_a_gradient_dense():
    def forward(self, ids):
        rows = self.plain(ids) + self.penalised(ids) + self.in_loss(ids) + self.sparse(ids)
        return self.norm(rows).sum(1) + self.penalised.weight.square().sum()

    tables = {name: nn.Embedding(5, 4, sparse=True) for name in ("penalised", "in_loss", "sparse")}
    model = Formula(forward, **tables, plain=nn.Embedding(5, 4), norm=nn.BatchNorm1d(4))
    model.in_loss.weight.square().sum().backward()
    before = copy.deepcopy(model.state_dict())
    advice = rm.explain(model, torch.tensor([1, 2, 4])).dense_gradients
    assert advice.keys() == {"plain", "penalised", "in_loss"}
    assert "sparse=True" in advice["plain"]
    assert "self.penalised.weight.square()" in advice["penalised"]
    assert "weight_decay" in advice["in_loss"]
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert "forward" not in vars(model)


@pytest.mark.parametrize("frozen", [False, True])
def test_hooks_that_come_and_go_run(frozen):
    model, seen = Formula(lambda m, ids: m.layer(m.rows(ids)) + 1, layer=nn.Linear(4, 4)), []
    model.rows, ids = rm.Embedding(3, 4), torch.tensor([0, 1])
    expected = rm.fuse(model, frozen=frozen)(ids)
    handles = [
        model.register_forward_hook(lambda *_: seen.append("model")),
        model.rows.register_forward_pre_hook(lambda *_: seen.append("rows")),
        model.layer.register_forward_hook(lambda _, given, result: result * 2),
        model.layer.bias.register_hook(lambda _: seen.append("bias")),
    ]
    for _ in range(2):
        (found := model(ids)).sum().backward()
        assert_near(found, (expected - 1) * 2 + 1)
    assert seen == ["rows", "model", "bias"] * 2
    for handle in handles:
        handle.remove()
    assert_near(model(ids), expected)
    with model.layer.register_full_backward_hook(lambda *_: seen.append("backward")):
        model(ids).sum().backward()
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(type(m))):
        model(ids)
    assert seen[6:] == ["backward", rm.Embedding, nn.Linear, Formula]
    assert is_fused(model(ids))


def test_symbolic_tracing_sees_the_unfused_model():
    model, x = nn.Sequential(rm.fuse(Formula(lambda _, x: x * 2))), torch.randn(3, 2)
    assert torch.equal(torch.fx.symbolic_trace(model)(x), x * 2)
    assert is_fused(model(x.requires_grad_()))


@pytest.mark.parametrize(
    "wrap", [nn.Sequential, lambda own: Formula(lambda m, x: m.own(x), own=own)]
)
def test_bad_input_gets_torchs_error_and_later_calls_are_fused(wrap):
    model = rm.fuse(wrap(nn.Linear(4, 4)))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(torch.ones(2, 5))
    assert is_fused(model(torch.ones(2, 4)))


def test_second_derivatives_and_bad_options():
    model = rm.fuse(nn.Linear(4, 4))
    with pytest.raises(RuntimeError, match="second derivatives"):
        torch.autograd.grad(model(torch.ones(2, 4)).sum(), model.weight, create_graph=True)
    with pytest.raises(ValueError, match="'fp32' or 'bf16'"):
        rm.fuse(model, precision="fp16")
    with pytest.raises(TypeError, match="frozen must be True or False"):
        rm.fuse(model, frozen="no")
    for function in (rm.fuse, rm.explain):
        with pytest.raises(TypeError, match="Module"):
            function(print)


def test_an_unfused_model_is_explained_with_the_layers_that_fusing_would_give_it():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=None))
    found = rm.explain(model, torch.randn(5, 4))
    assert "forward" not in vars(model[1])
    expected = rm.explain(rm.fuse(model), torch.randn(5, 4))
    assert str(found).splitlines()[0] == str(expected).splitlines()[0]
    assert [own.what for own in found.left_to_torch] == [own.what for own in expected.left_to_torch]
