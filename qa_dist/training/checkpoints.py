"""Checkpoints that are written atomically, and verified before they are loaded.

There is no random state to save: each step is seeded from its index.
"""

import time
from collections.abc import Callable
from pathlib import Path

from qa_dist.errors import RunError
from qa_dist.runs.records import RunManifest
from qa_dist.runs.run_directory import RunDirectory, parse_checkpoint_step
from qa_dist.storage import Record, hash_file, remove_atomically, write_atomically
from qa_dist.training.steps.backends import Backend
from qa_dist.training.steps.deepspeed_step import count_shards
from qa_dist.training.steps.state import TrainingState, copy_weights_to_host
from qa_dist.training.steps.step import Step


class CheckpointManifest(Record):
    digests: dict[str, str]  # by relative path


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
            with write_atomically(target) as staging:
                staging.mkdir()
                backend.gather(staging)
                self.step.save(staging)
                if self.step.config.ema:
                    state.averaged = copy_weights_to_host(self.step.averaged)
                state.write(staging)
                backend.wait_for_ranks()  # until all shards are written
                CheckpointManifest(digests=_hash_files(staging)).write(staging / "manifest.json")
                remove_atomically(target)  # saved before this step's evaluation
            self.prune(keep_count=2)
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
        log(f"resuming from {source}")
        return state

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
    return {str(path.relative_to(checkpoint)): hash_file(path) for path in checkpoint.rglob("*.pt")}
