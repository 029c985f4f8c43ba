"""Resolve each part of a model: a built-in name, or a plug-in named as `my_module:MyClass`."""

import ast
import importlib
import os
import re
import sys
from collections.abc import Collection, Iterable
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from qa_dist.config.code import list_source_files, parse_source
from qa_dist.config.plugin_files import list_plugin_files
from qa_dist.config.schema import BUILTIN_PARTS, ModelConfig, Settings
from qa_dist.config.settings import PACKAGE, get_default_preset, list_preset_files, read_preset
from qa_dist.errors import InputError, format_suggestion

_PATH_VARIABLE = "QA_DIST_PLUGIN_PATH"  # in the environment, so that subprocesses have it
_PLUGIN_NAME = re.compile(r"\w[\w.]*:\w+")
_INSTALLATION_DIRECTORIES = {"site-packages", "dist-packages"}


def add_plugin_directories(files: Iterable[Path]) -> None:
    """Let this process and its children find plug-ins beside these grid or config files."""
    directories = [*_list_plugin_directories(), *(str(file.parent) for file in files)]
    os.environ[_PATH_VARIABLE] = os.pathsep.join(dict.fromkeys(directories))


def load_settings(name: str | None, overrides: Settings) -> Settings:
    """Return a config's settings under `overrides`, and make the plug-ins beside it importable."""
    name = name or get_default_preset(overrides)
    add_plugin_directories(list_preset_files(name))
    return read_preset(name) | overrides


def list_plugins(config: ModelConfig) -> dict[str, str]:
    """Return the names of the parts that are plug-ins, by part."""
    names = {part: getattr(config, part) for part in BUILTIN_PARTS}
    return {part: name for part, name in names.items() if _PLUGIN_NAME.fullmatch(name)}


def check_parts(config: ModelConfig) -> None:
    """Raise InputError for a part that does not exist. Nothing is imported."""
    plugins = list_plugins(config)
    for part in BUILTIN_PARTS:
        name = getattr(config, part)
        if part in plugins:
            _check_class_exists(part, name)
        elif name not in (builtin_names := BUILTIN_PARTS[part]):
            raise InputError(
                f"model.{part}={name!r}: should be one of {', '.join(builtin_names)} or "
                f"module:Class{format_suggestion(name, builtin_names)}"
            )


def find_plugin_source(part: str, name: str) -> Path:
    """Return the plug-in's file or top-level package."""
    module_name = re.split("[.:]", name)[0]
    if not (source := find_module_source(module_name)):
        raise InputError(
            f"model.{part}={name!r}: no module {module_name!r} in the working directory, beside "
            "the grid or config file, or on PYTHONPATH"
        )
    return source


def find_module_source(top_level_name: str) -> Path | None:
    spec = PathFinder.find_spec(top_level_name, _get_search_path())
    return _get_location(spec) if spec else None


def find_plugin_sources(configs: Iterable[ModelConfig]) -> list[Path]:
    """Return the plug-ins' files and packages, and the user's modules that they import."""
    plugins = {item for config in configs for item in list_plugins(config).items()}
    pending = {find_plugin_source(*plugin) for plugin in plugins}
    sources = set()
    while pending:
        sources.add(source := pending.pop())
        imported = filter(None, map(find_module_source, _list_imported_names(source)))
        pending |= set(filter(_is_user_source, imported)) - sources
    return sorted(sources, key=lambda source: source.name)


def list_option_values(configs: Iterable[ModelConfig]) -> tuple[str, ...]:
    """Return the strings among the values of `model.options`, any of which may name a file."""
    values = [value for config in configs for value in config.options.values()]
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return tuple(sorted({item for item in items if isinstance(item, str)}))


def list_user_files(configs: Collection[ModelConfig]) -> dict[Path, Path]:
    """Return the files of all plug-ins, by their path in a directory that is on PYTHONPATH."""
    return {
        file.relative_to(source.parent): file
        for source in find_plugin_sources(configs)
        for file in list_plugin_files(source, list_option_values(configs))
    }


def load_part(part: str, config: ModelConfig) -> Any:
    """Import and return the class that `model.PART` names."""
    if (name := getattr(config, part)) in BUILTIN_PARTS[part]:
        return getattr(importlib.import_module(f"qa_dist.model.{part}"), BUILTIN_PARTS[part][name])
    check_parts(config)
    for source in find_plugin_sources([config]):
        if str(source.parent) not in sys.path:
            sys.path.append(str(source.parent))
    module_name, _, class_name = name.partition(":")
    part_class = getattr(importlib.import_module(module_name), class_name, None)
    if not any(base.__name__ == "Module" for base in getattr(part_class, "__mro__", ())):
        raise InputError(f"model.{part}={name!r}: {class_name} is not a torch.nn.Module class")
    return part_class


def _get_search_path() -> list[str]:
    return [*sys.path, str(Path.cwd()), *_list_plugin_directories()]


def _list_plugin_directories() -> list[str]:
    return list(filter(None, os.environ.get(_PATH_VARIABLE, "").split(os.pathsep)))


def _get_location(spec: ModuleSpec) -> Path:
    return Path(next(iter(spec.submodule_search_locations or [str(spec.origin)]))).absolute()


def _is_user_source(source: Path) -> bool:
    """Return False for an installed library, which the compute nodes have too."""
    return not (
        source.stem in (*sys.stdlib_module_names, PACKAGE.name)
        or _INSTALLATION_DIRECTORIES.intersection(source.parts)
        or any(source.parent.glob("*.dist-info"))
        or not any(file.suffix == ".py" for file in list_source_files(source))
    )


def _list_imported_names(source: Path) -> set[str]:
    """Return the top-level modules that the import statements of `source` name."""
    names = set()
    for file in list_source_files(source):
        for node in ast.walk(parse_source(file)):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.add(node.module)
    return {name.partition(".")[0] for name in names}


def _check_class_exists(part: str, name: str) -> None:
    module_name, _, class_name = name.partition(":")
    path = find_plugin_source(part, name).parent.joinpath(*module_name.split("."))
    file = path / "__init__.py"
    if not file.is_file():  # as in Python, a module comes before a plain directory of its name
        file = path.with_suffix(".py")
    if not file.is_file():
        raise InputError(f"model.{part}={name!r}: {file} does not exist")
    classes = set()
    other_names = set()
    for node in ast.walk(parse_source(file)):
        if isinstance(node, ast.ClassDef):
            classes.add(node.name)
        elif isinstance(node, ast.alias):
            other_names.add(node.asname or node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            other_names.add(node.id)
    if class_name not in classes | other_names and "*" not in other_names:
        raise InputError(
            f"model.{part}={name!r}: {file} has no class {class_name!r}"
            f"{format_suggestion(class_name, classes)}"
        )
