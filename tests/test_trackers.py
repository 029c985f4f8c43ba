"""MLflow's local store and W&B's offline mode, with the real libraries."""

import mlflow
import pytest

from qa_dist.runs.run_directory import RunDirectory
from tests.helpers import run_cli, write_grid


@pytest.mark.slow
def test_a_continued_run_logs_to_one_mlflow_run_and_to_wandb(
    tiny_config_path, tmp_path, monkeypatch
):
    store = f"sqlite:///{tmp_path}/mlflow.db"
    variables = {"MLFLOW_TRACKING_URI": store, "MLFLOW_DISABLE_TELEMETRY": "true"}
    variables |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    run = RunDirectory(tmp_path / "run")
    for epochs in (1, 2):
        settings = "train.trackers=[wandb,mlflow]", f"train.epochs={epochs}"
        run_cli("train", "--config", tiny_config_path, "--out", run.path, *settings, cwd=tmp_path)

    client = mlflow.MlflowClient(store)
    [tracked] = client.search_runs([client.get_experiment_by_name("qa_dist").experiment_id])
    assert tracked.data.params["model.hidden_size"] == "8"
    history = client.get_metric_history(tracked.info.run_id, "dev/f1")
    evaluations = {line.step: line.dev_f1 for line in run.read_metrics(only_evaluations=True)}
    assert evaluations.items() <= {(metric.step, metric.value) for metric in history}
    logs = list(run.path.glob("wandb/offline-run-*/*.wandb"))
    assert len({log.name for log in logs}) == 1
    assert all(b"dev/f1" in log.read_bytes() for log in logs)
    assert not list(run.path.glob("events.*"))


@pytest.mark.slow
def test_a_repeated_run_is_a_new_wandb_run(project, monkeypatch):
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(project)}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    grid = write_grid(project, "tiny.yaml", "train: {trackers: wandb, epochs: 1}")
    run_cli("sweep", "--grid", grid)
    run_cli("sweep", "--grid", grid, "--rerun", "*")
    assert len({log.name for log in project.rglob("offline-run-*/*.wandb")}) == 2
