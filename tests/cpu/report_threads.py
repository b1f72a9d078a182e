"""Print what a torch program really gets."""

import ctypes
import json
import os
import threading

import torch

process = ctypes.CDLL(None)
team = {}


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def record(_):
    team[process.omp_get_thread_num()] = sorted(os.sched_getaffinity(threading.get_native_id()))


threads = torch.get_num_threads()
process.GOMP_parallel(record, None, 0, 0)  # the entry point that torch itself is compiled to call
loader = torch.utils.data.DataLoader(
    [0], num_workers=1, collate_fn=lambda _: sorted(os.sched_getaffinity(0))
)
report = {
    "threads": threads,
    "team": [team[number] for number in sorted(team)],
    "worker": next(iter(loader)),
    "blocktime": process.kmp_get_blocktime() if hasattr(process, "kmp_get_blocktime") else None,
}
print(json.dumps(report))
