"""Estimate a run's memory and disk from its encoder's files, without importing torch."""

import math
from functools import cache
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import AliasChoices, Field

from qa_dist.config.schema import Config
from qa_dist.data.store.pretrained import WEIGHT_PATTERNS
from qa_dist.runs.run_directory import RunSpec
from qa_dist.storage import Record

# These suit any word model, and are the least that a rank gets.
MIN_HOST_BYTES = 3 << 30
MIN_GPU_BYTES = 7_500 << 20
_LIBRARY_BYTES = 1 << 30
_FRAGMENTATION_FACTOR = 1.3  # of the activations
_QUESTION_TOKENS = 64


class Footprint(NamedTuple):
    """Memory is that of one rank. The defaults are a word model's, whose files are small."""

    trained_parameter_count: int = 0
    cpu_bytes: int = MIN_HOST_BYTES  # if it trains on a CPU
    gpu_bytes: int = MIN_GPU_BYTES
    gpu_host_bytes: int = MIN_HOST_BYTES  # beside `gpu_bytes`
    frozen_bytes: int = 0  # on disk, once for all the runs of an encoder
    checkpoint_bytes: int = 0

    def get_host_bytes(self, is_on_gpu: bool) -> int:
        return self.gpu_host_bytes if is_on_gpu else self.cpu_bytes

    @property
    def weight_bytes(self) -> int:
        return 4 * self.trained_parameter_count


class _EncoderShape(Record):
    """An encoder's config.json. DistilBERT has its own names, and the defaults are BERT-base's."""

    width: Annotated[int, Field(validation_alias=AliasChoices("hidden_size", "dim"))] = 768
    inner_width: Annotated[
        int, Field(validation_alias=AliasChoices("intermediate_size", "hidden_dim"))
    ] = 3072
    layer_count: Annotated[
        int, Field(validation_alias=AliasChoices("num_hidden_layers", "n_layers"))
    ] = 12
    head_count: Annotated[
        int, Field(validation_alias=AliasChoices("num_attention_heads", "n_heads"))
    ] = 12


def estimate_footprint(spec: RunSpec) -> Footprint:
    if "pretrained" not in spec.data:
        return Footprint()
    encoder = spec.data["pretrained"]
    shape, parameter_count = read_encoder_size(encoder.directory)
    config = spec.config
    train = config.train
    trained_count = _count_trained_parameters(config, shape, parameter_count)
    average_count = trained_count if train.ema else 0

    rank_count = config.cluster.world_size
    weight_shards = rank_count if train.shards_weights else 1
    if train.backend == "ddp":  # gradients and two moments
        optimizer_count = 3 * trained_count
    else:  # DeepSpeed also has a second copy of its share of the weights and gradients
        optimizer_count = 5 * trained_count // rank_count + trained_count * (train.zero_stage == 1)
    state_bytes = 4 * (parameter_count // weight_shards + optimizer_count + average_count)

    length = (config.data.max_passage_tokens or math.inf) + _QUESTION_TOKENS
    length = int(min(length, encoder.max_tokens or 512))
    micro_batch_size = math.ceil(train.batch_size / rank_count / train.micro_batch_count)
    token_count = micro_batch_size * length * _FRAGMENTATION_FACTOR
    # Autocast halves most values, and a GPU's fused attention stores no matrix of scores.
    cpu_bytes = state_bytes + 4 * token_count * _count_token_values(config, shape, length)
    gpu_bytes = state_bytes + 3 * token_count * _count_token_values(config, shape, 0)
    staging_bytes = 12 * parameter_count // weight_shards  # to load and to save
    return Footprint(
        trained_parameter_count=trained_count,
        cpu_bytes=max(MIN_HOST_BYTES, int(cpu_bytes) + _LIBRARY_BYTES),
        gpu_bytes=max(MIN_GPU_BYTES, int(gpu_bytes) + _LIBRARY_BYTES),
        gpu_host_bytes=max(MIN_HOST_BYTES, 2 * _LIBRARY_BYTES + staging_bytes),
        frozen_bytes=4 * parameter_count if config.model.freezes_weights else 0,
        checkpoint_bytes=4 * (4 * trained_count + average_count),
    )


@cache
def read_encoder_size(directory: Path) -> tuple[_EncoderShape, int]:
    """Return the shape and the parameter count. The cache has the weights in float32."""
    files = (file for pattern in WEIGHT_PATTERNS for file in directory.glob(pattern))
    shape = _EncoderShape.read_if_valid(directory / "config.json") or _EncoderShape()
    return shape, sum(file.stat().st_size for file in files) // 4


def _count_trained_parameters(config: Config, shape: _EncoderShape, parameter_count: int) -> int:
    model = config.model
    layer_count = shape.layer_count - model.frozen_layers
    if model.lora_rank:
        return layer_count * model.lora_rank * (10 * shape.width + 2 * shape.inner_width)
    if model.frozen_layers:
        return layer_count * shape.width * (4 * shape.width + 2 * shape.inner_width)
    return parameter_count


def _count_token_values(config: Config, shape: _EncoderShape, attended_count: int) -> int:
    """Count the activations of one token that the backward pass needs."""
    layer_values = 9 * shape.width + 2 * shape.inner_width + 2 * shape.head_count * attended_count
    layer_count = shape.layer_count - config.model.frozen_layers
    if config.train.activation_checkpointing:
        return layer_count * shape.width + 2 * layer_values
    return (layer_count + 1) * layer_values
