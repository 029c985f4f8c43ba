"""The keys of a grid file that make it a study: seeds, tune, predictions, claims and margin."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qa_dist.config.settings import require_mapping, resolve_data_path
from qa_dist.errors import InputError, format_suggestion
from qa_dist.sweep.manifest import DEFAULT_MARGIN
from qa_dist.planning.tuning import Space, parse_space

DEFAULT_TRIAL_COUNT = 12
MAX_TRIALS, MAX_SEEDS = 500, 1000
_STAGE_GROWTH = 1.5


@dataclass(frozen=True)
class Search:
    space: Space = field(default_factory=dict)
    trial_count: int = DEFAULT_TRIAL_COUNT


@dataclass(frozen=True)
class ClaimRequest:
    better: str  # a configuration's name, or a pattern
    than: str
    is_optional: bool  # an override or an exclusion may have removed its configurations


@dataclass
class Design:
    """What a grid file and those that it includes ask for, besides their runs."""

    claims: list[ClaimRequest] = field(default_factory=list)
    predictions: dict[str, dict[str, str]] = field(default_factory=dict)  # files by system and set
    margin: float = DEFAULT_MARGIN
    revisions: dict[str, str] = field(default_factory=dict)  # the commit of each Hub name

    def add_file(self, grid: dict[str, Any], path: Path, is_narrowed: bool) -> None:
        """Included files come first, so that the including file's margin applies."""
        claims = grid.get("claims") or []
        for claim in claims if isinstance(claims, list) else [claims]:
            fields = _require_keys(claim, f"{path}: claims", required=("better", "than"))
            self.claims.append(
                ClaimRequest(str(fields["better"]), str(fields["than"]), is_narrowed)
            )
        systems = require_mapping(grid.get("predictions"), f"{path}: predictions")
        for name, files in systems.items():
            files = files if isinstance(files, dict) else {"dev": files}
            self.predictions[name] = {
                key: str(Path(str(resolve_data_path(file, path.parent))).expanduser())
                for key, file in files.items()
            }
        self.revisions |= require_mapping(grid.get("revisions"), f"{path}: revisions")
        if "margin" in grid:
            self.margin = _parse_margin(grid["margin"], path)


def parse_seed_stages(value: dict[str, Any], path: Path) -> list[int]:
    fields = _require_keys(value, f"{path}: seeds", required=("min", "max"))
    minimum = _parse_count(fields["min"], f"{path}: seeds: min", 2, MAX_SEEDS)
    maximum = _parse_count(fields["max"], f"{path}: seeds: max", minimum, MAX_SEEDS)
    return plan_seed_stages(minimum, maximum)


def plan_seed_stages(minimum: int, maximum: int) -> list[int]:
    """The seed counts at which an adaptive study looks at its results."""
    stages = [minimum]
    while stages[-1] < maximum:
        stages.append(min(math.ceil(stages[-1] * _STAGE_GROWTH), maximum))
    return stages


def parse_search(value: Any, origin: str) -> Search:
    fields = _require_keys(value, origin, optional=("trials", "space"))
    count = _parse_count(
        fields.get("trials", DEFAULT_TRIAL_COUNT), f"{origin}: trials", 1, MAX_TRIALS
    )
    return Search(parse_space(fields.get("space"), f"{origin}: space"), count)


def parse_variant_space(value: Any, origin: str) -> Space:
    """A variant has no `trials` of its own, since every configuration gets the same budget."""
    return parse_space(_require_keys(value, origin, required=("space",))["space"], origin)


def _require_keys(
    value: Any, origin: str, required: tuple[str, ...] = (), optional: tuple[str, ...] = ()
) -> dict[str, Any]:
    fields, known_keys = require_mapping(value, origin), (*required, *optional)
    for key in fields:
        if key not in known_keys:
            raise InputError(f"{origin}: unknown key {key!r}{format_suggestion(key, known_keys)}")
    for key in required:
        if key not in fields:
            raise InputError(f"{origin}: {key!r} is missing")
    return fields


def _parse_count(value: Any, origin: str, minimum: int, maximum: int) -> int:
    if not (str(value).isdecimal() and minimum <= int(value) <= maximum):
        raise InputError(
            f"{origin}: expected a whole number from {minimum} to {maximum}, got {value!r}"
        )
    return int(value)


def _parse_margin(value: Any, path: Path) -> float:
    try:
        margin = float(value)
    except (TypeError, ValueError):
        margin = math.nan
    if not 0 <= margin <= 100:
        raise InputError(f"{path}: margin: expected F1 points from 0 to 100, got {value!r}")
    return margin
