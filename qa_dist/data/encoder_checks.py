"""Refuse a pretrained encoder that works, but not with this run's settings or data."""

from collections.abc import Iterator
from operator import attrgetter

from qa_dist.config.schema import Config
from qa_dist.data.store.encoded_file import EncodedFile
from qa_dist.data.store.pretrained import ProbeReport
from qa_dist.errors import InputError

MAX_UNKNOWN_FRACTION = 0.5  # of the training passages' tokens
_WARNING_UNKNOWN_FRACTION = 0.05
_LAYER_KEYS = "model.frozen_layers", "train.layer_lr_decay", "train.activation_checkpointing"


def check_training(name: str, report: ProbeReport, config: Config) -> None:
    train = config.train
    _check_layer_settings(name, report.layer_count, config)
    for precision, error in report.precision_errors.items():
        if train.precision in (precision, "auto"):  # the compute node resolves `auto`
            raise InputError(
                f"model.pretrained={name!r} fails in {precision}, which train.precision="
                f"{train.precision} allows ({error}); set train.precision=fp32"
            )


def _check_layer_settings(name: str, layer_count: int, config: Config) -> None:
    frozen_count = config.model.frozen_layers
    for key in () if layer_count else _LAYER_KEYS:
        if attrgetter(key)(config):
            raise InputError(
                f"{key} needs separate layers, but model.pretrained={name!r} shares them"
            )
    if frozen_count > layer_count:
        raise InputError(
            f"model.frozen_layers={frozen_count}: model.pretrained={name!r} has {layer_count}"
        )
    if config.model.lora_rank and frozen_count == layer_count > 0:
        raise InputError(f"model.frozen_layers={frozen_count} leaves no layer for model.lora_rank")


def check_unknown_tokens(
    role: str, file: EncodedFile, encoder: EncodedFile, report: ProbeReport
) -> Iterator[str]:
    """Describe the share of unknown tokens. A set in another language may be scored on purpose."""
    corpus = file.open_corpus()
    counts = dict(zip(corpus.words, corpus.word_counts.tolist(), strict=False))
    fraction = counts.get(str(report.unknown_id), 0) / max(len(corpus.passages.values), 1)
    summary = f"{encoder.name} reads {fraction:.1%} of the tokens in {file.name} as unknown"
    if role == "train" and fraction > MAX_UNKNOWN_FRACTION:
        raise InputError(f"{summary}; set model.pretrained to an encoder for this language")
    if fraction > _WARNING_UNKNOWN_FRACTION:
        yield f"warning: {summary}"
    elif role == "train":
        yield summary
