"""Run the product's commands as users do, and read what they leave."""

import subprocess
import sys
from pathlib import Path

from qa_dist.runs.run_directory import RunDirectory
from qa_dist.storage import hash_file

QA_DIST = sys.executable, "-m", "qa_dist"


def run_command(*command: object) -> None:
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"{command}:\n{process.stdout[-1000:]}\n{process.stderr[-2000:]}")


def run_sweep(directory: Path, grid_text: str, *settings: str) -> list[RunDirectory]:
    directory.mkdir()
    (directory / "grid.yaml").write_text(grid_text)
    run_command(*QA_DIST, "sweep", "--grid", directory / "grid.yaml", "--out", directory, *settings)
    return [RunDirectory(path) for path in sorted((directory / "runs").iterdir())]


def read_metric(run: RunDirectory, name: str) -> list[float]:
    values = (getattr(line, name) for line in run.read_metrics())
    return [value for value in values if value is not None]


def have_equal_weights(first: RunDirectory, second: RunDirectory) -> bool:
    """Bit for bit: the kept weights, and every logged loss."""
    digests = {hash_file(run / "model/weights.safetensors") for run in (first, second)}
    return len(digests) == 1 and read_metric(first, "loss") == read_metric(second, "loss")
