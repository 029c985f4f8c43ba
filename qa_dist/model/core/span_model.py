"""What the built-in models share: their networks give (B, 2, N) start and end logits."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from qa_dist.config.schema import ModelConfig
from qa_dist.data.examples.vocabulary import Vocabulary
from qa_dist.data.store.encoded_file import EncodedFile
from qa_dist.model.core.decoding import Spans, decode_spans, reweigh_no_answer
from qa_dist.model.core.padding import NO_TARGET
from qa_dist.model.core.saved import ModelManifest
from qa_dist.runs.model_directory import MANIFEST


@dataclass(frozen=True)
class SpanModel:
    config: ModelConfig  # with `max_span` resolved
    vocabulary: Vocabulary

    @property
    def can_abstain(self) -> bool:
        return self.vocabulary.can_abstain

    def compute_losses(self, outputs: Tensor, batch: Any) -> Tensor:
        return compute_span_losses(outputs, batch.targets)

    def _decode_spans(self, logits: Tensor, count: int, is_blank: Tensor | None = None) -> Spans:
        if self.can_abstain and self.config.no_answer_odds:
            logits = reweigh_no_answer(logits, self.config.no_answer_odds)
        max_span = self.config.max_span
        assert max_span
        return decode_spans(logits, max_span, self.vocabulary.no_answer, count, is_blank)

    def _write_manifest(
        self, model_directory: Path, precision: str, vectors: EncodedFile | None
    ) -> None:
        config = self.config.model_copy(update={"init_from": None})  # a stored model is whole
        manifest = ModelManifest(
            model=config, vocabulary=self.vocabulary, vectors=vectors, precision=precision
        )
        manifest.write(model_directory / MANIFEST)


def compute_span_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each example's start plus end cross-entropy (B,), or zero if it has no target."""
    losses = nn.functional.cross_entropy(
        logits.flatten(0, 1), targets.flatten(), reduction="none", ignore_index=NO_TARGET
    )
    return losses.view(-1, 2).sum(dim=1)
