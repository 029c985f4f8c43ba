"""A site profile: one cluster's defaults, and its local copies of known data sets."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from qa_dist.config.schema import Settings
from qa_dist.config.settings import flatten_settings, locate_file, read_yaml, require_mapping
from qa_dist.errors import InputError


@dataclass(frozen=True)
class Site:
    cluster: Settings = field(default_factory=dict)
    files: dict[str, Path] = field(default_factory=dict)


def load_site(name: str | None = None) -> Site:
    name = name or os.environ.get("QA_DIST_SITE")
    if not name:
        return Site()
    path = locate_file(name, "site profile", "slurm/sites")
    tree = read_yaml(path)
    files = require_mapping(tree.pop("files", None), f"{path}: files")
    for key in tree:
        if key.split(".")[0] != "cluster":
            raise InputError(f"{path}: unknown key {key!r}; a profile has `cluster` and `files`")
    return Site(
        cluster=flatten_settings(tree, path),
        files={key: path.parent / Path(str(file)).expanduser() for key, file in files.items()},
    )
