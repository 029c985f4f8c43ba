"""`train.accumulation=auto`: split the batch, and then recompute activations, until a step fits."""

import math
from dataclasses import replace

import torch

from qa_dist.errors import RunError
from qa_dist.runs.process import count_runs_on_gpu
from qa_dist.runs.records import MemoryChoice
from qa_dist.runs.run_directory import RunDirectory, RunSpec
from qa_dist.training.steps.backends import Backend
from qa_dist.training.steps.step import Step

# Only PyTorch's GPU allocator raises OutOfMemoryError; CUDA and its libraries raise these.
_GPU_MESSAGES = ("CUDA error: out of memory", "[CUDA]: out of memory", "STATUS_ALLOC_FAILED")
_CPU_MESSAGE = "DefaultCPUAllocator"


def is_gpu_memory_error(error: Exception) -> bool:
    has_message = any(message in str(error) for message in _GPU_MESSAGES)
    return isinstance(error, torch.OutOfMemoryError) or has_message


class MemoryFitter:
    """The choice is recorded in the run's directory, so that a resumed run splits alike."""

    def __init__(self, run: RunDirectory, backend: Backend) -> None:
        self.run = run
        self.backend = backend
        self.spec = run.read_spec()
        train = self.spec.config.train
        self._is_automatic = train.accumulation == "auto"
        self._rank_batch_size = math.ceil(train.batch_size / backend.world_size)
        recorded = backend.gather(MemoryChoice.read_if_valid(run.memory_file))[0]
        self.choice = recorded or MemoryChoice(micro_batch_size=train.batch_size)

    def create_step(self) -> Step:
        """Return a step in which the run's longest examples fit on every rank."""
        if not self._is_automatic:
            return self.backend.create_step(self.spec)
        while True:
            step = self.backend.create_step(self._apply_choice())
            failure = self._try_step(step)
            if not any(self.backend.gather(failure)):
                return step
            if not failure:
                self._record_smaller_choice()
            del step
            self.backend.free_memory()

    def handle_error(self, error: Exception) -> bool:
        """If less memory would avoid `error`, record a choice that needs less, and return True."""
        is_memory_error = (
            is_gpu_memory_error(error)
            or isinstance(error, MemoryError)
            or _CPU_MESSAGE in str(error)
        )
        # Where runs share a GPU, their supervisor packs fewer of them, which changes no result.
        if not (self._is_automatic and is_memory_error) or count_runs_on_gpu() > 1:
            return False
        self._record_smaller_choice()
        return True

    def describe_choice(self) -> str:
        suffix = " and activation checkpointing" if self.choice.activation_checkpointing else ""
        return f"micro-batches of {self._micro_batch_size}{suffix}"

    @property
    def _micro_batch_size(self) -> int:
        return min(self.choice.micro_batch_size, self._rank_batch_size)

    def _try_step(self, step: Step) -> bool:
        """Return whether it ran out of memory."""
        try:
            step.try_longest_examples(self._micro_batch_size)
        except Exception as error:
            if not self.handle_error(error):
                raise
            return True
        return False

    def _apply_choice(self) -> RunSpec:
        config = self.spec.config
        changes = {"accumulation": math.ceil(self._rank_batch_size / self._micro_batch_size)}
        if self.choice.activation_checkpointing:
            changes["activation_checkpointing"] = True
        train = config.train.model_copy(update=changes)
        return replace(self.spec, config=config.model_copy(update={"train": train}))

    def _record_smaller_choice(self) -> None:
        config = self._apply_choice().config
        if self._micro_batch_size > 1:
            self.choice.micro_batch_size = math.ceil(self._micro_batch_size / 2)
        elif config.model.pretrained and not config.train.activation_checkpointing:
            self.choice.activation_checkpointing = True
        else:
            raise RunError(
                f"out of memory even with {self.describe_choice()}; lower data.max_passage_tokens, "
                "set model.lora_rank, or use more ranks with train.zero_stage=3"
            )
        self.choice.write(self.run.memory_file)
