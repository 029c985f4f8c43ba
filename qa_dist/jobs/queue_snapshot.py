"""Read a sweep's runs against one snapshot of each scheduler's queue."""

import os
from contextlib import suppress
from functools import cache, partial

from qa_dist.errors import RunError
from qa_dist.jobs.schedulers import create_scheduler
from qa_dist.sweep.job_records import JobEnd, JobStatus, JobSubmission, get_job_end_file
from qa_dist.sweep.manifest import SweepManifest
from qa_dist.sweep.run import Run, read_runs
from qa_dist.sweep.sweep_directory import SweepDirectory

_ACTIVE_PHASES = "pending", "running", "stopping"


def poll_runs(sweep: SweepDirectory, manifest: SweepManifest | None = None) -> list[Run]:
    """Read the runs with their jobs' current states, and record the jobs that have ended."""
    get_scheduler = cache(partial(create_scheduler, sweep=sweep))
    statuses: dict[tuple[str, int], JobStatus] = {}

    def get_job_status(submission: JobSubmission, job_index: int) -> JobStatus:
        if (key := (submission.token, job_index)) not in statuses:
            scheduler = get_scheduler(submission.scheduler)
            statuses[key] = scheduler.get_job_status(submission, job_index)
            record_job_status(sweep, submission, job_index, statuses[key])
        return statuses[key]

    return read_runs(sweep, manifest, get_job_status)


def record_job_ends(sweep: SweepDirectory) -> None:
    """Bring the sweep's files up to date with the queue, if its scheduler can be asked here."""
    with suppress(RunError):
        poll_runs(sweep)


def record_job_status(
    sweep: SweepDirectory, submission: JobSubmission, job_index: int, status: JobStatus
) -> None:
    path = get_job_end_file(sweep, submission, job_index)
    if not os.access(path.parent, os.W_OK):  # the sweep is another user's, or is archived
        return
    if status.phase in _ACTIVE_PHASES:  # it may have been requeued by hand
        path.unlink(missing_ok=True)
    elif JobEnd.read_if_valid(path) != (end := JobEnd(status=status)):
        end.write(path)
