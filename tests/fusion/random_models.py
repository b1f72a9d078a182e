"""Random models made of the operations that can be fused.

`python -m tests.fusion.random_models FIRST END` checks those seeds, on the code that ROWMILL_CPU
asks for.
"""

import random
import sys

import torch
from torch import nn
from torch.nn import functional

import rowmill as rm
from tests.fusion.support import assert_same, twins

WIDTHS = (1, 2, 3, 5, 8, 13, 16, 17, 33, 70)
BATCHES = (1, 2, 5, 31, 33, 64, 97, 300)
ROWS = 11


def scattered(module):
    """Layers start with constant scales and shifts, which would hide a wrong index."""
    with torch.no_grad():
        for tensor in (*module.parameters(), *module.buffers()):
            if tensor.is_floating_point():
                tensor.uniform_(0.5, 1.5)
    return module


def linear(rng, x, pick):
    return nn.Linear(x.shape[-1], rng.choice(WIDTHS), bias=rng.random() < 0.7)


def activation(rng, x, pick):
    kinds = [nn.ReLU(), nn.LeakyReLU(0.2), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Sigmoid()]
    kinds += [nn.Tanh(), nn.PReLU(), scattered(nn.PReLU(x.shape[1])), nn.Softplus()]
    return rng.choice([*kinds, nn.Sequential(nn.ReLU(), nn.Dropout())])


def normalisation(rng, x, pick):
    dim = rng.randrange(1, x.dim())
    kinds = [nn.Softmax(dim), nn.LogSoftmax(dim), scattered(nn.BatchNorm1d(x.shape[1]))]
    if x.shape[dim] > 2:  # with fewer, the gradient is a difference of almost equal numbers
        kinds += [scattered(nn.LayerNorm(x.shape[dim:], eps=0.01))]
        kinds += [lambda x: functional.normalize(x + 0.1, dim=dim)]
    return rng.choice(kinds)


def arithmetic(rng, x, pick):
    other = pick(lambda y: y.dim() == x.dim() and broadcasts(x, y))
    kinds = [
        lambda x, y: x + y,
        lambda x, y: 0.5 - x * y,
        lambda x, y: x / (1 + y.square()),
        lambda x, y: torch.where(x > 0.1, x, y - 1),
        lambda x, y: (x.abs() + 1).log() - (-(y**2)).exp(),
        lambda x, y: (x * x + 1).sqrt() * y.clamp(-0.55, 0.7),
    ]
    return rng.choice(kinds), other


def broadcasts(x, y):
    return all(a == b or 1 in (a, b) for a, b in zip(x.shape, y.shape, strict=True))


class WithParameter(nn.Module):
    def __init__(self, function, *shape):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(shape) / 2)

    def forward(self, x):
        return self.function(x, self.weight)


def with_parameter(rng, x, pick):
    last, width = x.shape[-1], rng.choice(WIDTHS)
    kinds = [
        WithParameter(lambda x, w: x * w, *(rng.choice([1, n]) for n in x.shape[1:])),
        WithParameter(lambda x, w: x - w.tanh(), last),
        WithParameter(lambda x, w: x @ w / 2, last, width),
        WithParameter(lambda x, w: functional.linear(x, w).tanh() @ w, width, last),
        WithParameter(lambda x, w: torch.cat([w.expand(len(x), *w.shape), x], 1), 2, *x.shape[2:]),
    ]
    return rng.choice(kinds)


def reduction(rng, x, pick):
    dim, how = rng.randrange(1, x.dim()), rng.choice([torch.sum, torch.mean])
    keep = x.dim() == 2 or rng.random() < 0.5
    return lambda x: how(x, dim, keepdim=keep)


def product(rng, x, pick):
    if x.dim() == 2:
        return (lambda x, y: x[:, :6, None] @ y[:, None, :7]), pick(lambda y: y.dim() == 2)
    other = pick(lambda y: y.dim() == 3 and y.shape[2] == x.shape[2])
    pairs = torch.tril_indices(x.shape[1], x.shape[1])
    kinds = [
        (lambda x, y: torch.bmm(x, y.transpose(1, 2)) / 4, other),
        (lambda x, y: torch.einsum("bfd,bgd->bgf", x, y) / 4, other),
        lambda x: (x @ x.mT)[:, pairs[0], pairs[1]] / 4,
    ]
    return rng.choice(kinds)


def rearrangement(rng, x, pick):
    size, start = x.shape[1], rng.randrange(x.shape[1])
    chosen = [rng.randrange(size) for _ in range(rng.choice(WIDTHS[:6]))]
    factor = rng.choice([n for n in range(1, size + 1) if size % n == 0])
    kinds = [
        (lambda x, y: torch.cat([x, y, x], 1), pick(lambda y: y.shape[2:] == x.shape[2:])),
        lambda x: x[:, start::2],
        lambda x: x[:, chosen],
        lambda x: torch.cat(x.split(3, 1)[::-1], 1),
        lambda x: x.reshape(x.size(0), -1),
    ]
    if x.dim() == 2:
        kinds += [(lambda x, y: torch.stack([x, y], 1), pick(lambda y: y.shape == x.shape))]
        kinds += [lambda x: x.unflatten(1, (factor, -1))] * 2
    else:
        kinds += [lambda x: x.transpose(1, 2), lambda x: x[:, start]]
        kinds += [lambda x: x.reshape(-1, x.size(2)).softmax(1).view(-1, *x.shape[1:])]
    return rng.choice(kinds)


def along_positions(rng, x, pick):
    dim, size = rng.randrange(1, x.dim()), x.shape[1]
    kinds = [lambda x: x.max(dim, keepdim=True).values, lambda x: x.cumsum(dim) / x.shape[dim]]
    if x.dim() == 3:
        kinds += [nn.Conv1d(size, rng.choice(WIDTHS), kernel, padding="same") for kernel in (1, 3)]
        kinds += [lambda x: functional.scaled_dot_product_attention(x, x, x, is_causal=True)]
        kinds += [WithParameter(lambda x, w: torch.einsum("bfd,fde->bfe", x, w), *x.shape[1:], 3)]
    return rng.choice(kinds)


def across_samples(rng, x, pick):
    dims = [0, *(dim for dim in range(1, x.dim()) if rng.random() < 0.5)]
    kinds = [
        lambda x: x - x.mean(dims, keepdim=True) / 2,
        lambda x: x / (1 + x.var(dims, correction=0, keepdim=True)),
        lambda x: x * x.tanh().square().mean(),
    ]
    return rng.choice(kinds)


STEPS = [linear, linear, activation, normalisation, arithmetic, with_parameter, reduction, product]
STEPS += [rearrangement, rearrangement, along_positions, across_samples]


class RandomModel(nn.Module):
    """Each step reads earlier values. Those that no step reads are the outputs."""

    def __init__(self, seed, length=8):
        super().__init__()
        rng = random.Random(seed)
        torch.manual_seed(seed)
        self.numbers, self.form = rng.choice(WIDTHS), rng.choice(["matrix", "flat", "dict"])
        self.tables = rm.Tables({"a": rm.Table(ROWS, 8), "b": rm.Table(ROWS, 8, pooling="mean")})
        self.sequence = rm.Embedding(ROWS, 8)
        self.layers, self.steps = nn.ModuleList(), []
        values = self.first_values(*self.batch(3))
        while len(self.steps) < length:
            self.grow(rng, values)
        unread = set(range(3, len(values))).difference(*(reads for _, reads in self.steps))
        self.returned = sorted(unread, reverse=True)

    def grow(self, rng, values):
        first = rng.choice([len(values) - 1, rng.randrange(len(values))])

        def pick(suits):
            return rng.choice([n for n, value in enumerate(values) if suits(value)])

        step = rng.choice(STEPS)(rng, values[first], pick)
        function, *others = step if isinstance(step, tuple) else (step,)
        if isinstance(function, nn.Module):
            function.eval()
        value = function(*(values[n] for n in (first, *others)))
        if value[0].numel() <= 400:
            if isinstance(function, nn.Module):
                self.layers.append(function)
                function = len(self.layers) - 1
            self.steps.append((function, (first, *others)))
            values.append(value)

    def batch(self, size):
        offsets = functional.pad(torch.randint(3, (2 * size,)).cumsum(0), (1, 0))
        ids = torch.randint(ROWS, (int(offsets[-1]),))
        first = ids[: offsets[size]], offsets[: size + 1]
        sparse = {
            "matrix": (torch.randint(ROWS, (size, 2)),),
            "flat": (ids, offsets, torch.rand(len(ids))),
            "dict": ({"a": first, "b": torch.randint(ROWS, (size, 3))},),
        }[self.form]
        return torch.randn(size, self.numbers), sparse, torch.randint(ROWS, (size, 3))

    def first_values(self, numbers, sparse, sequence):
        return [numbers, self.tables(*sparse), self.sequence(sequence)]

    def forward(self, *batch):
        values = self.first_values(*batch)
        for function, reads in self.steps:
            function = self.layers[function] if isinstance(function, int) else function
            values.append(function(*(values[n] for n in reads)))
        return [values[n] for n in self.returned]


def check(seed):
    plain, fused = twins(RandomModel(seed))
    for size in random.Random(seed).sample(BATCHES, 2):
        try:
            assert_same(plain, fused, *plain.batch(size))
        except Exception as error:
            error.add_note(f"with seed {seed} and a batch of {size}")
            raise


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        check(seed)
