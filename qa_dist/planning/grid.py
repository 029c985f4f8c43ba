"""Expand a grid file, and those that it includes, into runs."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from qa_dist.config.checks import check_config
from qa_dist.config.plugins import add_plugin_directories
from qa_dist.config.schema import Config, Settings, is_file_key
from qa_dist.config.settings import (
    build_config,
    flatten_settings,
    get_default_preset,
    list_preset_files,
    locate_file,
    read_preset,
    resolve_data_path,
    resolve_file_settings,
)
from qa_dist.errors import InputError, format_suggestion
from qa_dist.planning.grid_file import ClaimRequest, GridFile, Variant
from qa_dist.planning.tuning import Search, parse_space
from qa_dist.runs.identity import is_result_key
from qa_dist.sweep.manifest import DEFAULT_MARGIN, PublishedScores
from qa_dist.sweep.names import escape_controls
from qa_dist.sweep.publication import remove_directories

MAX_RUNS = 10_000  # with the trials of tuning


@dataclass(frozen=True)
class GridPoint:
    """One run of a grid."""

    name: str  # shared by its seeds
    config: Config
    grid: str  # the grid file that it came from
    levels: dict[str, str]  # its level on each of that file's axes
    varied_keys: frozenset[str]  # the settings that the axes and variants set
    search: Search
    seed_stages: list[int]  # empty if its seeds are fixed
    published: PublishedScores | None
    after: str | None  # the variant from whose runs it starts


@dataclass
class Grid:
    """What a grid file and those that it includes ask for."""

    path: Path
    points: list[GridPoint] = field(default_factory=list)
    # True if an override or an exclusion may have removed the claim's configurations.
    claims: dict[ClaimRequest, bool] = field(default_factory=dict)
    predictions: dict[str, dict[str, list[str]]] = field(default_factory=dict)  # by system and set
    margin: float = DEFAULT_MARGIN
    revisions: dict[str, str] = field(default_factory=dict)  # the commit of each Hub name

    def add_study_options(self, file: GridFile, directory: Path, is_narrowed: bool) -> None:
        """Add a file's keys after those of the files that it includes, so that its own apply."""
        self.claims |= dict.fromkeys(file.claims, is_narrowed)
        for name, files in file.predictions.items():
            self.predictions[escape_controls(name)] = {
                set_name: [
                    str(Path(path).expanduser()) for path in resolve_data_path(paths, directory)
                ]
                for set_name, paths in files.items()
            }
        self.revisions |= file.revisions
        if file.margin is not None:
            self.margin = file.margin


@dataclass(frozen=True)
class _Scope:
    """A file that is being expanded, with the keys that also apply to the grids it includes."""

    path: Path
    file: GridFile
    rules: list[dict[str, Any]]  # of `exclude`
    seed_stages: list[int]
    search: Search
    seen_variants: set[str] = field(default_factory=set)


def expand_grid(name: str, defaults: Settings, overrides: Settings) -> Grid:
    """Return the grid's runs, and make the plug-ins beside its files importable.

    Settings apply in increasing precedence: `defaults`, the run's base, the grid's own settings,
    the run's variant, its axis levels, and `overrides`, which may list seeds.
    """
    grid = Grid(locate_file(name, "grid", "configs/grids"))
    points = (
        point
        for seed_override in _list_seed_overrides(overrides.get("train.seed"), grid.path)
        for point in _expand_file(grid, grid.path, defaults, overrides | seed_override, ())
    )
    grid.points = list(itertools.islice(points, MAX_RUNS + 1))
    trial_counts = {
        point.name: point.search.trial_count for point in grid.points if point.search.space
    }
    if len(grid.points) + sum(trial_counts.values()) > MAX_RUNS:
        raise InputError(f"{grid.path}: the grid has over {MAX_RUNS:,} runs and trials, the limit")
    if not grid.points:
        raise InputError(f"{grid.path}: `exclude` leaves no runs")
    grid.points = [_pin_revision(point, grid.revisions) for point in grid.points]
    return grid


def _expand_file(
    grid: Grid, path: Path, defaults: Settings, overrides: Settings, parents: tuple[_Scope, ...]
) -> Iterator[GridPoint]:
    if any(parent.path.resolve() == path.resolve() for parent in parents):
        raise InputError(f"{path}: `include` leads back to this file")
    file = GridFile.read(path)
    add_plugin_directories([path])
    stages = file.seed_range.stages if file.seed_range else []
    if "train.seed" in overrides:  # from the command line, or from a file that includes this one
        stages = parents[-1].seed_stages if parents else []
    search = Search(parse_space(file.tune.space, f"{path}: tune: space"), file.tune.trials)
    if parents and parents[-1].search.space:
        search = parents[-1].search
    rules = [_flatten_with_names(rule, f"{path}: exclude", "variant") for rule in file.exclude]
    scopes = *parents, _Scope(path, file, rules, stages, search)

    common_settings = resolve_file_settings(file.settings, path)
    for name in file.include or ():
        included_path = locate_file(name, "grid", "configs/grids", path.parent)
        for seed_override in _list_seed_overrides(file.list_seeds(), path):
            yield from _expand_file(
                grid, included_path, defaults, common_settings | seed_override | overrides, scopes
            )
            if "train.seed" in overrides:
                break
    axes = _flatten_with_names(file.axes, f"{path}: axes")
    if not file.include or file.base or axes or file.variants:
        yield from _expand_axes(axes, defaults, common_settings, overrides, scopes)
    is_narrowed = bool(overrides.keys() & axes.keys()) or any(parent.rules for parent in parents)
    grid.add_study_options(file, path.parent, is_narrowed)
    _check_excluded_variants(scopes[-1])


def _expand_axes(
    axes: dict[str, Any],
    defaults: Settings,
    common_settings: Settings,
    overrides: Settings,
    scopes: tuple[_Scope, ...],
) -> Iterator[GridPoint]:
    path = scopes[-1].path
    file = scopes[-1].file
    for scope in scopes:
        scope.seen_variants.update(file.variants)

    @cache
    def read_base(name: str) -> Settings:
        add_plugin_directories(list_preset_files(name, path.parent))
        return read_preset(name, path.parent)

    for combination in _combine_axes(axes, overrides, scopes[-1]):
        variant_name = combination.pop("variant", None)
        variant = file.variants.get(variant_name) or Variant()
        own_settings = flatten_settings(variant.settings, f"{path}: variant {variant_name}")
        own_settings |= {key: value for key, value in combination.items() if key != "base"}
        base = combination.get("base") or variant.base or file.base
        base = base or get_default_preset(common_settings | own_settings | overrides)
        file_settings = (
            read_base(base) | common_settings | resolve_file_settings(own_settings, path)
        )
        settings = defaults | file_settings | overrides
        config = build_config(settings)
        names = {"base": base, "variant": variant_name}
        if any(
            _matches_exclusion(rule, names, settings, config, scope.path)
            for scope in scopes
            for rule in scope.rules
        ):
            continue
        check_config(config)
        if variant.after and variant.after not in file.variants:
            suggestion = format_suggestion(variant.after, file.variants)
            raise InputError(f"{path}: after: no variant is named {variant.after!r}{suggestion}")

        values = config.to_settings() | {"base": Path(base).stem, "variant": variant_name}
        shown_axes = ["variant"] * bool(variant_name) + list(combination)
        levels = {
            key: escape_controls(_format_level(key, values.get(key)))
            for key in shown_axes
            if key != "train.seed" and key not in overrides
        }
        name = _format_name(levels, Path(base).stem)
        yield GridPoint(
            name=name,
            config=config,
            grid=path.stem,
            levels=levels,
            varied_keys=frozenset(own_settings.keys() - overrides.keys()),
            search=_narrow_search(scopes[-1], variant, fixed_keys={*own_settings, *overrides}),
            seed_stages=scopes[-1].seed_stages,
            published=_find_published_scores(file, name, config, file_settings),
            after=variant.after and escape_controls(variant.after),
        )


def _combine_axes(
    axes: dict[str, Any], overrides: Settings, scope: _Scope
) -> Iterator[dict[str, Any]]:
    """Yield each combination of a variant, the levels of the axes, and a seed."""
    levels: dict[str, list[Any]] = {"variant": list(scope.file.variants)}
    levels |= {key: _list_values(values, key, scope.path) for key, values in axes.items()}
    if seeds := scope.file.list_seeds():
        levels["train.seed"] = seeds
    levels = {
        key: [overrides[key]] if key in overrides else levels[key] for key in levels if levels[key]
    }
    if (run_count := math.prod(map(len, levels.values()))) > MAX_RUNS:
        raise InputError(
            f"{scope.path}: the grid has {run_count:,} runs; the limit is {MAX_RUNS:,}"
        )
    for combination in itertools.product(*levels.values()):
        yield dict(zip(levels, combination, strict=True))


def _list_seed_overrides(seeds: Any, path: Path) -> list[Settings]:
    if seeds is None:
        return [{}]
    return [{"train.seed": seed} for seed in _list_values(seeds, "train.seed", path)]


def _narrow_search(scope: _Scope, variant: Variant, fixed_keys: set[str]) -> Search:
    """Return the search without the keys that the variant, an axis or the command line sets."""
    space = scope.search.space
    if variant.tune:
        space = parse_space(variant.tune.space, f"{scope.path}: variants: tune: space")
    tuned_space = {key: entry for key, entry in space.items() if key not in fixed_keys}
    return Search(tuned_space, scope.search.trial_count)


def _find_published_scores(
    file: GridFile, name: str, config: Config, file_settings: Settings
) -> PublishedScores | None:
    """Return the scores that the file gives for this point, with the overridden settings."""
    if file.published is None or name not in file.published.scores:
        return None
    original = build_config(file_settings).to_settings()
    differences = [
        f"{key}={remove_directories(value)} (paper: {original.get(key)})"
        for key, value in config.to_settings().items()
        if is_result_key(key) and value != original.get(key)
    ]
    em, f1 = file.published.scores[name]
    return PublishedScores(source=file.published.source, em=em, f1=f1, differences=differences)


def _pin_revision(point: GridPoint, revisions: dict[str, str]) -> GridPoint:
    if (name := point.config.model.pretrained or "") not in revisions:
        return point
    pinned = {"model.pretrained": f"{name.partition('@')[0]}@{revisions[name]}"}
    return replace(point, config=build_config(point.config.to_settings() | pinned))


def _flatten_with_names(tree: dict[str, Any], origin: str, *extra_keys: str) -> dict[str, Any]:
    """Flatten settings that may be beside `base` and `extra_keys`."""
    names = {key: tree[key] for key in ("base", *extra_keys) if key in tree}
    return names | flatten_settings({key: tree[key] for key in tree if key not in names}, origin)


def _list_values(value: Any, key: str, path: Path) -> list[Any]:
    if value in ([], ""):
        raise InputError(f"{path}: {key!r} lists no values")
    return value if isinstance(value, list) else [value]


def _matches_exclusion(
    rule: dict[str, Any], names: dict[str, Any], settings: Settings, config: Config, path: Path
) -> bool:
    """Compare the values after conversion, so that `1e-3` excludes `0.001`."""

    def is_equal(key: str, value: Any) -> bool:
        if key in names:
            return value == names[key]
        return build_config(settings | resolve_file_settings({key: value}, path)) == config

    return all(
        any(is_equal(key, value) for value in _list_values(values, key, path))
        for key, values in rule.items()
    )


def _check_excluded_variants(scope: _Scope) -> None:
    for rule in filter(lambda rule: "variant" in rule, scope.rules):
        for name in map(str, _list_values(rule["variant"], "variant", scope.path)):
            if name not in scope.seen_variants:
                suggestion = format_suggestion(name, scope.seen_variants)
                raise InputError(f"{scope.path}: exclude: no variant is named {name!r}{suggestion}")


def _format_name(levels: dict[str, str], base_name: str) -> str:
    names = [levels[key] for key in ("variant", "base") if key in levels]
    parts = [f"{key.split('.')[-1]}={level}" for key, level in levels.items() if "." in key]
    return " ".join((names or [escape_controls(base_name)]) + parts)


def _format_level(key: str, value: Any) -> str:
    if isinstance(value, list):
        return "+".join(_format_level(key, item) for item in value)
    if is_file_key(key) and value:
        return Path(value).name
    return remove_directories(value) if isinstance(value, str) else str(value).lower()
