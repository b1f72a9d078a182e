"""A checkpoint of format version 1 must load for good. Never write the fixture again.

It holds two steps of row-wise Adagrad with gradients of 1, the second saved incrementally. Row 0
and then row 3 of "a" (all ones at first) were trained, and twice row 0 of "b" (all twos).
"""

import collections
import math
from pathlib import Path

import pytest
import torch

import rowmill as rm

FIXTURE = Path(__file__).parent / "checkpoint-v1"


@pytest.mark.parametrize("mmap", [False, True])
def test_version_1_loads(mmap):
    tables = rm.Tables({"a": rm.Table(200, 2), "b": rm.Table(2, 2)})
    optimizer = rm.optim.RowwiseAdagrad(tables.parameters())
    extra = rm.load(FIXTURE, tables, optimizer, mmap=mmap)

    lr, kept = 0.5, 0.75
    expected = torch.tensor([kept**2] * 200 + [2 * kept**2] * 2)
    expected[[0, 3, 200]] -= torch.tensor([kept * lr, lr, kept * lr + lr / math.sqrt(2)])
    weights = torch.cat(list(tables.state_dict().values()))
    torch.testing.assert_close(weights, expected[:, None].expand(-1, 2))
    [group], [state] = optimizer.param_groups, optimizer.state.values()
    assert (group["lr"], group["decay"], state["iter"]) == (lr, "exact", 2)
    assert state["sum"][[0, 1, 3, 200]].tolist() == [1, 0, 1, 2]

    assert extra.pop("array").tolist() == [0, 1]
    assert torch.equal(extra.pop("sparse").to_dense(), torch.eye(2))
    assert extra == {
        "tuple": (1, {2}),
        "dict": {1: b"x"},
        "counter": collections.Counter(a=1),
        "float": math.inf,
        "dtype": torch.bfloat16,
    }
