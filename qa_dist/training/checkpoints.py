"""Checkpoints that are written atomically, and verified before they are loaded.

There is no random state to save: each step is seeded from its index.
"""

import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from qa_dist.errors import RunError
from qa_dist.model.core.weights import write_weights
from qa_dist.runs.records import CheckpointManifest, RunManifest
from qa_dist.runs.run_directory import RunDirectory, parse_checkpoint_step
from qa_dist.storage import copy_file, hash_file, remove_atomically, write_atomically
from qa_dist.training.steps.backends import Backend
from qa_dist.training.steps.deepspeed_step import count_shards
from qa_dist.training.steps.state import TrainingState
from qa_dist.training.steps.step import Step

_BEST_WEIGHTS = "best.safetensors"


class Checkpointer:
    """`save` and `resume` are called on all ranks."""

    def __init__(self, run: RunDirectory, step: Step, backend: Backend) -> None:
        self.run = run
        self.step = step
        self.backend = backend
        self._saved_at = time.monotonic()

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= 60 * self.step.config.checkpoint_minutes

    def save(self, state: TrainingState) -> None:
        backend = self.backend
        target = self.run.get_checkpoint_path(state.step)
        if backend.rank != 0:
            self.step.save(backend.gather(None)[0])
            backend.wait_for_ranks()
        else:
            self.prune(keep_count=2 if target.exists() else 1)  # so that two fit on the disk
            with write_atomically(target) as staging:
                staging.mkdir()
                backend.gather(staging)
                self.step.save(staging)
                averaged = self.step.averaged.state_dict() if self.step.config.ema else {}
                replace(state, averaged=averaged).write(staging)
                if state.best_outcomes is not None:  # a hard link would share any damage
                    shutil.copyfile(self.run.weights_file, staging / _BEST_WEIGHTS)
                backend.wait_for_ranks()  # until all shards are written
                CheckpointManifest(digests=_hash_files(staging)).write(staging / "manifest.json")
                remove_atomically(target)  # saved before this step's evaluation
        backend.wait_for_ranks()  # no rank may exit before the checkpoint is complete
        self._saved_at = time.monotonic()

    def resume(self, log: Callable[[str], None]) -> TrainingState:
        """Load the checkpoint to continue from, if there is one."""
        source = self._find_resume_checkpoint(log) if self.backend.rank == 0 else None
        source = self.backend.gather(source)[0]
        if source is None:
            return TrainingState()
        self.step.load(source)
        state = TrainingState.read(source)
        if self.step.config.ema:
            self.step.averaged.load_state_dict(state.averaged)
        if self.backend.rank == 0 and state.best_outcomes is not None:
            self._restore_best_model(source, state)
        log(f"resuming from {source}")
        return replace(state, averaged={}, best_weights={})

    def _restore_best_model(self, checkpoint: Path, state: TrainingState) -> None:
        """Rewind the run's model, which may be missing or come from a later step."""
        if state.best_weights:
            write_weights(self.run.weights_file, state.best_weights)
        else:
            copy_file(checkpoint / _BEST_WEIGHTS, self.run.weights_file)
        self.step.model.save(self.run.model_directory, self.step.precision)

    def prune(self, keep_count: int) -> None:
        for checkpoint in self.run.list_checkpoints()[keep_count:]:
            remove_atomically(checkpoint)

    def _find_resume_checkpoint(self, log: Callable[[str], None]) -> Path | None:
        """Return the newest valid checkpoint, or else the latest usable one of a predecessor."""
        own_checkpoints = self.run.list_checkpoints()
        for index, checkpoint in enumerate(own_checkpoints):
            if _is_checkpoint_valid(checkpoint):
                for corrupt in own_checkpoints[:index]:
                    log(f"warning: {corrupt} is damaged; falling back to {checkpoint.name}")
                    remove_atomically(corrupt)
                return checkpoint
        if own_checkpoints:
            parent = own_checkpoints[0].parent
            raise RunError(f"every checkpoint in {parent} is damaged; remove it to start over")

        candidates = []
        for name in RunManifest.read(self.run.manifest_file).predecessors:
            candidates += RunDirectory(self.run.path.parent / name).list_checkpoints()
        for checkpoint in sorted(candidates, key=parse_checkpoint_step, reverse=True):
            fits_ranks = count_shards(checkpoint) in (0, self.backend.world_size)
            fits_length = parse_checkpoint_step(checkpoint) <= self.step.schedule.total_steps
            if fits_ranks and fits_length and _is_checkpoint_valid(checkpoint):
                return checkpoint
        return None


def _is_checkpoint_valid(checkpoint: Path) -> bool:
    manifest = CheckpointManifest.read_if_valid(checkpoint / "manifest.json")
    return manifest is not None and manifest.digests == _hash_files(checkpoint)


def _hash_files(checkpoint: Path) -> dict[str, str]:
    files = *checkpoint.rglob("*.pt"), *checkpoint.glob(_BEST_WEIGHTS)
    return {str(file.relative_to(checkpoint)): hash_file(file) for file in files}
