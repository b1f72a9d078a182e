import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import rowmill as rm


def reference(queries, positives, negatives, counts, temperature, biases, weights):
    """Torch's own cross-entropy in float64, with a row of logits for each positive."""
    asking = queries.double().repeat_interleave(counts, 0)[:, None]
    offered = torch.cat([positives[:, None], negatives.expand(len(positives), -1, -1)], 1).double()
    bias = torch.cat([biases[0][:, None], biases[1].expand(len(positives), -1)], 1)
    logits = functional.cosine_similarity(asking, offered, dim=2) / temperature + bias
    first = torch.zeros(len(positives), dtype=torch.long)
    return (functional.cross_entropy(logits, first, reduction="none") * weights).mean()


@given(
    counts=st.lists(st.integers(0, 4), min_size=1, max_size=9).filter(any),
    negatives=st.sampled_from([1, 5, 16, 37]),
    width=st.sampled_from([2, 7, 16, 50]),
    temperature=st.sampled_from([0.01, 0.1, 3.0]),
)
def test_loss_and_gradients_are_cross_entropys(path, counts, negatives, width, temperature):
    torch.manual_seed(0)
    counts, sizes = torch.tensor(counts), (len(counts), sum(counts), negatives)
    leaves = [torch.randn(width, size, requires_grad=True) for size in sizes]
    vectors, before = [leaf.t() for leaf in leaves], [leaf.detach().clone() for leaf in leaves]
    biases, weights = [3 * torch.randn(size) for size in sizes[1:]], torch.rand(sizes[1])
    loss = rm.sampled_softmax(
        *vectors,
        temperature=temperature,
        offsets=functional.pad(counts.cumsum(0), (1, 0)).int(),
        positive_bias=biases[0],
        negative_bias=biases[1],
        weights=weights,
    )
    expected = reference(*vectors, counts, temperature, biases, weights)
    torch.testing.assert_close(loss, expected.float(), rtol=1e-4, atol=1e-5)
    found, wanted = (torch.autograd.grad(3 * own, leaves) for own in (loss, expected))
    torch.testing.assert_close(found, wanted, rtol=2e-3, atol=1e-4 / temperature)
    torch.testing.assert_close(leaves, before, rtol=0, atol=0)


@given(queries=st.integers(1, 9), negatives=st.sampled_from([1, 5, 37]), seed=st.integers(0, 99))
def test_excluded_negatives_are_as_if_absent(path, queries, negatives, seed):
    torch.manual_seed(seed)
    vectors = [torch.randn(size, 6, requires_grad=True) for size in (queries, queries, negatives)]
    is_listed = torch.rand(3, negatives) < torch.tensor([[0], [0.4], [1]])
    offsets, lists = (
        functional.pad(is_listed.sum(1).cumsum(0), (1, 0)),
        torch.randint(3, (queries,)),
    )
    loss = rm.sampled_softmax(*vectors, excluded=(is_listed.nonzero()[:, 1], offsets, lists))
    asking, wanted, others = (functional.normalize(own.double()) for own in vectors)
    rivals = (asking @ others.t()).masked_fill(is_listed[lists], -torch.inf)
    logits = torch.cat([(asking * wanted).sum(1, keepdim=True), rivals], 1) / 0.1
    expected = functional.cross_entropy(logits, torch.zeros(queries, dtype=torch.long))
    torch.testing.assert_close(loss, expected.float(), rtol=1e-4, atol=1e-5)
    found, right = (torch.autograd.grad(own, vectors) for own in (loss, expected))
    torch.testing.assert_close(found, right, rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize(
    "excluded",
    [([4], [0, 1], [0, 0]), ([0], [0, 2], [0, 0]), ([0], [0, 1], [0, 1]), ([0], [0, 1], [0])],
)
def test_exclusions_that_do_not_fit_are_refused(excluded):
    vectors = [torch.ones(size, 4) for size in (2, 2, 4)]
    with pytest.raises((ValueError, IndexError), match=r"excluded|lists"):
        rm.sampled_softmax(*vectors, excluded=tuple(map(torch.tensor, excluded)))


def test_other_types_learnt_biases_and_zero_vectors():
    torch.manual_seed(0)
    vectors = [torch.randn(size, 8) for size in (4, 4, 6)]
    vectors[0][0] = vectors[1][1] = vectors[2][2] = 0
    bias = torch.zeros(6, requires_grad=True)
    expected = reference(*vectors, torch.ones(4).long(), 0.1, [torch.zeros(4), bias], 1)
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.float64, 1e-9), (torch.bfloat16, 0.1)):
        loss = rm.sampled_softmax(*(own.to(dtype) for own in vectors))
        assert loss.item() == pytest.approx(expected.item(), abs=tolerance)
    loss = rm.sampled_softmax(*vectors, negative_bias=bias)
    torch.testing.assert_close(*(torch.autograd.grad(own, bias) for own in (loss, expected)))


@pytest.mark.parametrize("place", range(3))
def test_a_nan_shows_in_the_loss(path, place):
    vectors = [torch.ones(20, 20) for _ in range(3)]
    vectors[place][3, 3] = torch.nan
    assert rm.sampled_softmax(*vectors).isnan()


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ((2, 3, 4), {}, "need offsets"),
        ((2, 2, 0), {}, "none empty"),
        ((2, 3, 4), {"offsets": torch.tensor([0, 4, 3])}, "rising from 0 to 3"),
        ((2, 3, 4), {"offsets": torch.tensor([0, 1, 2])}, "rising from 0 to 3"),
        ((2, 2, 4), {"weights": torch.ones(3)}, "weights must have shape"),
        ((2, 2, 4), {"temperature": 0}, "temperature"),
    ],
)
def test_bad_input_is_refused(sizes, options, message):
    with pytest.raises(ValueError, match=message):
        rm.sampled_softmax(*(torch.ones(size, 4) for size in sizes), **options)
