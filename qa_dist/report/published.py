"""Published scores, for the leaderboard rows that match a paper's model."""

from dataclasses import dataclass
from functools import cache

from qa_dist.config.schema import Config, is_file_key
from qa_dist.config.settings import build_config, read_preset
from qa_dist.data.sources import is_substitute_file
from qa_dist.results.ranking import Entry
from qa_dist.runs.identity import get_run_id_settings
from qa_dist.sweep.publication import remove_directories

_ANDERSON_SCORES = {  # dev EM and F1, by attention and modeling layers
    ("dot", 0): (29.29, 40.02),
    ("quadratic", 0): (27.54, 38.00),
    ("bidaf", 0): (31.21, 42.12),
    ("dot", 1): (49.10, 64.33),
    ("quadratic", 1): (48.56, 63.17),
    ("bidaf", 1): (50.59, 65.05),
    ("dot", 2): (50.66, 65.55),
    ("quadratic", 2): (48.56, 63.17),
    ("bidaf", 2): (47.84, 63.26),
}
_ANDRIKOPOULOS_SCORES = {
    "bidaf": (56.90, 60.41),
    "bidaf-char": (60.21, 63.45),
    "coattention": (58.58, 62.01),
    "dual": (60.93, 64.40),
}
_SIZE_KEYS = {
    "model.max_span",
    "model.hidden_size",
    "model.coattention_size",
    "model.char_size",
    "model.dropout",
}


@dataclass(frozen=True)
class Published:
    author: str
    em: float
    f1: float
    differences: list[str]


@cache
def _list_paper_models() -> list[tuple[str, tuple[float, float], Config]]:
    bigru = read_preset("bigru")
    models = []
    for (attention, layer_count), scores in _ANDERSON_SCORES.items():
        settings = bigru | {"model.attention": attention, "model.modeling_layers": layer_count}
        models.append(("Anderson", scores, build_config(settings)))
    for name, scores in _ANDRIKOPOULOS_SCORES.items():
        models.append(("Andrikopoulos", scores, build_config(read_preset(name))))
    return models


def find_published_scores(entry: Entry) -> Published | None:
    """A row matches a paper's model if it has that architecture, at whatever size or budget."""
    settings = entry.configuration.settings
    if entry.is_outside_system or str(settings["data.dev"]).startswith("synthetic"):
        return None
    chosen_settings = {key: value for key, value in settings.items() if value is not None}
    for author, (em, f1), config in _list_paper_models():
        paper_settings = config.to_settings()
        differing_keys = [
            key for key, value in settings.items() if paper_settings.get(key) != value
        ]
        if any(key.startswith("model.") and key not in _SIZE_KEYS for key in differing_keys):
            continue
        result_keys = {
            *get_run_id_settings(config),
            *get_run_id_settings(build_config(chosen_settings)),
            *filter(is_file_key, paper_settings),
        }
        differences = [
            f"{key}={remove_directories(settings[key])} (paper: {paper_settings.get(key)})"
            for key in differing_keys
            if key in result_keys
        ]
        for file in entry.results[0].data.values() if entry.results else ():
            if is_substitute_file(file.name, file.file):
                differences.append(f"{file.name} read from {file.file.rpartition('/')[2]}")
        return Published(author, em, f1, differences)
    return None
