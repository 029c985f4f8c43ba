"""The file system as a database: atomic writes, typed records, locks and hashes.

Correctness rests on unique staging names and atomic renames. Locks only save duplicate work,
because some cluster file systems have none, or only within a node.
"""

import errno
import json
import os
import re
import secrets
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated, ClassVar, Self

import xxhash
from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from qa_dist.errors import InputError

FORMAT = 3
_ABANDONED_AFTER_SECONDS = 24 * 3600  # for a staging path whose writer is on another host
_LOCKS_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_STAGING_NAME = re.compile(r"\..+\.(?P<host>[0-9a-f]{8})-(?P<pid>\d+)-[0-9a-f]{8}\.tmp")
_write_guards: list[Callable[[], None]] = []


class CorruptFileError(InputError):
    """A stored file is not as it was written."""


def check_relative_path(text: str) -> str:
    """Return `text`, or raise ValueError if it could lead out of the directory that it is in."""
    if Path(text).is_absolute() or ".." in Path(text).parts or not Path(text).parts:
        raise ValueError(f"{text!r} should be a relative path without '..'")
    return text


RelativePath = Annotated[str, AfterValidator(check_relative_path)]  # a record may be a stranger's


class Record(BaseModel):
    """A stored JSON object. An alias is the key on disk of a field that has another name.

    Unknown fields are ignored, because jobs in the queue may run older or newer code.
    """

    model_config = ConfigDict(extra="ignore", populate_by_name=True, defer_build=True)
    # The oldest format whose readers understand this record, so that queued jobs can read the rest.
    format_version: ClassVar[int] = 1

    def write(self, path: Path) -> None:
        fields = {"format": self.format_version, **self.model_dump(by_alias=True)}
        write_text(path, json.dumps(fields, indent=1) + "\n")

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a record that cannot be rebuilt. Raise CorruptFileError or FileNotFoundError."""
        try:
            fields = json.loads(_read_bytes(path))
            _check_format(path, fields)
            return cls.model_validate(fields)
        except ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(map(str, problem["loc"]))
            raise CorruptFileError(f"{path} is damaged: {key}: {problem['msg']}") from None
        except ValueError as error:
            raise CorruptFileError(f"{path} is damaged: {error}") from None

    @classmethod
    def read_if_valid(cls, path: Path) -> Self | None:
        """Return None if the file is missing or corrupt, so that its owner writes it again."""
        with suppress(FileNotFoundError, NotADirectoryError, CorruptFileError):
            return cls.read(path)
        return None


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        if error.errno != errno.ESTALE:
            raise
        return path.read_bytes()  # on NFS, another node replaced the file after it was opened


def _check_format(path: Path, fields: object) -> None:
    version = fields.get("format") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise InputError(
            f"{path} has format {version}, but this qa_dist reads up to {FORMAT}; upgrade qa_dist"
        )


@contextmanager
def guard_writes(check: Callable[[], None]) -> Iterator[None]:
    """Call `check`, which may raise, before this process starts or publishes any write."""
    _write_guards.append(check)
    try:
        yield
    finally:
        _write_guards.remove(check)


def check_write_guards() -> None:
    for check in _write_guards:
        check()


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a staging path, at which to build the file or directory that becomes `target`.

    A file replaces an existing one. A directory does not: the first writer's stays.
    """
    with reserve_staging_path(target) as staging:
        yield staging
        publish_path(staging, target)


@contextmanager
def reserve_staging_path(target: Path) -> Iterator[Path]:
    """Yield a unique path next to `target`, which is removed afterwards."""
    check_write_guards()
    target.parent.mkdir(parents=True, exist_ok=True)
    writer = f"{_get_host_hash()}-{os.getpid()}-{secrets.token_hex(4)}"
    staging = target.with_name(f".{target.name}.{writer}.tmp")
    try:
        yield staging
    finally:
        remove_path(staging)


def publish_path(staging: Path, target: Path) -> None:
    """Flush a file or directory to disk, then rename it to `target`."""
    for path in [*staging.rglob("*"), staging]:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    check_write_guards()
    try:
        staging.replace(target)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise


def remove_atomically(path: Path) -> None:
    """Rename `path` and then remove it, so that nobody sees or publishes it half removed."""
    with reserve_staging_path(path.with_name("removed")) as staging, suppress(FileNotFoundError):
        path.rename(staging)


def remove_staging_paths(*directories: Path, only_abandoned: bool = True) -> None:
    """Remove what killed writers left or, for the directories' new owner, every staging path."""
    for directory in directories:
        for path in list(directory.glob(".*.tmp")):
            writer = _STAGING_NAME.fullmatch(path.name)  # any other name is the user's
            with suppress(FileNotFoundError):
                if writer and (not only_abandoned or _is_abandoned(path, writer)):
                    remove_atomically(path)


def _is_abandoned(staging: Path, writer: re.Match[str]) -> bool:
    import psutil

    if writer["host"] == _get_host_hash():
        return not psutil.pid_exists(int(writer["pid"]))
    return time.time() - staging.stat().st_mtime > _ABANDONED_AFTER_SECONDS


def _get_host_hash() -> str:
    return hash_value(socket.gethostname())[:8]


def check_directory_is_empty(path: Path) -> None:
    if path.exists() and (path.is_file() or any(path.iterdir())):
        raise InputError(f"{str(path)!r} already exists and is not an empty directory")


def check_output_file(path: Path, is_earlier_output: Callable[[bytes], object]) -> None:
    """Raise InputError if writing `path` would replace anything but the same command's output."""
    if path.exists() and not (path.is_file() and is_earlier_output(path.read_bytes())):
        raise InputError(
            f"{str(path)!r} is not an output of this command; move it, or write elsewhere"
        )


def remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as staging:
        staging.write_text(text, encoding="utf-8", errors="backslashreplace")


def copy_file(source: Path, target: Path) -> None:
    with write_atomically(target) as staging:
        shutil.copyfile(source, staging)


def read_last_line(path: Path) -> str:
    """Return the last line of a log file, or an empty string if it does not exist."""
    if not path.exists():
        return ""
    return get_last_line(path.read_text(errors="replace"))


def get_last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


@contextmanager
def hold_lock(path: Path, timeout: float = -1) -> Iterator[None]:
    """Hold a lock that the kernel releases when its holder dies. Raises TimeoutError.

    On a file system without locks, it excludes nobody.
    """
    from filelock import FileLock  # slow to import, and `status` takes no lock

    check_write_guards()
    with ExitStack() as stack:
        try:
            # A soft lock would outlive its holder.
            stack.enter_context(FileLock(path, timeout, fallback_to_soft=False))
        except OSError as error:
            if error.errno not in _LOCKS_UNSUPPORTED:
                raise
        yield


def hash_value(value: object) -> str:
    """Return a short hash of anything that JSON can hold."""
    return hash_bytes(json.dumps(value, sort_keys=True).encode())


def hash_bytes(content: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(content)


def hash_file(path: Path) -> str:
    hasher = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest()


def get_cache_root() -> Path:
    """Return the directory of downloads, encoded data and snapshots. Compute nodes must see it."""
    return Path(os.environ.get("QA_DIST_DATA") or "~/.cache/qa_dist").expanduser().absolute()
