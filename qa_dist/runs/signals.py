"""The signals that stop a trainer, and the exit statuses that it reports."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

STOP_SIGNALS = (signal.SIGUSR2, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class ExitStatus(IntEnum):
    FINISHED = 0
    FAILED = 1  # deterministic, so not retried
    BAD_INPUT = 2
    CRASHED = 70  # retryable
    OUT_OF_MEMORY = 71  # on the GPU; retryable if the run was sharing it
    PAUSED = 75  # checkpointed at a time limit; should be restarted
    STOPPED = 76  # checkpointed on any other stop signal


class Interrupted(Exception):
    """Raised on all ranks together, when any of them was asked to stop."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


@contextmanager
def defer_signals() -> Iterator[None]:
    """Block STOP_SIGNALS, so that a child started here cannot die before it sets its handlers."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


class StopRequest:
    """Turns signals into a flag. Saving is collective, so it cannot happen inside a handler."""

    def __init__(self, parent_pid: int | None = None) -> None:
        self._signal = 0
        self._parent_pid = parent_pid
        self.poll_count = 0  # it stops rising if the process hangs
        for signal_number in STOP_SIGNALS:
            if signal_number == signal.SIGHUP and signal.getsignal(signal_number) == signal.SIG_IGN:
                continue  # started under nohup
            signal.signal(signal_number, self._handle_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def _handle_signal(self, signal_number: int, _: object) -> None:
        # SIGUSR2 requests a requeue. The other signals take priority: they may mean cancellation.
        if self._signal in (0, signal.SIGUSR2):
            self._signal = signal_number

    @property
    def signal(self) -> int:
        """Return the signal received, or 0. Being orphaned counts as SIGTERM."""
        self.poll_count += 1
        is_orphaned = self._parent_pid is not None and os.getppid() != self._parent_pid
        return int(signal.SIGTERM) if is_orphaned else self._signal
