"""Abort a launch whose first runs all fail the same way, before it spends the rest of its grid."""

from qa_dist.sweep.job_records import JobSubmission, get_abort_file
from qa_dist.sweep.run import Run, read_runs
from qa_dist.sweep.sweep_directory import SweepDirectory

MIN_FAILED_CONFIGURATIONS = 3


def abort_on_repeated_failure(sweep: SweepDirectory, submission: JobSubmission) -> None:
    if any(sweep.get_run(name).read_result() for job in submission.jobs for name in job):
        return  # without reading all runs, which each failure of a large sweep would repeat
    launched_runs = [
        run
        for run in read_runs(sweep)
        if run.submission and run.submission.launch_id == submission.launch_id
    ]
    if _find_common_failure(launched_runs):
        get_abort_file(sweep, submission).touch()


def _find_common_failure(runs: list[Run]) -> str | None:
    if any(run.step for run in runs if run.state != "failed"):
        return None
    failed_runs = [run for run in runs if run.state == "failed"]
    failed_names = {run.configuration.name for run in failed_runs}
    causes = {run.cause for run in failed_runs}
    if len(failed_names) < MIN_FAILED_CONFIGURATIONS or len(causes) > 1:
        return None
    # If the failures share one level of an axis, the other levels may work.
    if _get_shared_levels(failed_runs) != _get_shared_levels(runs):
        return None
    return causes.pop()


def _get_shared_levels(runs: list[Run]) -> set[tuple[str, str]]:
    return set.intersection(*(set(run.configuration.levels.items()) for run in runs))
