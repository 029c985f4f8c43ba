"""A pretrained encoder behind the model interface."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from qa_dist.data.encoding.corpus import Corpus
from qa_dist.data.encoding.subwords import SubwordTokenizer
from qa_dist.data.examples.windows import Windows, WindowShape
from qa_dist.data.store.pretrained import RECORD_PATTERNS, WEIGHT_PATTERNS, InputFormat
from qa_dist.model.core.decoding import Spans
from qa_dist.model.core.span_model import SpanModel
from qa_dist.model.transformer.batches import SubwordBatch, SubwordFeaturizer
from qa_dist.model.transformer.network import TransformerNetwork, build_encoder, read_encoder_config
from qa_dist.storage import write_atomically


@dataclass(frozen=True)
class TransformerModel(SpanModel):
    directory: Path  # the encoder's config and tokenizer
    input_format: InputFormat
    has_pretrained_weights: bool  # in `directory`; a saved model has its own instead

    normalizes_windows = False  # as in the question-answering example of `transformers`

    @cached_property
    def tokenizer(self) -> SubwordTokenizer:
        return SubwordTokenizer(self.directory)

    def build_network(self) -> TransformerNetwork:
        weights_directory = self.directory if self.has_pretrained_weights else None
        config = read_encoder_config(self.directory)
        return TransformerNetwork(build_encoder(config, weights_directory))

    def build_featurizer(self, corpus: Corpus, device: torch.device) -> SubwordFeaturizer:
        windows = Windows(corpus, WindowShape(*self.vocabulary.window_shape))
        return SubwordFeaturizer(windows, self.tokenizer, self.input_format, device)

    def find_spans(self, outputs: Tensor, batch: SubwordBatch, count: int) -> Spans:
        return self._decode_spans(outputs, count, batch.is_blank.bool())

    def save(self, model_directory: Path, weights: Mapping[str, Tensor], precision: str) -> None:
        if not (model_directory / "pretrained").exists():
            with write_atomically(model_directory / "pretrained") as staging:
                ignore = shutil.ignore_patterns(*WEIGHT_PATTERNS, *RECORD_PATTERNS)
                shutil.copytree(self.directory, staging, ignore=ignore)
                self.input_format.write(staging / "source.json")
        self._write_files(model_directory, weights, precision)

    def export(self, network: TransformerNetwork, target: Path) -> None:
        """Write the files that AutoModelForQuestionAnswering and AutoTokenizer read."""
        shutil.copytree(self.directory, target, ignore=shutil.ignore_patterns(*RECORD_PATTERNS))
        network.model.save_pretrained(target)
