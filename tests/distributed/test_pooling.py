"""Long bags, which the owners of their rows pool, against one plain process."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import rowmill as rm
from rowmill.distributed import routes
from tests.distributed.support import OPTIMIZERS, assert_all_close, assert_identical, place

BATCH = 9
TABLES = {  # and the longest bag of each
    "shared": (rm.Table(901, 8, features=["shared", "twin"]), 40),
    "short": (rm.Table(500, 8), 1),
    "tiny": (rm.Table(7, 8), 40),
    "mean": (rm.Table(703, 8, pooling="mean", padding_idx=600), 50),
    "raw": (rm.Table(3000, 8, keys=rm.Keys(min_count=2)), 30),
    "peak": (rm.Table(400, 8, pooling="max"), 30),
    "wide": (rm.Table(800, 20), 40),
    "frozen": (rm.Table(600, 20, weight=torch.arange(12e3).view(-1, 20).sin(), freeze=True), 40),
}


class Model(nn.Module):
    def __init__(self, names):
        super().__init__()
        torch.manual_seed(0)
        self.names, self.tables = names, rm.Tables({name: TABLES[name][0] for name in names})
        self.words = rm.EmbeddingBag(700, 8, mode="mean", sparse=True, padding_idx=5)
        self.dense = rm.EmbeddingBag(700, 8, mode="sum")
        width = sum(TABLES[name][0].dim for name in names) + 8 * ("shared" in names) + 16
        self.head = nn.Linear(width, 1)

    def forward(self, bags, words, weights):
        starts = torch.arange(len(words), dtype=torch.int32) * words.shape[1]
        parts = [
            self.tables(bags).mul_(0.2),
            self.words(words) + self.words(words.flip(1)[:, 3:]),
            self.dense(words.flatten().int(), starts, weights.flatten()) * 0.2,
        ]
        return self.head(torch.cat(parts, 1).tanh())[:, 0]


def batch(names, number):
    """Parts are uneven or empty. In turn, bags have weights, or only the first rank's rows."""
    (rank, size), rng = place(), np.random.default_rng(number)
    cuts = [0, *([], [number % 4 * 2], [number % 3, 5])[size - 1], BATCH]
    own, bags = slice(cuts[rank], cuts[rank + 1]), {}
    for name in names:
        table, longest = TABLES[name]
        for feature in table.features or [name]:
            lengths = rng.integers(longest // 2, longest + 1, BATCH) * (rng.random(BATCH) > 0.1)
            offsets = np.cumsum([0, *lengths])
            ids = rng.integers(min(table.rows, 900) // (4 if number == 4 else 1), size=offsets[-1])
            ids[::9] = table.padding_idx or 0
            weights = rng.random(len(ids), np.float32)
            span = slice(offsets[own.start], offsets[own.stop])
            parts = [ids[span], offsets[own.start : own.stop + 1] - span.start]
            parts += [weights[span]] * (number % 2 * (name != "peak"))
            bags[feature] = tuple(map(torch.from_numpy, parts))
    words, weights = rng.integers(700, size=(BATCH, 30)), rng.random((BATCH, 30), np.float32)
    words[:, 7], words[2] = 5, 5
    return bags, torch.from_numpy(words[own]), torch.from_numpy(weights[own])


@pytest.fixture(scope="module")
def routed(on_ranks):
    """As `on_ranks`, but also gives the tables that any rank had pooled by their owners.

    No batch counts as small, unless that is asked for.
    """

    def run(size, *call, few_bytes=0):
        results, pooled = zip(*on_ranks(size, watching_routes, few_bytes, *call), strict=True)
        return results, set().union(*pooled)

    return run


def watching_routes(few_bytes, function, *args):
    pooled, choose = set(), routes.pooled_tables

    def watch(placement, *others):
        tables = choose(placement, *others)
        pooled.update(placement.tables[number].table for number in tables)
        return tables

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(routes, "pooled_tables", watch)
        patch.setattr(routes, "FEW_BYTES", few_bytes)
        return function(*args), pooled


def distributed(model):
    return rm.distribute(model, replicate_bytes=400) if place()[1] > 1 else model


def trained(names, rule, accumulate):
    model, result = distributed(Model(names)), {"norms": []}
    optimizer = OPTIMIZERS[rule]([p for p in model.parameters() if p.requires_grad])
    for step in range(6):
        for part in range(accumulate):
            out = model(*batch(names, step * accumulate + part))
            ((out - 1).square().sum() * place()[1] / BATCH).backward()
        if accumulate > 1:
            result["norms"].append(float(nn.utils.clip_grad_norm_(model.parameters(), 0.5)))
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        ids = torch.arange(901)
        limits = [TABLES["shared" if f == "twin" else f][0].rows for f in model.tables.features]
        result["tables"] = model.tables(ids[:, None] % torch.tensor(limits)).numpy()
        result["bags"] = [bag(ids[:700, None]).numpy() for bag in (model.words, model.dense)]
    return result


@pytest.mark.parametrize(
    ("size", "names", "rule", "accumulate"),
    [
        (3, list(TABLES), "AdagradW", 1),
        (3, list(TABLES), "exact", 2),
        (2, ["shared", "mean"], "exact", 1),
        (2, ["mean", "wide", "shared"], "torch SGD", 1),
    ],
)
def test_training_matches_one_process(routed, size, names, rule, accumulate):
    results, pooled = routed(size, trained, names, rule, accumulate)
    assert pooled == {"shared", "mean", "wide", "frozen"} & {*names} | {"EmbeddingBag(700, 8)"}
    assert_all_close(results, trained(names, rule, accumulate))
    assert_identical(results)


def one_pass(distinct=900, dtype=torch.float32, learned=False, by_frequency=False):
    """Every rank has the same batch, and goes backward twice."""
    torch.manual_seed(0)
    bag = distributed(
        rm.EmbeddingBag(900, 8, mode="sum", scale_grad_by_freq=by_frequency, dtype=dtype)
    )
    optimizer = rm.optim.SGD(bag.parameters(), lr=0.01, stochastic_rounding=False)
    ids, weights = torch.randint(distinct, (4, 50)), torch.rand(4, 50, requires_grad=learned)
    out = bag(ids, per_sample_weights=weights.to(dtype))
    ids.zero_()
    out.sum().backward(retain_graph=True)
    out.sum().backward()
    optimizer.step()
    found = [out, bag(torch.arange(900)[:, None]), *[weights.grad] * learned]
    return [tensor.detach().float().numpy() for tensor in found]


@pytest.mark.parametrize(
    ("options", "pools"),
    [
        ((), True),
        ((12,), False),
        ((900, torch.bfloat16), False),
        ((900, torch.float32, True), False),
        ((900, torch.float32, False, True), False),
    ],
    ids=["plain", "few distinct ids", "bfloat16", "learned weights", "scaled by frequency"],
)
def test_which_lookups_are_pooled(routed, options, pools):
    results, pooled = routed(2, one_pass, *options)
    assert bool(pooled) == pools
    assert_all_close(results, one_pass(*options), 0.02 if torch.bfloat16 in options else 1e-5)


def with_single_ids():
    torch.manual_seed(0)
    tables = distributed(rm.Tables({name: TABLES[name][0] for name in ("shared", "wide", "mean")}))
    optimizer = rm.optim.SGD(tables.parameters(), lr=0.1)
    (rank, size), ids, weights = place(), torch.randint(595, 605, (6, 4)), torch.rand(6, 4)
    out = tables(ids.chunk(size)[rank], None, weights.chunk(size)[rank])
    (out.sin().sum() * size).backward()
    optimizer.step()
    return tables(ids.int()).detach().numpy()


@pytest.mark.parametrize("few_bytes", [0, routes.FEW_BYTES])
def test_a_small_batch_is_pooled_even_with_single_ids(routed, few_bytes):
    results, pooled = routed(3, with_single_ids, few_bytes=few_bytes)
    assert len(pooled) == 3 * bool(few_bytes)
    assert_all_close(results, with_single_ids())


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b = (rm.EmbeddingBag(300, 8, mode="sum", sparse=True) for _ in range(2))

    def forward(self, ids, both):
        out = checkpoint(self.a, ids, use_reentrant=False)
        if both:
            out = out + self.a(ids, per_sample_weights=ids / 300) * self.b(ids // 2)
        return (out / 20).sin().sum()


def branching():
    """The first rank makes more lookups, and in the end the second fetches while it pools."""
    (rank, size), model = place(), distributed(Branches())
    optimizer, ids = rm.optim.SGD(model.parameters(), lr=0.1), torch.arange(300).view(-1, 5).t()
    for second in (ids[:2], ids % 3):
        calls = [(ids, True), (second, False)]
        for call in calls if size == 1 else [calls[rank]]:
            (model(*call) * size).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [bag(torch.arange(300)[:, None]).detach().numpy() for bag in (model.a, model.b)]


def test_ranks_may_make_different_lookups_by_different_routes(routed):
    results, pooled = routed(2, branching)
    assert pooled
    assert_all_close(results, branching())


def bytes_for_long_bags():
    bag = distributed(rm.EmbeddingBag(4000, 64, mode="sum", sparse=True))
    communicator, ids = bag._lockstep.communicator, torch.arange(4000).view(-1, 10).t()
    bag(ids)
    before = communicator.all_to_all.bytes_sent
    bag(ids).sum().backward()
    return communicator.all_to_all.bytes_sent - before


def test_bytes_follow_the_bags_and_ids(on_ranks):
    for sent in on_ranks(2, bytes_for_long_bags):
        assert 0 <= sent - (10 * (8 * 64 + 8) + 2000 * 8) < 600


def with_faults():
    """The first rank's bad id; then its NaN, in a bag whose rows are all on the last rank."""
    bag, first = distributed(rm.EmbeddingBag(900, 8, mode="sum", sparse=True)), place()[0] == 0
    optimizer, before = rm.optim.AdagradW(bag.parameters()), bag.weight.detach().clone()
    ids, gradient = torch.arange(900).view(9, 100), torch.ones(9, 8)
    with pytest.raises(IndexError, match="id 900"):
        bag(ids + first)
    gradient[8, 1] = torch.nan if first else 1
    bag(ids).backward(gradient)
    with pytest.raises(FloatingPointError, match="nan in column 1 of row 800"):
        optimizer.step()
    return torch.equal(bag.weight, before)


def test_faults_are_errors_on_all_ranks(routed):
    unchanged, pooled = routed(3, with_faults)
    assert all(unchanged)
    assert pooled
