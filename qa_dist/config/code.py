"""Hash Python source: qa_dist's own, or a plug-in's."""

import ast
from contextlib import suppress
from functools import cache
from pathlib import Path

from qa_dist.config.settings import PACKAGE
from qa_dist.errors import InputError
from qa_dist.storage import Record, get_cache_root, hash_file, hash_value, hold_lock

# A change to the logic of these can change a run's weights or scores.
_RESULT_SOURCES = ("data", "model", "runs", "scoring", "training")
# Except these, which check, show, locate or supervise. So a new module counts until it is listed.
_NEUTRAL_MODULES = {
    "data": "encoder_checks validation",
    "data/formats": "sources synthetic",
    "data/store": "code_versions",
    "model/serving": "export reader summary",
    "runs": (
        "first_stages footprint format_1 identity lease model_directory mps_clients process "
        "records retention run_directory signals standalone"
    ),
    "scoring": "statistics verdicts",
    "training": "exits watchdog",
    "training/probe": "gpu_support isolation",
    "training/reporting": "metrics monitor trackers",
}
_DOCUMENTED_NODES = ast.Module, ast.ClassDef, ast.FunctionDef


class _CachedHash(Record):
    logic_hash: str


def list_source_files(source: Path) -> list[Path]:
    """Return the .py files of `source`, which is a module file or a package directory."""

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
    return hash_value(
        [(str(file.relative_to(source)), ast.unparse(parse_logic(file))) for file in files]
    )


@cache
def hash_training_code() -> str:
    """Hash the logic that decides a result, which is stale once this has changed."""
    neutral_files = {
        PACKAGE / package / f"{module}.py"
        for package, modules in _NEUTRAL_MODULES.items()
        for module in modules.split()
    }
    files = [file for name in _RESULT_SOURCES for file in list_source_files(PACKAGE / name)]
    return _hash_package_files([file for file in files if file not in neutral_files])


@cache
def hash_modules(modules: tuple[str, ...]) -> str:
    """Hash the logic of qa_dist's modules or packages, given as paths within it."""
    files = [file for module in modules for file in list_source_files(PACKAGE / module)]
    return _hash_package_files(files)


def _hash_package_files(files: list[Path]) -> str:
    """Hash the files' logic without its messages. It is stored, since parsing slows each launch."""
    cache_file = get_cache_root() / "code-hashes" / hash_value(list(map(hash_file, files)))
    if cached := _CachedHash.read_if_valid(cache_file):
        return cached.logic_hash
    logic_hash = hash_value([ast.unparse(_remove_messages(parse_logic(file))) for file in files])
    with suppress(OSError), hold_lock(cache_file.with_name(".lock")):  # the cache may be read-only
        _CachedHash(logic_hash=logic_hash).write(cache_file)
    return logic_hash


def parse_source(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes())
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{file}: not valid Python: {error}") from None


def parse_logic(file: Path) -> ast.Module:
    """Return the file's syntax tree without its docstrings."""
    module = parse_source(file)
    for node in ast.walk(module):
        if isinstance(node, _DOCUMENTED_NODES) and ast.get_docstring(node) is not None:
            del node.body[0]
    return module


def _remove_messages(module: ast.Module) -> ast.Module:
    """Remove the arguments of raised errors and of logging calls."""
    for node in ast.walk(module):
        match node:
            case (
                ast.Raise(exc=ast.Call() as call)
                | ast.Expr(
                    value=ast.Call(
                        func=ast.Name("print" | "log") | ast.Attribute(attr="log")
                    ) as call
                )
            ):
                call.args.clear()
    return module
