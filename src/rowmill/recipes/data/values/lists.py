"""The items of a list that was printed or joined as text.

Python's patterns backtrack. Those here take linear time, because each can fail only once after a
long scan: a quote that never closes is the last one that may open.
"""

import codecs
import contextlib
import datetime
import re
from collections.abc import Callable

import numpy as np
import polars as pl

from rowmill.recipes.data.names import shown
from rowmill.recipes.data.values.identity import NULLS
from rowmill.recipes.data.values.series import flat

# These may join a list, and the first that it has counts. The two controls are Hive's.
MARKS = "|^;\x02\x01\t, "
_RARE_MARKS = "/~#+:&"
# Polars trims these. Python counts four control characters as space too.
_WHITE_SPACE = "".join(c for c in map(chr, range(0x3001)) if c.isspace() and not "\x1b" < c < " ")

# Python, NumPy, JSON, R, Spark and PostgreSQL print lists so.
PRINTED = (
    r"(?s)^(?:(?:array\()?\[(.*)\](?:(?:, dtype=.{0,60})?\))?|\{(.*)\}"
    r"""|c?\((['"0-9-][^,'"]*[,'"].*)?\)|set\(\)|(?:character|integer|numeric)\(0\))$"""
)
_PRINTED = re.compile(PRINTED)
_QUOTED = r"""(?<!\\)(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
_WHOLLY_QUOTED = re.compile(_QUOTED, re.DOTALL)
_ITEM = re.compile(rf"{_QUOTED}|[^,\s][^,]*", re.DOTALL)
_WRAPPED_ITEM = re.compile(
    rf"(?:np\.\w+|Decimal|Timestamp|UUID)\((?:({_QUOTED}), tz=[^()]*|({_QUOTED}|[^()]*))\)"
)
_MOMENT = re.compile(
    rf"{_QUOTED}|datetime\.(date|datetime|time)\(([0-9, ]+)(, tzinfo=datetime.timezone.utc)?\)"
)
_LINE_BREAK = re.compile(r"(?<!\s)\s*\n\s*")
_NUMPY_ITEM = rf"(?:{_QUOTED}|[-+0-9.e]++|None|nan|NaT|<NA>|True|False)"
_SPACED = re.compile(rf" *+{_NUMPY_ITEM}(?: ++{_NUMPY_ITEM})+ *", re.DOTALL)
_SPACED_ITEM = re.compile(rf"{_QUOTED}|[^ ]+", re.DOTALL)
_UNREADABLE = re.compile(r"\.\.\.($| )|datetime\.\w+\(")
_ESCAPE = re.compile(
    r"""(?:\\(?:u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|x[0-9a-fA-F]{2}|[nrtbf\\'"/]))+"""
)

# The usual printed lists hold numbers, and quoted texts without escapes.
_SIMPLE_ITEM = r""""[^"\\\n(]*"|'[^'\\\n(]*'|-?[0-9]+(?:\.[0-9]*)?"""
_SIMPLE_LIST = (
    rf"^\[ *(?:(?:{_SIMPLE_ITEM})"
    rf"(?:(?:, *(?:{_SIMPLE_ITEM}))*|(?:[ \n]+(?:{_SIMPLE_ITEM}))*))? *\]$"
)


def items_in(cell: str, marks: str) -> list[str]:
    """Return a text's items, not yet cleaned. A joined list is cut at the first mark it has."""
    if cell in NULLS:
        return []
    if printed := _PRINTED.fullmatch(cell):
        items = _printed_items("".join(printed.groups("")), marks)
    else:
        items = _split(cell, marks)
    found = []
    for item in items:
        item = item.strip(_WHITE_SPACE)
        if printed and _UNREADABLE.match(item):
            raise ValueError(_fault_of(item))
        if item.startswith(("'", '"')) and _WHOLLY_QUOTED.fullmatch(item):
            found.append(_ESCAPE.sub(_unescaped, item[1:-1]))
        elif not (printed and item in NULLS):
            found.append(item)
    return found


def _split(text: str, marks: str) -> list[str]:
    return text.split(next((mark for mark in marks if mark in text), marks[0]))


def _printed_items(inside: str, marks: str) -> list[str]:
    """Cut what stands between a printed list's brackets."""
    if "(" in inside:
        inside = _MOMENT.sub(_moment, _WRAPPED_ITEM.sub(r"\1\2", inside))
    # NumPy breaks a long array over lines, and puts only spaces between its items.
    if "\n" in inside:
        inside = _LINE_BREAK.sub(" ", inside)
    if _SPACED.fullmatch(inside):
        return _SPACED_ITEM.findall(inside)
    if "," in inside or inside.lstrip().startswith(("'", '"')):
        return _ITEM.findall(inside)
    return _split(inside, marks)


def _moment(printed: re.Match[str]) -> str:
    """Turn Python's `datetime.date(2024, 3, 25)` into `'2024-03-25'`. Quoted text stays."""
    if printed[1]:
        with contextlib.suppress(ValueError, TypeError, OverflowError):  # It is refused later.
            return f"'{getattr(datetime, printed[1])(*map(int, printed[2].split(',')))}'"
    return printed[0]


def _fault_of(item: str) -> str:
    if item.startswith("..."):
        return "a list was printed with '...' in place of most of its items; write it with tolist()"
    return f"a list was printed with the Python object {shown(item)} in it; write its items as text"


def _unescaped(escapes: re.Match[str]) -> str:
    text = codecs.decode(re.sub(r"(\\\\)|\\(/)", r"\1\2", escapes[0]), "unicode_escape")
    # JSON writes a character past U+FFFF as two surrogates.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def items_of(
    cells: pl.Series, marks: str, where: Callable[[int], str]
) -> tuple[pl.Series, np.ndarray]:
    """Return `items_in` for a column: all the items, some of them empty, and the row of each."""
    is_printed = cells.str.contains(r"[\])}]$")
    is_joined = ~(is_printed | cells.str.contains("['\"]") | cells.is_in(NULLS))
    is_simple = is_printed & cells.str.contains(_SIMPLE_LIST) if is_printed.any() else is_printed
    parts = [
        _joined_items(cells, is_joined, marks),
        _simple_items(cells, is_simple),
        _odd_items(cells, ~is_joined & ~is_simple, marks, where),
    ]
    if len(filled := [(items, rows) for items, rows in parts if len(rows)]) < 2:
        return filled[0] if filled else parts[0]
    rows = np.concatenate([rows for _, rows in filled])
    order = np.argsort(rows, kind="stable")
    return pl.concat([items for items, _ in filled]).gather(order), rows[order]


def _joined_items(cells: pl.Series, chosen: pl.Series, marks: str) -> tuple[pl.Series, np.ndarray]:
    cells = cells.filter(chosen)
    lists, uncut = cells.str.split(marks[0]), ~cells.str.contains(marks[0], literal=True)
    for mark in marks[1:]:
        if (has_mark := uncut & cells.str.contains(mark, literal=True)).any():
            lists, uncut = cells.str.split(mark).zip_with(has_mark, lists), uncut & ~has_mark
    items, rows = flat(lists)
    return items.str.strip_chars(), np.flatnonzero(chosen.to_numpy())[rows]


def _simple_items(cells: pl.Series, chosen: pl.Series) -> tuple[pl.Series, np.ndarray]:
    if not chosen.any():
        return cells.clear(), np.empty(0, np.int64)
    items, rows = flat(cells.filter(chosen).str.extract_all(_SIMPLE_ITEM))
    if (is_quoted := items.str.starts_with("'") | items.str.starts_with('"')).any():
        items = items.str.slice(1).str.head(-1).zip_with(is_quoted, items)
    return items, np.flatnonzero(chosen.to_numpy())[rows]


def _odd_items(
    cells: pl.Series, chosen: pl.Series, marks: str, where: Callable[[int], str]
) -> tuple[pl.Series, np.ndarray]:
    rows, known = np.flatnonzero(chosen.to_numpy()), dict[str, list[str]]()
    texts = cells.gather(rows).to_list()
    for row, text in zip(rows.tolist(), texts, strict=True):
        if text not in known:
            try:
                known[text] = items_in(text, marks)
            except ValueError as error:
                raise ValueError(f"{where(row)}: {error}, or save the table as Parquet") from None
    items = pl.Series(cells.name, [item for text in texts for item in known[text]], pl.String)
    return items, rows.repeat([len(known[text]) for text in texts])


def choose_marks(sample: pl.Series) -> str:
    """Return the mark that joins these lists, then the usual ones that none of their items has.

    Args:
        sample: Texts, or lists of texts.
    """
    if sample.dtype == pl.List:
        own, items = "", flat(sample)[0]
    else:
        own = _joining_mark(sample)
        items, _ = items_of(sample, own or "\0", lambda row: f"the column {shown(sample.name)}")
    others = (m for m in MARKS if m != own and not items.str.contains(m, literal=True).any())
    return own + "".join(others) or "\0"


def _joining_mark(cells: pl.Series) -> str:
    """Return "" if no cell is joined. Printed lists of quoted items say nothing of the mark."""
    is_printed = cells.str.contains(PRINTED)
    cells = cells.str.replace(PRINTED, "${1}${2}${3}")
    cells = cells.filter((cells != "") & ~(is_printed & cells.str.contains(r"""^\s*['"]|\(""")))
    counts = {m: int(cells.str.contains(m, literal=True).sum()) for m in MARKS + _RARE_MARKS}
    # A stray bar in one item must not outweigh the commas in all the others.
    least = max(max(counts[mark] for mark in MARKS.strip(" ")) / 20, 1)
    usual = (mark for mark in MARKS if counts[mark] >= least)
    rare = (mark for mark in _RARE_MARKS if counts[mark] > len(cells) / 5)
    return next(usual, "") or next(rare, "")
