"""One recording serves every batch size, wherever the batch is and however it is read."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import rowmill as rm
from tests.fusion.support import Formula, assert_near, assert_same, is_fused, twins


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def recordings(model):
    return len(model.forward.findings.stretches)


def reads_its_sizes(self, x):
    batch, length, width = x.shape
    heads = self.layer(x).view(batch * length, 2, width // 2).transpose(0, 1)
    flat = heads.softmax(-1).transpose(0, 1).reshape(batch, -1)
    first = self.token.expand(flat.size(0), -1) + x.new_zeros((x.shape[0], 1))
    return torch.cat([first, flat], 1).sum(1, keepdim=True).squeeze()


@pytest.mark.parametrize("frozen", [False, True])
def test_sizes_that_forward_reads(frozen):
    parts = {"layer": nn.Linear(4, 4), "token": nn.Parameter(torch.randn(1, 3))}
    plain, fused = twins(Formula(reads_its_sizes, **parts), frozen=frozen)
    for size in (4, 2, 3, 5, 12, 40):  # the first is also the width, and the third the length
        assert_same(plain, fused, torch.randn(size, 3, 4))
    assert recordings(fused) == 2  # with gradients and without
    assert_same(plain, fused, torch.randn(1, 3, 4))


def test_len_and_branches_on_the_size():
    def forward(_, x):
        return (x.tanh() / len(x) if len(x) > 10 else x * 2) + torch.ones(len(x), 1)

    plain, fused = twins(Formula(forward), frozen=False)
    with torch.no_grad():
        for size in (3, 20, 4, 10, 11, 50, 7, 30):
            x = torch.randn(size, 4)
            assert_near(fused(x), plain(x))
    assert recordings(fused) == 2


def test_a_batch_that_is_the_second_dimension():
    def forward(self, x):
        return self.encoder(x).mean(0).tanh()

    encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, norm_first=True)
    plain, fused = twins(Formula(forward, encoder=encoder), frozen=False)
    counts = []
    for size in (3, 4, 6, 7, 9, 12):
        x = torch.randn(5, size, 8)
        found = fused(x)
        assert_near(found, plain(x))
        counts.append(recordings(fused))
    assert is_fused(found)
    assert counts[-1] == counts[2]


@pytest.mark.parametrize("frozen", [False, True])
def test_towers_with_batches_of_their_own(frozen):
    def forward(self, users, items):
        return self.user(users).tanh().exp(), self.item(items).tanh().exp()

    towers = {"user": nn.Linear(3, 4), "item": nn.Linear(3, 4)}
    plain, fused = twins(Formula(forward, **towers), frozen=frozen)
    for sizes in ((6, 6), (4, 9), (5, 8), (7, 7), (2, 30)):
        given = [torch.randn(size, 3) for size in sizes]
        found = fused(*given)
        for own, expected in zip(found, plain(*given), strict=True):
            assert_near(own, expected)
    assert all(map(is_fused, found))
    assert recordings(fused) <= 3


class Fields(nn.Module):
    def __init__(self):
        super().__init__()
        self.fields = nn.ModuleDict({name: nn.Embedding(30, 8, sparse=True) for name in "abc"})
        self.top, self.rate = nn.Linear(24, 2), 1.0

    def forward(self, batch):
        rows = [table(batch[name]) for name, table in self.fields.items()]
        return {"scores": self.top(torch.cat(rows, 1)).tanh() * self.rate}


def request(size):
    return {name: torch.randint(30, (size,)) for name in "abc"}


@torch.inference_mode()
def assert_answers(plain, fused, sizes=(2, 2, 5, 2, 5)):
    for given in map(request, sizes):
        assert_near(fused(given)["scores"], plain(given)["scores"], 1e-5)


def test_a_server_skips_torchdynamo_and_still_sees_every_change(monkeypatch):
    plain, fused = twins(Fields().eval(), frozen=False)
    assert_answers(plain, fused)
    with monkeypatch.context() as patch:
        patch.setattr(fused.forward._traced._session, "call", None)
        assert_answers(plain, fused)
    changes = [
        lambda model: model.top.bias.data.add_(1),
        lambda model: setattr(model, "rate", 2.0),
        lambda model: model.fields.update({"a": model.fields.pop("a")}),
        lambda model: rm.quantize(rm.convert(model), 8),
    ]
    for change in changes:
        change(plain), change(fused)
        assert_answers(plain, fused)
    with torch.inference_mode(), pytest.raises(IndexError):
        fused(request(2) | {"b": torch.tensor([1, 30])})
    for twin in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert_answers(plain, twin, sizes=[3])
        assert recordings(twin) == 1


def test_threads_share_a_traced_model_from_its_first_call():
    plain, fused = twins(Fields().eval(), frozen=False)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda size: assert_answers(plain, fused, [size] * 5), [2, 3, 70, 2] * 4))


@pytest.mark.parametrize("prepare", [rm.convert, lambda model: model])
def test_a_traced_model_trains_with_exact_decay(prepare):
    models, batches = twins(prepare(Fields()), frozen=False), list(map(request, (9, 9, 4, 9, 6)))
    for model in models:
        optimizer = rm.optim.AdagradW(model.parameters(), lr=0.1, weight_decay=0.5, decay="exact")
        for batch in batches:
            (scores := model(batch)["scores"]).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert is_fused(scores)
    torch.testing.assert_close(*(model.state_dict() for model in models), atol=1e-4, rtol=1e-4)
