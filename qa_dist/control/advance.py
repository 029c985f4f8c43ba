"""Advance a sweep once its jobs have ended. Every driver does that through `advance_sweep`."""

import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass

from qa_dist.control.fail_fast import abort_on_repeated_failure
from qa_dist.control.reconcile import DecisionHandler, SupervisorProcess, submit_next_round
from qa_dist.errors import InputError, RunError
from qa_dist.jobs.queue_snapshot import has_active_jobs, record_job_ends
from qa_dist.results.leaderboard import Leaderboard, refresh_leaderboard
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.storage import get_last_line
from qa_dist.sweep.job_records import JobStatus, JobSubmission, record_job_end
from qa_dist.sweep.sweep_directory import SweepDirectory


@dataclass(frozen=True)
class Advance:
    leaderboard: Leaderboard
    supervisor: SupervisorProcess  # of the next round
    errors: list[str]  # of the steps that failed, none of which keeps the others from running

    @property
    def is_active(self) -> bool:
        return any(run.is_active for run in self.leaderboard.runs)


def advance_sweep(
    sweep: SweepDirectory,
    may_submit: bool = True,
    is_attached: bool = False,
    on_decision: DecisionHandler | None = None,
) -> Advance:
    """Submit a study's next round if one is due, refresh the tables, and finish the report."""
    errors = []
    supervisor = None
    try:
        supervisor = submit_next_round(sweep, is_attached, on_decision) if may_submit else None
    except (InputError, RunError) as error:
        errors.append(f"the next round was not submitted: {error}")
    with sweep.hold_lock("finalize"):
        record_job_ends(sweep)
        advance = Advance(refresh_leaderboard(sweep), supervisor, errors)
        if not advance.is_active and not sweep.is_report_current:
            # In a subprocess, so that a failure to draw it cannot fail the job.
            command = [sys.executable, "-m", "qa_dist", "report", str(sweep.path)]
            process = subprocess.run(command, capture_output=True, text=True)
            if process.returncode:
                cause = get_last_line(process.stderr).removeprefix("error: ")
                errors.append(f"report.html could not be built: {cause}")
    for message in errors:
        print(f"error: {message}", file=sys.stderr)
    return advance


def end_job(
    sweep: SweepDirectory, submission: JobSubmission, job_index: int, may_submit: bool = True
) -> None:
    """Record the calling job's end and, if it was the sweep's last, advance the sweep."""
    record_job_end(sweep, submission, job_index, JobStatus("stopped"))
    with suppress(RunError):  # without an answer from the scheduler, this may be the last job
        if has_active_jobs(sweep):
            return
    advance_sweep(sweep, may_submit)


class RunEndHandler:
    """Follows a supervisor's runs. It builds tables in threads, so that no signal waits."""

    def __init__(self, sweep: SweepDirectory, submission: JobSubmission) -> None:
        self._sweep = sweep
        self._submission = submission
        self._threads: list[threading.Thread] = []

    def __call__(self, run: RunDirectory, has_failed: bool) -> None:
        if has_failed:
            with suppress(OSError, InputError):
                abort_on_repeated_failure(self._sweep, self._submission)
        if run.name in self._submission.refresh_after:
            self._threads.append(threading.Thread(target=self._refresh_tables, daemon=True))
            self._threads[-1].start()

    def wait_for_tables(self) -> None:
        for thread in self._threads:
            thread.join()

    def _refresh_tables(self) -> None:
        with suppress(OSError, InputError, RunError):  # the sweep's last job reports any error
            refresh_leaderboard(self._sweep)
