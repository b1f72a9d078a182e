"""Under a torch that lacks private names or its C interface, training gives the same results."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from rowmill.kernels.jit import checks
from rowmill.ops import internals

# Each trial is a forked child, which loads the engine afresh and need not import torch again.
PROGRAM = """
import ctypes, os, pkgutil, sys, traceback, torch

def train():
    import rowmill as rm

    torch.manual_seed(0)
    tables = rm.Tables({"a": rm.Table(9, 4), "b": rm.Table(9, 4, keys=rm.Keys(seed=0))})
    head = torch.nn.Sequential(rm.EmbeddingBag(9, 8, sparse=True), torch.nn.Linear(8, 8))
    model = torch.nn.ModuleList([tables, rm.fuse(head)])
    optimizer = rm.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0.5, decay="exact")
    for step in range(5):
        ids = torch.tensor([[step, 1], [2, step]])
        (tables(ids) - head(ids)).square().sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=step % 2 == 0)
    with torch.no_grad():
        results = [head(ids), head(ids), head(ids), *model.parameters()]
    return " ".join(str(x) for result in results for x in result.flatten().tolist())

def hide(names):
    resolve, symbol = pkgutil.resolve_name, ctypes.CDLL.__getitem__
    pkgutil.resolve_name = lambda name: resolve("torch:absent" if name in names else name)
    if "C" in names:
        ctypes.CDLL.__getitem__ = lambda self, name: symbol(self, name.replace("torch_", "absent"))

for names in sys.argv[1:]:
    if os.fork() == 0:
        try:
            hide(names.split())
            print(train(), flush=True)
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.wait()
"""
NAMES = set(re.findall(r'"(torch[\w.]*:[\w.]+)"', Path(internals.__file__).read_text()))
# These are the fallbacks of others, or have none.
KEPT = ("DisableTorchFunction", "peek_interpreter_stack", "_current_autograd_node", "data.__set__")
KEPT += ("tree_leaves", "tree_map_only", "_swap_tensor_impl", "StorageBase.__getitem__")


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_training_gives_the_same_results():
    missing = [name for name in NAMES if not name.endswith(KEPT)]
    # Without these two, the kernels and the deferred gradient are not used at all.
    basic = ("_len_torch_dispatch_stack", "_make_wrapper_subclass")
    trials = ["", "C", " ".join(missing), " ".join(n for n in missing if not n.endswith(basic))]
    done = subprocess.run([sys.executable, "-c", PROGRAM, *trials], capture_output=True, text=True)
    expected, *results = [list(map(float, line.split())) for line in done.stdout.splitlines()]
    assert results == [pytest.approx(expected, abs=2e-5)] * 3, done.stderr


def test_a_name_without_a_fallback_fails_only_when_it_is_used():
    absent = internals._find("torch._C:_absent")
    with pytest.raises(RuntimeError, match=r"needs torch\._C\._absent, which torch"):
        absent()


def test_native_checks_never_hold_without_torchs_c_interface(monkeypatch):
    monkeypatch.setattr(checks, "can_read_tensors", lambda: False)
    holds = checks.Checks([(checks.Probe.LENGTH, [], None)], None).holds
    assert not any(holds() for _ in range(3))
