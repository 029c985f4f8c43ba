"""The values behind the figures, which the page also shows as tables."""

from collections import defaultdict
from statistics import fmean

from qa_dist.results.ranking import Entry

CURVE_TITLES = {
    "dev_f1": "F1 on dev",
    "train_f1": "F1 on a training sample",
    "dev_nll": "NLL on dev",
    "train_nll": "NLL on a training sample",
}
_DURATION_UNITS = ("h", 3600), ("min", 60)

Line = tuple[list[float], list[float], list[float], list[float]]  # epochs, means, lows, highs


class Curves:
    """One configuration's evaluations during training, over its seeds."""

    def __init__(self, entry: Entry) -> None:
        self._lines_by_epoch = defaultdict(list)
        for run in entry.runs:
            for line in run.directory.read_metrics(only_evaluations=True):
                self._lines_by_epoch[line.epoch].append(line)

    def get_line(self, key: str) -> Line:
        points = {epoch: self._get_values(epoch, key) for epoch in sorted(self._lines_by_epoch)}
        points = {epoch: values for epoch, values in points.items() if values}
        values = list(points.values())
        return (
            list(points),
            list(map(fmean, values)),
            list(map(min, values)),
            list(map(max, values)),
        )

    def list_rows(self) -> list[list[float | None]]:
        """Return a row for each evaluation: the epoch, then the mean of each curve."""
        rows: list[list[float | None]] = []
        for epoch in sorted(self._lines_by_epoch):
            columns = (self._get_values(epoch, key) for key in CURVE_TITLES)
            rows.append(
                [
                    round(epoch, 2),
                    *(round(fmean(values), 2) if values else None for values in columns),
                ]
            )
        return rows

    def _get_values(self, epoch: float, key: str) -> list[float]:
        values = (getattr(line, key) for line in self._lines_by_epoch[epoch])
        return [value for value in values if value is not None]


def compute_tuning_progress(entry: Entry) -> list[tuple[float, float]]:
    """Return the budget spent, in full runs, and the best F1 after each run of tuning."""
    progress = []
    budget = 0.0
    best_f1 = 0.0
    reached_fractions: dict[int | None, float] = defaultdict(float)
    for run in sorted(entry.trial_runs, key=lambda run: run.fraction):
        if run.result:
            budget += run.fraction - reached_fractions[run.trial]
            reached_fractions[run.trial] = run.fraction
            best_f1 = max(best_f1, run.result.f1)
            progress.append((budget, best_f1))
    return progress


def format_duration(seconds: float) -> str:
    unit, size = next(
        ((unit, size) for unit, size in _DURATION_UNITS if seconds >= 2 * size), ("s", 1)
    )
    return f"{float(f'{seconds / size:.3g}'):g} {unit}"
