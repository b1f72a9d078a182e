"""The CPU time that a container grants, from cgroup v1 or v2."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def read_text(path: Path) -> str:
    """Return a kernel file's text, or nothing: sandboxes hide any part of /sys and /proc."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""


def read_quota(root: Path) -> float | None:
    """Return the tightest limit on this process's group or a group above it, in CPUs."""
    limits = (_limit(folder) for folder in _group_folders(root))
    return min((limit for limit in limits if limit is not None), default=None)


def _limit(folder: Path) -> float | None:
    words = read_text(folder / "cpu.max").split() or [
        read_text(folder / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
    ]
    # No limit is spelled "max" in v2 and "-1" in v1.
    if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
        return int(words[0]) / int(words[1])
    return None


def _group_folders(root: Path) -> Iterator[Path]:
    groups = {}
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for kind, top, folder in _mounts(root):
        if kind not in groups:
            continue
        yield folder
        # A container often has only its own part of the tree mounted, which starts at `top`.
        if groups[kind].is_relative_to(top) and ".." not in groups[kind].parts:
            for part in groups[kind].relative_to(top).parts:
                folder /= part
                yield folder


def _mounts(root: Path) -> Iterator[tuple[str, str, Path]]:
    """Yield each mount that can hold CPU limits: its type, the group at its top, and its folder."""
    for line in read_text(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split(" ")
        if kind == "cgroup2" or (kind == "cgroup" and "cpu" in options.split(",")):
            top, point = map(_unescape, mount.split(" ")[3:5])
            yield kind, top, root / point.lstrip("/")


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
