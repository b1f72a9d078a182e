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
