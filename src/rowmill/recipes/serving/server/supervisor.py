"""Worker processes, each of which is replaced when it dies or stalls.

uvicorn's supervisor waits for a silent worker's reply, and meanwhile neither notices a death nor
obeys a signal. This one never waits for longer than a tick.
"""

import ctypes
import logging
import multiprocessing
import signal
import threading
import time
from collections.abc import Callable

log = logging.getLogger("rowmill.serve")

_TICK_SECONDS = 0.1
# A worker is killed after this much silence. Importing torch must fit into the first.
_STALL_SECONDS, _STALL_SECONDS_AT_STOP = 120, 5
_RESTART_SECONDS = 1  # at least, between two starts of a worker that keeps failing
_CONTEXT = multiprocessing.get_context("spawn")


class _Worker:
    def __init__(self, work: Callable[[], None]) -> None:
        # The supervisor counts ticks, not time, so that pausing the machine stalls nobody.
        self._silent_ticks = _CONTEXT.RawValue(ctypes.c_int, 0)
        self.process = _CONTEXT.Process(target=_run, args=(work, self._silent_ticks))
        self.process.start()
        self.started = time.monotonic()

    def tick(self, stall_seconds: float) -> bool:
        """Kill the process if it has been silent for too long, and return whether it is alive."""
        self._silent_ticks.value += 1
        if self._silent_ticks.value * _TICK_SECONDS > stall_seconds:
            self.process.kill()
        return self.process.is_alive()


class Supervisor:
    """Runs `work` in several processes.

    Args:
        work: What each process does. It must be picklable, and return soon after SIGTERM.
        on_death: Is given the process id of each worker that is replaced.
    """

    def __init__(self, work: Callable[[], None], on_death: Callable[[int], None]) -> None:
        self._work, self._on_death = work, on_death
        self._workers: list[_Worker] = []
        self.should_stop = False  # A signal's handler may set this.

    def run(self, count: int) -> None:
        """Keep `count` workers alive until `should_stop` is set. Call `stop` afterwards."""
        for _ in range(count):
            self._workers.append(_Worker(self._work))
        while not self.should_stop:
            for number, worker in enumerate(self._workers):
                is_young = time.monotonic() - worker.started < _RESTART_SECONDS
                if worker.tick(_STALL_SECONDS) or is_young or self.should_stop:
                    continue
                pid, status = worker.process.pid or 0, worker.process.exitcode
                log.warning("worker %d ended with status %s; starting another", pid, status)
                self._on_death(pid)
                self._workers[number] = _Worker(self._work)
            time.sleep(_TICK_SECONDS)

    def stop(self, seconds: float) -> None:
        """Send SIGTERM to the workers, and kill those that stall or outlast `seconds`."""
        deadline, alive = time.monotonic() + seconds, self._workers
        for worker in alive:
            worker.process.terminate()
        while alive and time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS)
            alive = [worker for worker in alive if worker.tick(_STALL_SECONDS_AT_STOP)]
        for worker in alive:
            worker.process.kill()
            worker.process.join()


def _run(work: Callable[[], None], silent_ticks: ctypes.c_int) -> None:
    def send_heartbeats() -> None:
        parent = multiprocessing.parent_process()
        while parent and parent.is_alive():
            silent_ticks.value = 0
            time.sleep(_TICK_SECONDS)
        signal.raise_signal(signal.SIGTERM)  # A killed parent must not leave its workers behind.

    threading.Thread(target=send_heartbeats, name="rowmill-heartbeat", daemon=True).start()
    work()
