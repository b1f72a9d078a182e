"""Requests to a fused model."""

import copy
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import rowmill as rm
from rowmill.fusion import prepared, program, trace
from rowmill.kernels.jit import launch
from rowmill.ops.lookup import forward
from rowmill.recipes.models import DeepFM, Field
from tests.fusion.support import Formula, assert_near, twins

FIELDS = [Field("a", 50, 8), Field("b", 50, 8), Field("words", 50, 20, text=True)]


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def native_calls(monkeypatch):
    """The number of native calls that `function(*args)` makes once it is warm, and its result."""
    calls, run = [], launch.run
    for module in (launch, program, forward):
        monkeypatch.setattr(module, "run", lambda given: calls.append(given) or run(given))

    def counting(*args, served=prepared.served):
        function = served(*args)
        return lambda given: calls.append(given) or function(given)

    monkeypatch.setattr(prepared, "served", counting)

    def count(function, *args):
        for _ in range(3):
            function(*args)
        calls.clear()
        result = function(*args)
        return len(calls), result

    return count


def request(size, form="matrix"):
    numbers, ids = torch.randn(size, 3), torch.randint(50, (size, 3))
    if form == "flat":
        offsets = nn.functional.pad(torch.randint(1, 4, (3 * size,)).cumsum(0), (1, 0))
        ids = torch.randint(50, (int(offsets[-1]),))
        return numbers, ids, offsets, torch.rand(len(ids))
    return numbers, dict(zip(("a", "b", "words"), ids.T, strict=True)) if form == "dict" else ids


@pytest.mark.parametrize("form", ["matrix", "flat", "dict"])
@pytest.mark.parametrize("bits", [0, 8])
def test_it_is_one_native_call(native_calls, form, bits):
    plain, fused = twins(DeepFM(FIELDS, 3, 2).eval())
    if bits:
        plain, fused = rm.quantize(plain, bits), rm.quantize(fused, bits)
    for size in (1, 1, 1, 4, 5, 5, 5, 700):
        given = request(size, form)
        calls, found = native_calls(fused, *given)
        assert calls == 1
        assert_near(found, plain(*given), 1e-5)


def test_several_lookups_are_one_native_call(native_calls):
    def towers(self, ids, words):
        return (self.user(ids[:, 0]) * self.item(ids[:, 1:]).sum(1) + self.text(words)).sum(1)

    parts = {"user": rm.Embedding(9, 4), "item": rm.Embedding(9, 4), "text": rm.EmbeddingBag(9, 4)}
    plain, fused = twins(Formula(towers, **parts))
    for size in (1, 6):
        given = torch.randint(9, (size, 3)), torch.randint(9, (size, 5))
        calls, found = native_calls(fused, *given)
        assert calls == 1
        assert_near(found, plain(*given), 1e-6)
    plain.text.mode = fused.text.mode = "max"
    assert_near(fused(*given), plain(*given), 1e-6)


def test_a_request_that_differs_only_in_its_layout():
    plain, fused = twins(DeepFM(FIELDS, 3, 2).eval())
    numbers, ids = request(3)
    for given in [
        (numbers, ids.T),
        (numbers.T, ids),
        (numbers, ids.int()),
        (numbers, ids[:1].expand(3, 3)),
        (torch.complex(numbers, numbers).conj().imag, ids),
    ]:
        for _ in range(2):
            assert_near(fused(numbers, ids), plain(numbers, ids), 1e-5)
        assert_near(fused(*given), plain(*given), 1e-5)


def test_bad_requests_get_the_usual_errors():
    fused, (numbers, ids) = rm.fuse(DeepFM(FIELDS, 3, 2).eval()), request(2)
    flat = request(2, "flat")
    for error, message, given in [
        (IndexError, "outside table 'a'", (numbers, ids + 50)),
        (TypeError, "int32 or int64", (numbers, ids.double())),
        (TypeError, "dense tensor", (numbers, ids.to_sparse())),
        (ValueError, "offsets", (*flat[:2], flat[2].flip(0), flat[3])),
        (ValueError, "sample weights", (*flat[:3], flat[3][1:])),
        (RuntimeError, "[Ss]izes", (numbers[:1], *flat[1:])),
        (RuntimeError, "[Ss]izes", (request(3)[0], *flat[1:])),
    ]:
        expected = [fused(*flat), fused(numbers, ids), fused(numbers, ids)]
        with pytest.raises(error, match=message):
            fused(*given)
        assert torch.equal(fused(numbers, ids), expected[-1])


def test_it_follows_training_with_exact_decay():
    plain, fused = twins(DeepFM(FIELDS, 3, 2).eval())
    given, seen, results = request(1), request(9), []
    for model in (plain, fused):
        optimizer = rm.optim.AdagradW(model.parameters(), weight_decay=1, decay="exact")
        results.append([])
        for _ in range(3):
            results[-1] += model(*given), model(*given)
            with torch.enable_grad():
                model(*seen).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_threads_share_a_model_from_its_first_call(monkeypatch):
    monkeypatch.setattr(trace, "_MOST_GEOMETRIES", 3)
    plain = DeepFM(FIELDS, 3, 2).eval()
    requests = [request(size, form) for size in (1, 3, 70, 200) for form in ("matrix", "flat")]
    alone, shared = (rm.fuse(copy.deepcopy(plain)) for _ in range(2))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(torch.inference_mode()(lambda given: shared(*given)), requests * 30))
    torch.testing.assert_close(found, [alone(*given) for given in requests] * 30, atol=0, rtol=0)


class Counting(TorchDispatchMode):
    products = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.products += func is torch.ops.aten.addmm.default
        return func(*args, **kwargs or {})


def test_a_repeated_request_still_follows_torchs_modes():
    plain, fused = twins(nn.Sequential(nn.Linear(40, 20), nn.Tanh()))
    given = torch.randn(1, 40)

    def dispatched(model):
        with Counting() as mode:
            return model(given) * mode.products

    def autocast(model):
        with torch.autocast("cpu"):
            return model(given)

    def dual(model):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(model(forward_ad.make_dual(given, given))).tangent

    def mapped(model):
        return torch.vmap(model)(given[None])

    def differentiated(model):
        with torch.enable_grad():
            return torch.autograd.grad(model(given).sum(), model[0].bias)

    for use in (dispatched, autocast, dual, mapped, differentiated):
        fused(given), fused(given)
        assert fused.forward.latest.whole_call is not None
        torch.testing.assert_close(use(fused), use(plain))


def test_a_repeated_request_keeps_nothing_alive():
    model, given = rm.fuse(DeepFM(FIELDS, 3, 1).eval()), request(64)
    model(*given)
    before = list(map(sys.getrefcount, given))
    results = [weakref.ref(model(*given)) for _ in range(3)]
    assert model.forward.latest.whole_call is not None
    assert [result() for result in results] == [None] * 3
    assert list(map(sys.getrefcount, given)) == before
