"""Derive an adaptive study's runs from its request and the results so far.

Each call replays the study from its first round, and a decision reads only the runs that came
before it. So nothing depends on the order of the jobs, or on which process asks.
"""

import math
from collections import defaultdict

import numpy as np
from pydantic import Field

from qa_dist.config.schema import Settings
from qa_dist.config.settings import build_config
from qa_dist.data.encoded_file import PreparedData, is_test_role
from qa_dist.runs.evaluations import read_passage_scores
from qa_dist.runs.identity import hash_inputs
from qa_dist.runs.run_directory import RunSpec
from qa_dist.scoring.statistics import PairedScores
from qa_dist.storage import Record
from qa_dist.sweep.manifest import Configuration, SweepManifest, Trial
from qa_dist.sweep.seeds import select_next_seed_counts
from qa_dist.sweep.sweep_directory import RunNamer, SweepDirectory
from qa_dist.sweep.tuning import plan_rungs, select_trials

STUDY_FILE = "study.json"
TUNING_SEED = 1_000_000  # all trials share it, so that they differ only in their settings


class RunTemplate(Record):
    """Enough to create a run with any seed, without the user's files."""

    settings: Settings
    data: PreparedData
    id_inputs: Settings
    id_scheme: int

    @classmethod
    def from_spec(cls, spec: RunSpec) -> "RunTemplate":
        identity, settings = spec.identity, spec.config.to_settings()
        return cls(
            settings=settings,
            data=spec.data,
            id_inputs=identity.inputs,
            id_scheme=identity.id_scheme,
        )

    def build_spec(self, seed: int) -> RunSpec:
        return self._build_spec({"train.seed": seed}, omitted_roles=[])

    def build_trial_spec(self, seed: int, fraction: float) -> RunSpec:
        """Only dev selects, so a trial answers no test set."""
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
        self.study, self.sweep, self._namer = study, sweep, RunNamer(sweep)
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
        survivors, scores = list(range(len(candidate.templates))), dict[int, float]()
        for rung in plan_rungs(len(survivors)):
            survivors = select_trials(scores, rung.trial_count) if scores else survivors
            outcomes = {}
            for index in survivors:
                spec = candidate.templates[index].build_trial_spec(
                    candidate.tuning_seed, rung.fraction
                )
                name = self._add_run(f"{configuration.name} trial{index + 1}", spec)
                configuration.trials[index].runs.append((rung.fraction, name))
                outcomes[index] = self._read_f1(name)
            scores = {index: f1 for index, f1 in outcomes.items() if f1 is not None}
            if len(scores) < len(survivors):
                self.manifest.has_further_rounds = True
                return
        [chosen] = select_trials(scores, 1) if scores else survivors
        if configuration.trials:
            _adopt_trial(configuration, configuration.trials[chosen])
        self._templates[configuration.name] = candidate.templates[chosen]
        self._add_seeds(configuration, min(configuration.seed_stages, default=len(candidate.seeds)))

    def _select_seed_counts(self, group: list[Configuration]) -> list[tuple[Configuration, int]]:
        """The next stage of those on one dev set, once all their current runs have ended."""
        if not any(len(each.runs) < max(each.seed_stages, default=0) for each in group):
            return []
        f1 = {each.name: [self._read_f1(name) for _, name in each.runs] for each in group}
        if any(None in f1[each.name] or not self._has_answers(each) for each in group):
            self.manifest.has_further_rounds = True
            return []
        if not (ranked := [each for each in group if -math.inf not in f1[each.name]]):
            return []
        indices = {each.name: index for index, each in enumerate(ranked)}
        claims = [
            (indices[claim.better], indices[claim.than])
            for claim in self.manifest.claims
            if claim.better in indices and claim.than in indices
        ]
        scores = PairedScores.from_tables(
            [self._read_passage_scores(each) for each in ranked],
            [bool(each.predictions) for each in ranked],
        )
        stages, claim_count = [each.seed_stages for each in ranked], len(self.manifest.claims)
        counts = select_next_seed_counts(scores, stages, self.manifest.margin, claims, claim_count)
        return [(ranked[index], count) for index, count in counts.items()]

    def _add_seeds(self, configuration: Configuration, count: int) -> None:
        for seed in self.study.candidates[configuration.name].seeds[
            len(configuration.runs) : count
        ]:
            spec = self._templates[configuration.name].build_spec(seed)
            configuration.runs.append((seed, self._add_run(configuration.name, spec)))

    def _add_run(self, label: str, spec: RunSpec) -> str:
        self.specs.setdefault(name := self._namer.name_run(label, spec), spec)
        return name

    def _read_f1(self, name: str) -> float | None:
        """None until the run has ended, and minus infinity if it diverged."""
        run = self.sweep.get_run(name)
        if result := run.read_result():
            return result.f1
        return -math.inf if run.divergence_marker.exists() else None

    def _has_answers(self, configuration: Configuration) -> bool:
        """False during tuning, and in a dry run for outside predictions that are not stored yet."""
        if name := configuration.predictions.get("dev"):
            return self.sweep.get_predictions_directory(name).exists()
        return bool(configuration.runs)

    def _read_passage_scores(self, configuration: Configuration) -> list[np.ndarray]:
        if name := configuration.predictions.get("dev"):
            return [read_passage_scores(self.sweep.get_predictions_directory(name))]
        return [
            read_passage_scores(self.sweep.get_run(name).path) for _, name in configuration.runs
        ]


def list_future_specs(study: Study, current: SweepManifest, is_most: bool) -> list[RunSpec]:
    """Stand-ins that cost as much as the rounds after `current`, at the least or at the most."""
    specs = []
    for configuration in current.configurations:
        if not (candidate := study.candidates.get(configuration.name)):
            continue
        trials, templates = configuration.trials, candidate.templates
        reached = max((fraction for trial in trials for fraction, _ in trial.runs), default=0)
        # With a seed that no stored run has, so that no checkpoint is counted as theirs.
        unused_seed = candidate.tuning_seed + 1
        for count, fraction in plan_rungs(len(templates)):
            if fraction > reached:
                specs += [
                    each.build_trial_spec(unused_seed, fraction - reached)
                    for each in templates[:count]
                ]
                reached = fraction
        stages = configuration.seed_stages or [len(candidate.seeds)]
        seed_count = stages[-1] if is_most and current.has_further_rounds else stages[0]
        chosen = next((index for index, trial in enumerate(trials) if trial.is_chosen), 0)
        specs += [templates[chosen].build_spec(unused_seed)] * (
            seed_count - len(configuration.runs)
        )
    return specs


def _adopt_trial(configuration: Configuration, trial: Trial) -> None:
    trial.is_chosen = True
    configuration.settings |= trial.values
