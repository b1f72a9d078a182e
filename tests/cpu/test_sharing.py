import json
import os
import subprocess
import sys
import tempfile
import threading

import pytest
import torch

from rowmill.cpu import fork, sharing
from rowmill.cpu.claims import claim_cores
from rowmill.cpu.plan import CORES_TAKEN, make_plan
from rowmill.cpu.settings import Settings
from tests.cpu.machines import GNU, linux_only, server

pytestmark = linux_only
needs_threads = pytest.mark.skipif(
    not fork.gnu_runtime() or sharing._machine().threads < 2, reason="needs GNU's OpenMP and cores"
)

# It runs in a process of its own, because `torch.set_num_threads` cannot be undone.
COUNTS = """
import json, tempfile, torch
from rowmill import recipes
from rowmill.recipes.monitor import Monitor

class Counter(Monitor):
    def advance(self, rows, done):
        self.threads = torch.get_num_threads()

def during_and_after():
    rows = {"shop": list("abcd") * 25, "label": [0, 1] * 50}
    with tempfile.TemporaryDirectory() as out:
        recipes.train(rows, out=out, label="label", epochs=1, monitor=(counter := Counter()))
    return [counter.threads, torch.get_num_threads()]

default, unasked = torch.get_num_threads(), during_and_after()
torch.set_num_threads(default)
print(json.dumps([default, unasked, during_and_after()]))
"""


@needs_threads
def test_small_steps_use_one_thread_unless_the_user_has_chosen():
    environ = {k: v for k, v in os.environ.items() if not k.endswith("_NUM_THREADS")}
    printed = subprocess.check_output([sys.executable, "-c", COUNTS], env=environ)
    default, unasked, asked = json.loads(printed)
    assert unasked == [1, default]
    assert asked == [default, default] or not torch.backends.mkl.is_available()


@needs_threads
def test_a_sleeping_team_lasts_while_threads_queue(monkeypatch):
    teams = []
    dismiss = fork.dismiss_team

    def queue_lengths(_):
        before = set(os.listdir("/proc/self/task"))
        for length in (0.0, 1.0, 0.3, 0.0, 1.0):
            yield length
            teams.append((bool(set(os.listdir("/proc/self/task")) - before), len(dismissals)))

    dismissals = []
    monkeypatch.setattr(sharing, "_queue_lengths", queue_lengths)
    monkeypatch.setattr(sharing, "_CALM_SECONDS", 0.0)
    monkeypatch.setattr(fork, "dismiss_team", lambda runtime: dismissals.append(dismiss(runtime)))
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    threads, count = threading.enumerate(), torch.get_num_threads()
    with sharing.sharing_cores():
        pass
    assert teams[:3] == [(False, 0), (True, 0), (True, 0)]
    assert teams[4] == (True, 1)
    assert len(dismissals) == 2
    assert (threading.enumerate(), torch.get_num_threads()) == (threads, count)


def test_the_users_wait_policy_is_left_alone(monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "ACTIVE")
    threads = threading.enumerate()
    with sharing.sharing_cores():
        assert threading.enumerate() == threads


def test_two_launchers_never_pin_to_one_core(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    first, too_many, last = (
        make_plan(server([3]), GNU, {}, Settings(threads=threads, pin=True), claim=claim_cores)
        for threads in (2, 2, 1)
    )
    assert (first.instances[0].cpus, last.instances[0].cpus) == ((0, 1, 3, 4), (2, 5))
    assert not too_many.instances[0].pinned
    assert too_many.notes == (CORES_TAKEN,)
