"""Requests to the stock models on one thread, fused, beside ONNX Runtime. Times are microseconds.

The models are those of `fused_training`. Each request is an ordinary `model(...)` call under
`inference_mode`. ONNX Runtime has all its optimisations on, and is given NumPy arrays. Its model
is exported for just that batch size, and reads all tables with a single `Gather`.
"""

import copy
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import rowmill as rm
from benchmarks.contestants import weights_of
from benchmarks.suites.fused_training import NUMBERS, WORKLOAD, stock_model
from benchmarks.suites.latency import StackedTables
from benchmarks.timing import race
from rowmill.recipes.models import DCN, DLRM, DeepFM

CALLS = {1: 400, 64: 100, 1024: 12}  # in a turn, by batch size
ROUNDS = 11


def onnx_session(model, example):
    twin = copy.deepcopy(model, {id(model.tables): StackedTables(weights_of(model.tables))}).eval()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        path = Path(folder, "model.onnx")
        torch.onnx.export(twin, example, path, input_names=["numbers", "ids"], verbose=False)
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def measure(kind, batch):
    model, calls, rng = stock_model(kind).eval(), CALLS[batch], np.random.default_rng(0)
    fused = rm.fuse(copy.deepcopy(model))
    ids = np.stack([WORKLOAD.draw(rng, rows, calls * batch) for rows in WORKLOAD.rows], 1)
    requests = [(torch.randn(batch, NUMBERS), own) for own in torch.from_numpy(ids).split(batch)]
    feeds = [{"numbers": numbers.numpy(), "ids": own.numpy()} for numbers, own in requests]
    session = onnx_session(model, requests[0])
    outputs = [output.name for output in session.get_outputs()]
    contestants = {
        "fused": lambda number: fused(*requests[number]),
        "unfused": lambda number: model(*requests[number]),
        "onnxruntime": lambda number: session.run(outputs, feeds[number])[0],
    }
    with torch.inference_mode():
        ours, *others = (torch.as_tensor(call(1)) for call in contestants.values())
        for other in others:
            torch.testing.assert_close(other, ours)
        times = race(contestants, calls=calls, rounds=ROUNDS)
    times = {f"{name}_us": 1e3 * time for name, time in times.items()}
    speedup = times["onnxruntime_us"] / times["fused_us"]
    return {"model": kind.__name__, "batch": batch, **times, "speedup": speedup}


def run():
    torch.set_num_threads(1)
    for kind in (DeepFM, DCN, DLRM):
        for batch in CALLS:
            yield measure(kind, batch)
