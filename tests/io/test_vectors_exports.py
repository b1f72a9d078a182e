"""Vector files as other programs write them, and past the limits."""

import gzip

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import rowmill as rm


@pytest.mark.parametrize("ending", [b"", b"\n"], ids=["gensim", "word2vec"])
@pytest.mark.parametrize("block", [700, 1 << 20])
def test_binary_tokens_may_have_spaces(tmp_path, monkeypatch, ending, block):
    monkeypatch.setattr("rowmill.io.vectors.binary.BLOCK_BYTES", block)
    tokens = [f"w{n}" + ["", " of", " abc", " new moon", " café"][n % 5] for n in range(500)]
    values = np.random.default_rng(0).normal(size=(500, 16)).astype("<f4")
    records = (
        t.encode() + b" " + v.tobytes() + ending for t, v in zip(tokens, values, strict=True)
    )
    (path := tmp_path / "v.bin").write_bytes(b"500 16\n" + b"".join(records))
    read = rm.read_vectors(path)
    assert read.tokens == tokens
    assert np.array_equal(read.weights, values)


def test_gloves_header_does_not_count_its_last_row(tmp_path):
    (path := tmp_path / "v.txt").write_text("1 2\nthe 1 2\n<unk> 3 4\n")
    assert rm.read_vectors(path).tokens == ["the", "<unk>"]
    path.write_text("1 2\nthe 1 2\nof 3 4\n")
    with pytest.raises(ValueError, match="line 3: the file goes on"):
        rm.read_vectors(path)


def test_model2vecs_weights_and_mapping_are_applied(tmp_path):
    matrix, weights = torch.tensor([[1.0, 2], [3, 4]]), torch.tensor([0.5, 2, 1])
    tensors = {"embeddings": matrix, "weights": weights, "mapping": torch.tensor([1, 0, 0])}
    save_file(tensors, path := tmp_path / "model.safetensors")
    assert rm.read_vectors(path, tokens=list("abc")).weights.tolist() == [[1.5, 2], [2, 4], [1, 2]]
    save_file({"rows": matrix, "scale": weights[:2]}, path)
    with pytest.warns(UserWarning, match="not applied: 'scale'"):
        rm.read_vectors(path, tokens=list("ab"))


@pytest.mark.parametrize(
    "start", [b"a 1 2\nb 3 4\n", b"3 1\na \0\0\0\0b \0\0\0\0"], ids=["text", "binary"]
)
def test_an_endless_line_is_refused(tmp_path, start):
    (path := tmp_path / "v.gz").write_bytes(
        gzip.compress(start) + gzip.compress(b"x" * (1 << 20)) * 999
    )
    with pytest.raises(ValueError, match="3: it is longer than the limit of 16 MiB"):
        rm.read_vectors(path)


def test_deep_json_is_refused(tmp_path):
    deep = b"[" * 100_000
    np.save(path := tmp_path / "v.npy", np.ones((1, 1)))
    (tmp_path / "v.npy.tokens.json").write_bytes(deep)
    with pytest.raises(ValueError, match="nested too deeply"):
        rm.read_vectors(path)
    path.write_bytes((len(deep) + 5).to_bytes(8, "little") + b'{"a":' + deep)
    with pytest.raises(ValueError, match="nested too deeply"):
        rm.read_vectors(path, tokens=["a"])
