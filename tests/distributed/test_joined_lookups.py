"""A fused model with an embedding for each field, on two ranks, against torch in one process."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import rowmill as rm
from tests.distributed import support
from tests.fusion.test_lookups import Columns


def outputs_after_training(how):
    rank, size = support.place()
    torch.manual_seed(0)
    model = wrapped = Columns(sparse=how == "sparse under DDP")
    batches = [Columns.batch(6)[0] for _ in range(5)]
    if how is not None:
        rm.fuse(model if "DDP" in how else rm.convert(model), frozen=True)(batches[0])
        if "DDP" in how:
            wrapped = DistributedDataParallel(model)
        else:
            rm.distribute(model, replicate_bytes=100)  # the narrow tables are replicated
    optimizer = (torch.optim.SGD if how is None else rm.optim.SGD)(model.parameters(), lr=0.05)
    for batch in batches[1:]:
        wrapped(batch[rank::size]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return model(batches[0]).tolist()


@pytest.mark.parametrize("how", ["dense under DDP", "sparse under DDP", "distributed"])
def test_training_matches_torch_in_one_process(on_ranks, how):
    expected = outputs_after_training(None)
    for found in on_ranks(2, outputs_after_training, how):
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
