"""A whole training step of the Criteo DLRM, dense layers included, on each library's tables.

All contestants share the dense layers and their optimizer, rowmill's pairwise interaction too. The
last has the interaction as it is usually written, to show what that alone costs. The first is the
model after `rm.fuse`, whose "bf16" is float32 on a processor without bfloat16 products.
"""

import copy
import itertools

import torch
from torch.nn import functional

import rowmill as rm
from benchmarks.contestants import LR, TorchTables, fbgemm_tables, weights_of
from benchmarks.timing import race
from benchmarks.workloads import BATCHES, WORKLOADS
from rowmill.recipes.models import DLRM, Field

CRITEO = WORKLOADS["criteo"]
PRECISIONS = ("fp32", "bf16")


def usual_head(model):
    rows, columns = torch.tril_indices(len(model.fields) + 1, len(model.fields) + 1, -1)

    def head(numbers, embedded):
        own = model.bottom(numbers)
        vectors = torch.cat([own, embedded], 1).view(len(own), -1, CRITEO.width)
        return model.top(torch.cat([own, torch.bmm(vectors, vectors.mT)[:, rows, columns]], 1))

    return head


def contestants():
    """For each name, a function of the precision and the batch's number that takes a step."""
    torch.manual_seed(0)
    torch.sparse.check_sparse_tensor_invariants.disable()
    fields = [Field(f"C{i}", rows, CRITEO.width) for i, rows in enumerate(CRITEO.rows, 1)]
    model = DLRM(fields, numbers=13, outputs=1, hidden=(512, 256), bottom=(512, 256, 64))
    dense = torch.optim.Adagrad([*model.bottom.parameters(), *model.top.parameters()], fused=True)
    numbers = torch.randn(BATCHES, CRITEO.batch, 13)
    labels = (torch.rand(BATCHES, CRITEO.batch, 1) < 0.25).float()
    batches = CRITEO.batches()
    weights = weights_of(model.tables)
    fbgemm, bags = fbgemm_tables(weights), TorchTables([weight.clone() for weight in weights])
    rowwise = rm.optim.RowwiseAdagrad(model.tables.parameters(), lr=LR)
    entries = {
        "rowmill": (model.tables, batches, [rowwise], model.head),
        "fbgemm": (fbgemm, batches, [], model.head),
        "torch": (bags, bags.split(batches), [torch.optim.Adagrad(bags.parameters())], model.head),
        "fbgemm, usual interaction": (fbgemm, batches, [], usual_head(model)),
    }
    with torch.no_grad():
        ours, *others = (head(numbers[0], t(*ids[0])) for t, ids, _, head in entries.values())
    for other in others:
        torch.testing.assert_close(other, ours)

    def learn(logits, number, optimizers):
        functional.binary_cross_entropy_with_logits(logits.float(), labels[number]).backward()
        for optimizer in (*optimizers, dense):
            optimizer.step()
            optimizer.zero_grad()

    def stepper(tables, inputs, optimizers, head):
        def step(precision, number):
            embedded = tables(*inputs[number])
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
                logits = head(numbers[number], embedded)
            learn(logits, number, optimizers)

        return step

    fused = {precision: rm.fuse(copy.copy(model), precision) for precision in PRECISIONS}

    def fused_step(precision, number):
        learn(fused[precision](numbers[number], *batches[number]), number, [rowwise])

    return {"rowmill, fused": fused_step} | {n: stepper(*entry) for n, entry in entries.items()}


def run():
    steps = contestants()
    for precision in PRECISIONS:
        # The differences are small beside the machine's drift, so turns are a single step long.
        calls = {name: cycling(step, precision) for name, step in steps.items()}
        times = race(calls, calls=1, rounds=2 * BATCHES, warmup=2)
        for name, ms in times.items():
            yield {"precision": precision, "tables": name, "ms": ms, "ratio": ms / times["rowmill"]}


def cycling(step, precision):
    numbers = itertools.cycle(range(BATCHES))
    return lambda _: step(precision, next(numbers))
