"""Every setting, with its type and default. The default model is the `bidaf-char` preset's."""

from functools import cache
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from qa_dist.config.families import ENCODER_FAMILY, HYBRID_FAMILY, WORD_FAMILY, Family

Settings = dict[str, Any]  # flat, under dotted keys: {"model.cell": "gru"}

DEFAULT_DROPOUT = 0.2

Fraction = Annotated[float, Field(ge=0, lt=1)]
SingleLine = Annotated[str, Field(pattern=r"^[^\r\n]*$")]  # a newline would end an #SBATCH line
OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
# Formats 1 and 2 may store `widened`, which computed what `stock` does.
StoredKernels = BeforeValidator(lambda value: "stock" if value == "widened" else value)
# A name, a path, a glob or a directory; or a list of these.
QuestionFiles = str | Annotated[tuple[str, ...], Field(min_length=1)]
SetName = Annotated[str, Field(pattern=r"^\w[\w-]*$")]
Scoring = Literal[
    "auto",
    "squad",
    "korquad",
    "jsquad",
    "cmrc",
    "mlqa-ar",
    "mlqa-de",
    "mlqa-en",
    "mlqa-es",
    "mlqa-hi",
    "mlqa-vi",
    "mlqa-zh",
    "characters",
]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def __hash__(self) -> int:
        return hash(self.model_dump_json())  # the default cannot hash a dict field


class DataConfig(Section):
    train: QuestionFiles = "squad-2.0-train"
    dev: QuestionFiles = "squad-2.0-course-dev"
    test: QuestionFiles | None = None
    evals: dict[SetName, QuestionFiles] = {}
    vectors: str | None = "glove-840b-300d"
    lookup: Literal["lower", "cased"] = "cased"
    tokens: Literal["auto", "words", "mixed", "characters"] = "auto"
    scoring: Scoring = "auto"
    max_questions: PositiveInt | None = None
    sample_seed: Annotated[int, Field(ge=0, lt=2**32)] | Literal["train"] = 0
    long_examples: Literal["keep", "skip_rare", "skip"] = "keep"
    max_passage_tokens: PositiveInt | None = 400
    window_overlap: PositiveInt | None = None
    max_question_tokens: PositiveInt | None = 50
    max_answer_tokens: PositiveInt | None = 30

    @property
    def question_files(self) -> dict[str, QuestionFiles]:
        """Return the files of each set of questions, by role."""
        files = {"train": self.train, "dev": self.dev, "test": self.test}
        files |= {f"evals.{name}": names for name, names in self.evals.items()}
        return {role: names for role, names in files.items() if names}


class ModelConfig(Section):
    pretrained: str | None = None
    init_from: str | None = None
    hybrid: bool = False
    lora_rank: Annotated[int, Field(ge=0, le=4096)] = 0
    frozen_layers: NonNegativeInt = 0
    network: str = "bidaf"
    embedding: str = "words"
    encoder: str = "rnn"
    attention: str = "bidaf"
    modeling: str = "rnn"
    head: str = "bidaf"
    options: dict[str, Any] = {}
    question_to_context: Literal["max", "softmax"] = "softmax"
    coattention_size: PositiveInt | None = None
    cell: Literal["lstm", "gru"] = "lstm"
    hidden_size: Annotated[int, Field(ge=2, le=4096)] = 100
    modeling_layers: Annotated[int, Field(ge=0, le=64)] = 2
    projection: bool = True
    highway_layers: NonNegativeInt = 2
    characters: bool = True
    char_size: PositiveInt = 64
    char_widths: Annotated[tuple[PositiveInt, ...], OneOrMore, Field(min_length=1)] = (5,)
    dropout: Fraction | None = DEFAULT_DROPOUT  # None keeps a pretrained encoder's own
    dropout_on: Literal["scores", "inputs"] = "scores"
    max_span: PositiveInt | None = None
    no_answer_odds: PositiveFloat | None = None
    residual: bool = False
    reattention: bool = False
    self_attention: bool = False
    verifier: bool = False
    match_flag: bool = False
    word_shape: bool = False
    tuned_words: NonNegativeInt = 0

    @model_validator(mode="before")
    @classmethod
    def _fill_dropout(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("dropout") is None:
            return fields | {"dropout": None if fields.get("pretrained") else DEFAULT_DROPOUT}
        return fields

    @property
    def family(self) -> Family:
        if not self.pretrained:
            return WORD_FAMILY
        return HYBRID_FAMILY if self.hybrid else ENCODER_FAMILY

    @property
    def freezes_weights(self) -> bool:
        return bool(self.lora_rank or self.frozen_layers)


class TrainConfig(Section):
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 224
    epochs: NonNegativeInt = 30
    max_steps: PositiveInt | None = None
    stop_at: Annotated[float, Field(gt=0, le=1)] | None = None
    batch_size: PositiveInt = 64
    optimizer: Literal["adadelta", "adam", "adamw"] = "adadelta"
    lr: PositiveFloat = 0.5
    head_lr: PositiveFloat | None = None
    layer_lr_decay: Annotated[float, Field(gt=0, le=1)] | None = None
    weight_decay: NonNegativeFloat = 0.0
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: NonNegativeInt | Literal["auto"] = 0
    warmup_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    clip: NonNegativeFloat = 5.0
    ema: Fraction = 0.999
    eval_every: PositiveInt | None = 50_000
    patience: PositiveInt | None = None
    precision: Literal["auto", "fp32", "fp16", "bf16", "int16"] = "auto"
    backend: Literal["ddp", "deepspeed"] = "ddp"
    zero_stage: Annotated[int, Field(ge=1, le=3)] = 2
    accumulation: PositiveInt | Literal["auto"] = 1
    activation_checkpointing: bool = False
    kernels: Annotated[Literal["auto", "stock", "fused"], StoredKernels] = "auto"
    cuda_graphs: bool | Literal["auto"] = "auto"
    log_every: Annotated[int, Field(ge=1, le=50)] = 50
    trackers: Annotated[tuple[Literal["tensorboard", "wandb", "mlflow"], ...], OneOrMore] = (
        "tensorboard",
    )
    checkpoint_minutes: NonNegativeFloat = 5.0

    @property
    def micro_batch_count(self) -> int:
        """Return `accumulation`, or the number with which `auto` begins."""
        return 1 if self.accumulation == "auto" else self.accumulation

    @property
    def shards_weights(self) -> bool:
        return self.backend == "deepspeed" and self.zero_stage == 3

    @property
    def is_continuable(self) -> bool:
        """Return whether a longer run could continue from this one's last step."""
        return self.schedule == "constant" or (self.stop_at or 1) < 1


class ClusterConfig(Section):
    partition: SingleLine | None = None
    account: SingleLine | None = None
    qos: SingleLine | None = None
    constraint: SingleLine | None = None
    gpu_type: SingleLine | None = None
    nodes: PositiveInt = 1
    gpus_per_node: NonNegativeInt = 1
    tasks_per_node: PositiveInt | None = None
    runs_per_gpu: PositiveInt | Literal["auto"] = "auto"
    cpus_per_task: PositiveInt | None = None
    memory_gb: PositiveFloat | None = None
    time_minutes: PositiveInt = 240
    max_parallel: PositiveInt | None = None
    max_queued: PositiveInt | None = None
    max_array_size: PositiveInt = 1000
    retries: NonNegativeInt = 2
    setup: Annotated[tuple[str, ...], OneOrMore] = ()
    python: Annotated[tuple[SingleLine, ...], OneOrMore] = ()
    sbatch: dict[Annotated[str, Field(pattern=r"^[a-z][\w-]*$")], SingleLine] = {}

    @property
    def ranks_per_node(self) -> int:
        return self.tasks_per_node or max(self.gpus_per_node, 1)

    @property
    def world_size(self) -> int:
        return self.nodes * self.ranks_per_node

    @property
    def packs_automatically(self) -> bool:
        """Return whether `auto` applies. It needs one rank, since a slow rank delays the others."""
        return self.runs_per_gpu == "auto" and self.gpus_per_node == self.world_size == 1

    @property
    def packs_explicitly(self) -> bool:
        return self.runs_per_gpu not in ("auto", 1)


# The class of each name, as the module `qa_dist.model.PART` has it.
BUILTIN_PARTS = {
    "network": {"bidaf": "BiDAFNetwork"},
    "embedding": {"words": "WordEmbedding"},
    "encoder": {"rnn": "RecurrentEncoder"},
    "attention": {
        "dot": "Dot",
        "quadratic": "Quadratic",
        "semidefinite": "Semidefinite",
        "bidaf": "BiDAF",
        "coattention": "Coattention",
        "dual": "Dual",
    },
    "modeling": {"rnn": "RecurrentModeling"},
    "head": {"mlp": "MLPHead", "bidaf": "BiDAFHead"},
}
OPEN_SECTIONS = ("data.evals", "model.options")  # the user names their keys
_FILE_KEYS = (
    "data.train",
    "data.dev",
    "data.test",
    "data.vectors",
    "model.pretrained",
    "model.init_from",
)
# Settings that format 1's files lack, with the values that describe its runs.
FORMAT_1_SETTINGS = {"data.tokens": "words", "data.scoring": "squad", "data.long_examples": "skip"}


class Config(Section):
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    cluster: ClusterConfig = ClusterConfig()

    @property
    def sampled_data(self) -> DataConfig:
        """Return `data` with a number for `sample_seed`."""
        if self.data.sample_seed != "train":
            return self.data
        return self.data.model_copy(update={"sample_seed": self.train.seed % 2**32})

    def to_settings(self) -> Settings:
        tree = self.model_dump(mode="json")
        settings = {f"{name}.{key}": value for name in tree for key, value in tree[name].items()}
        for section in OPEN_SECTIONS:
            settings |= {f"{section}.{key}": value for key, value in settings.pop(section).items()}
        return settings


KEYS = tuple(Config().to_settings())


def is_file_key(key: str) -> bool:
    """Return whether the setting may hold a path."""
    return key in _FILE_KEYS or key.startswith("data.evals.")


@cache
def is_integer_key(key: str) -> bool:
    section, name = key.split(".")
    return "'integer'" in str(getattr(Config(), section).model_json_schema()["properties"][name])
