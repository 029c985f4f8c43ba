"""Resolve a data set that may be in several files: a list, a glob or a directory."""

import glob
import re
from dataclasses import dataclass
from pathlib import Path

from qa_dist.config.schema import QuestionFiles
from qa_dist.config.site import Site
from qa_dist.data.formats.sources import Source, find_source, is_known_name
from qa_dist.errors import InputError

_DATA_FILE = re.compile(r"[^._].*\.(jsonl?|ndjson|parquet|arrow|feather|[ct]sv)(\.gz|\.zip)?", re.I)
# What `datasets` saves beside the data.
_METADATA_FILE = re.compile(r"(state|dataset_infos?|dataset_dict)\.json|cache-.*\.arrow")
_SPLIT = re.compile(
    r"(?<![a-z])(train|dev|val|eval|test)(?:id|idation|uation|ing|elopment)?(?![a-z])"
)


@dataclass(frozen=True)
class Dataset:
    names: tuple[str, ...]  # as in the config, with absolute paths
    sources: tuple[Source, ...]

    @property
    def location(self) -> str:
        return str(self.sources[0].path) if len(self.sources) == 1 else " + ".join(self.names)


def find_dataset(files: QuestionFiles, site: Site) -> Dataset:
    names = []
    sources = []
    for name in [files] if isinstance(files, str) else files:
        path = Path(name).expanduser()
        if is_known_name(name, site) or path.is_file() or not (shards := _list_shards(path)):
            sources.append(find_source(name, site))
            names.append(sources[-1].name)
        else:
            sources += [find_source(str(shard), site) for shard in shards]
            names.append(str(path.absolute()))
    return Dataset(tuple(names), tuple(dict.fromkeys(sources)))


def _list_shards(path: Path) -> list[Path]:
    if not path.is_dir():
        matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207 (it is absolute)
        return sorted(filter(Path.is_file, matches), key=_get_natural_key)
    entries = sorted(path.iterdir(), key=_get_natural_key)
    shards = [
        entry
        for entry in entries
        if _DATA_FILE.fullmatch(entry.name) and not _METADATA_FILE.fullmatch(entry.name)
    ]
    if not shards:
        listed_names = ", ".join(entry.name for entry in entries[:10]) or "nothing"
        raise InputError(f"{path}: the directory has no data files; it has {listed_names}")
    splits = sorted({split for shard in shards for split in _SPLIT.findall(shard.name.lower())})
    if len(splits) > 1:  # training would see the test set
        raise InputError(
            f"{path}: the directory has files of the splits {', '.join(splits)}; "
            f"choose one with a glob, such as '{path}/*{splits[-1]}*'"
        )
    return shards


def _get_natural_key(path: Path) -> list[str | int]:
    """Return a key that sorts part-2 before part-10."""
    parts = re.split(r"(\d+)", str(path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]
