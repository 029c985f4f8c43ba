"""Ask the schedulers about a sweep's jobs, and record those that have ended."""

from contextlib import suppress
from functools import cache, partial

from qa_dist.errors import RunError
from qa_dist.jobs.schedulers import create_scheduler
from qa_dist.sweep import job_records
from qa_dist.sweep.job_records import JobStatus, JobSubmission
from qa_dist.sweep.manifest import SweepManifest
from qa_dist.sweep.run import Run, read_runs
from qa_dist.sweep.sweep_directory import SweepDirectory


class QueueSnapshot:
    def __init__(self, sweep: SweepDirectory) -> None:
        self._sweep = sweep
        self._get_scheduler = cache(partial(create_scheduler, sweep=sweep))
        self._statuses: dict[tuple[str, int], JobStatus] = {}

    def get_job_status(self, submission: JobSubmission, job_index: int) -> JobStatus:
        if (key := (submission.token, job_index)) not in self._statuses:
            scheduler = self._get_scheduler(submission.scheduler)
            status = self._statuses[key] = scheduler.get_job_status(submission, job_index)
            if not status.is_active:
                job_records.record_job_end(self._sweep, submission, job_index, status)
        return self._statuses[key]


def poll_runs(sweep: SweepDirectory, manifest: SweepManifest | None = None) -> list[Run]:
    """Read the runs against one snapshot of each scheduler's queue."""
    return read_runs(sweep, manifest, QueueSnapshot(sweep).get_job_status)


def record_job_ends(sweep: SweepDirectory) -> None:
    """Bring the sweep's files up to date with the queue, if its scheduler can be asked here."""
    with suppress(RunError):
        poll_runs(sweep)


def has_active_jobs(sweep: SweepDirectory) -> bool:
    """Return whether any job is in the queue and has not recorded its end."""
    snapshot = QueueSnapshot(sweep)
    return any(
        job_records.read_job_status(sweep, submission, job_index).is_active
        and snapshot.get_job_status(submission, job_index).is_active
        for submission in job_records.list_submissions(sweep)
        for job_index in reversed(range(len(submission.jobs)))  # the last ones end last
    )
