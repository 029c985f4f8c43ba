"""Jobs run a copy of the code, so that editing it changes nothing that is queued."""

import os
from collections.abc import Collection
from pathlib import Path

from qa_dist.config.plugins import list_user_files
from qa_dist.config.schema import ModelConfig
from qa_dist.config.settings import PACKAGE, get_shipped_directory
from qa_dist.config.snapshots import store_snapshot
from qa_dist.storage import get_cache_root

SNAPSHOT_VARIABLES = ("PYTHONPATH", "PYTHONSAFEPATH", "QA_DIST_DATA")


def create_code_snapshot(models: Collection[ModelConfig]) -> dict[str, str]:
    """Copy the package and any plug-ins. Returns the variables that make Python use the copies.

    Copies are stored in the cache under their hash, so that sweeps share their compiled kernels.
    """
    package_files = _list_files(PACKAGE, Path(PACKAGE.name))
    # The report, which the last job writes, reads presets.
    package_files |= _list_files(get_shipped_directory("configs"), Path(PACKAGE.name, "configs"))
    search_path = [str(store_snapshot(PACKAGE.name, package_files))]
    if plugin_files := list_user_files(models):
        search_path.append(str(store_snapshot("plugins", plugin_files)))
    if inherited_path := os.environ.get("PYTHONPATH"):
        search_path.append(inherited_path)
    # Without PYTHONSAFEPATH, the working directory, often a checkout, would come first.
    values = os.pathsep.join(search_path), "1", str(get_cache_root())
    return dict(zip(SNAPSHOT_VARIABLES, values, strict=True))


def _list_files(directory: Path, target: Path) -> dict[Path, Path]:
    files = (file for file in directory.rglob("[!.]*") if "__pycache__" not in file.parts)
    return {target / file.relative_to(directory): file for file in files if file.is_file()}
