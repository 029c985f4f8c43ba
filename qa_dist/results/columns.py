"""The columns of leaderboard.csv and runs.csv. A new column needs one entry here.

docs/statistics.md describes them for users.
"""

from collections.abc import Callable
from functools import partial
from statistics import fmean, stdev
from typing import Any

from qa_dist.results.ranking import Entry, RankedRow
from qa_dist.results.tables import Row, Table
from qa_dist.sweep.manifest import Configuration
from qa_dist.sweep.run import Run

# The leaderboard has their means over seeds.
_SCORE_FIELDS = ("avna", "answerable_em", "answerable_f1", "unanswerable_em", "nll")
_COST_FIELDS = ("parameters", "train_seconds", "device_hours")
_RUN_FIELDS = ("final_loss", "steps", "best_step", "device", "world_size", "precision")

Column = Callable[[Any], Any]  # from an Entry or a Run to a cell


def build_leaderboard_table(entries: list[Entry], set_name: str) -> Table:
    """Build the leaderboard, whose columns without a set's name describe `set_name`."""
    configurations = [entry.configuration for entry in entries]
    read_ranked_row = partial(_read_ranked_row, set_name)
    columns: dict[str, Column] = {
        "rank": read_ranked_row(lambda ranked_row: ranked_row.rank),
        "dataset": lambda entry: entry.configuration.dataset if set_name == "dev" else set_name,
        "name": lambda entry: entry.name,
        "em": read_ranked_row(_aggregate_score("em")),
        "f1": read_ranked_row(_aggregate_score("f1")),
        "em_std": read_ranked_row(_aggregate_score("em", stdev, min_count=2)),
        "f1_std": read_ranked_row(_aggregate_score("f1", stdev, min_count=2)),
        "seeds": lambda entry: entry.seed_count,
        "status": lambda entry: entry.status,
        **{key: _read_setting(key) for key in find_varying_keys(configurations)},
        "f1_ci_low": read_ranked_row(_read_interval(0)),
        "f1_ci_high": read_ranked_row(_read_interval(1)),
        "f1_diff_from_best": read_ranked_row(_get_difference),
        "p_value": read_ranked_row(
            lambda ranked_row: ranked_row.comparison and ranked_row.comparison.p_value
        ),
        **{name: read_ranked_row(_aggregate_score(name)) for name in _SCORE_FIELDS},
        **{name: _aggregate_result(name) for name in _COST_FIELDS},
        "parameters": _aggregate_result("parameters", max),  # an integer, equal for all seeds
        # Of a sweep whose manifest is of format 1. The entries below replace them otherwise.
        **{name: _aggregate_result(name) for name in _list_test_fields(configurations)},
        "beats_abstaining": read_ranked_row(_beats_abstaining),
        "stale": lambda entry: any(run.is_stale for run in entry.runs) if entry.results else None,
        "best_run": _find_best_run,
        "scoring": lambda entry: entry.configuration.scored_sets[set_name].scoring,
        "verdict": read_ranked_row(lambda ranked_row: ranked_row.verdict),
        "seeds_needed": read_ranked_row(lambda ranked_row: ranked_row.missing_seed_count),
        "f1_cross_fit": read_ranked_row(
            lambda ranked_row: ranked_row.f1 if ranked_row.evaluations else None
        ),
        "selection_allowance": read_ranked_row(_get_selection_allowance),
        "same_runs_as": lambda entry: entry.same_runs_as,
        "cause": _get_cause,
        "outside_system": lambda entry: entry.is_outside_system or None,
    }
    set_names = dict.fromkeys(
        name for configuration in configurations for name in configuration.scored_sets
    )
    for name in set_names:
        if name != set_name or name != "dev":
            columns |= _build_set_columns(name)
    return _build_table(columns, entries)


def build_runs_table(entries: list[Entry]) -> Table:
    configurations = [entry.configuration for entry in entries]
    result_fields = *_SCORE_FIELDS, *_COST_FIELDS, *_list_test_fields(configurations), *_RUN_FIELDS
    columns: dict[str, Column] = {
        "dataset": lambda run: run.configuration.dataset,
        "name": lambda run: run.configuration.name,
        "seed": lambda run: run.seed,
        "status": lambda run: run.state,
        "em": _read_field("em"),
        "f1": _read_field("f1"),
        **{key: _read_setting(key) for key in find_varying_keys(configurations)},
        **{name: _read_field(name) for name in result_fields},
        "restarts": lambda run: run.restart_count,
        "vectors_file": _get_vectors_file,
        "stale": lambda run: run.result and run.is_stale,
        "job_id": lambda run: run.job_id,
        "cause": lambda run: run.cause,
        "folder": _format_run_path,
        "scoring": lambda run: run.configuration.scoring,
        "f1_cross_fit": _read_field("f1_cross_fit"),
    }
    for set_name in dict.fromkeys(
        name for configuration in configurations for name in configuration.test_sets
    ):
        scores = {
            evaluation.directory.parents[1]: evaluation.scores
            for entry in entries
            for evaluation in entry.ranked_rows[set_name].evaluations
        }
        for field in ("em", "f1"):
            columns[f"{set_name}_{field}"] = partial(_read_run_score, scores, field)
    return _build_table(columns, [run for entry in entries for run in entry.runs])


def _build_set_columns(name: str) -> dict[str, Column]:
    getters = {
        "em": _aggregate_score("em"),
        "f1": _aggregate_score("f1"),
        "f1_ci_low": _read_interval(0),
        "f1_ci_high": _read_interval(1),
        "verdict": lambda ranked_row: ranked_row.verdict,
    }
    columns = {f"{name}_{key}": _read_ranked_row(name, getter) for key, getter in getters.items()}
    columns[f"{name}_scoring"] = lambda entry: getattr(
        entry.configuration.scored_sets.get(name), "scoring", None
    )
    return columns


def _build_table(columns: dict[str, Column], items: list[Any]) -> Table:
    """Build a table with a row for each item. A row has no key for an empty cell."""
    rows: list[Row] = []
    for item in items:
        values = {name: get_value(item) for name, get_value in columns.items()}
        rows.append({name: value for name, value in values.items() if value is not None})
    return Table(list(columns), rows)


def find_varying_keys(configurations: list[Configuration]) -> list[str]:
    """Return the settings that differ between configurations, and those that were tuned."""
    settings = [
        configuration.settings for configuration in configurations if configuration.settings
    ]
    tuned_keys = {
        key
        for configuration in configurations
        for trial in configuration.trials
        for key in trial.values
    }
    return [
        key
        for key in dict.fromkeys(key for values in settings for key in values)
        if key in tuned_keys or len({str(values.get(key)) for values in settings}) > 1
    ]


def _list_test_fields(configurations: list[Configuration]) -> tuple[str, ...]:
    has_test_set = any(configuration.settings.get("data.test") for configuration in configurations)
    return ("test_em", "test_f1") if has_test_set else ()


def _read_setting(key: str) -> Column:
    return lambda item: item.configuration.settings.get(key)


def _read_field(name: str) -> Column:
    return lambda run: getattr(run.result, name) if run.result else None


def _read_run_score(scores: dict[Any, Any], field: str, run: Run) -> float | None:
    return getattr(scores.get(run.directory.path), field, None)


def _read_ranked_row(set_name: str, get_value: Callable[[RankedRow], Any]) -> Column:
    return lambda entry: get_value(entry.ranked_rows[set_name])


def _read_interval(index: int) -> Callable[[RankedRow], Any]:
    return lambda ranked_row: ranked_row.f1_interval and ranked_row.f1_interval[index]


def _aggregate_score(
    name: str, aggregate: Callable[[list[float]], float] = fmean, min_count: int = 1
) -> Callable[[RankedRow], float | None]:
    def compute_value(ranked_row: RankedRow) -> float | None:
        values = [getattr(evaluation.scores, name) for evaluation in ranked_row.evaluations]
        values = [value for value in values if value is not None]
        return aggregate(values) if len(values) >= min_count else None

    return compute_value


def _aggregate_result(name: str, aggregate: Callable[[list[float]], float] = fmean) -> Column:
    def compute_value(entry: Entry) -> float | None:
        values = [value for result in entry.results if (value := getattr(result, name)) is not None]
        return aggregate(values) if values else None

    return compute_value


def _get_difference(ranked_row: RankedRow) -> float | None:
    if ranked_row.comparison:
        return ranked_row.comparison.difference.value
    return 0.0 if ranked_row.rank else None


def _get_selection_allowance(ranked_row: RankedRow) -> float | None:
    return min(ranked_row.comparison.selection_allowance, 100.0) if ranked_row.comparison else None


def _get_cause(entry: Entry) -> str | None:
    return "every trial diverged" if entry.configuration.have_all_trials_diverged else None


def _get_vectors_file(run: Run) -> str | None:
    vectors = run.result.data.get("vectors") if run.result else None
    return vectors.file if vectors else None


def _beats_abstaining(ranked_row: RankedRow) -> bool | None:
    scores = [evaluation.scores for evaluation in ranked_row.evaluations]
    if not scores or not scores[0].abstaining_f1:
        return None
    return all(score.f1 > score.abstaining_f1 + 1e-9 for score in scores)


def _find_best_run(entry: Entry) -> str | None:
    """Return the run with the highest dev F1, on whichever set the table is ranked."""
    if not entry.results:
        return None
    scores = [result.f1 for result in entry.results]
    return _format_run_path(entry.finished_runs[scores.index(max(scores))])


def _format_run_path(run: Run) -> str:
    return f"runs/{run.directory.name}"
