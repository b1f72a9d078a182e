"""A model folder's description of itself: the one place that knows this stored format.

`model.json` names every other file of the model, each under its role. In version 1 those had fixed
names; since version 2 each save makes new ones, as `commit` explains.
"""

import io
import json
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import polars as pl
import xxhash

from rowmill.io import jsontext
from rowmill.migrations.values import column_of
from rowmill.recipes.data import forks, parallel
from rowmill.recipes.data.features.numeric import NumberFeature
from rowmill.recipes.data.features.pairs import PairFeature
from rowmill.recipes.data.features.schema import RowWeight, Schema
from rowmill.recipes.data.features.tokens import TokenFeature
from rowmill.recipes.data.features.vocabulary import Vocabulary
from rowmill.recipes.models.folder import parts
from rowmill.recipes.models.folder.architecture import Architecture
from rowmill.recipes.tasks import catalogue
from rowmill.recipes.tasks.metrics import Scores

FORMAT, VERSION = "rowmill-model", 3

DESCRIPTION = "model.json"
CURVE = "learning-curve.png"
CHECKPOINT = "checkpoint"
# A model folder of its own, with a checkpoint besides, for as long as training is under way.
UNFINISHED = "unfinished"

# A file or folder that a save made: its role, a random tag or a checksum, and perhaps a suffix.
SAVED_NAME = re.compile(
    r"(weights|checkpoint|vocabulary|waiting|learnt|model|curve)-[0-9a-f]{16}(\.[a-z]+)?"
)
Files = Mapping[str, Sequence[str]]  # names by role
VERSION_1_FILES: Files = {"weights": ["weights"], "vocabulary": ["vocabulary.parquet"]}

_LISTS = ("hidden", "table_rows", "log_sizes")  # among an architecture's fields

Result = TypeVar("Result")


@dataclass(frozen=True)
class Description:
    """All of a model but its weights."""

    schema: Schema
    architecture: Architecture
    file_columns: tuple[str, ...] = ()  # of a file without a header, if training had one
    training: dict[str, Any] = field(default_factory=dict)  # a record; prediction needs none of it
    bits: int | None = None  # of each number in the tables, if they are quantised
    plain_lines: bool = False  # whether training read fastText's lines, which need no header
    constant: tuple[float, ...] = ()  # the best outputs for the training labels without any column

    def scores(self) -> Scores:
        """A collector of the task's metrics, which compares them with the constant's."""
        return self.schema.label.scores(self.constant)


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
    return entries


def encode_vocabulary(schema: Schema) -> bytes:
    names = [feature.column.name for feature in schema.tokens] + [p.name for p in schema.pairs]
    names += [f"{feature.column.name} (other spellings)" for feature in schema.tokens]
    named = zip(names, entries_of(schema), strict=True)
    tables = [entries.select(pl.lit(name).alias("column"), pl.all()) for name, entries in named]
    empty = pl.DataFrame(schema={"column": pl.String, "token": pl.String, "count": pl.Int64})
    pl.concat([empty, *tables]).write_parquet(stored := io.BytesIO())
    return stored.getvalue()


def encode(description: Description, files: Files, vocabulary: bytes) -> bytes:
    schema = description.schema
    document = {
        "format": FORMAT,
        "version": VERSION,
        "saved_at": time.time_ns() // 1000,
        "files": files,
        "label": catalogue.stored(schema.label),
        "numbers": [
            {"column": asdict(f.column), "edges": f.edges.tolist(), "counts": f.counts.tolist()}
            for f in schema.numbers
        ],
        "tokens": [
            {
                "column": asdict(f.column),
                "rows": len(f.counts),
                "spellings": len(f.vocabulary.spellings),
            }
            for f in schema.tokens
        ],
        "pairs": [
            {"name": p.name, "first": p.first, "second": p.second, "rows": len(p.counts)}
            for p in schema.pairs
        ],
        "weight": schema.weight and schema.weight._asdict(),
        "constant": description.constant,
        "vocabulary_xxh3": xxhash.xxh3_64_hexdigest(vocabulary),
        "architecture": asdict(description.architecture),
        "file_columns": description.file_columns,
        "plain_lines": description.plain_lines,
        "training": description.training,
        "bits": description.bits,
    }
    return json.dumps(document, indent=1).encode() + b"\n"


def read(folder: Path) -> SavedModel:
    """The folder's model, for a caller that holds the folder or does not need the weights."""
    return using(folder, lambda saved: saved)


def using(folder: Path, use: Callable[[SavedModel], Result]) -> Result:
    """Call `use` on the folder's model, and on the next if a save removes its files meanwhile."""
    stored = _stored(folder)
    while True:
        try:
            return use(_decode(stored, folder))
        except (OSError, ValueError):
            if stored == (stored := _stored(folder)):
                raise


def files_in_use(folder: Path, name: str = DESCRIPTION) -> Files | None:
    """What the description of this name names; None if it is damaged or too new to say."""
    try:
        return _files(_document((folder / name).read_bytes(), folder / name))
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def _stored(folder: Path) -> bytes:
    if not (folder / DESCRIPTION).is_file():
        raise _no_model(folder)
    return (folder / DESCRIPTION).read_bytes()


def _document(stored: bytes, path: Path) -> dict[str, Any]:
    document = jsontext.parse(stored, path)
    if document["format"] != FORMAT:
        raise ValueError(f"{path} does not describe a rowmill model")
    if document["version"] > VERSION:
        raise ValueError(
            f"{path} has format version {document['version']}, and this rowmill reads up to "
            f"{VERSION}; upgrade rowmill"
        )
    return document


def _files(document: dict[str, Any]) -> Files:
    if document["version"] == 1:
        return VERSION_1_FILES
    for names in document["files"].values():
        if foreign := [name for name in names if not SAVED_NAME.fullmatch(name)]:
            raise KeyError(foreign[0])
    return document["files"]


def _decode(stored: bytes, folder: Path) -> SavedModel:
    path = folder / DESCRIPTION
    try:
        document = _document(stored, path)
        files = _files(document)
        if len(files["weights"]) != 1:
            raise KeyError("weights")
        description = _description(document, [folder / name for name in files["vocabulary"]])
        return SavedModel(folder, description, files, int(document.get("saved_at", 1)))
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
    sizes = [item["rows"] for item in (*document["tokens"], *document.get("pairs", ()))]
    sizes += [item.get("spellings", 0) for item in document["tokens"]]
    return parts.tables_after(entries, list(map(parts.read_part, paths[1:])), sizes)


def _description(document: dict[str, Any], vocabulary_files: Sequence[Path]) -> Description:
    tables, count = _entries(document, vocabulary_files), len(document["tokens"])
    entries, spellings = tables[count : len(tables) - count], tables[len(tables) - count :]
    tokens = [
        TokenFeature(column_of(item["column"]), Vocabulary(own, others["token"]))
        for item, own, others in zip(document["tokens"], tables, spellings, strict=False)
    ]
    pairs = []
    for item, own in zip(document.get("pairs", ()), entries, strict=True):
        keys, counts = own["token"][1:].cast(pl.Int64).to_numpy(), own["count"].to_numpy()
        pairs.append(PairFeature(item["name"], item["first"], item["second"], keys, counts))
    numbers = [
        NumberFeature(column_of(item["column"]), np.array(item["edges"]), np.array(item["counts"]))
        for item in document["numbers"]
    ]
    task, shape = catalogue.restored(document["label"]), document["architecture"]
    weight = RowWeight(**document["weight"]) if document.get("weight") else None
    return Description(
        schema=Schema(task, tuple(numbers), tuple(tokens), tuple(pairs), weight),
        constant=tuple(document.get("constant", ())),
        architecture=Architecture(**shape | {name: tuple(shape.get(name, ())) for name in _LISTS}),
        file_columns=tuple(document["file_columns"]),
        training=document["training"],
        bits=document.get("bits"),
        plain_lines=document.get("plain_lines", False),
    )


def _no_model(folder: Path) -> FileNotFoundError:
    if (work := folder / UNFINISHED).joinpath(DESCRIPTION).is_file():
        usable = any(work.glob("weights*/manifest.json"))
        return FileNotFoundError(
            f"the training of {folder} is unfinished; go on with `rowmill train ... --resume`"
            + (f", or use the best model so far, {work}" if usable else "")
        )
    problem = f"it has no {DESCRIPTION}" if folder.is_dir() else "there is no such folder"
    return FileNotFoundError(f"{folder} is not a model: {problem}")
