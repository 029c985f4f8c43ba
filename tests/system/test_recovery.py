"""What the commands say about jobs that ended badly, and what they then repeat."""

import os
import shutil
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

from qa_dist.commands.sweep import plan_sweep
from qa_dist.config.schema import ModelConfig
from qa_dist.config.site import Site
from qa_dist.control import reconcile
from qa_dist.jobs.local import LocalScheduler
from qa_dist.jobs.queue_snapshot import poll_runs
from qa_dist.jobs.ranks import Node
from qa_dist.jobs.supervisor import Supervisor
from qa_dist.model.attention import Dot, Quadratic
from qa_dist.planning.grid import expand_grid
from qa_dist.runs.records import Progress
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.sweep.job_records import Attempt, JobSubmission
from qa_dist.sweep.sweep_directory import SweepDirectory
from tests.helpers import (
    find_worker_processes,
    invoke_cli,
    list_runs,
    read_csv_rows,
    run_cli,
    wait_until,
    write_files,
    write_grid,
)


@pytest.fixture
def create_sweep(tiny_config_path, tmp_path):
    """Returns a function that plans two seeds, as if submitted to a scheduler."""

    def create(scheduler_name, **overrides):
        sweep = SweepDirectory(tmp_path / "sweep")
        grid = write_grid(tmp_path, tiny_config_path, "seeds: [1, 2]")
        plan = plan_sweep(expand_grid(str(grid), {}, overrides), Site(), LocalScheduler(sweep))
        sweep.write_manifest(plan.manifest)
        for name, spec in plan.specs.items():
            sweep.get_run(name).create(spec)
        submission = JobSubmission(
            token="a-0",
            scheduler=scheduler_name,
            jobs=[list(plan.specs)],
            retries=0,
            max_concurrent_runs=2,
            job_ids=["7"],
        )
        submission.assign_runs(sweep)
        return sweep, plan, submission

    return create


def test_accounting_explains_a_job_that_has_left_the_queue(create_sweep, install_script):
    sweep, _, submission = create_sweep("slurm")
    assert submission.user == str(os.getuid())  # which needs no account
    install_script("squeue", "true")
    install_script("sacct", "echo '7|OUT_OF_MEMORY'")
    run = poll_runs(sweep)[0]
    assert (run.state, run.cause) == ("failed", "the job ended (OUT_OF_MEMORY)")
    install_script("sacct", "exit 1")
    assert poll_runs(sweep)[0].state == "cancelled"


def test_a_killed_run_shows_its_saved_step_and_a_full_disk(create_sweep, monkeypatch):
    sweep, _, _ = create_sweep("local")
    directory = poll_runs(sweep)[0].directory
    Attempt(token="a-0", restart=0, number=0, node=0, from_step=0).save(directory)
    directory.write_progress(Progress(step=0))
    directory.get_checkpoint_path(60).mkdir(parents=True)
    run = poll_runs(sweep)[0]
    assert (run.state, run.cause, run.step) == ("stopped", "it was killed", 60)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert poll_runs(sweep)[0].cause == "the disk is full"


def test_an_exclusive_gpu_without_mps_takes_one_run(create_sweep, install_script, monkeypatch):
    sweep, _, submission = create_sweep("local", **{"cluster.runs_per_gpu": 2})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    install_script("nvidia-cuda-mps-control", "exit 1")
    for compute_mode, expected in (("Default", [True, True]), ("Exclusive_Process", [True, False])):
        install_script("nvidia-smi", f"echo {compute_mode}")
        supervisor = Supervisor(sweep, submission, 0, Node(), stop=None)
        with ExitStack() as resources:
            devices = supervisor._set_up_devices(resources)
            runs = supervisor.clusters.items()
            assert [bool(devices.allocate(run.name, cluster)) for run, cluster in runs] == expected


def test_a_report_that_cannot_be_built_is_not_announced(project, run_sweep, capsys, monkeypatch):
    write_grid(project, "tiny.yaml", "train.epochs: 0")
    run_sweep()
    write_files(project, {"broken/matplotlib.py": "raise ValueError('no font')"})
    monkeypatch.setenv("PYTHONPATH", str(project / "broken"))
    process = run_cli("sweep", "--grid", "grid.yaml", "--out", "sweep", expected_status=1)
    assert "report.html could not be built: ValueError: no font" in process.stderr
    assert "the CSV files are in" in process.stdout
    assert "report.html" not in process.stdout


def test_results_need_no_scheduler(create_sweep, capsys, tmp_path, monkeypatch):
    sweep, _, _ = create_sweep("slurm")
    attempt = Attempt(token="a-0", restart=0, number=0, node=0, from_step=0)
    attempt.record_end(sweep.list_run_directories()[0], "failed", "bad input")
    monkeypatch.setenv("PATH", "")
    assert "failed" in invoke_cli(capsys, "leaderboard", sweep.path).out
    invoke_cli(capsys, "report", sweep.path)
    invoke_cli(capsys, "bundle", sweep.path, tmp_path / "bundle")


def test_a_job_end_that_was_seen_stays_in_the_tables(create_sweep, install_script, capsys):
    sweep, _, _ = create_sweep("slurm")
    install_script("squeue", "echo '7|N/A|NODE_FAIL|None|qa-a-0'")
    invoke_cli(capsys, "status", sweep.path, expected_status=1)
    install_script("squeue", "exit 1")
    invoke_cli(capsys, "leaderboard", sweep.path)
    assert {row["cause"] for row in read_csv_rows(sweep / "runs.csv")} == {
        "the job ended (NODE_FAIL)"
    }


def test_a_job_that_never_stops_is_named_after_a_timeout(
    create_sweep, install_script, capsys, monkeypatch
):
    sweep, _, _ = create_sweep("slurm")
    install_script("squeue", "echo '7|N/A|COMPLETING|None|qa-a-0'")
    monkeypatch.setattr(reconcile, "_STOPPING_TIMEOUT_SECONDS", 1)
    command = "sweep", "--grid", sweep.path.with_name("grid.yaml"), "--out", sweep.path
    error = invoke_cli(capsys, *command, expected_status=1).err
    assert "job 7 of 'tiny seed=1' is still stopping" in error


@pytest.mark.slow
@pytest.mark.parametrize("run_count", [12, 100, 1000])
def test_the_tables_are_rebuilt_a_bounded_number_of_times(project, capsys, monkeypatch, run_count):
    submissions = []
    monkeypatch.setattr(
        LocalScheduler, "submit_jobs", lambda _, __, due, ___: submissions.extend(due)
    )
    monkeypatch.setattr(RunDirectory, "create", lambda *_: None)
    write_grid(project, "tiny.yaml", f"seeds: {list(range(run_count))}")
    invoke_cli(capsys, "sweep", "--grid", "grid.yaml", "--no-wait")
    assert 12 <= len(submissions[0].refresh_after) <= 40


@pytest.mark.slow
def test_a_signal_is_forwarded_while_the_tables_are_locked(project):
    write_grid(project, "tiny.yaml", "axes: {train.epochs: [0, 9999]}\ncluster.max_parallel: 1")
    run_cli("sweep", "--grid", "grid.yaml", "--out", "sweep", "--no-wait")
    with SweepDirectory(project / "sweep").hold_lock("leaderboard"):
        long_run = list_runs(project / "sweep")[1]
        wait_until(lambda: long_run.read_progress().starts)
        find_worker_processes(long_run.path)[0].parent().terminate()
        wait_until(lambda: long_run.read_progress().stopped_by == "SIGTERM")
    wait_until(lambda: (project / "sweep/report.html").exists())


def test_rerun_starts_only_the_matching_runs_from_step_0(create_sweep):
    sweep, shorter_plan, _ = create_sweep("local", **{"train.epochs": 1})
    for name in shorter_plan.specs:
        sweep.get_run(name).get_checkpoint_path(8).mkdir(parents=True)
    _, plan, _ = create_sweep("local")
    runs = poll_runs(sweep)
    reconcile._create_runs(sweep, plan, reconcile.decide_actions(runs, "seed=1"))
    predecessors = [run.directory.read_manifest().predecessors for run in runs]
    assert predecessors == [[], [list(shorter_plan.specs)[1]]]


@pytest.mark.slow
def test_adding_a_test_set_to_a_finished_run_costs_no_training(project, run_sweep):
    write_grid(project, "tiny.yaml")
    run_sweep()
    assert "expect about 0 GPU-hours" in run_sweep("data.test=dev.json", "--dry-run")
    run_sweep("data.test=dev.json")
    results = [run.read_result() for run in list_runs(project / "sweep")]
    [result] = [result for result in results if result.test_f1 is not None]
    assert result.resumed_from_step == result.steps > 0
    assert result.test_f1 == result.f1


def test_quadratic_attention_starts_as_a_dot_product():
    config, (c, q) = ModelConfig(hidden_size=3), torch.randn(2, 1, 4, 6)
    torch.testing.assert_close(Quadratic(config).scores(c, q), Dot(config).scores(c, q))
