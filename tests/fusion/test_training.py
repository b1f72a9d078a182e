"""A fused model in the ordinary loop, and beside the library's other features."""

import copy
import io
import logging
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import rowmill as rm
from rowmill.fusion import frozen
from tests.fusion.support import Formula, assert_near, assert_same, is_fused, twins


class Model(nn.Module):
    def __init__(self, dropout=0.0, keys=None):
        super().__init__()
        self.tables = rm.Tables({"a": rm.Table(50, 8, keys=keys), "b": rm.Table(50, 8)})
        self.deep = nn.Sequential(
            nn.Linear(19, 70), nn.ReLU(), nn.Dropout(dropout), nn.Linear(70, 3)
        )
        self.scale = 1.0

    def forward(self, numbers, ids):
        return self.deep(torch.cat([self.tables(ids), numbers], 1)) * self.scale


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def batch(size=40):
    return torch.randn(size, 3), torch.randint(50, (size, 2))


def optimizers_of(model, **options):
    tables = rm.optim.AdagradW(model.tables.parameters(), lr=0.1, **options)
    return [tables, torch.optim.SGD(model.deep.parameters(), lr=0.1, momentum=0.9)]


def train(model, optimizers, batches):
    """Each step accumulates two batches, and clips."""
    for pair in zip(batches[::2], batches[1::2], strict=True):
        sum(model(*given).square().mean() for given in pair).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("is_watched", [False, True])
@pytest.mark.parametrize("feature", ["plain", "raw keys", "exact decay", "frozen"])
def test_training_follows_the_unfused_model(feature, is_watched):
    keys = rm.Keys(min_count=2) if feature == "raw keys" else None
    models = twins(Model(keys=keys), frozen=not is_watched)
    batches, request = [batch(size) for size in (40, 7, 1, 130, 40, 40)], batch(3)
    for model in models:
        options = {"weight_decay": 0.5, "decay": "exact"} if feature == "exact decay" else {}
        optimizers = optimizers_of(model, **options)
        train(model, optimizers, batches[:2])
        if feature == "frozen":
            model.tables.requires_grad_(False)
            model.deep[3].weight.requires_grad_(False)
        train(model, optimizers, batches[2:])
    with torch.no_grad():
        assert_near(*(model.eval()(*request) for model in models))
    torch.testing.assert_close(*(model.state_dict() for model in models), atol=1e-4, rtol=1e-4)


def test_it_keeps_the_parameters_and_the_state_dict():
    model = Model()
    parameters, names = list(model.parameters()), list(model.state_dict())
    assert rm.fuse(model) is model
    assert is_fused(model(*batch()))
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert (type(model), list(model.state_dict())) == (Model, names)


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "how", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), through_torch_save]
)
def test_a_copy_is_fused_and_has_its_own_weights(how):
    (plain, fused), given = twins(Model()), batch()
    fused(*given)
    twin = how(fused)
    nn.init.zeros_(fused.deep[0].weight)
    assert_same(plain, twin, *given)


CHANGES = {
    "in place": lambda m: m.deep[0].weight.data.mul_(2),
    "new data": lambda m: setattr(m.deep[0].weight, "data", m.deep[0].weight.data * 2),
    "new parameter": lambda m: setattr(m.deep[3], "bias", nn.Parameter(torch.ones(3))),
    "no bias": lambda m: setattr(m.deep[3], "bias", None),
    "new layer": lambda m: m.deep.__setitem__(3, nn.Linear(70, 3)),
    "one more layer": lambda m: m.deep.append(nn.ReLU()),
    "one layer less": lambda m: m.deep.__delitem__(1),
    "attribute": lambda m: setattr(m, "scale", 3.0),
    "load": lambda m: m.load_state_dict(Model().state_dict()),
    "assign": lambda m: m.load_state_dict(Model().state_dict(), assign=True),
    "table in place": lambda m: m.tables.weight("a").detach().add_(1),
    "new tables": lambda m: setattr(m, "tables", Model().tables),
    "shared memory": lambda m: m.share_memory().deep[0].bias.data.add_(1),
    "16-bit tables": lambda m: m.tables.bfloat16(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=list(CHANGES))
@pytest.mark.parametrize("size", [1, 40])
def test_no_change_to_the_model_is_missed(change, size):
    models, given = twins(Model().eval()), batch(size)
    with torch.no_grad():
        for model in models:
            before = [model(*given) for _ in range(3)]
            torch.manual_seed(1)
            change(model)
        expected = models[0](*given)
        assert not torch.equal(before[-1], expected)
        for _ in range(3):
            assert_near(models[1](*given), expected, 1e-6)


def test_weights_that_change_before_backward_are_an_error():
    model = rm.fuse(Model())
    loss = model(*batch()).sum()
    loss.backward(retain_graph=True)
    with torch.no_grad():
        model.deep[0].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_activation_checkpointing():
    model, (numbers, ids), gradients = rm.fuse(Model(dropout=0.5), frozen=True), batch(), []
    for call in (lambda *given: checkpoint(model, *given, use_reentrant=False), model):
        torch.manual_seed(1)
        gradients += torch.autograd.grad(call(numbers, ids).sum(), model.deep[0].weight)
    assert torch.equal(*gradients)


def test_the_bits_do_not_depend_on_the_threads(set_threads):
    start, batches, states = Model(dropout=0.3), [batch(3000), batch(333)] * 2, []
    for threads in (1, 2, 5):
        set_threads(threads)
        torch.manual_seed(1)
        model = rm.fuse(copy.deepcopy(start), frozen=True)
        train(model, optimizers_of(model), batches)
        states.append(model.state_dict())
    torch.testing.assert_close(states[1:], states[:1] * 2, atol=0, rtol=0)


def test_a_resumed_run_draws_the_same_dropout(tmp_path):
    model, resumed, batches = (
        twins(Model(0.5))[1],
        twins(Model(0.5))[1],
        [batch() for _ in range(6)],
    )
    optimizer, other = (rm.optim.AdagradW(twin.parameters()) for twin in (model, resumed))
    train(model, [optimizer], batches[:2])
    rm.save(tmp_path / "run", model, optimizer, extra=torch.get_rng_state())
    train(model, [optimizer], batches[2:])
    torch.set_rng_state(rm.load(tmp_path / "run", resumed, other))
    train(resumed, [other], batches[2:])
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_dropout_is_independent_and_backward_uses_the_same():
    model = rm.fuse(
        Formula(lambda m, x: torch.cat([m.drop(x), m.drop(x)], 1), drop=nn.Dropout(0.25))
    )
    x = torch.ones(4000, 20, requires_grad=True)
    out = model(x)
    out.sum().backward()
    torch.testing.assert_close(out.unique(), torch.tensor([0, 4 / 3]))
    torch.testing.assert_close(x.grad, out[:, :20] + out[:, 20:])
    assert (out.mean(0) - 1).abs().max() < 0.05
    columns = torch.cat([out, out.roll(1, 0), out.roll(32, 0), model(x)], 1).detach()
    assert (columns.T.corrcoef() - torch.eye(160)).abs().max() < 0.08
    model.drop.eval()
    assert torch.equal(model(x), torch.ones(4000, 40))


def test_other_batch_sizes_are_neither_recorded_nor_compiled(monkeypatch, caplog):
    plain, fused = twins(Model())
    assert_same(plain, fused, *batch(3))
    assert_same(plain, fused, *batch(40))
    monkeypatch.setattr(frozen.FrozenCalls, "_record", lambda *_: pytest.fail("recorded again"))
    with caplog.at_level(logging.DEBUG, "rowmill.kernels"):
        for size in (2, 33, 64, 1000):
            assert_same(plain, fused, *batch(size))
    assert not [record for record in caplog.records if "evaluate" in record.getMessage()]


def test_where_the_kernels_cannot_run_the_model_runs_as_before(monkeypatch):
    (plain, fused), (numbers, ids) = twins(Model()), batch()
    assert is_fused(fused(numbers, ids))
    assert fused(numbers[:0], ids[:0]).shape == (0, 3)
    with torch.autocast("cpu"):
        assert torch.equal(fused(numbers, ids), plain(numbers, ids))
    slopes = [torch.func.grad(lambda x, m=m: m(x, ids).sum())(numbers) for m in (plain, fused)]
    assert torch.equal(*slopes)
    with monkeypatch.context() as patch:
        patch.setattr("rowmill.ops.backend.forced_portable", True)
        assert not is_fused(fused(numbers, ids))
    assert torch.equal(fused.double()(numbers.double(), ids), plain.double()(numbers.double(), ids))
    assert is_fused(fused.float()(numbers, ids))
    assert fused.to("meta")(numbers.to("meta"), ids.to("meta")).shape == (40, 3)


def test_torchs_compiler_and_exporter_see_the_unfused_model():
    (plain, fused), given = twins(Model().eval()), batch()
    expected = plain(*given)
    assert is_fused(fused(*given))
    assert_near(torch.compile(fused, backend="eager", fullgraph=True)(*given), expected, 1e-6)
    assert_near(torch.export.export(fused, given).module()(*given), expected, 1e-6)
