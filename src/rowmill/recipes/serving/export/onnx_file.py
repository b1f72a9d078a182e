"""A whole model as an ONNX file: from raw numbers, categories and tokens to predictions.

The encoding and the lookups are written out here. torch exports the dense layers and the task. Side
tables become constants, so their keys are inputs and their columns are not.
"""

import itertools
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import onnx
import torch
from numpy.typing import ArrayLike
from onnx import TensorProto
from torch.nn import functional

from rowmill.io import disk
from rowmill.recipes.data.features.numeric import NumberFeature
from rowmill.recipes.data.features.pairs import PairFeature
from rowmill.recipes.data.features.rows import Ragged
from rowmill.recipes.data.features.scales import ItemScales
from rowmill.recipes.data.features.schema import Schema
from rowmill.recipes.data.features.side_tables import SideTable
from rowmill.recipes.data.features.tokens import TokenFeature
from rowmill.recipes.data.features.vocabulary import RARE
from rowmill.recipes.data.names import shown
from rowmill.recipes.data.values import dates
from rowmill.recipes.data.values.identity import NULLS
from rowmill.recipes.models.base import TableModel
from rowmill.recipes.serving.export.builder import OnnxBuilder
from rowmill.recipes.serving.export.dense_layers import exported_head
from rowmill.recipes.serving.export.vectors import table_of
from rowmill.recipes.serving.predictor import Predictor
from rowmill.recipes.tasks.records.index import TokenIndex, stand_ins

MOST_BYTES = (1 << 31) - 1  # of a file in ONNX's format
_WHOLE = r"0|-?[1-9][0-9]{0,17}"
_PADDING = -1  # in place of a row
_FLOAT, _DOUBLE, _INT64 = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT64


def export_onnx(model: Predictor, path: Path) -> dict[str, list[str]]:
    """Write the file, and return the names of its `inputs` and `outputs`."""
    schema, module = model.description.schema, cast(TableModel, model.module)
    tables = sum(4 * field.rows * field.dim for field in module.fields)
    joined = {name: len(table) for table in schema.side_tables for name in table.cells}
    for field, (_, feature) in zip(module.fields, schema.tables, strict=True):
        is_pooled = isinstance(feature, TokenFeature) and feature.column.is_pooled
        tables += joined.get(field.name, 0) * (4 * field.dim if is_pooled else 8)
    _check_size(tables)
    op = OnnxBuilder(schema.inputs)
    inputs = _head_input(op, model)
    for name, output in op.append(exported_head(model), inputs).items():
        value, form = output.name, output.type.tensor_type
        shape = ["rows", *(dim.dim_value for dim in form.shape.dim[1:])]
        if name == "label":
            names = np.array(model.classes, object)
            op.output(name, op("Gather", names, value), TensorProto.STRING, shape)
        else:
            op.output(name, value, form.elem_type, shape)
    whole = op.model()
    if classes := getattr(schema.label, "classes", None):
        onnx.helper.set_model_props(whole, {"classes": json.dumps(classes)})
    _check_size(tables + sum(node.ByteSize() for node in whole.graph.node))
    with disk.replacing(path) as file:
        file.write(whole.SerializeToString())
    graph = whole.graph
    return {"inputs": [v.name for v in graph.input], "outputs": [v.name for v in graph.output]}


def _head_input(op: OnnxBuilder, model: Predictor) -> str:
    schema = model.description.schema
    twins = {feature.column.name for feature in schema.numbers if feature.column.is_twin}
    ranks, vectors, ids = list[str](), list[str](), list[str]()
    joined = _side_rows(op, schema)
    for name, feature in schema.tables:
        weights = table_of(model, name).numpy()
        if name in joined and isinstance(feature, TokenFeature) and feature.column.is_pooled:
            bags = cast(Ragged, schema.encoded_side_columns[name])
            vectors.append(op("Gather", _pooled_in_advance(bags, weights), joined[name].rows))
            continue
        table = op.constant(weights)
        if isinstance(feature, PairFeature):
            keys = op("Add", op("Mul", ids[feature.first], 1 << 32), ids[feature.second])
            ids.append(
                _looked_up(op, keys, {key: row for row, key in enumerate(feature.keys.tolist(), 1)})
            )
        elif isinstance(feature, NumberFeature):
            if side := joined.get(name := feature.column.name):
                given = op("Gather", side.table.numbers[name], side.rows)
            else:
                given = op.input(name, _DOUBLE, ["rows"])
            rank, rows = _rank_and_range(op, feature, given)
            ranks.append(rank)
            ids.append(rows)
        elif feature.scales:
            vectors.append(_weighted_sum(op, feature, feature.scales, table))
            continue
        elif name in joined:
            encoded = np.asarray(schema.encoded_side_columns[name], np.int64)
            ids.append(op("Gather", encoded, joined[name].rows))
        elif feature.column.is_pooled:
            vectors.append(_pooled(op, feature, table))
            continue
        elif feature.column.name in twins:
            ids.append(_rows_of_numbers(op, feature))
        else:
            given = op.input(name, TensorProto.STRING, ["rows"])
            ids.append(_rows(op, feature, given, _key_spellings(schema, name)))
        vectors.append(op("Gather", table, ids[-1]))
    return op("Concat", *vectors, *ranks, axis=1)


class _SideRows(NamedTuple):
    table: SideTable
    rows: str  # the value that has the table's row for each of the input's


def _side_rows(op: OnnxBuilder, schema: Schema) -> dict[str, _SideRows]:
    """Look each side table's key up, and return the result under each of the table's columns."""
    numeric, found = {feature.column.name for feature in schema.numbers}, dict[str, _SideRows]()
    for table in schema.side_tables:
        if table.key not in numeric:
            given = op.input(table.key, TensorProto.STRING, ["rows"])
            rows = _rows(op, table.lookup, given, _key_spellings(schema, table.key))
        elif table.keys.vocabulary.tokens.str.contains("^-?[0-9]{1,15}$").all():
            rows = _rows_of_numbers(op, table.lookup)
        else:
            raise ValueError(
                f"the key {shown(table.key)} is a number to this model, and ONNX can look up only "
                "whole ones; train with --categorical for it"
            )
        found |= dict.fromkeys(table.cells, _SideRows(table, op("Mod", rows, len(table))))
    return found


def _key_spellings(schema: Schema, name: str) -> list[str]:
    """Return how the log and the side tables write a key's ids, or nothing if it is no key.

    If one of them pads the ids with zeros to a width, the ids that it lacks are padded so too.
    """
    features = [table.keys for table in schema.side_tables if table.key == name]
    if not features:
        return []
    features += [
        own for own in schema.features if isinstance(own, TokenFeature) and own.column.name == name
    ]
    written = [text for f in features for text in (*f.vocabulary.tokens, *f.vocabulary.spellings)]
    widths = {len(text) for text in written if re.fullmatch("0[0-9]+", text)}
    if len(widths) == 1:
        (width,) = widths
        written += [text.zfill(width) for text in written if text.isdecimal()]
    return list(dict.fromkeys(written))


def _pooled_in_advance(bags: Ragged, weights: np.ndarray) -> np.ndarray:
    """Return what `_pooled` would give for each of these bags."""
    ids, offsets = torch.from_numpy(bags.ids).long(), torch.from_numpy(bags.offsets[:-1])
    sums = functional.embedding_bag(ids, torch.from_numpy(weights), offsets, mode="sum").numpy()
    return sums / np.sqrt(np.maximum(bags.lengths, 1), dtype=np.float32)[:, None]


def _check_size(size: int) -> None:
    if size > 0.98 * MOST_BYTES:
        raise ValueError(
            f"the tables and their tokens take {size / 1e9:.1f} GB in float32, and an ONNX file "
            "holds 2.1 GB; train with a higher --min-count or a lower --dim"
        )


def _rank_and_range(op: OnnxBuilder, feature: NumberFeature, given: str) -> tuple[str, str]:
    """Return ranks [rows, 1] and table rows [rows], as `NumberFeature.encode` does."""
    edges = feature.edges.astype(np.float64) if len(feature.edges) else np.zeros(1)
    last = float(len(edges) - 1)
    missing = op("Or", op("IsNaN", given), not len(feature.edges))
    value = op("Clip", op("Where", missing, edges[0], given), edges[0], edges[-1])
    passed = op("Cast", op("GreaterOrEqual", op("Unsqueeze", value, [1]), edges), to=_INT64)
    below = op("Sub", op("ReduceSum", passed, [1], keepdims=0), 1)
    with np.errstate(all="ignore"):
        slopes = np.append(1 / np.diff(edges), 0)
    past = op("Sub", value, op("Gather", edges, below))
    part = op("Mul", past, op("Gather", slopes, below))
    part = op("Where", op("Greater", part, 0.0), part, 0.0)
    position = op("Min", op("Add", part, op("Cast", below, to=_DOUBLE)), last)
    centred = op("Div", op("Sub", op("Mul", position, 2.0), last), max(last, 1.0))
    rank = op("Cast", op("Where", missing, 0.0, centred), to=_FLOAT)
    rows = op("Where", missing, 0, op("Add", op("Cast", position, to=_INT64), 1))
    return op("Unsqueeze", rank, [1]), rows


def _pooled(op: OnnxBuilder, feature: TokenFeature, table: str) -> str:
    """Sum the tokens' vectors and divide by the root of their number, as in `ModelInput.of`."""
    name, one = feature.column.name, np.float32(1)
    tokens = op.input(name, TensorProto.STRING, ["rows", f"{name}_length"])
    tokens = _padded(op, tokens, np.array([[""]], object))
    rows = _rows(op, feature, tokens)
    if feature.column.bigrams:
        (first, first_rows), (then, then_rows) = (
            [op("Slice", whole, [start], [end], [1]) for whole in (tokens, rows)]
            for start, end in ((0, -1), (1, 1 << 62))
        )
        pairs = op("StringConcat", op("StringConcat", first, np.array(" ", object)), then)
        is_padding = op("Equal", op("Min", first_rows, then_rows), _PADDING)
        pair_rows = op("Where", is_padding, _PADDING, _rows(op, feature, pairs))
        rows = op("Concat", rows, pair_rows, axis=1)
    counted = op("Cast", op("Greater", rows, _PADDING), to=_FLOAT)
    root = op("Sqrt", op("Max", op("ReduceSum", counted, [1]), one))
    weights = op("Unsqueeze", op("Div", counted, root), [2])
    vectors = op("Mul", op("Gather", table, rows), weights)
    return op("ReduceSum", vectors, [1], keepdims=0)


def _weighted_sum(op: OnnxBuilder, feature: TokenFeature, scales: ItemScales, table: str) -> str:
    """`ItemScales.weighted` and the lookup. They need float64, as the centres come off last."""
    name = feature.column.name
    shape = ["rows", f"{name}_length"]
    tokens = _padded(op, op.input(name, TensorProto.STRING, shape), np.array([[""]], object))
    values = _padded(op, op.input(f"{name}_values", _DOUBLE, shape), np.zeros((1, 1)))
    rows = op("Max", _rows(op, feature, tokens), RARE)  # That row has no weight.

    def summed(rows: ArrayLike, values: ArrayLike) -> str:
        weights = op("Unsqueeze", op("Mul", values, op("Gather", factors, rows)), [2])
        vectors = op("Cast", op("Gather", table, rows), to=_DOUBLE)
        return op("ReduceSum", op("Mul", vectors, weights), [1], keepdims=0)

    factors = op.constant(scales.factors)
    total = summed(rows, values)
    if len(scales.centred):
        total = op("Sub", total, summed(scales.centred[None], scales.centres[None]))
    return op("Cast", total, to=_FLOAT)


def _padded(op: OnnxBuilder, matrix: str, padding: np.ndarray) -> str:
    """Add a column of padding, so that no dimension is ever empty."""
    tall = op("Concat", op("Shape", matrix, end=1), [1], axis=0)
    return op("Concat", matrix, op("Expand", padding, tall), axis=1)


def _rows(op: OnnxBuilder, feature: TokenFeature, tokens: str, also: Sequence[str] = ()) -> str:
    known = dict(_spellings(feature, also)) | ({"": _PADDING} if feature.column.is_pooled else {})
    return _looked_up(op, tokens, known or {"": RARE})


def _rows_of_numbers(op: OnnxBuilder, feature: TokenFeature) -> str:
    """Return the rows for whole numbers that the model reads as quantities and as categories."""
    given, known = op.input(feature.column.name, _DOUBLE, ["rows"]), dict(_spellings(feature))
    whole = {int(text): row for text, row in known.items() if re.fullmatch(_WHOLE, text)}
    number = op("Cast", given, to=_INT64)
    is_whole = op("Equal", op("Cast", number, to=_DOUBLE), given)
    rows = op("Where", is_whole, _looked_up(op, number, whole), RARE)
    return op("Where", op("IsNaN", given), known.get("", RARE), rows)


def _looked_up(op: OnnxBuilder, keys: str, rows: dict[str, int] | dict[int, int]) -> str:
    rows = rows or {0: RARE}  # The operator refuses an empty table.
    kind = "keys_strings" if isinstance(next(iter(rows)), str) else "keys_int64s"
    table = {kind: list(rows), "values_int64s": list(rows.values())}
    return op("LabelEncoder", keys, domain="ai.onnx.ml", default_int64=RARE, **table)


def _spellings(feature: TokenFeature, also: Sequence[str] = ()) -> Iterator[tuple[str, int]]:
    """Yield each token with its row, then training's other spellings, usual ones and `also`."""
    column, tokens = feature.column, feature.vocabulary.tokens.to_list()
    yield from zip(tokens, range(1, len(tokens) + 1), strict=True)
    if column.kind == "text":
        return
    index, alike = TokenIndex(feature), list(stand_ins(feature.vocabulary))
    others = [*feature.vocabulary.spellings, *alike, "", *NULLS, "0", "1", "0.0", "1.0"]
    for word in ("true", "false", "yes", "no", "t", "f", "y", "n"):
        others += word, word.title(), word.upper()
    for token in (*tokens, *alike):
        if token.removeprefix("-").isdecimal():
            others.append(f"{token}.0")
        elif re.match(dates.DAY, token[:10]):
            others += _forms_of_date(token, column.day_first)
        elif column.is_pooled and (" " in token or not token.isascii()):
            others += token.replace(" ", "\xa0"), unicodedata.normalize("NFD", token)
    for other in (*others, *also):
        if row := index.row(
            column.rules.cleaned(other) if column.is_pooled else column.spellings_in(other)[0]
        ):
            yield other, row


def _forms_of_date(token: str, day_first: bool | None) -> Iterator[str]:
    """Yield a date in the usual forms of ISO 8601, and with slashes in training's order."""
    moment, _, fraction = (token + dates.MIDNIGHT if len(token) == 10 else token).partition(".")
    for digits in dict.fromkeys(fraction.ljust(width, "0") for width in (0, 3, 6)):
        for mark, zone in itertools.product(" T", ("", "Z", "+00:00")):
            yield f"{moment.replace(' ', mark)}.{digits}".removesuffix(".") + zone
    if day_first is not None and len(token) == 10:
        year, month, day = token.split("-")
        first, then = (day, month) if day_first else (month, day)
        yield from (f"{first}/{then}/{year}", f"{int(first)}/{int(then)}/{year}")
