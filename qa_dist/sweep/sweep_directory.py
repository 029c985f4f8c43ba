"""A sweep's directory, and which of the files in it are the sweep's own."""

import codecs
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from qa_dist.errors import InputError
from qa_dist.runs.run_directory import RunDirectory, RunSpec
from qa_dist.storage import CorruptFileError, check_relative_path, hold_lock, remove_staging_paths
from qa_dist.sweep.manifest import SweepManifest

STUDY_FILE = "study.json"
# Every sweep writes these. In its other directories it only adds entries that a hash names.
_OUTPUT_NAMES = "sweep.json", "leaderboard.csv", "runs.csv", "effects.csv", "report.html"
# Only some sweeps write these, so a file is the sweep's if it begins like this.
_OPTIONAL_OUTPUTS = {
    "claims.csv": b"better,than,difference,",
    "tuning.csv": b"name,trial,",
    STUDY_FILE: b'{\n "format"',
}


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

    @property
    def launch_file(self) -> Path:
        return self.path / "source" / "launch.json"

    @property
    def cancel_marker(self) -> Path:
        """Return the file that keeps a study's next round from being submitted."""
        return self.get_job_file("sweep", "cancelled")

    def check_ownership(self) -> None:
        """Raise InputError if a launch here would replace or remove one of the user's files."""
        if (self / ".launch.lock").exists() or SweepManifest.read_if_valid(self / "sweep.json"):
            names = [name for name in _OPTIONAL_OUTPUTS if self.has_user_file(name)]
        else:
            names = [*_OUTPUT_NAMES, *_OPTIONAL_OUTPUTS, "source"]
        for name in names:
            if (self / name).exists():
                raise InputError(
                    f"--out {str(self.path)!r} has {name}, which no sweep wrote; move it, or "
                    "choose another directory"
                )

    def has_user_file(self, name: str) -> bool:
        """Return whether the name of an optional output holds a file that no sweep wrote."""
        if not (self / name).is_file():
            return (self / name).exists()
        with (self / name).open("rb") as file:
            start = file.read(64).removeprefix(codecs.BOM_UTF8)
        signature = _OPTIONAL_OUTPUTS[name]
        return not signature.startswith(start[: len(signature)].rstrip(b"\0"))  # it may be damaged

    def remove_abandoned_files(self, inactive_runs: Sequence[RunDirectory]) -> None:
        remove_staging_paths(self.path, self / "jobs")
        for run in inactive_runs:
            remove_staging_paths(run.path, run.attempts_directory)

    def archive_paths(self, paths: Sequence[Path]) -> None:
        """Move these files or directories of the sweep to a new directory under replaced/."""
        archive = self / "replaced" / datetime.now().strftime("%Y%m%d-%H%M%S-%f")
        for path in filter(Path.exists, paths):
            archive.mkdir(parents=True, exist_ok=True)
            path.rename(archive / path.name)

    def get_run(self, name: str) -> RunDirectory:
        return RunDirectory(self.path / "runs" / name)

    def list_run_directories(self) -> list[RunDirectory]:
        """Return every stored run, including those of earlier grids."""
        return [RunDirectory(path) for path in sorted((self / "runs").glob("[!.]*"))]

    def list_replaced_runs(self) -> list[RunDirectory]:
        return [
            RunDirectory(file.parent) for file in sorted(self.path.glob("replaced/*/*/run.json"))
        ]

    def get_predictions_directory(self, name: str) -> Path:
        return self.path / "predictions" / name

    def get_questions_directory(self, comparison_key: str) -> Path:
        return self.path / "questions" / comparison_key

    def get_data_directory(self, source_key: str) -> Path:
        try:
            return self.path / "data" / check_relative_path(source_key)
        except ValueError as error:
            raise CorruptFileError(f"a record in {self.path} is damaged: {error}") from None

    def get_job_file(self, name: str, suffix: str) -> Path:
        return self.path / "jobs" / f"{name}.{suffix}"

    def list_job_files(self, suffix: str) -> list[Path]:
        return sorted(self.path.glob(f"jobs/[!.]*.{suffix}"))

    @property
    def is_report_current(self) -> bool:
        """Return whether the report is newer than the tables and the study."""
        names = (name for name in (*_OUTPUT_NAMES, *_OPTIONAL_OUTPUTS) if name != "sweep.json")
        times = {name: (self / name).stat().st_mtime_ns for name in names if (self / name).exists()}
        return times.get("report.html") == max(times.values(), default=0)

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
