"""Exact decay is the same as decaying every row at every step."""

import copy
import math

import pytest
import torch

import rowmill as rm
from rowmill.ops.state.table import stored_rows
from tests.optim.catalogue import Reference
from tests.reference import bag_of, close, seeded

pytestmark = pytest.mark.usefixtures("path")
ROWS, WIDTH, FIRST = 30, 19, torch.tensor([[0]])


def exact(name="SGD", dtype=torch.float32, **options):
    bag = bag_of(torch.randn(ROWS, WIDTH, generator=seeded()), dtype=dtype)
    options = {"lr": 0.1, "weight_decay": 0.5, "decay": "exact"} | options
    return bag, getattr(rm.optim, name)(bag.parameters(), **options)


def idle(bag, optimizer, steps):
    """Steps in which only the first row is touched, and that with a zero gradient."""
    for _ in range(steps):
        (0 * bag(FIRST)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("name", ["SGD", "RowwiseAdagrad", "AdagradW", "AdamW"])
def test_matches_a_dense_reference_under_a_cosine_schedule(name):
    bag, optimizer = exact(name, lr=0.05, weight_decay=0.2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)
    reference, generator = Reference(name, bag.weight), seeded(1)
    for _ in range(200):
        # The gradient depends on what the lookup gave. The last five rows are never looked up.
        rows = torch.randperm(ROWS - 5, generator=generator)[:3]
        target = torch.randn(3, WIDTH, generator=generator)
        gradients = reference.weight[rows] - target.double().numpy()
        reference.step(optimizer.param_groups[0], dict(zip(rows.tolist(), gradients, strict=True)))
        (0.5 * (bag(rows[:, None]) - target).square()).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    close(bag.state_dict()["weight"], reference.weight)
    close(bag(torch.arange(ROWS)[:, None]), reference.weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_million_steps_worth_of_decay_stays_finite(dtype):
    """A million steps at lr * weight_decay = 0.001 shrink a row by e^-1000, past any float64."""
    bag, optimizer = exact(dtype=dtype, lr=1.0, weight_decay=1 - math.exp(-2), seed=0)
    for _ in range(500):
        bag(FIRST).backward(-torch.ones(1, WIDTH, dtype=dtype))
        optimizer.step()
        optimizer.zero_grad()
        assert bag(torch.arange(ROWS)[:, None]).isfinite().all()
    weight = bag.state_dict()["weight"]
    close(weight[0], [1 / (1 - math.exp(-2))] * WIDTH, 2 * torch.finfo(dtype).eps + 1e-6)
    assert (weight[1:] == 0).all()


def test_decay_is_pending_until_it_is_settled():
    bag, optimizer = exact()
    start = bag.weight.detach().clone()
    idle(bag, optimizer, 3)
    assert torch.equal(stored_rows(bag.weight)[1:], start[1:])
    optimizer.settle()
    close(stored_rows(bag.weight), 0.95**3 * start)
    idle(bag, optimizer, 1)
    close(bag.state_dict()["weight"], 0.95**4 * start)


def test_a_step_in_which_the_table_is_unused_decays_it_too():
    bag, optimizer = exact()
    start = bag.weight.detach().clone()
    optimizer.step()
    close(bag.state_dict()["weight"], 0.95 * start)


def test_a_frozen_table_does_not_decay():
    bag, optimizer = exact()
    start = bag.weight.detach().clone()
    idle(bag, optimizer, 2)
    bag.requires_grad_(False)
    optimizer.step()
    close(bag.state_dict()["weight"], 0.95**2 * start)


@pytest.mark.parametrize("successor", [rm.optim.SGD, torch.optim.SGD])
@pytest.mark.parametrize("still_alive", [False, True])
def test_pending_decay_survives_a_change_of_optimizer(successor, still_alive):
    bag, optimizer = exact()
    expected = 0.95**3 * bag.weight.detach().clone()
    idle(bag, optimizer, 3)
    _held = optimizer if still_alive else None  # as its scheduler would
    optimizer = successor(bag.parameters(), lr=0.1)
    bag(FIRST + 1).sum().backward()
    optimizer.step()
    expected[1] -= 0.1
    close(bag.state_dict()["weight"], expected)


def test_an_optimizer_of_other_parameters_leaves_decay_pending():
    bag, optimizer = exact()
    start = bag.weight.detach().clone()
    idle(bag, optimizer, 3)
    torch.optim.SGD([torch.nn.Parameter(torch.ones(1))]).step()
    assert torch.equal(stored_rows(bag.weight)[1:], start[1:])


def test_pending_decay_follows_the_module():
    bag, optimizer = exact()
    expected = 0.95**3 * bag.weight.detach().clone()
    idle(bag, optimizer, 3)
    every_row = torch.arange(ROWS)[:, None]
    close(copy.deepcopy(bag)(every_row), expected)
    close(rm.quantize(bag)(every_row), expected, 0.02)
    close(bag.double()(every_row), expected)


def test_loaded_weights_replace_pending_decay():
    bag, optimizer = exact()
    idle(bag, optimizer, 3)
    bag.load_state_dict({"weight": torch.ones(ROWS, WIDTH)})
    idle(bag, optimizer, 1)
    close(bag(FIRST + 5), [[0.95] * WIDTH])


def test_torchs_own_module_always_holds_decayed_values():
    table = torch.nn.Embedding.from_pretrained(torch.ones(3, 4), freeze=False, sparse=True)
    optimizer = rm.optim.SGD(table.parameters(), lr=0.1, weight_decay=0.5, decay="exact")
    idle(table, optimizer, 3)
    close(table.weight, torch.full((3, 4), 0.857375))


def test_decay_that_would_erase_the_table_is_refused():
    bag, optimizer = exact(lr=2.0)
    start = bag.weight.detach().clone()
    with pytest.raises(ValueError, match="below 1"):
        idle(bag, optimizer, 1)
    assert torch.equal(bag.state_dict()["weight"], start)


@pytest.mark.parametrize("shape", [(2000,), (50, 40), (10, 10, 20)])
def test_small_decay_of_an_unused_half_precision_parameter_adds_up(shape):
    param = torch.nn.Parameter(torch.ones(shape, dtype=torch.bfloat16))
    optimizer = rm.optim.SGD([param], lr=0.1, weight_decay=0.01, decay="exact", seed=0)
    for _ in range(50):
        optimizer.step()
    close(param.float().mean(), 0.999**50, 2e-3)
