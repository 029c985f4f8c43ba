"""Copy a run's model to a directory that needs nothing else."""

import shutil
from pathlib import Path

from qa_dist.errors import InputError
from qa_dist.model.core import saved
from qa_dist.model.serving.factory import load_model
from qa_dist.runs.model_directory import MANIFEST, find_model_directory
from qa_dist.storage import check_directory_is_empty, write_atomically


def export_model(path: Path, target: Path) -> None:
    model_directory = find_model_directory(path)
    check_directory_is_empty(target)
    manifest = saved.ModelManifest.read(model_directory / MANIFEST)
    vectors = saved.open_vectors(model_directory, manifest)
    with write_atomically(target.absolute()) as staging:
        shutil.copytree(model_directory, staging, ignore=shutil.ignore_patterns(".*.tmp"))
        if vectors:
            shutil.copytree(vectors.directory, staging / "vectors", dirs_exist_ok=True)


def export_for_transformers(path: Path, target: Path) -> None:
    check_directory_is_empty(target)
    model, network, _ = load_model(path)
    if not hasattr(model, "export"):
        raise InputError("--format transformers needs a run that has model.pretrained")
    with write_atomically(target.absolute()) as staging:
        model.export(network, staging)
