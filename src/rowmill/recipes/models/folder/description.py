"""A model folder's description of itself: the one place that knows this stored format.

`model.json` names every other file of the model, each under its role. Each save makes new names, as
`commit` explains.
"""

from __future__ import annotations

import io
import itertools
import json
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import polars as pl
import xxhash

import rowmill as rm
from rowmill.io import jsontext
from rowmill.migrations.folders import FORMER_NAME, upgrade
from rowmill.migrations.values import column_of
from rowmill.recipes.data import forks, parallel
from rowmill.recipes.data.features.numeric import NumberFeature
from rowmill.recipes.data.features.pairs import PairFeature
from rowmill.recipes.data.features.scales import ItemScales
from rowmill.recipes.data.features.schema import Label, RowWeight, Schema
from rowmill.recipes.data.features.side_tables import SideTable
from rowmill.recipes.data.features.tokens import TokenFeature
from rowmill.recipes.data.features.vocabulary import Vocabulary
from rowmill.recipes.models.folder import parts
from rowmill.recipes.models.folder.architecture import Architecture
from rowmill.recipes.models.folder.record import RunRecord

if TYPE_CHECKING:
    from torch import nn

FORMAT, VERSION = "rowmill-model", 3

DESCRIPTION = "model.json"
CURVE = "learning-curve.png"
CHECKPOINT = "checkpoint"
SIDE_TABLES = "side"  # the role of their files
# A model folder of its own, with a checkpoint besides, for as long as training is under way.
UNFINISHED = "unfinished"

# A file or folder that a save made: its role, a random tag or a checksum, and perhaps a suffix.
SAVED_NAME = re.compile(
    r"(weights|vocabulary|waiting|learnt|side|model|curve)-[0-9a-f]{16}(\.[a-z]+)?"
)
Files = Mapping[str, Sequence[str]]  # names by role

Result = TypeVar("Result")
LabelClasses = Callable[[str], type[Label]]  # by the name of their task


@dataclass(frozen=True)
class Description:
    """All of a model but its weights."""

    schema: Schema
    architecture: Architecture
    file_columns: tuple[str, ...] = ()  # of a file without a header, if training had one
    training: RunRecord = field(default_factory=RunRecord)
    bits: int | None = None  # of each number in the tables, if they are quantised
    plain_lines: bool = False  # whether training read fastText's lines, which need no header
    constant: tuple[float, ...] = ()  # the best outputs for the training labels without any column
    separator: str | None = None  # of training's files, if it was named or is unusual


@dataclass(frozen=True)
class SavedModel:
    """One version of the model in a folder."""

    folder: Path
    description: Description
    files: Files
    version: int  # when it was saved, in microseconds since 1970; 1 if that was not noted

    @property
    def weights(self) -> Path:
        return self.folder / self.files["weights"][0]


def module_of(saved: SavedModel, *, mmap: bool) -> nn.Module:
    description = saved.description
    # A mapped or quantised model must not need room for its float32 tables.
    module: nn.Module = description.architecture.build_empty(description.schema)
    if description.bits is not None:
        module = rm.quantize(module, description.bits)
    rm.load(saved.weights, module, mmap=mmap)
    return module.eval()


def entries_of(schema: Schema) -> list[pl.DataFrame]:
    """The `token` and `count` of each row, for each table that has tokens. A pair's is its key."""
    entries = [feature.vocabulary.entries for feature in schema.tokens]
    for pair in schema.pairs:
        keys = pl.Series(np.append(0, pair.keys)).cast(pl.String).scatter(0, None)
        entries.append(pl.DataFrame({"token": keys, "count": pair.counts}))
    # The other spellings of each column's tokens follow as further tables, with no counts.
    for feature in schema.tokens:
        spellings = feature.vocabulary.spellings
        entries.append(pl.DataFrame({"token": spellings, "count": np.zeros(len(spellings), int)}))
    # Last come the weighted bags' scales, with each row's exponent in place of a count.
    for scales in filter(None, (feature.scales for feature in schema.tokens)):
        blanks = pl.repeat("", len(scales.exponents), eager=True)
        entries.append(pl.DataFrame({"token": blanks, "count": scales.exponents}))
    return entries


def encode_vocabulary(schema: Schema) -> bytes:
    names = [feature.column.name for feature in schema.tokens] + [p.name for p in schema.pairs]
    names += [f"{feature.column.name} (other spellings)" for feature in schema.tokens]
    names += [f"{feature.column.name} (scales)" for feature in schema.tokens if feature.scales]
    named = zip(names, entries_of(schema), strict=True)
    tables = [entries.select(pl.lit(name).alias("column"), pl.all()) for name, entries in named]
    empty = pl.DataFrame(schema={"column": pl.String, "token": pl.String, "count": pl.Int64})
    pl.concat([empty, *tables]).write_parquet(stored := io.BytesIO(), compression_level=1)
    return stored.getvalue()


def encode(description: Description, files: Files, vocabulary: bytes) -> bytes:
    schema = description.schema
    document = {
        "format": FORMAT,
        "version": VERSION,
        "saved_at": time.time_ns() // 1000,
        "files": files,
        "label": {"task": schema.label.kind} | asdict(schema.label),
        "numbers": [
            {"column": asdict(f.column), "edges": f.edges.tolist(), "counts": f.counts.tolist()}
            for f in schema.numbers
        ],
        "tokens": [
            {
                "column": asdict(f.column),
                "rows": len(f.counts),
                "spellings": len(f.vocabulary.spellings),
                "scales": f.scales and _encoded_scales(f.scales),
            }
            for f in schema.tokens
        ],
        "pairs": [
            {"name": p.name, "first": p.first, "second": p.second, "rows": len(p.counts)}
            for p in schema.pairs
        ],
        "weight": schema.weight and schema.weight._asdict(),
        "side_tables": [
            {"name": table.name, "key": asdict(table.keys.column), "own_key": table.own_key}
            for table in schema.side_tables
        ],
        "constant": description.constant,
        "vocabulary_xxh3": xxhash.xxh3_64_hexdigest(vocabulary),
        "architecture": asdict(description.architecture),
        "file_columns": description.file_columns,
        "plain_lines": description.plain_lines,
        "separator": description.separator,
        "training": asdict(description.training),
        "bits": description.bits,
    }
    return json.dumps(document, indent=1).encode() + b"\n"


def _encoded_scales(scales: ItemScales) -> dict[str, object]:
    centred, centres = scales.centred.tolist(), scales.centres.tolist()
    return {"centred": centred, "centres": centres, "length": scales.length}


def _scales(stored: dict[str, Any], exponents: pl.DataFrame) -> ItemScales:
    centred, centres = np.array(stored["centred"], np.int64), np.array(stored["centres"], float)
    return ItemScales(exponents["count"].to_numpy(), centred, centres, stored["length"])


def using(
    folder: Path, use: Callable[[SavedModel], Result], labels: LabelClasses, name: str = DESCRIPTION
) -> Result:
    """Call `use` on the folder's model, and on the next if a save removes its files meanwhile."""
    stored = _stored(folder / name)
    while True:
        try:
            return use(_decode(stored, folder / name, labels))
        except (OSError, ValueError):
            if stored == (stored := _stored(folder / name)):
                raise


def files_in_use(folder: Path, name: str = DESCRIPTION) -> Files | None:
    """What the description of this name names; None if it is damaged or too new to say."""
    try:
        return _files(_document((folder / name).read_bytes(), folder / name))
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def version_of(path: Path) -> int:
    """Return the number of the version that has this description."""
    return int(_document(_stored(path), path)["saved_at"])


def require_model(folder: Path, name: str = DESCRIPTION) -> None:
    """Say why a folder has no model, if it has none."""
    if not (folder / name).is_file():
        raise _no_model(folder)


def _stored(path: Path) -> bytes:
    require_model(path.parent, path.name)
    return path.read_bytes()


def _document(stored: bytes, path: Path) -> dict[str, Any]:
    document = jsontext.parse(stored, path)
    if document["format"] != FORMAT:
        raise ValueError(f"{path} does not describe a rowmill model")
    if document["version"] > VERSION:
        raise ValueError(
            f"{path} has format version {document['version']}, and this rowmill reads up to "
            f"{VERSION}; upgrade rowmill"
        )
    return upgrade(document)


def _files(document: dict[str, Any]) -> Files:
    for name in itertools.chain(*document["files"].values()):
        if not (SAVED_NAME.fullmatch(name) or FORMER_NAME.fullmatch(name)):
            raise KeyError(name)
    return document["files"]


def _decode(stored: bytes, path: Path, labels: LabelClasses) -> SavedModel:
    folder = path.parent
    try:
        document = _document(stored, path)
        files = _files(document)
        if len(files["weights"]) != 1:
            raise KeyError("weights")
        paths = {role: [folder / name for name in names] for role, names in files.items()}
        description = _description(document, paths, labels)
        return SavedModel(folder, description, files, int(document["saved_at"]))
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged, or not a rowmill model's: {error!r}") from None


def _entries(document: dict[str, Any], paths: Sequence[Path]) -> list[pl.DataFrame]:
    """As `entries_of`, from the whole vocabulary and the changes of later updates."""
    forks.claim_polars()
    stored = paths[0].read_bytes()
    if xxhash.xxh3_64_hexdigest(stored) != document["vocabulary_xxh3"]:
        raise ValueError(f"{paths[0]} is damaged, or belongs to another model")
    with parallel.unpinned():  # In `predict` this is what starts Polars' threads.
        entries = pl.read_parquet(stored, columns=["token", "count"])
    sizes = [item["rows"] for item in (*document["tokens"], *document["pairs"])]
    sizes += [item.get("spellings", 0) for item in document["tokens"]]
    sizes += [item["rows"] for item in document["tokens"] if item.get("scales")]
    return parts.tables_after(entries, list(map(parts.read_part, paths[1:])), sizes)


def _description(
    document: dict[str, Any], paths: Mapping[str, Sequence[Path]], labels: LabelClasses
) -> Description:
    tables = iter(_entries(document, paths["vocabulary"]))
    vocabularies, entries, spellings = (
        [next(tables) for _ in document[role]] for role in ("tokens", "pairs", "tokens")
    )
    tokens = []
    for item, own, others in zip(document["tokens"], vocabularies, spellings, strict=True):
        scales = _scales(item["scales"], next(tables)) if item.get("scales") else None
        column = column_of(item["column"])
        tokens.append(TokenFeature(column, Vocabulary(own, others["token"]), scales))
    pairs = []
    for item, own in zip(document["pairs"], entries, strict=True):
        keys, counts = own["token"][1:].cast(pl.Int64).to_numpy(), own["count"].to_numpy()
        pairs.append(PairFeature(item["name"], item["first"], item["second"], keys, counts))
    numbers = [
        NumberFeature(column_of(item["column"]), np.array(item["edges"]), np.array(item["counts"]))
        for item in document["numbers"]
    ]
    label = _with_tuples(document["label"])
    task = labels(label.pop("task"))(**label)
    weight = RowWeight(**document["weight"]) if document["weight"] else None
    side_tables = tuple(
        SideTable.of_stored(
            item["name"], column_of(item["key"]), item["own_key"], parts.read_checked(path)
        )
        for item, path in zip(document["side_tables"], paths.get(SIDE_TABLES, ()), strict=True)
    )
    return Description(
        schema=Schema(task, tuple(numbers), tuple(tokens), tuple(pairs), weight, side_tables),
        constant=tuple(document["constant"]),
        architecture=Architecture.from_json(document["architecture"]),
        file_columns=tuple(document["file_columns"]),
        training=RunRecord.from_json(document["training"]),
        bits=document["bits"],
        plain_lines=document["plain_lines"],
        separator=document.get("separator"),
    )


def _with_tuples(stored: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(v) if isinstance(v, list) else v for name, v in stored.items()}


def _no_model(folder: Path) -> FileNotFoundError:
    if (work := folder / UNFINISHED).joinpath(DESCRIPTION).is_file():
        from rowmill.io.checkpoint import manifest

        names = (files_in_use(work) or {}).get("weights", ())
        usable = any((work / name / manifest.NAME).exists() for name in names)
        return FileNotFoundError(
            f"the training of {folder} is unfinished; go on with `rowmill train ... --resume`"
            + (f", or use the best model so far, {work}" if usable else "")
        )
    problem = f"it has no {DESCRIPTION}" if folder.is_dir() else "there is no such folder"
    return FileNotFoundError(f"{folder} is not a model: {problem}")
