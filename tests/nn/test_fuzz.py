"""Valid calls with one or two parts spoiled: each gives the right values or a plain error.

The calls are made in a child process, so that a crash or a hang is a failure like any other.
`python -m tests.nn.test_fuzz FIRST_SEED END` runs more of them.
"""

import collections
import copy
import faulthandler
import random
import subprocess
import sys
import warnings
from pathlib import Path

import torch

import rowmill as rm
from tests.reference import close, pool_tables, random_bags, seeded

PLAIN_ERRORS = (IndexError, ValueError, TypeError)
EXTREMES = [
    -1,
    -2,
    0,
    1,
    4,
    5,
    9,
    2**31 - 1,
    -(2**31),
    2**31,
    2**32,
    2**32 + 1,
    2**63 - 1,
    -(2**63),
]


def poke(tensor, rng):
    tensor = tensor.clone(memory_format=torch.contiguous_format)
    if tensor.numel() and not tensor.is_floating_point():
        tensor.view(-1)[rng.randrange(tensor.numel())] = torch.tensor(rng.choice(EXTREMES))
    return tensor


def misaligned(tensor, rng):
    memory = bytearray(b"\0" + tensor.numpy().tobytes() + bytes(8))
    flat = torch.frombuffer(memory, dtype=tensor.dtype, offset=1, count=tensor.numel() + 1)
    return flat[:-1].view(tensor.shape)


class Subclass(torch.Tensor):
    pass


SPOILERS = [
    *[poke] * 6,
    misaligned,
    lambda t, rng: t.flip(0),
    lambda t, rng: t[: rng.randrange(len(t) + 1)],
    lambda t, rng: t[1:],
    lambda t, rng: torch.cat([t, t[-1:]]),
    lambda t, rng: t[:1].expand(t.shape),
    lambda t, rng: torch.stack([t, t], -1)[..., 1],
    lambda t, rng: t.t().contiguous().t(),
    lambda t, rng: t.unsqueeze(rng.choice([0, -1])),
    lambda t, rng: t.flatten(),
    lambda t, rng: t.sum(),
    lambda t, rng: t.to(rng.choice([torch.int32, torch.int64])),
    lambda t, rng: t.to(rng.choice([torch.float64, torch.half, torch.uint8, torch.bool])),
    lambda t, rng: torch._neg_view(-t),
    lambda t, rng: t.as_subclass(Subclass),
    lambda t, rng: t.to("meta"),
    lambda t, rng: t.to_sparse(),
    lambda t, rng: torch.nested.nested_tensor([t, t[1:]], layout=rng.choice([None, torch.jagged])),
    lambda t, rng: rng.choice([None, 3, "ids", t.tolist(), t.numpy(), (t,), {"a": t}]),
]


def spoil(arguments, rng):
    arguments = list(arguments)
    for _ in range(rng.choice([0, 1, 1, 1, 2])):
        at = rng.randrange(3)
        try:
            arguments[at] = rng.choice(SPOILERS)(arguments[at], rng)
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            continue  # this spoiler does not fit this argument
    return arguments


def flat_form(features, closed, ids, offsets, factors):
    """What an accepted call means, as the reference takes it. It must be a valid call."""
    if ids.is_nested:
        ids, offsets, closed = ids.values(), ids.offsets(), True
        factors = factors.values() if getattr(factors, "is_nested", False) else factors
    assert factors is None or factors.shape == ids.shape
    if offsets is None:
        assert ids.dim() == 2
        assert features == 1 or ids.shape[1] == features
        ids, factors = (x if x is None or features == 1 else x.t() for x in (ids, factors))
        offsets = torch.arange(ids.numel() + 1) if features > 1 else None
        offsets = torch.arange(len(ids) + 1) * ids.shape[1] if offsets is None else offsets
    elif not closed:
        offsets = torch.cat([offsets, torch.tensor([len(ids)])])
    assert (offsets[0], offsets[-1]) == (0, ids.numel())
    assert (offsets.diff() >= 0).all()
    assert (ids >= 0).all()
    return ids.flatten(), offsets, None if factors is None else factors.flatten()


def lookup_case(rng, generator):
    mode, padding = rng.choice(["sum", "mean", "max"]), rng.choice([None, 1])
    sizes = rng.choice([[5], [5, 9]])
    specs = {
        name: rm.Table(rows, 6, pooling=mode, padding_idx=padding)
        for name, rows in zip("ab", sizes, strict=False)
    }
    closed = len(specs) > 1 or rng.random() < 0.5
    if len(specs) > 1:
        module = rm.Tables(specs)
    else:
        options = {"mode": mode, "padding_idx": padding, "include_last_offset": closed}
        module = rm.EmbeddingBag(5, 6, sparse=rng.random() < 0.7, **options)
    optimizer = rng.choice([rm.optim.SGD, torch.optim.SGD])(module.parameters(), lr=1.0)
    batch = rng.choice([1, 2, 7])
    ids, offsets = random_bags(specs, batch, generator)
    offsets = offsets if closed else offsets[:-1]
    if rng.random() < 0.4:
        ids, offsets = torch.randint(5, (batch, 2), generator=generator), None
    factors = torch.rand(ids.shape, generator=generator) if rng.random() < 0.4 else None
    module(
        ids, offsets, factors
    )  # what it remembers of this call must not let the next one through

    arguments = spoil([ids, offsets, factors], rng)
    before = copy.deepcopy(module.state_dict())
    try:
        out = module(*arguments)
    except PLAIN_ERRORS:
        assert all(map(torch.equal, module.state_dict().values(), before.values()))
        return "refused"
    exact = dict(zip(specs, (w.double().requires_grad_() for w in before.values()), strict=True))
    flat = flat_form(len(specs), closed, *arguments)
    if len(flat[1]) == 1:
        assert len(out) == 0
        return "empty"
    expected = pool_tables(specs, exact, *flat)
    close(out, expected, 1e-4)
    upstream = rng.choice([torch.rand(out.shape), torch.rand(out.shape[::-1]).t(), torch.ones(())])
    out.backward(upstream.expand(out.shape))
    expected.backward(upstream.double().expand(out.shape))
    optimizer.step()
    for actual, weight in zip(module.state_dict().values(), exact.values(), strict=True):
        close(actual, weight - weight.grad, 1e-4)
    return "right"


def other_case(rng, generator):
    ids = torch.randint(5, (rng.choice([1, 6]),), generator=generator)
    given = spoil([ids, torch.tensor([0, len(ids)]), torch.rand(len(ids))], rng)
    words = rm.Embedding(5, 6, max_norm=rng.choice([None, 1.0]), scale_grad_by_freq=True)
    tables = rm.Tables({"a": rm.Table(5, 6), "b": rm.Table(5, 6)})
    calls = [
        lambda: sum(map(torch.sum, words(given[0]).unbind()), words.weight[0, 0]).backward(),
        lambda: rm.quantize(rm.EmbeddingBag(5, 6, include_last_offset=True))(*given),
        lambda: tables({"a": (ids, torch.tensor([0, len(ids)])), "b": tuple(given)}),
        lambda: tables({"a": ids, "b": given[0]}),
        lambda: tables({"a": given[0], "b": given[0]}),
        lambda: rm.unique(rng.choice(given), True, True, True, rng.choice([None, 0, 1])),
    ]
    try:
        rng.choice(calls)()
    except PLAIN_ERRORS:
        return "refused"
    return "ran"


def main(first, end):
    faulthandler.enable()
    warnings.simplefilter("ignore")
    outcomes = collections.Counter()
    for seed in range(first, end):
        print("seed", seed, flush=True)
        torch.manual_seed(seed)
        outcomes[(lookup_case if seed % 3 else other_case)(random.Random(seed), seeded(seed))] += 1
    print(dict(outcomes))
    assert min(outcomes["right"], outcomes["refused"]) > (end - first) / 8


def test_no_input_crashes_hangs_or_misleads():
    command = [sys.executable, "-m", "tests.nn.test_fuzz", "0", "900"]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, f"{done.stdout.splitlines()[-1:]}\n{done.stderr}"


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
