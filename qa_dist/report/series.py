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
_COUNT_UNITS = ("B", 10**9), ("M", 10**6), ("k", 10**3)
_DURATION_UNITS = ("h", 3600), ("min", 60)

Line = tuple[list[float], list[float], list[float], list[float]]  # x, means, lows, highs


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


def format_count(count: int) -> str:
    suffix, size = next((unit for unit in _COUNT_UNITS if count >= unit[1]), ("", 1))
    return f"{float(f'{count / size:.3g}'):g}{suffix}"


def format_duration(seconds: float) -> str:
    unit, size = next(
        ((unit, size) for unit, size in _DURATION_UNITS if seconds >= 2 * size), ("s", 1)
    )
    return f"{float(f'{seconds / size:.3g}'):g} {unit}"


def compute_axis_lines(entries: list[Entry], set_name: str) -> dict[str, dict[str, Line]]:
    """Return F1 along each numeric axis: a line for each choice of the other levels, best first."""
    points: dict[str, dict[str, list[tuple[float, ...]]]] = defaultdict(lambda: defaultdict(list))
    has_several_grids = len({entry.configuration.grid for entry in entries}) > 1
    for entry in entries:
        row = entry.ranked_rows[set_name]
        levels = entry.configuration.levels
        for axis in levels:
            if row.f1_interval and (value := _get_axis_value(entry, axis)) is not None:
                words = [entry.configuration.grid] * has_several_grids + [
                    level if key == "variant" else f"{key.rpartition('.')[2]}={level}"
                    for key, level in levels.items()
                    if key != axis
                ]
                points[axis][" ".join(words)].append((value, row.f1, *row.f1_interval))
    return {
        axis: {label: _transpose_points(sorted(line)) for label, line in lines.items()}
        for axis, lines in points.items()
        if any(len(line) > 1 for line in lines.values())
    }


def _get_axis_value(entry: Entry, axis: str) -> float | None:
    if axis == "data.max_questions" and entry.results:  # it may be null, or more than there are
        return entry.results[0].train_examples
    value = entry.configuration.settings.get(axis)
    return value if type(value) in (int, float) else None


def _transpose_points(points: list[tuple[float, ...]]) -> Line:
    positions, means, lows, highs = map(list, zip(*points, strict=True))
    return positions, means, lows, highs
