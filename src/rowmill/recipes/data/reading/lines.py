"""Files with one record on each line and no header: JSON Lines, and fastText's labelled texts."""

import functools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from rowmill.io import jsontext
from rowmill.recipes.data.names import key, shown
from rowmill.recipes.data.reading.blocks import TextBlock, TextFile
from rowmill.recipes.data.reading.chunk import Chunk, Deferred
from rowmill.recipes.data.reading.layout import HEADER_WITHIN, Expected
from rowmill.recipes.data.reading.numbers import NumberReader

FASTTEXT_COLUMNS = ("label", "text")
_LABEL = r"(?:^|\s)__label__\S+"
_LABEL_AND_WORD = re.compile(r"__label__[^\s,;]+[,;](?!__label__)\S")
_WABBIT_LABEL = r"(?:[-+.,:\d]++ ++)*+(?:'[^\s|]*+ *+)?"
_WABBIT_LINE = re.compile(rf"{_WABBIT_LABEL}\|(?:[^\s|]++ [^\s|]| [^\s|:]++:[-+.\d]++(?: |$))")
_JSON_KEY = r'"[^"]*"\s*:'


def is_json_lines(head: str) -> bool:
    line = head.lstrip().partition("\n")[0].rstrip()
    return line.endswith("}") and re.match(r'\{ *(\}|"[^"]*" *:)', line) is not None


def is_vowpal_wabbit(head: str) -> bool:
    """Whether each line has a numeric label or none, and then a bar that opens a namespace.

    A table with bars has no space before a bar unless it has one after it too. So the namespace
    without a name is told only by its weighted features, as in `1 | price:0.2`.
    """
    sample = [line for line in head.split("\n", HEADER_WITHIN)[:HEADER_WITHIN] if line.strip()]
    return all(_WABBIT_LINE.match(line) for line in sample)


def json_below_notes(head: str) -> int | None:
    """The line on which JSON Lines start below a title, a comment or a Markdown fence."""
    for number, line in enumerate(head.split("\n", HEADER_WITHIN)[:HEADER_WITHIN], 1):
        if line.lstrip().startswith(("{", "[")):
            return number if is_json_lines(line) else None
    return None


def is_fasttext(head: str) -> bool:
    """Whether the file starts with labelled lines. A table has a header above any such label."""
    return re.search(_LABEL, head.lstrip().partition("\n")[0]) is not None


def check_fasttext(file: TextFile, head: str) -> None:
    """Refuse a CSV file of labels and texts, where a text's first word would join its label."""
    if all(_LABEL_AND_WORD.match(line) for line in head.split("\n") if line.strip()):
        raise ValueError(
            f"{file.path}, line 1: a comma or a semicolon joins each label to its text, where "
            "fastText has a space; to read it as a table, pass --columns label,text"
        )


def filled_lines(block: TextBlock) -> tuple[pl.Series, np.ndarray]:
    """Return the lines that are not blank, and their numbers."""
    lines = pl.Series([block.text[:-1].decode()]).str.split("\n").explode(empty_as_null=False)
    filled = lines.str.contains(r"\S")
    return lines.filter(filled), block.line + np.flatnonzero(filled.to_numpy())


class FastTextFile:
    """`label` lists a line's `__label__` words, without that prefix; `text` is the rest."""

    def __init__(self, file: TextFile) -> None:
        self.file, self.size = file, file.size
        self.names: tuple[str, ...] = FASTTEXT_COLUMNS
        self.title = self.origin = str(file.path)

    def deferred(
        self, spellings: Mapping[str, str], numeric: Collection[str]
    ) -> Iterator[Deferred]:
        return (functools.partial(self._chunks, block, spellings) for block in self.file.blocks())

    def _chunks(self, block: TextBlock, spellings: Mapping[str, str]) -> list[Chunk]:
        lines, numbers = filled_lines(block)
        # A comma or a semicolon after a label only parts it from the next one, or from the text.
        bare = pl.element().str.strip_chars().str.strip_chars_end(",;")
        bare = bare.str.strip_prefix("__label__")
        parted = lines.str.replace_all("[,;]__label__", " __label__")
        columns = {
            "label": parted.str.extract_all(_LABEL).list.eval(bare),
            "text": parted.str.replace_all(_LABEL, ""),
        }
        cells = {name: columns[own].alias(name) for name, own in spellings.items()}
        return [Chunk(cells, f"{self.title}, line", numbers, block.done, NumberReader(None))]


class JsonLinesFile:
    """Its columns are the keys of all its lines."""

    def __init__(self, file: TextFile, head: str, expected: Expected, line: int = 1) -> None:
        """What stands above `line` is not data."""
        self.file, self.size, self._first_line = file, file.size, line
        self.title = self.origin = str(file.path)
        self._numbers, self._weighted = NumberReader(None), set(map(key, expected.weighted))
        self._keys: dict[str, bool] = {}  # and whether any of a key's values is an object
        self._note_keys(self._objects(self._data(TextBlock.of(head.encode(), 1, 0.0))))
        if "\n" not in head.strip() and self._keys and all(self._keys.values()):
            raise ValueError(f"{file.path} is JSON, but not JSON Lines; write one row on each line")
        # Spark leaves out a key whose value is null.
        for block in self._blocks():
            if expected.no_other_names and not self._lacking(expected.names):
                break
            lines, numbers = filled_lines(block)
            firsts = lines.str.extract_all(_JSON_KEY).list.join("").arg_unique()
            self._note_keys(self._object(lines[row].encode(), numbers[row]) for row in firsts)
        self.names = tuple(self._keys)

    @staticmethod
    def share_keys(parts: Sequence["JsonLinesFile"]) -> None:
        """Give the parts of one table the same columns: one in which a key is always null lacks it.

        A file that has no key in common with the others is not such a part.
        """
        names = {key(name): name for part in parts[::-1] for name in part.names}
        counts = Counter(key(name) for part in parts for name in part.names)
        for part in parts:
            if any(counts[key(name)] > 1 for name in part.names):
                part._keys |= dict.fromkeys(part._lacking(names.values()), False)
                part.names = tuple(part._keys)

    def _blocks(self) -> Iterator[TextBlock]:
        return (block for block in map(self._data, self.file.blocks()) if block.text)

    def _data(self, block: TextBlock) -> TextBlock:
        """The block without the notes on top, and without the fence that closes theirs."""
        block = block.from_line(self._first_line)
        if self._first_line > 1 and block.text.rstrip().rpartition(b"\n")[2] == b"```":
            return TextBlock.of(block.text.rstrip()[:-3], block.line, block.done)
        return block

    def _lacking(self, wanted: Collection[str]) -> list[str]:
        present = set(map(key, self._keys))
        return [name for name in wanted if key(name) not in present]

    def _object(self, text: bytes, line: int) -> dict[str, Any]:
        where = f"{self.title}, line {line}"
        if not isinstance(record := jsontext.parse(text, where), dict):
            raise ValueError(f"{where} is not a JSON object, as the other lines are")
        return record

    def _objects(self, block: TextBlock) -> Iterator[dict[str, Any]]:
        lines = enumerate(block.text.split(b"\n"), block.line)
        return (self._object(text, line) for line, text in lines if text.strip())

    def _note_keys(self, records: Iterable[dict[str, Any]]) -> None:
        for record in records:
            for name, value in record.items():
                inner = value[0] if isinstance(value, list) and value else None
                is_object = isinstance(value, dict) and key(name) not in self._weighted
                nested = is_object or isinstance(inner, dict | list)
                self._keys[name] = self._keys.get(name, False) or nested

    def deferred(
        self, spellings: Mapping[str, str], numeric: Collection[str]
    ) -> Iterator[Deferred]:
        if nested := [own for own in spellings.values() if self._keys[own]]:
            raise ValueError(
                f"{self.title}: the column {shown(nested[0])} holds objects or lists of lists, "
                "which is not supported; leave it out with --ignore"
            )
        return (functools.partial(self._chunks, block, spellings) for block in self._blocks())

    def _chunks(self, block: TextBlock, spellings: Mapping[str, str]) -> list[Chunk]:
        lines, numbers = filled_lines(block)
        # One key may hold numbers here and text there, so all are taken as they are spelled.
        schema = dict.fromkeys(spellings.values(), pl.String)
        frame = None
        if not (lines.str.count_matches(r"[\[{]") > jsontext.MOST_LEVELS).any():
            try:
                frame = pl.read_ndjson(block.text, schema=schema)
            except pl.exceptions.PolarsError:  # such as Python's NaN, or a fault to be named
                frame = None
        objects = functools.cache(lambda: list(self._objects(block)))

        def parsed(name: str) -> pl.Series:
            return pl.Series(name, [row.get(spellings[name]) for row in objects()], pl.Object)

        if frame is None or len(frame) != len(numbers):
            cells = {name: parsed(name) for name in spellings}
        else:
            cells = {name: frame[own].alias(name) for name, own in spellings.items()}
        origin = f"{self.title}, line"
        return [Chunk(cells, origin, numbers, block.done, self._numbers, json_values=parsed)]
