"""A model directory: weights, settings and vocabulary, none of which can run code when loaded."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from qa_dist.config.code import copy_source, hash_logic
from qa_dist.config.plugins import find_module_source, find_plugin_sources
from qa_dist.config.schema import ModelConfig
from qa_dist.data.encoded_file import EncodedFile
from qa_dist.data.vectors import VectorStore
from qa_dist.data.vocabulary import Vocabulary
from qa_dist.errors import InputError
from qa_dist.storage import CorruptFileError, Record, write_atomically

MANIFEST, _WEIGHTS = "model.json", "weights.safetensors"


class ModelManifest(Record):
    """model.json. An unknown key of `model` is an error, since it would change the answers."""

    format_version = 2

    model: ModelConfig
    vocabulary: Vocabulary
    vectors: EncodedFile | None
    precision: str  # of the run's evaluations


def write_model(
    model_directory: Path, manifest: ModelManifest, weights: Mapping[str, Tensor]
) -> None:
    with write_atomically(model_directory / _WEIGHTS) as staging:
        staging.write_bytes(save(dict(weights)))
    manifest.write(model_directory / MANIFEST)


def copy_plugin_sources(model_directory: Path, config: ModelConfig) -> None:
    """The weights are valid only for this version of the plug-ins."""
    sources = find_plugin_sources([config])
    if sources and not (model_directory / "plugin").exists():
        with write_atomically(model_directory / "plugin") as staging:
            for source in sources:
                copy_source(source, staging)


def find_model_directory(path: Path) -> Path:
    for directory in (path / "model", path):
        if (directory / MANIFEST).is_file():
            return directory
    if (path / "sweep.json").is_file():
        raise InputError(f"{str(path)!r} is a sweep; `qa-dist leaderboard` names its best run")
    raise InputError(f"{str(path)!r} is not an exported model, nor a run that has saved weights")


def read_manifest(model_directory: Path) -> ModelManifest:
    """Raises InputError if the importable plug-ins are not those that trained the model."""
    manifest = ModelManifest.read(model_directory / MANIFEST)
    if (model_directory / "plugin").exists():
        _check_plugins(model_directory.absolute() / "plugin")
    return manifest


def read_weights(model_directory: Path) -> dict[str, Tensor]:
    try:
        return load_file(model_directory / _WEIGHTS)
    except SafetensorError as error:
        raise CorruptFileError(f"{model_directory / _WEIGHTS} is damaged: {error}") from None


def open_vectors(model_directory: Path, manifest: ModelManifest) -> VectorStore | None:
    if (model_directory / "vectors").is_dir():
        return VectorStore(model_directory / "vectors")
    if not manifest.vectors:
        return None
    sweep_copies = model_directory.glob(f"../../../data/{manifest.vectors.source_key}/*/*")
    return manifest.vectors.open_vectors(sweep_copies)


def _check_plugins(copy_directory: Path) -> None:
    """The copies are never imported from here: whether to run them is the user's decision."""
    for copy in sorted(copy_directory.iterdir()):
        if copy.name.startswith(".") or copy.name == "__pycache__":
            continue
        source = find_module_source(copy.stem)
        if source is None or hash_logic(source) != hash_logic(copy):
            problem = (
                f"{source} has changed" if source else f"no module {copy.stem!r} is on the path"
            )
            raise InputError(
                f"{problem}; to use the code that trained this model, put "
                f"{str(copy_directory)!r} first on PYTHONPATH"
            )
