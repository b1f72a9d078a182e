"""Lookups in quantised tables equal lookups in the tables that the codes stand for."""

import numpy as np
import pytest
import torch

import rowmill as rm
from tests.reference import bag_of, close, pool, pool_tables, random_bags, seeded

every_precision = pytest.mark.parametrize("bits", [8, 4, 2])


def decode(packed, width, bits):
    """Torch's packed layout, read bit by bit."""
    rows, end = packed.numpy(), (width * bits + 7) // 8
    kind = np.dtype("<f4" if bits == 8 else "<f2")
    scale, bias = rows[:, end : end + 2 * kind.itemsize].copy().view(kind).astype(float).T
    digits = np.unpackbits(rows[:, :end], axis=1, bitorder="little")[:, : width * bits]
    codes = digits.reshape(len(rows), width, bits) @ 2 ** np.arange(bits)
    return torch.from_numpy(scale[:, None] * codes + bias[:, None])


@every_precision
@pytest.mark.parametrize("width", [1, 16, 31, 300, 659])
def test_any_width(width, bits, path):
    weight = torch.randn(20, width, generator=seeded())
    bag = rm.quantize(bag_of(weight, include_last_offset=True), bits)
    decoded = decode(bag.weight, width, bits)
    step = (weight.amax(1, keepdim=True) - weight.amin(1, keepdim=True)) / (2**bits - 1)
    assert ((decoded - weight).abs() <= step / 2 + 0.005).all()
    ids, offsets = random_bags({"only": rm.Table(20, width)}, 12, seeded())
    close(bag(ids, offsets), pool(decoded, ids, offsets, "sum"))


@every_precision
@pytest.mark.parametrize("weighted", [False, True])
def test_every_pooling_mode(bits, weighted, path):
    specs = {
        "sum": rm.Table(9, 19, features=["x", "y"]),
        "mean": rm.Table(4, 19, pooling="mean", padding_idx=1),
        "max": rm.Table(30, 19, pooling="max"),
    }
    tables, generator = rm.quantize(rm.Tables(specs), bits), seeded()
    decoded = {name: decode(tables.weight(name), 19, bits) for name in specs}
    ids, offsets = random_bags(specs, 8, generator)
    weights = torch.randn(len(ids), generator=generator) if weighted else None
    close(tables(ids, offsets, weights), pool_tables(specs, decoded, ids, offsets, weights))


@every_precision
def test_rows_go_to_and_from_torch(bits, path):
    name = {8: "byte", 4: "4bit", 2: "2bit"}[bits]
    weight, ids = torch.randn(20, 16, generator=seeded()), torch.tensor([[3, 19], [0, 3]])
    theirs = getattr(torch.ops.quantized, f"embedding_bag_{name}_prepack")(weight)
    unpacked = getattr(torch.ops.quantized, f"embedding_bag_{name}_unpack")(theirs)
    ours = rm.quantize(torch.nn.Embedding.from_pretrained(weight), bits)
    assert torch.equal(ours.weight, theirs)
    close(ours(ids), unpacked[ids])
    close(rm.EmbeddingBag.from_packed(theirs, bits, mode="mean")(ids), unpacked[ids].mean(1))


@every_precision
def test_a_mean_of_ones_is_one(bits, path):
    bag = rm.quantize(bag_of(torch.ones(2, 16), "mean"), bits)
    assert (bag(torch.tensor([[0, 1]])) == 1).all()


def test_the_original_is_left_alone():
    model = torch.nn.Sequential(torch.nn.Embedding(7, 16), torch.nn.Linear(16, 7))
    model[1].weight = model[0].weight
    before = model[0].weight.detach().clone()
    served = rm.quantize(model)
    close(served(torch.arange(7)), model(torch.arange(7)), 0.1)
    served[1].weight.zero_()
    assert type(model[0]) is torch.nn.Embedding
    assert model[0].weight.requires_grad
    assert torch.equal(model[0].weight, before)


def test_what_cannot_be_done_is_refused():
    bag, ids = rm.quantize(bag_of(torch.ones(2, 16))), torch.tensor([[2]])
    for error, message, attempt in [
        (IndexError, "2", lambda: bag(ids)),
        (RuntimeError, "cannot be trained", lambda: bag.train()(ids - 1)),
        (TypeError, "cannot be trained", lambda: rm.optim.SGD(bag.parameters())),
        (ValueError, "already quantised", lambda: rm.quantize(bag)),
        (ValueError, "bits must be", lambda: rm.quantize(bag_of([[1.0]]), 3)),
        (ValueError, "no embedding table", lambda: rm.quantize(torch.nn.Linear(2, 2))),
        (ValueError, "row 1 .* holds nan", lambda: rm.quantize(bag_of([[1.0], [torch.nan]]))),
        (ValueError, "cannot represent", lambda: rm.quantize(bag_of([[1e6]]), 4)),
        (ValueError, "is not 4-bit rows", lambda: rm.Embedding.from_packed(bag.weight, 4, 16)),
    ]:
        with pytest.raises(error, match=message):
            attempt()
