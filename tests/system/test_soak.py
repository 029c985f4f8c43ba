"""Kill a sweep's processes at seeded random times. `make soak` sets --kills to 100."""

import random
import time
from contextlib import suppress
from subprocess import TimeoutExpired

import psutil
import pytest

from qa_dist.jobs.queue_snapshot import poll_runs
from qa_dist.storage import get_cache_root
from qa_dist.sweep.sweep_directory import SweepDirectory
from tests.helpers import (
    assert_same_run,
    find_supervisor_processes,
    find_worker_processes,
    list_runs,
    read_csv_rows,
    run_cli,
    start_cli,
    write_grid,
)

pytestmark = pytest.mark.slow

SCORE_COLUMNS = ("rank", "name", "em", "f1", "f1_std", "nll", "f1_ci_low", "p_value")
STAGING_PATTERNS = [
    "cache/encoded-v1/.*.tmp",
    "out/runs/*/checkpoints/.*.tmp",
    "out/.*.csv.tmp",
    "out/runs/*/.*.tmp",
]


def wait_for_staging_file(directory, pattern, launcher, timeout_seconds):
    deadline, existing_paths = time.monotonic() + timeout_seconds, set(directory.glob(pattern))
    while time.monotonic() < deadline and launcher.poll() is None:
        if set(directory.glob(pattern)) - existing_paths:
            return
        time.sleep(0.001)


@pytest.mark.soak
def test_results_after_many_kills_equal_an_uninterrupted_sweep(
    tiny_config_path, tmp_path, monkeypatch, request
):
    total_kills = request.config.getoption("--kills")
    rng, output_directory = random.Random(0), tmp_path / "out"
    grid = write_grid(tmp_path, tiny_config_path, "axes: {model.cell: [lstm, gru]}")
    epochs = total_kills

    def get_sweep_command(directory):
        settings = f"train.epochs={epochs}", "train.checkpoint_minutes=0.002"
        return "sweep", "--grid", grid, "--out", directory, *settings

    (tmp_path / "cache").mkdir()  # empty, so that data preparation is also interrupted
    (get_cache_root() / "code").mkdir(exist_ok=True)
    (tmp_path / "cache" / "code").symlink_to(get_cache_root() / "code")
    monkeypatch.setenv("QA_DIST_DATA", str(tmp_path / "cache"))

    launcher, kill_count = start_cli(*get_sweep_command(output_directory)), 0
    while kill_count < total_kills:
        # The first kills hit all processes, once during each kind of write. The rest are random.
        is_random = kill_count >= len(STAGING_PATTERNS)
        if is_random:
            pattern = rng.choice([*STAGING_PATTERNS[1:], "never"])
        else:
            pattern = STAGING_PATTERNS[kill_count]
        timeout_seconds = 60 if kill_count < 2 else rng.uniform(1, 15)
        wait_for_staging_file(tmp_path, pattern, launcher, timeout_seconds)
        groups = [[psutil.Process(launcher.pid)] if launcher.poll() is None else []]
        groups += [
            find_supervisor_processes(output_directory),
            find_worker_processes(output_directory),
        ]
        all_processes = [process for group in groups for process in group]
        targets = rng.choice([all_processes, *groups]) if is_random else all_processes
        for target in targets:
            with suppress(psutil.NoSuchProcess):
                target.kill()
        if targets:
            kill_count += 1
        with suppress(TimeoutExpired):
            launcher.wait(1)
        if launcher.poll() == 0:  # finished before the last kill, so extend the runs
            run_cli(*get_sweep_command(output_directory))
            epochs += 6
        if launcher.poll() is not None:
            launcher = start_cli(*get_sweep_command(output_directory))
    launcher.communicate()

    directories = output_directory, tmp_path / "uninterrupted"
    for directory in directories:
        run_cli(*get_sweep_command(directory))
    actual_scores, expected_scores = (
        [
            [row[key] for key in SCORE_COLUMNS]
            for row in read_csv_rows(directory / "leaderboard.csv")
        ]
        for directory in directories
    )
    assert actual_scores == expected_scores
    runs, reference_runs = (poll_runs(SweepDirectory(directory)) for directory in directories)
    for actual, expected in zip(runs, reference_runs, strict=True):
        assert_same_run(actual.directory, expected.directory)
    assert any(run.read_result().restarts for run in list_runs(output_directory))
    assert not list(tmp_path.rglob("*.tmp"))
