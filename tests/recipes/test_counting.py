"""Numbering and counting spellings, keeping drafts on disk, and renumbering them."""

from collections import Counter
from contextlib import closing

import numpy as np
import polars as pl
import pytest

from rowmill.recipes.data import backlog
from rowmill.recipes.data.features import vocabulary
from rowmill.recipes.data.features.numbering import hashes_of
from rowmill.recipes.data.features.rows import Renumbered, fill_columns
from rowmill.recipes.data.features.vocabulary import Tally, Vocabulary
from rowmill.recipes.data.reading.fields import FieldColumn, Fields


def in_place(cells):
    bounds = np.cumsum([-1, *(len(cell) + 1 for cell in cells)]).astype(np.int32)
    return FieldColumn(Fields("\n".join([*cells, ""]).encode(), bounds, 1), 0)


def test_a_tally_counts_as_python_does_while_its_ids_widen(path, monkeypatch):
    monkeypatch.setattr(vocabulary, "_MOST_LINE_BYTES", 1000)
    rng, tally, chunks = np.random.default_rng(0), Tally(), []
    for number, values in enumerate([100, 300, 5000, 5000, 200_000, 9]):
        cells = [f"user{n}" for n in rng.integers(values, size=min(values, 80_000))]
        given = in_place(cells) if path == "compiled" and number % 3 else pl.Series(cells)
        chunks.append((cells, tally.add(given, hashes_of(pl.Series(cells)))))
    counts = tally.counts()
    assert {ids.itemsize for _, ids in chunks} == {1, 2, 4}
    for cells, ids in chunks:
        assert counts["token"].gather(ids).to_list() == cells
    expected = Counter(cell for cells, _ in chunks for cell in cells)
    assert dict(counts.select("token", "count").iter_rows()) == expected
    assert (tally.hashes() == hashes_of(counts["token"])).all()
    assert (counts.filter("is_code")["token"].str.len_bytes() >= 6).all()
    kept = Vocabulary.of(counts, pl.col("count") > 1).tokens.to_list()
    common = (token for token in expected if expected[token] > 1)
    assert kept == sorted(common, key=lambda token: (-expected[token], token))


@pytest.mark.parametrize("rows", [5, 1091])
def test_columns_of_every_width_fill_a_matrix(path, rows):
    rng, matrix = np.random.default_rng(0), np.full((rows, 6), -1, np.int32)
    table, plain = rng.permutation(70_000).astype(np.int32), rng.integers(9, size=2 * rows)[::2]
    limits = {np.uint8: 256, np.uint16: 65_536, np.uint32: 70_000}
    ids = [rng.integers(limit, size=rows).astype(kind) for kind, limit in limits.items()]
    fill_columns(matrix, 2, [*(Renumbered(own, table) for own in ids), plain])
    assert (matrix[:, :2] == -1).all()
    assert np.array_equal(matrix[:, 2:].T, [*(table[own] for own in ids), plain])
    with pytest.raises(IndexError):
        fill_columns(matrix, 5, [Renumbered(ids[2], table[: ids[2].max()])])


def test_a_backlog_gives_its_files_back_during_the_last_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(backlog, "_LEAST_FILE_BYTES", 1000)
    items = [list(range(size)) for size in range(300)]
    with closing(backlog.Backlog(tmp_path)) as waiting:
        for item in items:
            waiting.append(item)
        assert list(waiting.items()) == items
        found = [(own, sum(f.closed for f in waiting._files)) for own in waiting.items(last=True)]
        assert [own for own, _ in found] == items
        assert found[-1][1] == len(waiting._files) - 1 > 10
    assert not list(tmp_path.iterdir())
