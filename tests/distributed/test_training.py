"""Several ranks against one plain process, on the same global batches."""

import collections

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import rowmill as rm
from rowmill.ops.keys import index as key_index
from tests.distributed import support
from tests.distributed.support import (
    assert_all_close,
    assert_identical,
    build,
    place,
    train,
    values,
)


def trained(name, steps, device=None, accumulate=1, clip=None):
    model, optimizer = build(name, device)
    norms = train(model, optimizer, range(steps), accumulate, clip)
    return values(model) | {"norms": np.array(norms)}


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("name", ["AdagradW", "AdamW"])
def test_thirty_steps_match_one_process(on_ranks, name, size):
    results = on_ranks(size, trained, name, 30)
    assert_all_close(results, trained(name, 30))
    assert_identical(results)


@pytest.mark.parametrize("name", ["exact", "Counter", "torch Adagrad", "torch SGD"])
def test_other_optimizers_on_tables_built_on_the_meta_device(on_ranks, name):
    assert_all_close(on_ranks(2, trained, name, 8, "meta"), trained(name, 8))


def test_accumulation_and_clipping_by_the_global_norm(on_ranks):
    expected = trained("AdagradW", 6, None, 3, 0.5)
    assert expected["norms"].min() > 0.5
    assert_all_close(on_ranks(3, trained, "AdagradW", 6, None, 3, 0.5), expected)


def under_ddp(name):
    model = support.Model(keys=False)
    optimizer = support.OPTIMIZERS[name]([p for p in model.parameters() if p.requires_grad])
    wrapped = DistributedDataParallel(model) if place()[1] > 1 else model
    train(wrapped, optimizer, range(6), accumulate=2)
    return values(model)


@pytest.mark.parametrize("name", ["AdagradW", "exact", "AdamW", "torch Adagrad", "torch SGD"])
def test_plain_ddp(on_ranks, name):
    results = on_ranks(2, under_ddp, name)
    assert_all_close(results, under_ddp(name))
    assert_identical(results)


def held_rows():
    rank, _ = place()
    pretrained = torch.arange(400.0).view(100, 4)
    frozen = rm.Table(100, 4, weight=pretrained, freeze=True)
    tables = {"frozen": frozen, "given": rm.Table(100, 4, weight=pretrained), "a": rm.Table(3, 4)}
    torch.manual_seed(rank)
    model = rm.distribute(rm.Tables(tables, device="meta"), replicate_bytes=100)
    optimizer = rm.optim.SGD(model.parameters(), lr=1, weight_decay=0)
    model(torch.tensor([[rank, 99, 0]])).sum().backward()
    optimizer.step()
    return {name: model.weight(name).detach().numpy() for name in tables}


def test_frozen_and_pretrained_tables_keep_their_values_and_are_split_by_row(on_ranks):
    results = on_ranks(3, held_rows)
    expected = np.arange(400.0).reshape(100, 4)
    assert [len(result["frozen"]) for result in results] == [34, 33, 33]
    np.testing.assert_array_equal(np.concatenate([r["frozen"] for r in results]), expected)
    expected[99] -= 1
    np.testing.assert_array_equal(np.concatenate([r["given"] for r in results]), expected)
    assert_identical([result["a"] for result in results])


class Branches(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.c = (rm.Embedding(50, 4, 3, sparse=sparse) for _ in range(3))
        self.head = nn.Linear(4, 1)

    def forward(self, ids, both, recompute):
        hidden = checkpoint(self.a, ids, use_reentrant=False) if recompute else self.a(ids)
        return self.head(hidden + self.b(ids) * self.a(ids.flip(0)) if both else hidden).sum()


def branching(sparse, recompute):
    """The second rank sees only padding, or leaves a table unused; nobody uses the third table."""
    (rank, size), model = place(), Branches(sparse)
    if size > 1:
        rm.distribute(model, replicate_bytes=0)
    optimizer = rm.optim.AdamW(model.parameters(), lr=0.01)
    for second in ([3, 3], [1, 48]):
        calls = [([0, 30, 30, 3], True), (second, False)]
        for ids, both in calls if size == 1 else [calls[rank]]:
            (model(torch.tensor(ids), both, recompute) * size).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        assert model.c.weight.grad is None
        optimizer.step()
        optimizer.zero_grad()
    return [table(torch.arange(50)).detach().numpy() for table in (model.a, model.b, model.c)]


@pytest.mark.parametrize(("sparse", "recompute"), [(True, False), (False, False), (True, True)])
def test_a_rank_may_see_only_padding_or_leave_a_table_unused(on_ranks, sparse, recompute):
    assert_all_close(on_ranks(2, branching, sparse, recompute), branching(sparse, recompute))


def with_large_messages():
    """These go through pooled buffers, which must not be used again while a gradient is pending."""
    (rank, size), _ = place(), torch.manual_seed(0)
    model = rm.distribute(rm.Embedding(4000, 32, sparse=True), replicate_bytes=0)
    optimizer = rm.optim.SGD(model.parameters(), lr=0.1)
    for step in torch.randint(4000, (2, 3, 4000)):
        for ids in step:
            (model(ids.chunk(size)[rank]).sin().sum() * size).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model(torch.arange(4000)).detach().numpy()


def test_large_messages(on_ranks):
    assert_all_close(on_ranks(2, with_large_messages), with_large_messages())


def test_distinct_ids_by_hashing_and_by_direct_slots(path):
    rng, largest = np.random.default_rng(0), np.array([5, 10**9, -1, 7, 299]).view(np.uint64)
    parts = [rng.integers(6, size=40), rng.integers(9, size=40) * 10**8, rng.integers(-9, 9, 40)]
    parts += [np.empty(0, np.int64), rng.integers(290, 300, 40)]
    bounds = np.cumsum([0, *map(len, parts)])
    found = key_index.distinct(np.concatenate(parts), bounds, largest)
    counted = [collections.Counter(part.tolist()) for part in parts]
    assert found.keys.tolist() == [key for own in counted for key in own]
    assert found.counts.tolist() == [count for own in counted for count in own.values()]
    places = [list(own).index(k) for own, part in zip(counted, parts, strict=True) for k in part]
    assert found.inverse.tolist() == places


def bytes_for(repeats):
    model = rm.distribute(rm.Embedding(1000, 16, sparse=True), replicate_bytes=0)
    communicator, ids = model._lockstep.communicator, torch.arange(0, 1000, 5).repeat(repeats)
    model(ids)
    before = communicator.all_to_all.bytes_sent
    model(ids).sum().backward()
    return communicator.all_to_all.bytes_sent - before


def test_each_distinct_row_is_sent_once(on_ranks):
    once = on_ranks(2, bytes_for, 1)
    assert on_ranks(2, bytes_for, 20) == once
    assert 0 <= once[0] - 100 * (2 * 8 + 2 * 64) < 400


def in_bfloat16():
    rank, _ = place()
    torch.manual_seed(rank)
    model = nn.Sequential(rm.Tables({"t": rm.Table(9, 8)}), nn.Linear(8, 3)).bfloat16()
    optimizer = rm.optim.AdagradW(rm.distribute(model).parameters())
    for step in range(5):
        model(torch.tensor([[rank], [step]])).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [parameter.detach().float().numpy() for parameter in model.parameters()]


def test_copies_stay_equal_under_stochastic_rounding_whatever_the_seeds(on_ranks):
    assert_identical(on_ranks(2, in_bfloat16))


def tied():
    (rank, size), _ = place(), torch.manual_seed(0)
    model = nn.Sequential(rm.Embedding(30, 4), nn.Linear(4, 30, bias=False))
    model[1].weight = model[0].weight
    if size > 1:
        with pytest.warns(UserWarning, match="0 is tied or parametrized, so it is not sharded"):
            rm.distribute(model, replicate_bytes=0)
    model(torch.arange(6).chunk(size)[rank]).square().mean().backward()
    return model[0].weight.grad.numpy()


def test_a_tied_table_stays_whole(on_ranks):
    assert_all_close(on_ranks(2, tied), tied())


def test_one_process_needs_no_launcher():
    model = rm.distribute(support.Model("meta"))
    with model.no_sync():
        assert_all_close([values(model)], values(support.Model()), 0)
