import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rowmill as rm
from tests.reference import close, seeded

pytestmark = pytest.mark.usefixtures("path")

EVERYTHING = {"return_index": True, "return_inverse": True, "return_counts": True}
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
FLOATS = [0.0, -0.0, 1.5, -2.0, 3.0, np.inf, -np.inf, np.nan, -np.nan]


def check(array, dim=None, x=None):
    x = torch.from_numpy(array) if x is None else x
    before = x.clone()
    if array.dtype == np.float16:  # NumPy sorts slices with NaN first in this type alone
        array = array.astype(np.float32)
    expected = np.unique(array, axis=dim, **EVERYTHING)
    for found, right in zip(rm.unique(x, dim=dim, **EVERYTHING), expected, strict=True):
        np.testing.assert_array_equal(found.numpy(), right)
        assert found.shape == right.shape
        assert found.dtype == (x.dtype if right is expected[0] else torch.int64)

    values, firsts, inverse, counts = expected
    order = np.argsort(firsts)
    expected = values.take(order, dim), firsts[order], np.argsort(order)[inverse], counts[order]
    for found, right in zip(
        rm.unique(x, dim=dim, sorted=False, **EVERYTHING), expected, strict=True
    ):
        np.testing.assert_array_equal(found.numpy(), right)
    assert x.numpy().tobytes() == before.numpy().tobytes()


@pytest.mark.parametrize("dtype", [*INTEGERS, "bool", "float16", "float32", "float64"])
@given(st.integers(0, 2**31), st.lists(st.integers(0, 6), max_size=3), st.data())
def test_agrees_with_numpy(dtype, seed, shape, data):
    rng = np.random.default_rng(seed)
    if dtype in INTEGERS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        pools = [[0, 1, 31, 32, 100], [low, low + 1], [high - 40, high], [low, 0, 1, high]]
        pool = data.draw(st.sampled_from(pools))
    else:
        pool = FLOATS[: data.draw(st.integers(1, len(FLOATS)))]
    array = np.asarray(rng.choice(np.array(pool, dtype), shape))
    dim = data.draw(st.sampled_from([None, *range(-len(shape), len(shape))]))
    x = torch.from_numpy(np.stack([array, array], -1))[..., 0]
    check(array, dim, x if data.draw(st.booleans()) else None)


@pytest.mark.parametrize("spread", [1, 37, 0x2545F4914F6CDD1D])
@pytest.mark.parametrize("threads", [1, 3])
def test_many_ids_near_or_far_apart(spread, threads, set_threads):
    set_threads(threads)
    rng = np.random.default_rng(0)
    check((np.minimum(rng.zipf(1.1, 90_001), 70_000) - 5) * spread)


def test_slices_too_wide_for_one_key():
    array = np.random.default_rng(0).integers(-1000, 1000, (30, 40))
    array[:, :20] = array[0, :20]
    check(array[np.arange(50) % 30], dim=0)


def test_bfloat16_and_only_what_is_asked_for():
    x = torch.tensor([5, 2, 5], dtype=torch.bfloat16)
    assert torch.equal(rm.unique(x), x[[1, 0]])
    assert [part.tolist() for part in rm.unique(x, return_counts=True)] == [[2, 5], [1, 2]]


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [0, 0, 0]), ({"grad": "first"}, [10, 1, 0]), ({"grad": "mean"}, [5, 1, 5])],
)
def test_the_three_gradients(options, expected):
    x = torch.tensor([5.0, 2.0, 5.0], requires_grad=True)
    values, *extras = rm.unique(x, **EVERYTHING, **options)
    for extra in extras:
        extra.zero_()  # they are the caller's
    values.backward(torch.tensor([1.0, 10.0]))
    close(x.grad, expected)


@pytest.mark.parametrize("dim", [None, 0, 1])
@pytest.mark.parametrize("grad", ["first", "mean"])
@pytest.mark.parametrize("ascending", [True, False])
def test_gradcheck_where_duplicates_move_together(dim, grad, ascending):
    source = torch.randn(3, 2, generator=seeded(), dtype=torch.float64, requires_grad=True)

    def function(source):
        return rm.unique(source[[2, 0, 2, 1]][:, [1, 1, 0]], dim=dim, grad=grad, sorted=ascending)

    assert torch.autograd.gradcheck(function, source)
    assert torch.autograd.gradgradcheck(function, source)


def test_inside_a_compiled_function():
    function = torch.compile(lambda x: rm.unique(x + 1) * 2, backend="eager")
    assert function(torch.tensor([3, 1, 3])).tolist() == [4, 8]


@pytest.mark.parametrize(
    ("x", "options", "error", "words"),
    [
        ([1, 2], {}, TypeError, "not list"),
        (torch.ones(2, dtype=torch.complex64), {}, TypeError, "complex64"),
        (torch.ones(2).to_sparse(), {}, TypeError, "sparse_coo"),
        (torch.ones(2, device="meta"), {}, ValueError, "no values"),
        (torch.ones(2), {"dim": 1}, ValueError, "dim 1"),
        (torch.ones(2), {"grad": "sum"}, ValueError, "'sum'"),
    ],
)
def test_bad_arguments(x, options, error, words):
    with pytest.raises(error, match=words):
        rm.unique(x, **options)
