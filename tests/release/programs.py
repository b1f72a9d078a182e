"""A user's programs: what they built with release 0.1, and how they go on with it.

`generate.py` ran these on the release, and the tests run them on what it stored. So they use only
the release's interface, their results must not change, and the pickles name this module's classes.
"""

import numpy as np
import torch
from torch import nn

import rowmill as rm
from rowmill.recipes import models

ROWS, BATCH = 20, 4
STEPS_BEFORE, STEPS_AFTER = range(6), range(6, 12)


class Words(nn.Embedding):
    """A subclass with a setting of its own, for `rm.convert`."""

    def __init__(self):
        super().__init__(ROWS, 4, padding_idx=0)
        self.language = "fi"


def integers(seed, limit, *shape):
    """NumPy promises never to change the numbers of `RandomState`."""
    return torch.from_numpy(np.random.RandomState(seed).randint(limit, size=shape, dtype=np.int64))


def stacked_tables(dtype=torch.float32):
    tables = {
        "user": rm.Table(ROWS, 4, features=["user", "friend"]),
        "tags": rm.Table(ROWS + 3, 4, pooling="mean", padding_idx=1),
        "a.dotted name": rm.Table(ROWS, 2, pooling="max"),
        "fixed": rm.Table(ROWS, 4, freeze=True),
    }
    return rm.Tables(tables, dtype)


def keyed_tables():
    """Twenty keys compete for twelve rows, and for eight places to wait in."""
    tables = {
        "recent": rm.Table(12, 4, keys=rm.Keys(2, "lru", max_waiting=8), padding_idx=3),
        "plain": rm.Table(ROWS, 4),
        "frequent": rm.Table(12, 4, keys=rm.Keys(1, "lfu", std=0.5, seed=7)),
    }
    return rm.Tables(tables)


def tied():
    model = nn.Sequential(rm.Embedding(ROWS, 4, sparse=True), rm.Embedding(ROWS, 4, sparse=True))
    model[1].weight = model[0].weight
    return model


def bag(mode="mean"):
    return rm.EmbeddingBag(ROWS, 4, mode=mode, sparse=True, padding_idx=2)


def stock(kind):
    fields = [models.Field("user", ROWS, 4), models.Field("item", ROWS, 4)]
    if kind is models.Linear:
        return kind([models.Field(field.name, ROWS, 1) for field in fields], 3, 1)
    return kind(fields, 3, 1, hidden=(4,), **{models.DLRM: {"bottom": (4,)}}.get(kind, {}))


def exact(params):
    return rm.optim.AdagradW(params, lr=0.1, weight_decay=1.0, decay="exact", seed=1)


def lazy(params):
    return rm.optim.AdagradW(params, lr=0.1, weight_decay=0.5, seed=1)


def torch_adagrad(params):
    return torch.optim.Adagrad(params, lr=0.1, initial_accumulator_value=0.25)


# Models that are pickled without an optimizer.
MODULES = {
    "embedding": lambda: rm.Embedding(ROWS, 4, padding_idx=1, max_norm=1.5),
    "bag": lambda: bag("max"),
    "tables": stacked_tables,
    "keys": keyed_tables,
    "subclass": lambda: rm.convert(Words()),
    "deepfm": lambda: stock(models.DeepFM),
    "dcn": lambda: stock(models.DCN),
    "dlrm": lambda: stock(models.DLRM),
    "linear": lambda: stock(models.Linear),
}
QUANTISED = {"embedding": 8, "bag": 4, "tables": 2, "keys": 8, "subclass": 8, "deepfm": 8}
QUANTISED_IN_STATE_DICTS = ("bag", "tables")

# Models and optimizers that are stored in the middle of training.
PAIRS = {
    "embedding-exact": (lambda: rm.Embedding(ROWS, 4, sparse=True), exact),
    "tied-exact": (tied, exact),
    "tables-exact": (stacked_tables, exact),
    "keys-exact": (keyed_tables, exact),
    "keys-lazy": (keyed_tables, lazy),
    "keys-torch-adagrad": (keyed_tables, torch_adagrad),
    "bag-adamw": (bag, lambda params: rm.optim.AdamW(params, lr=0.1, rowwise=True)),
    "bf16-lazy": (lambda: stacked_tables(torch.bfloat16), lazy),
    "bf16-exact": (lambda: bag().bfloat16(), exact),
}
IN_STATE_DICTS = ("embedding-exact", "tables-exact", "keys-exact", "keys-torch-adagrad")
IN_CHECKPOINTS = ("keys-exact", "bf16-exact")


def build_pair(name):
    build_model, build_optimizer = PAIRS[name]
    model = build_model()
    return model, build_optimizer([p for p in model.parameters() if p.requires_grad])


def specifications():
    keys = rm.Keys(2, "lfu", std=0.5, seed=3, max_waiting=9)
    given = torch.arange(ROWS * 2.0).view(ROWS, 2)
    return {
        "raw": rm.Table(12, 4, keys=keys, features=["a", "b"], padding_idx=3),
        "given": rm.Table(ROWS, 2, pooling="mean", weight=given, freeze=True),
    }


def call(model, ids):
    """The model's output for a column of ids, which each of its features sees in another order."""
    if isinstance(model, nn.Sequential):
        return model[0](ids) + model[1](ids.flip(0))
    if isinstance(model, nn.Embedding):
        return model(ids)
    if isinstance(model, nn.EmbeddingBag):
        return model(torch.stack([ids, ids.roll(1)], 1))
    tables = model if isinstance(model, rm.Tables) else model.tables
    columns = torch.stack([ids.roll(n) for n in range(len(tables.features))], 1)
    return model(columns) if model is tables else model(ids[:, None] / torch.arange(9, 12), columns)


def train(model, optimizer, steps):
    """Returns every step's output."""
    outputs = []
    for step in steps:
        outputs.append(call(model.train(), integers(step, ROWS, BATCH)))
        (outputs[-1].float() - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(outputs).detach()


@torch.no_grad()
def serve(model):
    return call(model.eval(), torch.arange(ROWS))


def go_on(model, optimizer=None):
    """What the model answers now, during some more training, and afterwards."""
    results = {"before": serve(model)}
    if trained := [p for p in model.parameters() if p.requires_grad]:
        results["during"] = train(model, optimizer or lazy(trained), STEPS_AFTER)
        results["after"] = serve(model)
    return results
