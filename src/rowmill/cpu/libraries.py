"""Which OpenMP runtime a command will load, and where the libraries to preload are installed."""

import os
import re
import shutil
import site
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from rowmill.cpu.quota import read_text
from rowmill.cpu.topology import ask

# Wheels rename the libraries that they bundle, as in libgomp-a34b3233.so.1.
_RUNTIMES = {"gnu": r"libgomp[-.]", "intel": r"libiomp5[-.]", "llvm": r"libomp[-.]"}

# What can be preloaded: its file names, best first, and how to get it.
PRELOADS = {
    "intel": (["libiomp5.so"], "pip install intel-openmp"),
    "llvm": (["libomp.so", "libomp.so.5"], "install libomp5 (Debian) or llvm-openmp (conda)"),
    "jemalloc": (["libjemalloc.so.2", "libjemalloc.so"], "install libjemalloc2 (Debian)"),
    "tcmalloc": (
        ["libtcmalloc_minimal.so.4", "libtcmalloc.so.4", "libtcmalloc.so"],
        "install libtcmalloc-minimal4 (Debian)",
    ),
}

_FIND_TORCH = (
    "import importlib.util, sys; spec = importlib.util.find_spec('torch');"
    "print(sys.prefix); print(spec and spec.origin)"
)


@dataclass(frozen=True)
class Runtime:
    """This is an OpenMP runtime. `kind` is "gnu", "intel", "llvm", or "unknown"."""

    kind: str = "unknown"
    path: str | None = None

    @property
    def reads_kmp(self) -> bool:
        return self.kind in ("intel", "llvm")


@dataclass(frozen=True)
class Libraries:
    """This names the runtime that a command loads itself, and each installed preload."""

    runtime: Runtime
    installed: Mapping[str, str]


def preloaded(environ: Mapping[str, str]) -> list[str]:
    return [name for name in re.split("[ :]", environ.get("LD_PRELOAD", "")) if name]


def preloaded_by_user(setting: str, environ: Mapping[str, str]) -> bool:
    """Return whether LD_PRELOAD already decides the setting "openmp" or "allocator"."""
    if setting == "openmp":
        return first_runtime(preloaded(environ)).path is not None
    return any("malloc" in os.path.basename(path) for path in preloaded(environ))


def first_runtime(paths: Iterable[str]) -> Runtime:
    """Return the first runtime in the loader's order of libraries, which is the one in use.

    Links are followed, because conda installs LLVM's runtime under GNU's name.
    """
    for path in paths:
        real = os.path.realpath(path) if os.path.isabs(path) else path
        for kind, pattern in _RUNTIMES.items():
            if re.match(pattern, os.path.basename(real)):
                return Runtime(kind, real)
    return Runtime()


def loaded_libraries() -> list[str]:
    """Return the libraries in this process, those in LD_PRELOAD first."""
    mapped = dict.fromkeys(
        re.findall(r" (/.+\.so[.\d]*)$", read_text(Path("/proc/self/maps")), re.M)
    )
    early = tuple(
        os.path.basename(os.path.realpath(name) if "/" in name else name)
        for name in preloaded(os.environ)
    )
    return sorted(mapped, key=lambda path: not os.path.basename(path).startswith(early))


def inspect_command(program: str, environ: Mapping[str, str]) -> Libraries:
    """Ask the loader what `program` will link; for Python, what its own torch will link.

    The program itself is not started, and torch is not imported.
    """
    if sys.platform != "linux":
        return Libraries(Runtime(), {})
    env = dict(environ)
    prefixes = [sys.prefix, site.getuserbase(), env.get("CONDA_PREFIX", "")]
    binaries = [_interpreter(program, env)]
    if re.fullmatch(r"python[\d.]*t?", os.path.basename(binaries[0])):
        answer = ask([binaries[0], "-c", _FIND_TORCH], env).splitlines()[-2:]
        if len(answer) == 2:
            prefixes.insert(0, answer[0])
            binaries.append(str(Path(answer[1]).parent / "lib/libtorch_cpu.so"))
    linked = [path for binary in binaries for path in _linked(binary, env)]
    # `ldd` has nothing to say about a static program, whose children still see LD_PRELOAD.
    return Libraries(first_runtime(linked or preloaded(env)), _installed(prefixes, env))


def _interpreter(program: str, environ: Mapping[str, str]) -> str:
    """Return the binary that runs `program`: itself, or the one on its #! line."""
    try:
        with open(program, "rb") as file:
            line = os.fsdecode(file.readline(512))
    except OSError:
        return program
    words = line[2:].split() if line.startswith("#!") else []
    if words and os.path.basename(words[0]) == "env":
        words = [word for word in words[1:] if not word.startswith("-") and "=" not in word]
    return (words and shutil.which(words[0], path=environ.get("PATH"))) or program


def _linked(binary: str, environ: dict[str, str]) -> list[str]:
    listing = ask(["ldd", os.path.abspath(binary)], environ)
    return re.findall(r"^\s*(?:\S+ => )?(/.*) \(0x", listing, re.MULTILINE)


def _installed(prefixes: list[str], environ: Mapping[str, str]) -> dict[str, str]:
    folders = [f"{prefix}/lib" for prefix in prefixes if prefix]
    folders += filter(None, environ.get("LD_LIBRARY_PATH", "").split(":"))
    # The folders that this interpreter's own libraries come from include the multiarch one.
    folders += dict.fromkeys(
        os.path.dirname(path) for path in loaded_libraries() if "/libc.so" in path
    )
    folders += ["/usr/local/lib", "/usr/lib64", "/usr/lib"]
    found = {}
    for name, (files, _) in PRELOADS.items():
        paths = (Path(folder, file).absolute() for folder in folders for file in files)
        if path := next(filter(os.path.isfile, paths), None):
            found[name] = str(path)
    return found
