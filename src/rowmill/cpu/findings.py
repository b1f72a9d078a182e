"""Settings that have no effect or do harm, each with its fix."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from rowmill.cpu import openmp
from rowmill.cpu.libraries import Runtime, preloaded
from rowmill.cpu.topology import Machine

NO_EFFECT = "no effect"
HARM = "harm"

_LAUNCH = "start with `rowmill run`"
_GNU_EQUIVALENTS = {
    "KMP_BLOCKTIME": "use OMP_WAIT_POLICY=PASSIVE or ACTIVE, and measure with `rowmill tune`",
    "KMP_AFFINITY": "`rowmill run` pins threads under any runtime",
    "KMP_SETTINGS": "use OMP_DISPLAY_ENV=true",
    "KMP_STACKSIZE": "use OMP_STACKSIZE",
}
_VALID = {
    "OMP_WAIT_POLICY": ("active|passive", "ACTIVE or PASSIVE"),
    "OMP_PROC_BIND": (
        r"true|false|((close|spread|primary|master)\s*,?\s*)+",
        "true, false, close or spread",
    ),
    "OMP_DYNAMIC": ("true|false", "true or false"),
}


@dataclass(frozen=True)
class Finding:
    setting: str
    effect: str
    reason: str
    fix: str

    def __str__(self) -> str:
        verb = "has no effect" if self.effect == NO_EFFECT else "does harm"
        return f"{self.setting} {verb}: {self.reason}. Fix: {self.fix}."


def check_variables(
    machine: Machine, runtime: Runtime, environ: Mapping[str, str]
) -> list[Finding]:
    """Return what is wrong with these variables on this machine, under this runtime."""
    env = {name: value for name, value in environ.items() if value}
    problems = [
        *_foreign(runtime, env),
        *_invalid(env),
        *_overridden(runtime, env),
        *_threads(machine, env),
        *_binding(machine, runtime, env),
        *_spinning(machine, runtime, env),
        *_preloads(env),
    ]
    first = {problem[0]: problem for problem in reversed(problems)}
    return [Finding(f"{name}={env[name]}", *first[name][1:]) for name in sorted(first)]


def check_machine(machine: Machine, environ: Mapping[str, str], threads: int) -> list[Finding]:
    """Return what is wrong apart from the variables, given the thread count that torch chose."""
    findings = []
    if threads > machine.threads and not openmp.requested_threads(environ):
        reason = f"torch starts {threads} threads, and {_capacity(machine)}"
        fix = f"set OMP_NUM_THREADS={machine.threads}, or {_LAUNCH}"
        findings.append(Finding("OMP_NUM_THREADS unset", HARM, reason, fix))
    if machine.huge_pages == "never":
        reason = "large tables get 4 KiB pages, so most lookups miss the TLB"
        fix = "as root, write madvise to /sys/kernel/mm/transparent_hugepage/enabled"
        findings.append(Finding("transparent_hugepage=never", HARM, reason, fix))
    return findings


# A variable's name, its effect, the reason and the fix.
_Problems = Iterator[tuple[str, str, str, str]]


def _foreign(runtime: Runtime, env: Mapping[str, str]) -> _Problems:
    for name in env:
        # scikit-learn and threadpoolctl set these two in every process that imports them.
        if name in ("KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK"):
            continue
        if runtime.kind == "gnu" and name.startswith("KMP_"):
            reason = "only Intel's and LLVM's OpenMP read it, and the runtime in use is GNU's"
            fix = _GNU_EQUIVALENTS.get(name, "load Intel's with `rowmill run --openmp intel`")
            yield name, NO_EFFECT, reason, f"unset it; {fix}"
        elif runtime.reads_kmp and name == "GOMP_SPINCOUNT":
            reason = "only GNU's OpenMP reads it, and that is not the runtime in use"
            yield name, NO_EFFECT, reason, "use KMP_BLOCKTIME"


def _invalid(env: Mapping[str, str]) -> _Problems:
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        if name in env and not openmp.thread_count(env[name]):
            yield name, NO_EFFECT, "it is not a thread count", "use a whole number of at least 1"
    for name, (pattern, wanted) in _VALID.items():
        if name in env and not re.fullmatch(pattern, env[name].strip().lower()):
            yield name, NO_EFFECT, "OpenMP has no such value", f"use {wanted}"


def _overridden(runtime: Runtime, env: Mapping[str, str]) -> _Problems:
    count = openmp.thread_count(env.get("OMP_NUM_THREADS", ""))
    if count and count != openmp.requested_threads(env):
        reason = "torch takes its thread count from MKL_NUM_THREADS where it is built with MKL"
        yield "OMP_NUM_THREADS", NO_EFFECT, reason, "unset MKL_NUM_THREADS"
    stronger = {"gnu": "GOMP_SPINCOUNT", "unknown": ""}.get(runtime.kind, "KMP_BLOCKTIME")
    if stronger in env and "OMP_WAIT_POLICY" in env:
        yield "OMP_WAIT_POLICY", NO_EFFECT, f"{stronger} overrides it", "set only one of them"
    if runtime.kind == "gnu" and not openmp.binds(env):
        for name in {"OMP_PLACES", "GOMP_CPU_AFFINITY"} & env.keys():
            yield name, NO_EFFECT, "OMP_PROC_BIND=false turns binding off", "unset one of them"
    if runtime.kind == "gnu" and {"OMP_PLACES", "GOMP_CPU_AFFINITY"} <= env.keys():
        yield "GOMP_CPU_AFFINITY", NO_EFFECT, "OMP_PLACES overrides it", "unset it"


def _capacity(machine: Machine) -> str:
    if machine.threads < len(machine.cores):
        return f"the container's quota is {machine.quota:g} CPUs"
    return f"this process may use {len(machine.cores)} physical core(s)"


def _threads(machine: Machine, env: Mapping[str, str]) -> _Problems:
    count = openmp.requested_threads(env)
    if count and count > machine.threads:
        name = next(
            name
            for name in ("MKL_NUM_THREADS", "OMP_NUM_THREADS")
            if openmp.thread_count(env.get(name, ""))
        )
        reason = f"{_capacity(machine)}, so further threads are dropped or wait for each other"
        yield name, HARM, reason, f"set {name}={machine.threads}"
    limit = openmp.thread_count(env.get("OMP_THREAD_LIMIT", ""))
    if limit and limit < (count or machine.threads):
        yield "OMP_THREAD_LIMIT", HARM, "teams get fewer threads than torch expects", "unset it"
    if env.get("OMP_DYNAMIC", "").strip().lower() == "true":
        yield "OMP_DYNAMIC", HARM, "teams shrink as the machine's load rises", "unset it"


def _binding(machine: Machine, runtime: Runtime, env: Mapping[str, str]) -> _Problems:
    if len(machine.cores) == 1 or not machine.linux or not openmp.binds(env):
        return
    places = env.get("OMP_PLACES", "").strip().lower()
    widest = max(len(core.cpus) for core in machine.cores)
    if places.startswith(("sockets", "numa_domains", "ll_caches")) or _place_size(places) > widest:
        return
    if runtime.reads_kmp:
        reason = "the main thread is bound to one core as torch loads, which can leave one thread"
    else:
        reason = (
            "the main thread is bound to one core as torch loads, "
            "and loader workers and other thread pools inherit that core"
        )
    name = openmp.set_by_user("pin", Runtime("gnu"), env)[0]
    yield name, HARM, reason, f"unset it and {_LAUNCH}, which leaves the main thread every core"


def _place_size(places: str) -> int:
    """Return the CPUs in the first place of a list such as "{0,1},{2}" or "{0:4}:2:4"."""
    if not places.startswith("{"):
        return 1
    entries = re.findall(r"\d+(?:\s*:\s*(\d+))?(?:\s*:\s*-?\d+)?", places.partition("}")[0])
    return sum(int(length or 1) for length in entries)


def _spinning(machine: Machine, runtime: Runtime, env: Mapping[str, str]) -> _Problems:
    for name in openmp.set_by_user("wait", runtime, env)[:1]:
        endless = env[name].strip().lower() in ("active", "infinite", "infinity")
        if endless and machine.threads < len(machine.cores):
            reason = "idle threads never sleep, and their spinning uses up the container's quota"
            yield name, HARM, reason, "unset it"


def _preloads(env: Mapping[str, str]) -> _Problems:
    entries = preloaded(env)
    for path in entries:
        if "/" in path and "$" not in path and not os.path.exists(path):
            yield "LD_PRELOAD", NO_EFFECT, f"{path} does not exist", "correct the path"
    for allocator, prefix in (("jemalloc", "MALLOC_CONF"), ("tcmalloc", "TCMALLOC_")):
        if not any(allocator in os.path.basename(path) for path in entries):
            for name in (name for name in env if name.startswith(prefix)):
                fix = f"start with `rowmill run --allocator {allocator}`"
                yield name, NO_EFFECT, f"{allocator} is not preloaded", fix
