"""Whatever is done to a deferred gradient must do the same as to a dense one."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rowmill as rm
from tests.reference import close, seeded

pytestmark = pytest.mark.usefixtures("path")

ROWS, WIDTH = 9, 6
DENSE = torch.randn(ROWS, WIDTH, generator=seeded())
SPARSE = torch.sparse_coo_tensor([[7, 2, 7]], DENSE[:3], DENSE.shape, check_invariants=True)


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def inferring(function):
    return torch.inference_mode()(function)


# Each takes the parameter. Views that they return are kept, and compared after every later step.
OPERATIONS = {
    "scale": lambda p: p.grad.mul_(-0.5),
    "scale by tensor": lambda p: p.grad.data.div_(torch.tensor(4.0)),
    "scale by wider tensor": lambda p: p.grad * torch.ones(1, dtype=torch.float64),
    "scale rows": lambda p: p.grad.mul_(DENSE[:, :1]),
    "square": lambda p: p.grad.mul_(p.grad.clamp(-1, 1)),
    "negate": lambda p: p.grad.detach().neg_(),
    "clamp": lambda p: p.grad.clamp_(-0.3, 0.7),
    "clamp off zero": lambda p: p.grad.clamp_min_(0.1),
    "nan_to_num": lambda p: torch.nan_to_num(p.grad, out=p.grad),
    "add itself": lambda p: p.grad.add_(p.grad, alpha=0.5),
    "add dense": lambda p: p.grad.add_(DENSE),
    "add sparse": lambda p: p.grad.add_(SPARSE, alpha=2),
    "add number": lambda p: p.grad.sub_(1),
    "take away": lambda p: p.grad.sub_(p.grad * 3),
    "add to dense": lambda p: DENSE.clone().sub_(p.grad, alpha=2),
    "arithmetic": lambda p: (2 - p.grad) * DENSE + (p.grad - p.grad / 3) - DENSE,
    "zero": lambda p: p.grad.zero_(),
    "reset": lambda p: rm.zero_grad(p),
    "clear a row": lambda p: p.grad.__setitem__(2, 0),
    "clear by mask": lambda p: p.grad.masked_fill_(DENSE > 0, 0),
    "index_add": lambda p: p.grad.index_add_(0, torch.tensor([8]), DENSE[:1]),
    "copy into": lambda p: p.grad.copy_(DENSE),
    "copy from": lambda p: torch.empty_like(DENSE).copy_(p.grad),
    "out": lambda p: torch.mul(DENSE, p.grad, out=p.grad),
    "row": lambda p: p.grad[1],
    "flat": lambda p: p.grad.view(-1),
    "transposed": lambda p: p.grad.t().mul_(2),
    "chunk": lambda p: p.grad.chunk(2)[1],
    "numpy": lambda p: np.asarray(p.grad),
    "numpy write": lambda p: p.grad.numpy().__setitem__(0, 1),
    "dlpack": lambda p: torch.from_dlpack(p.grad),
    "tolist": lambda p: p.grad.tolist(),
    "clone": lambda p: p.grad.clone().mul_(2),
    "deepcopy": lambda p: copy.deepcopy(p.grad),
    "pickle": lambda p: pickle.loads(pickle.dumps(p.grad)),
    "save": lambda p: saved_and_loaded(p.grad),
    "double": lambda p: p.grad.double(),
    "to_sparse": lambda p: p.grad.to_sparse(1),
    "norms": lambda p: torch.stack([p.grad.norm(), p.grad.norm(1), p.grad.norm(float("inf"))]),
    "row norms": lambda p: p.grad.norm(dim=1),
    "reductions": lambda p: torch.stack([p.grad.sum(), p.grad.abs().max(), p.grad.mean()]),
    "cat": lambda p: torch.cat([p.grad, DENSE]) @ DENSE.t(),
    "assign": lambda p: setattr(p, "grad", p.grad * 2),
    "assign data": lambda p: setattr(p.grad, "data", p.grad.data * 2),
    "assign dense data": lambda p: setattr(p.grad, "data", DENSE.clone()),
    "foreach": lambda p: torch._foreach_add_([p.grad], [DENSE])[0],
    "foreach scale": lambda p: torch._foreach_mul_([p.grad], 0.5)[0],
    "clip norm": lambda p: torch.nn.utils.clip_grad_norm_(p, 1.0),
    "clip value": lambda p: torch.nn.utils.clip_grad_value_(p, 0.5, foreach=True),
    "inferring look": inferring(lambda p: p.grad.detach().norm() + p.grad.data.sum()),
    "inferring view": inferring(lambda p: p.grad[3]),
    "inferring clip": inferring(lambda p: torch.nn.utils.clip_grad_norm_(p, 2.0)),
    "inferring zero": inferring(lambda p: rm.zero_grad(p)),
}


def check_sequence(names):
    generator = seeded(len(names))
    modules = [
        kind.from_pretrained(torch.zeros(ROWS, WIDTH), freeze=False, sparse=kind is rm.Embedding)
        for kind in (rm.Embedding, torch.nn.Embedding)
    ]
    ours, theirs = (module.weight for module in modules)
    optimizer, results = rm.optim.SGD([ours], lr=1.0), []
    for name in ["backward", *names]:
        if name == "backward":
            ids = torch.randint(ROWS, (4,), generator=generator)
            upstream = torch.randn(4, WIDTH, generator=generator)
            for module in modules:
                module(ids).backward(upstream)
        elif (pair := [OPERATIONS[name](ours), OPERATIONS[name](theirs)])[1] is not None:
            assert getattr(pair[0], "dtype", None) == getattr(pair[1], "dtype", None)
            results.append(pair)
        for actual, expected in [(ours.grad, theirs.grad), *results]:
            close(actual, expected, 1e-4)
    optimizer.step()
    close(ours, -theirs.grad, 1e-4)


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation(name):
    check_sequence([name, "backward", "zero", "backward", name])


@settings(max_examples=100)
@given(st.lists(st.sampled_from([*OPERATIONS, *["backward", "zero"] * 6]), max_size=7))
def test_any_sequence_of_operations(names):
    check_sequence(names)


@pytest.fixture
def trained():
    table = rm.Embedding.from_pretrained(torch.ones(ROWS, WIDTH), freeze=False, sparse=True)
    optimizer = rm.optim.SGD(table.parameters(), lr=0.1, weight_decay=0.5)
    table(torch.tensor([1])).sum().backward()
    return table, optimizer


def test_a_dense_look_does_not_make_idle_rows_decay(trained):
    table, optimizer = trained
    assert table.weight.grad.view(-1).sum() == WIDTH
    assert "indices=tensor([[1]])" in repr(table.weight.grad)
    optimizer.step()
    close(table.weight[:3, 0], [1, 0.85, 1])


def test_clearing_frees_a_dense_copy_that_nobody_holds(trained):
    gradient = trained[0].weight.grad
    gradient[0] = 1
    gradient.zero_()
    assert gradient._contents.dense is None


def test_sparse_data_can_be_assigned(trained):
    table, optimizer = trained
    table.weight.grad.data = SPARSE
    optimizer.step()
    close(table.weight[[1, 2]], torch.stack([torch.ones(WIDTH), 0.95 - 0.1 * DENSE[1]]))


@pytest.mark.parametrize(
    "reshape",
    [
        lambda g: g.t_(),
        lambda g: g.resize_(100, 100),
        lambda g: g.unsqueeze_(0),
        lambda g: g.set_(torch.ones(100, WIDTH)),
        lambda g: torch.neg(torch.zeros(100, WIDTH), out=g),
        lambda g: setattr(g, "data", torch.ones(3)),
    ],
)
@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_it_refuses_another_shape(trained, reshape):
    table, optimizer = trained
    with pytest.raises((RuntimeError, ValueError), match="gradient"):
        reshape(table.weight.grad)
    assert table.weight.grad.shape == table.weight.grad.to_dense().shape == (ROWS, WIDTH)
    optimizer.step()
