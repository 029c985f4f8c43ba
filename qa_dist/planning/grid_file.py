"""The schema of a grid file. docs/sweeps.md describes its keys."""

import math
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from qa_dist.config.schema import Config, OneOrMore
from qa_dist.config.settings import read_yaml
from qa_dist.errors import InputError, format_suggestion

_STAGE_GROWTH = 1.5

Section = Annotated[dict[str, Any], BeforeValidator(lambda value: value or {})]
Names = Annotated[list[str], OneOrMore, Field(min_length=1)]
PredictionFiles = Annotated[  # by the set's name
    dict[str, Names],
    BeforeValidator(lambda value: value if isinstance(value, dict) else {"dev": value}),
]


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, fields: Any) -> Any:
        """Refuse an unknown key, and drop those without a value."""
        if not isinstance(fields, dict):
            raise ValueError(f"expected `key: value` lines, got {str(fields)[:60]!r}")
        for key in fields.keys() - cls.model_fields.keys():
            raise ValueError(f"unknown key {key!r}{format_suggestion(key, cls.model_fields)}")
        return {key: value for key, value in fields.items() if value != ""}


class SeedRange(_Model):
    min: Annotated[int, Field(ge=2, le=1000)]
    max: Annotated[int, Field(le=1000)]

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.max < self.min:
            raise ValueError(f"max={self.max} should be at least min={self.min}")
        return self

    @property
    def stages(self) -> list[int]:
        """Return the seed counts at which an adaptive study looks at its results."""
        stages = [self.min]
        while stages[-1] < self.max:
            stages.append(min(math.ceil(stages[-1] * _STAGE_GROWTH), self.max))
        return stages


class VariantTuning(_Model):
    """A variant has no `trials` of its own, since every configuration gets the same budget."""

    space: Section = {}


class Tuning(VariantTuning):
    trials: Annotated[int, Field(ge=1, le=500)] = 12


class Variant(_Model):
    base: str | None = None
    after: str | None = None
    tune: VariantTuning | None = None
    settings: Section = {}


class ClaimRequest(_Model):
    better: str  # a configuration's name, or a pattern
    than: str


class Publication(_Model):
    source: str
    scores: dict[str, tuple[float, float]]  # EM and F1, by the configuration's name


def _split_settings(tree: Any, model: type[_Model]) -> Any:
    """Gather the keys that are settings under `settings`, and leave those that are not."""
    if not isinstance(tree, dict):
        return tree or {}
    settings = {key: tree[key] for key in tree if "." in key or key in Config.model_fields}
    for key in tree.keys() - settings.keys() - (model.model_fields.keys() - {"settings"}):
        known_keys = [*model.model_fields, *Config.model_fields]
        raise ValueError(f"unknown key {key!r}{format_suggestion(key, known_keys)}")
    return {key: tree[key] for key in tree if key not in settings} | {"settings": settings}


class GridFile(_Model):
    base: str | None = None
    include: Names | None = None
    seeds: Names | None = None
    seed_range: SeedRange | None = None  # written as `seeds: {min: ..., max: ...}`
    variants: dict[
        str, Annotated[Variant, BeforeValidator(lambda tree: _split_settings(tree, Variant))]
    ] = {}
    axes: Section = {}
    exclude: Annotated[list[Section], OneOrMore] = []
    tune: Tuning = Field(default_factory=Tuning)
    predictions: dict[str, PredictionFiles] = {}
    claims: Annotated[list[ClaimRequest], OneOrMore] = []
    margin: Annotated[float, Field(ge=0, le=100)] | None = None
    revisions: dict[str, str] = {}
    published: Publication | None = None
    settings: Section = {}

    @classmethod
    def read(cls, path: Path) -> Self:
        if not (tree := read_yaml(path)):
            raise InputError(f"{path}: the file is empty")
        try:
            fields = _split_settings(tree, cls)
            if isinstance(fields.get("seeds"), dict):
                fields["seed_range"] = fields.pop("seeds")
            return cls.model_validate(fields)
        except ValidationError as error:
            raise InputError(f"{path}: {_describe_problem(error)}") from None
        except ValueError as error:
            raise InputError(f"{path}: {error}") from None

    def list_seeds(self) -> list[str] | None:
        if self.seed_range:
            return [str(seed) for seed in range(1, self.seed_range.max + 1)]
        return self.seeds


def _describe_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    keys = [key.replace("seed_range", "seeds") for key in problem["loc"] if isinstance(key, str)]
    messages = {
        "missing": "is missing",
        "too_short": "lists no values",
        "value_error": problem["msg"].removeprefix("Value error, "),
    }
    default = f"{problem['msg'].removeprefix('Input ')}, not {problem['input']!r:.60}"
    return ": ".join([*keys, messages.get(problem["type"], default)])
