"""Estimate a sweep's GPU-hours before it starts."""

import json
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from functools import cache

from qa_dist.config.schema import ClusterConfig, Config, ModelConfig
from qa_dist.errors import InputError
from qa_dist.planning.plan import read_run_manifests
from qa_dist.runs.footprint import Footprint, estimate_footprint, read_encoder_size
from qa_dist.runs.records import RunManifest
from qa_dist.runs.run_directory import RunDirectory, RunSpec
from qa_dist.runs.schedule import Schedule
from qa_dist.storage import get_last_line
from qa_dist.sweep.sweep_directory import SweepDirectory

# Derived from the hardware's specifications. `make gpu-check` prints them beside measurements.
REFERENCE_GPU = "H100"
_START_UP_SECONDS = 10
_EVALUATION_FACTOR = 1.05
_LAUNCH_SECONDS_PER_LAYER = 250e-6
_SECONDS_PER_TIME_STEP = {"single slice": 1.2e-6, "several slices": 4e-6}  # forward and backward
_SECONDS_PER_TOKEN_PARAMETER = 4e-14
_SINGLE_SLICE_SIZE = 128


@dataclass(frozen=True)
class ModelSummary:
    parameter_count: int
    hidden_sizes: list[int]  # of each recurrent layer


@dataclass
class Cost:
    run_count: int
    step_count: int = 0
    modeled_hours: list[float] = field(default_factory=list)  # of each run that has an estimate
    measured_hours: list[float] = field(default_factory=list)

    def describe_hours(self) -> Iterator[str]:
        if hours := self.modeled_hours:
            yield (
                f"expect roughly {sum(hours):.2g} GPU-hours on an {REFERENCE_GPU} for "
                f"{len(hours)} of {self.run_count} runs, from their models' sizes"
            )
        if hours := self.measured_hours:
            yield (
                f"expect about {sum(hours):.2g} GPU-hours (on CPUs, process-hours) for "
                f"{len(hours)} of {self.run_count} runs, from finished runs of the same models"
            )


class CostEstimator:
    """For `--dry-run`. A finished run of the same model is more accurate than the cost model."""

    def __init__(
        self,
        sweep: SweepDirectory,
        replaced_runs: Container[RunDirectory],
        count_packed_runs: Callable[[ClusterConfig, Footprint], int],
    ) -> None:
        manifests = read_run_manifests(sweep)
        self._count_packed_runs = cache(count_packed_runs)
        self._measured_seconds = _get_measured_step_seconds(manifests)
        self._saved_steps = defaultdict(list)
        for run, manifest in manifests.items():
            if run not in replaced_runs:
                self._saved_steps[manifest.resume_compatibility_hash].append(run.get_saved_step())
        self._summaries: dict[ModelConfig, ModelSummary] = {}
        self._schedules: dict[object, tuple[int, float]] = {}

    def estimate_cost(self, specs: list[RunSpec]) -> Cost:
        """Estimate the remaining work. Raise InputError for a model that cannot be built."""
        models = [
            spec.config.model for spec in specs if spec.config.model.family.has_interaction_layers
        ]
        self._summaries |= summarize_models(
            [model for model in models if model not in self._summaries]
        )
        cost = Cost(len(specs))
        for spec in specs:
            total_steps, passage_length = self._measure_schedule(spec)
            saved_steps = [0, *self._saved_steps[spec.identity.resume_compatibility_hash]]
            step_count = total_steps - max(step for step in saved_steps if step <= total_steps)
            cost.step_count += step_count
            config = spec.config
            cluster = spec.config.cluster
            if step_seconds := self._measured_seconds.get(spec.identity.step_cost_hash):
                cost.measured_hours.append(step_count * step_seconds / 3600)
            elif cluster.gpus_per_node:
                packed_count = min(
                    self._count_packed_runs(cluster, estimate_footprint(spec)), len(specs)
                )
                model = _summarize_pretrained(spec) or self._summaries[config.model]
                step_seconds = estimate_step_seconds(config, model, passage_length, packed_count)
                seconds = step_count * step_seconds * _EVALUATION_FACTOR
                seconds += _START_UP_SECONDS / packed_count
                cost.modeled_hours.append(seconds * cluster.world_size / 3600)
        return cost

    def _measure_schedule(self, spec: RunSpec) -> tuple[int, float]:
        """Return the run's step count, and the mean length of a passage."""
        train = spec.config.train
        lengths = train.batch_size, train.epochs, train.max_steps, train.stop_at
        if (key := (spec.config.data, spec.data["train"].content, lengths)) not in self._schedules:
            schedule = Schedule(spec.config, spec.data)
            self._schedules[key] = schedule.total_steps, schedule.mean_passage_length
        return self._schedules[key]


def estimate_step_seconds(
    config: Config, model: ModelSummary, passage_length: float, packed_count: int
) -> float:
    """Estimate a step's share of one GPU's time. Packed runs hide latency, but not work."""
    latency = sum(
        _LAUNCH_SECONDS_PER_LAYER
        + passage_length
        * _SECONDS_PER_TIME_STEP["single slice" if size <= _SINGLE_SLICE_SIZE else "several slices"]
        for size in model.hidden_sizes
    )
    token_count = passage_length * config.train.batch_size / config.cluster.world_size
    work = token_count * model.parameter_count * _SECONDS_PER_TOKEN_PARAMETER
    return work + latency * config.train.micro_batch_count / packed_count


def summarize_models(configs: list[ModelConfig]) -> dict[ModelConfig, ModelSummary]:
    """Summarize each model in a subprocess, because building a network needs torch."""
    distinct = list(dict.fromkeys(configs))
    if not distinct:
        return {}
    process = subprocess.run(
        [sys.executable, "-m", "qa_dist.model.serving.summary"],
        input=json.dumps([config.model_dump() for config in distinct]),
        capture_output=True,
        text=True,
    )
    if process.returncode:
        cause = get_last_line(process.stderr)
        raise InputError(f"a model of this grid cannot be built: {cause}")
    summaries = json.loads(process.stdout.splitlines()[-1])
    return {
        config: ModelSummary(**summary) for config, summary in zip(distinct, summaries, strict=True)
    }


def _summarize_pretrained(spec: RunSpec) -> ModelSummary | None:
    if "pretrained" not in spec.data:
        return None
    _, parameter_count = read_encoder_size(spec.data["pretrained"].directory)
    return ModelSummary(parameter_count, hidden_sizes=[])


def _get_measured_step_seconds(manifests: dict[RunDirectory, RunManifest]) -> dict[str, float]:
    """Return the seconds of a step in the longest finished run of each step cost hash."""
    results = [
        (manifest.step_cost_hash, result)
        for run, manifest in manifests.items()
        if (result := run.read_result()) and result.steps
    ]
    results.sort(key=lambda pair: pair[1].steps)
    return {key: 3600 * result.device_hours / result.steps for key, result in results}
