"""A model with every kind of table, and training on each rank's part of a global batch."""

import contextlib
import itertools

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import rowmill as rm

BATCH = 24
SMALL = 400  # bytes of a table that is still copied
ROWS = {"user": 301, "bag": 203, "tiny": 7, "peak": 150, "fixed": 120, "raw": 300, "few": 12}
OPTIMIZERS = {
    "AdagradW": lambda p: rm.optim.AdagradW(p, lr=0.02, weight_decay=0.1),
    "exact": lambda p: rm.optim.AdagradW(p, lr=0.02, weight_decay=0.1, decay="exact"),
    "AdamW": lambda p: rm.optim.AdamW(p, lr=0.003, weight_decay=0.1),
    "Counter": lambda p: rm.optim.CounterAdagrad(p, lr_mode="increase", max_counter_every=2),
    "torch Adagrad": lambda p: torch.optim.Adagrad(p, lr=0.02, initial_accumulator_value=0.1),
    "torch SGD": lambda p: torch.optim.SGD(p, lr=0.05),
}


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


class Model(nn.Module):
    def __init__(self, device=None, keys=True, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        tables = {
            "user": rm.Table(301, 8, features=["user", "friend"]),
            "bag": rm.Table(203, 8, pooling="mean", padding_idx=150),
            "tiny": rm.Table(7, 8),
            "peak": rm.Table(150, 4, pooling="max"),
            "fixed": rm.Table(120, 4, weight=torch.randn(120, 4), freeze=True),
            "raw": rm.Table(300, 8, keys=rm.Keys(min_count=2) if keys else None),
            "few": rm.Table(12, 8, keys=rm.Keys() if keys else None),
        }
        self.tables = rm.Tables(tables, device=device)
        self.words = rm.EmbeddingBag(99, 4, mode="sum", sparse=True, include_last_offset=True)
        self.places = rm.Embedding(64, 4, sparse=True, padding_idx=40)
        self.head = nn.Sequential(nn.Linear(64, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, bags):
        parts = [
            self.tables({name: bags[name] for name in self.tables.features}),
            self.words(*bags["words"]),
            self.places(bags["places"]),
        ]
        return self.head(torch.cat(parts, 1))[:, 0]


def batch(number, rank=0, size=1):
    """A rank's part of a global batch. The parts are uneven, and now and then one is empty."""
    rng = np.random.default_rng(number)
    cuts = sorted(np.random.default_rng([number, size]).integers(BATCH, size=size - 1))
    if number % 5 == 3 and cuts:
        cuts[0] = 0
    first, end = list(itertools.pairwise([0, *cuts, BATCH]))[rank]
    limits = ROWS | {"friend": 301, "words": 99, "raw": 150}
    bags = {}
    for name, limit in limits.items():
        offsets = np.concatenate([[0], rng.integers(4, size=BATCH).cumsum()])
        ids = rng.integers(limit, size=offsets[-1])
        ids[::7] = 150 if name == "bag" else limit - 1
        span = slice(offsets[first], offsets[end])
        own = (ids[span], offsets[first : end + 1] - offsets[first])
        if name == "words":
            own += (rng.random(len(ids), np.float32)[span],)
        bags[name] = tuple(map(torch.from_numpy, own))
    bags["places"] = torch.from_numpy(rng.integers(36, 64, size=BATCH)[first:end])
    return bags, torch.from_numpy(rng.standard_normal(BATCH, np.float32)[first:end])


def loss_of(model, number):
    """Ranks' gradients are averaged, so this adds up to the mean over the global batch."""
    bags, labels = batch(number, *place())
    return (model(bags) - labels).square().sum() * place()[1] / BATCH


def train(model, optimizer, steps, accumulate=1, clip=None):
    norms = []
    for step in steps:
        for part in range(accumulate):
            pause = part < accumulate - 1 and step % 2 and hasattr(model, "no_sync")
            with model.no_sync() if pause else contextlib.nullcontext():
                loss_of(model, step * accumulate + part).backward()
        if clip:
            norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), clip)))
        optimizer.step()
        optimizer.zero_grad()
    return norms


def build(name, device=None, seed=0):
    """Distributed, if this process is a rank."""
    model = Model(device, seed=seed)
    if dist.is_initialized():
        rm.distribute(model, replicate_bytes=SMALL)
    return model, OPTIMIZERS[name]([p for p in model.parameters() if p.requires_grad])


@torch.no_grad()
def values(model):
    """Every row by its id or key, and the dense layers."""
    tables, result = model.tables, {}
    for name, rows in ROWS.items():
        nothing = torch.empty(0, dtype=torch.int64), torch.zeros(rows + 1, dtype=torch.int64)
        bags = dict.fromkeys(tables.features, nothing)
        bags[name] = torch.arange(rows), torch.arange(rows + 1)
        result[name] = tables.split(tables(bags))[name]
    result["words"] = model.words(torch.arange(99), torch.arange(100))
    result["places"] = model.places(torch.arange(64))
    return {k: v.numpy().copy() for k, v in (result | model.head.state_dict()).items()}


def assert_all_close(results, expected, tolerance=1e-5):
    for result in results:
        torch.testing.assert_close(result, expected, rtol=0, atol=tolerance)


def assert_identical(results):
    assert_all_close(results[1:], results[0], 0)
