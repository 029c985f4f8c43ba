"""qa-dist cancel: save and stop runs."""

from argparse import Namespace
from collections import defaultdict

from qa_dist.jobs.queue_snapshot import poll_runs
from qa_dist.jobs.schedulers import create_scheduler
from qa_dist.results.leaderboard import refresh_leaderboard
from qa_dist.sweep.job_records import get_cancel_marker, read_assignment
from qa_dist.sweep.manifest import Configuration, SweepManifest
from qa_dist.sweep.run import filter_runs_by_pattern, list_manifest_runs
from qa_dist.sweep.sweep_directory import SweepDirectory


def run_command(options: Namespace) -> None:
    cancel_runs(SweepDirectory.open(options.sweep_dir), options.pattern)


def cancel_runs(sweep: SweepDirectory, pattern: str) -> None:
    """Supervisors stop the runs that are marked. A job that has no other run is cancelled."""
    manifest = sweep.read_manifest()
    manifest.configurations += _find_orphaned_runs(sweep, manifest)
    runs = poll_runs(sweep, manifest)
    selected = {run.directory for run in filter_runs_by_pattern(runs, pattern) if run.is_active}
    active_runs = {run.directory: run for run in runs if run.is_active}.values()
    remaining_jobs = {run.job_id for run in active_runs if run.directory not in selected}
    submissions, emptied_job_ids = {}, defaultdict(set)
    for run in active_runs:
        if run.directory in selected:
            get_cancel_marker(run.directory).touch()
            print(f"cancelled {run.label}")
            if run.submission and run.job_id and run.job_id not in remaining_jobs:
                submissions[run.submission.token] = run.submission
                emptied_job_ids[run.submission.token].add(run.job_id)
    for token, submission in submissions.items():
        scheduler = create_scheduler(submission.scheduler, sweep)
        scheduler.cancel_jobs(submission, sorted(emptied_job_ids[token]))
    if not selected:
        print("nothing to cancel: no matching run is queued or running")
    poll_runs(sweep)
    refresh_leaderboard(sweep)


def _find_orphaned_runs(sweep: SweepDirectory, manifest: SweepManifest) -> list[Configuration]:
    """A placeholder for each run of an earlier grid that may still be in the queue."""
    listed_names = {run.directory.name for run in list_manifest_runs(sweep, manifest)}
    return [
        Configuration(
            name=run.name,
            dataset="",
            dev_hash="",
            grid="",
            levels={},
            settings={},
            runs=[(run.read_config().train.seed, run.name)],
        )
        for run in sweep.list_run_directories()
        if run.name not in listed_names and read_assignment(run) and not run.is_finished
    ]
