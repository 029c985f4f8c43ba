"""Jobs run a copy of the code, so that editing it changes nothing that is queued."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from qa_dist.config.code import copy_source
from qa_dist.config.plugins import find_plugin_sources
from qa_dist.config.schema import ModelConfig
from qa_dist.config.settings import PACKAGE, get_shipped_directory
from qa_dist.storage import (
    get_cache_root,
    hash_file,
    hash_value,
    hold_lock,
    remove_staging_paths,
    write_atomically,
)

SNAPSHOT_VARIABLES = ("PYTHONPATH", "PYTHONSAFEPATH", "QA_DIST_DATA")


def create_code_snapshot(models: Iterable[ModelConfig]) -> dict[str, str]:
    """Copy the package and any plug-ins. Returns the variables that make Python use the copies.

    Copies are stored in the cache under their hash, so that sweeps share their compiled kernels.
    """
    search_path = []
    for source in [PACKAGE, *find_plugin_sources(models)]:
        directory = get_cache_root() / "code" / f"{source.stem}-{_hash_snapshot(source)}"
        with hold_lock(directory.parent / ".lock"):
            if not directory.exists():
                remove_staging_paths(directory.parent)
                with write_atomically(directory) as staging:
                    copy_source(source, staging)
                    if source == PACKAGE:  # the report, which the last job writes, reads presets
                        configs = staging / PACKAGE.name / "configs"
                        shutil.copytree(
                            get_shipped_directory("configs"), configs, dirs_exist_ok=True
                        )
        search_path.append(str(directory))
    if inherited_path := os.environ.get("PYTHONPATH"):
        search_path.append(inherited_path)
    # Without PYTHONSAFEPATH, the working directory, often a checkout, would come first.
    values = os.pathsep.join(search_path), "1", str(get_cache_root())
    return dict(zip(SNAPSHOT_VARIABLES, values, strict=True))


def _hash_snapshot(source: Path) -> str:
    """Of every file, since code may read the others, such as a plug-in's tables."""
    files = sorted(source.rglob("*")) if source.is_dir() else [source]
    files = [file for file in files if file.is_file() and "__pycache__" not in file.parts]
    return hash_value([(str(file.relative_to(source)), hash_file(file)) for file in files])


def is_running_from_snapshot() -> bool:
    return PACKAGE.is_relative_to((get_cache_root() / "code").resolve())
