"""Copies of a sweep's inputs inside its directory, so that it works wherever it is moved.

questions/KEY/   each scored set, encoded, for the report and the table of answers
data/KEY/        the user's own data files, to which the runs' config.yaml refer

Each directory lists its files' digests, so that a launch repairs a damaged copy.
"""

import shutil
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path

from qa_dist.config.site import Site
from qa_dist.data.encoding.corpus import Corpus
from qa_dist.data.formats.layouts import Entry, parse_further_fields
from qa_dist.data.formats.records import read_records
from qa_dist.data.formats.sources import Source
from qa_dist.data.shards import find_dataset
from qa_dist.data.store.cache import encode_questions, encode_vectors
from qa_dist.data.store.encoded_file import EncodedFile, PreparedData, get_scored_sets, is_test_role
from qa_dist.errors import InputError
from qa_dist.storage import (
    CorruptFileError,
    Record,
    RelativePath,
    hash_file,
    hash_value,
    remove_staging_paths,
    write_atomically,
)
from qa_dist.sweep.manifest import Configuration
from qa_dist.sweep.sweep_directory import SweepDirectory

MAX_COPY_BYTES = 1 << 30  # a larger data set is referred to where it is
DIGESTS_FILE = "digests.json"


class _Digests(Record):
    digests: dict[RelativePath, str]


def store_inputs(sweep: SweepDirectory, datasets: Iterable[PreparedData]) -> None:
    files = {
        (role, file.content, file.name): file for data in datasets for role, file in data.items()
    }
    for (role, *_), file in files.items():
        questions = sweep.get_questions_directory(file.comparison_key)
        if (role == "dev" or is_test_role(role)) and not _is_intact(questions):
            _copy_files({path.name: path for path in file.directory.iterdir()}, questions)
        if role != "pretrained" and (digests := hash_own_files(file)):
            directory = sweep.get_data_directory(file.source_key)
            if _is_intact(directory):  # it may hold the same questions in another layout
                directory = _choose_directory(sweep, file, digests)
            # Shards from several directories may share a name.
            paths = enumerate(_list_own_files(file))
            if not _is_intact(directory):
                _copy_files({f"{index:05}/{path.name}": path for index, path in paths}, directory)


def hash_own_files(file: EncodedFile) -> list[str]:
    """Return the digests of a data set's files, or none if the sweep does not copy them."""
    paths = _list_own_files(file)
    is_copied = sum(path.stat().st_size for path in paths) <= MAX_COPY_BYTES
    return list(map(hash_file, paths)) if is_copied else []


def find_exact_copies(sweep: SweepDirectory, file: EncodedFile, digests: list[str]) -> list[Path]:
    """Return the copies of the files that have these digests. Raise CorruptFileError without."""
    directory = _choose_directory(sweep, file, digests)
    if not _is_intact(directory):
        raise _build_error(directory)
    return [directory / path for path in _Digests.read(directory / DIGESTS_FILE).digests]


def _choose_directory(sweep: SweepDirectory, file: EncodedFile, digests: list[str]) -> Path:
    directory = sweep.get_data_directory(file.source_key)
    record = _Digests.read_if_valid(directory / DIGESTS_FILE)
    is_first_layout = record is None or list(record.digests.values()) == digests
    return directory if is_first_layout else sweep.get_data_directory(hash_value(digests))


def list_copies(sweep: SweepDirectory, file: EncodedFile) -> list[Path]:
    """Return the sweep's copies of a data set's files, in their order."""
    directory = sweep.get_data_directory(file.source_key)
    if record := _Digests.read_if_valid(directory / DIGESTS_FILE):
        return [directory / path for path in record.digests]
    return sorted(directory.glob("*/*"))


def check_copies(sweep: SweepDirectory, file: EncodedFile) -> None:
    """Raise CorruptFileError unless the sweep's copies of a data set are whole."""
    directory = sweep.get_data_directory(file.source_key)
    if (directory / DIGESTS_FILE).exists():
        is_intact = _is_intact(directory)
    else:  # an earlier release made them, so only reading them can tell
        is_intact = _read_source_key(list_copies(sweep, file), file) == file.source_key
    if not is_intact:
        raise _build_error(directory)


def get_relative_locations(sweep: SweepDirectory, data: PreparedData) -> dict[str, list[str]]:
    """Return the paths of the copies from a run's directory, by role."""
    copies = {role: list_copies(sweep, file) for role, file in data.items()}
    return {
        role: [str(Path("../..", path.relative_to(sweep.path))) for path in paths]
        for role, paths in copies.items()
        if paths
    }


def find_questions(
    sweep: SweepDirectory, configuration: Configuration, set_name: str
) -> Path | None:
    """Return the directory of a scored set's corpus, in the sweep or else in the cache."""
    directory = sweep.get_questions_directory(configuration.scored_sets[set_name].key)
    if directory.is_dir():
        if (directory / DIGESTS_FILE).exists() and not _is_intact(directory):
            raise _build_error(directory)
        return directory
    for _, name in configuration.runs:
        manifest = sweep.get_run(name).read_manifest()
        file = get_scored_sets(manifest.data).get(set_name) if manifest else None
        if file and file.directory.is_dir():
            return file.directory
    return None


def open_scored_corpus(
    sweep: SweepDirectory, configuration: Configuration, set_name: str
) -> Corpus | None:
    if (directory := find_questions(sweep, configuration, set_name)) is None:
        return None
    try:
        return Corpus.open(directory)
    except (EOFError, KeyError, ValueError):  # an earlier release's copy has no digests
        raise _build_error(directory) from None


def read_further_fields(
    sweep: SweepDirectory, configuration: Configuration, set_name: str
) -> dict[str, Entry]:
    """Return the further fields of a scored set's questions, if the sweep has its files."""
    manifests = filter(
        None, (sweep.get_run(name).read_manifest() for _, name in configuration.runs)
    )
    for file in filter(None, (get_scored_sets(item.data).get(set_name) for item in manifests)):
        sources = (Source(file.name, path, file.member) for path in list_copies(sweep, file))
        return parse_further_fields(chain.from_iterable(map(read_records, sources)))
    return {}


def _list_own_files(file: EncodedFile) -> list[Path]:
    """Return the files that were read, or none if any of them has a known name."""
    names = tuple(file.names or [file.name])
    if not all(Path(name).is_absolute() for name in names):
        return []
    return [source.path for source in find_dataset(names, Site()).sources]


def _copy_files(files: Mapping[str, Path], directory: Path) -> None:
    remove_staging_paths(*{(directory / name).parent for name in files})
    digests = {name: hash_file(path) for name, path in files.items()}
    for name, path in files.items():
        if not (directory / name).is_file() or hash_file(directory / name) != digests[name]:
            with write_atomically(directory / name) as staging:
                shutil.copyfile(path, staging)
    _Digests(digests=digests).write(directory / DIGESTS_FILE)


def _is_intact(directory: Path) -> bool:
    record = _Digests.read_if_valid(directory / DIGESTS_FILE)
    return record is not None and all(
        (directory / name).is_file() and hash_file(directory / name) == digest
        for name, digest in record.digests.items()
    )


def _read_source_key(paths: list[Path], file: EncodedFile) -> str | None:
    try:
        if file.questions_hash:
            return encode_questions(find_dataset(tuple(map(str, paths)), Site())).source_key
        return encode_vectors(Source(file.name, paths[0], file.member)).source_key
    except InputError:
        return None


def _build_error(directory: Path) -> CorruptFileError:
    return CorruptFileError(f"{directory} is damaged; repeat the sweep command to rebuild it")
