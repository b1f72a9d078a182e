"""What a step allocates follows the batch, never the table."""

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
