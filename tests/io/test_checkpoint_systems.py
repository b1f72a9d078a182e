"""What other systems do, played by stand-ins: macOS, network file systems and larger pages."""

import errno
import mmap
import os
import stat
import sys
from types import SimpleNamespace

import pytest
import torch

import rowmill as rm
from rowmill.io import disk
from tests.io.support import frozen, mapped_share, sizes, table

fcntl = pytest.importorskip("fcntl")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def is_folder(descriptor):
    return stat.S_ISDIR(os.fstat(descriptor).st_mode)


def fail(number):
    raise OSError(number, os.strerror(number))


def save_both(folder):
    rm.save(folder / "run", table(seed=1))
    rm.write_vectors(folder / "words.vec", ["a"], torch.ones(1, 2))
    rm.load(folder / "run", loaded := table())
    assert frozen(loaded) == frozen(table(seed=1))
    assert (folder / "words.vec").read_text().startswith("1 2\na 1")


@pytest.fixture
def as_macos(monkeypatch):
    def install(full_sync):
        monkeypatch.setattr(disk, "sys", SimpleNamespace(platform="darwin"))
        monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        monkeypatch.setattr(fcntl, "fcntl", full_sync)

    return install


def test_on_macos_every_sync_also_empties_the_drives_cache(tmp_path, monkeypatch, as_macos):
    plain, full = [], []
    monkeypatch.setattr(os, "fsync", lambda descriptor: plain.append((is_folder(descriptor), 51)))
    as_macos(lambda descriptor, command: full.append((is_folder(descriptor), command)))
    save_both(tmp_path)
    assert full == plain
    assert full.count((False, 51)) == 3  # the data, the manifest and the vectors


def test_on_macos_a_volume_may_lack_the_full_sync_but_not_fail_it(tmp_path, as_macos):
    as_macos(lambda *_: fail(errno.ENOTSUP))
    save_both(tmp_path)
    as_macos(lambda *_: fail(errno.EIO))
    with pytest.raises(OSError, match="Input/output"):
        save_both(tmp_path)


@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOTSUP])
def test_a_folder_may_lack_a_sync_but_a_file_may_not(tmp_path, monkeypatch, number):
    monkeypatch.setattr(os, "fsync", lambda descriptor: is_folder(descriptor) and fail(number))
    save_both(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda descriptor: fail(number))
    with pytest.raises(OSError, match=os.strerror(number)):
        save_both(tmp_path)


def stacked(seed):
    torch.manual_seed(seed)
    return rm.Tables({name: rm.Table(70_001 + n, 7) for n, name in enumerate("abc")})


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("page", [1 << 12, 1 << 14, 1 << 16])
def test_a_stack_in_two_files_is_mapped_on_pages_of_any_size(tmp_path, monkeypatch, page):
    rm.save(tmp_path, saved := stacked(0))
    torch.nn.init.normal_(saved.weight("b"))
    rm.save(tmp_path, saved, incremental=True)
    assert len(sizes(tmp_path)) == 3
    with monkeypatch.context() as patch:
        patch.setattr(mmap, "PAGESIZE", max(page, mmap.PAGESIZE))
        rm.load(tmp_path, served := stacked(1), mmap=True)
    assert frozen(served) == frozen(saved)
    assert mapped_share(*served.parameters(), tmp_path) > 0.95


def test_tensors_that_are_mapped_alone_are_not_padded_to_a_page(tmp_path):
    model = torch.nn.Sequential(*(table(2100, 8) for _ in range(4)))
    rm.save(tmp_path, model)
    assert max(sizes(tmp_path).values()) < 4 * model[0].weight.nbytes + 1000
