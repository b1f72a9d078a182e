"""`torch.compile` and `torch.export` must give what the modules give by themselves."""

import copy
import io
import shutil
from pathlib import Path

import pytest
import torch

import rowmill as rm
from tests.reference import close, seeded

IDS = torch.randint(7, (5, 3), generator=seeded())


class Model(torch.nn.Module):
    def __init__(self, sparse=True, max_norm=None):
        super().__init__()
        torch.manual_seed(0)
        self.words = rm.Embedding(7, 6, padding_idx=0, sparse=sparse, max_norm=max_norm)
        self.bag = rm.EmbeddingBag(7, 6, mode="mean", sparse=sparse)
        specs = {"a": rm.Table(7, 6), "b": rm.Table(8, 6, pooling="max", features=["x", "y"])}
        self.tables = rm.Tables(specs).requires_grad_(sparse)
        self.head = torch.nn.Linear(30, 1)

    def forward(self, ids):
        offsets = torch.arange(ids.shape[0]) * 3
        parts = [self.words(ids).sum(1), self.bag(ids.flatten(), offsets), self.tables(ids)]
        return self.head(torch.cat(parts, 1).tanh())


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def decayed(**options):
    """A model whose idle rows owe much decay."""
    model = Model(**options)
    optimizer = rm.optim.SGD(model.parameters(), lr=0.1, weight_decay=2.0, decay="exact")
    model(IDS[:1]).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    optimizer.step()
    return model, optimizer


@pytest.mark.parametrize(
    ("sparse", "training", "max_norm"), [(True, True, 1.0), (True, False, None), (False, True, 1.0)]
)
def test_training(sparse, training, max_norm):
    pairs = [decayed(sparse=sparse, max_norm=max_norm) for _ in range(2)]
    for number, (model, optimizer) in enumerate(pairs):
        model.train(training)
        call = torch.compile(model, backend="aot_eager", fullgraph=not sparse) if number else model
        step = torch.compile(optimizer.step, backend="aot_eager") if number else optimizer.step
        for ids in (IDS[:2], IDS[2:4]):
            optimizer.zero_grad()
            call(ids).square().sum().backward()
            step()
    (expected, _), (actual, _) = pairs
    assert type(actual.bag.weight.grad) is type(expected.bag.weight.grad)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


@pytest.mark.parametrize("kind", [rm.optim.SGD, torch.optim.SGD])
def test_a_whole_step_compiles_around_the_kernels(kind):
    theirs, traced = torch.nn.Embedding(7, 6), set()
    ours = rm.convert(copy.deepcopy(theirs))

    def backend(graph, _):
        traced.add(graph.compile_subgraph_reason.user_stack[0].filename)
        return graph

    def step(module, optimizer, ids):
        optimizer.zero_grad()
        module(ids).square().sum().backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 0.5)
        optimizer.step()

    for ids in (IDS[:2], IDS[2:]):
        step(theirs, torch.optim.SGD(theirs.parameters(), lr=0.1), ids)
        torch.compile(step, backend=backend)(ours, kind(ours.parameters(), lr=0.1), ids)
    close(ours.weight, theirs.weight)
    assert traced
    assert not [name for name in traced if Path(name).is_relative_to(Path(rm.ops.__file__).parent)]


@pytest.mark.parametrize("max_norm", [None, 1.0])
def test_inference_is_one_graph_for_any_batch(max_norm):
    model, _optimizer = decayed(max_norm=max_norm)
    twin = copy.deepcopy(model.eval())
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with torch.inference_mode():
        for ids in (IDS[:2], IDS[:3], IDS):
            close(compiled(ids), twin(ids))
        with pytest.raises(IndexError, match="id -1 at position"):
            compiled(torch.full((4, 3), -1))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_one_graph_with_autograd_left_on_serves_but_does_not_train():
    model, _optimizer = decayed()
    out = torch.compile(model.eval(), backend="aot_eager", fullgraph=True)(IDS)
    close(out, model(IDS))
    with pytest.raises(RuntimeError, match="cannot be trained under fullgraph"):
        out.sum().backward()
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="sparse gradients"):
        torch.compile(model.train(), backend="aot_eager", fullgraph=True)(IDS)


@torch.no_grad()
def test_modules_that_differ_only_in_settings_share_no_graph():
    call = torch.compile(lambda module, ids: module(ids), backend="eager", fullgraph=True)
    batch = {"a": (IDS[0], torch.tensor([0, 1, 3]), torch.rand(3)), "b": IDS[:2]}
    for pooling, padding in [("sum", None), ("mean", None), ("mean", 2), ("mean", 4)]:
        bag = rm.EmbeddingBag(7, 6, mode=pooling, padding_idx=padding)
        tables = rm.Tables({n: rm.Table(7, 6, pooling=pooling, padding_idx=padding) for n in "ab"})
        close(call(bag, IDS), bag(IDS))
        close(call(tables, batch), tables(batch))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_plain_torch_with_decayed_rows(strict):
    model, _optimizer = decayed()
    expected = model.eval()(IDS)
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(model, (IDS[:2],), dynamic_shapes=shapes, strict=strict)
    assert not any("rowmill" in str(node.target) for node in program.graph.nodes)
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    close(loaded(IDS), expected)
    close(model(IDS), expected)
    for bad in (7, -1):
        with pytest.raises(IndexError):
            loaded(torch.full((2, 3), bad))


def test_exported_offsets_may_vary_and_are_checked():
    bag = rm.EmbeddingBag(7, 6, mode="max", padding_idx=2).eval()
    ids, free = IDS.flatten(), {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(bag, (ids, torch.tensor([0, 2])), dynamic_shapes=(free, free))
    arguments = (ids[:9], torch.tensor([0, 4, 4]))
    close(program.module()(*arguments), bag(*arguments))
    with pytest.raises(IndexError):
        program.module()(ids, torch.tensor([0, 4, 3]))


@pytest.mark.skipif(shutil.which("c++") is None, reason="inductor needs a C++ compiler")
@torch.no_grad()
def test_the_default_backend():
    bag = rm.EmbeddingBag(7, 6, sparse=True)
    optimizer = rm.optim.SGD(bag.parameters(), lr=0.1, weight_decay=2.0, decay="exact")
    expected = 0.8 * bag.weight[IDS].mean(1)
    optimizer.step()
    close(torch.compile(bag, fullgraph=True)(IDS), expected)


def test_compiling_is_not_taken_for_exporting(monkeypatch):
    """The compiler of torch 2.10 and 2.11 replaces `is_exporting()` with True."""
    real = torch.compiler.is_exporting
    monkeypatch.setattr(
        torch.compiler, "is_exporting", lambda: torch.compiler.is_dynamo_compiling() or real()
    )
    for keys in (None, rm.Keys()):
        tables = rm.Tables({"a": rm.Table(7, 6, keys=keys)})
        torch.compile(tables, backend="eager")(IDS[:, :1]).sum().backward()
        assert tables.a.weight.grad.is_sparse
