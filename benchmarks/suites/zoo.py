"""Other libraries' models, unchanged, through `rm.fuse`, beside eager torch and `torch.compile`.

All run on one thread. A step is forward, backward and Adagrad at batch 256, with sparse gradients
for every contestant's tables. The loss is a squared error, without the penalty on whole tables that
DeepCTR's `fit` adds. A call is without gradients, on 2 or 256 samples. `first_s` is the first step
or call, with tracing, once the imports are done.

ROWMILL_ZOO names a subset, such as `rechub.DIN,DeepFM`. ROWMILL_ZOO_COMPILE=0 leaves out
`torch.compile`, which takes minutes for each model.
"""

import copy
import importlib
import os
import sys
import time
import warnings

import torch
from torch import nn

import rowmill as rm
from benchmarks import other_models
from benchmarks.suites.end_to_end import PEERS
from benchmarks.timing import geometric_mean, race

WORKS = {"step of 256": 256, "call of 2": 2, "call of 256": 256}
BATCHES, ROUNDS, TURN_SECONDS = 8, 5, 0.2


def outputs_of(result):
    return [result] if isinstance(result, torch.Tensor) else list(result)


def stepping(model, optimizer, batches):
    def step(number):
        outputs = outputs_of(model(batches[number % BATCHES]))
        sum((output - 0.5).square().mean() for output in outputs).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def calling(model, batches):
    @torch.no_grad()
    def call(number):
        return outputs_of(model(batches[number % BATCHES]))

    return call


def contestants_for(module):
    """Return each contestant's model and optimizer."""
    fused = rm.fuse(rm.convert(copy.deepcopy(module)))
    for table in module.modules():
        if isinstance(table, nn.Embedding):
            table.sparse = True
    peers = {"eager": module}
    if os.environ.get("ROWMILL_ZOO_COMPILE") != "0":
        torch.compiler.reset()
        peers["compiled"] = torch.compile(copy.deepcopy(module))
    found = {
        name: (own, torch.optim.Adagrad(own.parameters(), 1e-3)) for name, own in peers.items()
    }
    return {"fused": (fused, rm.optim.Adagrad(fused.parameters(), 1e-3)), **found}


def first_seconds(actions):
    """Time each action's first run. One that `torch.compile` cannot do is dropped."""
    seconds = {}
    for name, action in list(actions.items()):
        start = time.perf_counter()
        try:
            action(0)
        except Exception as error:
            if name != "compiled":
                raise
            print(f"torch.compile fails: {str(error).splitlines()[0]}", flush=True)
            del actions[name]
        else:
            seconds[name] = time.perf_counter() - start
    return seconds


def measure(name):
    module, input_of = other_models.build(name)
    contestants = contestants_for(module)
    # The calls come first, while all contestants have the same weights.
    for work, size in reversed(WORKS.items()):
        batches = [input_of(other_models.random_columns(size)) for _ in range(BATCHES)]
        is_step, actions = work.startswith("step"), {}
        for own, (model, optimizer) in contestants.items():
            model.train(is_step)
            actions[own] = (
                stepping(model, optimizer, batches) if is_step else calling(model, batches)
            )
        first = first_seconds(actions)
        if not is_step:
            torch.testing.assert_close(
                actions["fused"](1), actions["eager"](1), atol=1e-4, rtol=1e-3
            )
        calls = min(max(int(TURN_SECONDS / first["eager"]), 2), 40)
        times = race(actions, calls=calls, rounds=ROUNDS, warmup=BATCHES)
        quicker = min(own for contestant, own in times.items() if contestant != "fused")
        yield {
            "model": name,
            "work": work,
            **{f"{own}_ms": times.get(own) for own in ("fused", "eager", "compiled")},
            "over_eager": times["eager"] / times["fused"],
            "over_quicker": quicker / times["fused"],
            "fused_first_s": first["fused"],
            "compiled_first_s": first.get("compiled"),
        }


def chosen_names():
    wanted = set(filter(None, os.environ.get("ROWMILL_ZOO", "").split(",")))
    spellings = {name: {name, name.partition(".")[2]} for name in other_models.NAMES}
    if unknown := wanted.difference(*spellings.values()):
        sys.exit(f"ROWMILL_ZOO has no {sorted(unknown)}; there are {', '.join(spellings)}")
    return [name for name, own in spellings.items() if not wanted or own & wanted]


def run():
    if not (PEERS / "torch_rechub").is_dir():
        print("skipped: `make bench` installs the libraries")
        return
    sys.path.append(str(PEERS))
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    importlib.import_module("torch._dynamo")
    records = [record for name in chosen_names() for record in measure(name)]
    yield from records
    for work in WORKS:
        own = [record for record in records if record["work"] == work]
        yield {
            "work": work,
            "models": len(own),
            "mean_over_eager": geometric_mean([record["over_eager"] for record in own]),
            "mean_over_quicker": geometric_mean([record["over_quicker"] for record in own]),
            "least_over_quicker": min(record["over_quicker"] for record in own),
        }
