"""Expand a grid file into runs."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from qa_dist.config.checks import check_config
from qa_dist.config.schema import Config, Settings, is_file_key
from qa_dist.config.settings import (
    build_config,
    flatten_settings,
    get_default_preset,
    locate_file,
    read_preset,
    read_yaml,
    require_mapping,
    resolve_file_settings,
)
from qa_dist.errors import InputError, format_suggestion
from qa_dist.planning.grid_file import (
    Design,
    Search,
    parse_search,
    parse_seed_stages,
    parse_variant_space,
)
from qa_dist.sweep.publication import remove_directories

MAX_RUNS = 10_000
GRID_KEYS = (
    *("base", "seeds", "axes", "variants", "exclude", "include"),
    *("tune", "predictions", "claims", "margin", "revisions"),
)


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


@dataclass(frozen=True)
class Grid:
    path: Path
    points: list[GridPoint]
    design: Design

    @property
    def name(self) -> str:
        return self.path.stem


@dataclass(frozen=True)
class _GridFile:
    """The keys of one file that also apply to the grids that it includes."""

    path: Path
    rules: list[dict[str, Any]]  # of `exclude`
    seed_stages: list[int]
    search: Search
    seen_variants: set[str] = field(default_factory=set)


def expand_grid(grid: str, defaults: Settings, overrides: Settings) -> Grid:
    """Settings apply in increasing precedence: `defaults`, the run's base, the grid's own
    settings, the run's variant, its axis levels, and `overrides`, which may list seeds."""
    path, design = locate_file(grid, "grid", "configs/grids"), Design()
    seeds = {}
    if "train.seed" in overrides:
        seeds["train.seed"] = _require_values(overrides["train.seed"], "train.seed", path)
    groups = (
        _expand_file(path, defaults, overrides | seed, (), design) for seed in _combine_axes(seeds)
    )
    points = list(itertools.islice(itertools.chain.from_iterable(groups), MAX_RUNS + 1))
    if len(points) > MAX_RUNS:
        raise InputError(f"{path}: the grid has over {MAX_RUNS:,} runs, which is the limit")
    if not points:
        raise InputError(f"{path}: `exclude` leaves no runs")
    return Grid(path, [_pin_revision(point, design.revisions) for point in points], design)


def _pin_revision(point: GridPoint, revisions: dict[str, str]) -> GridPoint:
    if (name := point.config.model.pretrained or "") not in revisions:
        return point
    pinned = {"model.pretrained": f"{name.partition('@')[0]}@{revisions[name]}"}
    return replace(point, config=build_config(point.config.to_settings() | pinned))


def _expand_file(
    path: Path,
    defaults: Settings,
    overrides: Settings,
    parents: tuple[_GridFile, ...],
    design: Design,
) -> Iterator[GridPoint]:
    if any(parent.path.resolve() == path.resolve() for parent in parents):
        raise InputError(f"{path}: `include` leads back to this file")
    if not (tree := read_yaml(path)):
        raise InputError(f"{path}: the file is empty")
    grid = {key: tree.pop(key) for key in GRID_KEYS if key in tree}
    for key in tree:
        if "." not in key and key not in Config.model_fields:
            known_keys = (*GRID_KEYS, *Config.model_fields)
            raise InputError(f"{path}: unknown key {key!r}{format_suggestion(key, known_keys)}")
    common_settings = resolve_file_settings(tree, path)
    stages = []
    if isinstance(grid.get("seeds"), dict):
        stages = parse_seed_stages(grid["seeds"], path)
        grid["seeds"] = list(range(1, stages[-1] + 1))
    seeds = {"train.seed": _require_values(grid["seeds"], "seeds", path)} if "seeds" in grid else {}

    rules = _require_values(grid["exclude"], "exclude", path) if grid.get("exclude") else []
    search = parse_search(grid.get("tune"), f"{path}: tune")
    if "train.seed" in overrides:  # from the command line, or from a file that includes this one
        stages = parents[-1].seed_stages if parents else []
    if parents and parents[-1].search.space:
        search = parents[-1].search
    own = _GridFile(
        path,
        [_flatten_with_base(rule, "exclude", path, "variant") for rule in rules],
        stages,
        search,
    )
    files = *parents, own
    includes = _require_values(grid["include"], "include", path) if "include" in grid else []
    for name in includes:
        included_path = locate_file(str(name), "grid", "configs/grids", path.parent)
        for seed in _combine_axes({key: seeds[key] for key in seeds.keys() - overrides.keys()}):
            include_overrides = common_settings | seed | overrides
            yield from _expand_file(included_path, defaults, include_overrides, files, design)
    if "include" not in grid or grid.keys() & {"base", "axes", "variants"}:
        yield from _expand_axes(path, grid, defaults, common_settings, seeds, overrides, files)
    overridden_axes = overrides.keys() & _flatten_with_base(grid.get("axes"), "axes", path).keys()
    design.add_file(grid, path, bool(overridden_axes) or any(parent.rules for parent in parents))
    for rule in own.rules:
        for variant in _require_values(rule.get("variant", [None]), "variant", path):
            if variant is not None and variant not in own.seen_variants:
                suggestion = format_suggestion(str(variant), own.seen_variants)
                raise InputError(f"{path}: exclude: no variant is named {variant!r}{suggestion}")


def _expand_axes(
    path: Path,
    grid: dict[str, Any],
    defaults: Settings,
    common_settings: Settings,
    seeds: dict[str, list[Any]],
    overrides: Settings,
    files: tuple[_GridFile, ...],
) -> Iterator[GridPoint]:
    variants = {
        name: _flatten_with_base(settings, f"variant {name}", path, "tune")
        for name, settings in require_mapping(grid.get("variants"), f"{path}: variants").items()
    }
    variant_spaces = {
        name: parse_variant_space(settings.pop("tune"), f"{path}: variant {name}: tune")
        for name, settings in variants.items()
        if "tune" in settings
    }
    axes: dict[str, list[Any]] = {"variant": list(variants)} if variants else {}
    for key, values in _flatten_with_base(grid.get("axes"), "axes", path).items():
        axes[key] = _require_values(values, key, path)
    axes |= seeds
    axes |= {key: [overrides[key]] for key in axes.keys() & overrides.keys()}
    if (run_count := math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise InputError(f"{path}: the grid has {run_count:,} runs; the limit is {MAX_RUNS:,}")

    for file in files:
        file.seen_variants.update(variants)
    presets: dict[str, Settings] = {}
    for combination in _combine_axes(axes):
        point_settings = variants.get(combination.get("variant", ""), {}) | combination
        default_base = get_default_preset(common_settings | point_settings | overrides)
        base = str(point_settings.pop("base", grid.get("base", default_base)))
        variant = point_settings.pop("variant", None)
        if base not in presets:
            presets[base] = read_preset(base, path.parent)
        settings = (
            defaults
            | presets[base]
            | common_settings
            | resolve_file_settings(point_settings, path)
            | overrides
        )
        config = build_config(settings)
        if any(
            _matches_exclusion(rule, base, variant, settings, config, file.path)
            for file in files
            for rule in file.rules
        ):
            continue
        check_config(config)

        displayed = config.to_settings() | {"base": Path(base).stem, "variant": variant}
        displayed_axes = [
            key for key in combination if key != "train.seed" and key not in overrides
        ]
        levels = {
            key: _escape_controls(_format_level(key, displayed.get(key))) for key in displayed_axes
        }
        name_parts = [variant, levels.get("base")] if variant else [displayed["base"]]
        name_parts += [
            f"{key.split('.')[-1]}={level}" for key, level in levels.items() if "." in key
        ]
        name = _escape_controls(" ".join(filter(None, name_parts)))
        # What the variant, an axis or the command line sets is not tuned.
        search, fixed_keys = files[-1].search, {*point_settings, *overrides}
        space = variant_spaces.get(variant or "", search.space)
        search = Search(
            {key: space[key] for key in space if key not in fixed_keys}, search.trial_count
        )
        varied_keys = frozenset(point_settings.keys() - overrides.keys())
        yield GridPoint(name, config, path.stem, levels, varied_keys, search, files[-1].seed_stages)


def _escape_controls(text: str) -> str:
    """Names reach terminals and LaTeX, where a control character would act."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


def _flatten_with_base(value: Any, section: str, path: Path, *extra_keys: str) -> dict[str, Any]:
    """Flatten settings that may also contain `base` and `extra_keys`."""
    tree = require_mapping(value, f"{path}: {section}")
    special_values = {key: tree.pop(key) for key in ("base", *extra_keys) if key in tree}
    return special_values | flatten_settings(tree, f"{path}: {section}")


def _require_values(value: Any, key: str, path: Path) -> list[Any]:
    if value in ([], ""):
        raise InputError(f"{path}: {key!r} lists no values")
    return value if isinstance(value, list) else [value]


def _combine_axes(axes: dict[str, list[Any]]) -> Iterator[dict[str, Any]]:
    return (
        dict(zip(axes, combination, strict=True))
        for combination in itertools.product(*axes.values())
    )


def _matches_exclusion(
    rule: dict[str, Any], base: str, variant: Any, settings: Settings, config: Config, path: Path
) -> bool:
    """Values are compared after conversion, so that `1e-3` excludes `0.001`."""

    def is_equal(key: str, value: Any) -> bool:
        if key in ("base", "variant"):
            return value == (base if key == "base" else variant)
        return build_config(settings | resolve_file_settings({key: value}, path)) == config

    return all(
        any(is_equal(key, value) for value in _require_values(values, key, path))
        for key, values in rule.items()
    )


def _format_level(key: str, value: Any) -> str:
    if isinstance(value, list):
        return "+".join(_format_level(key, item) for item in value)
    if is_file_key(key) and value:
        return Path(value).name
    return remove_directories(value) if isinstance(value, str) else str(value).lower()
