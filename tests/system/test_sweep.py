"""Sweeps with the local scheduler, in subprocesses."""

import shutil
import signal
import sys

import pytest

from qa_dist.runs.run_directory import RunDirectory
from tests.helpers import (
    ROOT,
    assert_same_run,
    find_worker_processes,
    get_cli_error,
    invoke_cli,
    list_runs,
    read_csv_rows,
    require_programs,
    run_cli,
    run_process,
    start_cli,
    train_model,
    wait_until,
    write_grid,
)

pytestmark = pytest.mark.slow

PLUGIN = """
import torch
from qa_dist.model.attention import Dot

class Broken(Dot):
    def scores(self, c, q):
        raise {error}
"""


def test_a_sweep_ranks_its_runs_and_explains_a_failure(tiny_config_path, tmp_path, capsys):
    output_directory = tmp_path / "résultats et $(x)"
    text = "train: {optimizer: adam, epochs: 1}\naxes: {train.lr: [0.01, 1e30]}"
    options = "--grid", write_grid(tmp_path, tiny_config_path, text), "--out", output_directory
    process = run_process(sys.executable, ROOT / "launch/sweep.py", *options, expected_status=1)
    assert process.stderr.count("not finite") == 1
    finished_row, failed_row = read_csv_rows(output_directory / "leaderboard.csv")
    expected_columns = "rank dataset name em f1 em_std f1_std seeds status train.lr"
    assert list(finished_row)[:10] == expected_columns.split()
    assert (finished_row["rank"], finished_row["status"]) == ("1", "done")
    assert (failed_row["rank"], failed_row["status"], failed_row["f1"]) == ("", "failed", "")
    assert "seed noise is unknown" in process.stdout
    assert "not finite" in invoke_cli(capsys, "status", output_directory, expected_status=1).out
    logs = invoke_cli(capsys, "logs", output_directory, "1e+30").out
    assert "error: the loss is not finite" in logs
    assert (output_directory / "report.html").exists()


def test_a_narrowed_grid_touches_no_run_and_shows_only_its_own(project, run_sweep):
    write_grid(project, "tiny.yaml", "axes: {train.lr: [0.1, 0.2]}")
    run_sweep()
    times = {path: path.stat().st_mtime_ns for path in project.glob("sweep/runs/**/*")}
    assert "1 finished, 0 under way, 0 to start" in run_sweep("train.lr=0.1")
    assert times == {path: path.stat().st_mtime_ns for path in project.glob("sweep/runs/**/*")}
    assert len(read_csv_rows(project / "sweep/leaderboard.csv")) == 1


def test_a_longer_run_continues_and_is_estimated_from_the_shorter(project, run_sweep):
    write_grid(project, "tiny.yaml", "axes: {train.epochs: [1, 2]}")
    run_sweep("train.epochs=1")
    assert "from finished runs of the same models" in run_sweep("--dry-run")
    assert "1 finished, 0 under way, 1 to start" in run_sweep()
    [longer_run] = (run for run in list_runs(project / "sweep") if "epochs-2" in run.name)
    assert longer_run.read_result().resumed_from_step == 8


def test_a_stale_run_is_repeated_on_request(project, run_sweep, capsys):
    write_grid(project, "tiny.yaml")
    run_sweep()
    [run] = list_runs(project / "sweep")
    run.write_result(run.read_result().model_copy(update={"code": ["older"]}))
    assert "stale" in invoke_cli(capsys, "leaderboard", "sweep").out
    run_sweep("--rerun", "stale")
    assert run.read_result().resumed_from_step == 0
    assert read_csv_rows(project / "sweep/leaderboard.csv")[0]["stale"] == "false"
    [replaced] = project.glob("sweep/replaced/*/*")
    assert_same_run(run, RunDirectory(replaced))


def test_runs_copied_from_another_sweep_count_and_resume(tiny_config_path, tmp_path, capsys):
    copied_sweep, original_sweep = tmp_path / "copy", tmp_path / "original"
    sweep = (
        "sweep",
        "--grid",
        write_grid(tmp_path, tiny_config_path, "train: {epochs: 1}"),
        "train.seed=[1,2]",
    )
    run_cli(*sweep, "--out", original_sweep)
    shutil.copytree(original_sweep, copied_sweep, ignore=shutil.ignore_patterns("jobs"))
    unfinished, _ = list_runs(copied_sweep)
    (unfinished / "result.json").unlink()

    assert "1 done" in invoke_cli(capsys, "status", copied_sweep).out
    assert invoke_cli(capsys, "logs", copied_sweep).out.count("rank-0.log") == 2
    assert "1 finished, 0 under way, 1 to start" in run_cli(*sweep, "--out", copied_sweep).stdout
    assert unfinished.read_result().resumed_from_step == 8
    assert (
        read_csv_rows(copied_sweep / "leaderboard.csv")[0]["f1"]
        == read_csv_rows(original_sweep / "leaderboard.csv")[0]["f1"]
    )


def test_two_launchers_share_a_run_that_saves_on_sigint_and_cancel(
    tiny_config_path, tmp_path, capsys
):
    grid = write_grid(tmp_path, tiny_config_path, "train: {epochs: 9999}")
    sweep = "sweep", "--grid", grid, "--out", tmp_path
    launchers = [start_cli(*sweep), start_cli(*sweep)]
    wait_until(lambda: list(tmp_path.glob("runs/*/model")))
    assert len(find_worker_processes(tmp_path)) == 1
    assert "running" in invoke_cli(capsys, "status", tmp_path).out
    assert "cancel it first" in get_cli_error(capsys, *sweep, "--rerun", "*")
    for launcher in launchers:
        launcher.send_signal(signal.SIGINT)
    output = "".join(launcher.communicate()[0] for launcher in launchers)
    assert output.count("1 under way") == output.count("saving and stopping") == 1
    [directory] = list_runs(tmp_path)
    saved_step = directory.get_saved_step()
    assert saved_step > 0
    assert not find_worker_processes(tmp_path)

    run_cli(*sweep, "--no-wait")
    wait_until(lambda: directory.read_progress().starts == 2)
    wait_until(lambda: directory.read_progress().step > saved_step)
    invoke_cli(capsys, "cancel", tmp_path, "tiny")
    wait_until(lambda: "1 cancelled" in invoke_cli(capsys, "status", tmp_path).out)
    assert directory.get_saved_step() > saved_step

    # A shorter run resumes from the cancelled run's checkpoint.
    run_cli(*sweep, f"train.max_steps={directory.get_saved_step() + 1}")
    [shortened] = (other for other in list_runs(tmp_path) if other != directory)
    assert shortened.read_result().resumed_from_step == directory.get_saved_step()


def test_sweep_aborts_on_repeated_failure_and_reports_it_once(tiny_config_path, tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN.format(error="torch.OutOfMemoryError()"))
    grid = write_grid(
        tmp_path, tiny_config_path, "axes: {model.hidden_size: [2, 3, 4, 5, 6, 7, 8, 9]}"
    )
    settings = "model.attention=mine:Broken", "cluster.max_parallel=2"
    process = run_cli("sweep", "--grid", grid, *settings, cwd=tmp_path, expected_status=1)
    assert process.stderr.count("out of GPU memory; raise train.accumulation") == 1
    states = [row["status"] for row in read_csv_rows(tmp_path / "sweeps/grid/runs.csv")]
    assert 3 <= states.count("failed") <= 4
    assert states.count("stopped") == 8 - states.count("failed")


def test_crash_is_retried_up_to_the_limit_with_the_submitted_code(tiny_config_path, tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN.format(error="ValueError('as submitted')"))
    settings = "model.attention=mine:Broken", "cluster.retries=1", "--out", tmp_path
    launcher = start_cli(
        "sweep", "--grid", write_grid(tmp_path, tiny_config_path), *settings, cwd=tmp_path
    )
    wait_until(lambda: find_worker_processes(tmp_path))
    (tmp_path / "mine.py").write_text(PLUGIN.format(error="ValueError('edited')"))
    assert "ValueError: as submitted" in launcher.communicate()[0]
    assert list_runs(tmp_path)[0].read_progress().starts == 2


@pytest.fixture
def small_disk(tmp_path):
    require_programs("mount", root=True)
    disk = tmp_path / "disk"
    disk.mkdir()
    run_process("mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk)
    yield disk
    run_process("umount", disk)


def test_full_or_read_only_disk_is_reported_and_the_run_resumes(
    tiny_config_path, tmp_path, small_disk
):
    directory = train_model(tiny_config_path, small_disk / "run", stop_after=3)
    command = "train", "--config", tiny_config_path, "--out", directory.path
    (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free - 90_000))
    stderr = run_cli(*command, expected_status=1).stderr
    assert "error: No space left on device" in stderr
    assert "Traceback" not in stderr
    (small_disk / "filler").unlink()

    run_process("mount", "-o", "remount,ro", small_disk)
    sweep = run_cli(
        "sweep",
        "--grid",
        write_grid(tmp_path, tiny_config_path),
        "--out",
        small_disk,
        expected_status=2,
    )
    assert sweep.stderr.startswith("error: Read-only file system")
    run_process("mount", "-o", "remount,rw", small_disk)

    run_cli(*command)
    assert directory.read_result().resumed_from_step == 4
    assert_same_run(directory, train_model(tiny_config_path, tmp_path / "uninterrupted"))


def test_a_read_only_sweep_still_shows_its_leaderboard(tiny_config_path, tmp_path, small_disk):
    run_cli(
        "sweep",
        "--grid",
        write_grid(tmp_path, tiny_config_path),
        "--out",
        small_disk,
        "train.max_steps=1",
    )
    run_process("mount", "-o", "remount,ro", small_disk)
    output = run_cli("leaderboard", small_disk, "--format", "csv").stdout
    assert output.split() == (small_disk / "leaderboard.csv").read_text().split()
