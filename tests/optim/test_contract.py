"""What every optimizer promises. Listing one in the catalogue earns it all of this."""

import copy
import io

import pytest
import torch

import rowmill as rm
from rowmill.ops import backend
from tests.optim.catalogue import FORMULAS, MODES, Reference, build, label
from tests.reference import bag_of, close, seeded

every_mode = pytest.mark.parametrize("mode", MODES, ids=label)
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
ROWS, WIDTH = 24, 19


def start(mode, dtype=torch.float32, rows=ROWS, **overrides):
    bag = bag_of(torch.randn(rows, WIDTH, generator=seeded()), dtype=dtype)
    return bag, build(mode, bag.parameters(), **({"seed": 1} | overrides))


def batch(step, size=4, rows=ROWS):
    generator = seeded(100 + step)
    ids = torch.randint(rows - 2, (size, 2), generator=generator)  # two rows are never looked up
    return ids, torch.randn(size, WIDTH, generator=generator)


def train(bag, optimizer, steps, **shape):
    for step in steps:
        ids, upstream = batch(step, **shape)
        bag(ids).backward(upstream.to(bag.weight.dtype))
        optimizer.step()
        optimizer.zero_grad()
    return bag.state_dict()["weight"]


def by_formula(mode, bag, optimizer, steps):
    reference = Reference(mode[0], bag.weight)
    for step in steps:
        ids, upstream = batch(step)
        upstream = upstream.to(bag.weight.dtype).double().repeat_interleave(2, 0)
        sums = torch.zeros(ROWS, WIDTH).double().index_add(0, ids.flatten(), upstream)
        reference.step(
            optimizer.param_groups[0], {r: sums[r].numpy() for r in ids.unique().tolist()}
        )
    return reference.weight


def test_the_catalogue_is_complete():
    assert set(FORMULAS) == set(rm.optim.__all__) - {"RowOptimizer"}


@every_mode
def test_follows_its_float64_formula(mode, path):
    bag, optimizer = start(mode)
    expected = by_formula(mode, bag, optimizer, range(20))
    close(train(bag, optimizer, range(20)), expected)


@every_mode
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_other_dtypes_follow_the_formula_on_both_paths(mode, dtype, monkeypatch):
    expected = by_formula(mode, *start(mode, dtype), range(5))
    bag, optimizer = start(mode, dtype)
    compiled = train(bag, optimizer, range(5))
    close(compiled, expected, 1e-12 if dtype == torch.float64 else 8 * torch.finfo(dtype).eps)
    per_row = filter(torch.is_tensor, optimizer.state[bag.weight].values())
    assert {value.dtype for value in per_row} <= {backend.compute_dtype(dtype), torch.int64}

    monkeypatch.setattr(backend, "forced_portable", True)
    portable = train(*start(mode, dtype), range(5))
    assert (portable == compiled).float().mean() > 0.97  # both paths draw the same noise


@every_mode
def test_two_micro_batches_equal_one_batch(mode, path):
    bag, optimizer = start(mode)
    for step in range(6):
        for ids, upstream in zip(*(part.chunk(2) for part in batch(step)), strict=True):
            bag(ids).backward(upstream)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    assert torch.equal(bag.state_dict()["weight"], train(*start(mode), range(6)))


@every_mode
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_the_thread_count_changes_no_bit(mode, dtype, set_threads):
    results = []
    for threads in (1, 2, 5):
        set_threads(threads)
        results.append(train(*start(mode, dtype, rows=900), range(2), size=5000, rows=900))
    assert all(torch.equal(results[0], other) for other in results[1:])


@every_mode
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_resuming_gives_the_same_bits(mode, dtype, path):
    def first_half():
        bag, optimizer = start(mode, dtype)
        train(bag, optimizer, range(5))
        optimizer.param_groups[0]["lr"] = 0.02
        return bag, optimizer

    unbroken = train(*first_half(), range(5, 9))
    file = io.BytesIO()
    torch.save([part.state_dict() for part in first_half()], file)
    for order in (slice(None), slice(None, None, -1)):
        resumed = start(mode, dtype, seed=99)
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        for part, state in zip(resumed[order], saved[order], strict=True):
            part.load_state_dict(state)
        assert torch.equal(train(*resumed, range(5, 9)), unbroken)
    assert torch.equal(train(*copy.deepcopy(first_half()), range(5, 9)), unbroken)


@every_mode
def test_a_dense_gradient_touches_every_row(mode, path):
    generator = seeded()
    shapes = [(3, 149), (4, 2, 3), (5,), ()]
    params = [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]
    rows = [3, 4, 1 if mode[0] in ("Lamb", "Lars") else 5, 1]
    optimizer = build(mode, params)
    references = [Reference(mode[0], p.view(n, -1)) for p, n in zip(params, rows, strict=True)]
    for _ in range(6):
        for param, count, reference in zip(params, rows, references, strict=True):
            param.grad = torch.randn(param.shape, generator=generator)
            gradients = dict(enumerate(param.grad.view(count, -1).double().numpy()))
            reference.step(optimizer.param_groups[0], gradients)
        optimizer.step()
    for param, reference in zip(params, references, strict=True):
        close(param.flatten(), reference.weight.ravel())


@every_mode
@pytest.mark.parametrize("eps", [{}, {"eps": 0.0}], ids=["default", "eps=0"])
def test_zero_rows_and_zero_gradients_give_no_nan(mode, eps, path):
    bag = bag_of([[0.0] * WIDTH, [1.0] * WIDTH, [0.0] * WIDTH])
    has_eps = mode[0] not in ("SGD", "Lars", "Ftrl")
    optimizer = build(mode, bag.parameters(), **(eps if has_eps else {}))
    for _ in range(4):
        bag(torch.arange(3)[:, None]).backward(torch.tensor([[0.0], [0], [1]]).expand(3, WIDTH))
        optimizer.step()
        optimizer.zero_grad()
    assert all(
        v.isfinite().all() for v in [bag.weight, *optimizer.state_dict()["state"][0].values()]
    )
    assert (bag.weight[0] == 0).all()
    assert (bag.weight[2] > 0 if mode[1].get("maximize") else bag.weight[2] < 0).all()


@pytest.mark.parametrize("name", FORMULAS)
def test_the_defaults_learn(name):
    generator = seeded()
    bag = bag_of(0.3 * torch.randn(8, WIDTH, generator=generator))
    target, ids = 0.3 * torch.randn(8, WIDTH, generator=generator), torch.arange(8)[:, None]
    optimizer, losses = getattr(rm.optim, name)(bag.parameters()), []
    for _ in range(300):
        loss = (bag(ids) - target).square().sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < 0.5 * losses[0]
