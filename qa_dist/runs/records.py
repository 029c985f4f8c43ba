"""The JSON files of a run directory. docs/training.md describes them for users."""

from pydantic import Field, PositiveInt

from qa_dist.data.store.encoded_file import EncodedFile, PreparedData
from qa_dist.runs.identity import Identity
from qa_dist.storage import Record


class RunManifest(Identity):
    """run.json, written by whoever creates the run."""

    format_version = 2

    data: PreparedData
    predecessors: list[str] = Field(default_factory=list)  # sibling runs that it may continue


class Progress(Record):
    """progress.json, written by rank 0 while it trains."""

    step: int = 0
    total_steps: int | None = None
    starts: int = 0
    seconds_left: int | None = None
    best_f1: float | None = None
    stopped_by: str | None = None  # a signal's name


class MemoryChoice(Record):
    """memory.json, written when a step under `train.accumulation=auto` runs out of memory."""

    micro_batch_size: PositiveInt
    activation_checkpointing: bool = False


class CheckpointManifest(Record):
    """A checkpoint's manifest.json. Since format 3, the best weights are a file of their own."""

    format_version = 3

    format: int = format_version
    digests: dict[str, str]  # by relative path


class MetricsLine(Record):
    """A line of metrics.jsonl, from either the training loss or an evaluation."""

    step: int
    epoch: float
    loss: float | None = None
    lr: float | None = None
    examples_per_second: float | None = None
    dev_nll: float | None = None
    dev_em: float | None = None
    dev_f1: float | None = None
    dev_avna: float | None = None
    train_nll: float | None = None
    train_em: float | None = None
    train_f1: float | None = None

    def get_metrics(self) -> dict[str, float]:
        return self.model_dump(exclude={"step"}, exclude_none=True)


class Scores(Record):
    """One model on one data set. A score is None if no question is of its kind."""

    em: float
    f1: float
    nll: float | None
    avna: float
    answerable_em: float | None
    answerable_f1: float | None
    unanswerable_em: float | None
    abstaining_f1: float  # of always answering "no answer"
    f1_cross_fit: float | None = None  # only of a run on its dev set; see scoring/cross_fit.py


class EvaluationRequest(Record):
    """evaluations.json, written by a launcher: the test sets that the run must answer."""

    sets: dict[str, EncodedFile] = Field(default_factory=dict)  # by name

    @property
    def contents(self) -> dict[str, tuple[str, str]]:
        """Return what identifies each set, without its path, which differs in a moved sweep."""
        return {name: (file.content, file.comparison_key) for name, file in self.sets.items()}


class EvaluationResult(Record):
    """An evaluation's scores.json."""

    scores: Scores | None  # None if the answers are hidden
    code: str | None = None  # the hash of the code that scored them


class TrainingSummary(Record):
    """How a run was trained."""

    final_loss: float | None  # None without any step
    steps: int
    best_step: int
    stopped_early: bool
    parameters: int
    train_examples: int
    left_out: dict[str, int]
    train_seconds: float
    evaluation_seconds: float | None = None  # a part of `train_seconds`
    device_hours: float
    device: str
    gpu_path: dict[str, bool] = Field(default_factory=dict)
    accumulation: int | None = None  # None before format 3, as is the next
    activation_checkpointing: bool | None = None
    world_size: int
    backend: str
    precision: str
    restarts: int
    resumed_from_step: int
    code: list[str]  # the hash of each version of the training code that has trained it
    torch: str


class RunResult(TrainingSummary, Scores):
    """result.json, with the dev scores. It is written last, and marks the run as finished."""

    scoring: str = "squad"
    test_em: float | None = None
    test_f1: float | None = None
    test_avna: float | None = None
    id: str
    data: PreparedData
