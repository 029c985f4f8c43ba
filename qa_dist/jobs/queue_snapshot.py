"""Read a sweep's runs against one snapshot of each scheduler's queue."""

from functools import cache, partial

from qa_dist.config.code import hash_training_code
from qa_dist.jobs.schedulers import create_scheduler
from qa_dist.jobs.snapshot import is_running_from_snapshot
from qa_dist.sweep.job_records import JobSubmission
from qa_dist.sweep.manifest import SweepManifest
from qa_dist.sweep.run import Run, read_manifest_runs
from qa_dist.sweep.states import JobStatus
from qa_dist.sweep.sweep_directory import SweepDirectory


def read_runs(sweep: SweepDirectory, manifest: SweepManifest | None = None) -> list[Run]:
    """By default, those of the grid as last submitted."""
    manifest = manifest or sweep.read_manifest()
    # A job runs an old copy of the code, so it judges staleness by the latest launch's.
    if not is_running_from_snapshot():
        manifest = manifest.model_copy(update={"code": hash_training_code()})
    get_scheduler = cache(partial(create_scheduler, sweep=sweep))

    statuses: dict[tuple[str, int], JobStatus] = {}

    def get_job_status(submission: JobSubmission, job_index: int) -> JobStatus:
        if (key := (submission.token, job_index)) not in statuses:
            scheduler = get_scheduler(submission.scheduler)
            statuses[key] = scheduler.get_job_status(submission, job_index)
        return statuses[key]

    return read_manifest_runs(sweep, manifest, get_job_status)
