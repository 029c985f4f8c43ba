"""A Hugging Face encoder's files in the cache, where offline compute nodes read them."""

import subprocess
import sys
from functools import cache
from importlib.metadata import version
from pathlib import Path

from qa_dist.config.code import hash_modules
from qa_dist.data.store.code_versions import PROBE_MODULES
from qa_dist.errors import InputError
from qa_dist.storage import Record, get_last_line, hash_value, hold_lock

PRETRAINED_TOKENS = "pretrained"
WEIGHT_PATTERNS = ("model*.safetensors*", "pytorch_model*.bin*")  # in order of preference
RECORD_PATTERNS = ("source.json", "probe-*.json")  # our own files, beside the encoder's


class Provenance(Record):
    """source.json in the cache."""

    content: str  # a hash of the original files
    location: str  # a directory, or a name with its commit


class InputFormat(Record):
    """What an encoder accepts. It is a saved model's source.json."""

    max_tokens: int  # in one input
    has_type_ids: bool | None = None  # None in older runs, which went by `type_vocab_size`


class ProbeReport(InputFormat):
    """What `model.transformer.probe` found by running an encoder that it did not refuse."""

    unknown_id: int | None  # of the tokenizer's unknown token
    layer_count: int  # 0 if its layers share their weights
    new_head_keys: list[str]  # the span head's weights that the checkpoint lacks
    precision_errors: dict[str, str]  # by the precision that fails


def import_pretrained(name: str, directory: Path) -> Provenance:
    print(f"fetching {name}", file=sys.stderr)
    _run_probe(name, str(directory), name)
    return Provenance.read(directory / "source.json")


def probe_pretrained(name: str, directory: Path) -> ProbeReport:
    """Return the stored report, or probe again if the code or the libraries have changed."""
    path = get_report_path(directory)
    if report := ProbeReport.read_if_valid(path):
        return report
    with hold_lock(directory.with_name(".lock")):
        if not ProbeReport.read_if_valid(path):
            _run_probe(name, str(directory))
    return ProbeReport.read(path)


def get_report_path(directory: Path) -> Path:
    return directory / f"probe-{_hash_probe_code()}.json"


@cache
def _hash_probe_code() -> str:
    return hash_value([hash_modules(PROBE_MODULES), version("torch"), version("transformers")])


def _run_probe(name: str, *arguments: str) -> None:
    """Run the probe in a subprocess, because launchers never import torch."""
    command = [sys.executable, "-m", "qa_dist.model.transformer.probe", *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode > 0:
        raise InputError(f"model.pretrained={name!r}: {get_last_line(process.stderr)}")
    if process.returncode < 0:
        raise InputError(f"model.pretrained={name!r}: signal {-process.returncode} ended its probe")
