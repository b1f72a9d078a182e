"""`GradScaler` sees only one rank's rows, yet all ranks must skip the same steps."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist

import rowmill as rm
from tests.distributed.support import OPTIMIZERS, assert_all_close, place

ROWS, OVERFLOWING = 60, (1, 4)
BUILDERS = OPTIMIZERS | {"torch SparseAdam": torch.optim.SparseAdam}


def build(kind):
    weight = torch.linspace(-1, 1, ROWS * 4).view(ROWS, 4)
    if kind in ("fetched", "dense"):
        return rm.Embedding.from_pretrained(weight, freeze=False, sparse=kind == "fetched")
    options = {"keys": rm.Keys(seed=0)} if kind == "keys" else {"weight": weight}
    return rm.Tables({"t": rm.Table(ROWS, 4, **options)})


def scaled_training(kind, name, between):
    """Each step has two backward passes. Only the first can overflow, and only in one row."""
    (rank, size), model = place(), build(kind)
    if dist.is_initialized():
        rm.distribute(model, replicate_bytes=0)
    optimizer, scales = BUILDERS[name](model.parameters()), []
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, growth_interval=2)
    for step in range(6):
        ids = (torch.arange(6) * 10 + step % 2)[:, None]
        for overflows in (step in OVERFLOWING, False):
            factors = torch.ones(6)
            factors[step] = 1e38 if overflows else 2
            sums = model(ids[rank::size]).flatten(1).sum(1)
            scaler.scale((sums * factors[rank::size]).sum() * size).backward()
        [weight] = model.parameters()
        if between == "replace":
            weight.grad = weight.grad / 2
        if between:
            scaler.unscale_(optimizer)
        if between in ("clip", "replace"):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        scales.append(scaler.get_scale())
    assert scales == [1024, 512, 512, 1024, 512, 512]
    with torch.no_grad():
        return model(torch.arange(ROWS)[:, None]).numpy()


@pytest.mark.parametrize("kind", ["pooled", "fetched", "keys", "dense"])
@pytest.mark.parametrize(
    ("name", "between"),
    [
        *(("exact", between) for between in (None, "clip", "replace")),
        *(("torch Adagrad", between) for between in (None, "unscale")),
        ("torch SGD", None),
    ],
)
def test_ranks_skip_the_steps_that_one_process_skips(on_ranks, kind, name, between):
    call = (kind, name, between)
    assert_all_close(on_ranks(2, scaled_training, *call), scaled_training(*call))


def test_with_sparse_adam_on_three_ranks(on_ranks):
    call = ("fetched", "torch SparseAdam", None)
    assert_all_close(on_ranks(3, scaled_training, *call), scaled_training(*call))


def copies_of_a_gradient():
    model = rm.distribute(build("fetched"), replicate_bytes=0)
    model(torch.tensor([0, ROWS // 2])).sum().backward()
    gradient = model.weight.grad
    for own in (gradient, gradient._values()):
        for copied in (copy.deepcopy(own), pickle.loads(pickle.dumps(own)), own * 1):
            assert type(copied) is torch.Tensor
            assert torch.equal(copied.to_dense(), own.to_dense())
    rm.zero_grad(model)
    return gradient.is_sparse and not model.weight.grad.to_dense().any()


def test_a_shards_gradient_is_an_ordinary_sparse_one(on_ranks):
    assert all(on_ranks(2, copies_of_a_gradient))
