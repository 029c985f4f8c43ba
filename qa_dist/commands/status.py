"""qa-dist status: each run's state and progress."""

from argparse import Namespace
from collections import Counter
from datetime import timedelta

from qa_dist.jobs.queue_snapshot import poll_runs
from qa_dist.results.text_tables import format_text_table
from qa_dist.sweep.run import Run
from qa_dist.sweep.states import STATES
from qa_dist.sweep.sweep_directory import SweepDirectory

_HEADER = ["run", "state", "progress", "left", "best F1", "job", "restarts", "cause"]


def run_command(options: Namespace) -> int:
    runs = poll_runs(SweepDirectory.open(options.sweep_dir))
    print(format_status_table(runs), format_state_counts(runs), sep="\n")
    return 1 if any(run.state == "failed" for run in runs) else 0


def format_status_table(runs: list[Run]) -> str:
    return format_text_table(_HEADER, list(map(_format_row, runs)), right_columns=range(2, 7))


def format_state_counts(runs: list[Run]) -> str:
    counts = Counter(run.state for run in runs)
    return ", ".join(f"{counts[state]} {state}" for state in STATES if counts[state])


def _format_row(run: Run) -> list[str]:
    total_steps = best_f1 = seconds_left = None
    if run.result:
        total_steps = run.result.steps
        best_f1 = run.result.f1
    elif run.progress:
        total_steps = run.progress.total_steps
        best_f1 = run.progress.best_f1
        seconds_left = run.progress.seconds_left if run.state == "running" else None
    return [
        run.label,
        f"{run.state} (stale)" if run.is_stale else run.state,
        f"{run.step}/{total_steps}" if total_steps else "",
        "" if seconds_left is None else str(timedelta(seconds=seconds_left)),
        "" if best_f1 is None else f"{best_f1:.2f}",
        run.job_id,
        str(run.restart_count),
        run.cause,
    ]
