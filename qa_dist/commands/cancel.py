"""qa-dist cancel: save and stop runs."""

from argparse import Namespace

from qa_dist.jobs.queue_snapshot import QueueSnapshot, record_job_ends
from qa_dist.jobs.schedulers import create_scheduler
from qa_dist.results.leaderboard import refresh_leaderboard
from qa_dist.sweep.job_records import list_submissions, should_schedule_run
from qa_dist.sweep.names import select_by_pattern
from qa_dist.sweep.run import list_manifest_runs
from qa_dist.sweep.sweep_directory import SweepDirectory


def run_command(options: Namespace) -> None:
    cancel_runs(SweepDirectory.open(options.sweep_dir), options.pattern)


def cancel_runs(sweep: SweepDirectory, pattern: str) -> None:
    """Mark the runs, so that their supervisors stop them, and cancel each job that has no other."""
    # The runs of an earlier grid may still be queued, and are known only by their directories.
    names = {run: [run.name] for run in sweep.list_run_directories()}
    for run in list_manifest_runs(sweep, sweep.read_manifest()):
        names[run.directory] = run.names + names.get(run.directory, [])
    selected = set(select_by_pattern(names.items(), pattern))
    if pattern == "*" and sweep.cancel_marker.parent.is_dir():
        sweep.cancel_marker.touch()  # a study may be between two rounds
    snapshot = QueueSnapshot(sweep)
    cancelled_count = 0
    for submission in list_submissions(sweep):
        for job_index, job in enumerate(submission.jobs):
            pending = {
                item
                for item in map(sweep.get_run, job)
                if should_schedule_run(sweep, submission, item)
            }
            if not pending & selected:
                continue
            status = snapshot.get_job_status(submission, job_index)
            if status.is_active or status.phase == "unsubmitted":
                for directory in sorted(pending & selected, key=names.__getitem__):
                    directory.cancel_marker.touch()
                    print(f"cancelled {names[directory][0]}")
                    cancelled_count += 1
            if status.is_active and pending <= selected and submission.job_ids:
                scheduler = create_scheduler(submission.scheduler, sweep)
                scheduler.cancel_jobs(submission, [submission.job_ids[job_index]])
    if not cancelled_count:
        print("nothing to cancel: no matching run is queued or running")
    record_job_ends(sweep)
    refresh_leaderboard(sweep)
