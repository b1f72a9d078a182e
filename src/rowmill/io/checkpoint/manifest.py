"""The manifest: what a checkpoint holds, and which file has which rows."""

import dataclasses
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import xxhash

from rowmill.io import jsontext
from rowmill.io.jsontext import JsonObject
from rowmill.io.tensorfile import DTYPE_NAMES, Spec

NAME = "manifest.json"
FORMAT = "rowmill-checkpoint"
VERSION = 1
DATA_FILE = re.compile(r"data-[0-9a-f]{16}\.safetensors")
_BLANK = "0" * 32


class NewerVersionError(ValueError):
    """The checkpoint is not damaged, so it must not be replaced as if it were."""


@dataclass(frozen=True)
class File:
    bytes: int
    checksum: str


@dataclass(frozen=True)
class Part:
    """This is a range of a tensor's rows. `file` has all, and `patches` replace some in turn."""

    start: int
    stop: int
    file: str
    patches: tuple[str, ...] = ()

    @property
    def files(self) -> tuple[str, ...]:
        return (self.file, *self.patches)


@dataclass(frozen=True)
class Stored:
    spec: Spec
    parts: tuple[Part, ...]


@dataclass(frozen=True)
class FileIndex:
    """This lists the files and tensors of a checkpoint, or of one of its writers."""

    files: dict[str, File]
    tensors: dict[str, Stored]

    def as_json(self) -> JsonObject:
        tensors = {
            name: {
                "dtype": DTYPE_NAMES[stored.spec.dtype],
                "shape": stored.spec.shape,
                "parts": [dataclasses.asdict(part) for part in stored.parts],
            }
            for name, stored in self.tensors.items()
        }
        files = {name: dataclasses.asdict(file) for name, file in self.files.items()}
        return {"files": files, "tensors": tensors}

    @classmethod
    def of_json(cls, document: JsonObject) -> "FileIndex":
        files = {name: File(f["bytes"], f["checksum"]) for name, f in document["files"].items()}
        return cls(files, {name: _stored(entry) for name, entry in document["tensors"].items()})


def merge(indexes: Iterable[FileIndex]) -> FileIndex:
    """Join the indexes of writers that each stored their own rows."""
    files: dict[str, File] = {}
    tensors: dict[str, Stored] = {}
    for index in indexes:
        files |= index.files
        for name, stored in index.tensors.items():
            known = tensors.get(name, Stored(stored.spec, ()))
            if known.spec != stored.spec:
                raise ValueError(f"{name} was saved both as {known.spec} and as {stored.spec}")
            parts = sorted(known.parts + stored.parts, key=lambda part: (part.start, part.stop))
            tensors[name] = Stored(stored.spec, tuple(parts))
    return FileIndex(files, tensors)


def encode(index: FileIndex, content: JsonObject) -> bytes:
    _check(index)
    document = {
        "format": FORMAT,
        "version": VERSION,
        "checksum": _BLANK,
        **index.as_json(),
        **content,
    }
    fields = (f'"{key}": {json.dumps(value, allow_nan=False)}' for key, value in document.items())
    data = ("{\n" + ",\n".join(fields) + "\n}\n").encode()
    return data.replace(_BLANK.encode(), xxhash.xxh3_128_hexdigest(data).encode(), 1)


def decode(data: bytes, path: Path) -> tuple[FileIndex, JsonObject]:
    """Check a manifest and return its index and the whole document."""
    document = jsontext.parse(data, path)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f"{path} is damaged, or is not the manifest of a rowmill checkpoint")
    version, checksum = document.get("version"), str(document.get("checksum"))
    if isinstance(version, int) and version > VERSION:
        raise NewerVersionError(
            f"{path} has format version {version}, and this rowmill reads up to version "
            f"{VERSION}; upgrade rowmill"
        )
    blanked = data.replace(checksum.encode("ascii", "replace"), _BLANK.encode(), 1)
    if version != VERSION or xxhash.xxh3_128_hexdigest(blanked) != checksum:
        raise ValueError(f"{path} is damaged: its checksum does not match")
    try:
        index = FileIndex.of_json(document)
        _check(index)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a valid manifest: {error}") from None
    return index, document


def _stored(entry: JsonObject) -> Stored:
    parts = (Part(p["start"], p["stop"], p["file"], tuple(p["patches"])) for p in entry["parts"])
    return Stored(Spec.parse(entry["dtype"], entry["shape"]), tuple(parts))


def _check(index: FileIndex) -> None:
    for name in index.files:
        if not DATA_FILE.fullmatch(name):
            raise ValueError(f"{name!r} is not the name of a data file inside the folder")
    for name, stored in index.tensors.items():
        row = 0
        for part in stored.parts:
            if part.start != row or type(part.stop) is not int or part.stop <= row:
                raise ValueError(f"the parts of {name} overlap or leave a gap at row {row}")
            if unknown := set(part.files) - index.files.keys():
                raise ValueError(f"{name} refers to {unknown.pop()!r}, which is not a listed file")
            row = part.stop
        if row != (stored.spec.rows if stored.spec.nbytes else 0):
            raise ValueError(f"the parts of {name} hold {row} of its {stored.spec.rows} rows")
