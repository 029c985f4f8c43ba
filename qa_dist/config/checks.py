"""Validation that the schema's types cannot express. It runs before any work starts."""

from importlib.util import find_spec
from operator import attrgetter

from qa_dist.config.families import HYBRID_FAMILY
from qa_dist.config.plugins import check_parts, list_plugins
from qa_dist.config.schema import Config, DataConfig, ModelConfig
from qa_dist.errors import InputError

MIN_EXAMPLES_PER_RANK = 16  # below this, a smaller per-rank batch does not shorten a step
_ENCODER_KEYS = (
    "model.hybrid",
    "model.lora_rank",
    "model.frozen_layers",
    "train.activation_checkpointing",
    "train.head_lr",
    "train.layer_lr_decay",
)
_RESERVED_SET_NAMES = ("train", "dev", "answerable", "unanswerable")


def check_config(config: Config) -> None:
    _check_encoder_settings(config)
    _check_model(config.model)
    _check_set_names(config.data)
    train = config.train
    cluster = config.cluster
    if train.backend == "deepspeed":
        _require_extra("train.backend='deepspeed'", "deepspeed", "deepspeed", "transformers")
    for tracker in set(train.trackers) - {"tensorboard"}:
        _require_extra(f"train.trackers={tracker}", tracker, tracker)
    if train.weight_decay and train.optimizer != "adamw":
        raise InputError(f"train.weight_decay={train.weight_decay} needs train.optimizer=adamw")
    if cluster.gpus_per_node > 1 and cluster.ranks_per_node != cluster.gpus_per_node:
        raise InputError(
            f"cluster.tasks_per_node={cluster.tasks_per_node}: each of the "
            f"{cluster.gpus_per_node} GPUs takes one task; leave it unset"
        )
    if cluster.packs_explicitly and cluster.nodes > 1:
        raise InputError(
            f"cluster.runs_per_gpu={cluster.runs_per_gpu}: runs that span nodes cannot be packed"
        )
    if train.zero_stage == 3 and train.backend != "deepspeed":
        raise InputError("train.zero_stage=3 needs train.backend=deepspeed")
    if train.cuda_graphs is True and train.backend != "ddp":
        raise InputError("train.cuda_graphs=true needs train.backend=ddp")


def _check_model(model: ModelConfig) -> None:
    check_parts(model)
    if model.pretrained:
        _require_extra("model.pretrained", "transformers", "transformers")
    if model.lora_rank:
        _require_extra("model.lora_rank", "transformers", "peft")
    family_key = "model.hybrid" if model.hybrid else "model.pretrained"
    for part, name in list_plugins(model).items():
        if part not in model.family.parts:
            advice = "; set model.hybrid=true" if part in HYBRID_FAMILY.parts else ""
            raise InputError(f"model.{part}={name!r} would be unused with {family_key}{advice}")
    if model.hybrid and model.verifier:
        raise InputError("model.verifier=true would be unused with model.hybrid")


def _check_encoder_settings(config: Config) -> None:
    for key in () if config.model.pretrained else _ENCODER_KEYS:
        if value := attrgetter(key)(config):
            raise InputError(f"{key}={str(value).lower()} needs model.pretrained")


def _check_set_names(data: DataConfig) -> None:
    for name in data.evals:
        if name in _RESERVED_SET_NAMES or (name == "test" and data.test):
            raise InputError(f"data.evals.{name}: the tables already use that name; choose another")


def _require_extra(setting: str, extra: str, *packages: str) -> None:
    if not all(map(find_spec, packages)):
        raise InputError(
            f"{setting} needs an extra: run `pip install '.[{extra}]'` in a checkout, or "
            f"`pip install {' '.join(packages)}`"
        )


def get_small_batch_warning(batch_size: int, world_size: int) -> str | None:
    if world_size == 1 or batch_size >= MIN_EXAMPLES_PER_RANK * world_size:
        return None
    return (
        f"warning: a batch of {batch_size} over {world_size} ranks leaves each under "
        f"{MIN_EXAMPLES_PER_RANK} examples; fewer ranks would be about as fast"
    )
