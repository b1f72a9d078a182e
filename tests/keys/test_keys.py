import copy
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import rowmill as rm
from tests.keys.support import (
    assert_unchanged,
    column,
    first_values,
    held,
    keyed,
    peek,
    snapshot,
    step,
)

close = torch.testing.assert_close

OPTIMIZERS = {
    "AdagradW": lambda p: rm.optim.AdagradW(p, lr=0.1, weight_decay=0.5),
    "exact decay": lambda p: rm.optim.AdagradW(p, lr=0.1, weight_decay=0.5, decay="exact"),
    "AdamW": lambda p: rm.optim.AdamW(p, lr=0.1),
    "torch Adagrad": lambda p: torch.optim.Adagrad(p, lr=0.1, initial_accumulator_value=0.5),
    "torch SparseAdam": lambda p: torch.optim.SparseAdam(list(p), lr=0.1),
    "torch SGD": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9),
}


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_lru_drops_20_and_30_starts_afresh(make, closure):
    results = []
    for rows in (2, 3):
        tables = keyed(rows)
        optimizer = make(tables.parameters())
        for key in (10, 20, 10, 30):

            def forward_and_backward(tables=tables, key=key):
                tables.zero_grad()
                tables(column(key)).sum().backward()

            if closure:
                optimizer.step(forward_and_backward)
            else:
                forward_and_backward()
                optimizer.step()
        assert set(held(tables)) == ({10, 30} if rows == 2 else {10, 20, 30})
        results.append(peek(tables, 10, 30))
    close(*results)


def test_an_unknown_optimizer_with_state_by_row_is_refused():
    class Custom(torch.optim.Optimizer):
        def step(self):
            for param in self.param_groups[0]["params"]:
                self.state[param]["scale"] = torch.ones_like(param)

    tables = keyed()
    optimizer = Custom(tables.parameters(), {})
    step(tables, optimizer, 1)
    with pytest.raises(TypeError, match="Custom keeps 'scale'"):
        step(tables, optimizer, 2)


def test_initial_values_follow_key_and_seed_alone():
    keys = torch.randint(-(2**62), 2**62, (4000,)).tolist()
    values = first_values(*keys, dim=10, std=0.5)
    close(first_values(*keys[::-1], dim=10, std=0.5).flip(0), values, rtol=0, atol=0)
    assert abs(values.mean()) < 0.01
    assert abs(values.std() - 0.5) < 0.01
    neighbours = first_values(*range(4000), dim=10)
    columns = torch.cat([neighbours, neighbours.roll(1, 0), first_values(*range(4000), seed=8)], 1)
    assert (columns.T.corrcoef() - torch.eye(23)).abs().max() < 0.07


def test_the_default_seed_follows_torch_and_differs_between_tables():
    def build(seed):
        torch.manual_seed(seed)
        return rm.Tables({n: rm.Table(2, 3, keys=rm.Keys()) for n in "ab"})(torch.tensor([[5, 5]]))

    assert torch.equal(build(0), build(0))
    assert not torch.equal(build(0), build(1))
    assert not torch.equal(*build(0).split(3, 1))


def test_evaluation_and_freezing_change_nothing(path):
    tables = keyed(min_count=2)
    tables(column(1, 1, 2))
    before = snapshot(tables)
    with torch.inference_mode():
        tables(column(2, 3))
    outs = [peek(tables, 1, 2), tables.eval()(column(1, 2))]
    outs.append(tables.train().requires_grad_(False)(column(1, 2)))
    for out in outs:
        close(out, torch.cat([first_values(1), torch.zeros(1, 3)]))
    assert_unchanged(tables, before)


def test_a_row_stays_from_its_lookup_to_the_step():
    tables = keyed(2)
    optimizer = rm.optim.SGD(tables.parameters(), lr=1.0)
    out = tables(column(1, 2))
    with pytest.raises(RuntimeError, match="only 0 of its 2 rows have no gradient pending"):
        tables(column(3))
    out.sum().backward()
    with pytest.raises(RuntimeError, match="too small"):
        tables(column(3))
    optimizer.step()
    tables(column(3, 4))  # before zero_grad, and with a graph that is dropped
    optimizer.zero_grad(set_to_none=False)
    tables(column(5, 6)).sum().backward()
    optimizer.zero_grad(set_to_none=False)  # the gradient is thrown away
    close(step(tables, optimizer, 7, 8) - 1, peek(tables, 7, 8))


def test_a_graph_that_outlives_a_step_keeps_its_rows():
    tables = keyed(2)
    optimizer = rm.optim.SGD(tables.parameters(), lr=1.0)
    early = tables(column(1))
    step(tables, optimizer, 2)
    with pytest.raises(RuntimeError, match="too small"):
        tables(column(3, 4))
    early.sum().backward()
    optimizer.step()
    close(peek(tables, 1), first_values(1) - 1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_counts_once(reentrant):
    results = []
    for wrap in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=reentrant)):
        tables = keyed(3, min_count=2)
        optimizer = rm.optim.SGD(tables.parameters(), lr=0.1)
        scale = torch.ones(1, requires_grad=True)
        for key in range(0, 12, 4):

            def twice(scale, tables=tables, key=key):  # the second lookup admits key + 1
                first = tables(column(key, key, key + 1)) * scale
                return first.square().sum() + tables(column(key + 1, key + 2)).square().sum()

            wrap(twice, scale).backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append((dict(tables.state_dict()), scale.grad))
    close(*results)


@pytest.mark.parametrize("pooling", ["sum", "mean", "max"])
def test_bags_skip_padding_and_count_waiting_keys_as_zeros(path, pooling):
    tables = keyed(min_count=2, table={"pooling": pooling, "padding_idx": -1})
    ids = torch.tensor([-2, -1, 9, -2, -1], dtype=torch.int32)
    out = tables({"t": (ids, torch.tensor([0, 4, 5]))})
    factor = {"sum": 2, "mean": 2 / 3, "max": 1}[pooling]
    close(out, torch.cat([first_values(-2) * factor, torch.zeros(1, 3)]))
    assert (held(tables), held(tables, "t.waiting")) == ({-2: 2}, {9: 1})


@pytest.mark.parametrize(
    ("batch", "error", "message"),
    [
        (([[10**12, -1]],), IndexError, r"id -1 at position \[0, 1\] is outside table 'fixed'"),
        (([-5, 6, 1, 3], [0, 1, 2, 3, 4]), IndexError, "id 3 at position 3"),
        (([5, 6, 1, 1], [0, 3, 2, 3, 4]), ValueError, r"offsets\[2\] is 2"),
        (([5, 6, 1, 1], [0, 1, 9, 3, 4]), ValueError, r"offsets\[2\] is 9"),
        (([[1.0, 1.0]],), TypeError, "int32 or int64"),
    ],
)
@pytest.mark.parametrize("training", [True, False])
def test_bad_input_admits_nothing(batch, error, message, training):
    tables = rm.Tables({"t": rm.Table(4, 2, keys=rm.Keys()), "fixed": rm.Table(3, 2)})
    before = snapshot(tables)
    with pytest.raises(error, match=message):
        tables.train(training)(*map(torch.tensor, batch))
    assert_unchanged(tables, before)


def test_a_weight_that_was_replaced_by_a_shorter_one_is_not_written_past_its_end():
    tables = rm.Tables({"t": rm.Table(50, 4, keys=rm.Keys())})
    next(tables.parameters()).data = torch.zeros(2, 4)
    with pytest.raises(IndexError, match="row 8 of a tensor that has 2 rows"):
        tables(torch.arange(9)[:, None])


def test_the_callers_keys_are_not_written():
    ids = torch.tensor([10**15, 3])
    keyed()(ids, torch.tensor([0, 2]))
    assert ids.tolist() == [10**15, 3]


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: rm.Keys(0), ValueError),
        (lambda: rm.Keys(1.5), TypeError),
        (lambda: rm.Keys(evict="fifo"), ValueError),
        (lambda: rm.Keys(std=float("nan")), ValueError),
        (lambda: rm.Keys(max_waiting=5), ValueError),
        (lambda: rm.Table(2, 2, keys=True), TypeError),
        (lambda: rm.Table(2, 2, keys=rm.Keys(), weight=torch.ones(2, 2)), ValueError),
        (lambda: keyed().share_memory()(column(1)), RuntimeError),
        (lambda: torch.export.export(keyed().eval(), (column(1),)), RuntimeError),
    ],
)
def test_refusals(make, error):
    with pytest.raises(error, match=r"must|keys"):
        make()


def through_state_dict(tables, optimizer, folder):
    other = keyed(3, min_count=2, max_waiting=3, seed=1)
    other(column(5, 5, 6))
    twin = rm.optim.AdagradW(other.parameters(), decay="exact")
    other.load_state_dict(tables.state_dict())
    twin.load_state_dict(optimizer.state_dict())
    return other, twin


def through_checkpoint(tables, optimizer, folder):
    rm.save(folder, tables, optimizer, incremental=True)
    with torch.device("meta"):
        other = keyed(3, min_count=2, max_waiting=3, seed=1)
    rm.load(folder, other)
    twin = rm.optim.AdagradW(other.parameters(), decay="exact")
    rm.load(folder, other, twin)
    return other, twin


@pytest.mark.parametrize(
    "carry",
    [
        through_state_dict,
        through_checkpoint,
        lambda tables, optimizer, _: pickle.loads(pickle.dumps((tables, optimizer))),
    ],
)
def test_training_goes_on_unchanged_after_a_break(path, carry, tmp_path):
    results = []
    for breaks in (False, True):
        tables = keyed(3, min_count=2, max_waiting=3)
        optimizer = rm.optim.AdagradW(tables.parameters(), decay="exact")
        torch.manual_seed(0)
        for number, keys in enumerate(torch.randint(7, (20, 3)).tolist()):
            step(tables, optimizer, *keys)
            if breaks and number % 4 == 1:
                tables, optimizer = carry(tables, optimizer, tmp_path)
        results.append(dict(tables.state_dict()))
    close(*results)


def test_increments_drop_and_add_keys_and_need_each_other(tmp_path):
    tables = keyed(300)
    optimizer = rm.optim.SGD(tables.parameters(), lr=0.1)
    files = []
    for keys in ([-5], range(299)), [[1000]], [[1001]]:
        for batch in keys:
            step(tables, optimizer, *batch)
        rm.save(tmp_path, tables, incremental=True)
        files += set(tmp_path.glob("data-*")) - set(files)
    assert files[2].stat().st_size < files[0].stat().st_size / 4
    for mmap in (False, True):
        other = keyed(300)
        rm.load(tmp_path, other, mmap=mmap)
        assert set(held(other)) == {*range(1, 299), 1000, 1001}
        close(peek(other, -5, 0, 1, 1001), peek(tables, -5, 0, 1, 1001))
    files[1].unlink()
    with pytest.raises(FileNotFoundError, match=files[1].name):
        rm.load(tmp_path, keyed(300))


def test_a_table_with_keys_cannot_grow(tmp_path):
    small, large = keyed(2), keyed(3)
    small(column(1, 2))
    rm.save(tmp_path, small)
    large(column(7, 8, 1))
    with pytest.raises(ValueError, match="raw keys cannot grow"):
        rm.load(tmp_path, large, grow=True)
    assert held(large) == {7: 1, 8: 1, 1: 1}


def test_weights_without_their_keys_are_refused():
    tables = keyed()
    with pytest.raises(RuntimeError, match="load both or neither"):
        tables.load_state_dict({"t.weight": torch.ones(4, 3)}, strict=False)
    assert not tables.weight("t").any()


def test_version_1_of_the_stored_map():
    tables = keyed(2, min_count=2, max_waiting=2, seed=0)
    state = {
        "t.weight": torch.tensor([[0.0, 0, 0], [1, 2, 3]]),
        "t.keys": torch.tensor([[0, 0, 0], [-9, 4, 17]]),
        "t.waiting": torch.tensor([[5, 1, 8], [6, 1, 7]]),
        "t.seed": torch.tensor([7]),
    }
    tables.load_state_dict(state)
    close(
        tables(column(-9, 5, 0)),
        torch.tensor([[1, 2, 3], [0.426528, 1.05593, -0.769846], [0, 0, 0]]),
    )
    assert tables.state_dict()["t.keys"].tolist() == [[5, 2, 18], [-9, 5, 18]]
    assert tables.state_dict()["t.waiting"].tolist() == [[5, 0, 8], [0, 1, 9]]


def test_quantising_precompiling_and_copying_keep_the_map(path):
    tables = keyed(8, dim=16)
    values = tables(column(10**18, -4)).detach()
    for served in (rm.quantize(tables), copy.deepcopy(tables).bfloat16().eval()):
        rm.precompile(served)
        before = snapshot(served)
        out = served(column(10**18, -4, 0)).float()
        close(out, torch.cat([values, torch.zeros(1, 16)]), atol=0.02, rtol=0)
        assert_unchanged(served, before)
    tables(column(0))
    assert 0 not in held(served)


def test_reset_and_to_empty_start_without_keys():
    with torch.device("meta"):
        tables = keyed()
    tables.to_empty(device="cpu")
    close(tables(column(3)), first_values(3))
    tables.reset_parameters()
    assert held(tables) == {}


def test_torch_compile_trains_through_the_map():
    tables = keyed()
    out = torch.compile(lambda ids: tables(ids) * 2, backend="eager")(column(10**12))
    close(out, first_values(10**12) * 2)
    assert out.requires_grad


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_fault_at_any_position_admits_nothing(path, dtype):
    tables = rm.Tables({"t": rm.Table(40, 2, keys=rm.Keys()), "fixed": rm.Table(30, 2)})
    ids, offsets = torch.arange(-19, 19, dtype=dtype), torch.arange(39, dtype=dtype)
    for at in range(39):
        with pytest.raises(ValueError, match="offsets"):
            tables(ids, offsets + 2 * (offsets == at))
        if 19 <= at < 38:
            with pytest.raises(IndexError, match=f"at position {at}"):
                tables(ids.masked_fill(offsets[:-1] == at, [30, -1][at % 2]), offsets)
    assert not held(tables)
    assert len(tables(ids, offsets)) == len(held(tables)) == 19
