"""Hash Python source: qa_dist's own, or a plug-in's."""

import ast
import shutil
from contextlib import suppress
from functools import cache
from pathlib import Path

from qa_dist.config.settings import PACKAGE
from qa_dist.errors import InputError
from qa_dist.storage import Record, get_cache_root, hash_file, hash_value, hold_lock

# Only a change to these can change a run's weights or scores.
_TRAINING_SOURCES = ("data", "model", "runs/schedule.py", "scoring/metrics.py", "training")
_DOCUMENTED_NODES = ast.Module, ast.ClassDef, ast.FunctionDef


class _CachedHash(Record):
    logic_hash: str


def list_source_files(source: Path) -> list[Path]:
    """The .py files of `source`, which is a module file or a package directory."""

    def is_visible(file: Path) -> bool:
        return not any(part.startswith(".") for part in file.relative_to(source).parts)

    return sorted(filter(is_visible, source.rglob("*.py"))) if source.is_dir() else [source]


@cache
def hash_source(source: Path = PACKAGE) -> str:
    """Hash the exact bytes of the source files."""
    files = list_source_files(source)
    return hash_value([(str(file.relative_to(source)), hash_file(file)) for file in files])


@cache
def hash_logic(source: Path) -> str:
    """Hash the syntax trees, ignoring comments, docstrings and formatting."""
    files = list_source_files(source)
    return hash_value([(str(file.relative_to(source)), _normalize_source(file)) for file in files])


@cache
def hash_training_code() -> str:
    """A result is stale if this has changed. It is cached, because parsing would slow `status`."""
    sources = [PACKAGE / name for name in _TRAINING_SOURCES]
    cache_file = get_cache_root() / "code-hashes" / hash_value(list(map(hash_source, sources)))
    if cached := _CachedHash.read_if_valid(cache_file):
        return cached.logic_hash
    logic_hash = hash_value(list(map(hash_logic, sources)))
    with suppress(OSError), hold_lock(cache_file.with_name(".lock")):  # the cache may be read-only
        _CachedHash(logic_hash=logic_hash).write(cache_file)
    return logic_hash


def parse_source(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes())
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{file}: not valid Python: {error}") from None


def copy_source(source: Path, directory: Path) -> None:
    """With a package's other files, such as tables that its code reads."""
    directory.mkdir(exist_ok=True)
    if source.is_dir():
        ignore = shutil.ignore_patterns(".*")  # such as .git, or .env with its credentials
        shutil.copytree(source, directory / source.name, ignore=ignore, dirs_exist_ok=True)
    else:
        shutil.copy2(source, directory)


def _normalize_source(file: Path) -> str:
    module = parse_source(file)
    for node in ast.walk(module):
        if isinstance(node, _DOCUMENTED_NODES) and ast.get_docstring(node) is not None:
            del node.body[0]
    return ast.unparse(module)
