"""Lists of launches, which run in one native call."""

from array import array

import pytest

from rowmill.kernels.jit import launch
from rowmill.kernels.jit.code import Array, loop
from rowmill.kernels.jit.launch import address_of, kernel


@kernel
def affine(task, values, count, factor, term):
    task.fail_if(factor == 0)
    with loop(*task.share(count)) as at:
        Array(values)[at] = Array(values)[at] * factor + term


@pytest.mark.parametrize("threads", [1, 3])
def test_launches_run_in_order_and_can_run_again(threads, set_threads):
    set_threads(threads)
    values = array("q", range(100))
    bound = affine().bind(values=address_of(values), count=100, term=0)
    launches = [bound(7, factor=2), bound(1, factor=1, term=5), bound(2, factor=3)]
    assert [launch.run(b"".join(launches)) for _ in range(2)] == [0, 0]
    assert list(values) == [((x * 2 + 5) * 6 + 5) * 3 for x in range(100)]


def test_a_failure_stops_the_launches_after_it():
    values = array("q", [1])
    launches = [affine().prepare(1, address_of(values), 1, f, term=0) for f in (2, 3, 0, 5)]
    assert (launch.run(b"".join(launches)), values[0]) == (1, 6)


def test_arguments_are_checked_by_name():
    with pytest.raises(TypeError, match="no arguments"):
        affine().bind(size=1)
    with pytest.raises(TypeError, match="'term'"):
        affine().bind(values=0, count=0)(1, factor=1)
