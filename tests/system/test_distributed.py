"""Multi-process training with the gloo backend."""

import json
import os
import signal

import pytest
import torch

from qa_dist.runs.run_directory import RunDirectory
from tests.helpers import (
    ROOT,
    assert_same_run,
    find_worker_processes,
    list_runs,
    read_metrics,
    run_cli,
    run_process,
    start_cli,
    train_model,
    wait_until,
    write_grid,
)

pytestmark = pytest.mark.slow

# No dropout, and a train.clip below the gradient norm. An epoch's remainder batch has one example,
# so some ranks get an empty micro-batch.
COMPARABLE = "model.dropout=0", "train.clip=0.3"
SCRIPT = ROOT / "qa_dist" / "train.py"


def get_torchrun_command(rank_count):
    return ["torchrun", "--standalone", "--nproc_per_node", rank_count, SCRIPT]


def get_accelerate_command(file):
    return ["accelerate", "launch", "--config_file", f"configs/accelerate/{file}.yaml", SCRIPT]


@pytest.fixture(scope="module")
def single_process_run(tiny_config_path, tmp_path_factory):
    return train_model(tiny_config_path, tmp_path_factory.mktemp("single-process"), *COMPARABLE)


def assert_losses_close(directory, reference, tolerance):
    assert directory.read_result().nll == pytest.approx(reference.read_result().nll, abs=tolerance)
    for actual, expected in zip(read_metrics(directory), read_metrics(reference), strict=True):
        for key in actual.keys() & {"loss", "dev_nll"}:
            assert actual[key] == pytest.approx(expected[key], abs=tolerance)


@pytest.mark.parametrize(
    ("launcher", "settings", "expected"),
    [
        (get_torchrun_command(3), ["train.accumulation=2"], (3, "ddp")),
        (get_accelerate_command("deepspeed"), ["train.accumulation=2"], (2, "deepspeed")),
        (
            get_torchrun_command(2),
            ["train.backend=deepspeed", "train.zero_stage=1"],
            (2, "deepspeed"),
        ),
    ],
)
def test_ranks_and_backends_agree_with_one_process(
    tiny_config_path, tmp_path, single_process_run, launcher, settings, expected
):
    process = run_process(
        *launcher, "--config", tiny_config_path, "--out", tmp_path, *COMPARABLE, *settings, cwd=ROOT
    )
    directory = RunDirectory(tmp_path)
    assert (directory.read_result().world_size, directory.read_result().backend) == expected
    assert "fewer ranks would be about as fast" in process.stderr
    assert_losses_close(directory, single_process_run, 1e-4)
    expected_predictions = (single_process_run / "predictions.json").read_text()
    assert (directory / "predictions.json").read_text() == expected_predictions


def test_accelerate_config_enables_fp16_with_loss_scaling(
    tiny_config_path, tmp_path, single_process_run
):
    run_process(
        *get_accelerate_command("ddp"),
        "--config",
        tiny_config_path,
        "--out",
        tmp_path,
        *COMPARABLE,
        "train.precision=auto",
        cwd=ROOT,
    )
    directory = RunDirectory(tmp_path)
    assert (directory.read_result().world_size, directory.read_result().precision) == (2, "fp16")
    assert torch.load(directory.list_checkpoints()[0] / "optimizer.pt")["scaler"]["scale"] > 1
    assert directory.read_result().nll != single_process_run.read_result().nll
    assert_losses_close(directory, single_process_run, 1e-2)


def test_deepspeed_skips_overflowed_fp16_steps_just_as_ddp_does(
    tiny_config_path, tmp_path, monkeypatch
):
    settings = *COMPARABLE, "train.precision=fp16", "train.epochs=3"
    monkeypatch.setattr("qa_dist.training.steps.optimizers.INITIAL_LOSS_SCALE", 2.0**24)
    ddp = train_model(tiny_config_path, tmp_path / "ddp", *settings)
    assert torch.load(ddp.list_checkpoints()[0] / "optimizer.pt")["scaler"]["scale"] < 2**22
    code = (
        "from qa_dist import cli; from qa_dist.training.steps import optimizers\n"
        "optimizers.INITIAL_LOSS_SCALE = 2.0**24; cli.main()"
    )
    run_process(
        "python",
        "-c",
        code,
        "train",
        "--config",
        tiny_config_path,
        "--out",
        tmp_path / "zero",
        *settings,
        "train.backend=deepspeed",
    )
    assert_losses_close(RunDirectory(tmp_path / "zero"), ddp, 1e-2)


def test_a_ddp_run_resumes_on_another_number_of_ranks(
    tiny_config_path, tmp_path, single_process_run
):
    train_model(tiny_config_path, tmp_path, *COMPARABLE, stop_after=3)
    run_process(
        *get_torchrun_command(2), "--config", tiny_config_path, "--out", tmp_path, *COMPARABLE
    )
    assert RunDirectory(tmp_path).read_result().resumed_from_step == 4
    assert_losses_close(RunDirectory(tmp_path), single_process_run, 1e-4)


@pytest.mark.soak
def test_concurrent_deepspeed_run_resumes_exactly_after_a_rank_is_killed(
    tiny_config_path, tmp_path
):
    grid = write_grid(
        tmp_path, tiny_config_path, "axes: {train.checkpoint_minutes: [0.002, 0.001]}"
    )
    settings = "train.backend=deepspeed", "train.precision=fp16", "train.epochs=6"
    cluster_settings = "cluster.tasks_per_node=2", "cluster.runs_per_gpu=2"
    launcher = start_cli("sweep", "--grid", grid, "--out", tmp_path, *settings, *cluster_settings)
    wait_until(lambda: len(find_worker_processes(tmp_path)) == 4)
    killed_run, reference_run = list_runs(tmp_path)
    wait_until(killed_run.get_saved_step)
    find_worker_processes(killed_run.path)[-1].kill()
    output = launcher.communicate()[0]
    assert launcher.returncode == 0, output
    assert (killed_run.read_result().restarts, reference_run.read_result().restarts) == (1, 0)
    assert killed_run.read_result().resumed_from_step > 0
    assert_same_run(killed_run, reference_run)


@pytest.mark.soak
def test_longer_deepspeed_run_resumes_only_from_the_same_world_size(tiny_config_path, tmp_path):
    sweep = "sweep", "--grid", write_grid(tmp_path, tiny_config_path), "--out", tmp_path
    for step_count, rank_count in ((1, 1), (2, 2), (3, 1)):
        overrides = f"train.max_steps={step_count}", f"cluster.tasks_per_node={rank_count}"
        run_cli(*sweep, "train.backend=deepspeed", *overrides)
    results = [directory.read_result() for directory in list_runs(tmp_path)]
    assert {result.steps: result.resumed_from_step for result in results} == {1: 0, 2: 0, 3: 1}
    # Format 1 stores the weights under this prefix.
    model_file = next(tmp_path.glob("runs/*/checkpoints/*/deepspeed/*model_states.pt"))
    assert "network.embedding.unknown" in torch.load(model_file, weights_only=False)["module"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["accelerate", "launch", "--num_processes", 2, SCRIPT], "--num_processes asks for 2"),
        (["python", SCRIPT, "cluster.nodes=2"], "the config asks for 2"),
    ],
)
def test_world_size_below_the_requested_one_is_an_error(
    tiny_config_path, tmp_path, command, message
):
    process = run_process(
        *command, "--config", tiny_config_path, "--out", tmp_path, expected_status=None
    )
    assert process.returncode
    assert message in process.stderr
    assert not RunDirectory(tmp_path).is_finished


def test_unsupported_deepspeed_settings_are_rejected(tiny_config_path, tmp_path):
    (tmp_path / "ds.json").write_text(
        json.dumps({"zero_optimization": {"stage": 2, "offload_param": {}}})
    )
    variables = {
        "ACCELERATE_USE_DEEPSPEED": "true",
        "ACCELERATE_DEEPSPEED_CONFIG_FILE": f"{tmp_path}/ds.json",
    }
    process = run_cli(
        "train", "--config", tiny_config_path, env=os.environ | variables, expected_status=2
    )
    assert "'offload_param' is not supported" in process.stderr


def test_a_direct_run_saves_on_sigterm(tiny_config_path, tmp_path):
    trainer = start_cli(
        "train", "--config", tiny_config_path, "--out", tmp_path, "train.epochs=999"
    )
    wait_until(lambda: (tmp_path / "model").exists())
    trainer.send_signal(signal.SIGTERM)
    assert "SIGTERM: saved at step" in trainer.communicate()[0]
    assert RunDirectory(tmp_path).get_saved_step() > 0
