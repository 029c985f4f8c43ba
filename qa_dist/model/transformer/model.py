"""A pretrained encoder behind the model interface."""

import filecmp
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn

from qa_dist.config.plugins import list_plugins, load_part
from qa_dist.config.schema import DEFAULT_DROPOUT
from qa_dist.data.encoding.corpus import Corpus
from qa_dist.data.encoding.subwords import SubwordTokenizer
from qa_dist.data.examples.windows import Windows, WindowShape
from qa_dist.data.store.pretrained import RECORD_PATTERNS, WEIGHT_PATTERNS, InputFormat
from qa_dist.errors import InputError
from qa_dist.model.core import saved
from qa_dist.model.core.decoding import Spans
from qa_dist.model.core.saved import load_initial_weights
from qa_dist.model.core.span_model import SpanModel
from qa_dist.model.core.weights import read_weights
from qa_dist.model.network import set_kernels
from qa_dist.model.transformer.batches import SubwordBatch, SubwordFeaturizer
from qa_dist.model.transformer.freezing import freeze_encoder, get_merged_weights
from qa_dist.model.transformer.hybrid import HybridNetwork
from qa_dist.model.transformer.network import TransformerNetwork, build_encoder, read_encoder_config
from qa_dist.runs.model_directory import MANIFEST, WEIGHTS, find_model_directory
from qa_dist.storage import write_atomically


@dataclass(frozen=True)
class TransformerModel(SpanModel):
    directory: Path  # the encoder's config and tokenizer
    input_format: InputFormat
    has_pretrained_weights: bool  # in `directory`; a saved model has its own instead
    kernels: str = "auto"

    normalizes_windows = False  # as in the question-answering example of `transformers`

    @cached_property
    def tokenizer(self) -> SubwordTokenizer:
        return SubwordTokenizer(self.directory)

    def build_network(self) -> nn.Module:
        config = self.config
        if config.dropout is None:  # the layers on top of the encoder have no config of their own
            config = config.model_copy(update={"dropout": DEFAULT_DROPOUT})
        network = self._get_network_class()(config, self._build_encoder())
        if config.init_from:  # the encoder has its weights already
            load_initial_weights(network, Path(config.init_from), excluded_prefix="model.")
        return set_kernels(network, self.kernels) if config.hybrid else network

    def build_featurizer(self, corpus: Corpus, device: torch.device) -> SubwordFeaturizer:
        windows = Windows(corpus, WindowShape(*self.vocabulary.window_shape))
        return SubwordFeaturizer(windows, self.tokenizer, self.input_format, device)

    def find_spans(self, outputs: Tensor, batch: SubwordBatch, count: int) -> Spans:
        return self._decode_spans(outputs, count, batch.is_blank.bool())

    def save(self, model_directory: Path, precision: str) -> None:
        if not (model_directory / "pretrained").exists():
            with write_atomically(model_directory / "pretrained") as staging:
                ignore = shutil.ignore_patterns(*WEIGHT_PATTERNS, *RECORD_PATTERNS)
                shutil.copytree(self.directory, staging, ignore=ignore)
                if self.config.freezes_weights:
                    self._store_frozen_weights(model_directory, staging)
                self.input_format.write(staging / "source.json")
        self._write_manifest(model_directory, precision, vectors=None)

    def export(self, network: TransformerNetwork, target: Path) -> None:
        """Write the files that AutoModelForQuestionAnswering and AutoTokenizer read."""
        methods = "forward", "compute_scores"
        if any(
            getattr(type(network), name) is not vars(TransformerNetwork)[name] for name in methods
        ):
            key = "model.hybrid" if self.config.hybrid else "model.network"
            raise InputError(f"--format transformers cannot hold the layers of this run's {key}")
        ignore = shutil.ignore_patterns(*WEIGHT_PATTERNS, *RECORD_PATTERNS)
        shutil.copytree(self.directory, target, ignore=ignore)
        network.model.save_pretrained(target, state_dict=get_merged_weights(network.model))

    def _get_network_class(self) -> type[TransformerNetwork]:
        if "network" not in list_plugins(self.config):
            return HybridNetwork if self.config.hybrid else TransformerNetwork
        if not issubclass(network_class := load_part("network", self.config), TransformerNetwork):
            raise InputError(
                f"model.network={self.config.network!r} must subclass "
                "qa_dist.model.transformer.TransformerNetwork to be used with model.pretrained"
            )
        return network_class

    def _build_encoder(self) -> transformers.PreTrainedModel:
        encoder_config = read_encoder_config(self.directory, self.config.dropout)
        if self.config.init_from:
            return _load_trained_encoder(Path(self.config.init_from), encoder_config)
        has_weights = self.has_pretrained_weights or self.config.freezes_weights
        return build_encoder(encoder_config, self.directory if has_weights else None)

    def _store_frozen_weights(self, model_directory: Path, target: Path) -> None:
        """Add the encoder's first weights, as hard links where another run has the same."""
        if self.config.init_from:
            save_file(self._build_encoder().state_dict(), target / "model.safetensors")
        else:
            for file in _list_weight_files(self.directory):
                shutil.copyfile(file, target / file.name)
        for file in _list_weight_files(target):
            _link_equal_file(
                file, model_directory.absolute().parents[1].glob(f"*/model/pretrained/{file.name}")
            )


def _load_trained_encoder(
    path: Path, encoder_config: transformers.PreTrainedConfig
) -> transformers.PreTrainedModel:
    """Return a stored model's encoder, with its adapters merged. It needs none of its plug-ins."""
    directory = find_model_directory(path)
    config = saved.ModelManifest.read(directory / MANIFEST).model
    weights = {
        name.removeprefix("model."): tensor
        for name, tensor in read_weights(directory / WEIGHTS).items()
        if name.startswith("model.")
    }
    if config.freezes_weights:
        freeze_encoder(stored := build_encoder(encoder_config, directory / "pretrained"), config)
        stored.load_state_dict(weights)
        weights = get_merged_weights(stored)
    encoder = build_encoder(encoder_config, None)
    encoder.load_state_dict(weights, assign=True)
    return encoder


def _list_weight_files(directory: Path) -> list[Path]:
    return [file for pattern in WEIGHT_PATTERNS for file in directory.glob(pattern)]


def _link_equal_file(file: Path, candidates: Iterable[Path]) -> None:
    for candidate in candidates:
        with suppress(OSError):  # the file system may have no hard links
            if filecmp.cmp(candidate, file, shallow=False):
                (link := file.with_name(f"{file.name}.link")).hardlink_to(candidate)
                link.replace(file)
                return
