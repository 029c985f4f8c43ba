"""Derive an adaptive study's runs from its request and the results so far.

Each call replays the study from its first round, and a decision reads only the runs that came
before it. So nothing depends on the order of the jobs, or on which process asks.
"""

from collections import Counter, defaultdict
from functools import cache

from pydantic import Field

from qa_dist.config.schema import Settings
from qa_dist.config.settings import build_config
from qa_dist.data.store.encoded_file import PreparedData, is_test_role
from qa_dist.planning.seeds import select_next_seed_counts
from qa_dist.planning.stages import list_stages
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

    def start_from(self, first_run: RunDirectory, first_spec: RunSpec, seed: int) -> "RunTemplate":
        """Return the template for the run with `seed`, which starts from `first_run`."""
        inputs: Settings = {"after": first_spec.identity.configuration_hash}
        if (first_seed := first_spec.config.train.seed) != seed:
            inputs["after_seed"] = first_seed
        settings = self.settings | {"model.init_from": f"../{first_run.name}"}
        return self.model_copy(update={"settings": settings, "id_inputs": self.id_inputs | inputs})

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
    after: str | None = None  # the configuration that is its first stage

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
        self._first_stage_seed_counts: Counter[str] = Counter()  # that later stages need
        self._waiting_names: set[str] = set()  # for a run of their first stage
        self._abandoned_names: set[str] = set()  # since that run, or all their trials, diverged

        groups = defaultdict(list)
        for configuration in self.manifest.configurations:
            groups[configuration.dev_hash].append(configuration)
        configurations = {item.name: item for item in self.manifest.configurations}
        first_stages = {name: item.after for name, item in study.candidates.items() if item.after}
        names = sorted(study.candidates, key=lambda name: len(list_stages(name, first_stages)))
        for name in names:
            self._tune_configuration(configurations[name], study.candidates[name])
        for group in groups.values():
            while seed_counts := self._select_seed_counts(group):
                for configuration, count in seed_counts:
                    self._add_seeds(configuration, count)
        # Last, so that no decision reads a seed that only a later stage has called for.
        for name in filter(self._templates.__contains__, reversed(names)):
            self._add_seeds(configurations[name], self._first_stage_seed_counts[name])
        self.manifest.has_further_rounds |= bool(self._waiting_names)
        for configuration in map(configurations.__getitem__, self._abandoned_names):
            configuration.has_first_stage_diverged = not configuration.have_all_trials_diverged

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
                    self.manifest.has_further_rounds |= (
                        configuration.name not in self._abandoned_names
                    )
                    return
                finishers = rank_trials(scores)
            ranking = finishers + ranking
        if not ranking:
            configuration.have_all_trials_diverged = True
            self._abandoned_names.add(configuration.name)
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
            seed = candidate.tuning_seed
            if not (
                template := self._join_stages(configuration.name, candidate.templates[index], seed)
            ):
                return None
            spec = template.build_trial_spec(seed, fraction)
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
        group = [item for item in group if item.name not in self._abandoned_names]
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
        """Add the seeds up to `count` at once, when their first stages have all finished."""
        name = configuration.name
        seeds = self.study.candidates[name].seeds[len(configuration.runs) : count]
        templates = [self._join_stages(name, self._templates[name], seed) for seed in seeds]
        if name not in self._waiting_names:
            for seed, template in zip(seeds, templates, strict=True):
                if not template:
                    return
                configuration.runs.append((seed, self._add_run(name, template.build_spec(seed))))

    def _join_stages(self, name: str, template: RunTemplate, seed: int) -> RunTemplate | None:
        """Return the template with the run that it starts from, or None until that has finished.

        That run has the same seed. A trial, or a stage after a fixed model, takes the first seed.
        """
        if not (first_name := self.study.candidates[name].after):
            return template
        first_seeds = self.study.candidates[first_name].seeds
        index = first_seeds.index(seed) if seed in first_seeds else 0
        self._first_stage_seed_counts |= Counter({first_name: index + 1})
        first_template = self._templates.get(first_name)
        if first_template := first_template and self._join_stages(
            first_name, first_template, first_seeds[index]
        ):
            spec = first_template.build_spec(first_seeds[index])
            run = self.sweep.get_run(self._namer.name_run(first_name, spec))
            if self._read_result(run):
                return template.start_from(run, spec, seed)
            has_diverged = run.divergence_marker.exists()
        else:
            has_diverged = first_name in self._abandoned_names
        (self._abandoned_names if has_diverged else self._waiting_names).add(name)
        return None

    def _add_run(self, label: str, spec: RunSpec) -> str:
        self.specs.setdefault(name := self._namer.name_run(label, spec), spec)
        return name

    def _has_ended(self, run: RunDirectory) -> bool:
        return self._read_result(run) is not None or run.divergence_marker.exists()

    def _is_round_complete(self, configuration: Configuration) -> bool:
        """Return False during tuning, and in a dry run for predictions that are not stored yet."""
        if configuration.name in self._waiting_names:
            return False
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
