"""Lookups from several threads, from forked children and from a DataLoader's workers."""

import copy
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import rowmill as rm
from tests.reference import bag_of, close, seeded

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
forking = pytest.mark.skipif(sys.platform != "linux", reason="forks")

WEIGHT = torch.randint(-4, 5, (50, 16), generator=seeded()).float()  # whose sums are exact
IDS = torch.randint(50, (8, 4096, 10), generator=seeded())  # a batch is worth several threads


@pytest.fixture(autouse=True)
def _two_threads(set_threads):
    set_threads(2)


@pytest.fixture
def in_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as pool:
        yield lambda function, items: list(pool.map(function, items))
    sys.setswitchinterval(interval)


def test_threads_share_a_module_and_keep_their_own_errors(in_threads):
    tables = rm.Tables({"a": rm.Table(50, 16, weight=WEIGHT)})

    def serve(number):
        ids = IDS[number % 8, : 1 + number * 17]
        with torch.inference_mode(number % 2 == 0):
            if number % 5 == 0:
                with pytest.raises(IndexError, match=f"id {-number - 1} "):
                    tables({"a": torch.full_like(ids, -number - 1)})
            out = tables({"a": ids})
        assert out.requires_grad == number % 2
        return torch.equal(out, WEIGHT[ids].sum(1))

    assert all(in_threads(serve, range(200)))


@pytest.mark.parametrize("kind", [rm.optim.SGD, torch.optim.SGD])
def test_backward_passes_in_threads_all_add_up(in_threads, kind):
    bag = bag_of(WEIGHT)
    optimizer = kind(bag.parameters(), lr=1.0)
    batches = IDS.view(64, -1, 10)
    in_threads(lambda ids: bag(ids).sum().backward(), batches)
    optimizer.step()
    close(bag.weight, WEIGHT - IDS.flatten().bincount()[:, None], 0)


def train(bag, batches=IDS[:3]):
    optimizer = rm.optim.AdagradW(bag.parameters())
    for ids in batches:
        optimizer.zero_grad()
        bag(ids).backward(torch.ones(1, 16).expand(len(ids), -1))
        torch.nn.utils.clip_grad_norm_(bag.parameters(), 1.0)
        optimizer.step()
    return bag.weight.detach()


def test_threads_train_models_of_their_own(in_threads):
    expected = train(bag_of(WEIGHT))
    assert all(torch.equal(w, expected) for w in in_threads(train, map(bag_of, [WEIGHT] * 8)))


def in_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(30)
    child.kill()
    child.join()
    assert child.exitcode == 0


@forking
@pytest.mark.parametrize(
    "options", [{}, {"mode": "max"}, {"max_norm": 5.0}, {"scale_grad_by_freq": True}]
)
def test_a_child_forked_after_two_threads_were_used_looks_up(options):
    bag = bag_of(WEIGHT, **options)
    expected, distinct = bag(IDS[0]), rm.unique(IDS)

    def child():
        for ids in (IDS[0], IDS[0].t().contiguous().t()):
            close(bag(ids), expected)
        assert torch.equal(rm.unique(IDS), distinct)

    in_child(child)
    child()  # the parent's threads come back


@forking
def test_a_forked_child_trains_shared_memory():
    bag = bag_of(WEIGHT).share_memory()
    expected = train(copy.deepcopy(bag))
    in_child(lambda: train(bag))
    assert torch.equal(bag.weight, expected)


@pytest.mark.parametrize("start", [pytest.param("fork", marks=forking), "spawn"])
def test_loader_workers(start):
    bag = bag_of(WEIGHT, freeze=True)
    expected = [bag(ids) for ids in IDS]
    loader = DataLoader(
        IDS, None, collate_fn=bag, num_workers=1, multiprocessing_context=start, timeout=60
    )
    for actual, right in zip(loader, expected, strict=True):
        assert torch.equal(actual, right)
