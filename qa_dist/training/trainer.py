"""The training loop: when to step, evaluate, checkpoint and stop."""

import math
import time

import torch

from qa_dist.config.checks import get_small_batch_warning
from qa_dist.config.code import hash_training_code
from qa_dist.errors import DivergenceError
from qa_dist.model.core.saved import copy_plugin_sources
from qa_dist.runs.records import MetricsLine, TrainingSummary
from qa_dist.runs.result_files import write_result_files
from qa_dist.runs.retention import discard_checkpoints, is_disposable
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.runs.signals import Interrupted, StopRequest
from qa_dist.training.checkpoints import Checkpointer
from qa_dist.training.probe import gpu_path
from qa_dist.training.reporting.metrics import MetricsRecorder
from qa_dist.training.reporting.monitor import MainMonitor, Monitor
from qa_dist.training.selection import ModelSelector
from qa_dist.training.steps.backends import Backend
from qa_dist.training.steps.step import Step

GPU_STEPS_BETWEEN_READS = 25  # reading a loss makes the host wait for the device


class Trainer:
    def __init__(
        self,
        run: RunDirectory,
        backend: Backend,
        step: Step,
        probe_results: gpu_path.ProbeResults,
        stop: StopRequest,
    ) -> None:
        self.run = run
        self.backend = backend
        self.stop = stop
        spec = run.read_spec()
        self.config = spec.config
        self.step = step
        self.schedule = step.schedule
        self.monitor = Monitor()
        if backend.rank == 0:
            copy_plugin_sources(run.model_directory, self.config.model)
            self.monitor = MainMonitor(run, self.schedule.total_steps)

        self.checkpointer = Checkpointer(run, self.step, backend)
        self.state = state = self.checkpointer.resume(self.monitor.log)
        self.first_step = state.step
        if hash_training_code() not in state.code:
            state.code.append(hash_training_code())
        if backend.on_gpu:
            state.gpu_path = gpu_path.choose_path(probe_results, state.gpu_path, self.monitor.log)
            gpu_path.apply_path(state.gpu_path, self.step)
        self.selector = ModelSelector(run, spec.data, self.step, backend, state)
        self.metrics = MetricsRecorder(state, self.schedule, backend, self.monitor)
        self._log_setup()
        self.monitor.start(state.step, list(map(MetricsLine.model_validate, state.history)))

    def fit(self) -> None:
        """Train to the end. When asked to stop, saves and raises Interrupted."""
        state = self.state
        has_final_checkpoint = False
        try:
            self._take_remaining_steps()
            # The final evaluation is not on the schedule. It follows the last checkpoint, so that
            # a longer run which continues from that checkpoint equals one that never stopped.
            if has_final_checkpoint := self.config.train.is_continuable:
                self._save_checkpoint()
            if state.unlogged_steps:
                self.metrics.record_loss()
            if state.evaluated_step < state.step or state.best_outcomes is None:
                self._evaluate()
        except Interrupted:
            if not has_final_checkpoint:
                self._save_checkpoint()
            raise
        self._finish_run()

    def _take_remaining_steps(self) -> None:
        state = self.state
        schedule = self.schedule
        patience = self.config.train.patience or math.inf
        while True:
            if schedule.is_evaluation_step(state.step) and state.evaluated_step < state.step:
                self._evaluate()
            if state.step >= schedule.total_steps or state.evaluations_since_best >= patience:
                return
            self.take_step()
            if self._should_synchronize(state.step):
                self._synchronize_ranks()

    def take_step(self) -> None:
        self.metrics.count_step(self.step.run(self.state.step))
        self.state.step += 1

    def _should_synchronize(self, step: int) -> bool:
        return (
            not self.backend.on_gpu
            or step % GPU_STEPS_BETWEEN_READS == 0
            or step % self.config.train.log_every == 0
            or step == self.schedule.total_steps
            or self.schedule.is_evaluation_step(step)
        )

    def _synchronize_ranks(self) -> None:
        """Gather the ranks' losses, signals and timers, so that all take the same decisions."""
        state = self.state
        report = self.step.read_loss_sum(), self.stop.signal, self.checkpointer.is_due
        losses, signals, checkpoint_requests = zip(*self.backend.gather(report), strict=True)
        state.unlogged_loss += sum(losses)
        if not math.isfinite(state.unlogged_loss):
            raise DivergenceError(f"the loss is not finite at step {state.step}; lower train.lr")

        self.metrics.record_elapsed_time()
        self.monitor.show_progress(state.step, state.best_f1)
        if state.step % self.config.train.log_every == 0:
            self.metrics.record_loss()
        if any(signals):
            raise Interrupted(max(signals))
        if any(checkpoint_requests):
            self._save_checkpoint()

    def _evaluate(self) -> None:
        start = time.monotonic()
        dev_answers, dev_scores, train_scores = self.selector.evaluate(self.stop)
        self.monitor.show_samples(self.state.step, dev_answers)
        self.metrics.record_evaluation(dev_scores, train_scores, time.monotonic() - start)

    def _save_checkpoint(self) -> None:
        self.metrics.record_elapsed_time()
        self.checkpointer.save(self.state)

    def _finish_run(self) -> None:
        self.metrics.record_elapsed_time()
        if self.backend.rank == 0:
            self.checkpointer.prune(keep_count=1)
            result = write_result_files(
                self.run,
                self.selector.get_best_dev_answers(),
                self.selector.get_cross_fit(),
                self._build_summary(),
            )
            has_trained = self.state.step > self.first_step
            if not self.config.train.is_continuable and (has_trained or is_disposable(self.run)):
                discard_checkpoints(self.run)
            self.monitor.show_result(result)

    def _log_setup(self) -> None:
        backend = self.backend
        self.monitor.log(
            f"{self.schedule.total_steps:,} steps on {backend.world_size} × {backend.device.type} "
            f"({torch.get_num_threads()} threads) in {backend.precision}"
        )
        if (count := self.step.config.micro_batch_count) > 1:
            self.monitor.log(f"each rank splits its batch into {count} micro-batches")
        if warning := get_small_batch_warning(self.config.train.batch_size, backend.world_size):
            self.monitor.log(warning)

    def _build_summary(self) -> TrainingSummary:
        state = self.state
        backend = self.backend
        losses = [line["loss"] for line in state.history if "loss" in line]
        return TrainingSummary(
            final_loss=losses[-1] if losses else None,
            steps=state.step,
            best_step=state.best_step,
            stopped_early=state.step < self.schedule.total_steps,
            parameters=self.step.parameter_count,
            train_examples=len(self.schedule.training_set.questions),
            left_out=self.schedule.training_set.left_out,
            train_seconds=state.seconds,
            evaluation_seconds=state.evaluation_seconds,
            device_hours=state.device_seconds / 3600,
            device=torch.cuda.get_device_name() if backend.on_gpu else "cpu",
            gpu_path=state.gpu_path,
            accumulation=self.step.config.micro_batch_count,
            activation_checkpointing=self.step.config.activation_checkpointing,
            world_size=backend.world_size,
            backend=self.config.train.backend,
            precision=backend.precision,
            restarts=max(self.run.read_progress().starts - 1, 0),
            resumed_from_step=self.first_step,
            code=state.code,
            torch=str(torch.__version__),
        )
