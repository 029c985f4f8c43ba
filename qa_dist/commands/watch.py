"""The part of `qa-dist sweep` that shows the runs until they end."""

import shlex
import signal
import subprocess
import sys
import time
from collections import defaultdict
from functools import partial

from rich.console import Console
from rich.live import Live

from qa_dist.commands.status import format_state_counts, format_status_table
from qa_dist.control.advance import advance_sweep
from qa_dist.control.reconcile import Decision
from qa_dist.errors import RunError
from qa_dist.jobs.queue_snapshot import poll_runs
from qa_dist.results.formats import print_leaderboard
from qa_dist.runs.signals import StopRequest
from qa_dist.sweep.run import Run
from qa_dist.sweep.states import STATES
from qa_dist.sweep.sweep_directory import SweepDirectory


def format_command(name: str, sweep: SweepDirectory) -> str:
    return shlex.join(["qa-dist", name, str(sweep.path)])


def wait_for_sweep(
    sweep: SweepDirectory, max_poll_seconds: float, supervisor: subprocess.Popen[bytes] | None
) -> int:
    """Show and advance the sweep until it ends, and return the exit status.

    An interrupt stops `supervisor`, or detaches if there is none.
    """
    stop = StopRequest()
    is_attached = supervisor is not None  # a study that is only watched must outlive this process
    while True:
        _show_runs_until_inactive(sweep, max_poll_seconds, stop)
        if stop.signal and not supervisor:
            print(
                "\ndetached; the runs continue. Repeat the command to attach, or stop them with:\n"
                f"  {format_command('cancel', sweep)}"
            )
            return 128 + stop.signal
        if supervisor:
            if stop.signal:
                print("\nsaving and stopping; repeat the command to resume", flush=True)
                supervisor.send_signal(signal.SIGTERM)
            supervisor.wait()
        advance = advance_sweep(sweep, not stop.signal, is_attached, partial(print_decision, sweep))
        supervisor = advance.supervisor
        if not (supervisor or (advance.is_active and not stop.signal)):
            break

    leaderboard = advance.leaderboard
    has_report = sweep.is_report_current
    print_leaderboard(leaderboard, "table")
    files = "leaderboard.csv, runs.csv and report.html" if has_report else "the CSV files"
    print(f"{files} are in {sweep.path}", flush=True)
    if stop.signal:
        return 128 + stop.signal
    unfinished_runs = [run for run in leaderboard.runs if run.state != "done"]
    if unfinished_runs:
        _print_failures(sweep, unfinished_runs)
    diverged = [
        item for item in leaderboard.manifest.configurations if item.have_all_trials_diverged
    ]
    for configuration in diverged:
        advice = "lower the range of train.lr"
        print(f"failed: {configuration.name}: every trial diverged; {advice}", file=sys.stderr)
    return 1 if leaderboard.is_provisional or diverged or advance.errors else 0


def print_decision(sweep: SweepDirectory, decision: Decision) -> None:
    replaced = {run.directory for run in decision.to_replace}
    kept = [run for run in decision.runs if run.directory not in replaced]
    finished_count = sum(run.state == "done" for run in kept)
    active_count = sum(run.is_active for run in decision.runs)
    line = (
        f"{len(decision.runs)} runs in {sweep.path}: {finished_count} finished, "
        f"{active_count} under way, {len(decision.to_start)} to start"
    )
    if count := sum(
        bool(run.result) and run.directory not in replaced for run in decision.to_start
    ):
        line += f", of which {count} only answer test sets"
    print(line, flush=True)
    if count := len(decision.later_stages):
        print(f"{count} runs that started from a replaced one are trained again after it")
    if stale_count := sum(run.is_stale for run in kept):
        print(f"{stale_count} results are stale, made by other code; --rerun stale repeats them")


def _show_runs_until_inactive(
    sweep: SweepDirectory, max_poll_seconds: float, stop: StopRequest
) -> None:
    """Show a live table on a terminal, and otherwise a line for each change of state."""
    console = Console(markup=False, highlight=False)
    started_at = time.monotonic()
    previous_states: dict[str, str] = {}
    with Live(console=console, transient=True, auto_refresh=False) as live:
        while not stop.signal:
            try:
                runs = poll_runs(sweep)
            except RunError as error:  # the scheduler may only be busy
                print(f"warning: {error}", file=sys.stderr)
            else:
                if console.is_terminal:
                    live.update(_format_screen(runs, console), refresh=True)
                else:
                    _print_state_changes(runs, previous_states)
                    previous_states = {run.label: run.state for run in runs}
                if not any(run.is_active for run in runs):
                    return
            now = time.monotonic()
            next_poll = now + min(max_poll_seconds, 0.5 + (now - started_at) / 30)
            while time.monotonic() < next_poll and not stop.signal:
                time.sleep(0.1)


def _format_screen(runs: list[Run], console: Console) -> str:
    """Format as many runs as fit on the screen, the active ones first."""
    ordered_runs = sorted(runs, key=lambda run: (run.state != "running", STATES.index(run.state)))
    table = format_status_table(ordered_runs[: max(console.height - 4, 1)])
    lines = [line[: console.width] for line in table.split("\n")]
    return "\n".join([*lines, format_state_counts(runs)])


def _print_state_changes(runs: list[Run], previous_states: dict[str, str]) -> None:
    for run in runs:
        if previous_states.get(run.label, run.state) != run.state:
            print(f"{time.strftime('%X')}  {run.state:9} {run.label}", flush=True)


def _print_failures(sweep: SweepDirectory, runs: list[Run]) -> None:
    """Print each cause once, however many runs it ended."""
    labels_by_cause = defaultdict(list)
    for run in runs:
        labels_by_cause[run.state, run.cause].append(run.label)
    for (state, cause), labels in labels_by_cause.items():
        line = f"{state}: {labels[0]}"
        if len(labels) > 1:
            line += f" and {len(labels) - 1} more"
        if cause:
            line += f": {cause}"
        print(line, file=sys.stderr)
    advice = "repeat the sweep to try again, from the last checkpoints"
    print(f"see `{format_command('logs', sweep)} RUN`; {advice}", file=sys.stderr)
