"""A whole training step of the stock models, fused, beside eager and compiled torch on FBGEMM.

The models have 26 tables of 100,000 x 16, 13 numbers, and layers of 128 and 64. All contestants
use float32, the same threads, row-wise Adagrad for the tables and Adagrad for the rest. The peers
have torch's fused Adagrad. `torch.compile` compiles the dense layers with the loss, for each batch
size anew. The speed-up is over the quicker peer, and is the median of the rounds' ratios.
"""

import copy
import dataclasses

import torch
from torch.nn import functional

import rowmill as rm
from benchmarks.contestants import LR, fbgemm_tables, weights_of
from benchmarks.timing import race
from benchmarks.workloads import Workload
from rowmill.recipes.models import DCN, DLRM, DeepFM, Field

WORKLOAD = Workload("fused", (100_000,) * 26, 16, 0, 1)
NUMBERS = 13
CALLS = {32: 24, 256: 24, 4096: 6}  # in a turn, by batch size
ROUNDS = 7


def stock_model(kind):
    torch.manual_seed(0)
    fields = [Field(f"f{n}", rows, WORKLOAD.width) for n, rows in enumerate(WORKLOAD.rows)]
    return kind(fields, NUMBERS, 1)


def dense_parameters(model):
    return [p for name, p in model.named_parameters() if not name.startswith("tables.")]


def rowmill_step(model, batches):
    tables = rm.optim.RowwiseAdagrad(model.tables.parameters(), lr=LR)
    dense = rm.optim.Adagrad(dense_parameters(model), lr=LR)

    def step(number):
        numbers, ids, offsets, labels = batches[number]
        loss = functional.binary_cross_entropy_with_logits(model(numbers, ids, offsets), labels)
        loss.backward()
        for optimizer in (tables, dense):
            optimizer.step()
            optimizer.zero_grad()
        return loss

    return step


def peer_step(model, batches, compiled):
    tables = fbgemm_tables(weights_of(model.tables))
    model = copy.deepcopy(model, {id(model.tables): None})
    dense = torch.optim.Adagrad(dense_parameters(model), lr=LR, fused=True)

    def loss_of(numbers, embedded, labels):
        return functional.binary_cross_entropy_with_logits(model.head(numbers, embedded), labels)

    loss_of = torch.compile(loss_of, dynamic=False) if compiled else loss_of

    def step(number):
        numbers, ids, offsets, labels = batches[number]
        loss = loss_of(numbers, tables(ids, offsets), labels)
        loss.backward()
        dense.step()
        dense.zero_grad()
        return loss

    return step


def measure(kind, batch):
    torch.compiler.reset()
    model, calls = stock_model(kind), CALLS[batch]
    batches = [
        (torch.randn(batch, NUMBERS), ids, offsets, (torch.rand(batch, 1) < 0.25).float())
        for ids, offsets in dataclasses.replace(WORKLOAD, batch=batch).batches(calls)
    ]
    steps = {
        "fused": rowmill_step(rm.fuse(copy.deepcopy(model)), batches),
        "unfused": rowmill_step(copy.deepcopy(model), batches),
        "fbgemm_eager": peer_step(model, batches, compiled=False),
        "fbgemm_compiled": peer_step(model, batches, compiled=True),
    }
    ours, *others = (step(0).detach() for step in steps.values())
    for other in others:
        torch.testing.assert_close(other, ours)
    times = race(steps, calls=calls, rounds=ROUNDS)
    speedup = min(times["fbgemm_eager"], times["fbgemm_compiled"]) / times["fused"]
    timed = {f"{name}_ms": ms for name, ms in times.items()}
    return {"model": kind.__name__, "batch": batch, **timed, "speedup": speedup}


def run():
    for kind in (DeepFM, DCN, DLRM):
        for batch in CALLS:
            yield measure(kind, batch)
