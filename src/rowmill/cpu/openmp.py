"""Threads, pinning and waiting, in the variables that each OpenMP runtime reads."""

import re
from collections.abc import Mapping, Sequence

from rowmill.cpu.libraries import Runtime
from rowmill.cpu.topology import Core, cpus_of


def deciding_variables(setting: str, runtime: Runtime) -> tuple[str, ...]:
    """Return the variables that decide "threads", "pin" or "wait", strongest first."""
    if setting == "threads":
        return ("MKL_NUM_THREADS", "OMP_NUM_THREADS")  # torch takes its count from MKL
    if setting == "pin":
        shared = ("OMP_PLACES", "GOMP_CPU_AFFINITY", "OMP_PROC_BIND")
        return {"gnu": shared}.get(runtime.kind, ("KMP_AFFINITY", *shared))
    gnu, kmp = ("GOMP_SPINCOUNT",), ("KMP_BLOCKTIME", "KMP_LIBRARY")
    own = {"gnu": gnu, "unknown": gnu + kmp}.get(runtime.kind, kmp)
    return (*own, "OMP_WAIT_POLICY")


def set_by_user(setting: str, runtime: Runtime, environ: Mapping[str, str]) -> list[str]:
    return [name for name in deciding_variables(setting, runtime) if environ.get(name)]


def thread_count(value: str) -> int | None:
    """Return the count in OMP_NUM_THREADS, whose further entries are for nested teams."""
    match = re.fullmatch(r"\s*0*([1-9][0-9]*)\s*(,\s*[1-9][0-9]*\s*)*", value)
    return int(match[1]) if match else None


def requested_threads(environ: Mapping[str, str]) -> int | None:
    counts = (
        thread_count(environ.get(name, "")) for name in deciding_variables("threads", Runtime())
    )
    return next(filter(None, counts), None)


def binds(environ: Mapping[str, str]) -> bool:
    """Return whether GNU's runtime binds the thread that loads it."""
    policy = environ.get("OMP_PROC_BIND", "").strip().lower()
    return policy != "false" and bool(set_by_user("pin", Runtime("gnu"), environ))


def lacks_places(environ: Mapping[str, str]) -> bool:
    """Return whether OMP_PROC_BIND asks for binding and leaves open where."""
    return binds(environ) and set_by_user("pin", Runtime("gnu"), environ) == ["OMP_PROC_BIND"]


def escapes_mask(runtime: Runtime, environ: Mapping[str, str]) -> str | None:
    """Return the variable, if any, that binds threads without regard to the affinity mask."""
    if runtime.kind != "gnu" and "norespect" in environ.get("KMP_AFFINITY", ""):
        return "KMP_AFFINITY"
    return "GOMP_CPU_AFFINITY" if environ.get("GOMP_CPU_AFFINITY") and binds(environ) else None


def places(cores: Sequence[Core]) -> str:
    """Return one place for each thread, where the first, the main thread's, holds every core.

    Threads and processes inherit the main thread's affinity. Bound to one core, as usual, it would
    put every loader worker and Polars thread there. Left free, it runs on the core that has no
    pinned thread.
    """
    groups = [cpus_of(cores), *(core.cpus for core in cores[1:])]
    return ",".join("{" + ",".join(map(str, cpus)) + "}" for cpus in groups)


def pin_variables(cores: Sequence[Core], runtime: Runtime) -> dict[str, str]:
    if runtime.reads_kmp:
        return {"KMP_AFFINITY": f"granularity=fine,proclist=[{places(cores)}],explicit"}
    return {"OMP_PROC_BIND": "close", "OMP_PLACES": places(cores)}


def wait_variables(wait: str, runtime: Runtime) -> dict[str, str]:
    if runtime.reads_kmp:
        return {"KMP_BLOCKTIME": {"spin": "infinite", "brief": "1", "sleep": "0"}[wait]}
    # A brief spin is what GNU's runtime does unasked.
    policy = {"spin": "ACTIVE", "sleep": "PASSIVE"}.get(wait)
    return {"OMP_WAIT_POLICY": policy} if policy else {}
