"""What differs between the families of models, for code that must not import torch."""

from typing import NamedTuple


class Family(NamedTuple):
    default_preset: str  # BiDAF's optimizer would ruin an encoder
    parts: tuple[str, ...]  # those that may be plug-ins
    unread_key_prefixes: tuple[str, ...]
    joins_question_and_passage: bool  # into one input sequence
    max_auto_warmup_steps: int
    overfitting_rate: float  # Adam's, in `check-model`
    # A word model's plug-in may need an operation that is not deterministic. The backward pass of
    # an encoder's fused attention is deterministic only in PyTorch's strict mode.
    needs_strict_determinism: bool

    @property
    def has_interaction_layers(self) -> bool:
        return "attention" in self.parts


WORD_FAMILY = Family(
    default_preset="bidaf-char",
    parts=("network", "embedding", "encoder", "attention", "modeling", "head"),
    unread_key_prefixes=("model.options.",),
    joins_question_and_passage=False,
    max_auto_warmup_steps=200,
    overfitting_rate=5e-3,
    needs_strict_determinism=False,
)
ENCODER_FAMILY = Family(
    default_preset="transformer",
    parts=("network",),
    unread_key_prefixes=("model.", "data.lookup"),
    joins_question_and_passage=True,
    max_auto_warmup_steps=100,
    overfitting_rate=3e-4,
    needs_strict_determinism=True,
)
HYBRID_FAMILY = ENCODER_FAMILY._replace(
    parts=("attention", "modeling", "head"),
    unread_key_prefixes=(
        *("data.lookup", "model.options.", "model.projection", "model.highway_layers"),
        *("model.char", "model.match_flag", "model.word_shape", "model.tuned_words"),
    ),
)
