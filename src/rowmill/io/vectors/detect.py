"""Tells a vector file's format from its content and starts the right reader."""

import re
import struct
from collections.abc import Iterator

import numpy as np

from rowmill.io.opening import foreign_format
from rowmill.io.vectors import binary, text
from rowmill.io.vectors.source import BLOCK_BYTES, VectorBlock, VectorStream, decode

_HEADER = re.compile(rb"(\s*)(\d{1,30})[ \t]+(\d{1,30})[ \t]*(\r?\n|\r|\Z)")
_FASTTEXT_MAGIC = struct.pack("<i", 793712314)


def read_blocks(source: VectorStream, limit: int | None) -> Iterator[VectorBlock]:
    """Yield the vectors of a file that holds its own tokens. There is always at least one block."""
    _refuse_foreign(source)
    source.as_utf8()
    header = _HEADER.match(source.peek(BLOCK_BYTES))
    if header is None:
        yield from text.read_blocks(source, _width_without_header(source), 1, limit)
        return
    count, width = int(header[2]), int(header[3])
    line = len((header[1] + b".").splitlines())
    source.read(header.end())
    if not 0 < width < 2**31:
        raise source.error(line, f"the header gives vectors a width of {width}")
    lines = text.sample_lines(source)
    is_binary = binary.is_binary(source, lines, count, width)
    # A small file is parsed regardless, because that finds the very line at fault.
    needed = count * width * (4 if is_binary else 2)
    if needed > max(source.capacity, 4096):
        claim = f"the header claims {count} vectors of width {width}"
        raise source.error(line, f"{claim}, more than the file can hold")
    yield VectorBlock([], np.empty((0, width), np.float32), [])
    if is_binary:
        source.unit = "vector"
        yield from binary.read_blocks(source, count, width, limit)
        return
    if len(lines) > 1 and all(text.usual_width([sample]) > width for sample in lines):
        found = text.usual_width(lines)
        raise source.error(line, f"the header gives a width of {width}, but lines have {found}")
    yield from _counted(
        source, text.read_blocks(source, width, line + 1, limit), count, line, limit
    )


def could_mislead(start: bytes) -> bool:
    """Return whether text that begins so could be taken for another format or encoding."""
    not_text = re.search("[\0-\x08\x0e-\x1f\udc80-\udcff\ufeff]", decode(start))
    return bool(not_text) or foreign_format(start) is not None


def _counted(
    source: VectorStream, blocks: Iterator[VectorBlock], count: int, line: int, limit: int | None
) -> Iterator[VectorBlock]:
    """Hold the lines to the count in their header."""
    seen = 0
    for block in blocks:
        # GloVe's own program leaves its last row, for unknown words, out of the count.
        if seen + len(block.tokens) == count + 1 and block.tokens[-1:] == ["<unk>"]:
            count += 1
        if seen + len(block.tokens) > count:
            problem = f"the file goes on after the {count} vectors that its header names"
            raise source.error(block.places[count - seen], problem)
        seen += len(block.tokens)
        line = block.places[-1] if block.tokens else line
        yield block
    if seen < count and seen != limit:
        raise source.error(line, f"the file ends after {seen} vectors; its header promises {count}")


def _width_without_header(source: VectorStream) -> int:
    lines = text.sample_lines(source)
    if not lines:
        raise ValueError(f"{source.name}: the file is empty")
    if width := text.usual_width(lines):
        if text.lacks_tokens(lines):
            problem = "every line begins with a decimal, which was read as its token"
            source.note(problem, 1, decode(lines[0].split()[0]))
        return width
    raise source.error(
        1,
        "not a vector file: expected a token and then numbers, separated by spaces or tabs, "
        f"but found {decode(lines[0][:60])!r}",
    )


def _refuse_foreign(source: VectorStream) -> None:
    head = source.peek(512)
    if head.startswith(_FASTTEXT_MAGIC) or _is_old_fasttext(head):
        raise ValueError(
            f"{source.name} is a fastText model, not a vector file; read the .vec file that "
            "fastText writes beside it"
        )
    if kind := foreign_format(head):
        raise ValueError(
            f"{source.name} is {kind}; give the vectors in word2vec's or GloVe's format, as "
            "gensim's save_word2vec_format writes them, or as .npy or safetensors"
        )


def _is_old_fasttext(head: bytes) -> bool:
    """Early models have no signature. They begin with twelve settings, all small integers."""
    if len(head) < 48:
        return False
    width, *_, loss, model = struct.unpack_from("<8i", head)
    return 0 < width < 1 << 16 and 1 <= loss <= 4 and 1 <= model <= 3
