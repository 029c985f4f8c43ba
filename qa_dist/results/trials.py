"""tuning.csv: a row for each trial."""

from qa_dist.results.ranking import Entry
from qa_dist.results.tables import Row, Table
from qa_dist.sweep.run import Run


def build_tuning_table(entries: list[Entry]) -> Table:
    rows = [row for entry in entries for row in _list_trials(entry)]
    tuned_keys = list(dict.fromkeys(key for row in rows for key in row if "." in key))
    result_columns = (
        "status",
        "f1",
        "em",
        "fraction",
        "steps",
        "dataset",
        "scoring",
        "folder",
        "error",
    )
    return Table(["name", "trial", *tuned_keys, *result_columns], rows)


def _list_trials(entry: Entry) -> list[Row]:
    configuration = entry.configuration
    rows = []
    for index, trial in enumerate(configuration.trials):
        row = {"name": entry.name, "trial": index + 1, **trial.values}
        if trial.error:
            row["error"] = trial.error
        row |= {"dataset": configuration.dataset, "scoring": configuration.scoring}
        runs = [run for run in entry.trial_runs if run.trial == index]
        for run in runs:  # the last rung that it has finished remains
            if result := run.result:
                row |= {"f1": result.f1, "em": result.em, "fraction": run.fraction}
                row |= {"steps": result.steps, "folder": f"runs/{run.directory.name}"}
        rows.append(row | {"status": "chosen" if trial.is_chosen else _get_status(entry, runs)})
    return rows


def _get_status(entry: Entry, runs: list[Run]) -> str:
    if not runs:  # its first stage has not finished
        return "new"
    if (last_run := runs[-1]).state != "done":
        return last_run.state
    if last_run.result is None:
        return "failed" if last_run.trial_error else "diverged"
    is_in_last_rung = last_run.fraction == max(run.fraction for run in entry.trial_runs)
    return "waiting" if is_in_last_rung and not entry.runs else "stopped early"
