"""A joined lookup gives what torch's separate ones do, and so do its gradients and steps."""

import copy
import random

import pytest
import torch
from torch import nn

import rowmill as rm
from rowmill.nn.access import TableAccess
from rowmill.ops.gradient.deferred import DeferredGradient, membership
from rowmill.ops.lookup.joined import JoinedLookup, LookupField
from rowmill.ops.state.table import TableState

ROWS = 23


class Twins:
    """Torch's dense modules, and a joined lookup in copies of them.

    Output 0 has a field for each module. Output 1 is a sequence of three ids in the first table.
    """

    def __init__(self, seed=0, sparse=True, dtype=torch.float32):
        self.draw, self.dtype = random.Random(seed), dtype
        torch.manual_seed(seed)
        self.theirs = nn.ModuleList(
            [
                nn.Embedding(ROWS, 16, padding_idx=self.draw.choice([None, 0])),
                nn.Embedding(ROWS + 9, 16),
                nn.Embedding(ROWS, 1),
                nn.EmbeddingBag(ROWS, 16, mode="mean", padding_idx=self.draw.choice([None, 2])),
                nn.EmbeddingBag(ROWS, 5, mode="sum", include_last_offset=seed % 2 == 1),
            ]
        )
        self.ours = rm.convert(copy.deepcopy(self.theirs), sparse)
        self.weights = list(self.ours.parameters())
        tables = [(module.weight, TableAccess(module).layout) for module in self.ours]
        self.fields = [
            LookupField(*tables[0], 0, 0, None, 0, 0),
            LookupField(*tables[1], 0, 4, None, 0, 16),
            LookupField(*tables[2], 0, 0, None, 0, 32),
            LookupField(*tables[3], 1, None, None, 0, 33),
            LookupField(*tables[4], 2, None, 3, 0, 49),
            *(LookupField(*tables[0], 0, 1 + n, None, 1, 16 * n) for n in range(3)),
        ]
        self.join()

    def join(self):
        assert JoinedLookup.is_possible(self.fields)
        self.joined = JoinedLookup(self.fields, [(54,), (3, 16)], {0: (5,)})

    def sources(self, batch=6):
        columns = torch.randint(ROWS, (batch, 5)).to(self.dtype)
        if self.dtype.is_floating_point:
            columns += torch.rand(batch, 5) * 0.9
        if self.draw.random() < 0.5:
            columns = columns.T.contiguous().T
        ends = torch.randint(1, 4, (batch,)).index_fill(0, torch.tensor(0), batch == 1).cumsum(0)
        offsets = torch.cat(
            [ends[:1] * 0, ends if self.theirs[4].include_last_offset else ends[:-1]]
        )
        return columns, torch.randint(ROWS, (batch, 4)), torch.randint(ROWS, (ends[-1],)), offsets

    def separately(self, sources):
        (columns, bags, flat, offsets), modules = sources, self.theirs
        ids = columns.long()
        parts = [modules[0](ids[:, 0]), modules[1](ids[:, 4]), modules[2](ids[:, 0])]
        parts += modules[3](bags), modules[4](flat, offsets)
        return torch.cat(parts, 1), modules[0](ids[:, 1:4])

    def losses(self, batch=6, outputs=(0, 1)):
        sources = self.sources(batch)
        found, expected = self.joined.run(sources), self.separately(sources)
        torch.testing.assert_close(tuple(found), expected)
        return [sum(own[n].sin().sum() for n in outputs) for own in (found, expected)]

    def backward(self, **options):
        sum(self.losses(**options)).backward()

    def check_gradients(self):
        found = [None if w.grad is None else w.grad.to_dense() for w in self.weights]
        torch.testing.assert_close(found, [w.grad for w in self.theirs.parameters()])

    def are_members(self):
        return [
            type(w.grad) is DeferredGradient and None not in membership(w.grad)
            for w in self.weights
        ]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("form", ["dense", "coo", "deferred"])
def test_outputs_and_gradients_are_torchs(seed, form):
    dtype = [torch.float32, torch.int64, torch.int32, torch.float64][seed]
    twins = Twins(seed, sparse=form != "dense", dtype=dtype)
    _owner = rm.optim.SGD(twins.weights) if form == "deferred" else None
    for batch in (1, 7, 131):
        twins.backward(batch=batch)
        assert twins.are_members() == [form == "deferred"] * 5
    twins.check_gradients()
    assert twins.weights[0].grad.is_sparse == (form == "coo")


def _add_to_first(twins):
    sum(modules[0].weight.square().sum() for modules in (twins.ours, twins.theirs)).backward()


def _drop_second(twins):
    twins.ours[1].weight.grad = twins.theirs[1].weight.grad = None


def _clip(twins):
    both = twins.ours, twins.theirs
    norms = [torch.nn.utils.clip_grad_norm_(modules.parameters(), 0.5) for modules in both]
    torch.testing.assert_close(*norms)
    assert all(twins.are_members())


def _clip_twice_and_accumulate(twins):
    twins.backward()
    _clip(twins)
    _clip(twins)
    twins.backward()


def _scale_one(twins):
    for modules in (twins.ours, twins.theirs):
        modules[3].weight.grad.mul_(-2)


def _swap(twins):
    for modules in (twins.ours, twins.theirs):
        modules[0].weight.grad, modules[3].weight.grad = (modules[n].weight.grad for n in (3, 0))


def _share(twins):
    for modules in (twins.ours, twins.theirs):
        modules[0].weight.grad = modules[3].weight.grad


def _drop_and_accumulate(twins):
    _drop_second(twins)
    twins.backward(batch=3)


@pytest.mark.parametrize(
    "change",
    [
        lambda twins: None,
        Twins.backward,
        _add_to_first,
        _drop_second,
        _drop_and_accumulate,
        _clip,
        _clip_twice_and_accumulate,
        _scale_one,
        _swap,
        _share,
    ],
)
def test_steps_are_those_of_torchs_adagrad(change):
    twins = Twins(1)
    optimizers = [
        kind([{"params": own[:1]}, {"params": own[1:], "lr": 0.3}], lr=0.1, eps=1e-3)
        for kind, own in [
            (rm.optim.Adagrad, twins.weights),
            (torch.optim.Adagrad, [*twins.theirs.parameters()]),
        ]
    ]
    for step in range(6):
        twins.backward()
        if step == 4:
            change(twins)
        for optimizer in optimizers:
            optimizer.step()
        if step in (2, 3):
            assert all(twins.are_members())  # so the step took them as one
        for optimizer in optimizers:
            optimizer.zero_grad()
    torch.testing.assert_close(twins.ours.state_dict(), twins.theirs.state_dict())


def test_exact_decay_stays_pending_and_gives_torchs_weights():
    twins = Twins(1)
    ours = rm.optim.SGD(twins.weights[1:], lr=0.1, weight_decay=0.5, decay="exact")
    theirs = torch.optim.SGD([*twins.theirs.parameters()][1:], lr=0.1, weight_decay=0.5)
    settled = TableState.settle_count
    for step in range(4):
        assert twins.joined.checks.holds() or step == 1
        if step == 1:
            twins.join()
        twins.backward(batch=3)
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
    assert TableState.settle_count == settled
    torch.testing.assert_close(twins.ours.state_dict(), twins.theirs.state_dict())

    twins.weights[1].data = twins.weights[1].data.clone()
    ours.step()
    assert twins.joined.run(twins.sources()) is None
    assert twins.joined.is_stale


def test_steps_have_the_same_bits_on_any_number_of_threads(set_threads):
    results = []
    for threads in (1, 3):
        set_threads(threads)
        twins = Twins(1)
        optimizer = rm.optim.Adam(twins.weights)
        for _ in range(4):
            outputs = twins.joined.run(twins.sources(3000))
            torch.autograd.backward(outputs, [torch.randn_like(output) for output in outputs])
            optimizer.step()
            optimizer.zero_grad()
        results.append(twins.weights)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_gradient_that_is_not_finite_changes_nothing():
    twins = Twins()
    optimizer = rm.optim.Adagrad(twins.weights)
    for scale in (1, 1, 1, float("nan")):
        optimizer.zero_grad()
        first, second = twins.joined.run(twins.sources())
        (first.sum() + second.sum() * scale).backward()
        if scale == 1:
            optimizer.step()
    before = copy.deepcopy(twins.weights)
    with pytest.raises(FloatingPointError, match="nothing was updated"):
        optimizer.step()
    torch.testing.assert_close(twins.weights, before, rtol=0, atol=0)


def test_tables_behind_an_unused_output_get_no_gradient():
    twins = Twins()
    _owner = rm.optim.SGD(twins.weights)
    twins.backward(outputs=[1])
    twins.check_gradients()
    twins.backward(outputs=[0])
    twins.check_gradients()


def test_frozen_tables_get_no_gradient():
    twins = Twins()
    _owner = rm.optim.SGD(twins.weights)
    for modules in (twins.ours, twins.theirs):
        modules[0].requires_grad_(False)
    assert not twins.joined.checks.holds()
    twins.join()
    assert [output.requires_grad for output in twins.joined.run(twins.sources())] == [True, False]
    twins.backward()
    twins.check_gradients()


def _double_on_node(weight):
    node = torch.autograd.graph.get_gradient_edge(weight).node
    node.register_prehook(lambda gradients: (gradients[0] * 2,))
    return node


def _double_in_place(weight):
    weight.grad.mul_(2)


@pytest.mark.parametrize(
    "hook",
    [
        lambda weight: weight.register_hook(lambda gradient: gradient * 2),
        lambda weight: weight.register_post_accumulate_grad_hook(_double_in_place),
        _double_on_node,
    ],
)
def test_hooks_see_the_gradient(hook):
    twins = Twins()
    _owner = rm.optim.SGD(twins.weights)
    twins.backward()
    _held = [hook(modules[1].weight) for modules in (twins.ours, twins.theirs)]
    twins.backward()
    twins.check_gradients()


def test_hooks_are_searched_for_only_after_one_was_registered(monkeypatch):
    twins = Twins()
    _owner = rm.optim.SGD(twins.weights)
    twins.backward()
    monkeypatch.delattr("rowmill.ops.internals.has_gradient_hooks")
    twins.backward()
    twins.check_gradients()


@pytest.mark.parametrize("create_graph", [False, True])
def test_autograd_grad_leaves_the_weights_gradients_alone(create_graph):
    twins = Twins(1, sparse=not create_graph)
    _owner = rm.optim.SGD(twins.weights)
    found, expected = (
        torch.autograd.grad(loss, list(modules.parameters()), create_graph=create_graph)
        for loss, modules in zip(twins.losses(), (twins.ours, twins.theirs), strict=True)
    )
    torch.testing.assert_close(tuple(gradient.to_dense() for gradient in found), expected)
    assert all(weight.grad is None for weight in twins.weights)
    if create_graph:  # torch has no second derivatives for bags
        sum(gradient.square().sum() for gradient in (*found[:3], *expected[:3])).backward(
            inputs=[twins.ours[1].weight, twins.theirs[1].weight]
        )
        twins.check_gradients()


@pytest.mark.parametrize("bad", [-1.0, ROWS, 2.0**32, 2.0**63, float("nan"), float("-inf")])
def test_a_bad_id_gives_no_result(bad):
    twins = Twins()
    sources = twins.sources()
    sources[0][5, 3] = bad
    assert twins.joined.run(sources) is None


def test_unusual_sources_give_no_result():
    twins = Twins()
    columns, bags, flat, offsets = twins.sources()
    assert twins.joined.run((columns, bags, flat, offsets)) is not None
    for sources in [
        (columns[:5], bags, flat, offsets),
        (columns[:, :4], bags, flat, offsets),
        (columns[:0], bags[:0], flat[:0], offsets[:0]),
        (columns.half(), bags, flat, offsets),
        (columns.to("meta"), bags, flat, offsets),
        (columns.to_sparse(), bags, flat, offsets),
        (torch._neg_view(columns), bags, flat, offsets),
        (columns, bags.float(), flat, offsets),
        (columns, bags, flat[:1], offsets),
        (columns, bags, flat, offsets.flip(0)),
        (columns, bags, flat, offsets.int()),
        (columns, None, flat, offsets),
    ]:
        assert twins.joined.run(sources) is None
