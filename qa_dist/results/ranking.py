"""Order a sweep's configurations on each data set, and compare each with the best."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean

from qa_dist.runs.evaluations import Evaluation, read_dev_evaluation, read_evaluation
from qa_dist.runs.records import RunResult
from qa_dist.scoring.verdicts import Comparison, Family
from qa_dist.sweep.manifest import Configuration, SweepManifest
from qa_dist.sweep.pairing import find_shared_runs, pair_scores, read_external_evaluations
from qa_dist.sweep.run import Run
from qa_dist.sweep.states import STATES
from qa_dist.sweep.sweep_directory import SweepDirectory


@dataclass
class RankedRow:
    """A configuration on one data set. It is ranked once all its runs are scored there."""

    evaluations: list[Evaluation] = field(default_factory=list)
    is_complete: bool = False
    rank: int | None = None
    f1_interval: tuple[float, float] | None = None
    comparison: Comparison | None = None  # with the best
    missing_seed_count: float | None = None  # to settle an undecided comparison; may be infinite

    @cached_property
    def f1(self) -> float:
        """Return the mean score that ranks it, which on the dev set is cross-fitted."""
        return fmean(evaluation.ranking_f1 for evaluation in self.evaluations)

    @property
    def verdict(self) -> str | None:
        if self.comparison:
            return self.comparison.verdict
        return "best" if self.rank else None

    def get_sort_key(self) -> tuple[bool, float, float]:
        if not self.evaluations:
            return False, -1, -1
        return (
            self.is_complete,
            self.f1,
            fmean(evaluation.scores.em for evaluation in self.evaluations),
        )


@dataclass
class Entry:
    """A row of the leaderboard."""

    configuration: Configuration
    runs: list[Run]  # one for each seed
    trial_runs: list[Run]
    ranked_rows: dict[str, RankedRow] = field(
        default_factory=lambda: defaultdict(RankedRow)
    )  # by set
    same_runs_as: str | None = None  # the entry that stands for it in comparisons

    @property
    def name(self) -> str:
        return self.configuration.name

    @property
    def dev(self) -> RankedRow:
        return self.ranked_rows["dev"]

    @property
    def is_outside_system(self) -> bool:
        return bool(self.configuration.predictions)

    @cached_property
    def finished_runs(self) -> list[Run]:
        return [run for run in self.runs if run.result]

    @cached_property
    def results(self) -> list[RunResult]:
        return [run.result for run in self.runs if run.result]

    @property
    def seed_count(self) -> int:
        """Count the finished runs, or an outside system's samples if it has several."""
        sample_count = len(self.configuration.list_predictions("dev"))
        return sample_count if sample_count > 1 else len(self.results)

    @property
    def status(self) -> str:
        configuration = self.configuration
        if configuration.have_all_trials_diverged or configuration.has_first_stage_diverged:
            return "failed"
        states = [run.state for run in self.runs or self.trial_runs]
        state = min(
            states, key=STATES.index, default="done" if configuration.predictions else "new"
        )
        is_tuning = self.trial_runs and not self.runs and state in ("running", "done")
        return "tuning" if is_tuning else state


@dataclass
class Ranking:
    """The complete entries on one data set, best first."""

    entries: list[Entry]
    family: Family
    indices: dict[str, int]  # into `family.scores`, by name; equal for entries that share runs

    def find_indices(self, *names: str) -> list[int] | None:
        """Return None unless it has them all."""
        if self.indices.keys() >= set(names):
            return [self.indices[name] for name in names]
        return None


def build_entries(sweep: SweepDirectory, manifest: SweepManifest, runs: list[Run]) -> list[Entry]:
    entries = {
        configuration.name: Entry(configuration, [], [])
        for configuration in manifest.configurations
    }
    for run in runs:
        if entry := entries.get(run.configuration.name):  # a launcher may have changed the grid
            (entry.runs if run.trial is None else entry.trial_runs).append(run)
    originals = find_shared_runs(manifest.configurations)
    for entry in entries.values():
        entry.same_runs_as = originals.get(entry.name)
        for set_name, scored_set in entry.configuration.scored_sets.items():
            if entry.is_outside_system:
                evaluations = read_external_evaluations(sweep, entry.configuration, set_name)
            elif set_name == "dev":
                evaluations = [
                    read_dev_evaluation(run.directory, run.result) if run.result else None
                    for run in entry.runs
                ]
            else:
                directories = (run.directory for run in entry.runs)
                evaluations = [
                    read_evaluation(directory.get_evaluation_directory(scored_set.key))
                    for directory in directories
                ]
            is_complete = bool(evaluations) and all(evaluations)
            entry.ranked_rows[set_name] = RankedRow(list(filter(None, evaluations)), is_complete)
    return list(entries.values())


def group_entries(entries: list[Entry], set_name: str) -> list[list[Entry]]:
    """Group the entries that have this set where their scores are comparable, best first."""
    groups = defaultdict(list)
    for entry in entries:
        if scored_set := entry.configuration.scored_sets.get(set_name):
            groups[scored_set.key].append(entry)
    return [
        sorted(group, key=lambda entry: entry.ranked_rows[set_name].get_sort_key(), reverse=True)
        for group in groups.values()
    ]


def rank_entries(entries: list[Entry], set_name: str, margin: float) -> list[Ranking]:
    """Rank each group of complete entries on this set, and fill in their ranks and verdicts."""
    rankings = []
    for group in group_entries(entries, set_name):
        if complete := [entry for entry in group if entry.ranked_rows[set_name].is_complete]:
            rankings.append(_compare_with_best(complete, set_name, margin))
    return rankings


def _compare_with_best(entries: list[Entry], set_name: str, margin: float) -> Ranking:
    names = {entry.name for entry in entries}
    distinct = [entry for entry in entries if entry.same_runs_as not in names]
    indices = {entry.name: index for index, entry in enumerate(distinct)}
    rows = [(entry.configuration, entry.ranked_rows[set_name].evaluations) for entry in distinct]
    scores = pair_scores(rows, set_name)
    stages = [entry.configuration.seed_stages for entry in distinct]
    family = Family.of_leaderboard(scores, stages, margin)
    for entry in entries:
        if entry.name not in indices and entry.same_runs_as:
            indices[entry.name] = indices[entry.same_runs_as]
        index = indices[entry.name]
        ranked_row = entry.ranked_rows[set_name]
        ranked_row.rank = index + 1
        ranked_row.f1_interval = scores.estimate_mean(index).clipped_interval
        if index > 0:
            ranked_row.comparison = family.compare(index, 0)
            ranked_row.missing_seed_count = family.count_missing_seeds(ranked_row.comparison)
    return Ranking(entries, family, indices)
