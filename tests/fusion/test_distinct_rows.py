"""First layers that multiply each distinct row once, beside the unfused model."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import rowmill as rm
from rowmill.fusion.distinct.pooling import RowPooling
from rowmill.recipes.models import DCN, DeepFM, Field
from tests.fusion.support import Formula, assert_near, assert_same, outputs_and_gradients, twins

FIELDS, ROWS = 6, 3000


@pytest.fixture(autouse=True)
def sizes(monkeypatch):
    """The batch size of each call that took the distinct rows."""
    torch.manual_seed(0)
    found, pool = [], RowPooling.pool

    def noted(self, numbered, inputs):
        found.append(numbered.batch)
        return pool(self, numbered, inputs)

    monkeypatch.setattr(RowPooling, "pool", noted)
    return found


def skewed(size, dtype=torch.int64):
    return torch.randn(size, 3), (torch.rand(size, FIELDS) ** 8 * 40).to(dtype)


def stock(kind=DeepFM, width=16, hidden=(45, 8)):
    return kind([Field(f"f{n}", ROWS, width) for n in range(FIELDS)], 3, 1, hidden=hidden)


@pytest.mark.parametrize(("kind", "width"), [(DeepFM, 16), (DeepFM, 21), (DCN, 10)])
def test_only_batches_whose_ids_repeat_take_it(sizes, kind, width):
    plain, fused = twins(stock(kind, width))
    assert_same(plain, fused, *skewed(517, torch.int32))
    assert_same(plain, fused, torch.randn(520, 3), torch.randint(ROWS, (520, FIELDS)))
    assert_same(plain, fused, *skewed(4203))
    assert sizes == [517, 4203, 4203]


def test_separate_embeddings_with_equal_rows_and_other_inputs_between_them(sizes):
    def forward(self, numbers, ids):
        rows = [table(ids[:, n].long()) for n, table in enumerate(self.tables)]
        x = torch.cat([numbers, *rows[:4], numbers[:, :1].exp(), rows[4] * 2, rows[5], rows[0]], 1)
        return self.norm(self.first(x)), self.second(x).relu()

    tables = nn.ModuleList(nn.Embedding(40, 16, padding_idx=1) for _ in range(FIELDS))
    nn.init.zeros_(tables[2].weight)  # equal values are not equal rows
    layers = {"first": nn.Linear(116, 32), "second": nn.Linear(116, 50), "norm": nn.BatchNorm1d(32)}
    plain, fused = twins(Formula(forward, tables=tables, **layers), strict=True)
    numbers, ids = skewed(540)
    assert_same(plain, fused, numbers, ids, tolerance=3e-4)
    for model in (plain, fused):
        model.zero_grad()
        model(numbers, ids.float())[1].sum().backward()
    for ours, theirs in zip(fused.parameters(), plain.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad)
    assert sizes == [540, 540]


@pytest.mark.parametrize("frozen", ["tables", "layer"])
def test_a_frozen_part_gets_no_gradient(sizes, frozen):
    tables = rm.Tables({f"f{n}": rm.Table(40, 16) for n in range(FIELDS)})
    model = Formula(
        lambda m, _, ids: m.layer(m.tables(ids)), tables=tables, layer=nn.Linear(96, 32)
    )
    getattr(model, frozen).requires_grad_(False)
    assert_same(*twins(model), *skewed(530))
    assert sizes == [530]


def test_the_gradient_of_rows_that_the_model_returns_is_each_samples_own(sizes):
    def forward(self, _, ids):
        return self.layer(rows := self.tables(ids)), rows

    tables = rm.Tables({f"f{n}": rm.Table(40, 16) for n in range(FIELDS)})
    batch, found = skewed(530), []
    for model in twins(Formula(forward, tables=tables, layer=nn.Linear(96, 32))):
        output, rows = model(*batch)
        found.append(torch.autograd.grad(output.square().sum(), rows)[0])
    assert_near(*found)


@pytest.mark.parametrize("feature", ["raw keys", "exact decay", "checkpointing"])
def test_training_follows_the_unfused_model(sizes, feature):
    keys = rm.Keys(min_count=2) if feature == "raw keys" else None
    tables = rm.Tables({f"f{n}": rm.Table(64, 16, keys=keys) for n in range(FIELDS)})
    layers = nn.Sequential(nn.Linear(96, 32), nn.Tanh(), nn.Linear(32, 1))
    models = twins(Formula(lambda m, ids: m.layers(m.tables(ids)), tables=tables, layers=layers))
    batches = [skewed(512)[1] for _ in range(4)]
    for model in models:
        torch.manual_seed(1)
        options = {"weight_decay": 0.5, "decay": "exact"} if feature == "exact decay" else {}
        optimizer = rm.optim.SGD(model.parameters(), lr=0.1, **options)
        for ids in batches:
            is_redone = feature == "checkpointing"
            output = checkpoint(model, ids, use_reentrant=False) if is_redone else model(ids)
            output.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert sizes
    for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
        assert_near(ours, theirs)


def test_the_bits_do_not_depend_on_the_threads(sizes, set_threads):
    model, batch, found = stock(), skewed(4500), []
    for threads in (1, 3):
        set_threads(threads)
        gradients = outputs_and_gradients(rm.fuse(copy.deepcopy(model)), *batch)
        found.append({name: own.to_dense() for name, own in gradients.items() if own is not None})
    torch.testing.assert_close(*found, atol=0, rtol=0)
    assert sizes == [4500, 4500]
