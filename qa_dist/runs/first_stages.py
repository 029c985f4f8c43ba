"""Check the model that a run starts from, before anything is queued."""

import json
import os
from pathlib import Path

from qa_dist.config.plugins import list_option_values
from qa_dist.config.schema import Config, ModelConfig
from qa_dist.data.store.encoded_file import EncodedFile, PreparedData
from qa_dist.data.store.pretrained import probe_pretrained
from qa_dist.errors import InputError
from qa_dist.runs.model_directory import MANIFEST, search_model_directory
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.runs.schedule import resolve_warmup
from qa_dist.storage import Record

# The other settings of `model` decide which weights there are.
_FREE_SETTINGS = {
    *("pretrained", "init_from", "lora_rank", "frozen_layers", "network", "options"),
    *("dropout", "dropout_on", "max_span", "no_answer_odds"),
}


class _StoredModel(Record):
    """The part of model.json that these checks read."""

    model: ModelConfig
    vectors: EncodedFile | None


def resolve_config(config: Config, data: PreparedData, after: str | None = None) -> Config:
    """Return the config that a run stores: with warm-up steps and an absolute `init_from`.

    `after` names a variant whose run will become `init_from`.
    """
    if source := config.model.init_from:
        path = Path(source).expanduser().absolute()
        model = config.model.model_copy(update={"init_from": str(path)})
        config = config.model_copy(update={"model": model})
        _check_initial_model(config, path, data)
    elif config.model.pretrained and not (config.train.epochs or after):
        _check_layers_are_trained(config.model, data["pretrained"])
    for option in list_option_values([config.model]):  # such as a teacher
        check_stage_is_finished(Path(option))
    return resolve_warmup(config, data)


def _check_layers_are_trained(model: ModelConfig, encoder: EncodedFile) -> None:
    if model.hybrid:
        raise InputError("train.epochs=0 would score the random layers of model.hybrid=true")
    if keys := probe_pretrained(encoder.name, encoder.directory).new_head_keys:
        raise InputError(
            f"model.pretrained={model.pretrained!r}: its checkpoint lacks {', '.join(keys[:2])}"
            ", so train.epochs=0 would score a random head; train it, or use a fine-tuned model"
        )


def _check_initial_model(config: Config, path: Path, data: PreparedData) -> None:
    """Raise InputError unless `path` has a finished model that fits this one."""
    model = config.model
    source = f"model.init_from={model.init_from!r}"
    check_stage_is_finished(path)
    if not (directory := search_model_directory(path)):
        raise InputError(f"{source}: this is neither a run with weights nor an exported model")
    stored = _StoredModel.read(directory / MANIFEST)
    check_stage_fit(source, config, stored.model)
    if model.pretrained:
        for name in ("config.json", "tokenizer.json"):
            files = directory / "pretrained" / name, data["pretrained"].directory / name
            stored_text, text = (file.read_bytes() for file in files)
            if stored_text != text and json.loads(stored_text) != json.loads(text):
                raise InputError(f"{source} has another {name} than model.pretrained")
    elif _get_content(stored.vectors) != _get_content(data.get("vectors")):
        raise InputError(f"{source} was trained with other data.vectors")


def check_stage_is_finished(directory: Path) -> None:
    """Refuse a run that is still training, whose weights are only the best so far."""
    run = RunDirectory(directory.parent if directory.name == "model" else directory)
    is_run = os.path.isfile(run.manifest_file)  # noqa: PTH113 (an option may be too long for Path)
    if is_run and not run.read_result():
        raise InputError(
            f"{str(directory)!r}: this run has not finished, so its weights may change"
        )


def check_stage_data(source: str, data: PreparedData, first_data: PreparedData) -> None:
    for role, key in (("pretrained", "model.pretrained"), ("vectors", "data.vectors")):
        if _get_content(data.get(role)) != _get_content(first_data.get(role)):
            raise InputError(f"{source}: the two stages must have the same {key}")


def check_stage_fit(source: str, config: Config, first_model: ModelConfig) -> None:
    """Raise InputError if the first stage's weights do not fit. `source` names that stage."""
    model = config.model
    for key in () if config.train.epochs else ("hybrid", "network"):
        if getattr(model, key) != getattr(first_model, key):
            raise InputError(
                f"{source} has another model.{key}, so train.epochs=0 would score random layers"
            )
    if bool(model.pretrained) != bool(first_model.pretrained):
        raise InputError(f"{source}: model.pretrained must be set in both stages or in neither")
    if model.family.has_interaction_layers and first_model.family.has_interaction_layers:
        for key, value in model.model_dump(exclude=_FREE_SETTINGS).items():
            if value != (first_value := getattr(first_model, key)):
                raise InputError(f"{source} has model.{key}={first_value!r}, not {value!r}")


def _get_content(file: EncodedFile | None) -> str | None:
    return file.content if file else None
