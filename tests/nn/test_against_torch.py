"""Outputs and gradients of the two drop-in modules, against torch's and against a formula."""

import inspect

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rowmill as rm
from tests.reference import close, pool, seeded

pytestmark = pytest.mark.usefixtures("path")

ROWS = 7
shared_options = st.fixed_dictionaries(
    {
        "padding_idx": st.sampled_from([None, 0, 3, -1]),
        "max_norm": st.sampled_from([None, 1.5]),
        "norm_type": st.sampled_from([2.0, 1.0, float("inf")]),
        "scale_grad_by_freq": st.booleans(),
    }
)
seeds = st.integers(0, 2**31)
index_types = st.sampled_from([torch.int64, torch.int32])


def strided(tensor):
    """The same values, in memory that is not contiguous."""
    return torch.stack([tensor, tensor], -1)[..., 0]


@given(
    seeds,
    shared_options,
    st.sampled_from([(), (0,), (9,), (3, 4), (2, 0, 3), (2, 3, 2)]),
    index_types,
    st.booleans(),
    st.booleans(),
)
def test_embedding_agrees_with_torch(seed, options, shape, dtype, sparse, gaps):
    generator = seeded(seed)
    weight = torch.randn(ROWS, 6, generator=generator)
    ids = torch.randint(ROWS, shape, generator=generator, dtype=dtype)
    upstream = torch.randn(*shape, 6, generator=generator)
    theirs = torch.nn.Embedding.from_pretrained(weight.clone(), freeze=False, **options)
    ours = rm.Embedding.from_pretrained(weight.clone(), freeze=False, sparse=sparse, **options)

    expected, actual = theirs(ids), ours(strided(ids) if gaps else ids)
    close(actual, expected)
    expected.backward(upstream)
    actual.backward(strided(upstream) if gaps else upstream)
    close(ours.weight.grad, theirs.weight.grad)
    close(ours.weight, theirs.weight)
    assert ours.weight.grad.is_sparse == sparse


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@given(seeds, shared_options, index_types, st.sampled_from(["open", "closed", "2-D"]), st.data())
def test_bag_agrees_with_torch_and_the_formula(mode, seed, options, dtype, form, data):
    sparse, weighted, gaps = (data.draw(st.booleans()) for _ in range(3))
    generator = seeded(seed)
    weight = torch.randn(ROWS, 6, generator=generator)
    lengths = torch.full((5,), 3) if form == "2-D" else torch.randint(4, (5,), generator=generator)
    closed = torch.cat([torch.zeros(1), lengths.cumsum(0)]).to(dtype)
    ids = torch.randint(ROWS, (int(closed[-1]),), generator=generator, dtype=dtype)
    factors = torch.randn(len(ids), generator=generator).requires_grad_() if weighted else None
    upstream = torch.randn(5, 6, generator=generator)
    arguments = [ids, {"open": closed[:-1], "closed": closed, "2-D": None}[form], factors]
    if form == "2-D":
        arguments = [a if a is None else a.view(5, 3) for a in arguments]
    options = options | {"mode": mode, "include_last_offset": form == "closed", "freeze": False}

    ours = rm.EmbeddingBag.from_pretrained(weight.clone(), sparse=sparse, **options)
    actual = ours(*(strided(a) if gaps and a is not None else a for a in arguments))
    wanted = [ours.weight] + [factors] * weighted
    gradients = torch.autograd.grad(actual, wanted, upstream)

    exact = ours.weight.detach().double().requires_grad_()
    expected = pool(exact, ids, closed, mode, ours.padding_idx, factors)
    by_formula = torch.autograd.grad(
        expected, [exact, *wanted[1:]], upstream, materialize_grads=True
    )
    if options["scale_grad_by_freq"]:
        by_formula[0].div_(ids.bincount(minlength=ROWS).clamp(min=1)[:, None])
    close(actual, expected)
    for found, right in zip(gradients, by_formula, strict=True):
        close(found, right)

    # Torch refuses sample weights outside sums, and its frequency scaling miscounts.
    if not options["scale_grad_by_freq"] and (mode == "sum" or not weighted):
        theirs = torch.nn.EmbeddingBag.from_pretrained(weight.clone(), **options)
        expected = theirs(*arguments)
        close(actual, expected)
        close(ours.weight, theirs.weight)
        close(gradients[0], torch.autograd.grad(expected, theirs.weight, upstream)[0])


@pytest.mark.parametrize("width", [1, 2, 6, 16, 50, 300, 513, 1171])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_any_width_and_dtype(width, dtype):
    generator = seeded(width)
    weight = torch.randn(ROWS, width, generator=generator).to(dtype)
    ids, offsets = torch.randint(ROWS, (11,), generator=generator), torch.tensor([0, 4, 4, 5, 11])
    upstream = torch.randn(4, width, generator=generator).to(dtype)
    bag = rm.EmbeddingBag.from_pretrained(weight, freeze=False, sparse=True)
    exact = weight.double().requires_grad_()

    actual, expected = bag(ids, offsets[:-1]), pool(exact, ids, offsets, "mean")
    actual.backward(upstream)
    expected.backward(upstream.double())
    tolerance = max(torch.finfo(dtype).eps, 1e-6)
    assert actual.dtype == bag.weight.grad.dtype == dtype
    close(actual, expected, tolerance)
    close(bag.weight.grad, exact.grad, tolerance)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_gradcheck(mode):
    bag = rm.EmbeddingBag(5, 3, mode=mode, padding_idx=1, dtype=torch.float64)
    ids, offsets = torch.tensor([0, 1, 2, 2, 4, 3]), torch.tensor([0, 3, 3])
    weight = torch.randn(5, 3, generator=seeded(), dtype=torch.float64, requires_grad=True)
    factors = torch.rand(6, generator=seeded(1), dtype=torch.float64, requires_grad=True)

    def function(weight, factors):
        return torch.func.functional_call(bag, {"weight": weight}, (ids, offsets, factors))

    assert torch.autograd.gradcheck(function, (weight, factors))
    assert torch.autograd.gradgradcheck(function, (weight, factors))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_second_derivatives_in_float32(mode):
    weight = torch.randn(5, 3, generator=seeded())
    ids, offsets = torch.tensor([0, 1, 2, 2, 4, 3]), torch.tensor([0, 3, 3, 6])
    options = {"freeze": False, "mode": mode, "padding_idx": 1, "include_last_offset": True}
    bag = rm.EmbeddingBag.from_pretrained(weight.clone(), **options)
    exact = weight.double().requires_grad_()
    factors = torch.rand(6, generator=seeded(1), requires_grad=True)

    def penalty_gradients(out, weight):
        first = torch.autograd.grad(out.pow(3).sum(), [weight, factors], create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), [weight, factors])

    actual = penalty_gradients(bag(ids, offsets, factors), bag.weight)
    expected = penalty_gradients(pool(exact, ids, offsets, mode, 1, factors), exact)
    for found, right in zip(actual, expected, strict=True):
        close(found, right, 1e-4)


@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
def test_arguments_initial_values_and_state_dict_are_torchs(name):
    ours, theirs = getattr(rm, name), getattr(torch.nn, name)
    assert inspect.signature(ours) == inspect.signature(theirs)
    assert inspect.signature(ours.from_pretrained).parameters.keys() == (
        inspect.signature(theirs.from_pretrained).parameters.keys()
    )
    modules = []
    for kind in (ours, theirs):
        torch.manual_seed(3)
        modules.append(kind(9, 4, padding_idx=-2))
    assert isinstance(modules[0], theirs)
    assert repr(modules[0]) == repr(modules[1])
    torch.testing.assert_close(modules[0].state_dict(), modules[1].state_dict(), rtol=0, atol=0)


def test_from_pretrained_shares_memory_unless_it_is_read_only():
    array = np.arange(12, dtype=np.float32).reshape(3, 4)
    assert rm.Embedding.from_pretrained(array).weight.data_ptr() == array.ctypes.data
    assert not rm.Embedding.from_pretrained(array).weight.requires_grad
    array.flags.writeable = False
    copied = rm.Embedding.from_pretrained(array, freeze=False)
    assert copied.weight.data_ptr() != array.ctypes.data
    close(rm.Embedding.from_pretrained(array[::-1])(torch.tensor([0])), [[8, 9, 10, 11]])


@pytest.mark.parametrize("view", [lambda w: w[:, 2:7], lambda w: w[::2, :5], lambda w: w[:5].t()])
def test_a_strided_weight_is_read_and_trained_in_place(view):
    memory = torch.randn(12, 9, generator=seeded())
    expected = memory.clone()
    bag = rm.EmbeddingBag.from_pretrained(view(memory), freeze=False, sparse=True, mode="sum")
    optimizer = rm.optim.SGD(bag.parameters(), lr=1.0)
    out = bag(torch.tensor([[1, 4]]))
    close(out[0], view(expected)[[1, 4]].sum(0))
    out.sum().backward()
    optimizer.step()
    view(expected)[[1, 4]] -= 1
    close(memory, expected)


def test_nested_ids():
    weight = torch.randn(5, 3, generator=seeded())
    ids, offsets = torch.tensor([0, 1, 2, 4]), torch.tensor([0, 1, 4])
    nested = torch.nested.nested_tensor_from_jagged(ids, offsets)
    close(rm.EmbeddingBag.from_pretrained(weight)(nested), pool(weight, ids, offsets, "mean"))


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_embedding_of_nested_ids_is_nested(layout):
    parts = [torch.tensor([0, 1, 1]), torch.tensor([4])]
    nested = torch.nested.nested_tensor(parts, layout=layout)
    ours = rm.Embedding(5, 6, sparse=True)
    theirs = torch.nn.Embedding.from_pretrained(ours.weight.detach(), freeze=False)
    actual = ours(nested)
    for found, right in zip(actual.unbind(), theirs(nested).unbind(), strict=True):
        close(found, right)
    assert layout is torch.strided or actual.shape == theirs(nested).shape
    torch.nested.to_padded_tensor(actual, 0).square().sum().backward()
    theirs(torch.cat(parts)).square().sum().backward()
    close(ours.weight.grad, theirs.weight.grad)


@pytest.mark.parametrize("row", [[2**40 + 1, -3], [True, False], [1 + 2j, -1j]])
def test_an_embedding_of_other_numbers_is_exact_and_a_bag_is_refused(row):
    weight, ids = torch.tensor([row, row[::-1]]), torch.tensor([[1, 0]])
    table, bag = rm.Embedding.from_pretrained(weight), rm.EmbeddingBag(2, 2)
    torch.testing.assert_close(table(ids), weight[ids], rtol=0, atol=0)
    bag.weight = table.weight
    with pytest.raises(TypeError, match="need floats"):
        bag(ids)
