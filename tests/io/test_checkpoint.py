import collections
import copy
import functools
import math
import random

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import rowmill as rm
from rowmill.io.tensorfile import DTYPES
from tests.io.support import Net, frozen, read_manifest, sizes, table, train, write_manifest

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_round_trip_keeps_objects_and_ties(tmp_path):
    model, other = Net(0), Net(1)
    train(model, torch.optim.SGD(model.parameters(), 0.1), range(2))
    weight, address = other.table.weight, other.table.weight.data_ptr()
    rm.save(tmp_path / "a" / "b", model)
    assert rm.load(str(tmp_path / "a" / "b"), other) is None
    assert frozen(other) == frozen(model)
    assert other.again.weight is weight
    assert weight.data_ptr() == address
    assert weight.untyped_storage().resizable()


def test_the_safetensors_library_reads_the_files(tmp_path):
    model = Net()
    rm.save(tmp_path, model)
    [file] = tmp_path.glob("*.safetensors")
    stored, entries = safetensors.torch.load_file(file), read_manifest(tmp_path)["model"]
    assert entries["table.weight"] == entries["again.weight"]
    for key in ("table.weight", "columns", "norm.num_batches_tracked"):
        assert torch.equal(stored[entries[key]["$tensor"]], model.state_dict()[key])


TORCH_OPTIMIZERS = {
    "SGD": {"lr": 0.1, "momentum": 0.9},
    "Adagrad": {"initial_accumulator_value": 0.1},
    "AdamW": {"amsgrad": True},
    "Adam": {"lr": torch.tensor(0.01)},
    **{name: {} for name in ("NAdam", "RMSprop", "Adafactor", "ASGD", "Rprop")},
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", TORCH_OPTIMIZERS)
def test_torch_optimizers_resume_to_the_bit(tmp_path, name, dtype):
    def build(seed):
        model = Net(seed).to(dtype)
        groups = [{"params": model.table.parameters()}, {"params": model.head.parameters()}]
        return model, getattr(torch.optim, name)(groups, **TORCH_OPTIMIZERS[name])

    model, optimizer = build(0)
    for steps in (range(3), range(3, 5)):
        train(model, optimizer, steps)
        optimizer.param_groups[1]["lr"] = 0.003
        rm.save(tmp_path, model, optimizer, incremental=True)
    resumed = build(1)
    rm.load(tmp_path, *resumed)
    for pair in ((model, optimizer), resumed):
        train(*pair, range(5, 8))
    assert frozen(resumed) == frozen((model, optimizer))


@pytest.mark.parametrize(
    "make",
    [
        lambda params: torch.optim.SGD(params, 0.1, momentum=0.9),
        lambda params: torch.optim.SparseAdam(params, 0.1),
    ],
)
def test_torch_optimizers_with_sparse_gradients(tmp_path, make):
    models = Net(0, sparse=True), Net(1, sparse=True)
    first, second = ((model, make(model.table.parameters())) for model in models)
    train(*first, range(3))
    rm.save(tmp_path, *first)
    rm.load(tmp_path, *second)
    for pair in (first, second):
        train(*pair, range(3, 6))
    assert frozen(first) == frozen(second)


def test_loading_rewinds_a_running_optimizer(tmp_path):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    for steps in (0, 2):
        train(model, optimizer, range(steps))
        rm.save(tmp_path, model, optimizer)
        saved = frozen((model, optimizer))
        train(model, optimizer, range(3))
        rm.load(tmp_path, model, optimizer)
        assert frozen((model, optimizer)) == saved


def test_state_follows_names_not_positions(tmp_path):
    model, other = Net(0), Net(1)
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer, range(2))
    rm.save(tmp_path, model, optimizer)
    backwards = torch.optim.Adam(list(other.parameters())[::-1])
    rm.load(tmp_path, other, backwards)
    assert frozen(backwards.state[other.norm.bias]) == frozen(optimizer.state[model.norm.bias])


leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.binary(),
    st.sampled_from(["", "$tensor", "é", "\udce9", "0" * 32, torch.bfloat16]),
)
trees = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner) | st.tuples(inner) | st.sets(leaves) | st.dictionaries(leaves, inner)
    ),
    max_leaves=8,
)


@given(trees)
def test_extra_comes_back_equal(tmp_path, extra):
    rm.save(tmp_path, nn.Module(), extra=extra)
    assert rm.load(tmp_path, nn.Module()) == extra


def test_extra_holds_tensors_generators_and_schedulers(tmp_path):
    optimizer = torch.optim.SGD(Net().parameters(), 0.1)
    extra = {
        "types": [
            torch.arange(32, dtype=torch.uint8).remainder(2).view(t) for t in DTYPES.values()
        ],
        "a/b": torch.tensor(1.5),
        "a": {"b": torch.tensor([1j]).conj().resolve_conj(), "\udce9": torch.ones(2).expand(3, 2)},
        "torch": torch.get_rng_state(),
        "python": random.getstate(),
        "numpy": np.random.default_rng(0).bit_generator.state,
        "schedule": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5]).state_dict(),
    }
    odd = [math.nan, np.float32(0.5), np.arange(4, dtype=">i2")[::-1]]
    rm.save(tmp_path, nn.Module(), extra=[extra, odd])
    loaded, (nan, half, array) = rm.load(tmp_path, nn.Module())
    assert frozen(loaded) == frozen(extra)
    assert isinstance(loaded["schedule"]["milestones"], collections.Counter)
    assert math.isnan(nan)
    assert (half, array.dtype, array.tolist()) == (0.5, np.int16, [3, 2, 1, 0])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"extra": {"a": [object()]}}, TypeError, "extra/a/0, a object"),
        ({"extra": torch.ones(1, dtype=torch.complex128)}, TypeError, "complex128"),
        ({"model": nn.Linear(1, 1, device="meta")}, ValueError, "no values"),
        ({"model": nn.LazyLinear(1)}, ValueError, "no shape"),
        ({"model": {}}, TypeError, "model must be"),
        ({"optimizer": {"epoch": 1}}, TypeError, "optimizer must be"),
        ({"optimizer": torch.optim.SGD([torch.ones(2)])}, ValueError, "not part of the model"),
    ],
)
def test_what_cannot_be_saved_leaves_no_trace(tmp_path, arguments, error, message):
    with pytest.raises(error, match=message):
        rm.save(tmp_path / "c", **{"model": Net()} | arguments)
    assert not sizes(tmp_path)


class Picky(Net):
    def set_extra_state(self, state):
        self.note = state
        if state["seed"] == 0:
            raise ValueError("not that seed")


def with_head(head):
    model = Net(1)
    model.head = head
    return model


@pytest.mark.parametrize(
    ("make", "optimize", "message"),
    [
        (lambda: Net(1, rows=60), None, r"float32 \[60, 4\] in the model.*grow=True"),
        (lambda: Net(1, rows=40), None, r"but float32 \[50, 4\] in the checkpoint$"),
        (lambda: Net(1).double(), None, "float64"),
        (lambda: with_head(nn.Linear(4, 1, bias=False)), None, "only the checkpoint has head.bias"),
        (lambda: with_head(nn.Sequential(nn.Linear(4, 1))), None, "lacks head.0.bias"),
        (lambda: Picky(1), None, "not that seed"),
        (lambda: Net(1), lambda m: torch.optim.SGD(m.parameters()), "is Adam, not SGD"),
        (lambda: Net(1), lambda m: torch.optim.Adam(m.head.parameters()), "group 0 does not fit"),
        (
            lambda: Net(1),
            lambda m: torch.optim.Adam([{"params": p} for p in m.parameters()]),
            "1 parameter groups, not 5",
        ),
    ],
)
def test_a_misfit_changes_nothing(tmp_path, make, optimize, message):
    saved = Net(0)
    rm.save(tmp_path, saved, torch.optim.Adam(saved.parameters()))
    model = make()
    optimizer = optimize and optimize(model)
    before = frozen((model, optimizer))
    with pytest.raises(ValueError, match=message):
        rm.load(tmp_path, model, optimizer)
    assert frozen((model, optimizer)) == before


def test_an_optimizer_that_was_not_saved(tmp_path):
    model = Net()
    rm.save(tmp_path, model)
    with pytest.raises(ValueError, match="without an optimizer"):
        rm.load(tmp_path, model, torch.optim.SGD(model.parameters()))


def test_ties_may_be_loosened_but_not_made(tmp_path):
    untied = Net(1)
    untied.again = table(50, 4)
    rm.save(tmp_path, Net(0))
    rm.load(tmp_path, untied)
    assert frozen(untied) == frozen(Net(0))
    rm.save(tmp_path, untied)
    with pytest.raises(ValueError, match="tied in the model"):
        rm.load(tmp_path, Net(0))


def test_a_table_that_gained_rows(tmp_path):
    model, grown = Net(0), Net(1, rows=60)
    optimizer, fresh = (
        torch.optim.Adagrad(m.parameters(), initial_accumulator_value=0.5) for m in (model, grown)
    )
    train(model, optimizer, range(3))
    rm.save(tmp_path, model, optimizer)
    new_rows = grown.table.weight[50:].clone()
    rm.load(tmp_path, grown, fresh, grow=True)
    assert torch.equal(grown.table.weight, torch.cat([model.table.weight, new_rows]))
    sums = torch.cat([optimizer.state[model.table.weight]["sum"], torch.full((10, 4), 0.5)])
    assert torch.equal(fresh.state[grown.table.weight]["sum"], sums)


def test_state_dict_hooks_are_honoured(tmp_path):
    def build(seed):
        model = table(seed=seed)
        model.register_state_dict_post_hook(lambda m, d, *_: d.update(weight=-d["weight"]))
        model.register_load_state_dict_pre_hook(lambda m, d, *_: d.update(weight=-d["weight"]))
        return model

    rm.save(tmp_path, build(0))
    rm.load(tmp_path, model := build(1))
    assert torch.equal(model.weight, table(seed=0).weight)
    with pytest.raises(ValueError, match="cannot serve weight"):
        rm.load(tmp_path, model, mmap=True)


def compiled_in_part(seed, *parts):
    """Returns the plain model too. Both have the same parameters and buffers."""
    plain = Net(seed)
    inner = copy.copy(plain)
    inner._modules = {
        name: torch.compile(child, backend="eager") if name in parts else child
        for name, child in plain.named_children()
    }
    model = nn.Sequential(torch.compile(inner, backend="eager") if "net" in parts else inner)
    return (torch.compile(model, backend="eager") if "all" in parts else model), plain


@pytest.mark.parametrize("loading", [(), ("again", "net")])
@pytest.mark.parametrize("saving", [(), ("all",), ("table", "norm"), ("all", "net", "head")])
def test_compiled_parts_have_the_names_of_their_originals(tmp_path, saving, loading):
    saved, first = compiled_in_part(0, *saving)
    optimizer = torch.optim.Adam(saved.parameters())
    train(first, optimizer, range(2))
    rm.save(tmp_path, saved, optimizer)
    assert "_orig_mod" not in (tmp_path / "manifest.json").read_text()
    loaded, second = compiled_in_part(1, *loading)
    rm.load(tmp_path, loaded, resumed := torch.optim.Adam(loaded.parameters()))
    assert next(m for m in loaded.modules() if isinstance(m, Net)).note == {"seed": 0}
    second.note = first.note
    assert (frozen(second), frozen(resumed)) == (frozen(first), frozen(optimizer))


def nested(levels, kind=list):
    return functools.reduce(lambda inner, _: kind([inner]), range(levels), 0)


def test_nesting_has_a_limit_in_saving(tmp_path):
    rm.save(tmp_path, table(), extra=nested(300))
    endless = []
    endless.append(endless)
    for extra in (nested(5000), nested(250, tuple), endless):
        with pytest.raises(ValueError, match="nested too deeply; the limit is 500"):
            rm.save(tmp_path, table(), extra=extra)
    assert rm.load(tmp_path, table()) == nested(300)


def test_nesting_has_a_limit_in_loading(tmp_path):
    rm.save(tmp_path, table())
    document = read_manifest(tmp_path)
    write_manifest(tmp_path, document | {"extra": nested(499)})
    assert rm.load(tmp_path, table()) == nested(499)
    write_manifest(tmp_path, document | {"extra": nested(500)})
    for _ in ("just over the limit", "beyond the parser's own"):
        with pytest.raises(ValueError, match=r"manifest\.json is nested too deeply"):
            rm.load(tmp_path, table())
        (tmp_path / "manifest.json").write_text("[" * 100_000)


def test_load_hooks_see_the_loaded_values(tmp_path):
    rm.save(tmp_path, table(seed=0))
    model, seen = table(seed=1), []
    model.register_load_state_dict_post_hook(lambda m, _: seen.append(frozen(m)))
    rm.load(tmp_path, model)
    assert seen == [frozen(table(seed=0))]


@pytest.mark.parametrize("mmap", [False, True])
def test_a_model_built_on_the_meta_device(tmp_path, mmap):
    rm.save(tmp_path, Net(0))
    with torch.device("meta"):
        model = Net(1)
    rm.load(tmp_path, model, mmap=mmap)
    assert frozen(model) == frozen(Net(0))
    assert model.again.weight is model.table.weight
    assert isinstance(model.table.weight, nn.Parameter)
    assert model.table.weight.requires_grad


def test_autograd_notices_a_load(tmp_path):
    model = nn.Linear(2, 2)
    rm.save(tmp_path, model)
    loss = model.weight.square().sum()
    rm.load(tmp_path, model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
