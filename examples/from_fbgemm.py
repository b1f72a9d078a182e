"""Move tables and their row-wise Adagrad state from FBGEMM in mid-training, then train both.

It needs the package fbgemm-gpu-cpu.
"""

import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

import rowmill as rm

ROWS, DIM, BATCH, LR = {"user": 300, "item": 100}, 16, 64, 0.05


def move(old):
    weights = dict(zip(ROWS, old.split_embedding_weights(), strict=True))
    tables = rm.Tables({name: rm.Table(*w.shape, weight=w) for name, w in weights.items()})
    optimizer = rm.optim.RowwiseAdagrad(tables.parameters(), lr=LR)
    # Tables of one width are one parameter, with their rows in order.
    (stack,) = tables.parameters()
    optimizer.state[stack]["sum"] = torch.cat([sums for (sums,) in old.split_optimizer_states()])
    return tables, optimizer


def batch():
    """Both libraries take flat ids, feature by feature, and features * batch + 1 offsets."""
    ids = torch.cat([torch.randint(rows, (3 * BATCH,)) for rows in ROWS.values()])
    return ids, torch.arange(0, len(ids) + 1, 3)


def loss(pooled):
    return (pooled[:, :DIM] * pooled[:, DIM:]).sum(1).sub(1).square().mean()


def main():
    torch.manual_seed(0)
    old = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, DIM, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU) for rows in ROWS.values()],
        optimizer=tbe.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=LR,
    )
    old.init_embedding_weights_uniform(-0.1, 0.1)
    for _ in range(10):
        loss(old(*batch())).backward()  # FBGEMM updates here

    tables, optimizer = move(old)
    for _ in range(10):
        ids, offsets = batch()
        loss(old(ids, offsets)).backward()
        loss(tables(ids, offsets)).backward()
        optimizer.step()  # rowmill updates here
        optimizer.zero_grad()

    for name, weight in zip(ROWS, old.split_embedding_weights(), strict=True):
        print(f"{name}: largest difference {(tables.weight(name) - weight).abs().max():.1e}")


if __name__ == "__main__":
    main()
