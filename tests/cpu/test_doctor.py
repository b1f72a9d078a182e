import json
import os
import sys

import pytest

from rowmill.cpu.topology import read_machine
from tests.cpu.machines import linux_only, rowmill, server


@linux_only
def test_cores_are_counted_before_torch_narrows_the_mask(tmp_path):
    (tmp_path / "kernel").write_bytes(b"12345")
    env = {"OMP_PROC_BIND": "close", "KMP_BLOCKTIME": "0", "ROWMILL_CACHE_DIR": str(tmp_path)}
    report = json.loads(rowmill("doctor", "--json", env=env).stdout)
    effects = {finding["setting"]: finding["effect"] for finding in report["findings"]}
    assert set(report["affinity"]) == os.sched_getaffinity(0)
    assert report["physical_cores"] == len(read_machine().cores)
    assert report["kernel_cache"] == {
        "folder": str(tmp_path),
        "files": 1,
        "bytes": 5,
        "writable": True,
    }
    assert os.path.exists(report["openmp"]["path"])
    if report["physical_cores"] > 1:
        assert effects["OMP_PROC_BIND=close"] == "harm"
    if report["openmp"]["kind"] == "gnu":
        assert effects["KMP_BLOCKTIME=0"] == "no effect"


def test_the_report_on_a_container(main, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr("rowmill.cli.doctor.read_machine", lambda: server(quota=2.5))
    monkeypatch.setattr("torch.get_num_threads", lambda: 8)
    monkeypatch.setenv("ROWMILL_PORTABLE", "1")
    monkeypatch.setenv("ROWMILL_CACHE_DIR", str(tmp_path / "file" / "cache"))
    status, out, _ = main("doctor")
    text = " ".join(out.split())
    assert status == 0
    assert "Physical cores 8 Sockets 2 NUMA nodes 0: CPUs 0-3,8-11; 1: CPUs 4-7,12-15" in text
    assert "Container quota 2.5 CPUs" in text
    assert "Fix: set OMP_NUM_THREADS=2" in text
    assert "ROWMILL_PORTABLE=1 does harm" in text
    assert "set ROWMILL_CACHE_DIR to a writable folder" in text


def test_other_systems_get_a_message(main, monkeypatch):
    pytest.importorskip("torch")  # before the platform is disguised
    monkeypatch.setattr(sys, "platform", "freebsd14")
    status, out, _ = main("doctor")
    assert status == 0
    assert "only be inspected and pinned on Linux" in out
    assert "Affinity" not in out
