"""Find the runs that format 1 stored. They keep the ids, the encoding and the limits they had."""

from collections.abc import Collection, Iterable

from qa_dist.config.code import hash_source
from qa_dist.config.plugins import find_plugin_source, list_plugins
from qa_dist.config.schema import FORMAT_1_SETTINGS, Config
from qa_dist.config.settings import build_config
from qa_dist.config.site import Site
from qa_dist.data.shards import find_dataset
from qa_dist.data.store.cache import encode_format_1_questions
from qa_dist.data.store.encoded_file import PreparedData
from qa_dist.runs.identity import Identity, compute_identity, get_run_id_settings, hash_inputs
from qa_dist.runs.run_directory import RunSpec

_MAX_SPAN = 15


class SpecResolver:
    """Identifies runs so that they match the stored ones of the same sweep or directory."""

    def __init__(self, stored: Collection[Identity], site: Site) -> None:
        self._ids = {identity.id for identity in stored}
        self._site = site
        self._format_1_models = {
            identity.step_cost_hash for identity in stored if identity.id_scheme == 1
        }

    def resolve_spec(
        self, config: Config, data: PreparedData, varied_keys: Collection[str] = ()
    ) -> RunSpec:
        """Identify a run. A model that has runs of format 1 stays in it, for any seed or length."""
        current = RunSpec(config, data, compute_identity(config, data, varied_keys))
        if self._format_1_models and not _requests_newer_feature(config, varied_keys):
            earlier = build_format_1_spec(config, data, self._site, varied_keys)
            if earlier.identity.step_cost_hash in self._format_1_models:
                if current.identity.id not in self._ids:
                    return earlier
                # A run copied from a newer sweep joins the seeds that are stored here.
                current.identity.configuration_hash = earlier.identity.configuration_hash
        return current


def build_format_1_spec(
    config: Config, data: PreparedData, site: Site, varied_keys: Iterable[str] = ()
) -> RunSpec:
    """Return the spec with format 1's id, which also hashes inert settings, tokens and comments."""
    max_span = {"model.max_span": config.model.max_span or _MAX_SPAN}
    config = build_config(config.to_settings() | FORMAT_1_SETTINGS | max_span)
    data = data | {
        role: encode_format_1_questions(find_dataset(files, site))
        for role, files in config.data.question_files.items()
        if not role.startswith("evals.")
    }
    settings = get_run_id_settings(config, varied_keys)
    inputs = {key: value for key, value in settings.items() if key not in FORMAT_1_SETTINGS}
    inputs |= {role: file.content for role, file in data.items() if not role.startswith("evals.")}
    if attention := list_plugins(config.model).get("attention"):
        inputs["plugin"] = hash_source(find_plugin_source("attention", attention))
    return RunSpec(config, data, hash_inputs(inputs, config, id_scheme=1))


def _requests_newer_feature(config: Config, varied_keys: Collection[str]) -> bool:
    return (
        config.model.pretrained is not None
        or config.model.init_from is not None
        or config.data.tokens not in ("auto", "words")
        or config.data.scoring not in ("auto", "squad")
        or ("data.long_examples" in varied_keys and config.data.long_examples != "skip")
    )
