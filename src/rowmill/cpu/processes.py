"""Run a plan's instances: signals and exit status pass through, and no process outlives the run.

On Linux a keeper process stands between the launcher and the commands. It adopts whatever they
orphan, and it survives a `kill -9` of the launcher just long enough to kill the rest.
"""

import contextlib
import ctypes
import functools
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NoReturn

from rowmill.cpu.plan import Instance
from rowmill.cpu.quota import read_text

GRACE_SECONDS = 5.0


def _signals(names: str) -> set[int]:
    return {getattr(signal, name) for name in names.split() if hasattr(signal, name)}


_STOPPING = _signals("SIGINT SIGQUIT SIGTERM SIGHUP")
_RELAYED = _STOPPING | _signals("SIGUSR1 SIGUSR2 SIGALRM SIGWINCH")
_WATCHED = _RELAYED | _signals("SIGCHLD")
_TERMINAL = _signals("SIGINT SIGQUIT SIGWINCH")
_SI_KERNEL = 0x80
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


@dataclass
class Outcome:
    """This has the first failure's status (negative for a signal), and any signal to stop."""

    status: int = 0
    stopped_by: int | None = None


@dataclass(frozen=True)
class Job:
    """This is a command to run on some instances. With `output`, it writes there."""

    command: Sequence[str]
    instances: Sequence[Instance]
    environ: Mapping[str, str]
    output: IO[bytes] | None = None

    def run(self) -> Outcome:
        """Run the commands. The process must have one thread, or another could take a signal."""
        sys.stdout.flush()
        sys.stderr.flush()
        return _run_kept(self) if sys.platform == "linux" else _run_plain(self)

    def start(self, number: int, **options: object) -> subprocess.Popen[bytes]:
        return subprocess.Popen(  # type: ignore[call-overload]
            self.command,
            env=self.instances[number].environment(self.environ),
            stdin=subprocess.DEVNULL if number or self.output else None,
            stdout=self.output,
            stderr=self.output,
            close_fds=False,
            **options,
        )


def exit_like(status: int) -> NoReturn:
    """End this process as the command ended. A shell tells death by SIGINT from status 130."""
    if status < 0 and sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the command's core is the one to keep
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    os._exit(status if status >= 0 else 128 - status)


def _run_kept(job: Job) -> Outcome:
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
    handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        launcher = os.getpid()
        keeper = os.fork()
        if not keeper:
            _keep(job, launcher, mask)
        return _relay({keeper})
    finally:
        signal.signal(signal.SIGCHLD, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _keep(job: Job, launcher: int, mask: set[int | signal.Signals]) -> NoReturn:
    status = 2
    try:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        _prctl(_PR_SET_PDEATHSIG, signal.SIGCHLD)
        # A terminal serves only its foreground group. Without one, separate groups keep a signal
        # that is sent to the launcher's whole group from arriving twice.
        group = None if _has_terminal() else 0
        if group is not None:
            os.setpgid(0, 0)
        children = [
            job.start(
                number,
                process_group=group,
                preexec_fn=functools.partial(_enter, instance.cpus, mask),
            )
            for number, instance in enumerate(job.instances)
        ]
        status = _relay({child.pid for child in children}, launcher).status
    except Exception as error:  # This copy of the launcher must never return into its caller.
        descriptor = job.output.fileno() if job.output else 2
        os.write(descriptor, f"rowmill: cannot start {job.command[0]!r}: {error}\n".encode())
    finally:
        try:
            _end_descendants(launcher)
        finally:
            exit_like(status)


def _enter(cpus: Sequence[int], mask: set[int | signal.Signals]) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.sched_setaffinity(0, cpus)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _relay(running: set[int], launcher: int | None = None) -> Outcome:
    """Pass signals on until all have ended, one has failed by itself, or the launcher is gone."""
    outcome = Outcome()
    while running and launcher in (None, os.getppid()):
        info = signal.sigwaitinfo(_WATCHED)
        if info.si_signo != signal.SIGCHLD:
            if info.si_signo in _STOPPING:
                outcome.stopped_by = info.si_signo
            for pid in running:
                _pass_on(pid, info.si_signo, info.si_code == _SI_KERNEL)
            continue
        # The keeper reaps orphans too; the launcher leaves its other children alone.
        for pid, status in _reap(-1 if launcher else min(running)):
            if pid in running:
                running.remove(pid)
                outcome.status = outcome.status or status
        if outcome.status and outcome.stopped_by is None:
            break
    return outcome


def _pass_on(pid: int, number: int, from_kernel: bool) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        group = os.getpgid(pid)
        if number in _TERMINAL and from_kernel and group == os.getpgrp():
            return  # The terminal has sent it to the whole group.
        if number in _TERMINAL and group == pid:
            os.killpg(pid, number)
        else:
            os.kill(pid, number)


def _reap(which: int) -> list[tuple[int, int]]:
    ended = []
    with contextlib.suppress(ChildProcessError):
        while (result := os.waitpid(which, os.WNOHANG))[0]:
            ended.append((result[0], os.waitstatus_to_exitcode(result[1])))
    return ended


def _end_descendants(launcher: int) -> None:
    """Ask each child to end, then kill it. Its own children become ours, and are next."""
    deadline = time.monotonic() + GRACE_SECONDS
    asked: set[int] = set()
    beyond_reach: set[int] = set()
    while True:
        _reap(-1)
        children = _children() - beyond_reach
        if not children:
            return
        patient = time.monotonic() < deadline and os.getppid() == launcher
        for pid in children - asked if patient else children:
            try:
                os.kill(pid, signal.SIGTERM if patient else signal.SIGKILL)
            except PermissionError:  # It has become another user's.
                beyond_reach.add(pid)
        asked |= children
        signal.sigtimedwait([signal.SIGCHLD], 0.05)


def _children() -> set[int]:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return set()
    me = [str(os.getpid())]
    return {
        int(name)
        for name in os.listdir("/proc")
        if name.isdecimal()
        and read_text(Path("/proc", name, "stat")).rpartition(")")[2].split()[1:2] == me
    }


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _run_plain(job: Job) -> Outcome:
    """Run the commands on other systems, where what they have started is not ended."""
    outcome = Outcome()
    children: list[subprocess.Popen[bytes]] = []

    def relay(number: int, _: object) -> None:
        if number in _STOPPING:
            outcome.stopped_by = number
        if number not in _TERMINAL or not os.isatty(0):
            for child in children:
                child.send_signal(number)

    handlers = {number: signal.signal(number, relay) for number in _RELAYED}
    try:
        for number in range(len(job.instances)):
            children.append(job.start(number))
        while True:
            statuses = [child.poll() for child in children]
            outcome.status = outcome.status or next(filter(None, statuses), 0)
            if None not in statuses or (outcome.status and outcome.stopped_by is None):
                return outcome
            time.sleep(0.005)
    finally:
        for child in children:
            child.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(GRACE_SECONDS)
            child.kill()
        for number, handler in handlers.items():
            signal.signal(number, handler)
