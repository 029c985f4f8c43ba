"""What makes two runs the same run.

Scheme 2 hashes the effective settings, the questions and the logic of any plug-in. `format_1` has
scheme 1.
"""

import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Annotated

from pydantic import Field

from qa_dist.config.plugin_files import hash_plugin
from qa_dist.config.plugins import find_plugin_sources, list_option_values, list_plugins
from qa_dist.config.schema import Config, ModelConfig, Settings, is_file_key
from qa_dist.data.store.encoded_file import PreparedData
from qa_dist.runs.model_directory import WEIGHTS, search_model_directory
from qa_dist.storage import Record, hash_file, hash_value

_HASH_LENGTH = 10
# These change how a run is executed or monitored, and its result only by rounding.
_KEYS_EXCLUDED_FROM_RUN_ID = (
    "cluster.",
    "train.accumulation",
    "train.activation_checkpointing",
    "train.checkpoint_minutes",
    "train.cuda_graphs",
    "train.kernels",
    "train.log_every",
    "train.trackers",
)
# Newer than the first ids, which they leave unchanged while they have these values.
_IMPLICIT_SETTINGS = {
    f"model.{part}": ModelConfig.model_fields[part].default
    for part in ("network", "embedding", "encoder", "modeling")
}
_ALWAYS_READ_KEYS = (
    "model.max_span",
    "model.no_answer_odds",
    "model.lora_rank",
    "model.frozen_layers",
)
_LENGTH_KEYS = ("train.epochs", "train.max_steps")


class Identity(Record):
    id: str
    # Equal for runs that take the same steps, and differ only in where they stop.
    resume_compatibility_hash: Annotated[str, Field(alias="lineage")]
    # Equal for runs that differ only in their seed.
    configuration_hash: Annotated[str, Field(alias="configuration")]
    # Equal for runs whose steps cost the same.
    step_cost_hash: Annotated[str, Field(alias="family")]
    id_scheme: int = 1
    inputs: Settings = Field(default_factory=dict, exclude=True)  # what was hashed


def compute_identity(
    config: Config, data: PreparedData, varied_keys: Iterable[str] = ()
) -> Identity:
    """Hash what decides a run's result, and `varied_keys`, which a grid compares on purpose."""
    inputs = get_run_id_settings(config, varied_keys)
    for key in find_inert_keys(config, inputs):
        inputs.pop(key, None)
    if config.model.pretrained and config.model.dropout is not None:  # where 0 is not "off"
        inputs["model.dropout"] = config.model.dropout
    if config.model.init_from:
        inputs["init_from"] = _hash_weights([config.model.init_from])
    for role, file in data.items():
        if not role.startswith("evals."):
            inputs[role] = file.source_key
    inputs |= {"data.tokens": data["train"].tokens, "data.scoring": data["dev"].scoring}
    if sources := find_plugin_sources([config.model]):
        options = list_option_values([config.model])
        inputs["plugins"] = {source.name: hash_plugin(source, options) for source in sources}
        if files := list(filter(os.path.isfile, options)):  # which ignores a name that is too long
            inputs["option_files"] = [hash_file(Path(file)) for file in files]
        if hashes := _hash_weights(options):  # such as a teacher's
            inputs["option_models"] = hashes
    return hash_inputs(inputs, config, id_scheme=2)


def _hash_weights(directories: Iterable[str]) -> list[str]:
    """Hash the weights of those that are runs or exported models."""
    models = filter(None, map(search_model_directory, map(Path, directories)))
    files = (model / WEIGHTS for model in models)
    return [_hash_file_version(file, file.stat().st_ctime_ns) for file in files]


@cache
def _hash_file_version(path: Path, _change_time: int) -> str:
    """Hash a file once for each version, because a grid asks for each of its runs."""
    return hash_file(path)


def is_result_key(key: str) -> bool:
    """Return whether the setting can change a result by more than rounding."""
    return not key.startswith(_KEYS_EXCLUDED_FROM_RUN_ID)


def get_run_id_settings(config: Config, varied_keys: Iterable[str] = ()) -> Settings:
    """Return the settings of a run's id, without those that are off, so new ones change no id."""
    settings = config.to_settings()
    keys = {key for key in settings if is_result_key(key)}
    keys = {key for key in keys.union(varied_keys) if not is_file_key(key)}
    if config.train.backend != "deepspeed":
        keys.discard("train.zero_stage")
    return {
        key: value
        for key, value in settings.items()
        if key in keys
        and (key.startswith("model.options.") or (value and value != _IMPLICIT_SETTINGS.get(key)))
    }


def find_inert_keys(config: Config, keys: Iterable[str]) -> list[str]:
    """Return the settings that no part of this model reads."""
    model = config.model
    if list_plugins(model):  # a plug-in may read any
        return []
    unread_keys = [key for key in keys if key.startswith(model.family.unread_key_prefixes)]
    is_single_level = model.attention in ("dot", "quadratic", "semidefinite")
    is_inert = {
        "data.max_question_tokens": config.data.long_examples == "keep",
        "data.max_answer_tokens": config.data.long_examples == "keep",
        "data.sample_seed": not config.data.max_questions,
        "model.char_size": not model.characters,
        "model.char_widths": not model.characters,
        "model.coattention_size": is_single_level or model.attention == "bidaf",
        "model.question_to_context": is_single_level or model.attention == "coattention",
        "model.dropout_on": model.dropout == 0,
        "model.residual": model.modeling_layers == 0,
        "model.reattention": model.modeling_layers < 2,
    }
    return [
        *(key for key in unread_keys if key not in _ALWAYS_READ_KEYS),
        *(key for key in is_inert if is_inert[key]),
    ]


def hash_inputs(inputs: Settings, config: Config, id_scheme: int) -> Identity:
    def hash_without(*excluded_keys: str) -> str:
        remaining = {key: value for key, value in inputs.items() if key not in excluded_keys}
        return hash_value(remaining)[:_HASH_LENGTH]

    # A decaying learning rate depends on the run's length.
    length_keys = _LENGTH_KEYS if config.train.schedule == "constant" else ()
    return Identity(
        id=hash_without(),
        resume_compatibility_hash=hash_without("test", "train.stop_at", *length_keys),
        configuration_hash=hash_without("train.seed"),
        step_cost_hash=hash_without(
            "test", "train.seed", "train.lr", "train.stop_at", *_LENGTH_KEYS
        ),
        id_scheme=id_scheme,
        inputs=inputs,
    )
