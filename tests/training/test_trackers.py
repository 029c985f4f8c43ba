"""MLflow's local store and W&B's offline mode, with the real libraries."""

import threading

import mlflow
import psutil
import pytest

from qa_dist.errors import DivergenceError
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.training.reporting import trackers
from tests.helpers import run_cli, start_cli, train_model, wait_until, write_grid

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def stay_offline(tmp_path, monkeypatch):
    variables = {"MLFLOW_DISABLE_TELEMETRY": "true", "HOME": str(tmp_path)}
    variables |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def list_mlflow_runs(directory):
    client = mlflow.MlflowClient(f"sqlite:///{directory}/mlflow.db")
    return client, client.search_runs([client.get_experiment_by_name("qa_dist").experiment_id])


def test_a_run_continued_from_another_directory_is_one_tracked_run(project):
    run = RunDirectory(project / "run")
    for epochs, directory in ((1, project), (2, project.parent)):
        settings = "train.trackers=[wandb,mlflow]", f"train.epochs={epochs}"
        settings += (f"data.evals.news={project / 'dev.json'}",) * (epochs == 2)
        run_cli(
            "train", "--config", project / "tiny.yaml", "--out", run.path, *settings, cwd=directory
        )

    client, [tracked] = list_mlflow_runs(project)
    assert (tracked.info.status, tracked.data.params["train.epochs"]) == ("FINISHED", "2")
    assert tracked.data.metrics["news/f1"] == run.read_result().f1
    assert tracked.data.tags["configuration"] == run.read_manifest().configuration_hash
    history = client.get_metric_history(tracked.info.run_id, "dev/f1")
    evaluations = {line.step: line.dev_f1 for line in run.read_metrics(only_evaluations=True)}
    assert evaluations.items() <= {(metric.step, metric.value) for metric in history}
    logs = list(run.path.glob("wandb/offline-run-*/*.wandb"))
    assert len({log.name for log in logs}) == 1
    for tag in (b"dev/f1", b"news/f1"):
        assert any(tag in log.read_bytes() for log in logs)
    assert not run.list_event_files()


def test_a_diverged_run_is_tracked_as_failed(project, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{project}/mlflow.db")
    with pytest.raises(DivergenceError):
        train_model("tiny.yaml", project / "run", "train.trackers=mlflow", "train.lr=1e30")
    assert [tracked.info.status for tracked in list_mlflow_runs(project)[1]] == ["FAILED"]


def test_a_repeated_run_is_a_new_wandb_run(project):
    grid = write_grid(project, "tiny.yaml", "train: {trackers: wandb, epochs: 1}")
    run_cli("sweep", "--grid", grid)
    run_cli("sweep", "--grid", grid, "--rerun", "*")
    assert len({log.name for log in project.rglob("offline-run-*/*.wandb")}) == 2


def test_a_run_is_saved_when_a_signal_also_ends_wandb(project):
    run = RunDirectory(project / "run")
    settings = "train.trackers=wandb", "train.epochs=9999", "train.log_every=1"
    process = start_cli("train", "--config", "tiny.yaml", "--out", "run", *settings)
    wait_until(lambda: list(run.path.glob("wandb/offline-run-*/*.wandb")))
    for child in psutil.Process(process.pid).children(recursive=True):
        child.terminate()
    step = run.read_metrics()[-1].step if run.read_metrics() else 0
    wait_until(lambda: len(run.read_metrics()) > step + 20)
    process.terminate()
    output = process.communicate()[0]
    assert process.returncode == 76, output
    assert run.get_saved_step() > step


@pytest.mark.parametrize("is_unresponsive", [False, True])
def test_a_tracker_that_is_down_costs_only_a_warning(project, monkeypatch, capsys, is_unresponsive):
    has_recovered = threading.Event()

    def connect(*_):
        has_recovered.wait(600 * is_unresponsive)
        raise ConnectionError("no route to host")

    monkeypatch.setattr(mlflow, "MlflowClient", connect)
    monkeypatch.setattr(trackers, "CLOSE_TIMEOUT_SECONDS", 1)
    assert train_model("tiny.yaml", project / "run", "train.trackers=mlflow").read_result()
    assert "warning: mlflow: no " in capsys.readouterr().err
    has_recovered.set()
