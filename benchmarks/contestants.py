"""One workload's tables and training step in rowmill, in FBGEMM and in torch."""

import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

import rowmill as rm
from benchmarks.workloads import by_feature

LR, WEIGHT_DECAY = 0.01, 0.01


def rowmill_tables(rows, widths, dtype=torch.float32, pooling="sum"):
    specs = {
        f"t{number}": rm.Table(size, width, pooling=pooling)
        for number, (size, width) in enumerate(zip(rows, widths, strict=True))
    }
    return rm.Tables(specs, dtype=dtype)


def tables_for(workload, dtype=torch.float32):
    return rowmill_tables(workload.rows, [workload.width] * len(workload.rows), dtype)


def weights_of(tables):
    return [tables.weight(name).detach() for name in tables.features]


def fbgemm_tables(weights, rule="RowwiseAdagrad", lr=LR, weight_decay=WEIGHT_DECAY, **options):
    """FBGEMM's training module with a copy of `weights`. It updates inside `backward`."""
    if rule == "AdagradW":
        counter = tbe.CounterBasedRegularizationDefinition(
            counter_weight_decay_mode=tbe.CounterWeightDecayMode.ADAGRADW,
            **options.pop("counter", {}),
        )
        options |= {"counter_based_regularization": counter, "weight_decay": weight_decay}
        options["weight_decay_mode"] = tbe.WeightDecayMode.COUNTER
    place = (tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
    module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(*weight.shape, *place) for weight in weights],
        learning_rate=lr,
        **({"optimizer": tbe.OptimType.EXACT_ROWWISE_ADAGRAD} | options),
    )
    for target, weight in zip(module.split_embedding_weights(), weights, strict=True):
        target.copy_(weight)
    return module


class TorchTables(torch.nn.ModuleList):
    """One `torch.nn.EmbeddingBag` a table. It takes a batch that is already split by feature."""

    def __init__(self, weights, mode="sum"):
        super().__init__(
            torch.nn.EmbeddingBag.from_pretrained(weight, freeze=False, mode=mode, sparse=True)
            for weight in weights
        )

    def split(self, batches):
        return [(by_feature(ids, offsets, len(self)),) for ids, offsets in batches]

    def forward(self, features):
        outs = [bag(*feature) for bag, feature in zip(self, features, strict=True)]
        return torch.cat(outs, 1) if len(outs) > 1 else outs[0]


def stepper(module, optimizer, batches, gradient):
    """A function of the batch's number that does forward, backward and update."""

    def step(number):
        module(*batches[number]).backward(gradient)
        if optimizer is not None:
            optimizer.step()
            optimizer.zero_grad()

    return step


def check_outputs(calls, tolerance=1e-5):
    """Times compare only if every contestant gives what the first one does."""
    expected, *others = (call(0) for call in calls.values())
    for other in others:
        torch.testing.assert_close(other, expected, rtol=tolerance, atol=10 * tolerance)
