import random
import runpy
from pathlib import Path

import pytest
import torch

import rowmill as rm


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs an example as a script, and returns the number that ends each line of its output."""

    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        runpy.run_path(str(Path(__file__).parents[1] / "examples" / name), run_name="__main__")
        return [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]

    return run


def test_word_vectors(run, tmp_path):
    rng, words = random.Random(0), [f"w{number}" for number in range(40)]
    # Equal vectors tell nothing, so only tuning them can find the word that gives the label.
    rm.write_vectors(tmp_path / "in.txt", words, torch.full((40, 6), 0.1))
    for name in ("train.csv", "test.csv"):
        texts = [[rng.choice(words[:4]), *rng.choices(words[4:], k=3)] for _ in range(400)]
        lines = [f"{' '.join(text)},{text[0]}" for text in texts]
        (tmp_path / name).write_text("\n".join(["text,label", *lines]))
    files = [tmp_path / name for name in ("in.txt", "train.csv", "test.csv", "out.txt")]
    assert run("word_vectors.py", *files)[-1] > 0.95
    tuned = rm.read_vectors(files[-1])
    assert tuned.tokens == sorted(words)
    assert tuned.weights.std() > 0.1


def test_word_vectors_on_glove_and_banking77(run, data, tmp_path):
    texts = [data / "banking77" / name for name in ("train.csv", "test.csv")]
    glove = data / "glove" / "glove.6B.50d.top50k.txt.gz"
    assert run("word_vectors.py", glove, *texts, tmp_path / "out.txt")[-1] > 0.8


def test_two_towers(run):
    popular, first, *_, last = run("two_towers.py")
    assert first < popular < last / 2


def test_from_fbgemm(run):
    pytest.importorskip("fbgemm_gpu")
    assert run("from_fbgemm.py") == pytest.approx([0, 0], abs=1e-5)
