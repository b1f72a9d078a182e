"""`tables.user.weight`, and lookups of only some features."""

import copy
import gc
import weakref

import pytest
import torch

import rowmill as rm
from rowmill.ops.state.table import pending_decay
from tests.keys.support import held
from tests.reference import close

IDS = torch.tensor([[0, 1], [1, 2]])


def two(**options):
    specs = {name: rm.Table(3, 2, weight=torch.ones(3, 2)) for name in ("user", "item")}
    return rm.Tables(specs, **options)


def step(tables, optimizer):
    tables(IDS).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def test_a_handle_lasts_through_training_moving_and_loading():
    tables = two()
    optimizer = rm.optim.SGD(tables.parameters(), lr=0.5, weight_decay=1.0, decay="exact")
    weight = tables.item.weight
    step(tables, optimizer)
    assert (weight.shape, tables.item.weight.dtype) == ((3, 2), torch.float32)
    assert pending_decay(next(tables.parameters())) is not None
    close(weight[:, 0], [0.5, 0, 0])
    assert tables.double().item.weight is weight is tables.get_parameter("item.weight")
    tables.load_state_dict({k: v + 1 for k, v in tables.state_dict().items()}, assign=True)
    close(weight[:, 0], [1.5, 1, 1])
    assert weight.dtype == torch.float64
    assert [name for name, _ in tables.named_parameters()] == ["stacks.0.weight"]


def test_handles_keep_nothing_alive():
    gc.disable()
    try:
        tables = two()
        tables.user.weight.sum().backward()
        weight = weakref.ref(next(tables.parameters()))
        del tables
        assert weight() is None
    finally:
        gc.enable()


def test_writes_reach_the_table():
    tables = two()
    with torch.no_grad():
        tables.user.weight += 1
        torch.nn.init.zeros_(tables.item.weight)
    tables.user.weight.data[0] *= 2
    tables.item.weight.data = torch.full((3, 2), 5.0)
    tables.weight("item").data -= 1
    close(tables(IDS)[:, ::2], [[4, 4], [2, 4]])


@pytest.mark.parametrize(
    "act",
    [
        lambda t: setattr(t.user, "weight", torch.nn.Linear(2, 3).weight),
        lambda t: setattr(t.user.weight, "data", torch.ones(4, 2)),
        lambda t: setattr(t.user.weight, "data", torch.ones(3, 2).double()),
        lambda t: t.user.weight.requires_grad_(False),
        lambda t: t.user.requires_grad_(False),
        lambda t: t.user.weight.t_(),
        lambda t: t.user.weight.register_post_accumulate_grad_hook(print),
        lambda t: t.user.register_forward_hook(print),
        lambda t: t.user.half(),
        lambda t: t.user(IDS),
        lambda t: t(IDS).sum().backward(inputs=[t.user.weight]),
        lambda t: torch.func.functional_call(t, {"user.weight": torch.zeros(3, 2)}, IDS),
        lambda t: torch.nn.utils.parametrizations.weight_norm(t.user),
        lambda t: torch.nn.utils.parametrizations.weight_norm(t.stacks[0]),
        lambda t: torch.optim.SGD([t.user.weight]),
    ],
)
def test_what_cannot_reach_the_table_is_refused(act):
    tables = two()
    with pytest.raises((TypeError, ValueError), match=r"table|non-leaf"):
        act(tables)
    close(tables(IDS), torch.ones(2, 4))


def test_a_table_with_a_stack_of_its_own_can_be_frozen():
    tables = rm.Tables({"user": rm.Table(3, 2), "item": rm.Table(3, 4)})
    tables.user.requires_grad_(False)
    assert [weight.requires_grad for weight in tables.parameters()] == [False, True]


@pytest.mark.parametrize("kind", [rm.optim.SGD, torch.optim.SGD])
def test_hooks_and_gradients_are_the_tables_own(path, kind):
    tables = two()
    optimizer = kind(tables.parameters(), lr=1.0)
    hook = tables.item.weight.register_hook(lambda g: g * torch.tensor([[1.0], [0], [3]]))
    (tables(IDS).sum() + tables.user.weight[2].sum()).backward()
    close(tables.item.weight.grad.to_dense()[:, 0], [0, 0, 3])
    tables.user.weight.grad.mul_(2)
    optimizer.step()
    close(torch.cat([tables.user.weight, tables.item.weight])[:, 0], [-1, -1, -1, 1, 1, -2])
    hook.remove()
    optimizer.zero_grad()
    tables(IDS).sum().backward()
    tables.user.weight.grad = None
    optimizer.step()
    close(torch.cat([tables.user.weight, tables.item.weight])[:, 0], [-1, -1, -1, 1, 0, -3])


def test_a_view_from_the_method_keeps_the_grad_mode_that_it_was_made_in():
    tables = two()
    with torch.no_grad():
        constant = tables.weight("user")
    model = torch.nn.Module()
    model.view = view = tables.weight("user")  # an attribute, and no parameter
    close(torch.autograd.grad((view * constant * 2).sum(), view)[0], torch.full((3, 2), 2.0))
    assert (constant.requires_grad, list(model.parameters())) == (False, [])


def test_a_parameter_can_be_made_of_a_table():
    tables = two()
    param = torch.nn.Parameter(tables.weight("user"))
    param.sum().backward()
    assert (type(param), vars(param), tables.user.weight.grad) == (torch.nn.Parameter, {}, None)
    close(param.grad, param)


def test_values_can_be_swapped_in_and_out():
    tables = two()
    old, tables.user.weight.data = tables.user.weight.data, torch.zeros(3, 2)
    close(tables(IDS)[0], [0, 0, 1, 1])
    tables.user.weight.data = old
    close(tables(IDS)[0], [1, 1, 1, 1])


def test_entries_are_live_whoever_else_shares_the_stack():
    tables, source = two(), torch.ones(6, 2)
    next(tables.parameters()).data = source
    entries = tables.state_dict()
    entries["item.weight"].mul_(2)
    close(source[:, 0], [1, 1, 1, 2, 2, 2])
    assert len({entry.untyped_storage().data_ptr() for entry in entries.values()}) == 2


def test_torchs_full_state_dict_loads():
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    tables = two()
    entries = {name: 2 * entry for name, entry in tables.state_dict().items()}
    set_model_state_dict(tables, entries, options=StateDictOptions(full_state_dict=True))
    close(tables(IDS), torch.full((2, 4), 2.0))


def test_names_that_cannot_be_attributes_go_on_working():
    names = ("split", "training", "a.b", "0", "")
    tables, other = (rm.Tables({name: rm.Table(2, 3) for name in names}) for _ in range(2))
    other.load_state_dict(tables.state_dict())
    close(
        copy.deepcopy(other).eval()(torch.zeros(1, 5).long())[0],
        torch.cat([tables.weight(n)[0] for n in names]),
    )


def test_entries_stay_readable_when_the_stack_moves_to_shared_memory():
    tables = rm.Tables({name: rm.Table(100_000, 8) for name in "ab"})
    entries = tables.state_dict()
    before = copy.deepcopy(entries)
    tables.share_memory()
    gc.collect()
    torch.testing.assert_close(entries, before)
    tables.state_dict()["b.weight"].zero_()
    assert not tables.b.weight.any()


def test_a_loader_fills_tables_on_the_meta_device_one_by_one():
    torch.manual_seed(0)
    drawn = rm.Tables({"user": rm.Table(3, 2), "item": rm.Table(3, 2)})
    torch.manual_seed(0)
    tables = rm.Tables({"user": rm.Table(3, 2), "item": rm.Table(3, 2)}, device="meta")
    tables.user.weight = torch.nn.Parameter(torch.ones(3, 2))
    tables.item.weight = torch.nn.Parameter(torch.empty_like(tables.item.weight))  # a missing one
    close(tables.user.weight, torch.ones(3, 2))
    close(tables.item.weight, drawn.item.weight)


def test_a_compiled_model_may_read_a_handle():
    tables = two()
    call = torch.compile(lambda x: x @ tables.item.weight.T, backend="eager", fullgraph=True)
    close(call(torch.ones(1, 2)), [[2, 2, 2]])


def mixed(**keys):
    torch.manual_seed(0)
    return rm.Tables(
        {
            "user": rm.Table(9, 4, **keys),
            "tags": rm.Table(9, 2, pooling="mean", padding_idx=0),
            "item": rm.Table(9, 4, features=["seen", "target"], **keys),
            "top": rm.Table(9, 4, pooling="max"),
        }
    )


@pytest.mark.parametrize("keys", [{}, {"keys": rm.Keys(seed=0)}], ids=["rows", "keys"])
@pytest.mark.parametrize("form", ["dict", "matrix", "flat"])
@pytest.mark.parametrize(
    "names", [["target"], ["tags", "seen"], ["top", "target", "user"]], ids=str
)
def test_some_features_equal_their_part_of_all(path, keys, form, names):
    tables, whole = mixed(**keys), mixed(**keys)
    length = 1 if form == "matrix" else 3
    batch = {name: torch.randint(9, (5, length)) for name in tables.features}
    given = {
        "dict": (batch,),
        "matrix": (torch.cat([batch[name] for name in names], 1),),
        "flat": (
            torch.cat([batch[name] for name in names]).flatten(),
            torch.arange(5 * len(names) + 1) * 3,
        ),
    }
    out, parts = tables(*given[form], features=names), whole.split(whole(batch))
    expected = torch.cat([parts[name] for name in names], 1)
    close(out, expected)
    assert list(tables.split(out, names)) == names
    for module, result in ((tables, out), (whole, expected)):
        optimizer = rm.optim.Adagrad(module.parameters(), lr=0.1)
        result.square().sum().backward()
        optimizer.step()
    close(tables.eval()(batch, features=names), whole.eval()(batch, features=names))
    if keys and "user" not in names:
        assert held(tables, "user.keys") == {}


def test_two_towers_on_one_stack_accumulate_and_compile():
    tables, whole = mixed(), mixed()
    batch = {name: torch.randint(9, (5,)) for name in tables.features}
    optimizers = [rm.optim.SGD(module.parameters(), lr=0.1) for module in (tables, whole)]
    (tables(batch, features=["target"]) * tables(batch, features=["user"])).sum().backward()
    parts = whole.split(whole(batch))
    (parts["target"] * parts["user"]).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    torch.testing.assert_close(tables.state_dict(), whole.state_dict())
    assert tables.tags.weight.grad is None
    with torch.no_grad():
        compiled = torch.compile(tables, backend="eager", fullgraph=True)
        close(compiled(batch, features=["top", "seen"]), tables(batch, features=["top", "seen"]))


@pytest.mark.parametrize("names", [[], ["user", "user"], ["item"]], ids=str)
def test_unknown_or_repeated_features_are_refused(names):
    with pytest.raises(ValueError, match="features"):
        mixed()(torch.zeros(1, len(names)).long(), features=names)
