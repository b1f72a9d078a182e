"""Process groups that start once, and then run one function after another on all their ranks."""

import datetime
import multiprocessing
import os
import traceback

import pytest

PATIENCE = 120  # seconds; the first calls may have to compile kernels


def serve(rank, size, store, pipe):
    import torch
    import torch.distributed as dist

    from rowmill.distributed.joining import batch_scheduling

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=PATIENCE)
    with batch_scheduling():
        dist.init_process_group("gloo", f"file://{store}", timeout, size, rank)
    while True:
        function, args = pipe.recv()
        try:
            pipe.send((True, function(*args)))
        except BaseException:
            pipe.send((False, f"on rank {rank}: {traceback.format_exc()}"))


class Group:
    def __init__(self, size, store):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", "tests.distributed.support"])
        self.pipes, self.processes = [], []
        for rank in range(size):
            near, far = context.Pipe()
            self.pipes.append(near)
            self.processes.append(context.Process(target=serve, args=(rank, size, store, far)))
            self.processes[-1].start()

    def run(self, function, args):
        for pipe in self.pipes:
            pipe.send((function, args))
        results = {}
        while waiting := [pipe for pipe in self.pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, PATIENCE)
            assert ready, "the ranks hang"
            for pipe in ready:
                passed, results[pipe] = pipe.recv()
                if not passed:
                    pytest.fail(results[pipe], pytrace=False)
        return [results[pipe] for pipe in self.pipes]

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()


@pytest.fixture(scope="session")
def on_ranks(tmp_path_factory):
    """`on_ranks(size, function, *args)` gives each rank's result."""
    groups = {}

    def run(size, function, *args):
        if size not in groups:
            groups[size] = Group(size, tmp_path_factory.mktemp("ranks") / "store")
        try:
            return groups[size].run(function, args)
        except BaseException:
            groups.pop(size).stop()
            raise

    yield run
    for group in groups.values():
        group.stop()
