"""A sweep's directory."""

import re
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from qa_dist.errors import InputError
from qa_dist.runs.run_directory import RunDirectory, RunSpec
from qa_dist.storage import CorruptFileError, hold_lock
from qa_dist.sweep.manifest import SweepManifest


@dataclass(frozen=True)
class SweepDirectory:
    path: Path  # absolute

    @classmethod
    def open(cls, path: Path) -> "SweepDirectory":
        if not (path / "sweep.json").is_file():
            raise InputError(f"{str(path)!r} is not a sweep directory: it has no sweep.json")
        return cls(path.absolute())

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def get_run(self, name: str) -> RunDirectory:
        return RunDirectory(self.path / "runs" / name)

    def list_run_directories(self) -> list[RunDirectory]:
        """Including those of earlier grids."""
        return [RunDirectory(path) for path in sorted((self / "runs").glob("[!.]*"))]

    def get_predictions_directory(self, name: str) -> Path:
        return self.path / "predictions" / name

    def get_job_file(self, name: str, suffix: str) -> Path:
        return self.path / "jobs" / f"{name}.{suffix}"

    def hold_lock(self, purpose: str) -> AbstractContextManager[None]:
        return hold_lock(self / f".{purpose}.lock")

    def read_manifest(self) -> SweepManifest:
        try:
            return SweepManifest.read(self / "sweep.json")
        except FileNotFoundError:
            raise InputError(f"{self.path} was moved or deleted") from None
        except CorruptFileError as error:
            raise CorruptFileError(f"{error}; repeat the sweep command to rewrite it") from None

    def write_manifest(self, manifest: SweepManifest) -> None:
        manifest.write(self / "sweep.json")


class RunNamer:
    """A run keeps its directory when a new axis changes its configuration's name."""

    def __init__(self, sweep: SweepDirectory) -> None:
        self._names = {
            run.name.rpartition("-")[2]: run.name for run in sweep.list_run_directories()
        }

    def name_run(self, label: str, spec: RunSpec) -> str:
        readable = re.sub(r"[^A-Za-z0-9_.]+", "-", label).strip("-.")[:100] or "run"
        name = f"{readable}-seed{spec.config.train.seed}-{spec.identity.id}"
        return self._names.setdefault(spec.identity.id, name)
