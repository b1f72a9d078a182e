import pytest
import torch

import rowmill as rm
from tests.reference import bag_of, close

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int8, torch.bool, torch.complex64]


def test_any_mix_of_tensors_in_one_call():
    tensors = [torch.ones(shape, dtype=dtype) for dtype in DTYPES for shape in [(), (0,), (2, 3)]]
    tensors += [torch.ones(3, requires_grad=True), torch.ones(1).expand(4), torch.ones(2, 3).t()]
    sparse, meta = torch.ones(2, 2).to_sparse(1), torch.ones(2, device="meta")
    versions = [tensor._version for tensor in (*tensors, sparse)]
    rm.reset_arrays(iter([meta, sparse, *tensors]))
    assert not any(tensor.any() for tensor in tensors)
    assert sparse._nnz() == 0
    assert all(t._version > v for t, v in zip((*tensors, sparse), versions, strict=True))


def test_a_view_clears_only_its_own_elements():
    whole = torch.ones(3, 4)
    rm.reset_arrays([whole[0, 1:3], whole[1:, ::3]])
    close(whole, [[1, 0, 0, 1], [0, 1, 1, 0], [0, 1, 1, 0]])
    rm.reset_arrays(whole[0])
    assert whole.sum() == 4


def test_autograd_notices_a_cleared_tensor_that_it_saved():
    x = torch.ones(2, requires_grad=True)
    y = x.exp()
    rm.reset_arrays([y])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_nothing_to_clear_and_things_that_are_no_tensors():
    rm.reset_arrays([])
    rm.zero_grad(torch.nn.Linear(1, 1))
    kept = torch.ones(2)
    with pytest.raises(TypeError, match="item 1 must be a tensor, not NoneType"):
        rm.reset_arrays([kept, None])
    assert kept.all()


@pytest.mark.parametrize(
    "clear",
    [
        lambda model, _: rm.zero_grad(model),
        lambda model, _: rm.zero_grad(model.parameters()),
        lambda model, _: [rm.zero_grad(param) for param in model.parameters()],
        lambda model, _: rm.reset_arrays(param.grad for param in model.parameters()),
        lambda model, _: model.zero_grad(set_to_none=False),
        lambda _, optimizer: optimizer.zero_grad(set_to_none=False),
    ],
)
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_dense_sparse_and_deferred_gradients_keep_their_buffers(path, clear, create_graph):
    model = torch.nn.ModuleList(bag_of(torch.ones(3, 1), sparse=s) for s in (True, True, False))
    optimizer = rm.optim.SGD(model.parameters(), lr=0.1)
    model.append(bag_of(torch.ones(3, 1)))  # not the optimizer's, so its gradient is COO

    def backward(row, **options):
        sum(bag(torch.tensor([[row]])).square().sum() for bag in model).backward(**options)

    backward(0, create_graph=create_graph)
    optimizer.add_param_group({"params": [model[3].weight]})
    gradients = [bag.weight.grad for bag in model]
    versions = [gradient._version for gradient in gradients]
    clear(model, optimizer)
    for bag, gradient, version in zip(model, gradients, versions, strict=True):
        assert bag.weight.grad is gradient
        assert gradient._version > version
        close(gradient, torch.zeros(3, 1))
    backward(1)
    optimizer.step()
    for bag in model:
        close(bag.weight, [[1], [0.8], [1]])
