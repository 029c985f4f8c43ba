"""Copies of code in the cache. Jobs run them, and they record which plug-ins the user trained."""

import os
from collections.abc import Mapping
from pathlib import Path
from shutil import copy2

from qa_dist.config.code import hash_logic
from qa_dist.config.settings import PACKAGE
from qa_dist.storage import (
    get_cache_root,
    hash_file,
    hash_value,
    hold_lock,
    remove_staging_paths,
    write_atomically,
)


def get_snapshot_root() -> Path:
    return get_cache_root() / "code"


def store_snapshot(name: str, files: Mapping[Path, Path]) -> Path:
    """Copy `files` into a directory that their hash names, and return it."""
    content_hash = hash_value({str(target): hash_file(file) for target, file in files.items()})
    directory = get_snapshot_root() / f"{name}-{content_hash}"
    with hold_lock(get_snapshot_root() / ".lock"):
        if not directory.exists():
            remove_staging_paths(get_snapshot_root())
            copy_files(files, directory)
    return directory


def copy_files(files: Mapping[Path, Path], directory: Path) -> None:
    """Create `directory` from `files`, which are by their relative target."""
    with write_atomically(directory) as staging:
        for target, file in files.items():
            (staging / target).parent.mkdir(parents=True, exist_ok=True)
            copy2(file, staging / target)


def is_running_from_snapshot() -> bool:
    return PACKAGE.is_relative_to(get_snapshot_root().resolve())


def is_trusted_source(source: Path) -> bool:
    """Return False for code that is importable only because of where the user happens to be.

    The working directory may be a received bundle. Its code runs only if the user has put the
    directory on PYTHONPATH, or has trained with the same code before.
    """
    entries = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    directory = source.parent.resolve()
    if directory != Path.cwd() or directory in {Path(entry).resolve() for entry in entries}:
        return True
    copies = get_snapshot_root().glob(f"*/{source.name}")
    return any(hash_logic(copy) == hash_logic(source) for copy in copies)
