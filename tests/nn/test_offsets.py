"""Bad offsets are caught by code written for torch, and by code written for release 0.1."""

import pickle

import pytest
import torch

import rowmill as rm

IDS, GOOD = torch.tensor([1, 2, 3]), torch.tensor([0, 1, 3])


def tables(**options):
    return rm.Tables({"a": rm.Table(5, 2, **options), "b": rm.Table(5, 2)})


CALLS = {
    "bag": lambda offsets: rm.EmbeddingBag(5, 2, include_last_offset=True)(IDS, offsets),
    "tables": lambda offsets: tables()(IDS, offsets),
    "keys": lambda offsets: tables(keys=rm.Keys())(IDS, offsets),
    "dict": lambda offsets: tables()({"a": (IDS, GOOD), "b": (IDS, offsets)}),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "offsets", [[1, 2, 3], [0, 4, 3], [0, 1, 2], [0], [], [[0, 1, 3]]], ids=str
)
def test_the_error_is_a_value_error_and_a_runtime_error(path, call, offsets):
    with pytest.raises(ValueError, match="offsets") as caught:
        CALLS[call](torch.tensor(offsets, dtype=torch.int64))
    copied = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copied, RuntimeError)
    assert (type(copied), str(copied)) == (caught.type, str(caught.value))
