"""The disk cache, and code for other processors than this one."""

import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import rowmill as rm
from rowmill.kernels.jit import host
from rowmill.kernels.jit.launch import Kernel

STEP = """
import logging, torch, rowmill as rm
logging.basicConfig(format="%(message)s")
logging.getLogger("rowmill.kernels").setLevel(logging.DEBUG)
bag = rm.EmbeddingBag.from_pretrained(torch.ones(2, 4), freeze=False, sparse=True)
optimizer = rm.optim.AdagradW(bag.parameters(), lr=0.1, weight_decay=0.5)
bag(torch.tensor([[0]])).sum().backward()
optimizer.step()
print(f"{bag.weight[0, 0]:.4f}")
"""


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        capture_output=True,
        text=True,
        env=os.environ | environment,
        cwd=Path(__file__).parents[2],
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_a_second_process_compiles_nothing(tmp_path):
    first, second = (python("-c", STEP, ROWMILL_CACHE_DIR=str(tmp_path)) for _ in range(2))
    assert first.stdout == second.stdout == "0.8500\n"
    assert first.stderr.count("compiling") == len(list(tmp_path.iterdir())) > 0
    assert "compiling" not in second.stderr


@pytest.fixture
def build(tmp_path, monkeypatch, caplog):
    """Builds a kernel that returns a number. Gives what it returns, and whether it was compiled."""
    Kernel("nothing", lambda task: None)  # a process's first kernel also builds what runs them all
    monkeypatch.setenv("ROWMILL_CACHE_DIR", str(tmp_path / "cache"))
    caplog.set_level(logging.DEBUG, "rowmill.kernels")

    def build(number):
        caplog.clear()
        return Kernel("constant", lambda task: task.report(number))(1), bool(caplog.records)

    return build


def test_an_edited_kernel_is_compiled_afresh(build):
    assert [build(number) for number in (1, 2, 1)] == [(1, True), (2, True), (1, False)]


@pytest.mark.parametrize("damage", [lambda code: code[:-1], lambda code: b"", bytes.swapcase])
def test_a_damaged_file_is_replaced(build, damage, tmp_path):
    build(7)
    (file,) = (tmp_path / "cache").iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert [build(7), build(7)] == [(7, True), (7, False)]


def test_an_unwritable_folder_is_no_error(build, tmp_path):
    (tmp_path / "cache").write_text("a file, so that not even root can write below it")
    assert [build(7), build(7)] == [(7, True), (7, True)]


def test_nothing_is_compiled_after_precompile(caplog, monkeypatch):
    model = torch.nn.ModuleList([rm.Tables({"a": rm.Table(5, 3)}), rm.EmbeddingBag(5, 7)]).eval()
    rm.precompile(model)
    monkeypatch.setattr("rowmill.kernels.jit.compiler.build", None)
    with torch.inference_mode():
        for module in model:
            rows = module(torch.arange(5)[:, None])
            ids, offsets = torch.tensor([4, 1], dtype=torch.int32), torch.tensor([0, 1, 2]).int()
            assert torch.equal(module(ids, offsets, torch.ones(2))[:2], rows[ids])


@pytest.mark.parametrize("cpu", ["haswell", "generic"])
def test_the_kernel_tests_pass_on_code_for_a_plainer_cpu(cpu):
    if cpu == "haswell" and "avx2" not in host.target().features:
        pytest.skip("this machine cannot run AVX2")
    files = [f"tests/kernels/test_{name}.py" for name in ("steps", "floats", "quantised")]
    files.append("tests/optim/test_contract.py::test_follows_its_float64_formula")
    # Compiling takes the time. These widths have whole vectors, a remainder, and too many to hold.
    widths = "not (any_width or half_precision or short_bags) or 31 or 513 or 300-4"
    chosen = f"not (portable or past_2_to_the_31 or uneven_work) and ({widths})"
    done = python("-m", "pytest", "-q", "-k", chosen, *files, ROWMILL_CPU=cpu)
    assert " passed" in done.stdout


def test_an_unknown_cpu_is_refused(monkeypatch):
    monkeypatch.setenv("ROWMILL_CPU", "pentium")
    with pytest.raises(ValueError, match="this machine can run native"):
        host.target.__wrapped__()
