"""A step that repeats an earlier one must notice all that a program can change in between."""

import copy
import gc
import weakref

import pytest
import torch

import rowmill as rm
from rowmill.optim.engine import base
from rowmill.optim.engine.repeat import RepeatedStep


class Run:
    def __init__(self, rule):
        torch.manual_seed(0)
        self.tables = rm.Tables({"a": rm.Table(30, 8), "b": rm.Table(20, 4)})
        self.layer, self.spare = torch.nn.Linear(12, 3), torch.nn.Linear(12, 3)
        self.model = torch.nn.ModuleList([self.tables, self.layer, self.spare])
        self.frozen = self.spare.bias.requires_grad_(False)
        groups = [{"params": list(module.parameters())} for module in self.model]
        self.optimizer = getattr(rm.optim, rule)(groups, lr=0.1, weight_decay=0.01)
        self.table, self.heads = next(self.tables.parameters()), [self.layer]

    def backward(self):
        looked_up = self.tables(torch.randint(20, (5, 2)))
        sum(head(looked_up).square().sum() for head in self.heads).backward()

    def state(self, param):
        return self.optimizer.state[param]

    def set_all(self, **options):
        for group in self.optimizer.param_groups:
            group.update(options)

    def vary_state(self, change):
        for state in self.optimizer.state.values():
            state.update({k: change(v) for k, v in state.items() if torch.is_tensor(v)})


def _lose_a_step(run, param):
    run.set_all(nonfinite="skip")
    param.grad.mul_(float("inf"))


CHANGES = {
    "rate": lambda r: r.set_all(lr=0.03),
    "no decay": lambda r: r.set_all(weight_decay=0.0),
    "exact decay": lambda r: r.set_all(decay="exact"),
    "max_norm": lambda r: r.set_all(max_norm=0.5),
    "clock": lambda r: r.state(r.layer.bias).update(iter=70),
    "weight's memory": lambda r: setattr(r.layer.weight, "data", r.layer.weight.data + 1),
    "table's memory": lambda r: setattr(r.table, "data", r.table.data + 1),
    "weight's strides": lambda r: setattr(r.layer.weight, "data", r.layer.weight.T.contiguous().T),
    "state's tensors": lambda r: r.vary_state(lambda tensor: tensor * 2),
    "state's memory": lambda r: r.vary_state(lambda tensor: tensor.set_(tensor * 2)),
    "cleared state": lambda r: r.optimizer.state.clear(),
    "one parameter's state": lambda r: r.optimizer.state.update({r.table: {}}),
    "loaded state": lambda r: r.optimizer.load_state_dict(copy.deepcopy(r.optimizer.state_dict())),
    "shared state": lambda r: r.optimizer.share_memory(),
    "dropped parameter": lambda r: r.optimizer.param_groups[1]["params"].pop(),
    "dropped group": lambda r: r.optimizer.param_groups.pop(0),
    "replaced group": lambda r: r.optimizer.param_groups.__setitem__(
        1, r.optimizer.param_groups[1] | {"lr": 0.5}
    ),
    "thawed parameter": lambda r: r.frozen.requires_grad_(True),
    "new gradient": lambda r: r.heads.append(r.spare),
    "missing gradient": lambda r: setattr(r.layer.bias, "grad", None),
    "strided gradient": lambda r: setattr(r.layer.weight, "grad", torch.randn(12, 3).T),
    "negated gradient": lambda r: setattr(r.layer.bias, "grad", torch._neg_view(torch.ones(3))),
    "sparse gradient": lambda r: setattr(r.layer.weight, "grad", torch.eye(3, 12).to_sparse(1)),
    "dense table gradient": lambda r: r.table.grad.add_(torch.ones(30, 8)),
    "zeroed gradients": lambda r: r.optimizer.zero_grad(set_to_none=False),
    "accumulated gradients": lambda r: r.backward(),
    "clipped gradients": lambda r: torch.nn.utils.clip_grad_norm_(r.model.parameters(), 0.1),
    "infinite table gradient": lambda r: _lose_a_step(r, r.table),
    "infinite dense gradient": lambda r: _lose_a_step(r, r.layer.bias),
}


def train(rule, change):
    run = Run(rule)
    for step in range(6):
        run.backward()
        if step == 3:
            change(run)
        run.optimizer.step()
        run.model.zero_grad()
    states = [dict(run.optimizer.state.get(param, {})) for param in run.model.parameters()]
    return run.model.state_dict(), states, run.optimizer.skipped_steps


@pytest.mark.parametrize("rule", ["AdagradW", "AdamW"])
@pytest.mark.parametrize("name", CHANGES)
def test_repeated_steps_give_the_bits_of_ordinary_ones(rule, name, monkeypatch):
    made, run = [], RepeatedStep.run
    monkeypatch.setattr(RepeatedStep, "run", lambda *given: made.append(run(*given)) or made[-1])
    repeated = train(rule, CHANGES[name])
    assert made[0]
    monkeypatch.setattr(base, "RepeatedStep", lambda optimizer: None)
    torch.testing.assert_close(repeated, train(rule, CHANGES[name]), rtol=0, atol=0)


def test_a_repeated_step_refuses_nan_and_tells_autograd_of_its_writes():
    run = Run("AdagradW")
    for _ in range(3):
        stale = run.layer(torch.ones(12, requires_grad=True)).sum()
        run.backward()
        run.optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
    before = copy.deepcopy(run.model.state_dict())
    run.layer.bias.grad[1] = float("nan")
    with pytest.raises(FloatingPointError, match="nothing was updated"):
        run.optimizer.step()
    torch.testing.assert_close(run.model.state_dict(), before, rtol=0, atol=0)


def test_a_dropped_optimizer_frees_its_state_at_once():
    run = Run("AdagradW")
    for _ in range(3):
        run.backward()
        run.optimizer.step()
    kept = weakref.ref(run.state(run.table)["sum"])
    gc.disable()
    try:
        del run.optimizer
        assert kept() is None
    finally:
        gc.enable()
