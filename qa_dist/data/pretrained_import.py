"""Copy a Hugging Face encoder into a directory, with a tokenizer that gives character offsets.

python -m qa_dist.data.pretrained_import NAME[@REVISION]|DIRECTORY TARGET_DIRECTORY
"""

import shutil
import sys
from pathlib import Path

from huggingface_hub import snapshot_download
from transformers import MODEL_FOR_QUESTION_ANSWERING_MAPPING, AutoConfig, AutoTokenizer

from qa_dist.data.pretrained import WEIGHT_PATTERNS, Provenance
from qa_dist.storage import hash_file, hash_value

_TEXT_PATTERNS = ("config.json", "tokenizer*", "*_tokens*.json", "vocab.*", "merges.txt", "*.model")
_RESERVED_POSITIONS = 2  # RoBERTa's first positions stand for padding


def import_model(name: str, target: Path) -> None:
    source, location = (Path(name), name) if Path(name).is_dir() else _download_model(name)
    if not (weight_files := _list_weight_files(source)):
        raise ValueError(f"{source} has no model.safetensors or pytorch_model.bin")
    config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    if type(config) not in MODEL_FOR_QUESTION_ANSWERING_MAPPING or config.is_encoder_decoder:
        raise ValueError(f"{config.model_type} is not an encoder that transformers can use for QA")
    tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ValueError(f"{source} has no tokenizer that gives character offsets")

    config.save_pretrained(target)
    tokenizer.save_pretrained(target)
    for file in weight_files:
        shutil.copyfile(file, target / file.name)
    files = {*weight_files, *(file for pattern in _TEXT_PATTERNS for file in source.glob(pattern))}
    position_count = getattr(config, "max_position_embeddings", 512)
    if "roberta" in config.model_type or config.model_type in ("mpnet", "camembert"):
        position_count -= _RESERVED_POSITIONS
    provenance = Provenance(
        content=hash_value({file.name: hash_file(file) for file in files}),
        location=location,
        max_tokens=position_count,
    )
    provenance.write(target / "source.json")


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


if __name__ == "__main__":
    try:
        import_model(sys.argv[1], Path(sys.argv[2]))
    except Exception as error:  # the caller shows one line, whichever library raised
        sys.exit(f"{type(error).__name__}: {' '.join(str(error).split())}")
