"""What the commands say about jobs that ended badly, and what they then repeat."""

import os
import shutil
import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

from qa_dist.commands.sweep import plan_sweep
from qa_dist.config.schema import ModelConfig
from qa_dist.config.site import Site
from qa_dist.control import advance as finalization
from qa_dist.control import reconcile
from qa_dist.jobs.local import LocalScheduler
from qa_dist.jobs.queue_snapshot import poll_runs
from qa_dist.jobs.ranks import Node
from qa_dist.jobs.supervisor import Supervisor
from qa_dist.model.attention import Dot, Quadratic
from qa_dist.runs.records import Progress
from qa_dist.planning.grid import expand_grid
from qa_dist.sweep.job_records import Attempt, JobSubmission
from qa_dist.sweep.sweep_directory import SweepDirectory
from tests.helpers import invoke_cli, train_model, write_grid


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


def test_a_report_that_cannot_be_built_is_not_announced(create_sweep, monkeypatch, capsys):
    sweep, _, _ = create_sweep("local")
    failure = subprocess.CompletedProcess([], 1, "", "Traceback\nValueError: no font")
    monkeypatch.setattr(finalization.subprocess, "run", lambda *_, **__: failure)
    _, has_report = finalization.finalize_sweep_if_inactive(sweep)
    assert not has_report
    assert "report.html could not be built: ValueError: no font" in capsys.readouterr().err


def test_rerun_starts_only_the_matching_runs_from_step_0(create_sweep):
    sweep, shorter_plan, _ = create_sweep("local", **{"train.epochs": 1})
    for name in shorter_plan.specs:
        sweep.get_run(name).get_checkpoint_path(8).mkdir(parents=True)
    _, plan, _ = create_sweep("local")
    runs = poll_runs(sweep)
    reconcile._create_runs(sweep, plan, reconcile.decide_actions(runs, "seed=1"))
    predecessors = [run.directory.read_manifest().predecessors for run in runs]
    assert predecessors == [[], [list(shorter_plan.specs)[1]]]


def test_adding_a_test_set_to_a_finished_run_costs_no_training(tiny_config_path, tmp_path, capsys):
    train_model(tiny_config_path, tmp_path / "runs/finished", "train.seed=1")
    command = (
        "sweep",
        "--dry-run",
        "--grid",
        write_grid(tmp_path, tiny_config_path),
        "--out",
        tmp_path,
    )
    output = invoke_cli(capsys, *command, f"data.test={tiny_config_path.with_name('dev.json')}").out
    assert "expect about 0 GPU-hours" in output


def test_quadratic_attention_starts_as_a_dot_product():
    config, (c, q) = ModelConfig(hidden_size=3), torch.randn(2, 1, 4, 6)
    torch.testing.assert_close(Quadratic(config).scores(c, q), Dot(config).scores(c, q))
