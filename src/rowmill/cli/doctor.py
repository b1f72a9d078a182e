"""`rowmill doctor`: what the machine offers, and which settings are useless or harmful."""

import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from rowmill.cli.output import JsonFlag, print_json, print_table, printable
from rowmill.cpu.findings import HARM, Finding, check_machine, check_variables
from rowmill.cpu.libraries import first_runtime, loaded_libraries
from rowmill.cpu.plan import PLAIN_SYSTEM
from rowmill.cpu.topology import cpus_of, format_cpus, read_machine
from rowmill.io.jsontext import JsonObject


def doctor(as_json: JsonFlag = False) -> None:
    """Describe the CPU and its limits, and name the settings that do nothing or do harm."""
    # Both are read first, because loading torch can narrow the mask.
    machine, environ = read_machine(), dict(os.environ)

    import torch

    from rowmill.kernels.jit import cache, host

    runtime = first_runtime(loaded_libraries())
    kernel_cache = _describe_cache(cache.folder())
    findings = [
        *check_variables(machine, runtime, environ),
        *check_machine(machine, environ, torch.get_num_threads()),
        *_check_kernels(environ, kernel_cache),
    ]
    try:
        instructions = host.vector_instructions()
    except ValueError:  # ROWMILL_CPU names a CPU that this is not, which the findings point out
        instructions = "unknown"
    placement = {
        "sockets": len({core.socket for core in machine.cores}),
        "numa_nodes": {node: cpus_of(cores) for node, cores in machine.nodes.items()},
        "affinity": machine.cpus,
    }
    report = {
        "cpu": machine.name,
        "vector_instructions": instructions,
        "physical_cores": len(machine.cores),
        "online_cpus": machine.online_cpus,
        **(placement if machine.linux else dict.fromkeys(placement)),
        "quota": machine.quota,
        "usable_threads": machine.threads,
        "torch": str(torch.__version__),
        "torch_threads": torch.get_num_threads(),
        "openmp": asdict(runtime),
        "huge_pages": machine.huge_pages,
        "kernel_cache": kernel_cache,
        "notes": [] if machine.linux else [PLAIN_SYSTEM],
    }
    if as_json:
        print_json({**report, "findings": [asdict(finding) for finding in findings]})
        return
    print_table(["CPU", printable(machine.name)], _rows(report))
    messages = [*map(str, findings)] or ["No useless or harmful setting was found."]
    for message in messages if machine.linux else [PLAIN_SYSTEM, *messages]:
        print(f"\n{printable(message)}")


def _describe_cache(folder: Path) -> JsonObject:
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    files = [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]
    return {
        "folder": str(folder),
        "files": len(files),
        "bytes": sum(path.stat().st_size for path in files if path.exists()),
        "writable": nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK),
    }


def _check_kernels(environ: dict[str, str], cache: JsonObject) -> Iterator[Finding]:
    if (portable := environ.get("ROWMILL_PORTABLE", "")) not in ("", "0"):
        reason = "plain torch operations run in place of the compiled kernels"
        yield Finding(f"ROWMILL_PORTABLE={portable}", HARM, reason, "unset it")
    if (target := environ.get("ROWMILL_CPU") or "native") != "native":
        reason = "kernels are not generated for this CPU, so they run slower or not at all"
        yield Finding(f"ROWMILL_CPU={target}", HARM, reason, "unset it")
    if not cache["writable"]:
        reason = "it cannot be written, so each process compiles its new kernels again"
        fix = "set ROWMILL_CACHE_DIR to a writable folder"
        yield Finding(f"The kernel cache {cache['folder']}", HARM, reason, fix)


def _rows(report: JsonObject) -> Iterator[tuple[str, str]]:
    yield "Vector instructions", report["vector_instructions"]
    yield "Physical cores", str(report["physical_cores"])
    if report["affinity"] is not None:
        nodes = (f"{node}: CPUs {format_cpus(cpus)}" for node, cpus in report["numa_nodes"].items())
        mask = report["affinity"]
        yield "Sockets", str(report["sockets"])
        yield "NUMA nodes", "; ".join(nodes)
        yield "Affinity mask", f"{format_cpus(mask)} ({len(mask)} of {report['online_cpus']} CPUs)"
        yield "Container quota", f"{report['quota']:g} CPUs" if report["quota"] else "none"
        yield "Huge pages", report["huge_pages"] or "not available"
    yield "Usable threads", str(report["usable_threads"])
    yield "torch", f"{report['torch']}, {report['torch_threads']} thread(s)"
    yield "OpenMP runtime", ", ".join(filter(None, report["openmp"].values()))
    cache = report["kernel_cache"]
    yield (
        "Kernel cache",
        f"{cache['folder']}, {cache['files']} files, {cache['bytes'] / 1e6:.1f} MB",
    )
