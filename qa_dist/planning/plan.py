"""Give each point of a grid its data, its identity and its directory."""

from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path

from qa_dist.config.checks import check_config
from qa_dist.config.code import hash_training_code
from qa_dist.config.schema import ModelConfig
from qa_dist.config.settings import build_config
from qa_dist.config.site import Site
from qa_dist.data.prepare import Log, prepare_datasets
from qa_dist.data.store.encoded_file import EncodedFile, PreparedData, get_test_sets
from qa_dist.errors import InputError
from qa_dist.planning.claims import resolve_claims
from qa_dist.planning.effective_settings import check_axes, hash_experiment, list_effective_keys
from qa_dist.planning.grid import Grid, GridPoint
from qa_dist.planning.predictions import ExternalPredictions, plan_system
from qa_dist.planning.stages import find_first_stages, list_stages
from qa_dist.planning.study import Candidate, Replay, RunTemplate, Study
from qa_dist.planning.tuning import sample_trials
from qa_dist.runs.first_stages import check_stage_data, check_stage_fit, resolve_config
from qa_dist.runs.format_1 import SpecResolver
from qa_dist.runs.identity import compute_identity
from qa_dist.runs.records import RunManifest
from qa_dist.runs.run_directory import RunDirectory, RunSpec
from qa_dist.sweep.manifest import Configuration, ScoredSet, SweepManifest, Trial
from qa_dist.sweep.sweep_directory import RunNamer, SweepDirectory


@dataclass(frozen=True)
class Plan:
    manifest: SweepManifest
    specs: dict[str, RunSpec]  # by run directory name
    study: Study | None = None  # if results decide on further runs
    external_predictions: list[ExternalPredictions] = field(default_factory=list)

    def list_models(self) -> set[ModelConfig]:
        """Return the models of every run that the plan may call for."""
        candidates = self.study.candidates.values() if self.study else ()
        configs = [
            build_config(template.settings) for item in candidates for template in item.templates
        ]
        return {
            config.model for config in (*configs, *(spec.config for spec in self.specs.values()))
        }

    def list_datasets(self) -> list[PreparedData]:
        return [spec.data for spec in self.specs.values()]

    def advance(self, sweep: SweepDirectory) -> "Plan":
        """Return the plan with the runs that the results in `sweep` call for."""
        if self.study is None:
            return self
        return replace(
            replay_study(self.study, sweep), external_predictions=self.external_predictions
        )


def replay_study(study: Study, sweep: SweepDirectory) -> Plan:
    replay = Replay(study, sweep)
    return Plan(replay.manifest, replay.specs, study)


@dataclass
class _SeedGroup:
    point: GridPoint  # the first
    specs: dict[str, RunSpec] = field(default_factory=dict)  # by run directory name
    trial_specs: list[RunSpec] = field(default_factory=list)  # without tuning, the first spec

    @property
    def first_spec(self) -> RunSpec:
        return next(iter(self.specs.values()))

    @property
    def seeds(self) -> set[int]:
        return {spec.config.train.seed for spec in self.specs.values()}


def make_plan(grid: Grid, site: Site, sweep: SweepDirectory, log: Log) -> Plan:
    """Prepare the data and identify every run. A study has no trials until it is advanced."""
    groups = _group_seeds(grid.points, site, sweep, log)
    for group in groups.values():
        group.trial_specs = _sample_specs(group.point, site, log) or [group.first_spec]
    first_stages = find_first_stages({name: group.point for name, group in groups.items()})
    for name, first_name in first_stages.items():
        _check_stages(name, groups[name], groups[first_name])
    experiments = {
        name: "".join(
            hash_experiment(groups[stage].trial_specs) for stage in list_stages(name, first_stages)
        )
        for name in groups
    }
    check_axes((groups[name].point, experiments[name]) for name in groups)
    dataset_names = _name_datasets([group.first_spec.data["dev"] for group in groups.values()])
    configurations = [_build_configuration(*item, dataset_names) for item in groups.items()]
    reference_rows = {
        configuration.dev_hash: (configuration, groups[configuration.name].first_spec.data)
        for configuration in configurations
    }
    external_predictions = []
    for name, files in grid.predictions.items():
        if name in groups:
            raise InputError(f"predictions: {name!r} is also the name of a configuration")
        for configuration, answers in plan_system(
            name, files, list(reference_rows.values()), site, log
        ):
            configurations.append(configuration)
            external_predictions += answers
    manifest = SweepManifest(
        grid=grid.path.stem,
        code=hash_training_code(),
        configurations=configurations,
        claims=resolve_claims(grid.claims, configurations, experiments, log),
        margin=grid.margin,
    )
    study = None
    if first_stages or any(point.search.space or point.seed_stages for point in grid.points):
        study = _build_study(manifest, groups, first_stages)
    specs = {
        name: spec for group in reversed(groups.values()) for name, spec in group.specs.items()
    }
    return Plan(manifest, specs, study, external_predictions)


def read_run_manifests(sweep: SweepDirectory) -> dict[RunDirectory, RunManifest]:
    """Return the manifest of every stored run, whether or not the grid has it."""
    manifests = {run: run.read_manifest() for run in sweep.list_run_directories()}
    return {run: manifest for run, manifest in manifests.items() if manifest}


def _group_seeds(
    points: list[GridPoint], site: Site, sweep: SweepDirectory, log: Log
) -> dict[str, _SeedGroup]:
    """Group the runs by a unique name. Two names for equal settings get the same runs."""
    datasets = prepare_datasets((point.config for point in points), site, log)
    resolver = SpecResolver(read_run_manifests(sweep).values(), site)
    namer = RunNamer(sweep)
    groups: dict[tuple[str, str], _SeedGroup] = {}
    for point, data in zip(points, datasets, strict=True):
        config = resolve_config(point.config, data, point.after)
        spec = resolver.resolve_spec(config, data, point.varied_keys)
        group = groups.setdefault((point.name, spec.identity.configuration_hash), _SeedGroup(point))
        if group.specs and spec.config.train.epochs == 0 and not point.after:  # it is scored once
            continue
        group.specs.setdefault(namer.name_run(point.name, spec), spec)
    _check_test_sets(list(groups.values()))
    name_counts = Counter(name for name, _ in groups)
    return {
        name if name_counts[name] == 1 else f"{name} {configuration_hash[:4]}": group
        for (name, configuration_hash), group in groups.items()
    }


def _check_stages(name: str, group: _SeedGroup, first_group: _SeedGroup) -> None:
    """Refuse a configuration that could not start from each run that its first stage may have."""
    source = f"{name!r}: after: {group.point.after}"
    if group.point.config.model.init_from:
        raise InputError(f"{source} contradicts model.init_from")
    for spec, first_spec in product(group.trial_specs, first_group.trial_specs):
        check_stage_fit(source, spec.config, first_spec.config.model)
        check_stage_data(source, spec.data, first_spec.data)
    missing_seeds = group.seeds - first_group.seeds
    if missing_seeds and (first_group.point.config.train.epochs or first_group.point.after):
        raise InputError(f"{source} has no run with train.seed={min(missing_seeds)}")


def _check_test_sets(groups: list[_SeedGroup]) -> None:
    """Refuse configurations that ask one run for different `data.evals`, which its id omits."""
    requested: dict[str, dict[str, str]] = {}
    for group in groups:
        sets = {
            name: file.comparison_key for name, file in get_test_sets(group.first_spec.data).items()
        }
        for run_name in group.specs:
            if requested.setdefault(run_name, sets) != sets:
                raise InputError(
                    f"{group.point.name!r} differs from another configuration only in data.evals; "
                    "list all the sets once, for the whole grid"
                )


def _build_configuration(
    name: str, group: _SeedGroup, dataset_names: dict[str, str]
) -> Configuration:
    point = group.point
    spec = group.first_spec
    settings = spec.config.to_settings()
    dev = spec.data["dev"]
    del settings["train.seed"]
    return Configuration(
        name=name,
        dataset=dataset_names[dev.comparison_key],
        dev_hash=dev.comparison_key,
        scoring=dev.scoring,
        test_sets={
            key: ScoredSet(key=file.comparison_key, scoring=file.scoring)
            for key, file in get_test_sets(spec.data).items()
        },
        grid=point.grid,
        levels=point.levels,
        settings=settings,
        published=point.published,
        after=point.after,
        runs=[
            (seed_spec.config.train.seed, run_name) for run_name, seed_spec in group.specs.items()
        ],
        # `exclude` may have removed some seeds.
        seed_stages=sorted({min(count, len(group.specs)) for count in point.seed_stages}),
    )


def _build_study(
    manifest: SweepManifest, groups: dict[str, _SeedGroup], first_stages: dict[str, str]
) -> Study:
    manifest = manifest.model_copy(deep=True)
    candidates = {}
    tuned_keys: set[str] = set()
    for configuration in manifest.configurations:
        if group := groups.get(configuration.name):
            # A variant may not read all of the grid's space, as a pretrained one does not.
            keys = list_effective_keys(group.point.search.space, group.trial_specs)
            tuned_keys.update(keys)
            specs: dict[str, RunSpec] = {}
            for spec in group.trial_specs:
                specs.setdefault(hash_experiment([spec]), spec)
            candidates[configuration.name] = Candidate(
                seeds=[seed for seed, _ in configuration.runs],
                templates=list(map(RunTemplate.from_spec, specs.values())),
                after=first_stages.get(configuration.name),
            )
            configuration.runs = []
            if keys:
                configuration.settings |= dict.fromkeys(keys)  # unknown until tuning ends
                configuration.trials = [
                    Trial(values={key: spec.config.to_settings().get(key) for key in keys})
                    for spec in specs.values()
                ]
    requested_keys = {key for group in groups.values() for key in group.point.search.space}
    if inert_keys := requested_keys - tuned_keys:
        raise InputError(
            f"tune: {min(inert_keys)} changes no run: its values train the same models on this "
            "data; remove it"
        )
    return Study(manifest=manifest, candidates=candidates)


def _sample_specs(point: GridPoint, site: Site, log: Log) -> list[RunSpec]:
    """Return a spec for each trial."""
    if not point.search.space:
        return []
    settings = point.config.to_settings()
    trials = sample_trials(point.search.space, point.search.trial_count)
    configs = [build_config(settings | values) for values in trials]
    for config in configs:
        check_config(config)
    specs = []
    for config, data in zip(configs, prepare_datasets(configs, site, log), strict=True):
        config = resolve_config(config, data, point.after)
        specs.append(RunSpec(config, data, compute_identity(config, data, point.varied_keys)))
    return specs


def _name_datasets(files: list[EncodedFile]) -> dict[str, str]:
    """Return each set's file name, by comparison key, with its path or scoring on a collision."""
    distinct = {file.comparison_key: file for file in files}
    short_names = {
        key: " + ".join(Path(name).name for name in file.names) for key, file in distinct.items()
    }
    names = {}
    for key, file in distinct.items():
        paths = [
            other_file.name
            for other, other_file in distinct.items()
            if short_names[other] == short_names[key]
        ]
        names[key] = short_names[key] if len(set(paths)) == 1 else file.name
        if paths.count(file.name) > 1:
            names[key] += f" ({file.scoring})"
    return names
