"""sweep.json: the grid as last submitted, with the runs that it has called for so far."""

from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from qa_dist.config.schema import SetName, Settings
from qa_dist.storage import Record, RelativePath
from qa_dist.sweep.names import escape_controls
from qa_dist.sweep.publication import remove_directories

DEFAULT_MARGIN = 1.0  # in F1 points

Name = Annotated[str, AfterValidator(escape_controls)]


class ScoredSet(Record):
    key: RelativePath  # scores are comparable only where it is equal
    scoring: str


class Trial(Record):
    values: Settings
    runs: list[tuple[float, RelativePath]] = Field(
        default_factory=list
    )  # each rung's fraction and directory
    is_chosen: bool = False
    error: str | None = None  # if it lost because it kept failing


class PublishedScores(Record):
    source: str
    em: float
    f1: float
    differences: list[str]  # of the sweep's settings from the paper's


class Configuration(Record):
    """Runs that differ only in their seed, or an outside system: a row of the leaderboard."""

    name: Name
    dataset: Name
    dev_hash: Annotated[RelativePath, Field(alias="dev")]  # as ScoredSet.key
    scoring: str = "squad"
    test_sets: dict[SetName, ScoredSet] = Field(default_factory=dict)
    grid: Annotated[str, Field(alias="study")]  # the grid file that defines it
    levels: dict[Name, Name]  # its value on each axis of that grid
    settings: Settings
    runs: list[tuple[int, RelativePath]]  # seed and directory name; none while it is being tuned
    seed_stages: list[int] = Field(default_factory=list)  # empty if its seeds are fixed
    trials: list[Trial] = Field(default_factory=list)
    published: PublishedScores | None = None
    after: Name | None = None  # the variant that is its first stage
    have_all_trials_diverged: bool = False  # so it gets no seeds
    has_first_stage_diverged: bool = False  # so it gets no further seeds
    # For an outside system, by set: the directory under predictions/ of each sample of its answers.
    predictions: dict[str, RelativePath | list[RelativePath]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _shorten_dataset_name(self) -> Self:
        """Replace a path, which reports would show, by the file's name and the set's key."""
        if (short_name := remove_directories(self.dataset)) != self.dataset:
            self.dataset = f"{short_name} ({self.dev_hash[:4]})"
        return self

    def list_predictions(self, set_name: str) -> list[str]:
        names = self.predictions.get(set_name, [])
        return [names] if isinstance(names, str) else names

    def is_fixed(self, set_name: str) -> bool:
        """Return whether it has one set of answers that no seed would change."""
        is_untrained = self.settings.get("train.epochs") == 0 and len(self.runs) == 1
        return (is_untrained and not self.after) or len(self.list_predictions(set_name)) == 1

    @property
    def scored_sets(self) -> dict[str, ScoredSet]:
        return {"dev": ScoredSet(key=self.dev_hash, scoring=self.scoring), **self.test_sets}


class Claim(Record):
    better: Name
    than: Name


class SweepManifest(Record):
    grid: Name
    code: str  # the hash of the launcher's training code
    configurations: list[Configuration]
    claims: list[Claim] = Field(default_factory=list)
    margin: float = DEFAULT_MARGIN
    has_further_rounds: bool = False  # results that are still missing may call for more runs
