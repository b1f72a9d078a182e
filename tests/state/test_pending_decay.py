"""Who sees a table's true values under exact decay, and what keeps a step to the touched rows."""

import threading

import numpy as np
import pytest
import torch
from torch.nn import Parameter
from torch.utils.dlpack import to_dlpack as export_capsule

import rowmill as rm
from rowmill.ops import internals
from rowmill.ops.state.table import pending_decay
from tests.reference import close

FIRST = torch.tensor([0])


def table(values=None, **options):
    values = torch.ones(8, 4) if values is None else values
    module = rm.Embedding.from_pretrained(values, freeze=False, sparse=True)
    options = {"lr": 0.1, "weight_decay": 0.5, "decay": "exact"} | options
    return module, rm.optim.SGD(module.parameters(), **options)


def idle(module, optimizer, steps=1):
    for _ in range(steps):
        (0 * module(FIRST)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def test_an_ordinary_loop_leaves_decay_pending(path, tmp_path):
    source = torch.ones(8, 4)
    module, optimizer = table(source)
    kept = module.state_dict()
    for _ in range(3):
        loss = (0 * module(FIRST)).sum()
        torch.autograd.grad(loss, [module.weight], retain_graph=True)
        loss.backward(inputs=[module.weight])
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()
        module.zero_grad()
        assert (len(module.weight), module.weight.numel(), module.weight.device.type) == (
            8,
            32,
            "cpu",
        )
        rm.save(tmp_path, module, optimizer)
        rm.quantize(module)
        optimizer.state_dict()
    assert pending_decay(module.weight).stored[1:].eq(1).all()
    close(source, torch.full((8, 4), 0.95**3))
    assert (type(module.weight), type(source), type(kept["weight"])) == (
        Parameter,
        torch.Tensor,
        torch.Tensor,
    )
    assert vars(module.weight) == {}


@pytest.mark.parametrize(
    "read",
    [
        lambda w: Parameter(w),
        lambda w: torch.cat([torch.empty(0, 4), w]),
        lambda w: torch.from_dlpack(w.detach()),
        lambda w: torch.tensor(w.tolist()),
        lambda w: torch.zeros(8, 4).copy_(w),
        lambda w: torch.nn.utils.parameters_to_vector([w]).view(8, 4),
        lambda w: torch.nn.functional.linear(torch.eye(4), weight=w).T,
        lambda w: torch._foreach_mul([w], 1.0)[0],
        lambda w: torch.compile(lambda x: x * 1, backend="eager")(w),
    ],
)
def test_any_reader_gets_the_true_values(read):
    module, optimizer = table()
    idle(module, optimizer, 2)
    close(read(module.weight), torch.full((8, 4), 0.95**2))


def test_torch_func_gets_the_true_values():
    module, optimizer = table()
    idle(module, optimizer, 2)

    def loss(params):
        return torch.func.functional_call(module, params, FIRST + 3).square().sum() / 2

    close(torch.func.grad(loss)(dict(module.named_parameters()))["weight"][3], [0.95**2] * 4)


def assigned_as_data(weight):
    other = torch.empty(0)
    other.data = weight
    return other


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("source", ["weight", "entry", "handle"])
@pytest.mark.parametrize(
    "read",
    [
        torch.tensor,
        torch.Tensor,
        assigned_as_data,
        lambda w: torch.from_dlpack(export_capsule(w)),
        lambda w: torch.as_tensor(w, dtype=torch.float64),
        lambda w: torch.jit.trace(torch.neg, torch.ones(8, 4))(w).neg(),
    ],
)
def test_native_code_gets_the_true_values(read, source):
    tables = rm.Tables({name: rm.Table(8, 4, weight=torch.ones(8, 4)) for name in "ab"})
    optimizer = rm.optim.SGD(tables.parameters(), lr=0.1, weight_decay=0.5, decay="exact")
    entry = tables.state_dict()["b.weight"]
    optimizer.step()
    given = {"weight": next(tables.parameters()), "entry": entry, "handle": tables.b.weight}
    optimizer.step()
    assert pending_decay(given["weight"]) is not None
    close(read(given[source])[:8], torch.full((8, 4), 0.95**2))
    assert not any(map(internals.has_spare_key, given.values()))


@pytest.mark.parametrize("source", ["weight", "entry"])
def test_a_tensor_that_was_shared_through_dlpack_follows_further_steps(source):
    module, optimizer = table()
    if source == "weight":
        shared = torch.from_dlpack(export_capsule(module.weight))
    else:
        shared = np.from_dlpack(module.state_dict()["weight"])
    idle(module, optimizer, 3)
    assert shared[5].tolist() == pytest.approx([0.95**3] * 4)


def test_an_alias_that_cannot_be_guarded_is_kept_up_to_date_with_one_warning():
    module, optimizer = table(torch.ones(1 << 18, 4))
    array = module.weight.detach().numpy()
    with pytest.warns(UserWarning, match="writes every row") as caught:
        idle(module, optimizer, 3)
    assert len(caught) == 1
    np.testing.assert_allclose(array[5], 0.95**3, rtol=1e-6)
    del array
    idle(module, optimizer)
    assert pending_decay(module.weight) is not None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_frequent_reading_loses_no_decay_in_16_bits(path, dtype):
    module, optimizer = table(torch.ones(100, 16, dtype=dtype), weight_decay=0.002, seed=0)
    for _ in range(100):
        idle(module, optimizer)
        mean = module.weight.float().mean()
    close(mean, 0.9998**100, 2e-3)


def test_a_checkpoint_settles_to_the_same_bits_as_its_source(tmp_path):
    module, optimizer = table(torch.randn(100, 16).bfloat16(), seed=3)
    idle(module, optimizer, 3)
    rm.save(tmp_path, module)
    for mmap in (False, True):
        rm.load(tmp_path, served := rm.Embedding(100, 16, dtype=torch.bfloat16), mmap=mmap)
        assert torch.equal(served.weight, module.weight)


def test_lookups_are_right_while_another_thread_settles():
    module, optimizer = table(torch.ones(200_000, 16))
    ids, worst = torch.arange(0, 200_000, 50), 0.0
    for step in range(1, 9):
        idle(module, optimizer)
        (reader := threading.Thread(target=lambda: module.weight[0])).start()
        while True:
            worst = max(worst, float((module(ids).detach() - 0.95**step).abs().max()))
            if not reader.is_alive():
                break
    assert worst < 1e-6


@pytest.mark.parametrize("name", ["Adagrad", "AdagradW", "AdamW", "CounterAdagrad"])
def test_processes_that_share_an_optimizer_train_as_one(name):
    def build():
        module = rm.Embedding.from_pretrained(torch.ones(3, 2), freeze=False, sparse=True)
        return module, getattr(rm.optim, name)(module.parameters(), lr=0.1)

    def train(module, optimizer, row):
        for _ in range(2):
            module(FIRST + row).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    alone, shared = build(), build()
    shared[0].share_memory()
    shared[1].share_memory()
    for row in (0, 1, 0):
        train(*alone, row)
        worker = torch.multiprocessing.get_context("fork").Process(
            target=train, args=(*shared, row)
        )
        worker.start()
        worker.join()
    assert torch.equal(alone[0].weight, shared[0].weight)
    torch.testing.assert_close(alone[1].state_dict()["state"], shared[1].state_dict()["state"])


def test_a_schedule_that_ends_a_rounding_error_below_zero_goes_on():
    module, optimizer = table()
    group = optimizer.param_groups[0]
    group.update(initial_lr=0.1, lr=-1e-18)
    optimizer.load_state_dict(optimizer.state_dict())
    module(FIRST).sum().backward()
    optimizer.step()
    assert module.weight.eq(1).all()
    optimizer.param_groups[0]["lr"] = -0.01
    with pytest.raises(ValueError, match="lr must be"):
        optimizer.step()


def test_a_table_can_be_resized_while_decay_is_pending():
    module, optimizer = table()
    idle(module, optimizer)
    module.weight.data = torch.cat([module.weight.data, torch.ones(1, 4)])
    idle(module, optimizer)
    close(module(torch.tensor([7, 8]))[:, 0], [0.95**2, 0.95])


def test_compiled_training_leaves_decay_pending():
    module, optimizer = table()
    torch.compiler.reset()
    idle(torch.compile(module, backend="aot_eager"), optimizer, 4)
    assert pending_decay(module.weight).stored[1:].eq(1).all()


@pytest.mark.filterwarnings("ignore")
def test_a_traced_module_follows_further_training():
    module, optimizer = table()
    idle(module, optimizer)
    traced = torch.jit.trace(module, FIRST)
    idle(module, optimizer)
    close(traced(FIRST + 5), [[0.95**2] * 4])
