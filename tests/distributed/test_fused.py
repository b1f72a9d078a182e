"""A fused model on several ranks against the plain model in one process."""

import pytest
from torch.nn.parallel import DistributedDataParallel

import rowmill as rm
from tests.distributed import support
from tests.fusion.support import is_fused


def trained(name, order):
    model = wrapped = support.Model(keys="ddp" not in order)
    for step in order if support.place()[1] > 1 else ():
        if step == "fuse":
            rm.fuse(model, frozen=name == "exact")
        elif step == "distribute":
            rm.distribute(model, replicate_bytes=support.SMALL)
        else:
            wrapped = DistributedDataParallel(model)
    optimizer = support.OPTIMIZERS[name]([p for p in model.parameters() if p.requires_grad])
    fused = []
    model.register_forward_hook(lambda *call: fused.append(came_from_kernels(call[-1])))
    # The ranks record at different steps, since their batches differ and some are empty.
    support.train(wrapped, optimizer, range(6), accumulate=2)
    assert any(fused) == (support.place()[1] > 1)
    return support.values(model)


def came_from_kernels(output):
    """DDP may pass the output through a function of its own."""
    earlier = [node.name() for node, _ in output.grad_fn.next_functions if node is not None]
    return is_fused(output) or "FusedBackward" in earlier


@pytest.mark.parametrize(
    ("name", "order"),
    [
        ("AdagradW", ["distribute", "fuse"]),
        ("exact", ["fuse", "distribute"]),
        ("AdagradW", ["fuse", "ddp"]),
    ],
)
def test_training_matches_one_unfused_process(on_ranks, name, order):
    results = on_ranks(2, trained, name, order)
    support.assert_all_close(results, trained(name, order))
    support.assert_identical(results)
