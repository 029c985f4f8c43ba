"""Derive an adaptive study's runs from its request and the results so far.

Each call replays the study from its first round, and a decision reads only the runs that came
before it. So nothing depends on the order of the jobs, or on which process asks.
"""

from collections import defaultdict
from functools import cache

from pydantic import Field

from qa_dist.config.schema import Settings
from qa_dist.config.settings import build_config
from qa_dist.data.store.encoded_file import PreparedData, is_test_role
from qa_dist.planning.seeds import select_next_seed_counts
from qa_dist.planning.tuning import plan_rungs, rank_trials
from qa_dist.runs.evaluations import Evaluation, read_dev_evaluation
from qa_dist.runs.identity import hash_inputs
from qa_dist.runs.run_directory import RunDirectory, RunSpec
from qa_dist.storage import Record
from qa_dist.sweep.job_records import read_failure_cause
from qa_dist.sweep.manifest import Configuration, SweepManifest, Trial
from qa_dist.sweep.pairing import find_shared_runs, pair_scores, read_external_evaluations
from qa_dist.sweep.sweep_directory import RunNamer, SweepDirectory

TUNING_SEED = 1_000_000  # all trials share it, so that they differ only in their settings


class RunTemplate(Record):
    """Enough to create a run with any seed, without the user's files."""

    settings: Settings
    data: PreparedData
    id_inputs: Settings
    id_scheme: int

    @classmethod
    def from_spec(cls, spec: RunSpec) -> "RunTemplate":
        identity = spec.identity
        settings = spec.config.to_settings()
        return cls(
            settings=settings,
            data=spec.data,
            id_inputs=identity.inputs,
            id_scheme=identity.id_scheme,
        )

    def build_spec(self, seed: int) -> RunSpec:
        return self._build_spec({"train.seed": seed}, omitted_roles=[])

    def build_trial_spec(self, seed: int, fraction: float) -> RunSpec:
        """Return a trial's spec, without the test sets, since only the dev set selects."""
        test_roles = [role for role in self.data if is_test_role(role)]
        changes = {"train.seed": seed, "train.stop_at": fraction if fraction < 1 else None}
        return self._build_spec(changes, test_roles)

    def _build_spec(self, changes: Settings, omitted_roles: list[str]) -> RunSpec:
        config = build_config(
            self.settings | changes | {f"data.{role}": None for role in omitted_roles}
        )
        data = {role: file for role, file in self.data.items() if role not in omitted_roles}
        replaced_keys = {*changes, *omitted_roles}
        inputs = {key: value for key, value in self.id_inputs.items() if key not in replaced_keys}
        inputs |= {key: value for key, value in changes.items() if value}
        return RunSpec(config, data, hash_inputs(inputs, config, self.id_scheme))


class Candidate(Record):
    """A configuration before any decision. `templates` has one for each trial, or just one."""

    seeds: list[int]
    templates: list[RunTemplate]

    @property
    def tuning_seed(self) -> int:
        return max(self.seeds) + 1 if TUNING_SEED in self.seeds else TUNING_SEED


class Study(Record):
    """study.json: all that a job needs to start the next round."""

    manifest: SweepManifest  # its configurations have no runs
    candidates: dict[str, Candidate]  # by the configuration's name
    scheduler: str = ""
    variables: dict[str, str] = Field(default_factory=dict)  # which select the code's snapshot


class Replay:
    """`manifest` and `specs` have the runs that the results in `sweep` call for."""

    def __init__(self, study: Study, sweep: SweepDirectory) -> None:
        self.study = study
        self.sweep = sweep
        self._namer = RunNamer(sweep)
        self._read_result = cache(RunDirectory.read_result)
        self.manifest = study.manifest.model_copy(deep=True)
        self.specs: dict[str, RunSpec] = {}
        self._templates: dict[str, RunTemplate] = {}  # of those whose tuning has ended

        groups = defaultdict(list)
        for configuration in self.manifest.configurations:
            groups[configuration.dev_hash].append(configuration)
            if candidate := study.candidates.get(configuration.name):
                self._tune_configuration(configuration, candidate)
        for group in groups.values():
            while seed_counts := self._select_seed_counts(group):
                for configuration, count in seed_counts:
                    self._add_seeds(configuration, count)

    def _tune_configuration(self, configuration: Configuration, candidate: Candidate) -> None:
        """Add the trials' runs and, once one trial has won, its first seeds."""
        ranking = list(range(len(candidate.templates)))  # best first, without those that have lost
        for trial_count, fraction in plan_rungs(len(ranking)):
            finishers: list[int] = []
            while ranking and not finishers:  # if a whole rung diverges, the next best replace it
                entrants = sorted(ranking[:trial_count])
                ranking = ranking[trial_count:]
                scores = self._score_trials(configuration, entrants, fraction)
                if scores is None:
                    self.manifest.has_further_rounds = True
                    return
                finishers = rank_trials(scores)
            ranking = finishers + ranking
        if not ranking:
            configuration.have_all_trials_diverged = True
            return
        if configuration.trials:
            _adopt_trial(configuration, configuration.trials[ranking[0]])
        self._templates[configuration.name] = candidate.templates[ranking[0]]
        self._add_seeds(configuration, min(configuration.seed_stages, default=len(candidate.seeds)))

    def _score_trials(
        self, configuration: Configuration, indices: list[int], fraction: float
    ) -> dict[int, float] | None:
        """Add a rung's runs. Once all have ended, return the F1 of those that have a result."""
        candidate = self.study.candidates[configuration.name]
        runs = {}
        for index in indices:
            spec = candidate.templates[index].build_trial_spec(candidate.tuning_seed, fraction)
            name = self._add_run(f"{configuration.name} trial{index + 1}", spec)
            configuration.trials[index].runs.append((fraction, name))
            runs[index] = self.sweep.get_run(name)
        results = {index: self._read_result(run) for index, run in runs.items()}
        scores = {index: result.f1 for index, result in results.items() if result}
        errors = {
            index: read_failure_cause(self.sweep, run)
            for index, run in runs.items()
            if not self._has_ended(run)
        }
        # Where no trial works, the fault is not in their settings, and a repeat may mend it.
        if errors and not (scores and all(errors.values())):
            return None
        for index, error in errors.items():
            configuration.trials[index].error = error
        return scores

    def _select_seed_counts(self, group: list[Configuration]) -> list[tuple[Configuration, int]]:
        """Return the next stage of those on one dev set, once all their runs have ended."""
        group = [item for item in group if not item.have_all_trials_diverged]
        if not any(len(item.runs) < max(item.seed_stages, default=0) for item in group):
            return []
        if not all(map(self._is_round_complete, group)):
            self.manifest.has_further_rounds = True
            return []
        originals = find_shared_runs(group)
        rows = [
            (configuration, evaluations)
            for configuration in group
            if configuration.name not in originals
            and (evaluations := self._read_evaluations(configuration))
        ]
        if not rows:
            return []
        indices = {configuration.name: index for index, (configuration, _) in enumerate(rows)}
        indices |= {name: indices[other] for name, other in originals.items() if other in indices}
        claims = [
            (indices[claim.better], indices[claim.than])
            for claim in self.manifest.claims
            if claim.better in indices
            and indices.get(claim.than) not in (None, indices[claim.better])
        ]
        counts = select_next_seed_counts(
            pair_scores(rows, "dev"),
            [configuration.seed_stages for configuration, _ in rows],
            self.manifest.margin,
            claims,
            len(self.manifest.claims),
        )
        return [
            (item, counts[indices[item.name]]) for item in group if indices.get(item.name) in counts
        ]

    def _add_seeds(self, configuration: Configuration, count: int) -> None:
        for seed in self.study.candidates[configuration.name].seeds[
            len(configuration.runs) : count
        ]:
            spec = self._templates[configuration.name].build_spec(seed)
            configuration.runs.append((seed, self._add_run(configuration.name, spec)))

    def _add_run(self, label: str, spec: RunSpec) -> str:
        self.specs.setdefault(name := self._namer.name_run(label, spec), spec)
        return name

    def _has_ended(self, run: RunDirectory) -> bool:
        return self._read_result(run) is not None or run.divergence_marker.exists()

    def _is_round_complete(self, configuration: Configuration) -> bool:
        """Return False during tuning, and in a dry run for predictions that are not stored yet."""
        if configuration.predictions:
            return bool(self._read_evaluations(configuration))
        runs = [self.sweep.get_run(name) for _, name in configuration.runs]
        return bool(runs) and all(map(self._has_ended, runs))

    def _read_evaluations(self, configuration: Configuration) -> list[Evaluation]:
        """Return the dev evaluation of each seed, or none if a seed has diverged."""
        if configuration.predictions:
            samples = read_external_evaluations(self.sweep, configuration, "dev")
            return list(filter(None, samples)) if all(samples) else []
        runs = [self.sweep.get_run(name) for _, name in configuration.runs]
        evaluations = [
            read_dev_evaluation(run, result) for run in runs if (result := self._read_result(run))
        ]
        return evaluations if len(evaluations) == len(runs) else []


def list_future_specs(study: Study, current: SweepManifest, is_upper_bound: bool) -> list[RunSpec]:
    """Return specs that cost as much as the rounds after `current`, at least or at most."""
    specs = []
    for configuration in current.configurations:
        candidate = study.candidates.get(configuration.name)
        if not candidate or configuration.have_all_trials_diverged:
            continue
        trials = configuration.trials
        templates = candidate.templates
        reached = max((fraction for trial in trials for fraction, _ in trial.runs), default=0)
        # With a seed that no stored run has, so that no checkpoint is counted as theirs.
        unused_seed = candidate.tuning_seed + 1
        for count, fraction in plan_rungs(len(templates)):
            if fraction > reached:
                specs += [
                    template.build_trial_spec(unused_seed, fraction - reached)
                    for template in templates[:count]
                ]
                reached = fraction
        stages = configuration.seed_stages or [len(candidate.seeds)]
        seed_count = stages[-1] if is_upper_bound and current.has_further_rounds else stages[0]
        chosen = next((index for index, trial in enumerate(trials) if trial.is_chosen), 0)
        specs += [templates[chosen].build_spec(unused_seed)] * (
            seed_count - len(configuration.runs)
        )
    return specs


def _adopt_trial(configuration: Configuration, trial: Trial) -> None:
    trial.is_chosen = True
    configuration.settings |= trial.values
