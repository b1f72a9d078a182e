import bz2
import gzip
import json
import lzma
import os
import re
import struct
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

import rowmill as rm
from rowmill.cpu import fork
from rowmill.io.opening import zstd
from rowmill.io.vectors import arrays, binary, text

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
AB = {"a": [1, 2], "b": [3, 4]}
AB_BINARY = b"2 2\na " + struct.pack("<2f", 1, 2) + b"\nb " + struct.pack("<2f", 3, 4) + b"\n"


def table(vectors):
    assert vectors.weights.dtype == torch.float32
    return dict(zip(vectors.tokens, vectors.weights.tolist(), strict=True))


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "file").write_bytes(content)
        return rm.read_vectors(tmp_path / "file", **options)

    return read


@pytest.fixture
def tiny_blocks(monkeypatch):
    for module in (arrays, binary, text):
        monkeypatch.setattr(module, "BLOCK_BYTES", 64)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("vector-formats/similarity.bin", {"binary": True}),
        ("vector-formats/similarity.txt", {}),
        ("vector-formats/similarity.nodims", {"no_header": True}),
        ("vector-formats/euclidean_vectors.bin", {"binary": True}),
        ("vector-formats/lee_fasttext.vec", {}),
        ("glove/glove.6B.50d.top50k.txt.gz", {"no_header": True}),
    ],
)
def test_real_files_read_as_gensim_reads_them(data, name, options):
    from gensim.models import KeyedVectors

    expected = KeyedVectors.load_word2vec_format(str(data / name), **options)
    vectors = rm.read_vectors(data / name)
    assert vectors.tokens == expected.index_to_key
    assert np.array_equal(vectors.weights.numpy(), expected.vectors)
    assert vectors.missing == []


def test_a_real_fasttext_model_is_named(data):
    with pytest.raises(ValueError, match=r"lee_fasttext\.bin is a fastText model"):
        rm.read_vectors(data / "vector-formats/lee_fasttext.bin")


@pytest.mark.parametrize("header", [b"", b"2 2\n"])
@pytest.mark.parametrize(
    "change",
    [
        lambda t: t,
        lambda t: b"\xef\xbb\xbf" + t,
        lambda t: t.decode().encode("utf-16"),
        lambda t: ("\ufeff" + t.decode()).encode("utf-16-be"),
        lambda t: t.decode().encode("utf-32"),
        lambda t: t.replace(b"\n", b"\r\n"),
        lambda t: t.replace(b"\n", b"\r\r\n"),
        lambda t: t.replace(b"\n", b"\r"),
        lambda t: t.replace(b" ", b"\t"),
        lambda t: t.replace(b" ", b"   "),
        lambda t: t.replace(b"a ", b"a\t"),
        lambda t: t.replace(b"\n", b" \n"),
        lambda t: t.replace(b"\n", b" \t\r\n"),
        lambda t: b"\n" + t.replace(b"\n", b"\n\n \n"),
        lambda t: b"  " + t.replace(b"\n", b"\n  "),
        lambda t: t.rstrip(),
        lambda t: t.replace(b"3 4", b"+3. 40E-1"),
        gzip.compress,
        bz2.compress,
        lzma.compress,
        zstd.compress,
        lambda t: gzip.compress(t[:7]) + gzip.compress(t[7:]),
    ],
)
def test_text_as_it_really_comes(read, header, change):
    assert table(read(change(header + b"a 1 2\nb 3 4\n"))) == AB


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"2 2\nnew york 1 2\ncat 3 4", {"new york": [1, 2], "cat": [3, 4]}),
        (b"new york 1 2\n. . . 3 4\n", {"new york": [1, 2], ". . .": [3, 4]}),
        (b"route 66\t1 2\n7 3 4\n", {"route 66": [1, 2], "7": [3, 4]}),
        (b'" 1\n# 2\nnan 3\nnull 4\n', {'"': [1], "#": [2], "nan": [3], "null": [4]}),
        (b"x^2 1\na_b 2\n", {"x^2": [1], "a_b": [2]}),
        ("\xa0 1\n\x85 2\n\u2028 3\n".encode(), {"\xa0": [1], "\x85": [2], "\u2028": [3]}),
        ("1 1\n\ufeffa 1\n".encode(), {"\ufeffa": [1]}),
        (b"\xe9 1\n\xe8 2\n\xc3\xa9 3\n", {chr(0xDCE9): [1], "\udce8": [2], "é": [3]}),
        (b"1 1\na 0.25\n", {"a": [0.25]}),
        (AB_BINARY, AB),
        (AB_BINARY.replace(b"\nb", b"b")[:-1], AB),
        (b"1 1\na abc?\n", {"a": list(struct.unpack("<f", b"abc?"))}),
        (b"0 3\n", {}),
    ],
)
def test_awkward_tokens_and_values(read, content, expected):
    assert table(read(content)) == expected


@pytest.mark.parametrize(
    ("content", "message", "expected"),
    [
        (b"3 2\na 1 2\na 3 4\nb 5 6", r"duplicate.*'a' \(line 3\)", {"a": [1, 2], "b": [5, 6]}),
        (b"a 1\n" * 9, r"duplicate.*\(line 6\) and 3 more", {"a": [1]}),
        (AB_BINARY.replace(b"b ", b"a "), r"duplicate.*'a' \(vector 2\)", {"a": [1, 2]}),
        (b"a 1 2\nb 9 3 4", r"more than 2 values.*line 2", {"a": [1, 2], "b 9": [3, 4]}),
        (b"a\t1\nb\tor\t2", r"more than 1 values.*line 2", {"a": [1], "b\tor": [2]}),
        (b"0.5 1\n2.5e-01 2", "every line begins with a decimal", {"0.5": [1], "2.5e-01": [2]}),
        (b"a 1 2\n  3 4", r"white space.*line 2", {"a": [1, 2], " ": [3, 4]}),
        (b"a 1\n\nb 1e60", r"infinity: 'b' \(line 3\)", {"a": [1], "b": [np.inf]}),
    ],
)
def test_doubts_are_warned_of(read, content, message, expected):
    with pytest.warns(UserWarning, match=f"file: .*{message}") as caught:
        assert table(read(content)) == expected
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"2 2\na 1 2\nb 3", "line 3: expected a token and 2 numbers, found 1"),
        (b"2 2\na 1\nb 3 4\n", "line 2: expected"),
        (b"a 1\nb 3 4\nc 5 6\n", "line 1: expected"),
        (b"a 1 2\n\nb 3 x\n", "line 3: .*'x' is not a number"),
        (b"a 1 2\nb 3 1_0\n", "line 2: .*'1_0' is not a number"),
        (b"1 2\na 0,5 0,25\n", "line 2: .*decimals with a point"),
        (b"a 0,5 0,25\n", "line 1: .*decimals with a point"),
        ("a \u22120.5 1\nb (0.5) 2".encode(), "line 1: .* 2 numbers, but '.0.5' is not a number"),
        (b"a,1,2\nb,3,4\n", "line 1: not a vector file"),
        (b"3 2\na 1 2\nb 3 4\n", "line 3: the file ends after 2 vectors"),
        (b"1 2\na 1 2\nb 3 4\n", "line 3: the file goes on"),
        (b"2 1\na 1 2\nb 3 4\n", "line 1: the header gives a width of 1, but lines have 2"),
        (b"2 0\na\nb\n", "line 1: the header gives vectors a width of 0"),
        (AB_BINARY[:-3], "vector 2: the file ends"),
        (b"1" + AB_BINARY[1:], "vector 2: the file goes on"),
        (b"", "empty"),
        (b" \n\n", "empty"),
        (gzip.compress(b"a 1 2\n" * 99)[:-9], "cut short or damaged"),
        (gzip.compress(b"a 1 2\n")[:-8] + bytes(8), "cut short or damaged"),
        (b"PK\x03\x04 and no more", "cut short or damaged"),
        (struct.pack("<2i", 793712314, 12) + bytes(99), "is a fastText model"),
        (b"\x80\x04\x95....", "is a Python pickle"),
        (b"<!DOCTYPE html>\n", "is a web page"),
    ],
)
def test_faults_name_the_file_and_line(read, content, message):
    with pytest.raises(ValueError, match=f"file.*{message}"):
        read(content)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "content",
    [
        b"9000000000 300\na 1 2\n",
        b"1 2000000000\na 1 2\n",
        b"9000000000" + AB_BINARY[1:],
        b"\x93NUMPY\x01\x00\x46\x00"
        + b"{'descr':'<f4','fortran_order':False,'shape':(1,9000000000)}".ljust(70),
        struct.pack("<Q", 90_000_000) + b"{}",
        struct.pack("<Q", 80)
        + b'{"w":{"dtype":"F32","shape":[1,900000000],"data_offsets":[0,3600000000]}}'.ljust(80),
    ],
)
def test_a_boastful_header_is_refused_before_allocating(read, content, pack):
    options = {"tokens": ["a"]} if arrays.is_array(content) else {}
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="than the file can hold"):
            read(pack(content), **options)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_lines_are_counted_across_blocks(read, tiny_blocks):
    lines = [b"w%d %d 0.5" % (i, i) for i in range(60)]
    lines[20] += b"\n"
    assert table(read(b"\n".join(lines))) == {f"w{i}": [i, 0.5] for i in range(60)}
    with pytest.warns(UserWarning, match=r"'w3' \(line 62\)"):
        read(b"\n".join([*lines, lines[3]]))
    with pytest.raises(ValueError, match="line 62"):
        read(b"\n".join([*lines, b"short 1"]))


@pytest.mark.parametrize("limit", [0, 1, 17, 40, 41])
@pytest.mark.parametrize("name", ["v.txt", "v.bin", "v.npy", "v.safetensors"])
def test_limit(tmp_path, tiny_blocks, name, limit):
    tokens, weights = [f"w{i}" for i in range(40)], torch.arange(120.0).view(40, 3)
    rm.write_vectors(tmp_path / name, tokens, weights)
    vectors = rm.read_vectors(tmp_path / name, limit=limit)
    assert vectors.tokens == tokens[:limit]
    assert torch.equal(vectors.weights, weights[:limit])


def test_limit_stops_before_a_fault(read):
    assert table(read(b"4 2\na 1 2\n\nb 3 4\nc oops\n", limit=2)) == AB
    with pytest.raises(ValueError, match="limit"):
        read(b"a 1 2", limit=-1)


def test_polars_accepts_only_what_the_line_reader_accepts():
    fields = b'1 -.5 2e1 3. +1 1e 1e+ e1 . - 0x1 1f 1d0 1_0 1,5 "1" \0 inf +inf infi null'.split()
    lines = [b"a 1 " + field for field in fields] + [b"a 1 2 " + field for field in fields]
    accepted = 0
    for line in [*lines, b"a 1", b"a  1", b" 1 2", b"", b"a 1 2 ", b'"a 1 2']:
        content = b"first 1 2\n" + line + b"\nlast 3 4\n"
        if (fast := text._parse_regular(content, 2, 1)) is not None:
            slow = text._parse_any(None, content, 2, 1, None)
            assert (fast.tokens, fast.values.tolist()) == (slow.tokens, slow.values.tolist())
            accepted += 1
    assert accepted >= 5


def test_a_forked_child_does_without_polars(tmp_path, monkeypatch):
    monkeypatch.setattr(fork, "forked", True)
    monkeypatch.setitem(sys.modules, "polars", None)
    rm.write_vectors(tmp_path / "v", AB.keys(), list(AB.values()))
    assert table(rm.read_vectors(tmp_path / "v")) == AB


def test_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, gzip.compress(AB_BINARY))
    os.close(writer)
    assert table(rm.read_vectors(f"/dev/fd/{reader}")) == AB
    os.close(reader)


def test_zip_with_paperwork_or_several_files(tmp_path):
    with zipfile.ZipFile(tmp_path / "v.zip", "w") as archive:
        for name in ("README.txt", "d/", "__MACOSX/d/._v.bin", "meta.json"):
            archive.writestr(name, "")
        archive.writestr("d/v.bin", AB_BINARY)
    assert table(rm.read_vectors(tmp_path / "v.zip")) == AB
    with zipfile.ZipFile(tmp_path / "v.zip", "a") as archive:
        archive.writestr("w.txt", "a 1")
    with pytest.raises(ValueError, match=re.escape("found d/v.bin, w.txt")):
        rm.read_vectors(tmp_path / "v.zip")


def test_vocab_orders_rows_and_fills_in_at_the_files_scale(tmp_path):
    weights = 0.03 * torch.randn(200, 50, generator=torch.Generator().manual_seed(0))
    rm.write_vectors(tmp_path / "v", [f"w{i}" for i in range(200)], weights)
    unknown = [f"u{i}" for i in range(100)]
    vocab = ["w7", *unknown, "w2", "w7", "u0"]
    state = torch.get_rng_state()
    vectors = rm.read_vectors(tmp_path / "v", vocab)
    assert (vectors.tokens, vectors.missing) == (vocab, unknown)
    assert torch.equal(vectors.weights[[0, 101, 102]], weights[[7, 2, 7]])
    assert torch.equal(vectors.weights[1], vectors.weights[-1])
    assert vectors.weights[1:101].std() == pytest.approx(0.03, rel=0.05)
    assert torch.equal(rm.read_vectors(tmp_path / "v", vocab).weights, vectors.weights)
    assert not torch.equal(rm.read_vectors(tmp_path / "v", vocab, seed=1).weights, vectors.weights)
    assert torch.equal(torch.get_rng_state(), state)
    assert rm.read_vectors(tmp_path / "v", ["w2", "w7"], limit=5).missing == ["w7"]


def test_vocab_must_have_an_order(read):
    assert read(b"a 1\nb 2", vocab={"a": 1, "b": 0}).weights.tolist() == [[2], [1]]
    assert read(b"a 1\nb 2", vocab=[]).weights.shape == (0, 1)
    for vocab in ("ab", {"a"}, [1]):
        with pytest.raises(TypeError, match="vocab"):
            read(b"a 1", vocab=vocab)
    with pytest.raises(ValueError, match="rows 0, 1, 2"):
        read(b"a 1", vocab={"a": 5})


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f2", ">f4", "<f8", "i1"])
def test_npy_from_numpy(tmp_path, dtype, order):
    np.save(tmp_path / "v.npy", np.array([[1, 2], [3, 4]], dtype, order=order))
    assert table(rm.read_vectors(tmp_path / "v.npy", tokens=["a", "b"])) == AB


def test_safetensors_from_the_library_and_token_files(tmp_path):
    path = tmp_path / "v.safetensors"
    tensors = {"ids": torch.arange(5), "m": torch.tensor([[1, 2], [3, 4]]).bfloat16()}
    safetensors.torch.save_file(tensors, path, {"by": "a test"})
    with pytest.raises(ValueError, match="no tokens"):
        rm.read_vectors(path)
    (tmp_path / "v.safetensors.tokens.txt").write_bytes(b"\xef\xbb\xbfa\r\nb\r\n")
    assert table(rm.read_vectors(path)) == AB
    (tmp_path / "vocab.json").write_text(json.dumps({"b": 1, "a": 0}))
    assert table(rm.read_vectors(path, tokens=tmp_path / "vocab.json")) == AB
    with pytest.raises(ValueError, match="2 rows, but there are 1 tokens"):
        rm.read_vectors(path, tokens=["a"])
    safetensors.torch.save_file({"m": torch.ones(2, 2), "n": torch.ones(2, 2)}, path)
    with pytest.raises(ValueError, match="found m, n"):
        rm.read_vectors(path)


def test_pickled_arrays_and_needless_tokens_are_refused(tmp_path, read):
    np.save(tmp_path / "v.npy", np.array([[{}]]))
    with pytest.raises(ValueError, match="matrix of numbers"):
        rm.read_vectors(tmp_path / "v.npy", tokens=["a"])
    with pytest.raises(ValueError, match="its own tokens"):
        read(b"a 1", tokens=["a"])
