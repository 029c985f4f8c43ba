"""End a rank that has hung, as on a GPU fault, so that it does not hold its allocation."""

import faulthandler
import threading
import time

from qa_dist.runs.signals import ExitStatus, StopRequest
from qa_dist.training.exits import exit_process

TIMEOUT_SECONDS = 30 * 60


def start_watchdog(stop: StopRequest) -> None:
    """Exit as after a crash if `stop` is not polled for TIMEOUT_SECONDS.

    A rank polls it whenever it reads the loss, and at every batch of an evaluation.
    """
    threading.Thread(target=_watch_polls, args=[stop], daemon=True).start()


def _watch_polls(stop: StopRequest) -> None:
    poll_count = stop.poll_count
    idle_seconds = 0  # counted, not read from a clock, because a job may be suspended
    while idle_seconds < TIMEOUT_SECONDS:
        time.sleep(1)
        idle_seconds = idle_seconds + 1 if stop.poll_count == poll_count else 0
        poll_count = stop.poll_count
    faulthandler.dump_traceback()
    exit_process(ExitStatus.CRASHED, f"the rank hung: no progress for {TIMEOUT_SECONDS} s")
