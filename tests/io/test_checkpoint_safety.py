"""A checkpoint survives whatever interrupts a save, and damage never loads."""

import errno
import itertools
import os
import random
import shutil
import signal
import stat
import threading
import time

import pytest
import torch
from torch import nn

import rowmill as rm
from rowmill.io.checkpoint import memory, reader
from tests.io.support import frozen, read_manifest, sizes, table, write_manifest

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")
CALLS = ("write", "fsync", "replace", "unlink")


def version(number, rows=100):
    """Each version differs from all others in a few rows."""
    model = nn.Embedding.from_pretrained(torch.zeros(rows, 8))
    model.weight.numpy()[::10] = number
    return model


def save_version(folder, number, incremental=False, rows=100):
    rm.save(folder, version(number, rows), extra=number, incremental=incremental)


def whole_version(folder, rows=100):
    number = rm.load(folder, model := version(-1, rows))
    assert frozen(model) == frozen(version(number, rows))
    return number


def is_tidy(folder):
    return set(sizes(folder)) == {"manifest.json", *read_manifest(folder)["files"]}


def intercept(patch, before):
    """Call `before(name, *args)` ahead of each call that changes the disk."""

    def wrap(name, real):
        return lambda *args: before(name, *args) or real(*args)

    for name in CALLS:
        patch.setattr(os, name, wrap(name, getattr(os, name)))


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("failure", ["once", "for good", "interrupt"])
def test_a_failure_at_each_call_in_turn(tmp_path, monkeypatch, failure, incremental):
    save_version(tmp_path / "old", 0)
    save_version(tmp_path / "old", 1, incremental=True)
    failed, outcomes = set(), []
    for turn in itertools.count():
        folder, calls = shutil.copytree(tmp_path / "old", tmp_path / str(turn)), []

        def fail(name, *_, calls=calls, turn=turn):
            calls.append(name)
            if len(calls) == turn + 1 or (failure == "for good" and len(calls) > turn):
                raise KeyboardInterrupt if failure == "interrupt" else OSError(errno.EIO, "I/O")

        with monkeypatch.context() as patch:
            intercept(patch, fail)
            try:
                save_version(folder, 2, incremental)
            except (OSError, KeyboardInterrupt):
                assert len(calls) > turn
            else:
                assert calls[turn:][:1] in ([], ["unlink"])
        outcomes.append(whole_version(folder))
        assert outcomes[-1] == (2 if "replace" in calls[:turn] else 1)
        save_version(folder, 3, incremental)
        assert whole_version(folder) == 3
        assert is_tidy(folder)
        if len(calls) <= turn:
            break
        failed.add(calls[turn])
    assert failed >= {"write", "fsync", "replace"}
    assert set(outcomes) == {1, 2}


def test_all_is_synced_before_the_rename_and_the_rename_before_any_removal(tmp_path, monkeypatch):
    save_version(tmp_path, 0)
    events = []

    def record(name, target, *_):
        on_folder = name == "fsync" and stat.S_ISDIR(os.fstat(target).st_mode)
        events.append("sync folder" if on_folder else name)

    intercept(monkeypatch, record)
    save_version(tmp_path, 1)
    assert [event for event, _ in itertools.groupby(events)] == [
        *("write", "fsync") * 2,
        *("sync folder", "replace", "sync folder", "unlink"),
    ]


@pytest.mark.parametrize("incremental", [False, True])
def test_a_disk_that_fills_up_at_any_point(tmp_path, monkeypatch, incremental):
    save_version(tmp_path, 1)
    before, real = sizes(tmp_path), os.write

    def write(descriptor, data):
        nonlocal room
        if not room:
            raise OSError(errno.ENOSPC, "No space left on device")
        room -= (count := real(descriptor, data[:room]))
        return count

    monkeypatch.setattr(os, "write", write)
    for room in range(0, 1000 if incremental else 3500, 97):  # noqa: B007
        with pytest.raises(OSError, match=f"No space left.*{tmp_path.name}"):
            save_version(tmp_path, 2, incremental)
        assert (sizes(tmp_path), whole_version(tmp_path)) == (before, 1)


@posix
def test_a_write_that_the_kernel_cuts_short(tmp_path):
    import resource

    save_version(tmp_path, 1)
    if not (child := os.fork()):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
            save_version(tmp_path, 2)
        except OSError as error:
            os._exit(error.errno)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == errno.EFBIG
    assert whole_version(tmp_path) == 1
    assert is_tidy(tmp_path)


@posix
def test_fifty_kills_during_saves(tmp_path, monkeypatch):
    monkeypatch.undo()  # With real syncs.
    monkeypatch.setattr(memory, "CHUNK_BYTES", 32768)
    rng, rows, interrupted = random.Random(0), 4000, 0
    save_version(tmp_path, 0, rows=rows)
    number = 0
    for _ in range(50):
        progress, report = os.pipe()
        if not (child := os.fork()):
            try:
                intercept(monkeypatch, lambda name, *_, w=os.write, r=report: w(r, b".") and None)
                for next_number in itertools.count(number + 1):
                    save_version(tmp_path, next_number, next_number % 3 > 0, rows)
            finally:
                os._exit(1)
        os.close(report)
        try:
            for _ in range(rng.randrange(1, 45)):
                os.read(progress, 1)
            time.sleep(rng.random() / 2000)
        finally:
            os.kill(child, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        os.close(progress)
        interrupted += not is_tidy(tmp_path)
        before, number = number, whole_version(tmp_path, rows)
        assert number >= before
    assert number > 0
    assert interrupted > 0
    save_version(tmp_path, 0, rows=rows)
    assert is_tidy(tmp_path)


def test_any_flipped_byte_or_truncation_names_the_file(tmp_path):
    for number in (0, 1):
        save_version(tmp_path, number, incremental=True, rows=10)
    model = version(7, rows=10)
    assert len(sizes(tmp_path)) == 3
    for path in list(tmp_path.iterdir()):
        good = path.read_bytes()
        flips = (good[:i] + bytes([b ^ 1 << i % 8]) + good[i + 1 :] for i, b in enumerate(good))
        cuts = (good[:size] for size in range(len(good)))
        with path.open("r+b", buffering=0) as file:
            for bad in itertools.chain(flips, cuts, [good + b" "]):
                file.seek(0)
                file.write(bad)
                file.truncate()
                with pytest.raises(ValueError, match=path.name):
                    rm.load(tmp_path, model)
        path.unlink()
        with pytest.raises(FileNotFoundError, match=path.name):
            rm.load(tmp_path, model)
        path.write_bytes(good)
    assert frozen(model) == frozen(version(7, rows=10))


@pytest.mark.parametrize("pattern", ["manifest.json", "data-*"])
def test_an_increment_is_not_built_on_damage(tmp_path, pattern):
    save_version(tmp_path, 0)
    [path] = tmp_path.glob(pattern)
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.warns(UserWarning, match=f"saving in full.*{path.name}"):
        save_version(tmp_path, 1, incremental=True)
    assert whole_version(tmp_path) == 1
    assert is_tidy(tmp_path)


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json", "model.safetensors"])
def test_a_folder_that_is_not_a_checkpoint_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(FileExistsError, match=f"not a checkpoint.*{name}"):
        save_version(tmp_path, 0)
    with pytest.raises(FileExistsError, match="is a file"):
        save_version(tmp_path / name, 0)
    assert sizes(tmp_path) == {name: 2}


def test_leftovers_go_and_other_files_stay(tmp_path):
    for leftover in (f"data-{'a' * 16}.safetensors", f"manifest-{'b' * 16}.tmp"):
        (tmp_path / leftover).write_text("half")
    with pytest.raises(FileNotFoundError, match="not a checkpoint"):
        whole_version(tmp_path)
    save_version(tmp_path, 0)
    assert is_tidy(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    save_version(tmp_path, 1)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_newer_version_is_neither_loaded_nor_replaced(tmp_path):
    save_version(tmp_path, 0)
    write_manifest(tmp_path, read_manifest(tmp_path) | {"version": 2})
    before = sizes(tmp_path)
    for action in (rm.load, rm.save):
        with pytest.raises(ValueError, match="format version 2"):
            action(tmp_path, version(0))
    assert sizes(tmp_path) == before


@pytest.mark.parametrize("way", ["../{name}", "{outside}/{name}", "link"])
def test_entries_cannot_point_outside_the_folder(tmp_path, way):
    folder = tmp_path / "checkpoint"
    save_version(folder, 0)
    document = read_manifest(folder)
    [(name, file)] = document["files"].items()
    (folder / name).rename(tmp_path / name)
    if way == "link":
        (folder / name).symlink_to(tmp_path / name)
    else:
        document["files"] = {(target := way.format(name=name, outside=tmp_path)): file}
        document["tensors"]["model/weight"]["parts"][0]["file"] = target
        write_manifest(folder, document)
    with pytest.raises(ValueError, match=r"inside the folder|is a link"):
        whole_version(folder)
    assert (tmp_path / name).exists()


@pytest.mark.parametrize(
    "edit",
    [
        lambda d: d["tensors"]["model/weight"].update(parts=[]),
        lambda d: d["tensors"]["model/weight"].update(dtype="I32"),
        lambda d: d["tensors"]["model/weight"].update(shape=[100, 10**12]),
        lambda d: d["tensors"]["model/weight"]["parts"][0].update(patches=list(d["files"])),
        lambda d: d["model"].update(weight={"$tensor": "model/other"}),
        lambda d: d.update(extra={"$code": "1"}),
        lambda d: d.pop("model"),
        lambda d: d.pop("files"),
    ],
)
def test_a_manifest_that_another_program_got_wrong(tmp_path, edit):
    save_version(tmp_path, 0)
    document = read_manifest(tmp_path)
    edit(document)
    write_manifest(tmp_path, document)
    with pytest.raises(ValueError, match=tmp_path.name):
        rm.load(tmp_path, model := table(100))
    assert frozen(model) == frozen(table(100))


def test_a_save_between_reading_the_manifest_and_opening_its_files(tmp_path, monkeypatch):
    save_version(tmp_path, 0)
    real = reader.Reader._open_files

    def late(self):
        monkeypatch.undo()
        save_version(tmp_path, 1)
        real(self)

    monkeypatch.setattr(reader.Reader, "_open_files", late)
    assert whole_version(tmp_path) == 1


@posix
def test_two_savers_take_turns_while_a_loader_reads(tmp_path):
    def saves(first):
        for number in range(first, first + 8):
            save_version(tmp_path, number, incremental=number % 2)
            finished.append(number)

    save_version(tmp_path, 0)
    finished = []
    threads = [threading.Thread(target=saves, args=(first,)) for first in (10, 20)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        whole_version(tmp_path)
    assert len(finished) == 16
    assert whole_version(tmp_path) in (17, 27)
    assert is_tidy(tmp_path)
