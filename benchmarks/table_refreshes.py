"""The total time that a sweep spends on its tables, as its runs end one after the other."""

import tempfile
from pathlib import Path

from benchmarks.common import time_call
from benchmarks.tables import print_header, print_row
from fixtures.simulated import simulate_sweep
from qa_dist.config.site import Site
from qa_dist.control.reconcile import select_refreshing_runs
from qa_dist.results.leaderboard import refresh_leaderboard
from qa_dist.sweep.sweep_directory import SweepDirectory

SEED_COUNT = 5


def benchmark_table_refreshes() -> None:
    print_header("runs", "refreshes", "seconds in total", "ms for each run")
    for run_count in (100, 300, 1000):
        with tempfile.TemporaryDirectory() as directory:
            durations = replay_sweep(Path(directory), run_count)
        seconds = sum(durations)
        print_row(run_count, len(durations), f"{seconds:.1f}", f"{1000 * seconds / run_count:.1f}")


def replay_sweep(directory: Path, run_count: int) -> list[float]:
    """Let simulated results appear one at a time, and return the seconds of each refresh."""
    sizes = list(range(2, 2 + run_count // SEED_COUNT))
    grid_text = (
        f"base: demo\nseeds: {list(range(SEED_COUNT))}\naxes: {{model.hidden_size: {sizes}}}"
    )
    (directory / "grid.yaml").write_text(grid_text)
    sweep = SweepDirectory(directory / "sweep")
    simulate_sweep(directory / "grid.yaml", sweep.path, lambda _: 0.7, Site(), distinct_count=10)
    runs = sweep.list_run_directories()
    for run in runs:
        (run / "result.json").rename(run / "pending.json")
    refreshing_names = select_refreshing_runs([run.name for run in runs], run_count)
    durations = []
    for run in runs:
        (run / "pending.json").rename(run / "result.json")
        if run.name in refreshing_names or run == runs[-1]:
            durations.append(time_call(lambda: refresh_leaderboard(sweep))[1])
    return durations
