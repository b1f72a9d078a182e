"""The items of a list, however it was stored, printed or joined."""

import codecs
import contextlib
import datetime
import re
from collections.abc import Callable

import numpy as np
import polars as pl
import regex

from rowmill.recipes.data.features.values import NULLS
from rowmill.recipes.data.names import shown
from rowmill.recipes.data.reading.chunk import as_text, cleaned, cleaned_text, in_seconds

# In the order in which they are taken for the one that joins a list. Hive's are the two controls.
MARKS = "|^;\x02\x01\t, "
_RARE_MARKS = "/~#+:&"
# What Polars trims. Python counts four control characters as space too.
_WHITE_SPACE = "".join(c for c in map(chr, range(0x3001)) if c.isspace() and not "\x1b" < c < " ")

# As Python, NumPy, JSON, R, Spark and PostgreSQL print lists.
PRINTED = (
    r"(?s)^(?:(?:array\()?\[(.*)\](?:(?:, dtype=.*)?\))?|\{(.*)\}"
    r"""|c?\(((?:['"0-9-].*[,'"].*|[0-9].*,)?)\)|set\(\)|(?:character|integer|numeric)\(0\))$"""
)
_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_ITEM = rf"(?s){_QUOTED}|[^,\s][^,]*"
_NUMPY_SCALAR = (
    rf"(?:np\.\w+|Decimal|Timestamp|UUID)\((?:({_QUOTED}), tz=[^)]*|({_QUOTED}|[^)]*))\)"
)
_MOMENT = (
    rf"{_QUOTED}|datetime\.(date|datetime|time)\(([0-9, ]+)(, tzinfo=datetime.timezone.utc)?\)"
)
_LINE_BREAK = r"\s*\n\s*"
_NUMPY_ITEM = rf"(?:{_QUOTED}|[-+0-9.e]+|None|nan|NaT|<NA>|True|False)"
_SPACED = rf"(?s)^ *{_NUMPY_ITEM}(?: +{_NUMPY_ITEM})+ *$"
_SPACED_ITEM = rf"(?s)({_QUOTED}|[^ ]+) *"
_WITH_COMMAS = r"""^\s*['"]|,"""
_UNREADABLE = r"^\.\.\.($| )|^datetime\.\w+\("
_WHOLLY_QUOTED = rf"(?s)^(?:{_QUOTED})$"
# Python's patterns backtrack, which on a long and odd cell could hold up a server for minutes.
_PATTERN_SECONDS = 0.5
_ESCAPE = re.compile(
    r"""(?:\\(?:u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|x[0-9a-fA-F]{2}|[nrtbf\\'"/]))+"""
)


def flat(lists: pl.Series) -> tuple[pl.Series, np.ndarray]:
    """All the items, and the row that each is from."""
    rows = np.repeat(np.arange(len(lists)), lists.list.len().fill_null(0).to_numpy())
    return lists.explode(empty_as_null=False, keep_nulls=False), rows


def items_of(
    cells: pl.Series, marks: str, where: Callable[[int], str]
) -> tuple[pl.Series, np.ndarray]:
    """Each item as text, and its row. A joined list is cut at the first of `marks` that it has."""
    if cells.dtype == pl.List:
        items, rows = flat(cells)
        items = cleaned(as_text(in_seconds(items)))
    else:
        items, rows = _parsed(as_text(cells), marks, where)
    present = (items != "").to_numpy()
    return (items, rows) if present.all() else (items.filter(present), rows[present])


def _unwrapped(cells: pl.Series) -> tuple[pl.Series, pl.Series]:
    """The cells without the brackets of printed lists, and which had them."""
    if not (printed := cells.str.contains(PRINTED)).any():
        return cells, printed
    inner = cells.str.replace(PRINTED, "${1}${2}${3}")
    inner = inner.str.replace_all(_NUMPY_SCALAR, "${1}${2}")
    if dated := inner.filter(printed & inner.str.contains("datetime.", literal=True)).to_list():
        inner = inner.replace({text: regex.sub(_MOMENT, _moment, text) for text in set(dated)})
    # NumPy puts only spaces between items, and breaks a long array over lines.
    inner = inner.str.replace_all(_LINE_BREAK, " ")
    if (spaced := inner.str.contains(_SPACED)).any():
        inner = inner.str.replace_all(_SPACED_ITEM, "${1},").zip_with(spaced, inner)
    return inner.zip_with(printed, cells), printed


def _parsed(
    cells: pl.Series, marks: str, where: Callable[[int], str]
) -> tuple[pl.Series, np.ndarray]:
    cells, printed = _unwrapped(cells)
    listed = printed & cells.str.contains(_WITH_COMMAS)
    lists, uncut = cells.str.split(marks[0]), ~listed & ~cells.str.contains(marks[0], literal=True)
    for mark in marks[1:]:
        if (has_mark := uncut & cells.str.contains(mark, literal=True)).any():
            lists, uncut = cells.str.split(mark).zip_with(has_mark, lists), uncut & ~has_mark
    if listed.any():
        lists = cells.str.extract_all(_ITEM).zip_with(listed, lists)
    items, rows = flat(lists)
    items, in_print = items.str.strip_chars(), printed.gather(rows)
    if (unreadable := in_print & items.str.contains(_UNREADABLE)).any():
        first = unreadable.arg_true()[0]
        fault = _fault_of(items[first])
        raise ValueError(f"{where(rows[first])}: {fault}, or save the table as Parquet")
    items = items.set(items.is_in(NULLS) & (in_print | cells.is_in(NULLS).gather(rows)), "")
    if (quoted := items.str.contains(_WHOLLY_QUOTED)).any():
        items = items.str.slice(1).str.head(-1).zip_with(quoted, items)
        if escaped := items.filter(quoted & items.str.contains("\\", literal=True)).to_list():
            plain = items.replace({text: _ESCAPE.sub(_unescaped, text) for text in set(escaped)})
            items = plain.zip_with(quoted, items)
    return cleaned(items), rows


def items_in(cell: str, marks: str) -> list[str]:
    """`items_of` for one cell of text, without Polars."""
    try:
        items, printed = _cut(cell, marks)
    except TimeoutError:
        raise ValueError("the text is too long and tangled to be read as a list") from None
    found = []
    for item in (item.strip(_WHITE_SPACE) for item in items):
        if printed and re.match(_UNREADABLE, item):
            raise ValueError(_fault_of(item))
        if item in NULLS and (printed or cell in NULLS):
            continue
        if item.startswith(("'", '"')) and re.match(_WHOLLY_QUOTED, item):
            item = _ESCAPE.sub(_unescaped, item[1:-1])
        found.append(cleaned_text(item))
    return list(filter(None, found))


def _cut(cell: str, marks: str) -> tuple[list[str], bool]:
    """The items as they are written, and whether the list was a printed one."""
    limit = _PATTERN_SECONDS
    if printed := cell.endswith(("]", ")", "}")) and regex.match(PRINTED, cell, timeout=limit):
        cell = regex.sub(_NUMPY_SCALAR, r"\1\2", "".join(printed.groups("")), timeout=limit)
        cell = regex.sub(_MOMENT, _moment, cell, timeout=limit) if "datetime." in cell else cell
        cell = regex.sub(_LINE_BREAK, " ", cell, timeout=limit)
        if regex.match(_SPACED, cell, timeout=limit):
            cell = regex.sub(_SPACED_ITEM, r"\1,", cell, timeout=limit)
        if regex.search(_WITH_COMMAS, cell):
            return regex.findall(_ITEM, cell, timeout=limit), True
    return cell.split(next((mark for mark in marks if mark in cell), marks[0])), bool(printed)


def _moment(printed: re.Match[str]) -> str:
    """Python's `datetime.date(2024, 3, 25)` as `'2024-03-25'`. Quoted text stays as it is."""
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


def choose_marks(sample: pl.Series) -> str:
    """The mark that joins these lists, then the usual ones that none of their items has."""
    own = ""
    if sample.dtype != pl.List:
        cells, printed = _unwrapped(as_text(sample))
        cells = cells.filter((cells != "") & ~(printed & cells.str.contains(r"""^\s*['"]""")))
        counts = {m: int(cells.str.contains(m, literal=True).sum()) for m in MARKS + _RARE_MARKS}
        # A stray bar in one item must not outweigh the commas in all the others.
        least = max(max(counts[mark] for mark in MARKS.strip(" ")) / 20, 1)
        usual = (mark for mark in MARKS if counts[mark] >= least)
        rare = (mark for mark in _RARE_MARKS if counts[mark] > len(cells) / 5)
        own = next(usual, "") or next(rare, "")
    items, _ = items_of(sample, own or "\0", lambda row: f"the column {sample.name!r}")
    return (
        own
        + "".join(
            mark
            for mark in MARKS
            if mark != own and not items.str.contains(mark, literal=True).any()
        )
        or "\0"
    )
