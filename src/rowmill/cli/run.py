"""`rowmill run`: start a command with threads, pinning and waiting matched to the machine."""

import os
import shlex
import shutil
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from rowmill.cli.output import JsonFlag, print_json, printable
from rowmill.cpu.claims import claim_cores
from rowmill.cpu.findings import check_variables
from rowmill.cpu.libraries import Libraries, inspect_command
from rowmill.cpu.plan import Plan, first_cores, make_plan
from rowmill.cpu.processes import Job, exit_like
from rowmill.cpu.settings import Allocator, OpenMP, Settings, Wait, read_profile
from rowmill.cpu.topology import Machine, format_cpus, read_machine

# Whatever follows the command's name is the command's, even without "--".
PASS_THROUGH = {"allow_interspersed_args": False}

Command = Annotated[
    list[str], typer.Argument(metavar="COMMAND", help="A program and its arguments, after --.")
]


def run(
    command: Command,
    threads: Annotated[
        int | None,
        typer.Option(help="Threads for each instance. Default: its cores, within the quota."),
    ] = None,
    instances: Annotated[
        int | None, typer.Option(help="Start this many copies, on disjoint cores.")
    ] = None,
    pin: Annotated[
        bool | None,
        typer.Option(help="Pin threads to cores. Default: when there is a thread for each core."),
    ] = None,
    wait: Annotated[
        Wait | None, typer.Option(help="What idle threads do. Default: a brief spin, then sleep.")
    ] = None,
    openmp: Annotated[OpenMP | None, typer.Option(help="Preload this OpenMP runtime.")] = None,
    allocator: Annotated[Allocator | None, typer.Option(help="Preload this allocator.")] = None,
    profile: Annotated[
        Path | None, typer.Option(help="Settings that `rowmill tune` saved.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the plan and start nothing.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Start a command with threads matched to the cores that it may use."""
    if as_json and not dry_run:
        raise ValueError("--json prints the plan and needs --dry-run")
    options = Settings(threads, instances, pin, wait, openmp, allocator)
    machine = read_machine()
    saved, same_machine = read_profile(profile, machine) if profile else (None, True)
    claim = first_cores if dry_run else claim_cores
    plan = make_plan(machine, libraries_of(command), os.environ, options, saved, claim)
    notes = [*plan.notes, *_warnings(plan, machine)]
    if not same_machine:
        notes.append(f"{profile} was measured with another CPU, core count or quota; tune again")
    plan = replace(plan, notes=tuple(notes))
    if as_json:
        print_json({"command": command, **asdict(plan)})
        return
    for note in plan.notes:
        warn(note)
    if dry_run:
        _print_plan(plan, command)
    else:
        exit_like(Job(command, plan.instances, os.environ).run().status)


def libraries_of(command: list[str]) -> Libraries:
    program = shutil.which(command[0])
    if program is None:
        problem = "is not executable" if os.path.exists(command[0]) else "was not found"
        hint = "; put `python` before it" if command[0].endswith(".py") else ""
        raise ValueError(f"the command {command[0]!r} {problem}{hint}")
    return inspect_command(program, os.environ)


def warn(message: str) -> None:
    print(f"rowmill: {printable(message)}", file=sys.stderr)


def _warnings(plan: Plan, machine: Machine) -> list[str]:
    """Return findings about those of the user's variables that the command will inherit."""
    first = plan.instances[0]
    own = tuple(core for core in machine.cores if not first.cpus or core.cpus[0] in first.cpus)
    findings = check_variables(
        replace(machine, cores=own), plan.runtime, first.environment(os.environ)
    )
    return [str(f) for f in findings if f.setting.partition("=")[0] not in first.variables]


def _print_plan(plan: Plan, command: list[str]) -> None:
    lines = [
        f"command: {shlex.join(command)}",
        f"OpenMP runtime: {plan.runtime.kind} ({plan.runtime.path or 'using standard variables'})",
    ]
    for number, instance in enumerate(plan.instances):
        where = f" on CPUs {format_cpus(instance.cpus)}, NUMA node {format_cpus(instance.nodes)}"
        lines.append(
            f"instance {number}: {instance.threads} thread(s)"
            f"{where if instance.cpus else ''}{', pinned' if instance.pinned else ''}"
        )
        lines += [
            f"  unset {name}" if value is None else f"  {name}={shlex.quote(value)}"
            for name, value in instance.variables.items()
        ]
    print("\n".join(map(printable, lines)))
