"""Made-up machines, and the real command line."""

import os
import subprocess
import sys

import pytest

from rowmill.cpu.libraries import Libraries, Runtime
from rowmill.cpu.topology import Core, Machine

GNU = Libraries(
    Runtime("gnu", "/lib/libgomp.so.1"),
    {"intel": "/lib/libiomp5.so", "jemalloc": "/lib/libjemalloc.so.2"},
)
LLVM = Libraries(Runtime("llvm", "/lib/libomp.so"), {})
ROWMILL = [sys.executable, "-m", "rowmill"]

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def server(sizes=(4, 4), quota=None, **fields):
    """A socket and NUMA node for each size, with Linux's usual numbering of hyper-threads."""
    nodes = [node for node, size in enumerate(sizes) for _ in range(size)]
    cores = tuple(Core(node, node, (cpu, cpu + len(nodes))) for cpu, node in enumerate(nodes))
    return Machine("Test CPU", cores, 2 * len(cores), quota, **fields)


def clean_environment(**variables):
    tuned = ("OMP_", "GOMP_", "KMP_", "MKL_", "LD_PRELOAD")
    return {k: v for k, v in os.environ.items() if not k.startswith(tuned)} | variables


def rowmill(*arguments, env=None, **options):
    return subprocess.run(
        [*ROWMILL, *map(str, arguments)],
        env=clean_environment(**env or {}),
        capture_output=True,
        text=True,
        **options,
    )
