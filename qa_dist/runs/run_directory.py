"""A run's directory: the one owner of its file names."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from qa_dist.config.schema import FORMAT_1_SETTINGS, Config
from qa_dist.config.settings import build_config, dump_config, flatten_settings, read_yaml
from qa_dist.data.store.encoded_file import EncodedFile, PreparedData, get_test_sets
from qa_dist.runs.identity import Identity
from qa_dist.runs.model_directory import WEIGHTS
from qa_dist.runs.records import (
    EvaluationRequest,
    EvaluationResult,
    MetricsLine,
    Progress,
    RunManifest,
    RunResult,
)
from qa_dist.storage import check_write_guards, remove_atomically, write_text


@dataclass(frozen=True)
class RunSpec:
    """Everything that decides what a run trains."""

    config: Config
    data: PreparedData
    identity: Identity


@dataclass(frozen=True)
class _Entry:
    """A descriptor for the path of a file or directory in a run's directory."""

    name: str

    def __get__(self, run: "RunDirectory", _: type) -> Path:
        return run.path / self.name


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    @property
    def name(self) -> str:
        return self.path.name

    config_file = _Entry("config.yaml")
    manifest_file = _Entry("run.json")
    result_file = _Entry("result.json")
    progress_file = _Entry("progress.json")
    result_backup_file = _Entry("result-backup.zip")
    memory_file = _Entry("memory.json")
    metrics_file = _Entry("metrics.jsonl")
    evaluation_request_file = _Entry("evaluations.json")
    assignment_file = _Entry("job.json")
    lease_file = _Entry(".owner")
    attempts_directory = _Entry("attempts")
    checkpoints_directory = _Entry("checkpoints")
    logs_directory = _Entry("logs")
    model_directory = _Entry("model")
    weights_file = _Entry(f"model/{WEIGHTS}")
    test_predictions_file = _Entry("test-predictions.json")
    cancel_marker = _Entry("cancelled")
    divergence_marker = _Entry("diverged")  # the one failure that is due to the settings
    lock_file = _Entry(".lock")  # held by the one process that may train here

    @property
    def has_weights(self) -> bool:
        return self.weights_file.exists()

    def get_tracker_file(self, tracker_name: str) -> Path:
        return self / f"{tracker_name}.json"

    def list_event_files(self) -> list[Path]:
        return list(self.path.glob("events.out.tfevents.*"))

    @property
    def is_finished(self) -> bool:
        return self.read_result() is not None and not self.list_pending_sets()

    def create(
        self, spec: RunSpec, predecessors: Sequence[str] = (), copies: Mapping[str, list[str]] = {}
    ) -> None:
        """Write the run's config and manifest.

        `predecessors` names sibling directories from whose checkpoints it may continue.

        `copies` has the paths, by role, that config.yaml gives in place of the data's own.
        """
        settings = spec.config.to_settings()
        for role, file in spec.data.items():
            names = copies.get(role) or file.names or [file.name]
            key = "model.pretrained" if role == "pretrained" else f"data.{role}"
            settings[key] = names if len(names) > 1 else names[0]
        config = build_config(settings)
        write_text(self.config_file, dump_config(config))
        identity = spec.identity.model_dump()
        manifest = RunManifest(**identity, data=spec.data, predecessors=list(predecessors))
        manifest.write(self.manifest_file)
        self.request_evaluations(spec.data)

    def request_evaluations(self, data: PreparedData) -> bool:
        """Record the test sets to score, even during training. Return whether they have changed."""
        request = EvaluationRequest(sets=get_test_sets(data))
        has_changed = request.contents != self.read_evaluation_request().contents
        if has_changed:
            request.write(self.evaluation_request_file)
        return has_changed

    def read_config(self) -> Config:
        path = self.config_file
        return build_config(FORMAT_1_SETTINGS | flatten_settings(read_yaml(path), path))

    def read_manifest(self) -> RunManifest | None:
        return RunManifest.read_if_valid(self.manifest_file)

    def read_spec(self) -> RunSpec:
        manifest = RunManifest.read(self.manifest_file)
        config = self.read_config()
        if source := config.model.init_from:  # a first stage is relative, so that a sweep can move
            model = config.model.model_copy(update={"init_from": str(self.path / source)})
            config = config.model_copy(update={"model": model})
        return RunSpec(config, manifest.data, manifest)

    def read_result(self) -> RunResult | None:
        """Return None also for a corrupt file, so that the run resumes and rewrites it."""
        return RunResult.read_if_valid(self.result_file)

    def write_result(self, result: RunResult) -> None:
        result.write(self.result_file)

    def remove_result(self) -> None:
        """Remove the result and the evaluations, since further training changes the weights."""
        self.remove_evaluations()
        self.result_file.unlink(missing_ok=True)

    def remove_evaluations(self) -> None:
        remove_atomically(self / "evaluations")
        self.test_predictions_file.unlink(missing_ok=True)

    def get_evaluation_directory(self, comparison_key: str) -> Path:
        return self / "evaluations" / comparison_key

    def has_evaluation(self, comparison_key: str) -> bool:
        path = self.get_evaluation_directory(comparison_key) / "scores.json"
        return EvaluationResult.read_if_valid(path) is not None

    def read_evaluation_request(self) -> EvaluationRequest:
        return EvaluationRequest.read_if_valid(self.evaluation_request_file) or EvaluationRequest()

    def list_pending_sets(self) -> dict[str, EncodedFile]:
        """Return the requested test sets that are not answered yet, by name."""
        sets = self.read_evaluation_request().sets.items()
        return {name: file for name, file in sets if not self.has_evaluation(file.comparison_key)}

    def read_progress(self) -> Progress:
        return Progress.read_if_valid(self.progress_file) or Progress()

    def write_progress(self, progress: Progress) -> None:
        progress.write(self.progress_file)

    def read_metrics(self, only_evaluations: bool = False) -> list[MetricsLine]:
        lines = []
        # A run that has not started has no file, and a running one may be writing its last line.
        with suppress(FileNotFoundError, ValueError):
            for text in self.metrics_file.read_text().splitlines():
                if not only_evaluations or "dev_f1" in text:
                    lines.append(MetricsLine.model_validate_json(text))
        return lines

    def write_metrics(self, lines: list[MetricsLine]) -> None:
        write_text(self.metrics_file, "".join(map(_format_metrics, lines)))

    def append_metrics(self, line: MetricsLine) -> None:
        check_write_guards()
        with self.metrics_file.open("a") as file:
            file.write(_format_metrics(line))

    def get_log_file(self, rank: int) -> Path:
        return self.logs_directory / f"rank-{rank}.log"

    def get_checkpoint_path(self, step: int) -> Path:
        return self.checkpoints_directory / f"step-{step:09d}"

    def list_checkpoints(self) -> list[Path]:
        """Return the checkpoint directories, newest first."""
        return sorted(self.checkpoints_directory.glob("step-*"), reverse=True)

    def get_saved_step(self) -> int:
        return max(map(parse_checkpoint_step, self.list_checkpoints()), default=0)


def parse_checkpoint_step(checkpoint_directory: Path) -> int:
    return int(checkpoint_directory.name.removeprefix("step-"))


def _format_metrics(line: MetricsLine) -> str:
    return json.dumps(line.model_dump(exclude_none=True)) + "\n"
