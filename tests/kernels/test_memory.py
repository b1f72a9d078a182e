"""What a step allocates follows the batch, never the table."""

import _thread
import operator
import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch
from torch.profiler import profile

import rowmill as rm
from rowmill.kernels.jit import memory
from tests.reference import seeded


def bytes_allocated(rows, batch, monkeypatch, **options):
    """By torch and as scratch, in a second step; the first makes the state."""
    tables = rm.Tables({"a": rm.Table(rows, 16), "b": rm.Table(rows, 16)})
    optimizer = rm.optim.AdagradW(tables.parameters(), **options)
    ids = torch.stack([torch.randperm(1000, generator=seeded(n))[:batch] for n in range(2)], 1)

    def step():
        tables(ids).sum().backward()
        torch.nn.utils.clip_grad_norm_(tables.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    step()
    sizes, original = [], memory.zeros
    with monkeypatch.context() as patch, profile(profile_memory=True) as record:
        patch.setattr(memory, "zeros", lambda size: sizes.append(size) or original(size))
        patch.setattr(memory.Scratch, "_pool", tuple([] for _ in range(64)))
        step()
    return sum(sizes) + sum(max(0, event.self_cpu_memory_usage) for event in record.events())


@pytest.mark.parametrize("decay", ["lazy", "exact"])
def test_a_step_allocates_in_proportion_to_the_batch(decay, path, monkeypatch):
    small, large, longer = (
        bytes_allocated(rows, batch, monkeypatch, decay=decay)
        for rows, batch in ((1000, 100), (300_000, 100), (300_000, 1000))
    )
    assert small == large < longer <= 12 * large


@pytest.mark.parametrize("size", [1, 100, 1 << 16, 3 << 20])
def test_memory_starts_on_a_cache_line(size):
    block = memory.zeros(size)
    assert (len(block), block.ctypes.data % 64, block.any()) == (size, 0, False)


def test_ctrl_c_is_not_lost_while_scratch_goes_back_to_the_pool():
    held = [memory.Scratch(100)]
    address, before = held[0].address, signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):  # no Python runs between these two calls
            list(map(operator.call, [_thread.interrupt_main, held.clear]))
    finally:
        signal.signal(signal.SIGINT, before)
    assert memory.Scratch(100).address == address


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's accounts of memory")
def test_a_mapped_weight_is_used_in_place_and_not_paged_in(tmp_path):
    (file := tmp_path / "rows").touch()
    os.truncate(file, 64 << 20)
    rows = torch.from_file(str(file), shared=True, size=16 << 20).view(-1, 64)
    rm.EmbeddingBag(2, 2)
    before = psutil.Process().memory_info().rss
    bag = rm.convert(rm.EmbeddingBag.from_pretrained(rows, freeze=False))
    assert psutil.Process().memory_info().rss - before < 8 << 20
    assert bag.weight.data_ptr() == rows.data_ptr()


WITHOUT_EXECUTABLE_MEMORY = """
import ctypes, sys
if ctypes.CDLL(None).prctl(65, *map(ctypes.c_ulong, (1, 0, 0, 0))):  # PR_SET_MDWE
    sys.exit(77)
import torch, rowmill as rm
tables = rm.Tables({"a": rm.Table(4, 2, keys=rm.Keys(std=0))})
optimizer = rm.optim.SGD(tables.parameters(), lr=0.5, weight_decay=1.0, decay="exact")
for key in (7, 8):
    tables(torch.tensor([[key]])).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
print(tables.a.weight[:2, 0].tolist(), rm.unique(torch.tensor([3, 1, 3])).tolist())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can be told to deny it")
def test_without_executable_memory_the_portable_path_runs_with_one_warning():
    command = [sys.executable, "-c", WITHOUT_EXECUTABLE_MEMORY]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip("this kernel cannot deny executable memory")
    assert done.stdout == "[-0.25, -0.5] [1, 3]\n", done.stderr
    assert done.stderr.count("may not make memory executable") == 1
