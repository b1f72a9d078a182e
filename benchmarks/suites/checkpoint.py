"""Saving and loading a 2 GB table with its optimizer: time, extra memory and bytes written.

The table is trained with AdagradW and exact decay. Saves are synced to the disk that holds the
temporary folder, and loads find the files in the page cache. torch.save is given the same two state
dicts, and synced likewise; it keeps no checksum that torch.load checks.
"""

import os
import tempfile
from pathlib import Path

import torch

import rowmill as rm
from benchmarks.footprint import footprint

ROWS, WIDTH = 8_000_000, 64
TABLE_BYTES = 4 * ROWS * WIDTH


def step(tables, optimizer, ids):
    for batch in ids.split(100_000):
        optimizer.zero_grad()
        tables(batch[:, None]).sum().backward()
        optimizer.step()


def build():
    return rm.Tables({"table": rm.Table(ROWS, WIDTH)})


def record(action, cost, extra):
    return {
        "action": action,
        "seconds": cost.seconds,
        "extra_memory_percent": 100 * extra / TABLE_BYTES,
        "written_mb": cost.written / 1e6,
    }


def measure(action, function, *args, **options):
    with footprint() as cost:
        function(*args, **options)
    return record(action, cost, cost.peak)


def torch_save(path, model, optimizer):
    with path.open("wb") as file:
        torch.save([model.state_dict(), optimizer.state_dict()], file)
        file.flush()
        os.fsync(file.fileno())


def torch_load(path, model, optimizer):
    for target, state in zip((model, optimizer), torch.load(path), strict=True):
        target.load_state_dict(state)


def serve(folder, probe, expected):
    """Mapped pages belong to the page cache, so only private memory counts here."""
    with torch.device("meta"):
        served = build()
    with footprint() as cost:
        rm.load(folder, served, mmap=True)
    with torch.no_grad():
        assert torch.equal(served(probe), expected)
    return cost, cost.private


def run():
    torch.manual_seed(0)
    tables, order = build(), torch.randperm(ROWS)
    optimizer = rm.optim.AdagradW(tables.parameters(), decay="exact")
    step(tables, optimizer, order)
    probe, save, load = order[:1000, None], rm.save, rm.load
    with tempfile.TemporaryDirectory() as scratch:
        folder, file = Path(scratch, "checkpoint"), Path(scratch, "checkpoint.pt")
        yield measure("save", save, folder, tables, optimizer)
        yield measure("load", load, folder, tables, optimizer)
        yield record("load, mmap", *serve(folder, probe, tables(probe)))
        step(tables, optimizer, order[: ROWS // 100])
        yield measure("save 1% of rows", save, folder, tables, optimizer, incremental=True)
        yield record("load that, mmap", *serve(folder, probe, expected := tables(probe)))
        step(tables, optimizer, order[:1000])
        yield measure("load that", load, folder, tables, optimizer)
        assert torch.equal(tables(probe), expected)
        optimizer.settle()  # With decay pending, the state dicts would hold the table twice.
        yield measure("torch.save", torch_save, file, tables, optimizer)
        yield measure("torch.load", torch_load, file, tables, optimizer)
