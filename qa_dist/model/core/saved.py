"""A model directory: weights, settings and vocabulary, none of which can run code when loaded."""

import filecmp
from contextlib import suppress
from pathlib import Path

from torch import nn

from qa_dist.config.code import hash_logic, list_source_files
from qa_dist.config.plugin_files import list_resource_files
from qa_dist.config.plugins import (
    find_module_source,
    find_plugin_sources,
    list_option_values,
    list_user_files,
)
from qa_dist.config.schema import ModelConfig
from qa_dist.config.snapshots import copy_files, is_trusted_source, store_snapshot
from qa_dist.data.encoding.vectors import VectorStore
from qa_dist.data.examples.vocabulary import Vocabulary
from qa_dist.data.store import cache
from qa_dist.data.store.encoded_file import EncodedFile
from qa_dist.errors import InputError
from qa_dist.model.core.weights import read_weights
from qa_dist.runs.model_directory import MANIFEST, WEIGHTS, find_model_directory
from qa_dist.storage import Record, get_last_line


class ModelManifest(Record):
    """model.json. An unknown key of `model` is an error, since it would change the answers."""

    format_version = 2

    model: ModelConfig
    vocabulary: Vocabulary
    vectors: EncodedFile | None
    precision: str  # of the run's evaluations


def copy_plugin_sources(model_directory: Path, config: ModelConfig) -> None:
    """Store the plug-ins with the model, whose weights are valid only for this version of them."""
    if files := list_user_files([config]):
        if not (model_directory / "plugin").exists():
            copy_files(files, model_directory / "plugin")
        with suppress(OSError):  # a compute node's cache may be read-only
            store_snapshot("plugins", files)  # so that the user may load it without PYTHONPATH


def read_manifest(model_directory: Path) -> ModelManifest:
    """Read model.json. Raise InputError for plug-ins that are untrusted or have changed."""
    manifest = ModelManifest.read(model_directory / MANIFEST)
    if (model_directory / "plugin").exists():
        _check_plugins(model_directory.absolute() / "plugin", manifest.model)
    for source in find_plugin_sources([manifest.model]):
        if not is_trusted_source(source):
            raise InputError(
                f"this model would run {source}, with which you have not trained; if you trust "
                f"that code, put {str(source.parent)!r} on PYTHONPATH"
            )
    return manifest


def load_initial_weights(
    network: nn.Module, path: Path, excluded_prefix: str | None = None
) -> None:
    """Load the weights that a stored model shares with `network`, which may have other layers."""
    weights = {
        name: tensor
        for name, tensor in read_weights(find_model_directory(path) / WEIGHTS).items()
        if not (excluded_prefix and name.startswith(excluded_prefix))
    }
    try:
        unused_names = network.load_state_dict(weights, strict=False).unexpected_keys
    except RuntimeError as error:
        raise InputError(f"model.init_from={str(path)!r}: {get_last_line(str(error))}") from None
    if len(unused_names) == len(weights) and not excluded_prefix:
        raise InputError(f"model.init_from={str(path)!r} shares no weight with model.network")


def open_vectors(model_directory: Path, manifest: ModelManifest) -> VectorStore | None:
    if (model_directory / "vectors").is_dir():
        return VectorStore(model_directory / "vectors")
    if not manifest.vectors:
        return None
    sweep_copies = model_directory.glob(f"../../../data/{manifest.vectors.source_key}/*/*")
    return cache.open_vectors(manifest.vectors, sweep_copies)


def _check_plugins(copy_directory: Path, config: ModelConfig) -> None:
    """Compare the importable plug-ins with their copies, which only the user may choose to run."""
    for copy in sorted(copy_directory.iterdir()):
        if not any(file.suffix == ".py" for file in list_source_files(copy)) or copy.name[0] == ".":
            continue
        source = find_module_source(copy.stem)
        if source is None or not _is_same_plugin(source, copy, config):
            problem = (
                f"{source} has changed" if source else f"no module {copy.stem!r} is on the path"
            )
            raise InputError(
                f"{problem}; to use the code that trained this model, put "
                f"{str(copy_directory)!r} first on PYTHONPATH"
            )


def _is_same_plugin(source: Path, copy: Path, config: ModelConfig) -> bool:
    resources = list_resource_files(copy, list_option_values([config]))
    names = [file.relative_to(copy.parent) for file in resources]
    equal_names, *_ = filecmp.cmpfiles(source.parent, copy.parent, names, shallow=False)
    return hash_logic(source) == hash_logic(copy) and len(equal_names) == len(names)
