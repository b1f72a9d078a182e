import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rowmill.ops.recurrence import running_mean


def by_formula(values, rates, offsets):
    means = []
    for start, end in itertools.pairwise(offsets):
        mean = 0
        for step in range(start, end):
            means.append(
                mean := (1 - rates[step].double()) * mean + rates[step] * values[step].double()
            )
    return torch.stack(means)


@given(
    lengths=st.lists(st.integers(0, 9), min_size=1, max_size=6).filter(any),
    width=st.sampled_from([1, 16, 37]),
)
def test_means_and_gradients_follow_the_formula(path, lengths, width):
    torch.manual_seed(0)
    offsets = [0, *itertools.accumulate(lengths)]
    leaves = [draw(width, sum(lengths), requires_grad=True) for draw in (torch.randn, torch.rand)]
    values, rates = (leaf.t() for leaf in leaves)
    found = running_mean(values, rates, torch.tensor(offsets))
    expected, upstream = by_formula(values, rates, offsets).float(), torch.randn_like(found)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(own, leaves, upstream) for own in (found, expected))
    )


@pytest.mark.parametrize("offsets", [[], [1, 3], [0, 2], [0, 4, 3]])
def test_offsets_that_do_not_cut_the_steps_are_refused(offsets):
    with pytest.raises(ValueError, match="rising from 0 to 3"):
        running_mean(torch.ones(3, 2), torch.ones(3, 2), torch.tensor(offsets))
