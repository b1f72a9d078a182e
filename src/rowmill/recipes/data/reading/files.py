"""The data files that a path stands for."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class DataFile(NamedTuple):
    path: Path
    partition: dict[str, str]  # the columns that its folders' names give, as in `country=de`


def data_files(path: Path) -> Iterator[DataFile]:
    """The file itself, or those of a folder and of its partitions, in the order of their names."""
    if path.is_dir():
        if not (files := list(_walk(path, {}))):
            raise ValueError(f"{path} is a folder without data files")
        yield from files
    elif not path.exists():
        raise FileNotFoundError(f"{path}: no such file")
    elif not path.is_file():
        raise ValueError(
            f"{path} is a pipe or a device; its start is read more than once, so save it first"
        )
    else:
        yield DataFile(path, {})


def _walk(folder: Path, partition: dict[str, str]) -> Iterator[DataFile]:
    for path in sorted(folder.iterdir()):
        name, is_partition, value = path.name.partition("=")
        if is_partition and path.is_dir() and not name.startswith("."):
            value = "" if value == _NULL_PARTITION else unquote(value)
            yield from _walk(path, partition | {unquote(name): value})
        elif path.name == "_delta_log":
            raise ValueError(
                f"{folder} is a Delta table, whose files include deleted and outdated rows; export "
                "it as Parquet, or in Python pass polars.scan_delta(...)"
            )
        elif path.name.startswith((".", "_")):
            continue
        elif path.is_file():
            yield DataFile(path, partition)
        else:
            raise ValueError(
                f"{folder} is a folder, and not one of data files alone: {path.name} is neither "
                "a file nor a partition such as country=de"
            )
