"""Incremental saves, mapped tables, and tensors that are stored as ranges of rows."""

import itertools
import mmap
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import rowmill as rm
from rowmill.io.checkpoint import folder as folders
from rowmill.io.checkpoint import manifest, memory, writer
from rowmill.io.checkpoint.reader import Reader
from rowmill.io.tensorfile import Spec
from tests.io.support import frozen, mapped_share, read_manifest, sizes, table, written_by

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_one_percent_of_rows_costs_under_three_percent(tmp_path):
    model = table(20_000, 16)
    full = written_by(tmp_path, model)
    for seed in range(3):
        model.weight[np.random.default_rng(seed).choice(20_000, 200, replace=False)] += 1
        assert written_by(tmp_path, model, incremental=True) < 0.03 * full
    assert written_by(tmp_path, model, incremental=True) == sizes(tmp_path)["manifest.json"]
    rm.load(tmp_path, loaded := table(20_000, 16, seed=1))
    assert frozen(loaded) == frozen(model)


def test_no_way_of_writing_is_missed(tmp_path):
    model = table()
    model.weight[:2] = torch.tensor([[0.0], [torch.nan]])
    rm.save(tmp_path, model)
    model.weight.data[0, 3] = -0.0
    model.weight.numpy().view(np.uint32)[1, 0] ^= 1
    model.max_norm = 0.1
    model(torch.tensor([999]))
    rm.save(tmp_path, model, incremental=True)
    with Reader(tmp_path) as reader:
        reader.verify()
        [part] = reader.parts("model/weight", 0, 1000)
        [(rows, _)] = reader.patched_rows("model/weight", part, 0, 1000)
    assert rows.tolist() == [0, 1, 999]
    rm.load(tmp_path, loaded := table(seed=1))
    assert frozen(loaded) == frozen(model)


@pytest.mark.parametrize("touched", [1, 300, 1000])
def test_the_chain_is_compacted_before_it_outgrows_a_full_save(tmp_path, touched):
    model, lengths = table(), []
    full = written_by(tmp_path, model)
    for _ in range(writer.MOST_FILES + 1 if touched == 1 else 5):
        model.weight[:touched] += 1
        rm.save(tmp_path, model, incremental=True)
        lengths.append(len(read_manifest(tmp_path)["files"]))
        assert sum(sizes(tmp_path).values()) < 2 * full
    assert min(lengths) == 1
    assert max(lengths) == {1: writer.MOST_FILES, 300: 3, 1000: 1}[touched]


def test_a_later_patch_is_refused_without_an_earlier_one(tmp_path):
    model = table()
    for row in range(3):
        model.weight[row] += 1
        rm.save(tmp_path, model, incremental=True)
    first, _ = read_manifest(tmp_path)["tensors"]["model/weight"]["parts"][0]["patches"]
    (tmp_path / first).unlink()
    with pytest.raises(FileNotFoundError, match=f"{first} is missing"):
        rm.load(tmp_path, model)


def test_entries_may_come_go_and_change_shape_between_increments(tmp_path):
    for rows in ({"a": 9, "b": 900}, {"b": 900}, {"b": 900, "c": 9}, {"b": 901, "c": 9}):
        rm.save(tmp_path, nn.ModuleDict({k: table(n) for k, n in rows.items()}), incremental=True)
        rm.load(tmp_path, model := nn.ModuleDict({k: table(n, seed=1) for k, n in rows.items()}))
        assert frozen(model) == {f"{k}.weight": frozen(table(n).weight) for k, n in rows.items()}


def save_as_ranks(folder, weight, cuts):
    """What several processes would do: each writes its rows, and one commits."""
    bounds = sorted({0, *cuts, len(weight)})
    with folders.claimed(folder):
        previous = Reader(folder) if (folder / manifest.NAME).exists() else None
        if previous:
            previous.verify()
        pieces = [
            writer.TensorPiece("w", Spec.of(weight), weight[a:b], a, a * Spec.of(weight).row_bytes)
            for a, b in itertools.pairwise(bounds)
        ]
        index = manifest.merge(writer.write(folder, [piece], previous) for piece in pieces)
        content = {"model": {"weight": {"$tensor": "w"}}, "optimizer": None, "decay": {}}
        folders.commit(folder, index, content | {"extra": None})
        if previous:
            previous.close()


@given(st.data())
def test_any_history_of_saves_and_any_range_of_rows(tmp_path, monkeypatch, data):
    monkeypatch.setattr(memory, "CHUNK_BYTES", 256)
    folder = Path(tempfile.mkdtemp(dir=tmp_path))
    dim, dtype = data.draw(st.sampled_from([(37, torch.float32), (101, torch.bfloat16)]))
    weight, rows = table(200, dim).weight.to(dtype), st.integers(0, 199)
    for _ in range(data.draw(st.integers(1, 4))):
        weight[data.draw(st.lists(rows, min_size=1, max_size=30))] += 1
        save_as_ranks(folder, weight, data.draw(st.sampled_from([[], [70], [70], [70, 133]])))
    start, stop = sorted([data.draw(rows), data.draw(rows)])
    with Reader(folder) as reader:
        reader.verify(file for part in reader.parts("w", start, stop) for file in part.files)
        reader.read_into("w", out := torch.empty(dim, stop - start, dtype=dtype).T, start)
    assert torch.equal(out, weight[start:stop])
    rm.load(folder, model := table(200, dim, 1).to(dtype), mmap=data.draw(st.booleans()))
    assert torch.equal(model.weight, weight)


def test_writers_must_cover_every_row(tmp_path):
    piece = writer.TensorPiece("w", Spec(torch.float32, (4,)), torch.ones(2), start=2)
    with pytest.raises(ValueError, match="gap at row 0"):
        folders.commit(tmp_path, writer.write(tmp_path, [piece]), {})


@linux
def test_mapped_tables_are_the_files_own_pages(tmp_path):
    def build(seed):
        return nn.Sequential(table(9, 3, seed), table(5000, 7, seed), nn.Linear(7, 1))

    rm.save(tmp_path, saved := build(0))
    rm.load(tmp_path, model := build(1), mmap=True)
    assert frozen(model) == frozen(saved)
    assert [mapped_share(layer.weight, tmp_path) for layer in model] == [1, 1, 0]
    assert all(layer.weight.data_ptr() % 64 == 0 for layer in model)
    del model
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


@linux
def test_a_table_in_several_files_is_mapped_as_one(tmp_path):
    weight = table(30_000, 7).weight
    save_as_ranks(tmp_path, weight, [9_999, 20_001])
    rm.load(tmp_path, model := table(30_000, 7, 1), mmap=True)
    assert torch.equal(model.weight, weight)
    assert mapped_share(model.weight, tmp_path) > 1 - 4 * mmap.PAGESIZE / weight.nbytes


def test_a_mapped_table_and_its_folder_do_not_affect_each_other(tmp_path):
    folder = tmp_path / "checkpoint"
    rm.save(folder, table(seed=0))
    first, second = table(seed=1), table(seed=2)
    for model in (first, second):
        rm.load(folder, model, mmap=True)
    first.weight[3] = 9
    rm.load(folder, third := table(seed=3))
    for incremental in (True, False):
        rm.save(folder, first, incremental=incremental)
    rm.load(folder, fourth := table(seed=3))
    shutil.rmtree(folder)
    assert frozen(second) == frozen(third) == frozen(table(seed=0))
    assert frozen(fourth) == frozen(first) != frozen(second)


def test_mmap_cannot_grow(tmp_path):
    with pytest.raises(ValueError, match="mmap=True cannot"):
        rm.load(tmp_path, table(), mmap=True, grow=True)


@linux
@pytest.mark.parametrize("names", ["a", "abc"])
def test_tables_that_grow_by_whole_pages_are_saved_in_part_and_stay_mapped(tmp_path, names):
    def build(rows):
        model = rm.Tables({name: rm.Table(rows, 16) for name in names})
        return model, rm.optim.Adam(model.parameters())

    def step(model, optimizer, row):
        model(torch.full((1, len(names)), row)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step(*(pair := build(rows := 40_001)), 0)
    full = written_by(tmp_path, *pair)
    for gained in (mmap.PAGESIZE // 64, 0, mmap.PAGESIZE // 4, 0):
        rm.load(tmp_path, *(pair := build(rows := rows + gained)), grow=True)
        step(*pair, rows - 1)
        step(*pair, 7)
        assert written_by(tmp_path, *pair, incremental=True) < 0.06 * full
        rm.load(tmp_path, *(loaded := build(rows)))
        assert frozen(loaded[1].state_dict()) == frozen(pair[1].state_dict())
        rm.load(tmp_path, served := build(rows)[0], mmap=True)
        assert frozen(served) == frozen(pair[0])
