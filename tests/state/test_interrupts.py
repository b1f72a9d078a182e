"""A step, an admission of keys and `settle` happen wholly or not at all, wherever Ctrl-C comes."""

import copy
import functools

import pytest
import torch

import rowmill as rm
from rowmill.ops import internals
from tests.state.twins import interrupted

pytestmark = pytest.mark.usefixtures("path")


def training(dtype=torch.float32, **keys):
    """Two stacks and a dense layer, with a gradient waiting and decay pending."""
    torch.manual_seed(0)
    options = {"keys": rm.Keys(seed=0, **keys)} if keys else {}
    rows = 5 if keys else 8
    specs = {"a": rm.Table(rows, 4, **options), "b": rm.Table(rows, 2, **options)}
    model = torch.nn.Sequential(rm.Tables(specs), torch.nn.Linear(6, 1)).to(dtype)
    optimizer = rm.optim.AdagradW(
        model.parameters(), lr=0.1, weight_decay=0.5, decay="exact", seed=0
    )
    for ids in ([0, 0, 1, 1, 2, 2], [1, 3, 3, 4, 4, 5]):
        optimizer.zero_grad()
        model(torch.tensor(ids)[:, None].expand(-1, 2)).sum().backward()
        optimizer.step()
    return model, optimizer


def everything(model, optimizer):
    state = copy.deepcopy([dict(model.state_dict()), optimizer.state_dict()["state"]])
    return [
        {name: value.tolist() for name, value in part.items()}
        for part in (state[0], *state[1].values())
    ]


def outcomes(build, act, then, tries=20):
    """What `then` finds after `act` was stopped at points that are denser towards its end."""
    act(*build())  # compiles
    total, found = interrupted(functools.partial(act, *build()), 10**9), []
    backs = {round(total ** (n / tries)) for n in range(tries)}
    switched_off = torch._C._dispatch_tls_local_exclude_set()
    for back in sorted(backs | {*range(1, total, total // tries + 1)}):
        model, optimizer = build()
        interrupted(functools.partial(act, model, optimizer), total + 1 - back)
        assert torch._C._dispatch_tls_local_exclude_set() == switched_off
        if (result := then(model, optimizer)) not in found:
            found.append(result)
    return found


def whole_or_nothing(build, act, then=everything):
    model, optimizer = build()
    act(model, optimizer)
    allowed = [then(*build()), then(model, optimizer)]
    found = outcomes(build, act, then)
    assert [result for result in found if result not in allowed] == []
    assert len(found) == 1 + (allowed[0] != allowed[1])


def test_a_step():
    whole_or_nothing(training, lambda _, optimizer: optimizer.step())


def test_settling():
    whole_or_nothing(lambda: training(torch.bfloat16), lambda _, optimizer: optimizer.settle())


def test_an_admission_that_evicts():
    keys = torch.tensor([5, 6, 6, 7, 7, 8, 1])[:, None].expand(-1, 2)

    def train_on(model, optimizer):
        before = everything(model, optimizer)
        optimizer.zero_grad()
        model(keys + 1).sum().backward()
        optimizer.step()
        return before, everything(model, optimizer)

    def build():
        return training(min_count=2, max_waiting=4, evict="lfu")

    whole_or_nothing(build, lambda model, _: model(keys), train_on)


def test_overrides_come_back_when_an_interrupt_skips_the_end_of_a_block():
    """This is what Python 3.14 does when Ctrl-C comes just after `__enter__`."""
    switch = internals._ExitsWhenDropped(torch._C.DisableTorchFunctionSubclass().__exit__)
    switch.__enter__()
    assert not torch._C._is_torch_function_enabled()
    del switch
    assert torch._C._is_torch_function_enabled()
    with internals._ExitsWhenDropped(torch._C.DisableTorchFunctionSubclass().__exit__):
        with internals.ignoring_subclasses():
            pass
        assert not torch._C._is_torch_function_enabled()
    assert torch._C._is_torch_function_enabled()
