"""Build a validated `Config` from YAML files and `key=value` arguments.

All YAML scalars are loaded as strings, and each is converted by its setting's declared type:
YAML's implicit typing would parse `1e-3` as a string and an account named `no` as false.
"""

import glob
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from qa_dist.config.families import ENCODER_FAMILY, WORD_FAMILY
from qa_dist.config.schema import KEYS, OPEN_SECTIONS, Config, Settings, is_file_key
from qa_dist.errors import InputError, find_close_match

PACKAGE = Path(__file__).resolve().parents[1]
_NULL_STRINGS = ("", "~", "null", "none", "None")
_JSON_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?(e[+-]?[0-9]+)?")
MAX_YAML_BYTES = 1_000_000
MAX_YAML_DEPTH = 50
MAX_YAML_VALUES = 500_000
_ACCEPTED_FORMS = {
    "cluster.memory_gb": "write gigabytes without a unit, such as 16",
    "cluster.time_minutes": "write whole minutes, such as 720 for 12:00:00",
    "train.seed": "write one number, or in a grid a list such as [1, 2, 3]",
}


class _TextLoader(yaml.BaseLoader):
    def __init__(self, source: str | bytes) -> None:
        super().__init__(source)
        self._depth = 0
        self._value_counts: dict[int, int] = {}  # by node, with its aliases expanded

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > MAX_YAML_DEPTH:
            raise yaml.YAMLError(f"it is nested over {MAX_YAML_DEPTH} deep, which is the limit")
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        children = node.value if isinstance(node, yaml.CollectionNode) else []
        if isinstance(node, yaml.MappingNode):
            children = [value for _, value in children]
        value_count = 1 + sum(self._value_counts.get(id(child), 1) for child in children)
        if value_count > MAX_YAML_VALUES:
            raise yaml.YAMLError(f"its aliases expand to over {MAX_YAML_VALUES:,} values")
        self._value_counts[id(node)] = value_count
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = set()
        for key, _ in node.value:
            if str(key.value) in keys:
                raise yaml.MarkedYAMLError(None, None, f"{key.value!r} repeats", key.start_mark)
            keys.add(str(key.value))
        mapping = super().construct_mapping(node, deep)
        merged = mapping.pop("<<", [])  # YAML's merge key, which BaseLoader leaves as text
        for source in merged if isinstance(merged, list) else [merged]:
            if not isinstance(source, dict):
                raise yaml.MarkedYAMLError(None, None, "`<<` needs a mapping", node.start_mark)
            mapping = mapping | {key: source[key] for key in source if key not in mapping}
        return mapping


def _parse_yaml(source: str | bytes, origin: object) -> Any:
    try:
        return yaml.load(source, _TextLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{origin}: not valid YAML: {' '.join(str(error).split())}") from None


def read_yaml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_YAML_BYTES:
        raise InputError(f"{path}: the file is over {MAX_YAML_BYTES:,} bytes, which is the limit")
    return require_mapping(_parse_yaml(path.read_bytes(), path), str(path))


def require_mapping(value: Any, origin: str) -> dict[str, Any]:
    if value and not isinstance(value, dict):
        raise InputError(f"{origin}: expected `key: value` lines, got {str(value)[:60]!r}")
    return dict(value or {})


def get_shipped_directory(name: str) -> Path:
    """Return a directory that is inside the package in a wheel, and beside it in a checkout."""
    return PACKAGE / name if (PACKAGE / name).is_dir() else PACKAGE.parent / name


def locate_file(
    name: str, kind: str, shipped_directory: str, base_directory: Path = Path()
) -> Path:
    """Resolve `name` as a path, or else as the stem of a YAML file in `shipped_directory`."""
    if (path := base_directory / Path(name).expanduser()).is_file():
        return path.absolute()
    shipped_files = {
        path.stem: path for path in sorted(get_shipped_directory(shipped_directory).glob("*.yaml"))
    }
    if name not in shipped_files:
        raise InputError(f"{kind} {name!r} is not a file, nor one of {', '.join(shipped_files)}")
    return shipped_files[name]


def flatten_settings(tree: dict[str, Any], origin: object) -> Settings:
    """Return dotted settings from nested sections, dotted keys or a mixture."""
    settings: Settings = {}
    for key, value in _iterate_settings(tree, origin):
        if key in settings:
            raise InputError(f"{origin}: {key!r} repeats")
        settings[key] = value
        if key not in KEYS and key.rpartition(".")[0] not in OPEN_SECTIONS:
            # Only the names are compared, since a shared section would make any two keys close.
            names = {known_key.partition(".")[2]: known_key for known_key in KEYS}
            close_name = find_close_match(key.rpartition(".")[2], names)
            suggestion = f"; did you mean {names[close_name]!r}?" if close_name else ""
            raise InputError(f"{origin}: unknown key {key!r}{suggestion}")
    return settings


def _iterate_settings(
    tree: dict[str, Any], origin: object, prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if (key := prefix + name) in (*Config.model_fields, *OPEN_SECTIONS):
            yield from _iterate_settings(
                require_mapping(value, f"{origin}: {key}"), origin, f"{key}."
            )
        else:
            yield key, value


def resolve_file_settings(tree: dict[str, Any], path: Path) -> Settings:
    """Flatten `tree`. Data files resolve relative to `path` first, then the working directory."""
    settings = flatten_settings(tree, path)
    for key in filter(is_file_key, settings):
        settings[key] = resolve_data_path(settings[key], path.parent)
    return settings


def resolve_data_path(value: Any, directory: Path) -> Any:
    if isinstance(value, list):
        return [resolve_data_path(item, directory) for item in value]
    if not isinstance(value, str) or value in _NULL_STRINGS:
        return value
    if (directory / value).exists():
        return str(directory / value)
    pattern = str(glob.escape(str(directory)) / Path(value))
    return pattern if glob.glob(pattern, recursive=True) else value  # noqa: PTH207


def list_preset_files(name: str, base_directory: Path = Path()) -> dict[Path, dict[str, Any]]:
    """Return the content of a preset or config file and then of each `base`, by path."""
    trees: dict[Path, dict[str, Any]] = {}
    while name:
        path = locate_file(name, "config", "configs/presets", base_directory).resolve()
        if path in trees:
            raise InputError(f"{path}: `base` leads back to this file")
        trees[path] = read_yaml(path)
        if not trees[path]:
            raise InputError(f"{path}: the file is empty")
        name = str(trees[path].pop("base", ""))
        base_directory = path.parent
    return trees


def read_preset(name: str, base_directory: Path = Path()) -> Settings:
    """Return the settings of a preset or config file, merged over those of its `base`."""
    settings: Settings = {}
    for path, tree in reversed(list_preset_files(name, base_directory).items()):
        settings |= resolve_file_settings(tree, path)
    return settings


def get_default_preset(settings: Settings) -> str:
    is_pretrained = settings.get("model.pretrained", "") not in _NULL_STRINGS
    return (ENCODER_FAMILY if is_pretrained else WORD_FAMILY).default_preset


def parse_overrides(arguments: Iterable[str]) -> Settings:
    overrides: Settings = {}
    for argument in arguments:
        key, separator, text = argument.partition("=")
        if not separator:
            raise InputError(f"expected key=value, got {argument!r}")
        value = _parse_yaml(text, key) if text.startswith(("[", "{")) else text
        if is_file_key(key) and overrides.get(key, value) != value:  # as from a{0,1}.json
            prefix = os.path.commonprefix([str(overrides[key]), text])  # noqa: RUF071
            raise InputError(
                f"{key} repeats on the command line; for several shards, quote a glob, as in "
                f"'{key}={prefix}*{Path(text).suffix}'"
            )
        overrides[key] = value
    return flatten_settings(overrides, "command line")


def build_config(settings: Settings) -> Config:
    tree: dict[str, dict[str, Any]] = {name: {} for name in Config.model_fields}
    for key, value in settings.items():
        section, name, *subkey = key.split(".")
        if name == "options":
            tree[section].setdefault(name, {})[subkey[0]] = _parse_option(value)
        elif not subkey:
            tree[section][name] = None if value in _NULL_STRINGS else value
        elif value not in (None, *_NULL_STRINGS):
            tree[section].setdefault(name, {})[subkey[0]] = value
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(map(str, first_error["loc"][:2]))
        if key in OPEN_SECTIONS:
            key += f".{first_error['loc'][2]}"
        message = first_error["msg"].replace("Input should", "should")
        if first_error["type"] in ("int_parsing", "int_type", "float_parsing"):
            message += f"; {_ACCEPTED_FORMS.get(key, 'write it in digits, such as 50000')}"
        raise InputError(f"{key}={settings[key]!r}: {message}") from None


def _parse_option(value: Any) -> Any:
    """Convert text that is a JSON scalar, since a plug-in's option has no declared type."""
    if isinstance(value, list):
        return list(map(_parse_option, value))
    if isinstance(value, dict):
        return {key: _parse_option(item) for key, item in value.items()}
    if isinstance(value, str) and _JSON_SCALAR.fullmatch(value.lower()):
        return json.loads(value.lower())
    return value


def dump_config(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
