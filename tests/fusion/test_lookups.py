"""A fused model's separate embeddings become one lookup, and it stays the model that it was."""

import copy
import pickle
import random
import sys

import pytest
import torch
from torch import nn

import rowmill as rm
from rowmill.ops.gradient.deferred import DeferredGradient
from rowmill.ops.lookup.joined import JoinedLookup

ROWS, FIELDS = 17, 4


class Columns(nn.Module):
    """Ids arrive as float columns: one for each field, then a padded history in the first table."""

    def __init__(self, **options):
        super().__init__()
        self.deep = nn.ModuleList(nn.Embedding(ROWS, 16, 0, **options) for _ in range(FIELDS))
        self.wide = nn.ModuleList(nn.Embedding(ROWS, 1, **options) for _ in range(FIELDS))
        self.head = nn.Linear(16 * FIELDS + 16, 1)

    @staticmethod
    def batch(size):
        return (torch.randint(ROWS, (size, FIELDS + 3)).float(),)

    def forward(self, x):
        deep = [table(x[:, n : n + 1].long()) for n, table in enumerate(self.deep)]
        wide = [table(x[:, n].long()) for n, table in enumerate(self.wide)]
        history = self.deep[0](x[:, FIELDS:].long()).mean(1, keepdim=True)
        hidden = torch.cat([*deep, history], -1).flatten(1).tanh()
        return self.head(hidden) + torch.cat(wide, 1).sum(1, keepdim=True)


class Items(Columns):
    """Ids are the items of a dict. Some are hashed, one is looked up twice, and two are stacked."""

    @staticmethod
    def batch(size):
        return ({name: torch.randint(ROWS, (size,)) for name in "abcd"},)

    def forward(self, x):
        parts = [
            table(x[name].long()).unsqueeze(1) for name, table in zip(x, self.deep, strict=True)
        ]
        pair = self.deep[1](torch.stack([x["c"], x["a"]], 1)).sum(1) * self.deep[0](x["a"])
        wide = sum(table((x[name] * 7) % ROWS) for name, table in zip(x, self.wide, strict=True))
        return self.head(torch.cat([torch.cat(parts, 1).flatten(1), pair], 1).tanh()) + wide


class Bags(nn.Module):
    def __init__(self, **options):
        super().__init__()
        modes = ("sum", "mean", "mean", "sum")
        self.deep = nn.ModuleList(nn.EmbeddingBag(ROWS, 8, mode=m, **options) for m in modes)
        self.head = nn.Linear(32, 1)

    @staticmethod
    def batch(size):
        lengths = torch.randint(3, (size,))
        lengths[-1] = 2
        flat = torch.randint(ROWS, (2, int(lengths.sum())))
        return flat[0], flat[1], lengths.cumsum(0) - lengths, torch.randint(ROWS, (size, 4))

    def forward(self, first, second, offsets, grid):
        parts = self.deep[0](first, offsets), self.deep[1](second, offsets)
        parts += self.deep[2](grid), self.deep[3](grid[:, 2:3])
        return self.head(torch.cat(parts, 1).tanh())


@pytest.fixture
def joined_runs(monkeypatch):
    """Has a flag for each joined lookup that ran: whether its kernels gave the result."""
    runs, run = [], JoinedLookup.run

    def counted(lookup, sources):
        runs.append((outputs := run(lookup, sources)) is not None)
        return outputs

    monkeypatch.setattr(JoinedLookup, "run", counted)
    return runs


def twins(kind, converted=False, frozen=True, **options):
    torch.manual_seed(0)
    plain = kind(**options)
    fused = copy.deepcopy(plain)
    return rm.fuse(rm.convert(fused) if converted else fused, frozen=frozen), plain


def assert_same_gradients(fused, plain):
    found, expected = (
        [None if p.grad is None else p.grad.to_dense() for p in model.parameters()]
        for model in (fused, plain)
    )
    torch.testing.assert_close(found, expected)


def compare(fused, plain, size=5, pick=lambda output: output):
    batch = plain.batch(size)
    outputs = [model(*batch) for model in (fused, plain)]
    torch.testing.assert_close(*outputs)
    if torch.is_grad_enabled():
        for model, output in zip((fused, plain), outputs, strict=True):
            model.zero_grad()
            pick(output).sin().sum().backward()
        assert_same_gradients(fused, plain)
    torch.testing.assert_close(fused.state_dict(), plain.state_dict())


@pytest.mark.parametrize("kind", [Columns, Items, Bags])
@pytest.mark.parametrize("converted", [False, True])
def test_all_fields_are_one_lookup(kind, converted, joined_runs):
    fused, plain = twins(kind, converted)
    for size in (5, 9, 1):
        compare(fused, plain, size)
    assert joined_runs == [True] * 3
    with torch.no_grad():
        for _ in range(4):
            compare(fused.eval(), plain.eval())
    assert len(joined_runs) < 3 + 4  # the graph's own native call has taken it over


@pytest.mark.parametrize("converted", [False, True])
def test_models_that_dynamo_traces_are_joined_too(converted, joined_runs):
    compare(*twins(Columns, converted, frozen=False))
    assert joined_runs == [True]


@pytest.mark.parametrize(
    ("sparse", "kind", "form"),
    [
        (False, torch.optim.Adagrad, (torch.Tensor, torch.strided)),
        (False, rm.optim.Adagrad, (torch.Tensor, torch.strided)),
        (True, torch.optim.Adagrad, (torch.Tensor, torch.sparse_coo)),
        (True, rm.optim.Adagrad, (DeferredGradient, torch.strided)),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_torchs_embeddings_keep_their_class_and_their_kind_of_gradient(sparse, kind, form):
    fused, plain = twins(Columns, sparse=sparse)
    names = dict(fused.named_parameters())
    optimizers = [
        own(m.parameters(), lr=0.1, eps=1e-3)
        for own, m in [(kind, fused), (torch.optim.Adagrad, plain)]
    ]
    for _ in range(4):
        compare(fused, plain)
        gradient = fused.deep[1].weight.grad
        assert (type(gradient), gradient.layout) == form
        for optimizer in optimizers:
            optimizer.step()
    assert type(fused.deep[1]) is nn.Embedding
    assert all(names[name] is param for name, param in fused.named_parameters())
    for twin in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        compare(twin, plain)


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("bad", [-1, ROWS, float("nan")])
def test_a_bad_id_raises_as_in_torch(converted, bad):
    fused, plain = twins(Columns, converted)
    (x,) = Columns.batch(5)
    x[4, 5] = bad
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            for _ in range(3):
                compare(fused, plain)
            with pytest.raises(IndexError):
                fused(x)
            compare(fused, plain)


class Tied(Columns):
    def forward(self, x):
        return super().forward(x) + self.deep[2](x[:, 0].long()) @ self.deep[1].weight.T


class Scaled(Columns):
    def forward(self, x):
        first, again = (self.deep[0](x[:, 0].long()) for _ in range(2))
        first *= 0.1
        return (first * again).sum(1, keepdim=True) + super().forward(x)


class Chained(Columns):
    def forward(self, x):
        ids = self.deep[1](x[:, 1].long()).argmax(1)
        return self.wide[0](ids) + super().forward(x)


class Rolled(Columns):
    """These ids do not stay with their samples."""

    def forward(self, x):
        ids = x.long()
        return self.wide[0](ids.flip(0)[:, 0]) * self.wide[1](ids.T.reshape(ids.shape)[:, 1])


class Towers(Columns):
    def forward(self, x):
        return tuple(
            self.deep[n](x[:, n].long()).tanh() * self.wide[n](x[:, n].long()) for n in (0, 1)
        )


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Columns, {"max_norm": 1.0}),
        (Columns, {"scale_grad_by_freq": True}),
        (Tied, {}),
        (Scaled, {}),
        (Chained, {}),
        (Rolled, {}),
    ],
)
def test_unusual_uses_stay_right(kind, options, converted):
    fused, plain = twins(kind, converted, **options)
    _owner = rm.optim.SGD(fused.parameters())
    for size in (5, 8):
        compare(fused, plain, size)


ID_STEPS = [
    lambda x: x.long(),
    lambda x: x.int(),
    lambda x: x.contiguous(),
    lambda x: x[:, None],
    lambda x: x.unsqueeze(-1),
    lambda x: x.flatten(1) if x.dim() > 1 else x,
    lambda x: x[..., -1] if x.dim() > 1 else x,
    lambda x: x[:, ::2] if x.dim() > 1 else x,
    lambda x: x.unbind(1)[-1] if x.dim() > 1 else x,
    lambda x: x.chunk(2, -1)[0] if x.dim() > 1 else x,
    lambda x: x.reshape(-1, *x.shape[1:], 1),
    lambda x: torch.stack([x, x.clone()], -1),
    lambda x: torch.cat([x[..., 1:], x], -1) if x.dim() > 1 else x,
    lambda x: x.roll(1, 0),
    lambda x: (x * 1.5) % ROWS,
]


class RandomIds(Columns):
    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        self.chains = [draw.choices(ID_STEPS, k=draw.randrange(5)) for _ in range(FIELDS)]

    def forward(self, x):
        total = 0
        for table, chain in zip(self.deep, self.chains, strict=True):
            ids = x
            for step in chain:
                ids = step(ids)
            rows = table(ids.long()).unsqueeze(1).flatten(1, -2)
            total = total + rows.tanh().mul(torch.linspace(0, 1, rows.shape[1])[:, None]).sum(1)
        return total


@pytest.mark.parametrize("seed", range(8))
def test_ids_are_followed_through_any_cutting(seed, joined_runs):
    fused, plain = twins(RandomIds, converted=seed % 2 == 1, seed=seed)
    for size in (6, 11):
        compare(fused, plain, size)
    assert joined_runs
    assert all(joined_runs)


class Fields(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(ROWS, 16, sparse=True) for _ in range(count))
        self.head = nn.Linear(16 * count, 1)

    def forward(self, x):
        parts = [table(x[:, n].long()) for n, table in enumerate(self.tables)]
        return self.head(torch.cat(parts, 1).tanh())


def python_lines_in_a_step(count):
    model = rm.fuse(Fields(count), frozen=True)
    optimizer, lines = rm.optim.Adam(model.parameters()), []

    def trace(frame, event, _):
        lines.append((frame.f_code.co_name, event))
        return trace

    before = sys.gettrace()
    for step in range(4):
        sys.settrace(trace if step == 3 else before)
        try:
            model(torch.randint(ROWS, (5, count)).float()).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        finally:
            sys.settrace(before)
    return len(lines)


def test_a_step_runs_no_python_for_each_table():
    assert abs(python_lines_in_a_step(40) - python_lines_in_a_step(4)) < 36


def test_a_tower_that_the_loss_leaves_out_gets_no_gradient(joined_runs):
    fused, plain = twins(Towers, converted=True)
    _owner = rm.optim.SGD(fused.parameters())
    compare(fused, plain, pick=lambda outputs: outputs[1])
    assert fused.deep[0].weight.grad is None
    assert joined_runs == [True]


CHANGES = {
    "padding": lambda table: setattr(table, "padding_idx", 3),
    "max_norm": lambda table: setattr(table, "max_norm", 0.5),
    "frozen": lambda table: table.requires_grad_(False),
    "memory": lambda table: setattr(table.weight, "data", table.weight.data * 2),
    "parameter": lambda table: setattr(table, "weight", nn.Parameter(table.weight.data + 1)),
    "strides": lambda table: setattr(table.weight, "data", table.weight.data.T.contiguous().T),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_converted_table_may_change_between_calls(mode):
    fused, plain = twins(Columns, converted=True)
    with mode():
        for number, change in enumerate(CHANGES.values()):
            for _ in range(2):
                compare(fused, plain, 30)
            for model in (fused, plain):
                change(model.deep[number % FIELDS])
            compare(fused, plain, 30)
            fused.deep[1].max_norm = plain.deep[1].max_norm = None


def test_exact_decay_is_that_of_the_unfused_model(path, joined_runs):
    fused, plain = twins(Columns, converted=True)
    models = fused, rm.convert(plain)
    optimizers = [
        rm.optim.SGD(m.parameters(), lr=0.1, weight_decay=0.5, decay="exact") for m in models
    ]
    for _ in range(3):
        batch = Columns.batch(3)
        for model, optimizer in zip(models, optimizers, strict=True):
            model(*batch).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        for _ in range(3):
            compare(fused, plain)
    assert all(joined_runs[:4])
    assert (len(joined_runs) >= 4) == (path == "compiled")


@pytest.mark.parametrize("bits", [8, 4])
def test_quantised_tables_are_joined(bits, joined_runs):
    plain = rm.quantize(twins(Columns)[1], bits)
    fused = rm.fuse(copy.deepcopy(plain), frozen=True)
    with torch.no_grad():
        for _ in range(3):
            compare(fused, plain)
    assert joined_runs[0]


def test_tables_of_16_bits_are_looked_up_singly(joined_runs):
    fused, plain = twins(Items, converted=True)
    for model in (fused, rm.convert(plain)):
        model.wide.bfloat16()
    with torch.no_grad():
        compare(fused, plain)
    assert joined_runs == [True]
