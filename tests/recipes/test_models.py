"""The stock models against their formulas, written the slow way."""

import itertools

import pytest
import torch

from rowmill.recipes.models import DCN, DLRM, DeepFM, Field, Linear
from rowmill.recipes.models.dlrm import PairwiseDots

FIELDS = [Field("a", 5, 16), Field("b", 7, 16), Field("c", 9, 16)]


@pytest.fixture
def batch():
    torch.manual_seed(0)
    return torch.randn(6, 2), torch.randint(5, (6, 3))


def vectors_of(model, ids):
    with torch.no_grad():
        weights = [model.tables.weight(field.name).normal_() for field in FIELDS]
        return [weight[column] for weight, column in zip(weights, ids.T, strict=True)]


def test_deepfm(batch):
    model = DeepFM(FIELDS, 2, 4)
    vectors = vectors_of(model, batch[1])
    inputs = torch.cat([*vectors, batch[0]], 1)
    pairs = sum(a * b for a, b in itertools.combinations(vectors, 2))
    expected = model.linear(inputs) + pairs @ model.pairs.weight.T + model.deep(inputs)
    torch.testing.assert_close(model(*batch), expected)


def test_dcn(batch):
    model = DCN(FIELDS, 2, 4)
    x = x0 = torch.cat([*vectors_of(model, batch[1]), batch[0]], 1)
    for v, u in model.crosses:
        x = x + x0 * (x @ (u.weight @ v.weight).T + u.bias)
    torch.testing.assert_close(model(*batch), model.output(torch.cat([x, model.deep(x0)], 1)))


def test_dlrm(batch):
    model = DLRM(FIELDS, 2, 4)
    vectors = [model.bottom(batch[0]), *vectors_of(model, batch[1])]
    dots = [(vectors[i] * vectors[j]).sum(1, True) for i in range(4) for j in range(i)]
    expected = model.top(torch.cat([vectors[0], *dots], 1))
    with torch.inference_mode():
        torch.testing.assert_close(model(*batch), expected)
    torch.testing.assert_close(model(*batch), expected)


@pytest.mark.parametrize("count", [2, 5])
def test_the_gradient_of_the_pairwise_dots(count):
    vectors = torch.randn(3, count, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(PairwiseDots(count), vectors)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pairwise_dots_equal_plain_indexing(dtype):
    # Small whole numbers are exact in every precision.
    ours, plain = torch.randint(-2, 3, (9, 27, 16)).to(dtype).expand(2, -1, -1, -1).clone()
    gradient = torch.randint(-2, 3, (9, 351)).to(dtype)
    rows, columns = torch.tril_indices(27, 27, -1)
    outputs = (
        PairwiseDots(27)(ours.requires_grad_()),
        (plain.requires_grad_() @ plain.mT)[:, rows, columns],
    )
    assert torch.equal(*outputs)
    assert torch.equal(*torch.autograd.grad(outputs, (ours, plain), (gradient, gradient)))


@pytest.mark.parametrize("kind", [DeepFM, DCN, DLRM, Linear])
def test_mixed_widths_and_dropout_on_text_alone(kind, batch):
    numbers, ids = batch
    model = kind([*FIELDS[:2], Field("words", 9, 64, text=True)], 2, 1)
    flat = (ids.T.flatten(), torch.arange(19), torch.ones(18))
    torch.testing.assert_close(model.eval()(numbers, *flat), model(numbers, ids))
    assert not torch.equal(model.train()(numbers, *flat), model(numbers, *flat))
    with torch.no_grad():
        model.tables.weight("words").zero_()
    assert torch.equal(model(numbers, *flat), model(numbers, *flat))
