"""Launch settings, and the profile file that keeps them."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args

from rowmill.cpu.topology import Machine

Wait = Literal["spin", "brief", "sleep"]
OpenMP = Literal["default", "intel", "llvm"]
Allocator = Literal["default", "jemalloc", "tcmalloc"]

_FORMAT = "rowmill-profile"
_VERSION = 1


@dataclass(frozen=True)
class Settings:
    """This says what was asked for. None leaves the choice to the planner."""

    threads: int | None = None
    instances: int | None = None
    pin: bool | None = None
    wait: Wait | None = None
    openmp: OpenMP | None = None
    allocator: Allocator | None = None

    def __post_init__(self) -> None:
        choices = {"wait": Wait, "openmp": OpenMP, "allocator": Allocator}
        for name, value in self.given().items():
            if name in choices:
                valid, wanted = (
                    value in get_args(choices[name]),
                    " or ".join(get_args(choices[name])),
                )
            elif name == "pin":
                valid, wanted = isinstance(value, bool), "true or false"
            else:
                valid, wanted = type(value) is int and value > 0, "a whole number of at least 1"
            if not valid:
                raise ValueError(f"{name} must be {wanted}, not {value!r}")

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def over(self, other: "Settings") -> "Settings":
        return replace(other, **self.given())

    def __str__(self) -> str:
        """Spell the settings as options of `rowmill run`."""
        options = (
            ("--pin" if value else "--no-pin") if name == "pin" else f"--{name} {value}"
            for name, value in self.given().items()
        )
        return " ".join(options) or "defaults"


def _outline(machine: Machine) -> dict[str, object]:
    return {"cpu": machine.name, "cores": len(machine.cores), "quota": machine.quota}


def write_profile(path: Path, settings: Settings, machine: Machine) -> None:
    profile = {
        "format": _FORMAT,
        "version": _VERSION,
        "settings": settings.given(),
        "machine": _outline(machine),
    }
    path.write_text(json.dumps(profile, indent=2) + "\n")


def read_profile(path: Path, machine: Machine) -> tuple[Settings, bool]:
    """Return the profile's settings, and whether they were measured on a machine like this one."""
    try:
        profile = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not a profile from `rowmill tune`: {error}") from None
    if not isinstance(profile, dict) or profile.get("format") != _FORMAT:
        raise ValueError(f"{path} is not a profile from `rowmill tune`")
    if profile.get("version") != _VERSION:
        raise ValueError(
            f"{path} has profile version {profile.get('version')!r}, "
            f"and this rowmill reads version {_VERSION}"
        )
    given = profile.get("settings")
    if not isinstance(given, dict):
        raise ValueError(f"{path} has no settings")
    if unknown := given.keys() - asdict(Settings()).keys():
        raise ValueError(f"{path} has unknown settings: {', '.join(sorted(unknown))}")
    try:
        return Settings(**given), profile.get("machine") == _outline(machine)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
