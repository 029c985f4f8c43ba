"""Send a run's metrics to TensorBoard, Weights & Biases or MLflow."""

import html
import os
import queue
import secrets
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from qa_dist.runs.records import MetricsLine
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.storage import Record, get_cache_root, hash_value, hold_lock

CLOSE_TIMEOUT_SECONDS = 60
_PROJECT = "qa_dist"

Status = Literal["FINISHED", "FAILED", "KILLED"]  # as MLflow names them
History = list[MetricsLine] | None  # up to the resumed checkpoint; None if training has ended


class _TrackedRun(Record):
    """mlflow.json or wandb.json, so that a resumed run continues and a repeated one does not."""

    id: str
    store: str | None = None  # MLflow's, if it is a local one


class Tracker:
    def __init__(self, run: RunDirectory, history: History) -> None:
        spec = run.read_spec()
        self.group = spec.identity.configuration_hash  # the same for all seeds
        self.settings = {
            key: value if isinstance(value, int | float | str) else str(value)
            for key, value in spec.config.to_settings().items()
            if not key.startswith("cluster.")
        }

    def log_metrics(self, metrics: dict[str, float], step: int) -> None:
        raise NotImplementedError

    def log_scores(self, scores: dict[str, float], step: int) -> None:
        """Log the scores of the kept weights."""
        self.log_metrics(scores, step)

    def log_samples(self, text: str, step: int) -> None: ...

    def close(self, status: Status) -> None:
        raise NotImplementedError


class TensorBoardTracker(Tracker):
    def __init__(self, run: RunDirectory, history: History) -> None:
        from torch.utils.tensorboard import SummaryWriter

        super().__init__(run, history)
        if history is not None:  # its files are rewritten, so that no step appears twice
            for events_file in run.list_event_files():
                events_file.unlink()
        self._writer = SummaryWriter(run.path)
        for line in history or ():
            self.log_metrics(get_tags(line), line.step)

    def log_metrics(self, metrics: dict[str, float], step: int) -> None:
        for tag, value in metrics.items():
            self._writer.add_scalar(tag, value, step)
        self._writer.flush()

    def log_scores(self, scores: dict[str, float], step: int) -> None:
        self._writer.add_hparams(self.settings, scores, run_name=".")

    def log_samples(self, text: str, step: int) -> None:
        self._writer.add_text("dev/samples", f"<pre>{html.escape(text)}</pre>", step)

    def close(self, status: Status) -> None:
        self._writer.close()


class WandbTracker(Tracker):
    def __init__(self, run: RunDirectory, history: History) -> None:
        import wandb

        super().__init__(run, history)
        record_file = run.get_tracker_file("wandb")
        if stored := _TrackedRun.read_if_valid(record_file):
            run_id = stored.id
        elif (run / "wandb").exists() and run.list_checkpoints():  # as version 0.2 derived it
            lineage = run.read_spec().identity.resume_compatibility_hash
            run_id = hash_value([str(run.path.resolve()), lineage])
        else:
            run_id = secrets.token_hex(8)
        _TrackedRun(id=run_id).write(record_file)
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            group=os.environ.get("WANDB_RUN_GROUP", self.group),
            id=run_id,
            name=run.name,
            dir=run.path,
            resume="allow",
        )
        self._run.config.update(self.settings, allow_val_change=True)

    def log_metrics(self, metrics: dict[str, float], step: int) -> None:
        self._run.log(metrics, step)

    def log_scores(self, scores: dict[str, float], step: int) -> None:
        self._run.summary.update(scores)  # W&B drops the metrics of a step that it has passed

    def close(self, status: Status) -> None:
        self._run.finish(exit_code=int(status == "FAILED"))


class MlflowTracker(Tracker):
    def __init__(self, run: RunDirectory, history: History) -> None:
        import mlflow

        super().__init__(run, history)
        record_file = run.get_tracker_file("mlflow")
        stored = _TrackedRun.read_if_valid(record_file)
        store = _resolve_local_store(mlflow.get_tracking_uri())
        if store and stored and stored.store:
            store = stored.store
        # Runs that start together would each create the store's tables and the experiment.
        with hold_lock(get_cache_root() / ".mlflow.lock"):
            self._client = mlflow.MlflowClient(store)
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
            experiment = self._client.get_experiment_by_name(name)
            experiment_id = (
                experiment.experiment_id if experiment else self._client.create_experiment(name)
            )
        if stored and self._try_resume(stored.id):
            self._run_id = stored.id
            return
        tags = {"configuration": self.group}
        self._run_id = self._client.create_run(experiment_id, None, tags, run.name).info.run_id
        _TrackedRun(id=self._run_id, store=store).write(record_file)
        parameters = [
            mlflow.entities.Param(key, str(value)) for key, value in self.settings.items()
        ]
        self._client.log_batch(self._run_id, params=parameters)
        for line in run.read_metrics() if history is None else history:
            self.log_metrics(get_tags(line), line.step)

    def _try_resume(self, run_id: str) -> bool:
        """Return False if the store lacks the run, or has it with other parameters."""
        from mlflow.exceptions import MlflowException

        try:
            parameters = self._client.get_run(run_id).data.params
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False
        if any(
            parameters.get(key, str(value)) != str(value) for key, value in self.settings.items()
        ):
            # Parameters cannot change, so a new run replays this one, which MLflow can restore.
            self._client.delete_run(run_id)
            return False
        self._client.update_run(run_id, "RUNNING")
        return True

    def log_metrics(self, metrics: dict[str, float], step: int) -> None:
        for tag, value in metrics.items():
            self._client.log_metric(self._run_id, tag, value, step=step)

    def close(self, status: Status) -> None:
        self._client.set_terminated(self._run_id, status)


TRACKERS = {"tensorboard": TensorBoardTracker, "wandb": WandbTracker, "mlflow": MlflowTracker}


class Trackers:
    """Calls each tracker in a thread of its own, so that no outage or error costs training."""

    def __init__(self, run: RunDirectory, history: History) -> None:
        names: tuple[str, ...] = run.read_config().train.trackers
        self._queues = {
            name: queue.SimpleQueue[Callable[[Tracker], Any] | None]() for name in names
        }
        self._threads = [
            threading.Thread(target=self._serve, args=[name, run, history], daemon=True)
            for name in names
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, call: Callable[[Tracker], Any] | None) -> None:
        for calls in self._queues.values():
            calls.put(call)

    def close(self, status: Status) -> None:
        self.submit(lambda tracker: tracker.close(status))
        self.submit(None)
        for name, thread in zip(self._queues, self._threads, strict=True):
            thread.join(CLOSE_TIMEOUT_SECONDS)
            if thread.is_alive():
                _warn(name, f"no answer within {CLOSE_TIMEOUT_SECONDS} s")

    def _serve(self, name: str, run: RunDirectory, history: History) -> None:
        try:
            tracker = TRACKERS[name](run, history)
        except Exception as error:
            _warn(name, error)
            return
        has_warned = False
        for call in iter(self._queues[name].get, None):
            try:
                call(tracker)
            except Exception as error:
                if not has_warned:
                    _warn(name, error)
                has_warned = True


def get_tags(line: MetricsLine) -> dict[str, float]:
    return {
        key.replace("_", "/", 1) if key.startswith(("dev_", "train_")) else f"train/{key}": value
        for key, value in line.get_metrics().items()
    }


def _resolve_local_store(uri: str) -> str | None:
    """Return a local store's URI with an absolute path. A server's URI may hold a password."""
    if uri.startswith("sqlite:///"):
        return f"sqlite:///{Path(uri.removeprefix('sqlite:///')).absolute()}"
    return uri if uri.startswith("file:/") else None


def _warn(name: str, problem: object) -> None:
    cause = " ".join(str(problem).split())
    print(f"warning: {name}: {cause:.300}; metrics.jsonl has every metric", file=sys.stderr)
