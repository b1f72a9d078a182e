"""From a machine and settings to the cores and variables of each instance. Starts nothing."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from rowmill.cpu import openmp
from rowmill.cpu.libraries import PRELOADS, Libraries, Runtime, preloaded, preloaded_by_user
from rowmill.cpu.settings import Settings
from rowmill.cpu.topology import Core, Machine, cpus_of, read_machine

PLAIN_SYSTEM = (
    "cores, quotas and libraries can only be inspected and pinned on Linux; "
    "here just the thread count and the wait policy are set"
)

CORES_TAKEN = "nothing is pinned where another `rowmill run` has pinned its command to the cores"

# This chooses so many of the cores to pin threads to, or none if too few are free.
Claim = Callable[[Sequence[Core], int], tuple[Core, ...]]


@dataclass(frozen=True)
class Instance:
    """This is one copy of the command. A variable whose value is None is removed."""

    cpus: tuple[int, ...]
    nodes: tuple[int, ...]
    threads: int
    pinned: bool
    variables: Mapping[str, str | None]

    def environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        merged = {**environ, **self.variables}
        return {name: value for name, value in merged.items() if value is not None}


@dataclass(frozen=True)
class Plan:
    runtime: Runtime
    instances: tuple[Instance, ...]
    notes: tuple[str, ...]


def first_cores(cores: Sequence[Core], count: int) -> tuple[Core, ...]:
    return tuple(cores[:count])


def make_plan(
    machine: Machine,
    libraries: Libraries,
    environ: Mapping[str, str],
    options: Settings,
    profile: Settings | None = None,
    claim: Claim = first_cores,
) -> Plan:
    """Options come first, then the user's variables, then the profile, then the defaults."""
    saved = profile or Settings()
    notes = [] if machine.linux else [PLAIN_SYSTEM]
    for setting in ("openmp", "allocator"):
        if preloaded_by_user(setting, environ) and setting in saved.given():
            saved = replace(saved, **{setting: None})
            notes.append(f"your LD_PRELOAD wins over the profile's {setting}")
    if not machine.linux:
        _refuse_linux_settings(options.over(saved))
    runtime, common = _preload(options.over(saved), libraries, environ)
    for setting in ("threads", "pin", "wait"):
        names = openmp.set_by_user(setting, runtime, environ)
        yours = " ".join(f"{name}={environ[name]}" for name in names)
        if names and setting in options.given():
            common |= dict.fromkeys(names)
            notes.append(f"{Settings(**{setting: options.given()[setting]})} replaces your {yours}")
        elif names and setting in saved.given():
            saved = replace(saved, **{setting: None})
            notes.append(f"your {yours} wins over the profile's {setting}")
    settings = options.over(saved)
    kept = {name: value for name, value in environ.items() if name not in common}
    shares = split_cores(machine, settings.instances or 1)
    if len(shares) > 1 and (name := openmp.escapes_mask(runtime, kept)):
        raise ValueError(
            f"{name} would put all instances on the same CPUs; unset it, or pass --pin"
        )

    def claim_or_note(cores: Sequence[Core], count: int) -> tuple[Core, ...]:
        if not (claimed := claim(cores, count)) and CORES_TAKEN not in notes:
            notes.append(CORES_TAKEN)
        return claimed

    instances = []
    for number, (cores, threads) in enumerate(zip(shares, _threads(machine, shares), strict=True)):
        instance = _place(cores, threads, settings, runtime, kept, machine.linux, claim_or_note)
        identity = {"ROWMILL_INSTANCE": str(number), "ROWMILL_INSTANCES": str(len(shares))}
        instances.append(replace(instance, variables={**common, **instance.variables, **identity}))
    return Plan(runtime, tuple(instances), (*notes, *_usage_notes(machine, shares, instances)))


def split_cores(machine: Machine, count: int) -> list[tuple[Core, ...]]:
    """Divide the cores as equally as is possible without a share that spans NUMA nodes."""
    if count == 1:
        return [machine.cores]
    if count > len(machine.cores):
        raise ValueError(
            f"{count} instances need a core each, and this process may use {len(machine.cores)}"
        )
    nodes = machine.nodes
    parts = dict.fromkeys(nodes, 0)
    for _ in range(count):
        parts[max(nodes, key=lambda node: len(nodes[node]) / (parts[node] + 1))] += 1
    return [
        cores[len(cores) * part // parts[node] : len(cores) * (part + 1) // parts[node]]
        for node, cores in nodes.items()
        for part in range(parts[node])
    ]


def _threads(machine: Machine, shares: list[tuple[Core, ...]]) -> list[int]:
    """Return a thread for each core, less what the quota cannot pay for, taken from the largest."""
    counts = [len(cores) for cores in shares]
    while sum(counts) > max(machine.threads, len(counts)):
        counts[counts.index(max(counts))] -= 1
    return counts


def _place(
    cores: tuple[Core, ...],
    threads: int,
    settings: Settings,
    runtime: Runtime,
    environ: Mapping[str, str],
    linux: bool,
    claim: Claim,
) -> Instance:
    threads = settings.threads or openmp.requested_threads(environ) or threads
    # Unless told otherwise, MKL lowers torch's thread count to the cores that it detects.
    wanted = {"OMP_NUM_THREADS": str(threads), "MKL_DYNAMIC": "false"}
    # With cores to spare there may be neighbours, and the system knows best where they are not.
    wants_pinning = settings.pin or (settings.pin is None and linux and threads == len(cores))
    pinned = False
    if openmp.set_by_user("pin", runtime, environ):
        if linux and openmp.lacks_places(environ):
            wanted["OMP_PLACES"], pinned = openmp.places(cores), True
    elif wants_pinning and (claimed := claim(cores, min(threads, len(cores)))):
        cores, pinned = claimed, True
        wanted |= openmp.pin_variables(cores, runtime)
    if not openmp.set_by_user("wait", runtime, environ):
        crowded = threads > len(cpus_of(cores))
        wanted |= openmp.wait_variables(settings.wait or ("sleep" if crowded else "brief"), runtime)
    return Instance(
        cpus=cpus_of(cores) if linux else (),
        nodes=tuple(sorted({core.node for core in cores})),
        threads=threads,
        pinned=pinned,
        variables={name: value for name, value in wanted.items() if not environ.get(name)},
    )


def _preload(
    settings: Settings, libraries: Libraries, environ: Mapping[str, str]
) -> tuple[Runtime, dict[str, str | None]]:
    """Return the runtime that will be in charge, and the variables that load what was asked for."""
    runtime = libraries.runtime
    entries, folders = [], []
    for name in (settings.openmp, settings.allocator):
        if name is None or name in ("default", runtime.kind):
            continue
        if name not in libraries.installed:
            files, remedy = PRELOADS[name]
            raise ValueError(f"{name}: {files[0]} was not found; {remedy}")
        path = libraries.installed[name]
        if name == settings.openmp:
            runtime = Runtime(name, path)
        if ":" in path:
            raise ValueError(f"{path} cannot be preloaded, because its path has a colon")
        if " " in path:  # LD_PRELOAD is split at spaces, and LD_LIBRARY_PATH is not.
            folder, path = os.path.split(path)
            folders.append(folder)
        entries.append(path)
    variables: dict[str, str | None] = {}
    if entries:
        variables["LD_PRELOAD"] = ":".join(dict.fromkeys([*entries, *preloaded(environ)]))
    if folders:
        search = [environ.get("LD_LIBRARY_PATH"), *folders]
        variables["LD_LIBRARY_PATH"] = ":".join(filter(None, search))
    return runtime, variables


def _refuse_linux_settings(settings: Settings) -> None:
    for name, value in settings.given().items():
        if name in ("pin", "openmp", "allocator") and value not in (False, "default"):
            raise ValueError(f"{Settings(**{name: value})} works only on Linux")


def _usage_notes(
    machine: Machine, shares: list[tuple[Core, ...]], instances: list[Instance]
) -> list[str]:
    notes = []
    if idle := len(machine.cores) - sum(map(len, shares)):
        notes.append(f"{idle} cores stay idle, because no instance spans NUMA nodes")
    total = sum(instance.threads for instance in instances)
    room = min(machine.quota or machine.online_cpus, len(machine.cpus))
    if len(instances) > 1 and total > room:
        notes.append(f"the instances' {total} threads will compete for {room:g} CPUs")
    return notes


def fit_own_threads() -> None:
    """Keep one of rowmill's own commands within the quota, and its other threads off one core.

    The runtime reads its variables as it loads, so this does nothing once torch is imported.
    """
    if "torch" in sys.modules or sys.platform != "linux":
        return
    machine = read_machine()
    if machine.threads < len(machine.cores) and not openmp.requested_threads(os.environ):
        os.environ["OMP_NUM_THREADS"] = str(machine.threads)
    if openmp.lacks_places(os.environ):
        os.environ["OMP_PLACES"] = openmp.places(machine.cores)
