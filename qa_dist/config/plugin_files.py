"""The files that make up a user's module or package: its code, and the files that the code names.

A run's id covers these files, and every copy of a plug-in holds only these. So a job cannot read a
file that its id leaves out, and a data set that lies in the same package is not copied.
"""

import ast
import fnmatch
from contextlib import suppress
from functools import cache
from pathlib import Path

from qa_dist.config.code import hash_logic, list_source_files, parse_logic
from qa_dist.storage import hash_file, hash_value

_LISTING_FUNCTIONS = {"iterdir", "listdir", "scandir"}
_OUTPUT_MARKERS = ("sweep.json", "run.json", ".launch.lock")


@cache
def hash_plugin(source: Path, options: tuple[str, ...]) -> str:
    """Hash the logic of `source`, and the files that it or the values in `options` name."""
    digests = {
        str(file.relative_to(source.parent)): hash_file(file)
        for file in list_resource_files(source, options)
    }
    return hash_value([hash_logic(source), digests]) if digests else hash_logic(source)


def list_plugin_files(source: Path, options: tuple[str, ...]) -> list[Path]:
    return [*list_source_files(source), *list_resource_files(source, options)]


@cache
def list_resource_files(source: Path, options: tuple[str, ...]) -> list[Path]:
    """Return the files other than Python source that a string in the code or `options` names."""
    nodes = [node for file in list_source_files(source) for node in ast.walk(parse_logic(file))]
    values = [*options, *(node.value for node in nodes if isinstance(node, ast.Constant))]
    strings = {value for value in values if isinstance(value, str)}
    identifiers = {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes}
    # The directory around it is the user's whole project, so there only exact paths count.
    siblings = _list_siblings(source, strings - _list_written_names(nodes))
    if source.is_file():
        return siblings
    if identifiers & _LISTING_FUNCTIONS:
        strings.add("*")
    components = {component for string in strings for component in string.split("/")}
    own_files = (
        file
        for file in _list_package_files(source)
        if file.suffix != ".py" and _is_named(file.relative_to(source), components)
    )
    return sorted({*siblings, *own_files})


def _list_written_names(nodes: list[ast.AST]) -> set[object]:
    """Return the names that the code opens for writing, whose content is no input."""
    names: set[object] = set()
    for node in nodes:
        match node:
            case ast.Call(ast.Name("open"), [ast.Constant(name), ast.Constant(str(mode)), *_]):
                names |= set() if "r" in mode else {name}
    return names


def _list_siblings(module: Path, strings: set[str]) -> list[Path]:
    files = []
    for path in map(Path, sorted(strings)):
        is_visible = not path.is_absolute() and not any(part[0] == "." for part in path.parts)
        with suppress(OSError):  # the string is too long for a file name
            if is_visible and path.suffix != ".py" and (module.parent / path).is_file():
                files.append(module.parent / path)
    return files


def _list_package_files(directory: Path) -> list[Path]:
    """List the files below `directory`, except hidden ones and the outputs of qa_dist."""
    files = []
    for path in sorted(directory.glob("[!.]*")):
        if path.is_file():
            files.append(path)
        elif path.name != "__pycache__" and not any((path / n).exists() for n in _OUTPUT_MARKERS):
            files += _list_package_files(path)
    return files


def _is_named(path: Path, components: set[str]) -> bool:
    """Match a name, a stem, a glob, or the extension that ends a formatted name."""
    globs = (component for component in components if "*" in component)
    return (
        path.suffix == ".so"
        or bool(components & {*path.parts, path.stem, path.suffix or path.name})
        or any(fnmatch.fnmatch(path.name, pattern) for pattern in globs)
    )
