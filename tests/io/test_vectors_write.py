import contextlib
import itertools
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import rowmill as rm

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
FORMATS = ["word2vec", "word2vec-binary", "glove", "fasttext", "npy", "safetensors"]

words = st.one_of(
    st.binary(min_size=1, max_size=5).filter(lambda data: data.split() == [data]),
    st.sampled_from([b"7", b"1.5", b"nan", b'"', b"#", b"\xef\xbb\xbf", b"\xc2\xa0", b"\xff\xfe"]),
).map(lambda data: data.decode("utf-8", "surrogateescape"))
phrases = st.lists(words, min_size=1, max_size=3).map(" ".join)


@pytest.mark.parametrize("format", FORMATS)
@given(st.data())
def test_what_is_written_reads_back_to_the_bit(tmp_path, format, data):
    token = {"word2vec-binary": words, "npy": st.text()}.get(format, phrases)
    tokens = data.draw(st.lists(token, min_size=1, max_size=5, unique=True))
    floats = st.floats(width=32, allow_nan=False, allow_infinity=False)
    weights = data.draw(arrays("f4", (len(tokens), data.draw(st.integers(1, 4))), elements=floats))
    path = Path(tempfile.mkdtemp(dir=tmp_path), data.draw(st.sampled_from(["v", "v.gz", "v.zip"])))
    rm.write_vectors(path, tokens, weights, format)
    vectors = rm.read_vectors(path)
    assert vectors.tokens == tokens
    assert vectors.weights.numpy().tobytes() == weights.tobytes()


@pytest.mark.parametrize(
    "first",
    [
        *(b"\xfe\xff", b"\xff\xfe", b"\xef\xbb\xbf", b"\x1f\x8b", b"PK\x03\x04", b"\x93NUMPY"),
        *(b"\x80\x04", b"abcd\0\0\0\0{", b"BZh91AY&SY", b"<!DOCTYPE html>"),
    ],
)
def test_a_first_token_that_looks_like_another_format(tmp_path, first):
    tokens = [first.decode("utf-8", "surrogateescape"), "b"]
    rm.write_vectors(tmp_path / "v", tokens, torch.eye(2), "glove")
    assert rm.read_vectors(tmp_path / "v").tokens == tokens


def test_the_value_that_double_rounding_moves(tmp_path):
    weights = np.array([[0x15AE43FD]], np.uint32).view(np.float32)
    assert np.float32(float(str(weights[0, 0]))) != weights[0, 0]
    rm.write_vectors(tmp_path / "v", ["a"], weights)
    assert rm.read_vectors(tmp_path / "v").weights.item() == weights.item()


@pytest.mark.parametrize(
    ("name", "format", "options"),
    [
        ("v.txt", None, {}),
        ("v.vec", None, {}),
        ("v.txt.gz", None, {}),
        ("v.bin", None, {"binary": True}),
        ("v.bin.gz", None, {"binary": True}),
        ("v.txt", "glove", {"no_header": True}),
    ],
)
def test_gensim_reads_it(tmp_path, name, format, options):
    from gensim.models import KeyedVectors

    tokens = ["the", "naïve", "猫", '"', "1"]
    weights = torch.randn(7, 5, generator=torch.Generator().manual_seed(0)).requires_grad_().T
    rm.write_vectors(tmp_path / name, tokens, weights, format)
    theirs = KeyedVectors.load_word2vec_format(str(tmp_path / name), **options)
    assert theirs.index_to_key == tokens
    assert np.array_equal(theirs.vectors, weights.detach().numpy())


def test_numpy_and_safetensors_read_it(tmp_path):
    weights = torch.tensor([[1, 2.5]], dtype=torch.bfloat16)
    rm.write_vectors(tmp_path / "v.npy", ["a"], weights)
    rm.write_vectors(tmp_path / "w.safetensors", ["a"], weights)
    assert np.load(tmp_path / "v.npy").tolist() == [[1, 2.5]]
    assert safetensors.numpy.load_file(tmp_path / "w.safetensors")["weights"].tolist() == [[1, 2.5]]


def test_invalid_bytes_are_written_back_the_same(tmp_path):
    content = b"2 1\ncaf\xe9 1.0\ncaf\xe8 2.0\n"
    (tmp_path / "in").write_bytes(content)
    vectors = rm.read_vectors(tmp_path / "in")
    rm.write_vectors(tmp_path / "out", vectors.tokens, vectors.weights)
    assert (tmp_path / "out").read_bytes() == content


@pytest.mark.parametrize(
    ("tokens", "weights", "format", "message"),
    [
        (["a", "a"], [[1], [2]], None, "duplicate token 'a' at positions 0 and 1"),
        (["a", "b"], [[1]], None, "one row for each of 2 tokens"),
        (["a"], [1], None, "one row for each"),
        (["a"], [[1e300]], "npy", "too large for float32"),
        (["a"], [[1]], "csv", "format must be one of"),
        (["a", "new york"], [[1], [2]], "word2vec-binary", "position 1 would not read back"),
        *(
            ([token], [[1]], "glove", "would not read back")
            for token in ("", " a", "a\nb", "\ud800", "\udcc3\udca9")
        ),
    ],
)
def test_a_refusal_leaves_the_old_file(tmp_path, tokens, weights, format, message):
    (tmp_path / "v").write_text("old")
    with pytest.raises(ValueError, match=message):
        rm.write_vectors(tmp_path / "v", tokens, weights, format)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("v", "old")]


def test_pending_decay_is_written_out(tmp_path):
    table = rm.Embedding.from_pretrained(torch.ones(2, 1), freeze=False, sparse=True)
    optimizer = rm.optim.SGD(table.parameters(), 0.5, weight_decay=0.5, decay="exact")
    table(torch.tensor([0])).sum().backward()
    optimizer.step()
    rm.write_vectors(tmp_path / "v", ["a", "b"], table.weight)
    assert rm.read_vectors(tmp_path / "v").weights.tolist() == [[0.25], [0.75]]


class Killed(BaseException):
    pass


@pytest.mark.parametrize("name", ["v.npy", "v.safetensors.gz"])
@pytest.mark.parametrize("killed", [True, False])
def test_tokens_keep_their_vectors_whenever_a_write_stops(tmp_path, monkeypatch, name, killed):
    """After a kill nothing more reaches the disk. After an error, clearing up does."""
    path, found = tmp_path / name, []
    old, new = {"cat": 1.0, "dog": 2.0}, {"dog": 3.0, "cat": 4.0}

    def write(vectors):
        rm.write_vectors(path, list(vectors), torch.tensor([*vectors.values()])[:, None])

    def stopping(function, calls, stop_at):
        def stop_or_call(*args, **kwargs):
            if (count := next(calls)) == stop_at or (killed and count > stop_at):
                raise Killed
            return function(*args, **kwargs)

        return stop_or_call

    for stop_at in range(12):
        write(old)
        assert len(list(tmp_path.glob("v.*"))) == 2
        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            calls = itertools.count()
            for function in ("replace", "unlink", "fsync"):
                patch.setattr(os, function, stopping(getattr(os, function), calls, stop_at))
            write(new)
        vectors = rm.read_vectors(path)
        found.append(dict(zip(vectors.tokens, vectors.weights[:, 0].tolist(), strict=True)))
        for listing in tmp_path.glob("*.tokens.json"):  # what another program would read
            assert json.loads(listing.read_text()) == vectors.tokens
    changed_at = found.index(new)
    assert found == [old] * changed_at + [new] * (12 - changed_at)
    assert changed_at > 0


def test_a_compressed_copy_may_not_change_the_tokens_that_it_shares(tmp_path):
    for name in ("v.npy", "v.npy.gz"):
        rm.write_vectors(tmp_path / name, ["a", "b"], torch.eye(2))
    with pytest.raises(FileExistsError, match="also holds the tokens"):
        rm.write_vectors(tmp_path / "v.npy.gz", ["b", "a"], torch.eye(2))
    assert rm.read_vectors(tmp_path / "v.npy").tokens == ["a", "b"]
