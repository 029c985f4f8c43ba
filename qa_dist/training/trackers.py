"""Send a run's metrics to TensorBoard, Weights & Biases or MLflow, through Accelerate."""

import html
import os
import secrets
from contextlib import nullcontext

from accelerate import tracking

from qa_dist.config.schema import Config
from qa_dist.runs.records import MetricsLine
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.storage import Record, get_cache_root, hash_value, hold_lock

_PROJECT = "qa_dist"


class _TrackedRun(Record):
    """mlflow.json or wandb.json, so that a resumed run continues and a repeated one does not."""

    id: str


class Trackers:
    def __init__(self, run: RunDirectory, config: Config, history: list[MetricsLine]) -> None:
        """`history` has the lines up to the checkpoint that the run resumes from."""
        self._settings = {
            key: value if isinstance(value, int | float | str) else str(value)
            for key, value in config.to_settings().items()
            if not key.startswith("cluster.")
        }
        starters = {
            "tensorboard": _start_tensorboard,
            "wandb": _start_wandb,
            "mlflow": _start_mlflow,
        }
        self._trackers = {name: starters[name](run) for name in config.train.trackers}
        self._tensorboard = self._trackers.get("tensorboard")
        for name, tracker in self._trackers.items():
            if name == "tensorboard":  # its files are rewritten, so that no step appears twice
                for line in history:
                    tracker.log(_get_tags(line), step=line.step)
            elif name == "wandb" or not tracker.tracker.data.params:  # MLflow's cannot change
                tracker.store_init_configuration(self._settings)

    def log_metrics(self, line: MetricsLine) -> None:
        for tracker in self._trackers.values():
            tracker.log(_get_tags(line), step=line.step)

    def log_samples(self, step: int, text: str) -> None:
        if self._tensorboard:
            self._tensorboard.log({"dev/samples": f"<pre>{html.escape(text)}</pre>"}, step=step)

    def log_result(self, step: int, em: float, f1: float) -> None:
        scores = {"best/em": em, "best/f1": f1}
        for name, tracker in self._trackers.items():
            if name == "tensorboard":
                tracker.writer.add_hparams(self._settings, scores, run_name=".")
            else:
                tracker.log(scores, step=step)

    def close(self) -> None:
        for tracker in self._trackers.values():
            tracker.finish()


def _start_tensorboard(run: RunDirectory) -> tracking.GeneralTracker:
    for events_file in run.path.glob("events.out.tfevents.*"):
        events_file.unlink()
    tracker = tracking.TensorBoardTracker(".", run.path)
    tracker.start()
    return tracker


def _start_wandb(run: RunDirectory) -> tracking.GeneralTracker:
    if stored := _TrackedRun.read_if_valid(run / "wandb.json"):
        run_id = stored.id
    elif (run / "wandb").exists() and run.list_checkpoints():  # as an earlier release derived it
        lineage = run.read_spec().identity.resume_compatibility_hash
        run_id = hash_value([str(run.path.resolve()), lineage])
    else:
        run_id = secrets.token_hex(8)
    _TrackedRun(id=run_id).write(run / "wandb.json")
    project = os.environ.get("WANDB_PROJECT", _PROJECT)
    tracker = tracking.WandBTracker(project, id=run_id, name=run.name, dir=run.path, resume="allow")
    tracker.start()
    return tracker


def _start_mlflow(run: RunDirectory) -> tracking.GeneralTracker:
    stored = _TrackedRun.read_if_valid(run / "mlflow.json")
    tracker = tracking.MLflowTracker(_PROJECT, run_id=stored and stored.id, run_name=run.name)
    # Runs that start together would each create the store's tables and the experiment.
    with nullcontext() if stored else hold_lock(get_cache_root() / ".mlflow.lock"):
        tracker.start()
    _TrackedRun(id=tracker.tracker.info.run_id).write(run / "mlflow.json")
    return tracker


def _get_tags(line: MetricsLine) -> dict[str, float]:
    return {
        key.replace("_", "/", 1) if key.startswith(("dev_", "train_")) else f"train/{key}": value
        for key, value in line.get_figures().items()
    }
