import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from rowmill.cpu.libraries import first_runtime, inspect_command
from rowmill.cpu.plan import make_plan
from rowmill.cpu.processes import Job
from rowmill.cpu.settings import Settings
from rowmill.cpu.topology import read_machine
from tests.cpu.machines import ROWMILL, clean_environment, linux_only, rowmill

pytestmark = linux_only
two_cores = pytest.mark.skipif(read_machine().threads < 2, reason="needs two cores")

REPORT = [sys.executable, Path(__file__).with_name("report_threads.py")]


@pytest.fixture(scope="module")
def libraries():
    return inspect_command(sys.executable, clean_environment())


@pytest.fixture
def start():
    """Start the launcher on a shell script that prints process ids, once for each instance."""
    started = []

    def call(script, instances=1):
        launcher = subprocess.Popen(
            [*ROWMILL, "run", "--instances", str(instances), "--", "sh", "-c", script],
            stdout=subprocess.PIPE,
            env=clean_environment(),
            start_new_session=True,
        )
        started.append(launcher)
        lines = [launcher.stdout.readline() for _ in range(instances)]
        return launcher, [int(pid) for line in lines for pid in line.split()]

    yield call
    for launcher in started:
        launcher.kill()
        launcher.communicate()


@two_cores
@pytest.mark.parametrize(
    ("runtime", "env"),
    [("gnu", {}), ("gnu", {"OMP_PROC_BIND": "close"}), ("intel", {})],
    ids=["gnu", "gnu-bound-by-user", "intel"],
)
def test_a_real_child_gets_the_planned_threads_and_affinity(libraries, runtime, env):
    if runtime not in (libraries.runtime.kind, *libraries.installed):
        pytest.skip(f"the {runtime} runtime is not installed")
    openmp = "intel" if runtime == "intel" else "default"
    machine = read_machine()
    plan = make_plan(machine, libraries, env, Settings(pin=None if env else True, openmp=openmp))
    (instance,) = plan.instances
    options = ["--openmp", openmp, "--wait", "sleep", *([] if env else ["--pin"])]
    done = rowmill("run", *options, "--", *REPORT, env=env)
    assert done.stderr == ""
    assert json.loads(done.stdout) == {
        "threads": machine.threads,
        "team": [list(instance.cpus), *(list(c.cpus) for c in machine.cores[1 : machine.threads])],
        "worker": list(instance.cpus),
        "blocktime": 0 if runtime == "intel" else None,
    }


@two_cores
def test_instances_get_disjoint_cores_and_only_the_first_gets_the_input():
    code = (
        "import os, sys; os.write(1, repr((os.environ['ROWMILL_INSTANCE'], sys.stdin.read(),"
        "os.sched_getaffinity(0))).encode() + b'\\n')"
    )
    done = rowmill("run", "--instances", 2, "--", sys.executable, "-c", code, input="hello")
    first, second = map(eval, sorted(done.stdout.splitlines()))
    assert (first[:2], second[:2]) == (("0", "hello"), ("1", ""))
    assert not first[2] & second[2]


def test_arguments_and_status_pass_untouched():
    arguments = ["--help", "--", "a b", "$HOME", "*", "", "--threads", "'; é"]
    script = 'printf "%s\\n" "$@"; exit 7'
    for separator in (["--"], []):
        done = rowmill("run", *separator, "sh", "-c", script, "name", *arguments)
        assert (done.returncode, done.stdout.splitlines(), done.stderr) == (7, arguments, "")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGPIPE])
def test_death_by_signal_passes_through(number):
    assert rowmill("run", "--", "sh", "-c", f"kill -{int(number)} $$").returncode == -number


def test_signals_reach_the_command_which_may_handle_them(start):
    script = "trap 'echo usr1' USR1; trap 'exit 3' TERM; sleep 60 & echo $!; wait; wait"
    launcher, pids = start(script)
    launcher.send_signal(signal.SIGUSR1)
    assert launcher.stdout.readline() == b"usr1\n"
    launcher.terminate()
    assert launcher.wait() == 3
    assert not any(map(psutil.pid_exists, pids))


@two_cores
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_no_descendant_outlives_the_launcher(start, number):
    launcher, pids = start("setsid sleep 60 & echo $$ $!; wait", instances=2)
    processes = [psutil.Process(pid) for pid in pids]
    launcher.send_signal(number)
    assert launcher.wait() == -number
    assert psutil.wait_procs(processes, timeout=20)[1] == []


@two_cores
def test_a_failing_instance_ends_the_others(start, tmp_path):
    flag = tmp_path / "fail"
    fail = f"until [ -e '{flag}' ]; do sleep 0.01; done; exit 5"
    launcher, pids = start(f'echo $$; [ "$ROWMILL_INSTANCE" = 0 ] && exec sleep 60; {fail}', 2)
    flag.touch()
    assert launcher.wait() == 5
    assert not any(map(psutil.pid_exists, pids))


def test_an_orphan_that_ignores_the_request_to_end_is_killed():
    code = "from rowmill import cli, cpu; cpu.processes.GRACE_SECONDS = 0.05; cli.main()"
    command = [sys.executable, "-c", code, "run", "sh", "-c", "trap '' TERM; sleep 600 & echo $!"]
    assert not psutil.pid_exists(int(subprocess.check_output(command, timeout=60)))


def test_in_a_terminal_the_command_reads_it_and_gets_one_interrupt():
    code = (
        "import signal as s; s.pthread_sigmask(s.SIG_BLOCK, [2]); print('read', input());"
        "s.sigwait([2]); print('again', s.sigtimedwait([2], 0.3))"
    )
    ours, theirs = os.openpty()
    command = ["setsid", "--ctty", "--wait", *ROWMILL, "run", "--", sys.executable, "-c", code]
    with subprocess.Popen(
        command,
        stdin=theirs,
        stdout=subprocess.PIPE,
        text=True,
        env=clean_environment(PYTHONUNBUFFERED="1"),
    ) as launcher:
        os.write(ours, b"typed\n")
        assert launcher.stdout.readline() == "read typed\n"
        os.write(ours, b"\x03")
        assert launcher.stdout.read() == "again None\n"
    os.close(ours)
    os.close(theirs)
    assert launcher.returncode == 0


def test_a_dry_run_starts_nothing_warns_and_loads_no_torch(tmp_path):
    command = [sys.executable, "-c", f"open({str(tmp_path / 'made')!r}, 'w')"]
    env = {"OMP_NUM_THREADS": "1", "OMP_DYNAMIC": "true", "PYTHONPROFILEIMPORTTIME": "1"}
    done = rowmill("run", "--dry-run", "--", *command, env=env)
    assert "instance 0: 1 thread(s)" in done.stdout
    assert "OMP_DYNAMIC=true does harm" in done.stderr
    assert " rowmill.cpu.plan\n" in done.stderr
    assert " torch\n" not in done.stderr
    assert not list(tmp_path.iterdir())


def test_the_runtime_is_that_of_the_commands_own_torch(libraries, tmp_path):
    script = tmp_path / "script"
    script.write_text(f"#!/usr/bin/env -S {Path(sys.executable).name} -u\n")
    env = clean_environment(PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    assert libraries.runtime.kind != "unknown"
    assert inspect_command(str(script), env).runtime == libraries.runtime
    assert inspect_command(shutil.which("true"), env).runtime.kind == "unknown"
    (tmp_path / "torch.py").touch()
    assert inspect_command(str(script), env | {"PYTHONPATH": str(tmp_path)}).runtime.path is None
    if intel := libraries.installed.get("intel"):
        assert inspect_command(str(script), env | {"LD_PRELOAD": intel}).runtime.kind == "intel"


def test_a_runtime_is_known_by_its_real_name(tmp_path):
    (tmp_path / "libgomp.so.1").symlink_to("libomp.so")
    assert first_runtime(["/lib/libseccomp.so.2", str(tmp_path / "libgomp.so.1")]).kind == "llvm"
    assert first_runtime(["/x/libgomp-a34b3233.so.1"]).kind == "gnu"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--", "no-such-program"], "'no-such-program' was not found"),
        (["--", __file__], "is not executable; put `python` before it"),
        (["--threads", 0, "--", "true"], "threads must be a whole number of at least 1"),
        (["--instances", 9999, "--", "true"], "need a core each"),
        (["--json", "--", "true"], "needs --dry-run"),
        (["--profile", __file__, "--", "true"], "is not a profile"),
    ],
)
def test_mistakes_get_one_message(main, arguments, message):
    status, out, err = main("run", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_file_that_cannot_be_started_gets_one_message(tmp_path):
    (tmp_path / "script").write_text("#!/no/such/interpreter\n")
    (tmp_path / "script").chmod(0o755)
    done = rowmill("run", "--", tmp_path / "script")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "cannot start" in done.stderr


def test_other_systems_get_a_plain_fallback_and_a_message(main, monkeypatch, libraries, tmp_path):
    monkeypatch.setattr(sys, "platform", "freebsd14")
    plan = json.loads(main("run", "--dry-run", "--json", "--", "true")[1])
    assert "only be inspected and pinned on Linux" in plan["notes"][0]
    (instance,) = plan["instances"]
    assert (instance["threads"], instance["cpus"], instance["pinned"]) == (
        os.cpu_count(),
        [],
        False,
    )
    assert main("run", "--pin", "--", "true") == (2, "", "rowmill: --pin works only on Linux\n")
    instances = make_plan(read_machine(), libraries, {}, Settings(threads=3)).instances
    with open(tmp_path / "out", "wb") as output:
        job = Job(["sh", "-c", "echo $OMP_NUM_THREADS; exit 4"], instances, os.environ, output)
        assert job.run().status == 4
    assert (tmp_path / "out").read_text() == "3\n"
