import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rowmill as rm
from tests.reference import close, pool_tables, random_bags, seeded

pytestmark = pytest.mark.usefixtures("path")


def mixed_specs():
    return {
        "user": rm.Table(11, 6),
        "item": rm.Table(5, 16, pooling="mean", features=["seen", "target"]),
        "word": rm.Table(9, 6, pooling="mean", padding_idx=-1),
        "tag": rm.Table(4, 6, pooling="max", padding_idx=0),
        "fixed": rm.Table(3, 6, freeze=True, weight=torch.arange(18.0).view(3, 6)),
        "bias": rm.Table(7, 1),
    }


def copies(tables, specs):
    return {name: tables.weight(name).detach().double().requires_grad_() for name in specs}


def check_step(tables, before, optimizer, actual, expected):
    close(actual, expected)
    upstream = torch.randn(actual.shape, generator=seeded())
    actual.backward(upstream)
    expected.backward(upstream.double())
    optimizer.step()
    for name, spec in mixed_specs().items():
        close(tables.weight(name), before[name] - (0 if spec.freeze else before[name].grad))


@given(st.integers(0, 2**31), st.integers(1, 9), st.booleans(), st.booleans())
def test_outputs_and_gradients_follow_the_formula(seed, batch, weighted, narrow_ids):
    specs, generator = mixed_specs(), seeded(seed)
    torch.manual_seed(seed)
    tables = rm.Tables(specs)
    before = copies(tables, specs)
    optimizer = rm.optim.SGD(tables.parameters(), lr=1.0)
    dtype = torch.int32 if narrow_ids else torch.int64
    ids, offsets = random_bags(specs, batch, generator, dtype=dtype)
    factors = torch.randn(len(ids), generator=generator).requires_grad_() if weighted else None
    twin = factors.detach().clone().requires_grad_() if weighted else None

    actual, expected = tables(ids, offsets, factors), pool_tables(specs, before, ids, offsets, twin)
    check_step(tables, before, optimizer, actual, expected)
    if weighted and twin.grad is not None:
        close(factors.grad, twin.grad)


@pytest.mark.parametrize("width", [4, 40])
def test_a_batch_cut_into_many_tasks(width, set_threads):
    set_threads(3)
    specs = {name: rm.Table(50, width, pooling="mean") for name in "abc"}
    tables, generator = rm.Tables(specs), seeded()
    lengths = torch.randint(9, (3 * 2000,), generator=generator)
    lengths[7], lengths[2000:4000] = 20_000, 0
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), lengths.cumsum(0)])
    ids = torch.randint(50, (int(offsets[-1]),), generator=generator)
    for number, (name, out) in enumerate(tables.split(tables(ids, offsets)).items()):
        own = offsets[number * 2000 : (number + 1) * 2000 + 1]
        expected = torch.nn.functional.embedding_bag(
            ids[own[0] : own[-1]], tables.weight(name).detach().double(), own[:-1] - own[0]
        )
        close(out, expected)


class Jagged:
    """The part of TorchRec's KeyedJaggedTensor that `Tables` reads."""

    def __init__(self, keys, ids, offsets, weights=None):
        self.keys, self.values = lambda: keys, lambda: ids
        self.offsets, self.weights_or_none = lambda: offsets, lambda: weights


def test_every_form_of_input_gives_the_same():
    tables = rm.Tables({"a": rm.Table(9, 4, features=["x", "y"]), "b": rm.Table(9, 2)})
    assert tables.features == ["x", "y", "b"]
    ids = torch.randint(9, (5, 3), generator=seeded())
    factors = torch.rand(5, 3, generator=seeded(1), requires_grad=True)
    rows = [tables.weight(name)[ids[:, at]] for at, name in enumerate("aab")]
    flat, offsets = ids.t().flatten(), torch.arange(16)

    expected = torch.cat(rows, 1)
    for out in (
        tables(ids),
        tables(ids.int().t().contiguous().t()),
        tables(flat, offsets.int()),
        tables({"b": ids[:, 2], "x": ids[:, 0], "y": ids[:, 1]}),
        tables({"x": ids[:, :1], "y": (ids[:, 1], torch.arange(6)), "b": ids[:, 2].int()}),
        tables(Jagged(["x", "y", "b"], flat, offsets)),
        tables(
            Jagged(["b", "other", "y", "x"], ids[:, [2, 0, 1, 0]].t().flatten(), torch.arange(21))
        ),
    ):
        close(out, expected)

    expected = torch.cat([own * factors[:, at, None] for at, own in enumerate(rows)], 1)
    (slope,) = torch.autograd.grad(expected.sum(), factors)
    by_name = {
        n: (ids[:, i], torch.arange(6), factors[:, i]) for i, n in enumerate(tables.features)
    }
    for out in (
        tables(ids, weights=factors),
        tables(flat, offsets, factors.t().flatten()),
        tables(by_name),
    ):
        close(out, expected)
        close(torch.autograd.grad(out.sum(), factors)[0], slope)


def test_split_and_weight_are_views():
    tables = rm.Tables({"a": rm.Table(3, 2), "b": rm.Table(4, 5), "c": rm.Table(2, 2)})
    with torch.no_grad():
        tables.weight("c").fill_(7)
        out = tables(torch.tensor([[0, 1, 1]]))
    parts = tables.split(out)
    assert {name: part.shape[1] for name, part in parts.items()} == {"a": 2, "b": 5, "c": 2}
    close(parts["c"], [[7, 7]])
    assert parts["b"].data_ptr() == out[:, 2:].data_ptr()
    assert len(list(tables.parameters())) == 2


def test_a_table_used_directly_trains_only_its_own_rows():
    tables = rm.Tables({name: rm.Table(2, 1, weight=torch.ones(2, 1)) for name in "ab"})
    optimizer = rm.optim.SGD(tables.parameters(), lr=0.1, weight_decay=0.5, decay="touched")
    view = tables.weight("b")
    (view.sum() + tables(torch.tensor([[0, 1]])).sum()).backward()
    optimizer.step()
    close(tables.weight("a"), [[0.85], [1]])
    close(view, [[0.85], [0.75]])


def test_state_dict_matches_a_module_dict_of_torchs_bags():
    specs = mixed_specs()
    tables = rm.Tables(specs)
    plain = torch.nn.ModuleDict({n: torch.nn.EmbeddingBag(s.rows, s.dim) for n, s in specs.items()})
    assert list(tables.state_dict()) == list(plain.state_dict())
    tables.load_state_dict(plain.state_dict())
    with torch.device("meta"):
        empty = rm.Tables(specs)
    empty.load_state_dict(plain.state_dict(), assign=True)
    for name in specs:
        assert torch.equal(tables.weight(name), plain[name].weight)
        assert torch.equal(empty.weight(name), plain[name].weight)
    assert [p.requires_grad for p in empty.parameters()] == [True, True, True, False, True]


def test_loading_reports_what_does_not_fit():
    tables = rm.Tables({"a": rm.Table(2, 2), "b": rm.Table(2, 2)})
    before = {key: value.clone() for key, value in tables.state_dict().items()}
    found = tables.load_state_dict({"c.weight": before["a.weight"]}, strict=False)
    assert (found.missing_keys, found.unexpected_keys) == (["a.weight", "b.weight"], ["c.weight"])
    with pytest.raises(RuntimeError, match="size mismatch for table 'b'"):
        tables.load_state_dict({"a.weight": torch.ones(2, 2), "b.weight": torch.ones(1, 2)})
    live = tables.state_dict()
    tables.load_state_dict({"a.weight": live["b.weight"], "b.weight": live["a.weight"]})
    assert torch.equal(tables.weight("a"), before["b.weight"])
    assert torch.equal(tables.weight("b"), before["a.weight"])


def test_an_empty_batch_and_a_batch_of_empty_bags():
    tables = rm.Tables(mixed_specs())
    optimizer = rm.optim.AdagradW(tables.parameters())
    before = [param.clone() for param in tables.parameters()]
    nothing = torch.zeros(0, dtype=torch.int64)
    for arguments, batch in [
        ((nothing.view(0, 7),), 0),
        ((nothing, torch.zeros(1, dtype=torch.int64)), 0),
        ((nothing, torch.zeros(15, dtype=torch.int64)), 2),
    ]:
        out = tables(*arguments)
        close(out, torch.zeros(batch, 57))
        out.sum().backward()
        optimizer.step()
    assert all(map(torch.equal, before, tables.parameters()))


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda: rm.Table(0, 4), ValueError, "at least 1"),
        (lambda: rm.Table(2.5, 4), TypeError, "rows must be an integer"),
        (lambda: rm.Table(2, 4, pooling="min"), ValueError, "pooling"),
        (lambda: rm.Table(2, 4, padding_idx=2), ValueError, "padding_idx"),
        (lambda: rm.Table(2, 4, weight=torch.ones(2, 3)), ValueError, r"shape \[2, 4\]"),
        (lambda: rm.Table(2, 4, features=[]), ValueError, "one or more"),
        (lambda: rm.Tables({}), ValueError, "at least one"),
        (lambda: rm.Tables({"a": (2, 4)}), TypeError, "rm.Table"),
        (lambda: rm.Tables({"a": rm.Table(2, 4)}, torch.int8), TypeError, "floating"),
        (
            lambda: rm.Tables({"a": rm.Table(2, 4), "b": rm.Table(2, 4, features=["a"])}),
            ValueError,
            "more than once",
        ),
    ],
)
def test_bad_descriptions_are_refused(build, error, words):
    with pytest.raises(error, match=words):
        build()


@given(st.integers(0, 2**31), st.integers(1, 70), st.booleans(), st.integers(0, 2))
def test_bags_of_one_id_and_bags_that_only_average_one(seed, batch, weighted, moved):
    specs, generator = mixed_specs(), seeded(seed)
    tables = rm.Tables(specs)
    before, optimizer = copies(tables, specs), rm.optim.SGD(tables.parameters(), lr=1.0)
    bags = len(tables.features) * batch
    ids, offsets = torch.randint(3, (bags,), generator=generator), torch.arange(bags + 1)
    # Moving the start of a feature shows in one stack only as the end of its last bag.
    offsets[torch.randint(1, 7, (moved,), generator=generator) * batch] += 1
    factors = torch.randn(bags, generator=generator) if weighted else None

    actual = tables(ids, offsets, factors)
    expected = pool_tables(specs, before, ids, offsets, factors)
    check_step(tables, before, optimizer, actual, expected)
