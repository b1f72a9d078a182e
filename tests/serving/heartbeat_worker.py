"""A worker that starts quickly, because it imports nothing."""

import os
import time


def leave_mark_and_wait(folder):
    (folder / str(os.getpid())).touch()
    time.sleep(600)
