"""word2vec's binary records: a token, a space, float32 values, and perhaps a line break."""

import re
from collections.abc import Iterator

import numpy as np

from rowmill.io.vectors.source import BLOCK_BYTES, MAX_LINE_BYTES, VectorBlock, VectorStream, decode

_SAMPLE_BYTES = 1 << 16
_ENDS_IN_NUMBER = re.compile(rb"[ \t]([-+0-9.,e]+|[-+]?(nan|inf))\Z", re.I)
_LONGEST_PHRASE = 256  # bytes
_NEXT_WORD = re.compile(rb"[^\x00-\x20]{1,64} ")
_NEXT_TOKEN = re.compile(rb"\n?(?:[^\x00-\x20]+ |\Z)")
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1f]")


def is_binary(source: VectorStream, lines: list[bytes], count: int, width: int) -> bool:
    """Tell binary records from text, faulty text included, which must get its own errors."""
    if 2 * sum(bool(_ENDS_IN_NUMBER.search(line.rstrip()[-64:])) for line in lines) > len(lines):
        return False
    head = source.peek(_SAMPLE_BYTES)
    if _CONTROL.search(head):
        return True
    # A few floats can all be printable by chance. Then the records must fill the file exactly.
    tokens, _, end = _records(head, width, count)
    return len(tokens) == count > 0 and head[end:] in (b"", b"\n")


def read_blocks(
    source: VectorStream, count: int, width: int, limit: int | None
) -> Iterator[VectorBlock]:
    wanted = count if limit is None else min(count, limit)
    done, data = 0, b""
    while done < wanted:
        if not (more := source.read(BLOCK_BYTES)):
            raise source.error(done + 1, f"the file ends here, but its header promises {count}")
        data += more
        # A token with spaces shows only in the bytes after its record.
        spare = 2 * _LONGEST_PHRASE if source.peek(1) else 0
        tokens, rows, end = _records(data, width, wanted - done, spare)
        if not tokens and len(data) > MAX_LINE_BYTES:
            raise source.too_long(done + 1)
        values = np.frombuffer(b"".join(rows), "<f4").reshape(len(rows), width)
        yield VectorBlock(tokens, values, range(done + 1, done + 1 + len(tokens)))
        done, data = done + len(tokens), data[end:]
    if wanted != limit and (data + source.read(BLOCK_BYTES)).strip():
        raise source.error(count + 1, f"the file goes on after the {count} that its header names")


def _records(
    data: bytes, width: int, most: int, spare: int = 0
) -> tuple[list[str], list[bytes], int]:
    """Return the tokens and values of the whole records in `data`, and where the last one ends."""
    tokens: list[str] = []
    rows, start = [], 0
    for _ in range(most):
        space = data.find(b" ", start)
        end = space + 1 + 4 * width
        if space < 0 or end + spare > len(data):
            break
        if _NEXT_WORD.match(data, space + 1) and not _are_plausible(data, space + 1, width):
            space = _end_of_phrase(data, space, width)
            end = space + 1 + 4 * width
        tokens.append(decode(data[start:space].removeprefix(b"\r\n").lstrip(b"\n")))
        rows.append(data[space + 1 : end])
        start = end
    return tokens, rows, start


def _end_of_phrase(data: bytes, space: int, width: int) -> int:
    """Find the space that ends a token such as "new york", which gensim writes as it is.

    Letters read as floats are absurdly large or small, and so are the floats that they displace.
    """
    start = space + 1
    while start - space < _LONGEST_PHRASE and (word := _NEXT_WORD.match(data, start)):
        start = word.end()
        if not decode(word[0]).isprintable() or start + 4 * width > len(data):
            break
        if _are_plausible(data, start, width) and _NEXT_TOKEN.match(data, start + 4 * width):
            return start - 1
    return space


def _are_plausible(data: bytes, start: int, width: int) -> bool:
    sizes = np.abs(np.frombuffer(data, "<f4", width, start))
    return bool(((sizes == 0) | ((sizes > 1e-12) & (sizes < 1e6))).all())
