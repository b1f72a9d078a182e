"""8-bit and 4-bit lookups, in ms, beside FBGEMM's inference module and torch's quantised bags.

FBGEMM's module is asked for threads, but in 1.8.0 it has none. So it also runs with its tables
dealt out to Python threads, whose outputs are left apart, and the quicker of the two counts.
"""

import os
import statistics
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_inference as tbe

import rowmill as rm
from benchmarks import contestants as c
from benchmarks.timing import race
from benchmarks.workloads import WORKLOADS, by_feature

TORCH_BAGS = {8: "embedding_bag_byte_rowwise_offsets", 4: "embedding_bag_4bit_rowwise_offsets"}


def fbgemm_module(weights, width, bits):
    """The same codes in FBGEMM's layout, which keeps scale and bias in float16."""
    kind, end = {8: tbe.SparseType.INT8, 4: tbe.SparseType.INT4}[bits], width * bits // 8
    pairs = []
    for weight in weights:
        trailer = weight[:, end:].contiguous()
        trailer = trailer.view(torch.float32).half().view(torch.uint8) if bits == 8 else trailer
        pairs.append((weight[:, :end], trailer))
    specs = [("", len(weight), width, kind, tbe.EmbeddingLocation.HOST) for weight in weights]
    return tbe.IntNBitTableBatchedEmbeddingBagsCodegen(
        specs, device="cpu", weight_lists=pairs, output_dtype=tbe.SparseType.FP32
    )


def fbgemm_on_threads(weights, workload, bits, batches, pool):
    parts = []
    for own in np.array_split(range(len(weights)), min(len(weights), torch.get_num_threads())):
        module = fbgemm_module([weights[number] for number in own], workload.width, bits)
        spans = (
            o[own[0] * workload.batch : (own[-1] + 1) * workload.batch + 1] for _, o in batches
        )
        inputs = [(ids[o[0] : o[-1]], o - o[0]) for (ids, _), o in zip(batches, spans, strict=True)]
        parts.append((module, inputs))

    def call(number):
        others = [pool.submit(module, *inputs[number]) for module, inputs in parts[1:]]
        return [parts[0][0](*parts[0][1][number]), *(other.result() for other in others)]

    return call


def torch_bags(weights, bits, batches):
    bag = getattr(torch.ops.quantized, TORCH_BAGS[bits])
    weights = [weight.clone() for weight in weights]
    split = [by_feature(*batch, len(weights)) for batch in batches]

    def call(number):
        outs = [bag(w, *feature) for w, feature in zip(weights, split[number], strict=True)]
        return torch.cat(outs, 1) if len(outs) > 1 else outs[0]

    return call


@torch.no_grad()
def measure(workload, tables, bits, pool):
    batches = [(ids.int(), offsets.int()) for ids, offsets in workload.batches()]
    weights = c.weights_of(tables)
    theirs = fbgemm_module(weights, workload.width, bits)
    calls = {
        "rowmill": lambda number: tables(*batches[number]),
        "fbgemm": lambda number: theirs(*batches[number]),
        "torch": torch_bags(weights, bits, batches),
    }
    c.check_outputs(calls, tolerance=0.01)
    calls["fbgemm_threads"] = fbgemm_on_threads(weights, workload, bits, batches, pool)
    times = race(calls, rounds=9)
    ratio = min(time for name, time in times.items() if name != "rowmill") / times["rowmill"]
    return {"bits": bits, "workload": workload.name, **times, "x_faster_peer": ratio}


def run():
    os.environ["FBGEMM_TBE_MAX_NUM_THREADS"] = str(torch.get_num_threads())
    os.environ["FBGEMM_TBE_MIN_TABLES_PER_THREAD"] = "1"
    records = {8: [], 4: []}
    with ThreadPoolExecutor() as pool:
        for workload in WORKLOADS.values():
            tables = c.tables_for(workload)
            for bits, own in records.items():
                own.append(measure(workload, rm.quantize(tables, bits), bits, pool))
    yield from records[8] + records[4]
    for bits, own in records.items():
        ratios = [record["x_faster_peer"] for record in own]
        yield {"bits": bits, "geometric_mean_x_faster_peer": statistics.geometric_mean(ratios)}
