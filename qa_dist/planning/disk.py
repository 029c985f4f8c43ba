"""Estimate the disk space that a launch needs, and refuse one that cannot fit."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rich.filesize import decimal as format_size

from qa_dist.errors import InputError
from qa_dist.runs.footprint import estimate_footprint
from qa_dist.runs.run_directory import RunSpec


class DiskEstimate(NamedTuple):
    kept_bytes: int  # when the runs have finished
    checkpoint_bytes: int  # of the largest run, which has two while it trains
    free_bytes: int

    def describe(self) -> str:
        return (
            f"disk: about {format_size(self.kept_bytes)} when finished, and "
            f"{format_size(2 * self.checkpoint_bytes)} more for each run in progress; "
            f"{format_size(self.free_bytes)} is free"
        )

    def check_fit(self) -> None:
        if self.kept_bytes + self.checkpoint_bytes > self.free_bytes:
            raise InputError(
                f"the sweep does not fit on its {self.describe()}. Free space with `qa-dist "
                "clean`, choose another --out, or use fewer runs or model.lora_rank"
            )


def estimate_disk(specs: Sequence[RunSpec], directory: Path) -> DiskEstimate:
    """Estimate the files of runs that have none yet. A word model's few megabytes are left out."""
    seed_bytes = trial_bytes = checkpoint_bytes = 0
    frozen_bytes = {}
    for spec in specs:
        footprint = estimate_footprint(spec)
        train = spec.config.train
        size = footprint.weight_bytes + footprint.checkpoint_bytes * train.is_continuable
        if train.stop_at:  # it is freed before the seeds start
            trial_bytes += size
        else:
            seed_bytes += size
        if train.epochs:
            checkpoint_bytes = max(checkpoint_bytes, footprint.checkpoint_bytes)
        if footprint.frozen_bytes:
            source = spec.data["pretrained"].content, spec.config.model.init_from
            frozen_bytes[source] = footprint.frozen_bytes
    existing = next(path for path in (directory, *directory.parents) if path.exists())
    kept_bytes = max(seed_bytes, trial_bytes) + sum(frozen_bytes.values())
    return DiskEstimate(kept_bytes, checkpoint_bytes, shutil.disk_usage(existing).free)
