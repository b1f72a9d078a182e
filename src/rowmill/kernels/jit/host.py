"""The processor that code is generated for: the host, or a plainer one named by ROWMILL_CPU."""

import functools
import os
from typing import NamedTuple

import llvmlite.binding as llvm

_HASWELL = frozenset({"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "sse2"})
_VECTOR_NAMES = {"avx512f": "AVX-512", "avx2": "AVX2", "avx": "AVX", "sse2": "SSE2", "neon": "NEON"}


class Target(NamedTuple):
    triple: str
    cpu: str
    features: frozenset[str]
    flags: str  # the features in LLVM's notation, those that are off included


@functools.cache
def target() -> Target:
    triple = llvm.get_process_triple()
    x86 = triple.startswith("x86_64")
    baseline = frozenset(
        {"sse2"} if x86 else {"neon"} if triple.startswith(("aarch", "arm")) else ()
    )
    generic = Target(triple, "x86-64" if x86 else "generic", baseline, "")
    try:
        found = llvm.get_host_cpu_features()
    except RuntimeError:
        host = generic
    else:
        features = baseline | {name for name, present in found.items() if present}
        host = Target(triple, llvm.get_host_cpu_name(), features, found.flatten())

    choices = {"native": host, "generic": generic}
    if host.features >= _HASWELL:
        choices["haswell"] = Target(triple, "haswell", _HASWELL, "")
    wanted = os.environ.get("ROWMILL_CPU") or "native"
    if wanted not in choices:
        raise ValueError(f"ROWMILL_CPU is {wanted!r}; this machine can run {', '.join(choices)}")
    return choices[wanted]


def vector_instructions() -> str:
    """Return the widest vector instructions that the kernels use."""
    present = (name for feature, name in _VECTOR_NAMES.items() if feature in target().features)
    return next(present, "none")
