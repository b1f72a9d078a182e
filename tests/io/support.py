"""Small models for checkpoint tests, and ways to look at them and at their folders."""

import json
import mmap
import re
from pathlib import Path

import torch
import xxhash
from torch import nn

import rowmill as rm


class Net(nn.Module):
    """Tied weights, buffers and extra state, all in plain torch."""

    def __init__(self, seed=0, rows=50, sparse=False):
        super().__init__()
        torch.manual_seed(seed)
        self.table = nn.Embedding(rows, 4, sparse=sparse)
        self.again = nn.Embedding(rows, 4, sparse=sparse)
        self.again.weight = self.table.weight
        self.norm = nn.BatchNorm1d(4)
        self.head = nn.Linear(4, 1)
        self.register_buffer("nothing", torch.zeros(0, 3))
        self.register_buffer("columns", torch.randint(99, (3, 5), dtype=torch.uint8).T)
        self.note = {"seed": seed}

    def forward(self, ids):
        return self.head(self.norm(self.table(ids) + self.again(ids.flip(0))))

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def table(rows=1000, dim=8, seed=0):
    weight = torch.randn(rows, dim, generator=torch.Generator().manual_seed(seed))
    return nn.Embedding.from_pretrained(weight)


def train(model, optimizer, steps):
    for step in steps:
        ids = torch.randint(50, (6,), generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        model(ids).float().sub(1).square().mean().backward()
        optimizer.step()


def frozen(value):
    """A deep copy that compares bit for bit."""
    if isinstance(value, nn.Module | torch.optim.Optimizer):
        return frozen(value.state_dict())
    if isinstance(value, torch.Tensor):
        flat = value.detach().to_dense().flatten().clone(memory_format=torch.contiguous_format)
        return value.dtype, value.shape, flat.view(torch.uint8).numpy().tobytes()
    if isinstance(value, dict):
        return {key: frozen(item) for key, item in value.items()}
    return type(value)(map(frozen, value)) if isinstance(value, list | tuple) else value


def sizes(folder):
    return {path.name: path.stat().st_size for path in folder.iterdir()}


def read_manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def write_manifest(folder, document):
    """Store a manifest with a right checksum, as the format's specification has it."""
    text = json.dumps(document | {"checksum": "0" * 32})
    checksum = xxhash.xxh3_128_hexdigest(text.encode())
    (folder / "manifest.json").write_text(text.replace("0" * 32, checksum, 1))


def written_by(folder, *objects, **options):
    """Save, and return how many bytes that wrote."""
    old = set(sizes(folder)) - {"manifest.json"}
    rm.save(folder, *objects, **options)
    return sum(size for name, size in sizes(folder).items() if name not in old)


def mapped_share(tensor, folder):
    """The share of the tensor's pages that are pages of the folder's files, not private copies."""
    frozen(tensor)  # Touches every page.
    first = tensor.data_ptr() // mmap.PAGESIZE
    last = (tensor.data_ptr() + tensor.nbytes - 1) // mmap.PAGESIZE + 1
    shared, pages = 0, 0
    for line in Path("/proc/self/smaps").read_text().splitlines():
        if found := re.match(r"([0-9a-f]+)-([0-9a-f]+) ", line):
            start, stop = (int(address, 16) // mmap.PAGESIZE for address in found.groups())
            pages = max(0, min(stop, last) - max(start, first)) if str(folder) in line else 0
        elif pages and line.startswith("Anonymous:"):
            shared += pages - int(line.split()[1]) * 1024 // mmap.PAGESIZE
    return shared / (last - first)
