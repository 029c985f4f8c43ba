"""A pretrained encoder behind the model interface."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from qa_dist.data.corpus import Corpus
from qa_dist.data.pretrained import WEIGHT_PATTERNS, Provenance, SubwordTokeniser
from qa_dist.data.windows import Windows, WindowShape
from qa_dist.model.span_model import SpanModel
from qa_dist.model.transformer.batches import SubwordFeaturizer
from qa_dist.model.transformer.network import TransformerNetwork
from qa_dist.storage import write_atomically


@dataclass(frozen=True)
class TransformerModel(SpanModel):
    directory: Path  # the encoder's config and tokenizer
    has_pretrained_weights: bool  # in `directory`; a saved model has its own instead

    @cached_property
    def tokeniser(self) -> SubwordTokeniser:
        return SubwordTokeniser(self.directory)

    def build_network(self) -> TransformerNetwork:
        return TransformerNetwork(self.directory, self.has_pretrained_weights)

    def build_featurizer(self, corpus: Corpus, device: torch.device) -> SubwordFeaturizer:
        windows = Windows(corpus, WindowShape(*self.vocabulary.window_shape))
        max_tokens = Provenance.read(self.directory / "source.json").max_tokens
        return SubwordFeaturizer(windows, self.tokeniser, max_tokens, device)

    def save(self, model_directory: Path, weights: Mapping[str, Tensor], precision: str) -> None:
        if not (model_directory / "pretrained").exists():
            with write_atomically(model_directory / "pretrained") as staging:
                ignore = shutil.ignore_patterns(*WEIGHT_PATTERNS)
                shutil.copytree(self.directory, staging, ignore=ignore)
        self._write_files(model_directory, weights, precision)

    def export(self, network: TransformerNetwork, target: Path) -> None:
        """For AutoModelForQuestionAnswering and AutoTokenizer."""
        shutil.copytree(self.directory, target, ignore=shutil.ignore_patterns("source.json"))
        network.model.save_pretrained(target)
