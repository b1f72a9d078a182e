"""A step on two ranks beside TorchRec's, and each rank's memory, over loopback.

Each rank has one thread, its own cores and a whole batch, and both libraries run row-wise Adagrad.
Rowmill has `placement="auto"`. Both talk through gloo, as between machines. TorchRec is
timed with up to three plans (on CPUs it has none by row), and its fastest counts.
All start from the same weights, and must give the same output before they are timed.
Memory is the rise of a rank's peak resident size while it builds the criteo tables and saves or
loads them.
"""

import functools
import logging
import os
import pickle
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

import rowmill as rm
from benchmarks.contestants import LR, check_outputs, stepper
from benchmarks.footprint import footprint
from benchmarks.timing import geometric_mean, race
from benchmarks.workloads import BATCHES, WORKLOADS
from rowmill.distributed.joining import batch_scheduling

ROUNDS = 3
PEERS = Path(__file__).parents[2] / "build" / "peers"
# TorchRec's sharding types for the tables of more than 1 MB, and for the others.
PLANS = {
    "by table": ("table_wise", "table_wise"),
    "by column": ("column_wise", "column_wise"),
    "small ones copied": ("table_wise", "data_parallel"),
}


def on_ranks(size, function, *args):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(serve, (size, Path(folder), function, args), size)
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(size)]


def serve(rank, size, folder, function, args):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_WORLD_SIZE": str(size)}
    torch.set_num_threads(1)
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[rank * len(cores) // size :][: max(1, len(cores) // size)])
    with batch_scheduling():  # TorchRec gains by this as rowmill does
        dist.init_process_group("gloo", f"file://{folder / 'store'}", rank=rank, world_size=size)
    (folder / str(rank)).write_bytes(pickle.dumps(function(*args)))
    dist.destroy_process_group()


def sharded_tables(workload):
    specs = {f"t{n}": rm.Table(rows, workload.width) for n, rows in enumerate(workload.rows)}
    return rm.distribute(rm.Tables(specs, device="meta"), placement="auto")


@torch.no_grad()
def fill(part, table, first_row=0, first_column=0):
    """Give part of a table values that follow from their places, however it has been cut."""
    rows = torch.arange(len(part), dtype=torch.float64) + first_row
    columns = torch.arange(part.shape[1]) + first_column
    torch.add((rows + table / 7).sin().float()[:, None], (columns + table).cos(), out=part)


def torchrec_model(workload, batches, kinds):
    """Returns a function from a batch's number to its output."""
    sys.path.append(str(PEERS))
    import torchrec
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.distributed import DistributedModelParallel, planner
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

    names = [f"t{number}" for number in range(len(workload.rows))]
    configs = [
        torchrec.EmbeddingBagConfig(rows, workload.width, name, feature_names=[name])
        for name, rows in zip(names, workload.rows, strict=True)
    ]
    bags = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(torchrec.optim.RowWiseAdagrad, bags.parameters(), {"lr": LR})
    limits = {
        name: planner.ParameterConstraints(
            [kinds[4 * rows * workload.width <= 1 << 20]], pooling_factors=[workload.bag]
        )
        for name, rows in zip(names, workload.rows, strict=True)
    }
    sharders = [EmbeddingBagCollectionSharder()]
    plan = planner.EmbeddingShardingPlanner(
        planner.Topology(dist.get_world_size(), "cpu"),
        batch_size=workload.batch,
        constraints=limits,
    ).collective_plan(bags, sharders, dist.group.WORLD)
    model = DistributedModelParallel(bags, None, torch.device("cpu"), plan, sharders)
    state = model.state_dict()
    for number, name in enumerate(names):
        weight = state[f"embedding_bags.{name}.weight"]
        if hasattr(weight, "local_shards"):
            for shard in weight.local_shards():
                fill(shard.tensor, number, *shard.metadata.shard_offsets)
        else:
            fill(weight, number)
    jagged = [
        torchrec.KeyedJaggedTensor(names, ids, offsets=offsets, lengths=offsets.diff()).sync()
        for ids, offsets in batches
    ]

    def forward(number, in_order=False):
        out = model(jagged[number]).wait()
        return torch.cat([out[name] for name in names], 1) if in_order else out.values()

    return forward


def timed(name, rounds=ROUNDS):
    warnings.simplefilter("ignore")  # TorchRec's
    logging.disable()
    workload = WORKLOADS[name]
    batches = workload.batches(2 * BATCHES)[dist.get_rank() :: 2]
    tables = sharded_tables(workload)
    for number, rows in enumerate(workload.rows):
        part = tables.weight(f"t{number}").detach()
        fill(part, number, (rows - len(part)) * dist.get_rank())
    has_small = 4 * min(workload.rows) * workload.width <= 1 << 20
    plans = {plan: kinds for plan, kinds in PLANS.items() if has_small or kinds[0] == kinds[1]}
    models = {plan: torchrec_model(workload, batches, kinds) for plan, kinds in plans.items()}
    outputs = {plan: functools.partial(model, in_order=True) for plan, model in models.items()}
    with torch.no_grad():
        check_outputs({"rowmill": lambda number: tables(*batches[number]), **outputs})

    gradient = workload.gradient()
    optimizer = rm.optim.RowwiseAdagrad(tables.parameters(), lr=LR)
    steps = {"rowmill": stepper(tables, optimizer, batches, gradient)}
    communicator = tables._lockstep.communicator
    for plan, model in models.items():
        steps[plan] = lambda number, model=model: model(number).backward(gradient)
    times = race(steps, rounds=rounds, warmup=6)
    before = communicator.all_to_all.bytes_sent
    steps["rowmill"](0)
    return times, communicator.all_to_all.bytes_sent - before


def built(folder):
    sharded_tables(WORKLOADS["small"])  # loads the libraries
    with footprint() as cost:
        tables = sharded_tables(WORKLOADS["criteo"])
        rm.load(folder, tables) if any(folder.iterdir()) else rm.save(folder, tables)
    return cost.peak


def run():
    if not (PEERS / "torchrec").is_dir():
        sys.exit("TorchRec is not installed; run `make bench SUITES=sharding`")
    speedups = []
    for name in ("criteo", "multihot", "uniform", "small"):
        times, sent = on_ranks(2, timed, name)[0]
        best = min(PLANS.keys() & times, key=times.get)
        speedups.append(times[best] / times["rowmill"])
        yield {
            "workload": name,
            "MB sent by a rank": sent / 1e6,
            "rowmill ms": times["rowmill"],
            "TorchRec ms": times[best],
            "its plan": best,
            "speed-up": speedups[-1],
        }
    yield {"workload": "geometric mean", "speed-up": geometric_mean(speedups)}
    whole = 4 * WORKLOADS["criteo"].width * sum(WORKLOADS["criteo"].rows)
    with tempfile.TemporaryDirectory() as folder:
        for size, action in ((2, "save"), (1, "load"), (3, "load"), (4, "load")):
            peak = max(on_ranks(size, built, Path(folder)))
            yield {
                "ranks": size,
                "action": f"build and {action}",
                "peak MB": peak / 1e6,
                "of the tables": peak / whole,
            }
