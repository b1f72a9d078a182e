import copy
import pickle

import pytest
import torch
from torch.nn.utils import parametrize, prune

import rowmill as rm
from tests.reference import close, seeded

IDS = torch.randint(9, (4, 3), generator=seeded())


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words = torch.nn.Embedding(9, 6, padding_idx=0)
        self.others = torch.nn.ModuleDict({"bag": torch.nn.EmbeddingBag(9, 6, mode="max")})
        self.again = self.words
        self.output = torch.nn.Linear(6, 9, bias=False)
        self.output.weight = self.words.weight

    def forward(self, ids):
        hidden = self.words(ids).sum(1) + self.again(ids[:, 0]) + self.others["bag"](ids)
        return torch.nn.functional.cross_entropy(self.output(hidden), ids[:, 1])


class Initialised(torch.nn.Embedding):
    def reset_parameters(self):
        torch.nn.init.ones_(self.weight)


class Scaled(torch.nn.Embedding):
    def forward(self, input):
        return super().forward(input) * 2


def test_parameters_hooks_and_state_dicts_survive():
    model, calls = Tied(), []
    params, expected = list(model.parameters()), model(IDS)
    model.others["bag"].register_forward_hook(lambda *_: calls.append(1))
    assert rm.convert(model) is model
    assert (type(model.words), type(model.others["bag"])) == (rm.Embedding, rm.EmbeddingBag)
    assert all(a is b for a, b in zip(model.parameters(), params, strict=True))
    assert model.output.weight is model.words.weight
    close(model(IDS), expected)
    assert calls == [1]

    plain = Tied()
    for source, target, value in [(model, plain, 2), (plain, model, 3)]:
        torch.nn.init.constant_(source.words.weight, value)
        target.load_state_dict(source.state_dict())
        close(target.words(IDS), torch.full((4, 3, 6), value))


@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize(
    ("ours", "options", "theirs"),
    [
        (torch.optim.SGD, {}, torch.optim.SGD),
        (rm.optim.Adagrad, {"eps": 1e-8}, torch.optim.Adagrad),
        (rm.optim.SGD, {"weight_decay": 0.5, "decay": "exact"}, torch.optim.SGD),
    ],
)
@pytest.mark.parametrize("optimizer_first", [False, True])
def test_a_tied_table_trains_as_before(path, ours, options, theirs, sparse, optimizer_first):
    plain, model = Tied(), Tied()
    if not optimizer_first:
        rm.convert(model, sparse)
    optimizer = ours(model.parameters(), lr=0.1, **options)
    rm.convert(model, sparse)
    shared = {key: value for key, value in options.items() if key != "decay"}
    for own, stepper in [(model, optimizer), (plain, theirs(plain.parameters(), lr=0.1, **shared))]:
        for ids in IDS.split(1):
            stepper.zero_grad()
            own(ids).backward()
            torch.nn.utils.clip_grad_norm_(own.parameters(), 2.0)
            stepper.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_a_subclass_keeps_its_own_methods_and_can_be_copied():
    module = rm.convert(Initialised(9, 6))
    for own in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert isinstance(own, Initialised)
        assert isinstance(own, rm.Embedding)
        torch.nn.init.zeros_(own.weight)
        own.reset_parameters()
        close(own(IDS), torch.ones(4, 3, 6))


def test_what_computes_something_else_is_left_alone():
    patched, pruned, bounded = (torch.nn.Embedding(9, 6) for _ in range(3))
    patched.forward = lambda ids: ids
    prune.l1_unstructured(pruned, "weight", 0.5)
    parametrize.register_parametrization(bounded, "weight", torch.nn.Tanh())
    model = torch.nn.ModuleList([Scaled(9, 6), patched, pruned, bounded])
    kinds = list(map(type, model))
    assert list(map(type, rm.convert(model))) == kinds
    assert not any(module.sparse for module in model)


def test_frozen_meta_and_rowmills_own_modules():
    frozen = torch.nn.Embedding.from_pretrained(torch.ones(9, 6))
    tables = rm.Tables({"a": rm.Table(9, 6)})
    rm.convert(torch.nn.ModuleList([frozen, tables]), sparse=False)
    assert not frozen(IDS).requires_grad
    assert all(stack.sparse for stack in tables.stacks)
    assert rm.convert(torch.nn.Embedding(9, 6, device="meta"))(IDS.to("meta")).shape == (4, 3, 6)
    with pytest.raises(TypeError, match=r"torch\.nn\.Module, not list"):
        rm.convert([frozen])
