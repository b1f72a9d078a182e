import subprocess
import sys


def modules_after(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    return set(done.stdout.split())


def test_help_loads_no_torch():
    code = "from rowmill.cli import app\napp(['--help'], standalone_mode=False)"
    assert not modules_after(code) & {"torch", "polars", "numpy"}


def test_the_launcher_loads_no_torch():
    code = "from rowmill.cli import app\napp(['run', '--dry-run', 'true'], standalone_mode=False)"
    assert "torch" not in modules_after(code)


def test_training_changes_no_setting_and_loads_no_command_line():
    code = """
import os, torch
torch.set_num_threads(3)
torch.optim.SGD([torch.zeros(1)])  # sets a variable of torch's compiler
before = dict(os.environ), torch.get_num_threads(), torch.get_default_dtype()
import rowmill as rm
bag = rm.EmbeddingBag(5000, 16, sparse=True)
optimizer = rm.optim.AdagradW(bag.parameters())
bag(torch.arange(5000).view(-1, 2)).sum().backward()
optimizer.step()
assert (dict(os.environ), torch.get_num_threads(), torch.get_default_dtype()) == before
"""
    assert not modules_after(code) & {"polars", "typer", "matplotlib", "rowmill.cli"}
