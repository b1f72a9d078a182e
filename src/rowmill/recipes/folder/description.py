"""A model folder's description of itself: the one place that knows this stored format."""

import io
import json
import os
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import xxhash

from rowmill.recipes.features.columns import Column
from rowmill.recipes.features.fitted import NumberFeature, TokenFeature
from rowmill.recipes.features.schema import Schema
from rowmill.recipes.features.vocabulary import Vocabulary
from rowmill.recipes.folder.architecture import Architecture
from rowmill.recipes.tasks.classification import Classification

FORMAT, VERSION = "rowmill-model", 1

DESCRIPTION = "model.json"
VOCABULARY = "vocabulary.parquet"
WEIGHTS = "weights"
CURVE = "learning-curve.png"
CHECKPOINT = "checkpoint"
# A model folder of its own, with a checkpoint besides, for as long as training is under way.
UNFINISHED = "unfinished"


@dataclass(frozen=True)
class Description:
    """All of a model but its weights."""

    schema: Schema
    architecture: Architecture
    file_columns: tuple[str, ...] = ()  # of a file without a header, if training had one
    training: dict[str, Any] = field(default_factory=dict)  # a record; prediction needs none of it
    bits: int | None = None  # of each number in the tables, if they are quantised


def write(folder: Path, description: Description) -> None:
    """The description is written last: a folder that has one is complete."""
    schema, vocabulary = description.schema, io.BytesIO()
    parts = [
        feature.vocabulary.entries.select(pl.lit(feature.column.name).alias("column"), pl.all())
        for feature in schema.tokens
    ]
    empty = pl.DataFrame(schema={"column": pl.String, "token": pl.String, "count": pl.Int64})
    pl.concat([empty, *parts]).write_parquet(vocabulary)
    document = {
        "format": FORMAT,
        "version": VERSION,
        "label": asdict(schema.label),
        "numbers": [
            {"column": asdict(f.column), "edges": f.edges.tolist(), "counts": f.counts.tolist()}
            for f in schema.numbers
        ],
        "tokens": [{"column": asdict(f.column), "rows": len(f.counts)} for f in schema.tokens],
        "vocabulary_xxh3": xxhash.xxh3_64_hexdigest(vocabulary.getbuffer()),
        "architecture": asdict(description.architecture),
        "file_columns": description.file_columns,
        "training": description.training,
        "bits": description.bits,
    }
    _put(folder / VOCABULARY, vocabulary.getvalue())
    _put(folder / DESCRIPTION, json.dumps(document, indent=1).encode() + b"\n")


def _put(path: Path, content: bytes) -> None:
    """Give the file its name only once it is whole and on disk."""
    partial = path.with_suffix(path.suffix + ".partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def read(folder: Path) -> Description:
    path = folder / DESCRIPTION
    if not path.is_file():
        raise _no_model(folder)
    try:
        document = json.loads(path.read_bytes())
        if document["format"] != FORMAT:
            raise ValueError(f"{path} does not describe a rowmill model")
        if document["version"] > VERSION:
            raise ValueError(
                f"{path} has format version {document['version']}, and this rowmill reads up to "
                f"{VERSION}; upgrade rowmill"
            )
        return _parse(document, folder)
    except (KeyError, TypeError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is damaged, or not a rowmill model's: {error!r}") from None


def _parse(document: dict[str, Any], folder: Path) -> Description:
    stored = (folder / VOCABULARY).read_bytes()
    if xxhash.xxh3_64_hexdigest(stored) != document["vocabulary_xxh3"]:
        raise ValueError(f"{folder / VOCABULARY} is damaged, or belongs to another model")
    entries, start, tokens = pl.read_parquet(stored, columns=["token", "count"]), 0, []
    for item in document["tokens"]:
        vocabulary = Vocabulary(entries.slice(start, item["rows"]))
        tokens.append(TokenFeature(Column(**item["column"]), vocabulary))
        start += item["rows"]
    numbers = [
        NumberFeature(Column(**item["column"]), np.array(item["edges"]), np.array(item["counts"]))
        for item in document["numbers"]
    ]
    label, shape = document["label"], document["architecture"]
    return Description(
        Schema(
            Classification(label["name"], tuple(label["classes"])), tuple(numbers), tuple(tokens)
        ),
        Architecture(**shape | {"hidden": tuple(shape["hidden"])}),
        tuple(document["file_columns"]),
        document["training"],
        document.get("bits"),
    )


def _no_model(folder: Path) -> FileNotFoundError:
    if (folder / UNFINISHED / DESCRIPTION).is_file():
        usable = (folder / UNFINISHED / WEIGHTS).exists()
        return FileNotFoundError(
            f"the training of {folder} is unfinished; go on with `rowmill train ... --resume`"
            + (f", or use the best model so far, {folder / UNFINISHED}" if usable else "")
        )
    problem = f"it has no {DESCRIPTION}" if folder.is_dir() else "there is no such folder"
    return FileNotFoundError(f"{folder} is not a model: {problem}")


def check_target(folder: Path, overwrite: bool) -> None:
    """Refuse a folder in which saving would replace anything but a model that may be replaced."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; a model is saved as a folder")
    taken = [n for n in (DESCRIPTION, VOCABULARY, WEIGHTS, CURVE) if (folder / n).exists()]
    if taken and not (_is_model(folder) or _is_model(folder / UNFINISHED)):
        raise FileExistsError(f"{folder / taken[0]} is not part of a rowmill model; save elsewhere")
    if taken and not overwrite:
        raise FileExistsError(f"{folder} holds a model already; pass --overwrite to replace it")


def vacate(folder: Path) -> None:
    """Call this before saving weights, which must never be read with an old vocabulary."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / DESCRIPTION).unlink(missing_ok=True)
    (folder / CURVE).unlink(missing_ok=True)


def _is_model(folder: Path) -> bool:
    path = folder / DESCRIPTION
    return path.is_file() and f'"{FORMAT}"'.encode() in path.read_bytes()


def discard(unfinished: Path) -> None:
    """Remove a run's working folder, and first what would let anybody resume from half of it."""
    if unfinished.exists():
        (unfinished / DESCRIPTION).unlink(missing_ok=True)
        shutil.rmtree(unfinished)
