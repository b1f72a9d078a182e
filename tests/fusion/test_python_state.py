"""A fused model does what the plain one would, whatever its Python reads, draws or changes."""

import argparse
import collections
import dataclasses
import functools
import gc
import itertools
import os
import random
import sys
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import rowmill as rm
from rowmill.recipes.models import DeepFM, Field
from tests.fusion.support import Formula, assert_near, is_fused

# A kind of state is made afresh for each model. It gives a function that reads a number from the
# state, and one that changes the state with a new number.
KINDS = {}


def kind(make):
    KINDS[make.__name__] = make
    return make


def attribute_of(holder):
    holder.rate = 1.0
    return lambda: holder.rate, lambda new: setattr(holder, "rate", new)


def item_of(holder, key):
    return lambda: holder[key], lambda new: holder.__setitem__(key, new)


def unchanged(read):
    return read, lambda new: None


KINDS.update(
    namespace=lambda model: attribute_of(argparse.Namespace()),
    python_module=lambda model: attribute_of(types.ModuleType("config")),
    class_attribute=lambda model: attribute_of(type("Settings", (), {})),
    slot=lambda model: attribute_of(type("Slotted", (), {"__slots__": ("rate",)})()),
    module_attribute=attribute_of,
    long_list=lambda model: item_of([1.0] * 300, 299),
    deque=lambda model: item_of(collections.deque([1.0]), 0),
    array=lambda model: item_of(np.ones(300, dtype=np.float32), 299),
    tensor=lambda model: item_of(torch.ones(2), 1),
    python_draw=lambda model: unchanged(lambda: random.random()),
    python_choice=lambda model: unchanged(lambda: random.choice([1.0, 2.0, 3.0])),
    python_branch=lambda model: unchanged(lambda: 2.0 if random.random() < 0.5 else 1.0),
    numpy_draw=lambda model: unchanged(lambda: float(np.random.rand())),
    numpy_generator=lambda model: unchanged(np.random.default_rng(0).random),
    torch_draw=lambda model: unchanged(lambda: torch.rand(())),
    iterator=lambda model: unchanged(functools.partial(next, itertools.cycle([1.0, 2.0, 0.5]))),
)


@kind
def python_generator(model):
    own = random.Random(0)
    return unchanged(lambda: own.random())


@kind
def closure(model):
    rate = 1.0

    def change(new):
        nonlocal rate
        rate = new

    return lambda: rate, change


@kind
def global_variable(model):
    variables = {"rate": 1.0}
    return eval("lambda: rate", variables), lambda new: variables.update(rate=new)


@kind
def deep_setting(model):
    model.config = {"model": {"head": [{"rate": 1.0}]}}
    return (
        lambda: model.config["model"]["head"][0]["rate"],
        lambda new: model.config["model"]["head"][0].update(rate=new),
    )


@kind
def order_of_a_dict(model):
    rates = {"a": 1.0, "b": 2.0}

    def change(new):
        first = next(iter(rates))
        rates[first] = rates.pop(first)

    return lambda: next(iter(rates.values())), change


@kind
def member_of_a_set(model):
    flags = set()
    return lambda: 2.0 if "on" in flags else 1.0, lambda new: flags.__ixor__({"on"})


@kind
def new_attribute(model):
    return lambda: getattr(model, "late", 1.0), lambda new: setattr(model, "late", new)


@kind
def caught_error(model):
    def read():
        try:
            return model.absent
        except AttributeError:
            return 1.0

    return read, lambda new: setattr(model, "absent", new)


@kind
def cached_function(model):
    rates = [1.0]
    cached = functools.cache(lambda: rates[0])
    return lambda: cached(), lambda new: rates.insert(0, new)


@kind
def rolling_window(model):
    window = collections.deque([1.0, 2.0, 3.0], maxlen=3)
    return lambda: window.append(window[0]) or window[0], window.append


@kind
def order_of_an_ordered_dict(model):
    rates = collections.OrderedDict(a=1.0, b=2.0)
    return lambda: [*rates.values()][0], lambda new: rates.move_to_end(next(iter(rates)))  # noqa: RUF015


@kind
def frozen_parameter(model):
    model.spare = nn.Parameter(torch.ones(1))
    return (
        lambda: 2.0 if model.spare.requires_grad else 1.0,
        lambda new: model.spare.requires_grad_(not model.spare.requires_grad),
    )


@kind
def environment(model):
    name = f"ROWMILL_TEST_{id(model)}"
    weakref.finalize(model, os.environ.pop, name, None)
    return lambda: float(os.environ.get(name, "1")), lambda new: os.environ.update({name: str(new)})


@kind
def method_of_a_class(model):
    class Base:
        def rate(self):
            return 1.0

    class Helper(Base):
        pass

    helper, classes = Helper(), itertools.cycle([Base, Helper])
    return lambda: helper.rate(), lambda new: setattr(next(classes), "rate", lambda self: new)


@kind
def forward_of_a_class(model):
    class Layer(nn.Module):
        def forward(self):
            return 1.0

    model.patched = Layer()
    return lambda: model.patched(), lambda new: setattr(Layer, "forward", lambda self: new)


@kind
def forward_of_an_instance(model):
    model.inner = nn.Identity()
    return lambda: model.inner(1.0), lambda new: setattr(model.inner, "forward", lambda _: new)


@kind
def property_of_a_class(model):
    holder = type("Holder", (), {"rate": property(lambda self: 1.0)})()
    return lambda: holder.rate, lambda new: setattr(type(holder), "rate", property(lambda _: new))


@kind
def default_argument(model):
    def rate(value=1.0):
        return value

    return lambda: rate(), lambda new: setattr(rate, "__defaults__", (new,))


@kind
def schedule(model):
    class WarmUp:
        steps = 0

        def next(self):
            self.steps += 1
            return min(self.steps / 10, 1.0)

    model.schedule = WarmUp()
    return lambda: model.schedule.next(), lambda new: setattr(model.schedule, "steps", 2)


@kind
def annealing(model):
    model.temperature = 2.0

    def read():
        model.temperature *= 0.9
        return model.temperature

    return read, lambda new: setattr(model, "temperature", new)


@kind
def replaced_buffer(model):
    model.register_buffer("total", torch.ones(()))

    def read():
        model.total = model.total * 0.5 + 1
        return model.total

    return read, lambda new: model.total.fill_(new)


@kind
def mode_of_a_submodule(model):
    model.part = nn.Identity()
    return (
        lambda: 2.0 if model.part.training else 1.0,
        lambda new: model.part.train(not model.part.training),
    )


def model_reading(names):
    torch.manual_seed(0)
    model = Formula(None, layer=nn.Linear(3, 3))
    readers, changers = zip(*(KINDS[name](model) for name in names), strict=True)

    def forward(self, x):  # without a loop, in which TorchDynamo could not resume after a break
        y = self.layer(x).tanh()
        first = (y * readers[0]()).sigmoid() + x
        second = (y * readers[1]()).sigmoid() + x
        third = (y * readers[2]()).sigmoid() + x
        return torch.stack([first, second, third], 1)

    model.function = forward
    return model, changers


def assert_follows(names, generator):
    (plain, plain_changes), (fused, fused_changes) = model_reading(names), model_reading(names)
    rm.fuse(fused)
    x = torch.randn(5, 3)
    for number in [None, *generator.sample([*range(len(names))] * 2, 2 * len(names))]:
        new, seed, results = generator.uniform(0.5, 3), generator.randrange(1000), []
        for model, changes in ((plain, plain_changes), (fused, fused_changes)):
            if number is not None:
                changes[number](new)
            for set_seed in (random.seed, np.random.seed, torch.manual_seed):
                set_seed(seed)
            with torch.no_grad():
                results.append(torch.stack([model(x) for _ in range(3)], 2))
        for place, name in enumerate(names):
            assert_near(results[1][:, place], results[0][:, place], 1e-5, name)
    assert fused.forward.findings.stretches


@pytest.mark.parametrize("start", range(0, len(KINDS), 3))
def test_state_that_changes_between_calls(start):
    names = random.Random(0).sample(list(KINDS), len(KINDS))
    assert_follows((names * 2)[start : start + 3], random.Random(start))


def test_a_count_of_steps_needs_few_traces_and_stays_compiled():
    def forward(self, x):
        self.steps += 1
        self.last = self.layer(x) * min(self.steps / 20, 1.0)
        return self.last.tanh()

    model, x = rm.fuse(Formula(forward, steps=0, layer=nn.Linear(3, 3))), torch.randn(5, 3)
    for step in range(1, 30):
        found = model(x)
        assert_near(model.last, model.layer(x) * min(step / 20, 1))
        assert model.steps == step
    assert is_fused(found)
    assert model.forward.findings.traces <= 3


def test_state_that_never_repeats_runs_in_torch():
    model = rm.fuse(Formula(lambda m, x: x * len(m.text), text=""))
    for length in range(1, 40):
        model.text += "a"
        assert_near(model(torch.ones(2, 2)), torch.full((2, 2), float(length)))
    assert len(model.forward.findings.stretches) <= 8


@dataclasses.dataclass
class Batch:
    x: torch.Tensor


@pytest.mark.parametrize("frozen", [False, True])
def test_other_containers_as_arguments_and_results(frozen):
    def forward(_, mapping, batch, plain):
        plain["y"] = plain.pop("x") * mapping["x"] + batch.x
        return Batch(plain["y"].tanh())

    model, x = rm.fuse(Formula(forward), frozen=frozen), torch.randn(3, 2, requires_grad=True)
    for _ in range(2):
        found = model(collections.UserDict(x=x), Batch(x), plain := {"x": x})
        assert is_fused(found.x)
        assert_near(found.x, (x * x + x).tanh())
        assert list(plain) == ["y"]


def test_frozen_still_notices_what_it_can_for_nothing():
    def forward(self, x):
        self.calls += 1
        return x * self.calls

    model = rm.fuse(Formula(forward, calls=0), frozen=True)
    assert [model(torch.ones(2, 2))[0, 0].item() for _ in range(3)] == [1, 2, 3]


def test_stock_models_need_no_tracer_until_their_python_is_somebody_elses(monkeypatch):
    class Scaled(DeepFM):
        def forward(self, numbers, ids):
            return super().forward(numbers, ids) * settings["rate"]

    fields, settings = [Field("a", 9, 4), Field("b", 9, 4)], {"rate": 1.0}
    given = torch.randn(5, 3), torch.randint(9, (5, 2))
    stock, scaled = DeepFM(fields, 3, 1).eval(), Scaled(fields, 3, 1).eval()
    scaled.load_state_dict(stock.state_dict())
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "rowmill.fusion.traced_model", None)
        expected = rm.fuse(stock)(*given)
    assert is_fused(expected)
    rm.fuse(scaled)(*given)
    settings["rate"] = 3.0
    assert_near(scaled(*given), expected * 3)
    monkeypatch.setattr(DeepFM, "head", lambda self, numbers, rows: numbers * settings["rate"])
    for settings["rate"] in (3.0, 4.0):
        assert_near(stock(*given), given[0] * settings["rate"])


def test_without_the_tracer_a_model_runs_as_written(monkeypatch):
    monkeypatch.setitem(sys.modules, "rowmill.fusion.traced_model", None)
    model, x = rm.fuse(Formula(lambda _, x: x * 2)), torch.ones(2, 2, requires_grad=True)
    with pytest.warns(UserWarning, match="cannot use TorchDynamo"):
        assert not is_fused(model(x))
    assert torch.equal(model(x), x * 2)


def test_the_users_own_compiler_and_memory_are_left_alone():
    from torch._dynamo import config

    model = Formula(lambda m, ids: m.layer(m.rows(ids)), layer=nn.Linear(4, 4))
    model.rows, ids, graphs = rm.Embedding(5, 4), torch.tensor([1, 2]), []
    before = config.get_config_copy()
    expected = rm.fuse(model)(ids).detach()
    assert config.get_config_copy() == before
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_near(compiled(ids), expected)
    assert graphs
    assert not any("look_up_by_id" in graph.code for graph in graphs)

    other = rm.fuse(Formula(model.function, layer=nn.Linear(4, 4), rows=rm.Embedding(5, 4)))
    other(ids)
    weights = list(map(weakref.ref, other.parameters()))
    del other
    gc.collect()
    assert [weight() for weight in weights] == [None] * 3


@torch.no_grad()
def test_a_numpy_array_of_indices_is_compiled_and_followed():
    model = Formula(lambda m, x: x.tanh()[:, m.columns] * 2, columns=np.array([0, 2]))
    x = torch.randn(5, 4)
    rm.fuse(model, strict=True)
    for change in (
        lambda: None,
        lambda: model.columns.fill(3),
        lambda: setattr(model, "columns", np.array([1])),
    ):
        change()
        for _ in range(3):
            assert_near(model(x), x.tanh()[:, model.columns] * 2)


@pytest.mark.parametrize("kind", [nn.Embedding, rm.Embedding])
def test_a_replaced_table_is_freed(kind):
    model, ids = (
        rm.fuse(Formula(lambda m, ids: m.rows(ids).tanh(), rows=kind(5, 4))),
        torch.arange(3),
    )
    model(ids)
    old, model.rows = weakref.ref(model.rows.weight), kind(9, 6)
    assert_near(model(ids), model.rows.weight[:3].tanh())
    gc.collect()
    assert old() is None


def test_an_attribute_that_the_first_call_adds():
    def keeps(self, x):
        self.last = x.tanh()
        return self.last * 2

    def counts(self, x):
        try:
            self.calls += 1
        except AttributeError:
            self.calls = 1
        return x * self.calls

    x, keeping, counting = torch.ones(2, 2), rm.fuse(Formula(keeps)), rm.fuse(Formula(counts))
    for step in (1, 2, 3):
        assert_near(keeping(x * step), keeping.last * 2)
        assert_near(counting(x), x * step)
    assert len(keeping.forward.findings.stretches) == 1


def test_lazy_layers_use_up_the_random_numbers_that_they_draw():
    found = []
    for prepare in (lambda model: model, rm.fuse):
        torch.manual_seed(0)
        model = prepare(nn.Sequential(nn.LazyLinear(4), nn.Tanh()))
        found.append([model(torch.randn(3, 5)) for _ in range(2)][-1])
    assert is_fused(found[1])
    assert_near(found[1], found[0])


@pytest.mark.filterwarnings("error:To copy construct")
def test_offsets_in_a_numpy_array_are_added_to_ids_without_a_warning():
    def forward(self, ids):
        return self.table(ids + ids.new_tensor(self.offsets).unsqueeze(0)).sum(1).tanh()

    model = rm.fuse(Formula(forward, table=nn.Embedding(9, 4), offsets=np.array([0, 3])))
    ids = torch.tensor([[0, 1], [2, 2]])
    for model.offsets[1] in (3, 5):
        assert_near(model(ids), forward(model, ids))
