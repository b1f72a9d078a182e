"""The cores that this process may use."""

import itertools
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from rowmill.cpu.quota import read_quota, read_text


@dataclass(frozen=True, order=True)
class Core:
    """This is a physical core, with those of its hyper-threads that the affinity mask allows."""

    node: int
    socket: int
    cpus: tuple[int, ...]


@dataclass(frozen=True)
class Machine:
    name: str
    cores: tuple[Core, ...]
    online_cpus: int
    quota: float | None = None
    huge_pages: str | None = None
    linux: bool = True

    @property
    def cpus(self) -> tuple[int, ...]:
        return cpus_of(self.cores)

    @property
    def nodes(self) -> dict[int, tuple[Core, ...]]:
        groups = itertools.groupby(self.cores, key=lambda core: core.node)
        return {node: tuple(cores) for node, cores in groups}

    @property
    def threads(self) -> int:
        """Return how many threads can compute at once.

        The quota is rounded down: a team that overdraws it is stopped for the rest of the period.
        """
        if self.quota is None:
            return len(self.cores)
        return max(1, min(len(self.cores), int(self.quota)))


def read_machine(root: Path = Path("/"), mask: Iterable[int] | None = None) -> Machine:
    """Describe the machine whose /sys and /proc lie under `root`.

    Call this before importing torch: with OMP_PROC_BIND set, loading OpenMP narrows the mask.
    """
    if sys.platform != "linux":
        return _plain_machine()
    allowed = set(os.sched_getaffinity(0) if mask is None else mask)
    system = root / "sys/devices/system"
    node_of = {
        cpu: int(folder.name.removeprefix("node"))
        for folder in system.glob("node/node[0-9]*")
        for cpu in parse_cpus(read_text(folder / "cpulist"))
    }
    online = parse_cpus(read_text(system / "cpu/online")) or allowed
    cores = set()
    for cpu in allowed:
        folder = system / f"cpu/cpu{cpu}/topology"
        siblings = allowed & parse_cpus(read_text(folder / "thread_siblings_list")) | {cpu}
        socket = int(read_text(folder / "physical_package_id") or 0)
        cores.add(Core(node_of.get(cpu, 0), socket, tuple(sorted(siblings))))
    name = re.search(r"^model name\s*: (.+)", read_text(root / "proc/cpuinfo"), re.MULTILINE)
    pages = re.search(r"\[(\w+)\]", read_text(root / "sys/kernel/mm/transparent_hugepage/enabled"))
    return Machine(
        name=name[1] if name else platform.machine(),
        cores=tuple(sorted(cores)),
        online_cpus=len(online),
        quota=read_quota(root),
        huge_pages=pages[1] if pages else None,
    )


def _plain_machine() -> Machine:
    logical = os.cpu_count() or 1
    count = ask(["sysctl", "-n", "hw.physicalcpu"]) if sys.platform == "darwin" else ""
    cores = tuple(Core(0, 0, (cpu,)) for cpu in range(int(count or logical)))
    return Machine(platform.processor() or platform.machine(), cores, logical, linux=False)


def ask(command: list[str], environ: dict[str, str] | None = None) -> str:
    """Return what a small query program prints, or nothing if it is missing or fails."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=environ, timeout=30
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return os.fsdecode(done.stdout).strip() if done.returncode == 0 else ""


def cpus_of(cores: Iterable[Core]) -> tuple[int, ...]:
    return tuple(sorted(cpu for core in cores for cpu in core.cpus))


def parse_cpus(text: str) -> set[int]:
    """Read the kernel's list format, such as "0-3,8"."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {cpu for first, last in ranges for cpu in range(int(first), int(last or first) + 1)}


def format_cpus(cpus: Iterable[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(cpus)), key=lambda pair: pair[1] - pair[0])
    spans = ([cpu for _, cpu in run] for _, run in runs)
    return ",".join(f"{s[0]}-{s[-1]}" if len(s) > 1 else str(s[0]) for s in spans)
