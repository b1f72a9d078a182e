"""Lines of a token and its numbers: GloVe, word2vec text and fastText's `.vec`.

Polars parses a block of regular lines at once. Any other block is taken line by line, and that
code alone decides what is allowed and words the errors.
"""

import collections
import itertools
import re
from collections.abc import Iterator

import numpy as np

from rowmill.cpu import fork
from rowmill.io.vectors.source import BLOCK_BYTES, MAX_LINE_BYTES, VectorBlock, VectorStream, decode

_SAMPLE_LINES = 100
_NUMBER = re.compile(rb"[-+]?(\d+\.?\d*(e[-+]?\d+)?|\.\d+(e[-+]?\d+)?|nan|inf|infinity)", re.I)
# Decimals as typesetters and spreadsheets write them: with a long minus, brackets or a comma.
_DECIMAL = re.compile(rb"[^a-z]*\d[.,]\d[^a-z]*(e[^a-z]+)?", re.I)
_ODD_SPACES = (b"\t", b"\r", b"\v", b"\f")


def is_number(field: bytes) -> bool:
    return _NUMBER.fullmatch(field) is not None


def looks_numeric(field: bytes) -> bool:
    """A number that cannot be parsed must be an error, and not pass for the end of a token."""
    return len(field) < 400 and (is_number(field) or _DECIMAL.fullmatch(field) is not None)


def lacks_tokens(lines: list[bytes]) -> bool:
    """Return whether these lines seem to be a bare matrix."""
    return len(lines) > 1 and all(_DECIMAL.fullmatch(line.split()[0][:400]) for line in lines)


def sample_lines(source: VectorStream) -> list[bytes]:
    """Return the next few whole lines that are not blank, without consuming them."""
    head = source.peek(BLOCK_BYTES)
    lines = head.split(_line_break(head), _SAMPLE_LINES)
    if len(lines) > 1 and (len(lines) > _SAMPLE_LINES or len(head) == BLOCK_BYTES):
        lines.pop()
    return [line for line in lines if line.strip()]


def usual_width(lines: list[bytes]) -> int:
    """Return how many numbers most of these lines end in. Among equals, the earliest wins."""

    def width(line: bytes) -> int:
        token, tab, rest = line.strip().partition(b"\t")
        fields = rest.split() if tab else token.split()[1:]
        return sum(1 for _ in itertools.takewhile(looks_numeric, reversed(fields)))

    counts = collections.Counter(filter(None, map(width, lines)))
    return counts.most_common(1)[0][0] if counts else 0


def read_blocks(
    source: VectorStream, width: int, line: int, limit: int | None
) -> Iterator[VectorBlock]:
    """Parse up to `limit` vectors. `line` is the number of the line that comes next."""
    for text in _whole_lines(source):
        if text is None:
            raise source.too_long(line)
        block = _parse_regular(text, width, line)
        if block is None:
            block = _parse_any(source, text, width, line, limit)
            line += text.count(b"\n")
        else:
            line += len(block.tokens)
        yield VectorBlock(block.tokens[:limit], block.values[:limit], block.places[:limit])
        if limit is not None and (limit := limit - len(block.tokens)) <= 0:
            return


def _line_break(head: bytes) -> bytes:
    return b"\r" if b"\n" not in head and b"\r" in head else b"\n"


def _whole_lines(source: VectorStream) -> Iterator[bytes | None]:
    """Yield the rest of the file in pieces that end in a line feed, or None for an endless line."""
    line_break = _line_break(source.peek(BLOCK_BYTES))
    rest = b""
    while data := source.read(BLOCK_BYTES):
        data = data.replace(b"\r", b"\n") if line_break == b"\r" else data
        if len(rest) + (data.find(b"\n") + 1 or len(data)) > MAX_LINE_BYTES:
            yield None
        if end := data.rfind(b"\n") + 1:
            yield rest + memoryview(data)[:end]
            rest = b""
        rest += data[end:]
    if rest:
        yield rest + b"\n"


def _parse_regular(text: bytes, width: int, line: int) -> VectorBlock | None:
    """Parse lines that all hold a token and `width` numbers with single spaces between."""
    if fork.forked:  # Polars' threads do not survive a fork.
        return None
    import polars as pl

    for ending in (b"\r\n", b" \n"):
        if text.endswith(ending):
            text = text.replace(ending, b"\n")
    if any(space in text for space in _ODD_SPACES) or text.count(b" ", 0, text.find(b"\n")) < width:
        return None
    # Through float64, as Python and gensim parse. The header keeps Polars from taking the first
    # token for a byte-order mark or the signature of a compressed file.
    schema = {"token": pl.String(), **{f"c{i}": pl.Float64() for i in range(width)}}
    header = " ".join(schema).encode() + b"\n"
    try:
        frame = pl.read_csv(header + text, separator=" ", quote_char=None, schema=schema)
    except pl.exceptions.PolarsError:
        return None
    lines = np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n"))
    if frame.height != lines or any(column.has_nulls() for column in frame):
        return None
    tokens = frame.drop_in_place("token").to_list()
    return VectorBlock(tokens, frame.to_numpy(), range(line, line + len(tokens)))


def _parse_any(
    source: VectorStream, text: bytes, width: int, first: int, limit: int | None
) -> VectorBlock:
    tokens, rows, places = [], [], []
    filled = (pair for pair in enumerate(text.split(b"\n"), first) if pair[1].strip())
    for place, line in itertools.islice(filled, limit):
        token, fields = _split(source, line, width, place)
        try:
            if line.find(b"_", line.find(token) + len(token)) >= 0:  # float() takes "1_0".
                raise ValueError
            rows.append(np.array(list(map(float, fields))))
        except ValueError:
            raise source.error(place, _not_numbers(fields, width)) from None
        tokens.append(decode(token))
        places.append(place)
    return VectorBlock(tokens, np.array(rows).reshape(len(rows), width), places)


def _split(source: VectorStream, line: bytes, width: int, place: int) -> tuple[bytes, list[bytes]]:
    """The last `width` fields are the numbers, and all before them is the token."""
    token, *fields = line.rsplit(None, width)
    token = token.strip()
    if len(fields) == width - 1 and line[:1].isspace() and is_number(token):
        blank = line[: line.index(token) - 1]
        source.note("tokens that are empty or only white space", place, decode(blank))
        return blank, [token, *fields]
    if len(fields) < width:
        found = f"found {len(fields)} after {decode(token)[:60]!r}"
        raise source.error(place, f"expected a token and {width} numbers, {found}")
    set_off = line.strip().partition(b"\t")[0] == token
    if not set_off and (b"\t" in token or any(map(looks_numeric, token.split()[1:]))):
        problem = f"lines with more than {width} values; the surplus was read as part of the token"
        source.note(problem, place, decode(token))
    return token, fields


def _not_numbers(fields: list[bytes], width: int) -> str:
    field = next(field for field in fields if not is_number(field))
    hint = "; write decimals with a point" if is_number(field.replace(b",", b".")) else ""
    return f"expected a token and {width} numbers, but {decode(field)[:60]!r} is not a number{hint}"
