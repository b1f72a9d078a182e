"""Updates that other libraries get wrong, against values worked out by hand."""

import copy

import pytest
import torch

import rowmill as rm
from tests.reference import bag_of, close, seeded

pytestmark = pytest.mark.usefixtures("path")
FIRST, SECOND = torch.tensor([[0]]), torch.tensor([[1]])


def ones(name, rows=2, width=4, dtype=torch.float32, **options):
    bag = bag_of(torch.ones(rows, width), dtype=dtype)
    return bag, getattr(rm.optim, name)(bag.parameters(), **({"lr": 0.1} | options))


def step(bag, optimizer, ids, gradient=1.0):
    (bag(ids) * torch.as_tensor(gradient, dtype=bag.weight.dtype)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return bag.state_dict()["weight"]


def test_two_micro_batches_are_one_update():
    bag, optimizer = ones("RowwiseAdagrad")
    (0.5 * bag(FIRST)).sum().backward()
    close(step(bag, optimizer, FIRST, 0.5)[0], [0.9] * 4)


def test_a_table_used_twice_gets_one_update():
    bag, optimizer = ones("RowwiseAdagrad")
    (0.5 * bag(FIRST) + 0.5 * bag(FIRST)).sum().backward()
    optimizer.step()
    close(bag.weight, [[0.9] * 4, [1] * 4])


def test_gradients_that_cancel_move_nothing():
    bag, optimizer = ones("RowwiseAdagrad")
    (bag(FIRST) - bag(FIRST)).sum().backward()
    optimizer.step()
    assert (bag.weight == 1).all()


def test_a_gradient_for_the_sample_weights_alone_moves_nothing():
    bag, optimizer = ones("RowwiseAdagrad")
    weights = torch.ones(1, 1, requires_grad=True)
    (gradient,) = torch.autograd.grad(bag(FIRST, per_sample_weights=weights).sum(), weights)
    optimizer.step()
    assert gradient.item() == 4
    assert (bag.weight == 1).all()


@pytest.mark.parametrize(("decay", "expected"), [("l2", 0.9531), ("touched", 0.9135)])
def test_decay_is_not_dropped(decay, expected):
    pair = ones("RowwiseAdagrad", weight_decay=0.5, decay=decay)
    assert step(*pair, FIRST, [1, 2, 3, 4])[0, 0] == pytest.approx(expected, abs=5e-5)


def test_adamw_takes_sparse_gradients():
    close(step(*ones("AdamW", weight_decay=0.5), FIRST), [[0.85] * 4, [1] * 4])


@pytest.mark.parametrize(
    ("name", "decay", "expected"),
    [
        ("RowwiseAdagrad", "exact", 0.857375),
        ("AdagradW", "exact", 0.857375),
        ("RowwiseAdagrad", "touched", 1),
        ("RowwiseAdagrad", "l2", 1),
        ("AdagradW", "lazy", 1),
    ],
)
def test_a_row_idle_for_three_steps(name, decay, expected):
    bag, optimizer = ones(name, weight_decay=0.5, decay=decay)
    for _ in range(3):
        saved = step(bag, optimizer, FIRST)
    close(saved[1], [expected] * 4)
    close(bag(SECOND)[0], [expected] * 4)


@pytest.mark.parametrize(
    ("cap", "expected"),
    [(None, [0.85, 0.85, 0.7075, 0.638519]), (0.15, [0.85, 0.85, 0.701434, 0.633044])],
)
def test_adagradws_check_values(cap, expected):
    pair = ones("AdagradW", weight_decay=0.5, warmup_cap=cap)
    close([step(*pair, torch.tensor([[row]]))[row, 0].item() for row in (0, 1, 1, 0)], expected)


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize("place", ["table", "dense"])
def test_a_nonfinite_gradient_changes_nothing(bad, place):
    tables = rm.Tables({"user": rm.Table(3, 4), "item": rm.Table(5, 4)})
    bias = torch.nn.Parameter(torch.zeros(8))
    optimizer = rm.optim.AdagradW([*tables.named_parameters(), ("bias", bias)], decay="exact")
    ids, upstream = torch.tensor([[0, 4], [1, 2]]), torch.ones(2, 8)
    (tables(ids) + bias).backward(upstream)
    optimizer.step()
    optimizer.zero_grad()
    before = copy.deepcopy((tables.state_dict(), bias, optimizer.state_dict()["state"]))

    spoilt = upstream.clone()
    spoilt[1, 6] = bad
    tables(ids).backward(spoilt if place == "table" else upstream)
    bias.backward(spoilt[1] if place == "dense" else upstream[1])
    where = "column 2 of row 2 of table 'item'" if place == "table" else "row 6 of parameter 'bias'"
    with pytest.raises(FloatingPointError, match=f"{bad} in .*{where}"):
        optimizer.step()
    after = (tables.state_dict(), bias, optimizer.state_dict()["state"])
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_finite_gradients_whose_sum_overflows_are_caught():
    bag, optimizer = ones("SGD")
    with pytest.raises(FloatingPointError, match="inf"):
        step(bag, optimizer, torch.tensor([[0], [0]]), 3e38)
    assert (bag.weight == 1).all()


def test_a_nonfinite_step_can_be_skipped_or_let_through():
    bag, optimizer = ones("SGD", nonfinite="skip")
    assert (step(bag, optimizer, FIRST, float("nan")) == 1).all()
    close(step(bag, optimizer, FIRST)[0], [0.9] * 4)
    assert (optimizer.skipped_steps, optimizer.state[bag.weight]["iter"]) == (1, 1)
    assert step(*ones("SGD", nonfinite="ignore"), FIRST, float("nan"))[0].isnan().all()


def test_a_small_gradient_of_an_fp16_row():
    pair = ones("Adagrad", width=2, dtype=torch.float16)
    close(step(*pair, FIRST, [1e-4, 0])[0], [0.9, 1], 1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("stochastic", "steps", "expected"), [(True, 1000, 0.9), (False, 100, 1)])
def test_steps_below_the_precision_add_up(dtype, stochastic, steps, expected):
    pair = ones("SGD", 16, 19, dtype, lr=1e-4, stochastic_rounding=stochastic, seed=0)
    for _ in range(steps):
        weight = step(*pair, torch.arange(16)[:, None])
    assert weight.float().mean() == pytest.approx(expected, abs=0.005)


def test_the_seed_chooses_the_rounding():
    def rounded(seed):
        return step(*ones("SGD", 16, 19, torch.bfloat16, seed=seed), torch.arange(16)[:, None])

    assert torch.equal(rounded(1), rounded(1))
    assert not torch.equal(rounded(1), rounded(2))


def test_adagradw_resumes_after_a_change_of_rate():
    bag, optimizer = ones("AdagradW", rows=30, weight_decay=0.3)
    for ids in torch.randint(30, (50, 2, 1), generator=seeded()):
        step(bag, optimizer, ids)
    optimizer.param_groups[0]["lr"] = 0.03
    resumed = ones("AdagradW", rows=30)
    for part, original in zip(resumed, (bag, optimizer), strict=True):
        part.load_state_dict(copy.deepcopy(original.state_dict()))
    every_row = torch.arange(30)[:, None]
    assert torch.equal(step(*resumed, every_row), step(bag, optimizer, every_row))


@pytest.mark.parametrize("decay", ["lazy", "exact"])
def test_evaluation_has_no_effect_on_training(decay):
    results = []
    for evaluations in (0, 3):
        bag, optimizer = ones("AdagradW", weight_decay=0.5, decay=decay)
        for ids in (FIRST, SECOND, SECOND, FIRST):
            weight = step(bag, optimizer, ids)
            for _ in range(evaluations):
                bag.eval()(SECOND)
                with torch.no_grad():
                    bag.train()(FIRST)
        results.append(weight)
    assert torch.equal(*results)


def test_counts_stay_exact_beyond_float32():
    bag, optimizer = ones("AdagradW", weight_decay=0.5)
    step(bag, optimizer, FIRST)
    saved, far = optimizer.state_dict(), 2**40
    for name in ("iter", "prev_iter", "row_counter"):
        saved["state"][0][name] = torch.full_like(saved["state"][0][name], far)
    optimizer.load_state_dict(saved)
    step(bag, optimizer, FIRST, 0.0)
    step(bag, optimizer, FIRST, 0.0)
    weight = step(bag, optimizer, SECOND, 0.0)
    state = optimizer.state_dict()["state"][0]
    assert state["iter"].item() == far + 3
    assert state["prev_iter"].tolist() == [far + 2, far + 3]
    assert state["row_counter"].tolist() == [far + 2, far + 1]
    close(weight[:, 0], [0.85 * 0.95**2, 0.95**3])
