"""Find a stored model's files, without importing torch."""

import os
from pathlib import Path

from qa_dist.errors import InputError

MANIFEST = "model.json"
WEIGHTS = "weights.safetensors"


def search_model_directory(path: Path) -> Path | None:
    """Return the model's directory if `path` is a run or an export. It may be any text."""
    candidates = (path / "model", path)
    # Unlike Path.is_file, this accepts a name that is too long.
    return next((item for item in candidates if os.path.isfile(item / MANIFEST)), None)  # noqa: PTH113


def find_model_directory(path: Path) -> Path:
    if directory := search_model_directory(path):
        return directory
    if (path / "sweep.json").is_file():
        raise InputError(f"{str(path)!r} is a sweep; `qa-dist leaderboard` names its best run")
    raise InputError(f"{str(path)!r} is not an exported model, nor a run that has saved weights")
