"""Show a run's progress: on the terminal, in metrics.jsonl, in trackers and for `status`."""

import time

import rich.progress
from rich.console import Console

from qa_dist.runs.records import MetricsLine, Progress, RunResult
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.runs.scored_answers import ScoredAnswers
from qa_dist.training.reporting.trackers import Status, Trackers, get_tags

_HEARTBEAT_SECONDS = 5
_SAMPLE_COUNT = 8


class Monitor:
    """Does nothing. Every rank but rank 0 has one of these."""

    def log(self, message: str) -> None: ...
    def start(self, step: int, history: list[MetricsLine]) -> None: ...
    def show_progress(self, step: int, best_f1: float) -> None: ...
    def show_metrics(self, line: MetricsLine) -> None: ...
    def show_samples(self, step: int, answers: ScoredAnswers) -> None: ...
    def show_result(self, result: RunResult) -> None: ...
    def close(self, stopped_by: str | None = None) -> None: ...


class MainMonitor(Monitor):
    def __init__(self, run: RunDirectory, total_steps: int) -> None:
        self._run = run
        self._total_steps = total_steps
        self._status: Status = "FAILED"  # until it has a result
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._bar = rich.progress.Progress(
            *rich.progress.Progress.get_default_columns(),
            rich.progress.MofNCompleteColumn(),
            console=self._console,
            disable=not self._console.is_terminal,
            refresh_per_second=2,
            speed_estimate_period=600,
        )

    def log(self, message: str) -> None:
        self._console.print(message)

    def start(self, step: int, history: list[MetricsLine]) -> None:
        """Rewind the metrics to the checkpoint, so that no step appears in them twice."""
        start_count = self._run.read_progress().starts + 1
        self._progress = Progress(step=step, total_steps=self._total_steps, starts=start_count)
        self._started_at = time.monotonic()
        self._first_step = step
        self._write_heartbeat()

        self._run.write_metrics(history)
        self._trackers = Trackers(self._run, history)
        self._task = self._bar.add_task("training", total=self._total_steps, completed=step)
        if not self._bar.disable:
            self._bar.start()

    def show_progress(self, step: int, best_f1: float) -> None:
        self._bar.update(self._task, completed=step)
        step_seconds = (time.monotonic() - self._started_at) / max(step - self._first_step, 1)
        self._progress.step = step
        self._progress.seconds_left = round(step_seconds * (self._total_steps - step))
        self._progress.best_f1 = best_f1 if best_f1 >= 0 else None
        if time.monotonic() - self._last_heartbeat > _HEARTBEAT_SECONDS:
            self._write_heartbeat()

    def show_metrics(self, line: MetricsLine) -> None:
        self._run.append_metrics(line)
        self._trackers.submit(lambda tracker: tracker.log_metrics(get_tags(line), line.step))
        if line.dev_f1 is not None or self._bar.disable:
            metrics = (f"{key} {value:.4g}" for key, value in line.get_metrics().items())
            self.log(f"step {line.step}/{self._total_steps}  " + "  ".join(metrics))

    def show_samples(self, step: int, answers: ScoredAnswers) -> None:
        samples = []
        for span in answers.spans[:: max(1, len(answers.spans) // _SAMPLE_COUNT)]:
            _, question, golds = answers.key.get_record(span[0])
            answer = answers.key.corpus.get_span_text(*span)
            samples.append(f"Question:  {question}\nGold:      {golds}\nPredicted: {answer!r}")
        self._trackers.submit(lambda tracker: tracker.log_samples("\n\n".join(samples), step))

    def show_result(self, result: RunResult) -> None:
        scores = {"best/em": result.em, "best/f1": result.f1}
        self._trackers.submit(lambda tracker: tracker.log_scores(scores, result.steps))
        self._status = "FINISHED"
        self.log(f"EM {result.em:.2f}  F1 {result.f1:.2f}  in {self._run.path}")

    def close(self, stopped_by: str | None = None) -> None:
        if not self._bar.disable:
            self._bar.stop()
        self._progress.stopped_by = stopped_by
        self._write_heartbeat()
        self._trackers.close("KILLED" if stopped_by else self._status)

    def _write_heartbeat(self) -> None:
        self._run.write_progress(self._progress)
        self._last_heartbeat = time.monotonic()
