"""qa-dist logs: the end of each rank's log and, for an unfinished run, of its job's."""

from argparse import Namespace
from pathlib import Path

from qa_dist.jobs.schedulers import create_scheduler
from qa_dist.sweep.run import filter_runs_by_pattern, read_runs
from qa_dist.sweep.sweep_directory import SweepDirectory


def run_command(options: Namespace) -> None:
    sweep = SweepDirectory.open(options.sweep_dir)
    for run in filter_runs_by_pattern(read_runs(sweep), options.pattern):
        log_files = sorted(run.directory.logs_directory.glob("*.log"))
        if run.submission and not run.result:
            scheduler = create_scheduler(run.submission.scheduler, sweep)
            log_files.append(scheduler.get_job_log(run.submission, run.job_index))
        logs = {path: _read_log_lines(path) for path in log_files if path.exists()}
        for path, lines in logs.items():
            if lines:
                print(f"==> {run.label}: {path}", *lines[-options.lines :], "", sep="\n")
        if not any(logs.values()):
            print(f"==> {run.label}: nothing logged yet")


def _read_log_lines(path: Path) -> list[str]:
    """Return a log's lines except submitit's, which report success for any supervisor's exit."""
    lines = path.read_text(errors="replace").splitlines()
    return [line for line in lines if not line.startswith("submitit INFO")]
