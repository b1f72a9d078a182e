"""Lookups that other libraries get wrong, each with its right value."""

import numpy as np
import pytest
import torch

import rowmill as rm
from tests.reference import bag_of, close

pytestmark = pytest.mark.usefixtures("path")

W = [[2.0], [4.0], [12.0]]
MODES = ["sum", "mean", "max"]
tensor = torch.tensor


def tables_of(values, **options):
    values = torch.as_tensor(values)
    return rm.Tables({name: rm.Table(*values.shape, weight=values, **options) for name in "ab"})


@pytest.mark.parametrize("bad", [3, -1, 2**32, -(2**63)])
@pytest.mark.parametrize("max_norm", [None, 1.0])
@pytest.mark.parametrize("mode", [None, *MODES])
def test_a_bad_id_is_named_and_changes_nothing(mode, max_norm, bad):
    if mode is None:
        module = rm.Embedding.from_pretrained(tensor(W), freeze=False, max_norm=max_norm)
    else:
        module = bag_of(W, mode, max_norm=max_norm)
    ids = tensor([0, 1, bad])
    with pytest.raises(IndexError, match=rf"id {bad} at position 2 .*'Embedding\w*\(3, 1\)'"):
        module(ids, *[tensor([0, 1])] * bool(mode))
    assert ids.tolist() == [0, 1, bad]
    assert module.weight.tolist() == W


def test_the_position_of_a_bad_id_is_in_the_callers_shape():
    ids = torch.zeros(2, 3, 4, dtype=torch.int64)
    ids[1, 0, 2] = 3
    with pytest.raises(IndexError, match=r"position \[1, 0, 2\]"):
        rm.Embedding(3, 1)(ids)
    with pytest.raises(IndexError, match=r"position \[0, 2\]"):
        rm.EmbeddingBag(3, 1)(ids[1])


def test_an_id_cannot_reach_the_next_table_of_a_stack():
    with pytest.raises(IndexError, match=r"id 3 at position \[1, 0\] is outside table 'a'"):
        tables_of(W)(tensor([[0, 0], [3, 0]]))
    with pytest.raises(IndexError, match="id -1 at position 2 is outside table 'b'"):
        tables_of(W)(tensor([0, 0, -1]), tensor([0, 1, 3]))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("ids", "offsets", "closed"),
    [
        ([0, 1, 2], [0, 2, 1], False),
        ([0], [], False),
        ([0], [], True),
        ([0, 1, 2], [0, 2], True),
        ([0, 1, 2], [1, 2], False),
        ([0, 1, 2], [0, 4], False),
        ([0, 1, 2], [0, -1, 3], True),
        ([], [0, 1], False),
    ],
)
def test_bad_offsets(mode, ids, offsets, closed):
    bag = bag_of(W, mode, include_last_offset=closed)
    with pytest.raises(ValueError, match="offsets"):
        bag(tensor(ids, dtype=torch.int64), tensor(offsets, dtype=torch.int64))


def test_include_last_offset_loses_no_bag_of_2d_ids():
    close(bag_of(W, include_last_offset=True)(tensor([[0, 1], [1, 2]])), [[6], [16]])


@pytest.mark.parametrize("sparse", [False, True])
def test_frequency_scaling_counts_each_row(sparse):
    bag = bag_of(W, sparse=sparse, scale_grad_by_freq=True)
    bag(tensor([[0, 0, 0, 0, 2]])).sum().backward()
    close(bag.weight.grad, [[1], [0], [1]])


def test_a_weighted_mean_divides_by_the_length_both_ways():
    bag, factors = bag_of(W, "mean"), tensor([[1.0, 3.0]], requires_grad=True)
    out = bag(tensor([[0, 2]]), per_sample_weights=factors)
    out.sum().backward()
    close(out, [[19]])
    close(bag.weight.grad, [[0.5], [0], [1.5]])
    close(factors.grad, [[1, 6]])


@pytest.mark.parametrize("width", [1, 6, 50])
def test_widths_that_are_no_multiple_of_four(width):
    tables = tables_of(tensor(W).repeat(1, width))
    optimizer = rm.optim.SGD(tables.parameters(), lr=1.0)
    out = tables(tensor([[0, 2]]))
    out.sum().backward()
    optimizer.step()
    close(out, [[2] * width + [12] * width])
    close(tables.weight("b"), [[2] * width, [4] * width, [11] * width])


@pytest.mark.parametrize("when", ["before backward", "before step"])
@pytest.mark.parametrize("kind", [rm.optim.SGD, torch.optim.SGD])
def test_refilled_buffers_do_not_change_what_is_trained(kind, when):
    bag = bag_of(W)
    optimizer = kind(bag.parameters(), lr=1.0)
    arrays = [np.array([0, 2]), np.array([0, 1]), np.float32([1, 2]), np.float32([[1], [3]])]
    *given, upstream = map(torch.from_numpy, arrays)
    out = bag(*given)
    for array in arrays[:3] * (when == "before backward"):
        array.fill(10**6)
    out.backward(upstream)
    for array in arrays:
        array.fill(10**6)
    optimizer.step()
    close(bag.weight, [[1], [4], [6]])


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_a_quantised_mean_is_a_mean(bits):
    bag = rm.quantize(bag_of(torch.ones(2, 4), "mean"), bits)
    close(bag(tensor([[0, 1]])), torch.ones(1, 4))


@pytest.mark.parametrize("kind", [rm.optim.SGD, torch.optim.SGD])
@pytest.mark.parametrize("micro_batches", [[[1, 1]], [[1], [1]]])
def test_clipping_sums_a_repeated_row_first(kind, micro_batches):
    bag = bag_of(W)
    optimizer = kind(bag.parameters(), lr=1.0)
    for ids in micro_batches:
        bag(tensor([ids])).sum().backward()
    close(torch.nn.utils.clip_grad_norm_(bag.parameters(), 1.0), 2)
    close(bag.weight.grad, [[0], [1], [0]])
    optimizer.step()
    close(bag.weight, [[2], [3], [12]])


def test_sparse_ids_are_refused_after_expanded_ones_of_their_shape():
    bag, ids = bag_of(W), tensor([1]).expand(2)
    close(bag(ids, tensor([0])), [[8]])
    with pytest.raises(TypeError, match="ids must be a dense tensor"):
        bag(ids.to_sparse(), tensor([0]))
