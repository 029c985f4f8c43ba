"""File systems without locks, writers that overlap, and directories that vanish."""

import errno
import os
from pathlib import Path

import pytest

from qa_dist.errors import LostOwnershipError
from qa_dist.runs.lease import Lease
from qa_dist.runs.records import Progress
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.storage import guard_writes, remove_staging_paths, write_atomically
from tests.helpers import (
    abandon_staging_file,
    find_supervisor_processes,
    find_worker_processes,
    get_cli_error,
    list_runs,
    read_csv_rows,
    run_cli,
    start_cli,
    wait_until,
    write_grid,
)

NO_FLOCK = """
import errno, fcntl
def flock(*arguments):
    raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock = flock
"""


def test_overlapping_writers_never_mix_their_content(tmp_path):
    with (
        write_atomically(tmp_path / "file") as first,
        write_atomically(tmp_path / "file") as second,
    ):
        first.write_text("first")
        second.write_text("second")
    assert (tmp_path / "file").read_text() == "first"  # it was published last
    with write_atomically(tmp_path / "dir") as first, write_atomically(tmp_path / "dir") as second:
        for staging, name in ((first, "first"), (second, "second")):
            staging.mkdir()
            (staging / name).touch()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["dir", "file", "second"]


def test_only_a_dead_writers_staging_path_is_removed(tmp_path):
    abandon_staging_file(tmp_path / "killed")
    with write_atomically(tmp_path / "alive") as staging:
        staging.touch()
        assert len(list(tmp_path.iterdir())) == 2
        remove_staging_paths(tmp_path)
        assert list(tmp_path.iterdir()) == [staging]


def test_a_writer_that_lost_its_lease_publishes_nothing(tmp_path):
    run = RunDirectory(tmp_path)
    with guard_writes(Lease(run).check):
        run.write_progress(Progress(step=1))
        with pytest.raises(LostOwnershipError), write_atomically(run / "late") as staging:
            staging.touch()
            (run / ".owner").write_text('{"token": "another"}')
        with pytest.raises(LostOwnershipError, match="taken over"):
            run.write_progress(Progress(step=2))
    assert sorted(path.name for path in tmp_path.iterdir()) == [".owner", "progress.json"]
    assert run.read_progress().step == 1


def test_a_stale_file_handle_is_read_again(tmp_path, monkeypatch):
    run, errors, read_bytes = RunDirectory(tmp_path), [errno.ESTALE], Path.read_bytes
    run.write_progress(Progress(step=7))

    def fail_once(path):
        if errors:
            raise OSError(errors.pop(), "Stale file handle")
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", fail_once)
    assert run.read_progress().step == 7


@pytest.mark.slow
def test_a_sweep_works_on_a_file_system_without_flock(tiny_config_path, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(NO_FLOCK)
    search_path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    grid = write_grid(tmp_path, tiny_config_path)
    run_cli(
        "sweep", "--grid", grid, "--out", tmp_path, env=os.environ | {"PYTHONPATH": search_path}
    )
    assert read_csv_rows(tmp_path / "leaderboard.csv")[0]["status"] == "done"


@pytest.mark.slow
def test_a_moved_sweep_stops_and_continues_in_its_new_directory(tiny_config_path, tmp_path):
    original, moved = tmp_path / "original", tmp_path / "moved"
    command = (
        "sweep",
        "--grid",
        write_grid(tmp_path, tiny_config_path),
        "train.checkpoint_minutes=0",
    )
    launcher = start_cli(*command, "train.epochs=9999", "--out", original)
    wait_until(lambda: list(original.glob("runs/*/checkpoints/step-*")))
    original.rename(moved)
    output = launcher.communicate()[0]
    assert output.endswith("was moved or deleted\n")
    assert "Traceback" not in output
    wait_until(lambda: not find_worker_processes(original))
    wait_until(lambda: not find_supervisor_processes(original))
    assert not original.exists()
    saved_step = list_runs(moved)[0].get_saved_step()
    run_cli(*command, f"train.max_steps={saved_step + 1}", "--out", moved)
    results = [run.read_result() for run in list_runs(moved) if run.is_finished]
    assert [result.resumed_from_step for result in results] == [saved_step]


@pytest.mark.slow
def test_repeating_the_sweep_rebuilds_truncated_arrays(tiny_config_path, tmp_path, capsys):
    grid = write_grid(tmp_path, tiny_config_path, "seeds: [1, 2]\ntrain.max_steps: 2")
    run_cli("sweep", "--grid", grid, "--out", tmp_path)
    files = [
        run / name
        for run, name in zip(list_runs(tmp_path), ["passages.npy", "questions.npz"], strict=True)
    ]
    files.append(files[0].with_name("cross-fit.npy"))
    sizes = [file.stat().st_size for file in files]
    for file in files:
        file.write_bytes(file.read_bytes()[:150])
    assert "cross-fit.npy is missing or damaged" in get_cli_error(capsys, "leaderboard", tmp_path)
    run_cli("sweep", "--grid", grid, "--out", tmp_path)
    assert [file.stat().st_size for file in files] == sizes
    assert [run.read_result().resumed_from_step for run in list_runs(tmp_path)] == [2, 2]
