"""Measure a run: its loss, throughput and scores, and the time that it has used."""

import time

from qa_dist.runs.process import count_runs_on_gpu
from qa_dist.runs.records import MetricsLine, Scores
from qa_dist.runs.schedule import Schedule
from qa_dist.training.reporting.monitor import Monitor
from qa_dist.training.steps.backends import Backend
from qa_dist.training.steps.state import TrainingState


class MetricsRecorder:
    def __init__(
        self, state: TrainingState, schedule: Schedule, backend: Backend, monitor: Monitor
    ) -> None:
        self.state = state
        self.schedule = schedule
        self.backend = backend
        self.monitor = monitor
        self._timed_until = self._logged_at = time.monotonic()
        self._unlogged_example_count = 0

    def count_step(self, example_count: int) -> None:
        self.state.unlogged_steps += 1
        self._unlogged_example_count += example_count

    def record_loss(self) -> None:
        """Record the mean loss since the last call."""
        state = self.state
        now = time.monotonic()
        self._record_line(
            loss=state.unlogged_loss / state.unlogged_steps,
            lr=self.schedule.get_learning_rate(state.step - 1),
            examples_per_second=self._unlogged_example_count / (now - self._logged_at),
        )
        state.unlogged_loss = state.unlogged_steps = self._unlogged_example_count = 0
        self._logged_at = now

    def record_evaluation(self, dev: Scores, train: Scores, seconds: float) -> None:
        self._record_line(
            dev_nll=dev.nll,
            dev_em=dev.em,
            dev_f1=dev.f1,
            dev_avna=dev.avna,
            train_nll=train.nll,
            train_em=train.em,
            train_f1=train.f1,
        )
        self.state.evaluation_seconds += seconds
        self._logged_at += seconds  # throughput counts training alone

    def record_elapsed_time(self) -> None:
        """Add the time since the last call. Runs that share a GPU each pay an equal part."""
        elapsed = time.monotonic() - self._timed_until
        self._timed_until += elapsed
        self.state.seconds += elapsed
        run_count = count_runs_on_gpu() if self.backend.on_gpu else 1
        self.state.device_seconds += elapsed * self.backend.world_size / run_count

    def _record_line(self, **metrics: float | None) -> None:
        step = self.state.step
        line = MetricsLine(step=step, epoch=step / self.schedule.steps_per_epoch, **metrics)
        self.state.history.append(line.model_dump(exclude_none=True))
        self.monitor.show_metrics(line)
