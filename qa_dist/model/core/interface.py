"""All that the trainer, the evaluator and `qa_dist.load` know about a model."""

from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from qa_dist.data.encoding.corpus import Corpus, Indices
from qa_dist.data.encoding.tokens import Tokenizer
from qa_dist.data.examples.windows import Windows
from qa_dist.errors import InputError
from qa_dist.model.core.decoding import Spans
from qa_dist.model.core.transfer import Arrays, Tensors


class Featurizer(Protocol):
    """Turns the windows of one corpus into a network's batches. `examples` index `windows`."""

    windows: Windows
    device: torch.device

    def compute_indices(
        self, examples: Indices, for_inference: bool = False, pad_to_bucket: bool = False
    ) -> Arrays:
        """Compute the host's part of a batch. `pad_to_bucket` pads further, for CUDA graphs."""

    def build_batch(self, indices: Tensors) -> Any:
        """Build the batch from the uploaded indices, without reading a value on the host."""

    def plan_inference(self, examples: Indices) -> list[Indices]:
        """Split `examples` into batches, deterministically."""


class Model(Protocol):
    """An architecture with its vocabulary. The weights are in the networks that it builds."""

    @property
    def can_abstain(self) -> bool: ...

    @property
    def normalizes_windows(self) -> bool:
        """Return whether a question's windows are compared by log-probabilities, not by logits."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    def build_network(self) -> nn.Module:
        """Build the network with its initial weights. Callers use `outputs = network(batch)`."""

    def build_featurizer(self, corpus: Corpus, device: torch.device) -> Featurizer: ...

    def compute_losses(self, outputs: Any, batch: Any) -> Tensor:
        """Return the loss of each example."""

    def find_spans(self, outputs: Any, batch: Any, count: int) -> Spans:
        """Return each example's `count` best spans, with their scores."""

    def save(self, model_directory: Path, precision: str) -> None:
        """Write what `factory.load_model` reads besides the weights file, which comes first."""


def compute_training_losses(model: Model, network: nn.Module, outputs: Any, batch: Any) -> Tensor:
    """Return each example's loss, with what the network's `compute_extra_losses` adds to it."""
    losses = model.compute_losses(outputs, batch)
    if compute_extra_losses := getattr(network, "compute_extra_losses", None):
        extra_losses = compute_extra_losses(outputs, batch)
        if extra_losses.shape != losses.shape:
            raise InputError(
                f"compute_extra_losses gives shape {tuple(extra_losses.shape)}, not "
                f"{tuple(losses.shape)}: one loss for each example"
            )
        losses = losses + extra_losses
    return losses
