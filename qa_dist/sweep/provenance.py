"""source/: the user's grid, configs, plug-ins and predictions, and how the sweep was launched."""

import os
import platform
import shutil
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import qa_dist
from qa_dist.config.code import copy_source, hash_training_code
from qa_dist.config.plugins import find_plugin_sources
from qa_dist.data.encoded_file import EncodedFile
from qa_dist.data.sources import resolve_directory
from qa_dist.storage import Record, remove_atomically, write_atomically
from qa_dist.sweep.grid import Grid
from qa_dist.sweep.inputs import list_own_files
from qa_dist.sweep.plan import Plan
from qa_dist.sweep.sweep_directory import SweepDirectory

_PACKAGES = (
    *("torch", "accelerate", "deepspeed", "transformers", "tokenizers", "triton", "numba"),
    *("numpy", "scipy", "regex"),
)


class DataRecord(Record):
    file: EncodedFile
    paths: list[str]  # of the user's own files under source/, if they were near the grid


class Launch(Record):
    """source/launch.json."""

    grid: str  # a shipped grid's name, or a path under source/
    overrides: list[str]  # without those of the cluster
    versions: dict[str, str]
    data: list[DataRecord]


def store_sources(sweep: SweepDirectory, grid: Grid, plan: Plan, overrides: list[str]) -> None:
    """The files keep their paths relative to each other, so that the copied grid works."""
    predictions = [
        Path(file) for each in grid.design.predictions.values() for file in each.values()
    ]
    files = [resolve_directory(file) for file in (*grid.user_files, *predictions)]
    roles_and_files = (pair for data in plan.list_datasets() for pair in data.items())
    data_files = [
        (file, [] if role == "pretrained" else list_own_files(file))
        for role, file in {pair[1].source_key: pair for pair in roles_and_files}.values()
    ]
    root = _find_root(files, [path for _, paths in data_files for path in paths])
    grid_file = resolve_directory(grid.path)
    grid_path = grid_file.relative_to(root) if grid_file in files else None
    launch = Launch(
        grid=str(grid_path or grid.name),
        overrides=[each for each in overrides if not each.startswith("cluster")],
        versions=_read_versions(),
        data=[
            DataRecord(file=file, paths=_make_relative(paths, root)) for file, paths in data_files
        ],
    )
    with write_atomically(sweep / "source") as staging:
        launch.write(staging / "launch.json")
        for file in files:
            (target := staging / file.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
        for source in find_plugin_sources(plan.list_models()):
            copy_source(source, staging / (grid_path or Path()).parent)
        remove_atomically(sweep / "source")


def _find_root(files: list[Path], data_paths: list[Path]) -> Path:
    """The common directory of `files`, and of the data that a path such as ../data could reach."""
    root = Path(os.path.commonpath([file.parent for file in files] or [Path.cwd()]))
    nearby = [path.parent for path in data_paths if path.is_relative_to(root.parent.parent)]
    return Path(os.path.commonpath([root, *nearby]))


def _make_relative(paths: list[Path], root: Path) -> list[str]:
    is_inside = all(path.is_relative_to(root) for path in paths)
    return [str(path.relative_to(root)) for path in paths] if is_inside else []


def _read_versions() -> dict[str, str]:
    versions = {"qa_dist": qa_dist.__version__, "training code": hash_training_code()}
    versions["python"] = platform.python_version()
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
