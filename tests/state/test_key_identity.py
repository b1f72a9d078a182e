"""A raw key never gets another key's gradient, optimizer state or average."""

import copy

import pytest
import torch
from torch.optim import optimizer as torch_optimizers
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint

import rowmill as rm
from tests.keys.support import column, first_values, held, keyed, peek, step

close = torch.testing.assert_close


@pytest.mark.parametrize("change", [lambda g: g, torch.clone, lambda g: g.clamp(-5, 5)])
def test_a_held_gradient_loses_the_rows_of_evicted_keys(path, change):
    tables = keyed(3)
    optimizer, (weight,) = rm.optim.SGD(tables.parameters(), lr=1.0), tables.parameters()
    late = change(torch.autograd.grad(tables(column(1, 2, 3)).sum(), weight)[0])
    optimizer.step()
    (0 * tables(column(2, 4, 5))).sum().backward()
    weight.grad += late
    optimizer.step()
    close(peek(tables, 2, 4, 5), first_values(2, 4, 5) - torch.tensor([[1.0], [0], [0]]))


def test_a_lookup_in_evaluation_mode_gives_no_gradient_to_a_later_key():
    tables = keyed(1)
    optimizer = rm.optim.SGD(tables.parameters(), lr=1.0)
    tables(column(1))
    out = tables.eval()(column(1))
    tables.train()(column(2))
    out.sum().backward()
    optimizer.step()
    close(peek(tables, 2), first_values(2))


def test_a_sparse_gradient_for_torchs_optimizers_keeps_its_rows_while_it_is_held():
    tables = keyed(2)
    gradient = torch.autograd.grad(tables(column(1, 2)).sum(), list(tables.parameters()))
    with pytest.raises(RuntimeError, match="too small"):
        tables(column(3))
    del gradient
    tables(column(3))
    assert 3 in held(tables)


def test_gradient_surgery_on_dense_copies_keeps_its_rows():
    tables = keyed(3, evict="lfu")
    optimizer, (weight,) = rm.optim.SGD(tables.parameters(), lr=1.0), tables.parameters()
    step(tables, optimizer, 8, 8, 9, 9)
    copies = []
    for key in (1, 2):  # by its count alone, 1 would make way for 2
        tables(column(key)).sum().backward()
        copies.append(weight.grad.flatten().clone())
        optimizer.zero_grad()
    weight.grad = sum(copies).view_as(weight)
    optimizer.step()
    close(peek(tables, 1, 2), first_values(1, 2) - 1)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("per_block", [1, 2])
def test_checkpointing_replays_each_lookup_of_the_same_batch(reentrant, per_block):
    results = []
    for wrap in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=reentrant)):
        tables, scale = keyed(min_count=2 * per_block), torch.ones(1, requires_grad=True)

        def block(scale, tables=tables):
            return sum((n + 1) * tables(column(42)).square() * scale for n in range(per_block))

        sum((3**n * wrap(block, scale)).sum() for n in range(3)).backward()
        results.append((scale.grad, tables.t.weight.grad.to_dense()))
    close(*results)


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize("carry", ["checkpoint", "state_dict", "copy"])
def test_torchs_adagrad_resumes_between_an_eviction_and_its_step(carry, closure, tmp_path):
    def build():
        tables = keyed(1, std=0.0)
        return tables, torch.optim.Adagrad(tables.parameters(), lr=1.0)

    def resumed(tables, optimizer):
        if carry == "copy":
            return copy.deepcopy((tables, optimizer))
        new = build()
        if carry == "checkpoint":
            rm.save(tmp_path, tables, optimizer)
            rm.load(tmp_path, *new)
        else:
            new[1].load_state_dict(copy.deepcopy(optimizer.state_dict()))
            new[0].load_state_dict(tables.state_dict())
        return new

    tables, optimizer = build()
    step(tables, optimizer, 1)
    tables(column(2))
    for key in (2, 3):  # the second evicts before the new optimizer's first step
        tables, optimizer = resumed(tables, optimizer)
        optimizer.zero_grad()

        def backward(tables=tables, key=key):
            tables(column(key)).sum().backward()

        optimizer.step(backward) if closure else (backward(), optimizer.step())
        close(peek(tables, key), -torch.ones(1, 3))


@pytest.mark.parametrize("kind", [rm.optim.Adagrad, torch.optim.Adagrad])
def test_loading_other_keys_under_a_running_optimizer_resets_their_rows(path, kind):
    tables = keyed(2, std=0.0)
    optimizer = kind(tables.parameters(), lr=1.0)
    step(tables, optimizer, 1, 2)
    best = copy.deepcopy(tables.state_dict())
    step(tables, optimizer, 2, 3)  # 3 takes the row of 1
    tables.load_state_dict(best)
    step(tables, optimizer, 1, 2)
    close(peek(tables, 1, 2)[:, 0], torch.tensor([-2, -1 - 3**-0.5]))


def test_rolling_back_in_place_keeps_the_optimizers_restored_state(path):
    tables = keyed(2, std=0.0)
    optimizer = rm.optim.Adagrad(tables.parameters(), lr=1.0)
    step(tables, optimizer, 1, 2)
    step(tables, optimizer, 1, 2)
    live = [*tables.state_dict().values(), optimizer.state_dict()["state"][0]["sum"]]
    saved = copy.deepcopy(live)
    step(tables, optimizer, 2, 3)
    for tensor, values in zip(live, saved, strict=True):
        tensor.copy_(values)
    step(tables, optimizer, 1, 2)
    close(peek(tables, 1, 2), torch.full((2, 3), -1 - 2**-0.5 - 3**-0.5))


@pytest.mark.parametrize("kind", [rm.optim.SGD, torch.optim.SGD])
def test_other_optimizers_run_no_hook_of_ours(kind, monkeypatch):
    monkeypatch.setattr("rowmill.ops.keys.optimizers._searching", set())  # other tests' tables
    tables = keyed()
    optimizer = kind(tables.parameters(), lr=0.1)
    for key in range(3):
        step(tables, optimizer, key)
        tables(column(key))
        assert not torch_optimizers._global_optimizer_pre_hooks
        assert not torch_optimizers._global_optimizer_post_hooks


def by_state_dict(average, tables):
    for own, other in zip(average.state_dict().values(), tables.state_dict().values(), strict=True):
        own.lerp_(other, 0.5) if own.is_floating_point() else own.copy_(other)


@pytest.mark.parametrize("style", ["AveragedModel", "state_dict"])
def test_an_average_starts_afresh_with_each_key(style):
    tables = keyed(3)
    optimizer = rm.optim.SGD(tables.parameters(), lr=1.0)
    average, expected = AveragedModel(tables, multi_avg_fn=get_ema_multi_avg_fn(0.5)).eval(), {}
    for keys in ([1, 2], [2, 3], [4, 2], [5, 4], [1, 5]):
        step(tables, optimizer, *keys)
        if style == "AveragedModel":
            average.update_parameters(tables)
        else:
            by_state_dict(average.module, tables)
        now = {key: peek(tables, key)[0] for key in held(tables)}
        expected = {key: (expected.get(key, value) + value) / 2 for key, value in now.items()}
        close(peek(average, *expected), torch.stack(list(expected.values())))


def test_averaging_the_keys_themselves_is_refused():
    tables = keyed()
    tables(column(10**18 + 1))
    average = AveragedModel(tables, use_buffers=True)
    average.update_parameters(tables)
    with pytest.raises(TypeError, match="use_buffers=False"):
        average.update_parameters(tables)
    assert held(average.module) == {10**18 + 1: 1}
