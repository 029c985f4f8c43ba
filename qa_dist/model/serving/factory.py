"""Create a model from a config, or load one. Only this module picks the model's class."""

from dataclasses import replace
from pathlib import Path

from torch import nn

from qa_dist.config.schema import Config, ModelConfig
from qa_dist.data.encoding.vectors import HASHED_WIDTH
from qa_dist.data.examples.training_set import open_training_set
from qa_dist.data.examples.vocabulary import Vocabulary, build_subword_vocabulary, build_vocabulary
from qa_dist.data.store.cache import open_vectors
from qa_dist.data.store.encoded_file import PreparedData
from qa_dist.data.store.pretrained import InputFormat
from qa_dist.model.core import saved
from qa_dist.model.core.interface import Model
from qa_dist.model.core.weights import read_weights
from qa_dist.model.network import build_network
from qa_dist.model.word_model import WordModel
from qa_dist.runs.first_stages import check_stage_is_finished
from qa_dist.runs.model_directory import MANIFEST, WEIGHTS, find_model_directory


def create_model(config: Config, data: PreparedData) -> Model:
    if config.model.init_from:  # it may have been restarted since this run was queued
        check_stage_is_finished(Path(config.model.init_from))
    training_set = open_training_set(config.sampled_data, data)
    max_span = training_set.resolve_max_span(config.model.max_span)
    model_config = config.model.model_copy(update={"max_span": max_span})
    if config.model.pretrained:
        encoder = data["pretrained"]
        vocabulary = build_subword_vocabulary(training_set)
        input_format = InputFormat.model_validate(encoder, from_attributes=True)
        return _create_transformer(
            model_config, vocabulary, encoder.directory, input_format, True, config.train.kernels
        )
    vectors_file = data.get("vectors")
    vectors = open_vectors(vectors_file) if vectors_file else None
    width = vectors.width if vectors else HASHED_WIDTH
    vocabulary = build_vocabulary(
        training_set, data["train"].tokens, width, config.data.lookup, config.model.tuned_words
    )
    if config.model.init_from:  # these index its embeddings
        directory = find_model_directory(Path(config.model.init_from))
        stored = saved.ModelManifest.read(directory / MANIFEST).vocabulary
        vocabulary = replace(vocabulary, alphabet=stored.alphabet, tuned_words=stored.tuned_words)
    return WordModel(model_config, vocabulary, vectors_file, vectors, config.train.kernels)


def load_model(path: Path, is_mapped: bool = False) -> tuple[Model, nn.Module, str]:
    """Return a run's or export's model, its trained network, and its evaluation's precision.

    With `is_mapped`, the weights are read as they are used, so their file must not be replaced.
    """
    model_directory = find_model_directory(path)
    manifest = saved.read_manifest(model_directory)
    config = manifest.model
    vocabulary = manifest.vocabulary
    if config.pretrained:
        directory = model_directory / "pretrained"
        input_format = InputFormat.read(directory / "source.json")
        model = _create_transformer(config, vocabulary, directory, input_format, has_weights=False)
    else:
        vectors = saved.open_vectors(model_directory, manifest)
        model = WordModel(config, vocabulary, manifest.vectors, vectors)
    network = model.build_network()
    network.load_state_dict(read_weights(model_directory / WEIGHTS), assign=is_mapped)
    return model, network.eval(), manifest.precision


def build_sample_network(config: ModelConfig) -> nn.Module:
    """Build a word model on a placeholder vocabulary, to inspect without reading any data."""
    vocabulary = Vocabulary(100, "lower", no_answer=True, alphabet="", tuned_words=[])
    return build_network(config, vocabulary)


def _create_transformer(
    config: ModelConfig,
    vocabulary: Vocabulary,
    directory: Path,
    input_format: InputFormat,
    has_weights: bool,
    kernels: str = "auto",
) -> Model:
    from qa_dist.model.transformer.model import TransformerModel  # `transformers` is an extra

    return TransformerModel(config, vocabulary, directory, input_format, has_weights, kernels)
