"""A quantised table's weight is bytes: it can be moved about, and never taken for numbers."""

import io

import pytest
import torch

import rowmill as rm
from tests.reference import close

VALUES = torch.arange(48.0).view(6, 8) / 10
PACKED = torch.ops.quantized.embedding_bag_byte_prepack(VALUES)


@pytest.fixture(params=["module", "handle"])
def weight(request):
    if request.param == "module":
        return rm.quantize(torch.nn.Embedding.from_pretrained(VALUES)).weight
    return rm.quantize(rm.Tables({n: rm.Table(6, 8, weight=VALUES) for n in "ab"})).b.weight


@pytest.mark.parametrize(
    "read",
    [
        lambda w: w.float(),
        lambda w: w @ w.T,
        lambda w: 0.5 * w[torch.tensor([1, 2])],
        lambda w: (torch.cat([w, w])[0] * w[1]).sum(),
        lambda w: w.detach().clone().long().sum(1),
        lambda w: torch.empty(6, 16).copy_(w),
        lambda w: torch.cat([torch.ones(1, 16), w.data]),
        lambda w: torch.nn.functional.embedding(torch.tensor([0]), w) + 1,
    ],
)
def test_arithmetic_on_whole_rows_is_refused(weight, read):
    with pytest.raises(RuntimeError, match="packed bytes"):
        read(weight)


def test_rows_can_be_moved_saved_and_unpacked(weight):
    torch.save(weight, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=True), PACKED)
    assert (weight.numpy().tobytes(), weight.nbytes) == (PACKED.numpy().tobytes(), 96)
    torch.testing.assert_close(weight, PACKED)
    scale, bias = weight[:, 8:].contiguous().view(torch.float32).chunk(2, 1)
    close(weight[:, :8].float() * scale + bias, VALUES, 0.01)
    close(torch.ops.quantized.embedding_bag_byte_unpack(weight), VALUES, 0.01)
    joined = rm.Embedding.from_packed(torch.cat([weight[4:], weight[:1]]), 8)
    close(joined(torch.arange(3)), VALUES[[4, 5, 0]], 0.01)


def test_a_packed_weight_can_be_tied_and_replaced():
    first, second = (rm.Embedding.from_packed(rows, 8) for rows in (PACKED.clone(), PACKED.clone()))
    second.weight = first.weight
    assert first.weight is second.weight
    first.weight.data = PACKED.flip(0)
    close(second(torch.tensor([0])), VALUES[5:], 0.01)


@pytest.mark.parametrize("converts_first", [False, True])
@pytest.mark.parametrize("table", [torch.nn.EmbeddingBag(6, 8), rm.Tables({"a": rm.Table(6, 8)})])
def test_a_quantised_bf16_model_runs(table, converts_first):
    model, ids = torch.nn.Sequential(table, torch.nn.Linear(8, 1)).float(), torch.arange(6)[:, None]
    expected = model(ids)
    served = rm.quantize(model.bfloat16()) if converts_first else rm.quantize(model).bfloat16()
    close(served(ids).float(), expected, 0.05)
    assert served.float()(ids).dtype == torch.float32
