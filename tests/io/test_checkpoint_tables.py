"""Checkpoints of rowmill's own modules and optimizers."""

import copy
import sys
import tracemalloc

import pytest
import torch
from torch import nn

import rowmill as rm
from rowmill.ops.state.table import pending_decay, stored_rows
from tests.io.support import frozen, mapped_share, written_by

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
OPTIMIZERS = [name for name in rm.optim.__all__ if name != "RowOptimizer"]
EXACT = {"lr": 0.05, "weight_decay": 0.3, "decay": "exact"}
OPTIONS = {
    "SGD": {"momentum": 0.9},
    "AdamW": {"rowwise": True, "row_bias_correction": True},
    "CounterAdagrad": {"lr_mode": "increase", "max_counter_every": 2},
}


class Model(nn.Module):
    """Two tables in one stack, a bag, a dense layer and extra state."""

    def __init__(self, seed, rows=(40, 300), order="ab", freeze="", dtype=torch.float32):
        super().__init__()
        torch.manual_seed(seed)
        sizes = dict(zip("ab", rows, strict=True))
        tables = {name: rm.Table(sizes[name], 8, freeze=name in freeze) for name in order}
        self.tables = rm.Tables(tables, dtype=dtype)
        self.bag = rm.EmbeddingBag(200, 8, mode="sum", sparse=True, dtype=dtype)
        self.head = nn.Linear(8, 1)
        self.seed = seed

    def forward(self, ids, with_bag=True):
        out = self.tables.split(self.tables({"a": ids[:, 0], "b": ids[:, 1]}).float())
        return self.head(out["a"] * out["b"] + (self.bag(ids).float() if with_bag else 0))

    def get_extra_state(self):
        return self.seed

    def set_extra_state(self, state):
        if state is None:
            raise ValueError("no seed")
        self.seed = state


EVERY_ID = torch.arange(40).repeat(2, 1).T.contiguous()


def build(seed, name="AdagradW", options=EXACT, **model_options):
    model = Model(seed, **model_options)
    return model, getattr(rm.optim, name)(model.parameters(), **options)


def train(model, optimizer, steps):
    for step in steps:
        ids = torch.randint(40, (5, 2), generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        model(ids, with_bag=step % 3 != 2).sub(1).square().mean().backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.9


def trained(folder, **options):
    model, optimizer = build(0, **options)
    train(model, optimizer, range(5))
    rm.save(folder, model, optimizer)
    return model, optimizer


def cases():
    for name in OPTIMIZERS:
        yield pytest.param(name, OPTIONS.get(name, {}), id=name)
        try:
            getattr(rm.optim, name)([nn.Parameter(torch.ones(1))], **EXACT)
        except (TypeError, ValueError):
            continue
        yield pytest.param(name, OPTIONS.get(name, {}) | EXACT, id=f"{name}-exact")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("name", "options"), list(cases()))
def test_resumed_training_gives_the_bits_of_unbroken_training(tmp_path, name, options, dtype):
    unbroken, saving = (build(0, name, options, dtype=dtype) for _ in range(2))
    train(*unbroken, range(9))
    resumed = []
    for steps in (range(3), range(3, 4), range(4, 5)):
        train(*saving, steps)
        rm.save(tmp_path, *saving, incremental=True)
        resumed.append((build(1, name, {}, dtype=dtype), steps.stop))
        rm.load(tmp_path, *resumed[-1][0], mmap=steps.start == 3)
    assert len(list(tmp_path.glob("data-*"))) == 3
    for pair, step in [*resumed, (saving, 5)]:
        train(*pair, range(step, 9))
        assert frozen(pair) == frozen(unbroken)
    rm.load(tmp_path, *saving)
    train(*saving, range(5, 9))
    assert frozen(saving) == frozen(unbroken)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("mmap", [False, True])
def test_pending_decay_is_served_without_an_optimizer(tmp_path, mmap, device):
    model, _ = trained(tmp_path)
    assert pending_decay(model.bag.weight).product < 0.95
    with torch.device(device):
        served = Model(1)
    with torch.inference_mode():
        rm.load(tmp_path, served, mmap=mmap)
        assert torch.equal(served(EVERY_ID), model(EVERY_ID))
    if mmap and sys.platform == "linux":
        for weight in (served.bag.weight, served.tables.stacks[0].weight):
            assert mapped_share(stored_rows(weight), tmp_path) == 1
            assert mapped_share(pending_decay(weight).stamps, tmp_path) == 1
    assert frozen(served) == frozen(model)


def test_resuming_on_the_meta_device(tmp_path):
    first = trained(tmp_path)
    with torch.device("meta"):
        second = build(1)
    rm.load(tmp_path, *second)
    for pair in (first, second):
        train(*pair, range(5, 8))
    assert frozen(first) == frozen(second)


def test_torchs_own_module_gets_decayed_values(tmp_path):
    model, _ = trained(tmp_path)
    plain = Model(1)
    plain.bag = nn.EmbeddingBag(200, 8)
    with pytest.raises(ValueError, match=r"bag\.weight has exact decay pending"):
        rm.load(tmp_path, plain, mmap=True)
    rm.load(tmp_path, plain)
    assert torch.equal(plain.bag.weight, model.state_dict()["bag.weight"])


def test_a_failed_load_leaves_decay_pending(tmp_path):
    model = Model(1)
    model.seed = None
    rm.save(tmp_path / "bad", model)
    pair = trained(tmp_path / "good")
    before = frozen(pair)
    with pytest.raises(ValueError, match="no seed"):
        rm.load(tmp_path / "bad", pair[0])
    assert frozen(pair) == before


@pytest.mark.parametrize("change", [{"order": "ba"}, {"rows": (47, 310)}, {"freeze": "b"}])
def test_state_and_decay_follow_each_table_into_another_stack(tmp_path, change):
    first, second = trained(tmp_path), build(1, **change)
    train(*second, range(20, 28))
    rm.load(tmp_path, *second, grow="rows" in change)
    assert torch.equal(second[0](EVERY_ID), first[0](EVERY_ID))
    for pair in (first, second):
        train(*pair, range(5, 6 if "freeze" in change else 9))
    assert torch.equal(
        *(model.state_dict()["tables.a.weight"][:40] for model, _ in (first, second))
    )


def test_new_rows_keep_their_values_and_start_afresh(tmp_path):
    trained(tmp_path)
    model, optimizer = build(1, rows=(47, 300))
    model(torch.tensor([[45, 0]])).backward()
    optimizer.step()
    optimizer.settle()
    new_rows = model.tables.weight("a")[40:].clone()
    rm.load(tmp_path, model, optimizer, grow=True)
    assert torch.equal(model.state_dict()["tables.a.weight"][40:], new_rows)
    state = optimizer.state[model.tables.stacks[0].weight]
    assert state["sum"][:40].any()
    assert not any(value[40:47].any() for value in filter(torch.is_tensor, state.values()))


def test_a_table_that_is_no_longer_frozen_joins_the_stack(tmp_path):
    model, _ = trained(tmp_path, freeze="a")
    thawed, optimizer = build(1)
    rm.load(tmp_path, thawed, optimizer)
    assert frozen(thawed) == frozen(model)
    state = optimizer.state[thawed.tables.stacks[0].weight]
    assert (state["iter"], state["sum"][:40].any(), state["sum"][40:].any()) == (5, False, True)


def test_tables_of_different_ages_can_share_decay_but_not_a_clock(tmp_path):
    model, optimizer = build(0, freeze="a")
    train(model, optimizer, range(3))
    model.requires_grad_()
    train(model, optimizer, range(3, 6))
    rm.save(tmp_path, model, optimizer)
    with pytest.raises(ValueError, match="different step counts"):
        rm.load(tmp_path, *build(1))
    for mmap in (False, True):
        rm.load(tmp_path, joined := Model(1), mmap=mmap)
        torch.testing.assert_close(joined(EVERY_ID), model(EVERY_ID), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", ["AdagradW", "AdamW"])
def test_one_percent_of_rows_costs_under_three_percent(tmp_path, name):
    tables = rm.Tables({key: rm.Table(20_000, 8) for key in "ab"})
    optimizer = getattr(rm.optim, name)(tables.parameters(), **EXACT)
    written = []
    for first in range(3):
        optimizer.zero_grad()
        tables(torch.arange(first, 20_000, 100).repeat(2, 1).T.contiguous()).sum().backward()
        optimizer.step()
        written.append(written_by(tmp_path, tables, optimizer, incremental=True))
    assert max(written[1:]) < 0.03 * written[0]


def test_no_copy_of_a_table_or_its_state_is_made(tmp_path):
    tables = rm.Tables({key: rm.Table(500_000, 8) for key in "ab"})
    optimizer = rm.optim.AdagradW(tables.parameters(), **EXACT)
    tables(EVERY_ID).sum().backward()
    optimizer.step()
    [state] = optimizer.state.values()
    addresses = {
        field: value.data_ptr() for field, value in state.items() if torch.is_tensor(value)
    }
    tracemalloc.start()
    try:
        with torch.profiler.profile(profile_memory=True) as profile:
            rm.save(tmp_path, tables, optimizer)
            rm.save(tmp_path, tables, optimizer, incremental=True)
            rm.load(tmp_path, tables, optimizer)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    stamps = 8 * 1_000_000  # They replace the old ones, which are dropped first.
    assert sum(max(0, event.self_cpu_memory_usage) for event in profile.events()) < stamps + 1e5
    assert peak < 6e6
    [state] = optimizer.state.values()
    assert addresses == {
        field: value.data_ptr() for field, value in state.items() if torch.is_tensor(value)
    }


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("bits", [8, 4])
def test_quantised_models(tmp_path, bits, mmap):
    small = rm.quantize(Model(0), bits)
    rm.save(tmp_path, small)
    with pytest.raises(ValueError, match=r"load it into rm\.quantize"):
        rm.load(tmp_path, Model(1))
    rm.load(tmp_path, served := rm.quantize(Model(1), bits), mmap=mmap)
    assert torch.equal(served(EVERY_ID), small(EVERY_ID))
    assert torch.equal(copy.deepcopy(served)(EVERY_ID), small(EVERY_ID))
    if mmap and sys.platform == "linux":
        assert mapped_share(served.tables.stacks[0].weight, tmp_path) == 1


def test_a_subclass_keeps_what_it_adds_to_its_state_dict(tmp_path):
    class Noted(rm.optim.SGD):
        def state_dict(self):
            return super().state_dict() | {"note": self.note}

        def load_state_dict(self, state_dict):
            super().load_state_dict(state_dict)
            self.note = state_dict["note"]

    model = Model(0)
    first, second = Noted(model.parameters()), Noted(model.parameters())
    first.note = "kept"
    rm.save(tmp_path, model, first)
    rm.load(tmp_path, model, second)
    assert second.note == "kept"


def test_a_scheduler_and_odd_parameters_resume(tmp_path):
    def start(seed):
        torch.manual_seed(seed)
        model = nn.ParameterList(
            torch.randn(shape) for shape in [(), (1,), (5,), (2, 3, 4), (0, 2)]
        )
        optimizer = rm.optim.Lamb(model.named_parameters())
        return model, optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10)

    def run(model, optimizer, scheduler):
        for _ in range(3):
            optimizer.zero_grad()
            sum(param.square().sum() for param in model).backward()
            optimizer.step()
            scheduler.step()

    first, second = start(0), start(1)
    run(*first)
    rm.save(tmp_path, *first[:2], extra=first[2].state_dict())
    second[2].load_state_dict(rm.load(tmp_path, *second[:2]))
    run(*first)
    run(*second)
    assert frozen(first[:2]) == frozen(second[:2])


def test_a_stack_that_was_saved_in_another_order_is_copied_with_a_warning(tmp_path):
    rm.save(tmp_path, model := Model(0, rows=(3001, 5000)))
    with pytest.warns(UserWarning, match="some rows were copied"):
        rm.load(tmp_path, other := Model(1, rows=(3001, 5000), order="ba"), mmap=True)
    assert frozen(other) == frozen(model)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_stack_stays_mapped_when_an_increment_rewrites_one_table(tmp_path):
    model = Model(0, rows=(30_001, 50_000))
    rm.save(tmp_path, model)
    model.tables.weight("b").detach().add_(1)
    rm.save(tmp_path, model, incremental=True)
    rm.load(tmp_path, other := Model(1, rows=(30_001, 50_000)), mmap=True)
    assert frozen(other) == frozen(model)
    assert len(list(tmp_path.glob("data-*"))) == 2
    assert mapped_share(other.tables.stacks[0].weight, tmp_path) > 0.99
