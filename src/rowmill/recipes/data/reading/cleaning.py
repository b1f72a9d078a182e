"""The step that every parsed chunk takes, from what its file or frame held to a model's values."""

from dataclasses import replace

import numpy as np
import polars as pl

from rowmill.recipes.data.limits import MAX_VALUE_BYTES
from rowmill.recipes.data.names import shown
from rowmill.recipes.data.reading.chunk import Chunk, Selection
from rowmill.recipes.data.values import weighted
from rowmill.recipes.data.values.objects import unwrapped
from rowmill.recipes.data.values.rules import NOT_A_NUMBER
from rowmill.recipes.data.values.series import flat, nested
from rowmill.recipes.data.values.text import TOO_LONG

_JSON_LIST = r'^\[\s*(?:["0-9\[\]{-]|true|false|null)'


def cleaned(chunk: Chunk, selection: Selection) -> Chunk:
    """Return the chunk as `Chunk` describes it, with the selection's numbers."""
    chunk = replace(chunk, rules=selection.rules)
    if not chunk.is_clean:
        chunk = _with_clean_cells(chunk, selection)
    return replace(chunk, numbers=chunk.read_numbers(list(dict.fromkeys(selection.numbers))))


def _with_clean_cells(chunk: Chunk, selection: Selection) -> Chunk:
    rules, single = selection.rules, {*selection.single, *selection.numbers}
    columns, typed = {}, {}
    for name, cells in chunk.cells.items():
        if chunk.json_values and _needs_types(cells, name in single, selection):
            cells = chunk.json_values(name)
        if cells.dtype in (pl.Binary, pl.Object) and name in selection.numbers:
            _refuse_packed_numbers(chunk, cells)
        if cells.dtype == pl.Object and name in selection.weighted:
            cells = _of_weighted_objects(chunk, cells)
        elif cells.dtype == pl.Object:
            typed[name] = pl.Series([not isinstance(v, str | bytes) for v in cells.to_list()])
            cells = _of_objects(chunk, cells, name in single)
        if cells.dtype == pl.List and name in single and rules.refuses_lists:
            _refuse_lists(chunk, name, cells.is_not_null())
            cells = rules.texts(cells)
        _check_lengths(chunk, cells)
        columns[name] = rules.texts(cells) if cells.dtype == pl.Binary else cells
    if texts := {name: cells for name, cells in columns.items() if cells.dtype == pl.String}:
        columns |= rules.cleaned_columns(pl.DataFrame(texts)).to_dict()
    return replace(chunk, cells=columns, written=texts, typed=typed, json_values=None)


def _needs_types(cells: pl.Series, is_single: bool, selection: Selection) -> bool:
    """Return whether it matters if these JSON values were in quotes."""
    if cells.dtype != pl.String:
        return False
    if cells.name in selection.weighted:
        return cells.str.starts_with("{").any()
    if is_single and selection.rules.refuses_lists and cells.str.contains(_JSON_LIST).any():
        return True
    may_be_numbers = cells.name in selection.numbers or not is_single
    if may_be_numbers and selection.rules.may_group_with_points:
        return cells.str.contains(r"^-?[0-9]+\.[0-9]").any()
    return False


def _of_objects(chunk: Chunk, cells: pl.Series, is_single: bool) -> pl.Series:
    """Return Python's objects as lists of texts if all of them are lists, and otherwise as text."""
    rules, values = chunk.rules, list(map(unwrapped, cells.to_list()))
    kinds = set(map(type, values)) - {type(None)}
    are_lists = kinds == {list} and not is_single
    if list in kinds and is_single and rules.refuses_lists:
        _refuse_lists(chunk, cells.name, pl.Series([type(value) is list for value in values]))
    results: list[str | list[str]] = []
    try:
        for value in values:
            if are_lists:
                results.append(rules.item_texts(value) if isinstance(value, list) else [])
            elif isinstance(value, list):
                results.append(rules.printed(value))
            else:
                results.append(rules.text(value))
    except ValueError as error:
        raise _fault(chunk, len(results), cells.name, str(error)) from None
    if not are_lists:
        return pl.Series(cells.name, results, pl.String)
    items = pl.Series(cells.name, [item for own in results for item in own], pl.String)
    return nested(items, np.repeat(np.arange(len(cells)), list(map(len, results))), len(cells))


def _of_weighted_objects(chunk: Chunk, cells: pl.Series) -> pl.Series:
    """Return a weighted bag's mappings, lists and texts as a column of its own type."""
    bags: list[list[tuple[str, float]]] = []
    try:
        for value in cells.to_list():
            bags.append(weighted.items_in(value, chunk.rules))
    except ValueError as error:
        raise ValueError(f"{chunk.where(len(bags))}, column {shown(cells.name)}: {error}") from None
    items = weighted.WeightedItems(
        pl.Series([item for bag in bags for item, _ in bag], dtype=pl.String),
        np.array([value for bag in bags for _, value in bag], np.float64),
        np.arange(len(bags)).repeat(list(map(len, bags))),
    )
    return items.column(len(bags)).alias(cells.name)


def _refuse_lists(chunk: Chunk, name: str, are_lists: pl.Series) -> None:
    if are_lists.any():
        raise ValueError(
            f"{chunk.where(are_lists.arg_true()[0])}: the column {shown(name)} holds lists, and "
            "takes one value, not a list; give each value its own row, or train with --bag for it"
        )


def _refuse_packed_numbers(chunk: Chunk, cells: pl.Series) -> None:
    """Their hexadecimal digits could pass for a number."""
    for row, value in enumerate(cells.to_list()):
        if chunk.rules.is_packed(unwrapped(value)):
            raise _fault(chunk, row, cells.name, NOT_A_NUMBER)


def _check_lengths(chunk: Chunk, cells: pl.Series) -> None:
    is_list = cells.dtype in (pl.List(pl.String), pl.List(pl.Binary))
    values = cells.explode(empty_as_null=False, keep_nulls=False) if is_list else cells
    if values.dtype not in (pl.String, pl.Binary) or values.estimated_size() <= MAX_VALUE_BYTES:
        return
    sizes = values.str.len_bytes() if values.dtype == pl.String else values.bin.size()
    if (places := (sizes > MAX_VALUE_BYTES).arg_true()).len():
        row = flat(cells)[1][places[0]] if is_list else places[0]
        raise _fault(chunk, row, cells.name, TOO_LONG)


def _fault(chunk: Chunk, row: int, name: str, problem: str) -> ValueError:
    return ValueError(
        f"{chunk.where(row)}, column {shown(name)}: {problem}; correct it, or train with --ignore "
        "for that column"
    )
