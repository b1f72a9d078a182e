"""A rowmill optimizer behaves as torch's do, and refuses what it would not honour."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

import rowmill as rm
from tests.optim.catalogue import FORMULAS
from tests.reference import bag_of, close

FIRST = torch.tensor([[0]])


def test_groups_have_their_own_settings(path):
    bag, layer = bag_of(torch.ones(2, 4)), torch.nn.Parameter(torch.ones(4))
    optimizer = rm.optim.SGD([{"params": bag.parameters(), "lr": 0.5}], lr=0.1)
    optimizer.add_param_group({"params": [layer], "weight_decay": 2.0})
    (bag(FIRST) + layer).sum().backward()
    optimizer.step()
    close(bag.weight[:, 0], [0.5, 1])
    close(layer, [0.7] * 4)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12),
        lambda optimizer: lr_scheduler.LinearLR(optimizer, 0.1, total_iters=5),
        lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 4),
    ],
)
@pytest.mark.parametrize("lr", [0.05, torch.tensor(0.05)], ids=["float", "tensor"])
@pytest.mark.filterwarnings("error")
def test_schedulers_work(schedule, lr):
    results = []
    for library in (rm.optim, torch.optim):
        bag = bag_of(torch.ones(1, 4), sparse=library is rm.optim)
        optimizer = library.AdamW(bag.parameters(), lr=copy.deepcopy(lr))
        scheduler = schedule(optimizer)
        for _ in range(10):
            bag(FIRST).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        results.append(bag.weight)
    close(*results)


def test_closures_and_hooks_run():
    bag, seen = bag_of(torch.ones(1, 4)), []
    optimizer = rm.optim.SGD(bag.parameters(), lr=0.25)
    optimizer.register_step_pre_hook(lambda *_: seen.append(bag.weight[0, 0].item()))
    optimizer.register_step_post_hook(lambda *_: seen.append(bag.weight[0, 0].item()))

    def closure():
        loss = bag(FIRST).sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure).item() == 4
    assert seen == [1, 0.75]


def test_a_step_between_forward_and_backward_is_noticed():
    bag = bag_of(torch.ones(1, 4))
    optimizer = rm.optim.SGD(bag.parameters())
    bag(FIRST).sum().backward()
    stale = bag.weight.square().sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_trains_on_its_own(clone):
    bag = bag_of(torch.ones(1, 4))
    optimizer = rm.optim.RowwiseAdagrad(bag.parameters(), lr=0.1)
    bag(FIRST).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    other, its_optimizer = clone((bag, optimizer))
    other(FIRST).sum().backward()
    its_optimizer.step()
    close([bag.weight[0, 0].item(), other.weight[0, 0].item()], [0.9, 0.9 - 0.1 / 2**0.5])
    assert optimizer.state[bag.weight]["sum"].item() == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda bag, state: setattr(bag.weight, "data", bag.weight.data.clone()),
        lambda bag, state: setattr(bag.weight, "data", bag.weight.data.t().contiguous().t()),
        lambda bag, state: state.update(sum=state["sum"].clone()),
        lambda bag, state: state.update(sum=state["sum"].double()),
        lambda bag, state: state["sum"].set_(state["sum"].clone()),
        lambda bag, state: bag.double(),
    ],
)
def test_tensors_may_move_between_steps(change):
    bag = bag_of(torch.ones(2, 4))
    optimizer = rm.optim.RowwiseAdagrad(bag.parameters(), lr=0.1)
    for _ in range(2):
        bag(FIRST).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        change(bag, optimizer.state[bag.weight])
    close(bag.weight[:, 0], [0.9 - 0.1 / 2**0.5, 1])
    close(optimizer.state[bag.weight]["sum"], [2, 0])


def test_state_of_the_wrong_size_is_refused():
    bag = bag_of(torch.ones(5, 4))
    optimizer = rm.optim.RowwiseAdagrad(bag.parameters())
    optimizer.state[bag.weight]["sum"] = torch.zeros(2)
    bag(FIRST + 4).sum().backward()
    with pytest.raises(ValueError, match=r"'sum' must have shape \[5\], not \[2\]"):
        optimizer.step()
    assert (bag.weight == 1).all()


@pytest.mark.parametrize(
    ("other", "rows", "message"),
    [(rm.optim.Adam, 5, "another optimizer's"), (rm.optim.AdagradW, 6, "must have shape")],
)
def test_a_failed_load_changes_nothing(other, rows, message):
    optimizers = []
    for kind, size, lr in ((rm.optim.AdagradW, 5, 0.1), (other, rows, 0.2)):
        bag = bag_of(torch.ones(size, 4))
        optimizers.append(kind(bag.parameters(), lr=lr, decay="exact"))
        bag(FIRST).sum().backward()
        optimizers[-1].step()
    saved, before = optimizers[1].state_dict(), copy.deepcopy(optimizers[0].state_dict())
    saved["param_groups"] = [before["param_groups"][0] | {"lr": 0.2}]
    with pytest.raises(ValueError, match=message):
        optimizers[0].load_state_dict(saved)
    after = optimizers[0].state_dict()
    assert after["param_groups"] == before["param_groups"]
    torch.testing.assert_close(after["state"], before["state"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"lr": -1}),
        ("SGD", {"lr": float("nan")}),
        ("SGD", {"nesterov": True}),
        ("SGD", {"decay": "lazy"}),
        ("SGD", {"nonfinite": "warn"}),
        ("SGD", {"max_norm": 0}),
        ("AdagradW", {"decay": "l2"}),
        ("AdagradW", {"start_step": 1.5}),
        ("Adam", {"betas": (0.9, 1.0)}),
        ("RowwiseAdagrad", {"amsgrad": True}),
        ("SGD", {"nesterov": True, "momentum": 0.5, "dampening": 0.1}),
        ("Adam", {"decoupled_weight_decay": True, "weight_decay": 0.1, "decay": "l2"}),
        ("RowwiseRMSprop", {"alpha": 0.5}),
        ("Lamb", {"decay": "exact"}),
        ("Ftrl", {"weight_decay": 0.1}),
        ("CounterAdagrad", {"adjustment": 2.0}),
        ("CowClip", {"weight_norm_coefficient": 0, "lower_bound": 0}),
    ],
)
def test_an_option_that_would_not_be_honoured_is_refused(name, options):
    kind, param = getattr(rm.optim, name), torch.nn.Parameter(torch.ones(2))
    mention = next(iter(options))
    with pytest.raises((TypeError, ValueError), match=mention):
        kind([param], **options)
    with pytest.raises(ValueError, match=mention):
        kind([{"params": [param], **options}])
    optimizer = kind([param])
    optimizer.param_groups[0].update(options)
    with pytest.raises(ValueError, match=mention):
        optimizer.step()


@pytest.mark.parametrize("name", FORMULAS)
def test_a_group_refuses_the_options_of_other_optimizers(name):
    params = [torch.nn.Parameter(torch.ones(2))]
    defaults = {other: getattr(rm.optim, other)(params).defaults for other in FORMULAS}
    for option in set().union(*defaults.values()) - defaults[name].keys():
        with pytest.raises(ValueError, match=f"no option '{option}'"):
            getattr(rm.optim, name)([{"params": params, option: 1}])


@pytest.mark.parametrize("number", [np.float32, torch.tensor])
def test_options_of_narrow_types_are_computed_with_in_float64(number, path):
    bag = bag_of(torch.ones(2, 4))
    optimizer = rm.optim.SGD(bag.parameters(), lr=1e-4, weight_decay=number(1e-4), decay="exact")
    for _ in range(300):
        optimizer.step()
    close(bag(FIRST), [[1 - 3e-6] * 4], 2e-7)


def test_a_seed_may_be_numpys():
    results = []
    for seed in (3, np.int32(3)):
        bag = bag_of(torch.ones(1, 19), dtype=torch.bfloat16)
        optimizer = rm.optim.SGD(bag.parameters(), seed=seed)
        bag(FIRST).sum().backward()
        optimizer.step()
        results.append(bag.weight)
    assert torch.equal(*results)


def test_an_option_that_is_changed_in_place_is_checked():
    weight, rate = torch.nn.Parameter(torch.zeros(1)), torch.tensor(1.0)
    optimizer, weight.grad = rm.optim.SGD([weight], lr=rate), torch.ones(1)
    optimizer.step()
    rate.fill_(float("nan"))
    with pytest.raises(ValueError, match="lr must be"):
        optimizer.step()
    assert weight.item() == -1


@pytest.mark.parametrize("fault", ["expanded", "inference"])
def test_a_parameter_that_cannot_be_written_stops_the_whole_step(fault, path):
    first, bag = torch.nn.Parameter(torch.ones(2)), bag_of(torch.ones(2, 4), dtype=torch.float64)
    if fault == "inference":
        with torch.inference_mode():
            bag.weight = torch.nn.Parameter(bag.weight.clone())
    optimizer = rm.optim.SGD([first, bag.weight], lr=1.0, weight_decay=0.5, decay="exact")
    if fault == "expanded":
        bag.weight.data = torch.ones(4).double().expand(2, 4)
    before, bag.weight.grad = first.tolist(), torch.ones(bag.weight.shape).double()
    with pytest.raises(ValueError, match=fault):
        optimizer.step()
    assert first.tolist() == before
