"""Run suites, each in a process of its own, print their records and save them as JSON."""

import argparse
import importlib
import itertools
import json
import pkgutil
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from rich.console import Console

from benchmarks import suites
from benchmarks.timing import Figure
from rowmill.cli.output import print_table

SUITES = [module.name for module in pkgutil.iter_modules(suites.__path__)]


def machine():
    import torch

    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "cpu": next(names, platform.processor()),
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        "versions": {name: version(name) for name in ("rowmill", "torch", "fbgemm-gpu-cpu")},
    }


def shown(value):
    if isinstance(value, Figure):
        return str(value)
    return f"{value:.4g}" if isinstance(value, float) else value


def run_suite(name, folder):
    suite = importlib.import_module(f"benchmarks.suites.{name}")
    print(f"\n{name}: {suite.__doc__.splitlines()[0]}", flush=True)
    records = list(suite.run())
    for header, group in itertools.groupby(records, key=list):
        rows = [list(map(shown, record.values())) for record in group]
        print_table(header, rows, Console(width=200, markup=False))
    folder.mkdir(parents=True, exist_ok=True)
    for record in records:
        record["rounds"] = {key: v.rounds for key, v in record.items() if isinstance(v, Figure)}
    report = {"suite": name, "machine": machine(), "results": records}
    (folder / f"{name}.json").write_text(json.dumps(report, indent=1) + "\n")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; default: all")
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    if len(args.suites) == 1:
        return run_suite(args.suites[0], args.out)
    command = [sys.executable, "-m", "benchmarks", "--out", str(args.out)]
    failed = [name for name in args.suites or SUITES if subprocess.call([*command, name])]
    return f"failed: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main())
