"""Compare reading-comprehension architectures on a GPU cluster."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # these are slow to import, and most commands need neither
    from pandas import DataFrame

    from qa_dist.model.serving.reader import Reader

__version__ = "0.3.0"


def load(path: str | Path, device: str | None = None) -> Reader:
    """Load a run directory or an exported model, on a GPU if there is one."""
    from qa_dist.model.serving.reader import Reader

    return Reader.load(Path(path), device)


def read_answers(sweep_directory: str | Path, on: str = "dev") -> DataFrame:
    """Return a row for each finished run and each question of the dev set, or of a test set."""
    from qa_dist.results.answers import build_answers_table
    from qa_dist.results.leaderboard import build_leaderboard
    from qa_dist.sweep.sweep_directory import SweepDirectory

    sweep = SweepDirectory.open(Path(sweep_directory).expanduser())
    return build_answers_table(build_leaderboard(sweep), on)
