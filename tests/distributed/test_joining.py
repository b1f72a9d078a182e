"""Meeting again in a store that still holds what earlier attempts left."""

import datetime
import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from rowmill.distributed.joining import agree_on_prefix, join


def connect(path, seconds=60.0):
    store = dist.FileStore(str(path), -1)
    store.set_timeout(datetime.timedelta(seconds=seconds))
    return store


def attempt(stores, order):
    with ThreadPoolExecutor(len(order)) as pool:
        calls = []
        for rank in order:
            calls.append(pool.submit(agree_on_prefix, stores[rank], rank, len(order)))
            time.sleep(0.02)
        [name] = {call.result() for call in calls}
    return name


def test_each_attempt_has_one_new_name_whoever_comes_first(tmp_path):
    stores = [connect(tmp_path / "store") for _ in range(3)]
    orders = [(0, 1, 2), (2, 1, 0), (1, 0), (1, 0, 2)]
    assert len({attempt(stores, order) for order in orders}) == len(orders)


def test_ranks_that_gave_up_halfway_do_not_mislead_the_next(tmp_path):
    stores = [connect(tmp_path / "store") for _ in range(2)]
    impatient = connect(tmp_path / "store", 0.05)
    with pytest.raises(RuntimeError, match="Timeout"):
        agree_on_prefix(impatient, 1, 2)
    with pytest.raises(RuntimeError, match="rank 1 of 2 has not joined"):
        agree_on_prefix(impatient, 0, 2)
    assert attempt(stores, (0, 1)) != attempt(stores, (1, 0))


def work(port, rank, restarts):
    os.environ.update(
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo",
        WORLD_SIZE="2",
        RANK=str(rank),
        TORCHELASTIC_RESTART_COUNT=str(restarts),
        TORCHELASTIC_USE_AGENT_STORE="True",
    )
    assert join() == 2
    dist.all_reduce(total := torch.tensor(rank + 1))
    assert total == 3


def test_ranks_meet_whatever_their_machines_restart_counts():
    """A machine counts only its own failures, and its replacement starts again from 0."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "tests.distributed.support"])
    for counts in [(0, 0), (1, 0), (0, 0)]:
        ranks = [context.Process(target=work, args=(store.port, *own)) for own in enumerate(counts)]
        try:
            for rank in ranks:
                rank.start()
            for rank in ranks:
                rank.join(60)
            assert [rank.exitcode for rank in ranks] == [0, 0]
        finally:
            for rank in ranks:
                rank.kill()
