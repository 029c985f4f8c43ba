"""Rewrite a launch's files as one project that works on any machine and reveals none.

Configs and grids are parsed and written again, with relative paths, without `cluster` settings and
without comments. Outside predictions are reduced to ids and answers.
"""

import glob
import json
import os
from collections.abc import Iterable
from itertools import repeat
from pathlib import Path
from typing import Any

import yaml

from qa_dist.config.schema import Settings, is_file_key
from qa_dist.config.settings import (
    flatten_settings,
    locate_file,
    parse_overrides,
    read_yaml,
    resolve_data_path,
)
from qa_dist.config.site import Site
from qa_dist.data.formats.sources import is_known_name, resolve_directory
from qa_dist.data.shards import find_dataset
from qa_dist.data.store.encoded_file import EncodedFile
from qa_dist.planning.grid_file import GridFile
from qa_dist.sweep.publication import (
    PUBLIC_CLUSTER_KEYS,
    remove_directories,
    select_public_settings,
)


class PortableStudy:
    """`files` has the project's content by relative path, and `grid` names its grid."""

    def __init__(
        self, grid_path: Path, predictions: dict[str, dict[str, str]], revisions: dict[str, str]
    ) -> None:
        """Rewrite the grid, given each file's answers by id and each Hub name's commit."""
        self.files: dict[str, bytes] = {}
        self.inputs: set[Path] = set()  # the user's files that were read
        self._predictions = predictions
        self._outside_directories: dict[Path, Path] = {}
        self._references: dict[str, str] = {}  # to configs, by how they were written
        self._root = grid_path.parent.resolve()
        self.grid = grid_path.name
        tree = self._rewrite_grid(grid_path)
        self._add_yaml(Path(self.grid), tree | ({"revisions": revisions} if revisions else {}))

    def rewrite_overrides(self, arguments: Iterable[str]) -> list[str]:
        settings = self._rewrite_settings(parse_overrides(arguments), Path.cwd(), Path())
        return [
            f"{key}={value if isinstance(value, str) else json.dumps(value)}"
            for key, value in settings.items()
        ]

    def locate_data(self, file: EncodedFile) -> list[str]:
        """Return where the project expects the user's own files of a data set, in their order."""
        locations = []
        for name in filter(os.path.isabs, file.names or [file.name]):
            pattern = name if not Path(name).exists() else glob.escape(name)
            matches = glob.glob(f"{pattern}/*" if Path(name).is_dir() else pattern, recursive=True)  # noqa: PTH207
            # A source's own path has its links resolved, and so may be anywhere.
            paths = {resolve_directory(path): path for path in map(Path, matches)}
            for source in find_dataset(name, Site()).sources:
                locations.append(str(self._locate(paths[source.path], _get_anchor(Path(name)))))
        return locations

    def locate_path(self, path: Path) -> Path:
        return self._locate(path, _get_anchor(path))

    def _locate(self, path: Path, anchor: Path) -> Path:
        """Keep a path that is below the grid's directory, and number the other directories."""
        relative_path = os.path.relpath(path, anchor)
        if (anchor := anchor.resolve()).is_relative_to(self._root):
            return anchor.relative_to(self._root) / relative_path
        directory = Path(f"inputs-{len(self._outside_directories) + 1}")
        return self._outside_directories.setdefault(anchor, directory) / relative_path

    def _add_yaml(self, location: Path, tree: dict[str, Any]) -> None:
        text = yaml.safe_dump(tree or {"train": {}}, sort_keys=False, allow_unicode=True)
        self.files[str(location)] = text.encode()

    def _read_tree(self, path: Path) -> tuple[dict[str, Any], Path, Path]:
        """Return a file's content, its directory, and that directory's path in the project."""
        self.inputs.add(resolve_directory(path))
        return read_yaml(path), path.parent, self.locate_path(path).parent

    def _rewrite_grid(self, path: Path) -> dict[str, Any]:
        tree, origin, target = self._read_tree(path)
        directories = origin, target
        grid = {key: tree.pop(key) for key in GridFile.model_fields if tree.get(key)}
        settings = {key: tree[key] for key in tree if key not in GridFile.model_fields}

        def rewrite_section(section: Any) -> Settings:
            return self._rewrite_section(dict(section or {}), *directories, PUBLIC_CLUSTER_KEYS)

        rewriters = {
            "base": lambda name: self._add_yaml_file(name, "config", *directories),
            "include": lambda name: self._add_yaml_file(name, "grid", *directories),
            "axes": rewrite_section,
            "variants": lambda variants: {
                name: rewrite_section(variants[name]) for name in variants
            },
            "predictions": lambda systems: self._add_predictions(systems, *directories),
            "tune": remove_directories,
        }
        for key in filter(grid.__contains__, rewriters):
            grid[key] = _map_values(rewriters[key], grid[key])
        if rules := grid.get("exclude"):
            rules = map(self._rewrite_rule, _list_values(rules), repeat(origin), repeat(target))
            grid["exclude"] = list(filter(None, rules))
        return grid | self._rewrite_section(settings, *directories)

    def _rewrite_rule(self, rule: dict[str, Any], origin: Path, target: Path) -> Settings | None:
        """Return None for an exclusion by a private key, without which it would match more."""
        base = rule.pop("base", None)  # which is compared as text, and may be of an included grid
        settings = flatten_settings({key: rule[key] for key in rule.keys() - {"variant"}}, origin)
        if settings != select_public_settings(settings, PUBLIC_CLUSTER_KEYS):
            return None
        rewritten = self._rewrite_section(rule, origin, target, PUBLIC_CLUSTER_KEYS)
        if base:
            rewritten["base"] = [self._references.get(name, name) for name in _list_values(base)]
        return remove_directories(rewritten)

    def _rewrite_section(
        self, tree: dict[str, Any], origin: Path, target: Path, cluster_keys: tuple[str, ...] = ()
    ) -> Settings:
        """Rewrite settings that may be beside `base`, `variant`, `tune` and `after`."""
        special = {
            key: tree.pop(key) for key in ("base", "variant", "tune", "after") if key in tree
        }
        if special.get("base"):
            special["base"] = _map_values(
                lambda name: self._add_yaml_file(name, "config", origin, target), special["base"]
            )
        settings = flatten_settings(tree, origin)
        return remove_directories(special) | self._rewrite_settings(
            settings, origin, target, cluster_keys
        )

    def _rewrite_settings(
        self, settings: Settings, origin: Path, target: Path, cluster_keys: tuple[str, ...] = ()
    ) -> Settings:
        """Rewrite the settings of a file in `origin` for its copy in `target`."""

        def rewrite_path(name: str) -> str:
            path = Path(resolve_data_path(name, origin)).expanduser().absolute()
            if is_known_name(name, Site()) or not (path.exists() or glob.has_magic(name)):
                return name
            return os.path.relpath(self.locate_path(path), target)

        settings = select_public_settings(settings, cluster_keys)
        for key in filter(is_file_key, settings):
            settings[key] = settings[key] and _map_values(rewrite_path, settings[key])
        return remove_directories(settings)

    def _add_yaml_file(self, name: str, kind: str, origin: Path, target: Path) -> str:
        """Add the grid or config that `name` refers to, and return the new reference."""
        shipped_directory = "configs/grids" if kind == "grid" else "configs/presets"
        path = locate_file(name, kind, shipped_directory, origin)
        if kind == "grid":
            tree = self._rewrite_grid(path)
        else:
            tree, _, directory = self._read_tree(path)
            # A config's own references start from the target of a link.
            tree = self._rewrite_section(tree, path.resolve().parent, directory)
        self._add_yaml(location := self.locate_path(path), tree)
        self._references[name] = os.path.relpath(location, target)
        return self._references[name]

    def _add_predictions(self, files: Any, origin: Path, target: Path) -> Any:
        if isinstance(files, dict):
            return {key: self._add_predictions(files[key], origin, target) for key in files}
        if isinstance(files, list):
            return [self._add_predictions(file, origin, target) for file in files]
        path = Path(resolve_data_path(files, origin)).expanduser()
        location = self.locate_path(path.absolute())
        if location.suffix != ".json":
            location = location.with_name(f"{location.name}.json")
        self.inputs.add(resolve_directory(path))
        self.files[str(location)] = json.dumps(self._predictions.get(str(path), {})).encode()
        return os.path.relpath(location, target)


def _get_anchor(path: Path) -> Path:
    """Return the nearest directory above `path` that is not a glob."""
    return next(parent for parent in path.parents if parent.is_dir())


def _list_values(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _map_values(function: Any, value: Any) -> Any:
    if isinstance(value, list):
        return [_map_values(function, item) for item in value]
    return function(value)
