"""Sums over fields that take each distinct row once, beside the unfused model."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import rowmill as rm
from rowmill.fusion.distinct.lookups import PostponedLookup
from rowmill.fusion.distinct.pooling import RowPooling
from rowmill.kernels.dense.tiles import Geometry
from rowmill.recipes.models import DCN, DeepFM, Field, Linear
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


@pytest.fixture
def made_whole(monkeypatch):
    """The batch size of each postponed lookup that was made for every sample after all."""
    found, whole = [], PostponedLookup.whole

    def noted(self, values):
        found.append(len(values[self.reads[0]]))
        whole(self, values)

    monkeypatch.setattr(PostponedLookup, "whole", noted)
    return found


def tables_of(*widths, **options):
    return rm.Tables({f"f{n}": rm.Table(ROWS, own, **options) for n, own in enumerate(widths)})


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_deepfm_looks_up_only_the_distinct_rows(sizes, made_whole, monkeypatch, lanes):
    geometry = Geometry(lanes=lanes, samples=2 * lanes, across=4)
    monkeypatch.setattr(Geometry, "of_host", lambda: geometry)
    plain, fused = twins(stock(width=19))
    assert_same(plain, fused, *skewed(1031))
    assert (sizes, made_whole) == ([1031, 1031], [])
    assert_same(plain, fused, torch.randn(1031, 3), torch.randint(ROWS, (1031, FIELDS)))
    assert sizes == made_whole == [1031, 1031]


@pytest.mark.parametrize(("width", "outputs"), [(1, 1), (4, 3)])
def test_a_linear_model_takes_it_only_to_train_on_a_large_batch(sizes, width, outputs):
    model = Linear([Field(f"f{n}", ROWS, width) for n in range(FIELDS)], 3, outputs)
    plain, fused = twins(model)
    for size in (4095, 8193):
        assert_same(plain, fused, *skewed(size))
    assert sizes == [8193]


SUMS = {
    "plain": lambda m, x: x.sum(1),
    "mean of a function": lambda m, x: (x.tanh() * x).mean(1),
    "a weight for each field": lambda m, x: (x * m.each_field).sigmoid().sum(1),
    "a weight for each number": lambda m, x: (x * m.each_number - m.each_field).square().sum(1),
    "a weight that the fields share": lambda m, x: (x * m.shared).relu().sum(1),
    "some fields": lambda m, x: x[:, 1::2, 2:].exp().sum(1),
    "over everything": lambda m, x: (x * m.each_number).sum((1, 2)),
    "pairs of fields": lambda m, x: (x[:, :3] * x[:, 3:]).sum(1),
    "a maximum": lambda m, x: x.amax(1),
}


@pytest.mark.parametrize("name", SUMS)
def test_a_formula_that_is_summed_over_the_fields(sizes, name):
    def forward(self, _, ids):
        rows = self.tables(ids)
        return self.layer(rows), SUMS[name](self, rows.unflatten(1, (FIELDS, 10)))

    shapes = {"each_field": (FIELDS, 1), "each_number": (FIELDS, 10), "shared": (10,)}
    weights = {key: nn.Parameter(torch.randn(shape)) for key, shape in shapes.items()}
    model = Formula(forward, tables=tables_of(*[10] * FIELDS), layer=nn.Linear(60, 64), **weights)
    assert_same(*twins(model), *skewed(523))
    assert sizes == [523]


def test_mixed_widths_with_padding_and_a_row_that_no_sum_reads(sizes, made_whole):
    tables = tables_of(16, 3, 16, 140, 3, 16, padding_idx=1)
    model = Formula(
        lambda m, _, ids: m.layer(m.tables(ids)[:, :-16]), tables=tables, layer=nn.Linear(178, 40)
    )
    plain, fused = twins(model)
    numbers, ids = skewed(1030)
    assert_same(plain, fused, numbers, ids.T.contiguous().T)
    assert (sizes, made_whole) == ([1030, 1030], [])
    for column, bad in [(0, ROWS), (FIELDS - 1, ROWS), (2, -7)]:
        (spoilt := ids.clone())[700, column] = bad
        with pytest.raises(IndexError) as expected:
            plain(numbers, spoilt)
        with pytest.raises(IndexError, match=re.escape(str(expected.value))):
            fused(numbers, spoilt)


def test_a_nan_stays_with_the_samples_that_have_its_row(sizes):
    model, (numbers, ids) = stock().eval(), skewed(1100)
    with torch.no_grad():
        model.tables.weight("f2")[5] = torch.nan
        assert torch.equal(rm.fuse(model, frozen=True)(numbers, ids).isnan()[:, 0], ids[:, 2] == 5)
    assert sizes == [1100]


def test_accumulating_and_clipping_under_an_adaptive_optimizer(sizes, made_whole):
    models, batches = twins(stock()), [skewed(size) for size in (600, 512, 777, 600)]
    for model in models:
        optimizer = rm.optim.AdagradW(model.parameters(), lr=0.01, eps=1e-3, weight_decay=0.3)
        for number, (numbers, ids) in enumerate(batches):
            loss = model(numbers, own := ids.clone()).square().mean()
            own.zero_()  # A caller may reuse its buffer before the backward pass.
            loss.backward()
            if number % 2:
                nn.utils.clip_grad_norm_(model.parameters(), 0.05)
                optimizer.step()
                optimizer.zero_grad()
    assert (len(sizes), made_whole) == (4, [])
    for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
        assert_near(ours, theirs, 1e-5)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, 8, 4])
def test_tables_of_fewer_bits_give_what_they_do_unfused(sizes, stored):
    parts = {"tables": tables_of(*[16] * FIELDS), "layer": nn.Linear(96, 64)}
    model, batch = Formula(lambda m, _, ids: m.layer(m.tables(ids).float()), **parts), skewed(1100)
    if isinstance(stored, int):
        model = rm.quantize(model, stored)
    else:
        model.tables.to(stored)
    plain, fused = twins(model)
    with torch.no_grad():
        assert_near(fused(*batch), plain(*batch), 1e-5)
    assert sizes == ([1100] if isinstance(stored, int) else [])


def test_a_checkpoint_with_pending_decay_resumes_to_the_same_bits(sizes, tmp_path):
    def start():
        model = rm.fuse(stock(), frozen=True)
        return model, rm.optim.AdagradW(model.parameters(), weight_decay=0.5, decay="exact")

    def learn(model, optimizer, batches):
        for batch in batches:
            model(*batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    batches, unbroken, resumed = [skewed(600) for _ in range(4)], start(), start()
    learn(*unbroken, batches[:2])
    rm.save(tmp_path, *unbroken)
    rm.load(tmp_path, *resumed)
    for run in (unbroken, resumed):
        learn(*run, batches[2:])
    assert sizes == [600] * 6
    torch.testing.assert_close(resumed[0].state_dict(), unbroken[0].state_dict(), atol=0, rtol=0)
