"""Copies of a sweep's inputs inside its directory, so that it works wherever it is moved.

questions/KEY/   each scored set, encoded, for the report and the table of answers
data/KEY/        the user's own data files, to which the runs' config.yaml refer
"""

import shutil
from collections.abc import Iterable
from pathlib import Path

from qa_dist.config.site import Site
from qa_dist.data.corpus import Corpus
from qa_dist.data.encoded_file import EncodedFile, PreparedData, get_scored_sets, is_test_role
from qa_dist.data.shards import find_dataset
from qa_dist.storage import write_atomically
from qa_dist.sweep.manifest import Configuration
from qa_dist.sweep.sweep_directory import SweepDirectory

MAX_COPY_BYTES = 1 << 30  # a larger data set is referred to where it is


def store_inputs(sweep: SweepDirectory, datasets: Iterable[PreparedData]) -> None:
    files = {(role, file.content): file for data in datasets for role, file in data.items()}
    for (role, _), file in files.items():
        questions = sweep / "questions" / file.comparison_key
        if (role == "dev" or is_test_role(role)) and not questions.exists():
            with write_atomically(questions) as staging:
                shutil.copytree(file.directory, staging)
        if role != "pretrained" and not _get_copy_directory(sweep, file).exists():
            _copy_files(list_own_files(file), _get_copy_directory(sweep, file))


def list_own_files(file: EncodedFile) -> list[Path]:
    """The files that were read; none if any of them has a known name."""
    names = tuple(file.names or [file.name])
    if not all(Path(name).is_absolute() for name in names):
        return []
    return [source.path for source in find_dataset(names, Site()).sources]


def list_copies(sweep: SweepDirectory, file: EncodedFile) -> list[Path]:
    """In the order of `list_own_files`."""
    return sorted(_get_copy_directory(sweep, file).glob("*/*"))


def get_relative_locations(sweep: SweepDirectory, data: PreparedData) -> dict[str, list[str]]:
    """By role, the copies' paths from a run's directory."""
    copies = {role: list_copies(sweep, file) for role, file in data.items()}
    return {
        role: [str(Path("../..", path.relative_to(sweep.path))) for path in paths]
        for role, paths in copies.items()
        if paths
    }


def open_scored_corpus(
    sweep: SweepDirectory, configuration: Configuration, set_name: str
) -> Corpus | None:
    """From the sweep's own copy, or else from the cache. None if neither has it."""
    if (directory := sweep / "questions" / configuration.scored_sets[set_name].key).is_dir():
        return Corpus.open(directory)
    for _, name in configuration.runs:
        manifest = sweep.get_run(name).read_manifest()
        file = get_scored_sets(manifest.data).get(set_name) if manifest else None
        if file and file.directory.is_dir():
            return Corpus.open(file.directory)
    return None


def _get_copy_directory(sweep: SweepDirectory, file: EncodedFile) -> Path:
    return sweep / "data" / file.source_key


def _copy_files(paths: list[Path], directory: Path) -> None:
    if paths and sum(path.stat().st_size for path in paths) <= MAX_COPY_BYTES:
        with write_atomically(directory) as staging:
            for index, path in enumerate(paths):  # shards from several directories may share a name
                (staging / f"{index:05}").mkdir(parents=True)
                shutil.copy(path, staging / f"{index:05}")
