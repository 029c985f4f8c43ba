"""The trainer's own part of a checkpoint. Field names are the keys of state.pt."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_CHUNK_BYTES = 1 << 27


@dataclass
class TrainingState:
    """Everything but the live weights and the optimizer, which the Step saves."""

    step: int = 0
    evaluated_step: int = 0
    unlogged_loss: float = 0  # summed over the steps since the last line of metrics
    unlogged_steps: int = 0
    seconds: float = 0
    evaluation_seconds: float = 0  # a part of `seconds`
    device_seconds: float = 0
    averaged: dict[str, Tensor] = field(default_factory=dict)
    best_f1: float = -1
    best_step: int = 0
    best_weights: dict[str, Tensor] = field(default_factory=dict)  # only in formats 1 and 2
    best_outcomes: Tensor | None = None  # the bytes of its dev outcomes
    # The fields of a CrossFit. It stays empty in a run that an earlier release has evaluated.
    cross_fit: list[Tensor] = field(default_factory=list)
    evaluations_since_best: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)  # the lines of metrics.jsonl
    code: list[str] = field(default_factory=list)  # each version that has trained this run
    gpu_path: dict[str, bool] = field(default_factory=dict)  # see `gpu_path.GpuPath`

    def write(self, checkpoint_directory: Path) -> None:
        write_tensors(checkpoint_directory / "state.pt", vars(self))

    @classmethod
    def read(cls, checkpoint_directory: Path) -> "TrainingState":
        stored = read_tensors(checkpoint_directory / "state.pt")
        state = cls(**{item.name: stored[item.name] for item in fields(cls) if item.name in stored})
        # These outlive the file, so they must not be mapped.
        state.best_outcomes, state.cross_fit = copy.deepcopy((state.best_outcomes, state.cross_fit))
        return state


def write_tensors(path: Path, state: dict[str, Any]) -> None:
    with path.open("wb") as file:  # given a path, torch would hide a full disk's errno
        torch.save(state, file)


def read_tensors(path: Path) -> dict[str, Any]:
    return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def copy_stored_tensors(
    path: Path, list_tensors: Callable[[dict[str, Any]], list[Tensor]], target: dict[str, Any]
) -> None:
    """Copy from a file of the same structure as `target`, with only a chunk of it in memory."""

    def list_chunks(state: dict[str, Any]) -> list[Tensor]:
        tensors = map(torch.atleast_1d, list_tensors(state))
        return [
            chunk for tensor in tensors for chunk in tensor.chunk(1 + tensor.nbytes // _CHUNK_BYTES)
        ]

    mapped_bytes = _CHUNK_BYTES
    for index, chunk in enumerate(list_chunks(target)):
        if mapped_bytes >= _CHUNK_BYTES:  # a new mapping releases the pages of the last
            sources = list_chunks(read_tensors(path))
            mapped_bytes = 0
        chunk.copy_(sources[index])
        mapped_bytes += chunk.nbytes
