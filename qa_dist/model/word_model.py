"""The BiDAF family, and any other network over word tokens, behind the model interface."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from qa_dist.data.encoding.corpus import Corpus
from qa_dist.data.encoding.tokens import TOKENIZERS, Tokenizer
from qa_dist.data.encoding.vectors import VectorStore
from qa_dist.data.store.encoded_file import EncodedFile
from qa_dist.model.batches import Batch, WordFeaturizer
from qa_dist.model.core.decoding import Spans
from qa_dist.model.core.saved import load_initial_weights
from qa_dist.model.core.span_model import SpanModel
from qa_dist.model.network import build_network


@dataclass(frozen=True)
class WordModel(SpanModel):
    vectors_file: EncodedFile | None
    vectors: VectorStore | None
    kernels: str = "auto"

    @property
    def normalizes_windows(self) -> bool:
        """Return the rule that scores higher on long passages, as docs/results.md shows."""
        return self.can_abstain

    @property
    def tokenizer(self) -> Tokenizer:
        return TOKENIZERS[self.vocabulary.tokens]

    def build_network(self) -> nn.Module:
        network = build_network(self.config, self.vocabulary, self.kernels)
        if self.config.init_from:
            load_initial_weights(network, Path(self.config.init_from))
        return network

    def build_featurizer(self, corpus: Corpus, device: torch.device) -> WordFeaturizer:
        return WordFeaturizer(corpus, self.config, self.vocabulary, self.vectors, device)

    def find_spans(self, outputs: Tensor, batch: Batch, count: int) -> Spans:
        return self._decode_spans(outputs, count)

    def save(self, model_directory: Path, precision: str) -> None:
        self._write_manifest(model_directory, precision, self.vectors_file)
