"""A study's verdicts and their limits, in plain sentences."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING

from qa_dist.data.formats.sources import is_substitute_file
from qa_dist.results.tables import Row

if TYPE_CHECKING:
    from qa_dist.results.leaderboard import Leaderboard

_MAX_LISTED_NAMES = 4


def has_cross_fit(rows: list[Row]) -> bool:
    """Return whether any row is ranked by a score that visibly differs from its F1."""
    return any(abs(row["f1_cross_fit"] - row["f1"]) >= 0.005 for row in rows if "f1" in row)


def is_explained_by_selection(row: Row, difference_column: str = "difference") -> bool:
    """Return whether an undecided gap is no larger than what selection on dev could give."""
    return 0 < abs(row.get(difference_column, 0)) <= row.get("selection_allowance", 0)


def describe_missing_seeds(row: Row) -> str:
    """Say what would settle a comparison, or nothing if it is decided."""
    if (count := row.get("seeds_needed")) is None:
        return ""
    if row.get("p_value") is None:
        return "it needs at least 2 seeds"
    if is_explained_by_selection(row):
        return "selection on the dev set could explain the gap"
    if count == math.inf:
        return "too few questions for any number of seeds"
    return f"about {count} more {'seed' if count == 1 else 'seeds'} would settle it"


def describe_claims(leaderboard: Leaderboard, rows: list[Row]) -> list[str]:
    """Describe each claim, beginning with those that hold on dev and not on a test set."""
    rows = sorted(rows, key=lambda row: not _list_unconfirmed_sets(leaderboard, row))
    return [_describe_claim(leaderboard, row) for row in rows]


def _list_unconfirmed_sets(leaderboard: Leaderboard, row: Row) -> list[str]:
    if row["verdict"] != "confirmed":
        return []
    names = leaderboard.test_set_names
    return [name for name in names if row.get(f"{name}_verdict", "confirmed") != "confirmed"]


def _describe_claim(leaderboard: Leaderboard, row: Row) -> str:
    outcome = "not supported" if row["verdict"] == "equivalent" else row["verdict"]
    if names := _list_unconfirmed_sets(leaderboard, row):
        outcome = f"not confirmed on {' or '.join(names)}, although it holds on dev"
    sentences = [f"The claim that {row['better']} is better than {row['than']} is {outcome}."]
    sides = [entry for entry in leaderboard.entries if entry.name in (row["better"], row["than"])]
    if len(tuned := [entry.name for entry in sides if entry.configuration.trials]) == 1:
        sentences.append(f"Only {tuned[0]} was tuned.")
    if "difference" not in row:
        return f"{' '.join(sentences)} It needs finished runs of its own on each side."
    details = [
        f"The difference{' on dev' if leaderboard.test_set_names else ''} is "
        f"{row['difference']:+.2f} F1 (95% interval {row['ci_low']:+.2f} to {row['ci_high']:+.2f})"
    ]
    if "p_value" in row:
        details[0] += f", p = {row['p_value']:.2g}"
    if row["verdict"] == "equivalent":
        details.append(f"the two are equivalent within {leaderboard.manifest.margin:g} F1")
    details.append(describe_missing_seeds(row))
    sentences.append(f"{'; '.join(filter(None, details))}.")
    for name in leaderboard.test_set_names:
        if verdict := row.get(f"{name}_verdict"):
            sentences.append(f"On {name} it is {row[f'{name}_difference']:+.2f} F1: {verdict}.")
    return " ".join(sentences)


def describe_ranking(rows: list[Row], margin: float, is_provisional: bool) -> list[str]:
    """Describe the verdicts of `rows`, which are those of one data set, best first."""
    if not (ranked := [row for row in rows if "rank" in row]):
        return ["No configuration has finished all its runs yet."]
    best = ranked[0]
    if all(row.get("beats_abstaining") is False for row in ranked):
        return ["No configuration does better than never answering, so the ranking means nothing."]
    leaders = [row for row in rows if row.get("f1_cross_fit", 0) > best["f1_cross_fit"]]
    scope = " among those that have finished" if leaders else " so far" if is_provisional else ""
    sentences = [
        f"{best['name']} has the highest {'cross-fit ' if has_cross_fit(ranked) else ''}F1"
        f"{scope}: {best['f1_cross_fit']:.2f} "
        f"(95% interval {best['f1_ci_low']:.2f} to {best['f1_ci_high']:.2f})."
    ]
    if leaders:
        sentences.append(
            f"{leaders[0]['name']} is higher so far, with {leaders[0]['f1_cross_fit']:.2f}, but it "
            "is not ranked until all its runs have finished."
        )
    predicates = {
        "equivalent": f"Equivalent to {best['name']}, within {margin:g} F1",
        "undecided": "Undecided, since neither a difference nor equivalence is shown",
        "worse": f"Shown to be worse than {best['name']}",
    }
    for verdict, predicate in predicates.items():
        if names := [row["name"] for row in ranked if row["verdict"] == verdict]:
            if len(names) > _MAX_LISTED_NAMES:
                names[_MAX_LISTED_NAMES - 1 :] = [f"and {len(names) - _MAX_LISTED_NAMES + 1} more"]
            sentences.append(f"{predicate}: {'; '.join(names)}.")
    return sentences + _explain_large_undecided_gaps(ranked)


def _explain_large_undecided_gaps(ranked: list[Row]) -> list[str]:
    """Say why a row is undecided although it ranks below one that is shown to be worse."""
    lower_rows = itertools.dropwhile(lambda row: row["verdict"] != "worse", ranked)
    sentences = []
    for row in (row for row in lower_rows if row["verdict"] == "undecided"):
        if "p_value" not in row:
            reason = "it has only one seed"
        elif is_explained_by_selection(row, "f1_diff_from_best"):
            reason = "selection on the dev set could explain the gap"
        elif "f1_std" in row:
            reason = f"its {row['seeds']} seeds vary by ± {row['f1_std']:.1f} F1"
        else:
            reason = "its gap varies more from passage to passage"
        gap = -row["f1_diff_from_best"]
        sentences.append(f"{row['name']} is {gap:.1f} F1 behind but undecided, because {reason}.")
    return sentences[:_MAX_LISTED_NAMES]


def describe_progress(leaderboard: Leaderboard) -> str:
    runs = leaderboard.runs
    done_count = sum(run.state == "done" for run in runs)
    if pending_count := sum(run.state != "done" and bool(run.result) for run in runs):
        return (
            f"{done_count + pending_count} of {len(runs)} runs trained, of which {pending_count} "
            "have yet to answer a test set"
        )
    return f"{done_count} of {len(runs)} runs finished"


def list_caveats(leaderboard: Leaderboard) -> list[str]:
    """Return the limitations to display with the table."""
    caveats = []
    rows = leaderboard.table.rows
    if leaderboard.is_provisional:
        caveats.append("The sweep is not finished, so ranks and verdicts are provisional.")
    fixed_names = {
        entry.name for entry in leaderboard.entries if entry.configuration.is_fixed("dev")
    }
    if any(row["seeds"] == 1 and "rank" in row and row["name"] not in fixed_names for row in rows):
        caveats.append(
            "With one seed, seed noise is unknown: the interval covers only the choice of "
            "questions, and the verdict is undecided."
        )
    if has_cross_fit(rows):
        caveats.append(
            "Ranks, intervals and verdicts use cross-fit F1, which leaves out what a run gains by "
            "choosing its checkpoint on the same questions."
        )
    if any(item.selection_bound for entry in leaderboard.entries for item in entry.dev.evaluations):
        caveats.append(
            "Runs from an earlier release have no cross-fit, so a gap that their choice of "
            "checkpoint could explain is undecided; --rerun stale repeats them."
        )
    if fixed_names:
        caveats.append(
            "A single file of predictions and a model that is not trained have no seeds: their "
            "intervals cover only the choice of questions."
        )
    for set_name in leaderboard.test_set_names:
        for ranking in leaderboard.rankings[set_name]:
            for entry in ranking.entries:
                if entry.dev.rank == 1 and entry.ranked_rows[set_name].verdict == "worse":
                    winner = ranking.entries[0].name
                    caveats.append(
                        f"{entry.name} is best on dev, but worse than {winner} on {set_name}."
                    )
    results = [run.result for run in leaderboard.runs if run.result]
    files = {
        file.name: file.file.rpartition("/")[2]
        for result in results
        for file in result.data.values()
    }
    if any(name.startswith("synthetic") for name in files):
        caveats.append("The data is synthetic: these scores say nothing about SQuAD.")
    return caveats + [
        f"{name} was read from {file}."
        for name, file in files.items()
        if is_substitute_file(name, file)
    ]
