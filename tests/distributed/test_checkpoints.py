"""Saving on some ranks, and resuming on others."""

import errno
import functools
import json
import os
import shutil
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import rowmill as rm
from rowmill.distributed.placement import key_owners
from rowmill.io.checkpoint import names
from tests.distributed import support
from tests.distributed.support import assert_all_close, build, place, train, values


def first_half(name, folder, reader=None):
    model, optimizer = build(name)
    train(model, optimizer, range(14))
    rm.save(folder, model, optimizer)
    if place()[0] == reader:  # which settles exact decay on this rank alone
        model.tables.user.weight.norm()
    train(model, optimizer, [14])
    rm.save(folder, model, optimizer, extra={"step": 15}, incremental=True)


def second_half(name, folder):
    model, optimizer = build(name, "meta", seed=1)
    train(model, optimizer, range(rm.load(folder, model, optimizer)["step"], 30))
    return values(model)


@functools.cache
def unbroken(name):
    model, optimizer = build(name)
    train(model, optimizer, range(30))
    return values(model)


@pytest.mark.parametrize("name", ["AdagradW", "AdamW", "torch Adagrad"])
def test_saved_on_two_ranks_and_resumed_on_one_and_three(on_ranks, tmp_path, name):
    on_ranks(2, first_half, name, tmp_path)
    model = support.Model(seed=1)
    optimizer = support.OPTIMIZERS[name]([p for p in model.parameters() if p.requires_grad])
    train(model, optimizer, range(rm.load(tmp_path, model, optimizer)["step"], 30))
    resumed = on_ranks(3, second_half, name, tmp_path)
    assert_all_close([values(model), *resumed], unbroken(name))


def test_the_same_ranks_resume_bit_for_bit(on_ranks, tmp_path):
    on_ranks(2, first_half, "exact", tmp_path)
    resumed = on_ranks(2, second_half, "exact", tmp_path)
    assert_all_close(resumed, on_ranks(2, unbroken, "exact")[0], 0)


@pytest.mark.parametrize("reader", [0, 1])
def test_a_rank_that_has_read_a_weight_saves_with_the_others(on_ranks, tmp_path, reader):
    on_ranks(2, first_half, "exact", tmp_path, reader)
    assert_all_close(on_ranks(2, second_half, "exact", tmp_path), unbroken("exact"))


def some_features():
    model, optimizer = build("AdagradW")
    bags, _ = support.batch(0, *place())
    out = model.tables(
        {name: bags[name] for name in model.tables.features}, features=["raw", "user"]
    )
    (out.square().sum() * place()[1]).backward()
    optimizer.step()
    return values(model)


def test_a_lookup_of_some_features_trains_as_in_one_process(on_ranks):
    assert_all_close(on_ranks(2, some_features), some_features())


def test_saved_by_one_process_and_resumed_on_two_ranks(on_ranks, tmp_path):
    first_half("AdagradW", tmp_path)
    assert_all_close(on_ranks(2, second_half, "AdagradW", tmp_path), unbroken("AdagradW"))


def large(rows=30_000, **options):
    torch.manual_seed(0)
    return rm.Tables({"a": rm.Table(rows, 7), "b": rm.Table(5, 7)}, **options)


def save_twice(folder):
    """Only the first rank's rows ever get a gradient."""
    model = rm.distribute(large(device="meta"), replicate_bytes=1000)
    optimizer = rm.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    rm.save(folder / "full", model)
    for _ in range(2):
        model(torch.tensor([[1, 2]])).sum().backward()
        optimizer.step()
        rm.save(folder / "steps", model, optimizer, incremental=True)


def test_each_rank_writes_its_own_rows_and_one_process_maps_them(on_ranks, tmp_path):
    on_ranks(3, save_twice, tmp_path)
    parts = json.loads((tmp_path / "steps/manifest.json").read_text())["tensors"]["model/a.weight"]
    found = [(part["start"], len(part["patches"])) for part in parts["parts"]]
    assert found == [(0, 1), (10_000, 0), (20_000, 0)]
    assert len({part["file"] for part in parts["parts"]}) == 3
    with warnings.catch_warnings(action="error"):
        rm.load(tmp_path / "full", model := large(device="meta"), mmap=True)
    torch.testing.assert_close(model.state_dict(), large().state_dict(), rtol=0, atol=0)


def grown(folder):
    model = rm.distribute(large(90), replicate_bytes=0)
    with pytest.raises(ValueError, match="mmap=True serves from one process"):
        rm.load(folder, model, mmap=True)
    rm.load(folder, model, grow=True)
    return model.weight("a").tolist()


def test_a_sharded_table_can_grow(on_ranks, tmp_path):
    saved = large(40)
    torch.nn.init.ones_(saved.weight("a"))
    rm.save(tmp_path, saved)
    rows = [row for result in on_ranks(3, grown, tmp_path) for row in result]
    assert rows == [[1] * 7] * 40 + large(90).weight("a")[40:].tolist()


def failing(folder):
    rank, _ = place()
    model, optimizer = build("AdagradW")
    rm.save(folder / "run", model, optimizer)
    before, files = values(model), sorted(os.listdir(folder / "run"))
    train(model, optimizer, range(2))
    full = OSError(errno.ENOSPC, "No space left on device")
    for victim, call in ((1, "os.fsync"), (0, "os.replace")):
        fault = full if rank == victim else getattr(os, call[3:])
        with mock.patch(call, side_effect=fault), pytest.raises(OSError, match="No space left"):
            rm.save(folder / "run", model, optimizer)
        assert rank or sorted(os.listdir(folder / "run")) == files
    with pytest.raises(FileNotFoundError, match="not the same folder on every rank"):
        rm.save(folder / f"own {rank}", model)

    after = values(model)
    for name in files[:-1]:
        if rank == 0:
            shutil.copytree(folder / "run", folder / name)
            with open(folder / name / name, "r+b") as file:
                file.seek(-8, os.SEEK_END)
                file.write(b"damaged!")
        torch.distributed.barrier()
        with pytest.raises(ValueError, match=f"{name} is damaged"):
            rm.load(folder / name, model, optimizer)
    assert_all_close([values(model)], after, 0)
    rm.load(folder / "run", model, optimizer)
    assert_all_close([values(model)], before, 0)
    return len(files)


def test_a_failed_save_or_load_changes_nothing_on_any_rank(on_ranks, tmp_path):
    assert on_ranks(2, failing, tmp_path) == [3, 3]


def keyed(evict):
    return rm.Tables({"t": rm.Table(20, 4, keys=rm.Keys(evict=evict, seed=0))})


def load_too_many(folder):
    with pytest.raises(ValueError, match="13 keys that belong on rank 0 of 2, which has 10 rows"):
        rm.load(folder, rm.distribute(keyed(None), replicate_bytes=0))
    with warnings.catch_warnings(record=True, action="always") as caught:
        rm.load(folder, model := rm.distribute(keyed("lru"), replicate_bytes=0))
    found = model.eval()(torch.arange(100)[:, None]).any(1).nonzero()[:, 0]
    return found.tolist(), [str(warning.message)[-13:] for warning in caught]


def test_keys_that_overflow_their_new_rank_are_evicted_oldest_first_or_refused(on_ranks, tmp_path):
    owners = torch.from_numpy(key_owners(torch.arange(100).numpy(), 2))
    keys = [*torch.where(owners == 0)[0][:13].flip(0), *torch.where(owners == 1)[0][:7]]
    model = keyed("lru")
    for key in keys:
        model(key.view(1, 1))
    rm.save(tmp_path, model)
    kept = sorted(map(int, keys[3:]))
    assert on_ranks(2, load_too_many, tmp_path) == [(kept, ["3 are evicted"]), (kept, [])]


def save_under_ddp(folder):
    wrapped = DistributedDataParallel(large(10))
    optimizer = rm.optim.AdagradW(wrapped.parameters())
    wrapped(torch.tensor([[place()[0], 1]])).sum().backward()
    optimizer.step()
    if place()[0] == 0:
        rm.save(folder, wrapped, optimizer)
    torch.distributed.barrier()
    other = DistributedDataParallel(large(10))
    rm.load(folder, other, resumed := rm.optim.AdagradW(other.parameters()))
    torch.testing.assert_close(other.state_dict(), wrapped.state_dict())
    torch.testing.assert_close(resumed.state_dict()["state"], optimizer.state_dict()["state"])
    return wrapped.module.weight("a").tolist()


def test_a_model_under_plain_ddp_is_saved_and_loaded_without_its_prefix(on_ranks, tmp_path):
    rows, _ = on_ranks(2, save_under_ddp, tmp_path)
    rm.load(tmp_path, model := large(10, device="meta"))
    assert model.weight("a").tolist() == rows


def with_a_part_under_ddp(folder):
    def around(part):
        model = torch.nn.ModuleDict({"module": torch.nn.Linear(2, 2), "part": part})
        return model, rm.optim.AdagradW(model.parameters())

    def weights(pair):
        return [param.tolist() for param in pair[0].parameters()]

    folder /= str(place()[0])
    wrapped, plain = around(DistributedDataParallel(large(10))), around(large(10))
    for source, target in ((wrapped, plain), (plain, wrapped)):
        torch.nn.init.normal_(list(source[0].parameters())[-1])
        rm.save(folder, *source)
        rm.load(folder, *target)
        assert weights(target) == weights(source)
    with mock.patch.object(names, "plain_names", lambda _, own: dict(zip(own, own, strict=True))):
        rm.save(folder, *wrapped)  # as release 0.1 named the entries
    assert "part.module.a.weight" in (folder / "manifest.json").read_text()
    rm.load(folder, *(other := around(DistributedDataParallel(large(10)))))
    return weights(other) == weights(wrapped)


def test_a_part_under_plain_ddp_has_the_names_of_its_original(on_ranks, tmp_path):
    assert all(on_ranks(2, with_a_part_under_ddp, tmp_path))


def remembering_absence(root):
    """As on NFS, the second rank finds a name absent until it opens the folder that holds it."""
    folder = root / "runs" / "first"
    absent = {folder, folder.parent} if place()[0] else set()
    is_dir, scandir = Path.is_dir, os.scandir

    def visible(path):
        return not absent & {path, *path.parents}

    def opening(path):
        absent.difference_update([own for own in absent if own.parent == path and visible(path)])
        return scandir(path)

    model, optimizer = build("AdagradW")
    with (
        mock.patch.object(Path, "is_dir", lambda path: visible(path) and is_dir(path)),
        mock.patch("os.scandir", opening),
    ):
        rm.save(folder, model, optimizer, extra="saved")
    return rm.load(folder, model, optimizer)


def test_a_first_save_where_a_machine_remembers_the_folders_absence(on_ranks, tmp_path):
    assert on_ranks(2, remembering_absence, tmp_path) == ["saved"] * 2
