"""Copy a Hugging Face encoder into a directory, with a tokenizer that gives character offsets."""

import shutil
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import MODEL_FOR_QUESTION_ANSWERING_MAPPING, AutoConfig, AutoTokenizer

from qa_dist.data.store.pretrained import WEIGHT_PATTERNS, Provenance
from qa_dist.errors import InputError
from qa_dist.storage import hash_file, hash_value

_TEXT_PATTERNS = ("config.json", "tokenizer*", "*_tokens*.json", "vocab.*", "merges.txt", "*.model")


def import_model(name: str, target: Path) -> None:
    source, location = (Path(name), name) if Path(name).is_dir() else _download_model(name)
    if not (weight_files := _list_weight_files(source)):
        raise InputError(f"{source} has no model.safetensors or pytorch_model.bin")
    config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    if type(config) not in MODEL_FOR_QUESTION_ANSWERING_MAPPING or config.is_encoder_decoder:
        raise InputError(f"{config.model_type} is not an encoder that transformers can use for QA")
    tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise InputError(f"{source} has no tokenizer that gives character offsets")

    config.save_pretrained(target)
    tokenizer.save_pretrained(target)
    for file in weight_files:
        _copy_weights(file, target / file.name)
    files = {*weight_files, *(file for pattern in _TEXT_PATTERNS for file in source.glob(pattern))}
    content = hash_value({file.name: hash_file(file) for file in files})
    Provenance(content=content, location=location).write(target / "source.json")


def _copy_weights(source: Path, target: Path) -> None:
    """Store 16-bit safetensors as float32, so that ranks can map the file instead of loading it."""
    weights = load_file(source) if source.suffix == ".safetensors" else {}
    if names := [name for name in weights if weights[name].dtype in (torch.half, torch.bfloat16)]:
        save_file(
            weights | {name: weights[name].float() for name in names}, target, {"format": "pt"}
        )
    else:
        shutil.copyfile(source, target)


def _download_model(name: str) -> tuple[Path, str]:
    repository, _, revision = name.partition("@")
    for pattern in WEIGHT_PATTERNS:
        patterns = [*_TEXT_PATTERNS, pattern]
        path = Path(
            snapshot_download(repository, revision=revision or None, allow_patterns=patterns)
        )
        revision = path.name  # the commit
        if _list_weight_files(path):
            break
    return path, f"{repository}@{revision}"


def _list_weight_files(directory: Path) -> list[Path]:
    matches = (sorted(directory.glob(pattern)) for pattern in WEIGHT_PATTERNS)
    return next(filter(None, matches), [])
