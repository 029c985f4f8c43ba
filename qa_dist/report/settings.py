"""What the page says of each configuration besides its scores: its settings, and a short label."""

import json
import re
from collections import Counter
from itertools import takewhile
from pathlib import PurePath
from typing import NamedTuple

from qa_dist.config.schema import Settings, is_file_key
from qa_dist.results.columns import find_varying_keys
from qa_dist.results.ranking import Entry
from qa_dist.sweep.publication import select_public_settings


class ShownSetting(NamedTuple):
    text: str  # as on the command line
    is_tuned: bool


def list_varying_settings(entries: list[Entry]) -> dict[str, list[ShownSetting]]:
    """Return each trained configuration's settings that were tuned, or that another one lacks."""
    keys = find_varying_keys([entry.configuration for entry in entries])
    shown = {}
    for entry in entries:
        if settings := _get_settings(entry):
            tuned_keys = {key for trial in entry.configuration.trials for key in trial.values}
            is_chosen = any(trial.is_chosen for trial in entry.configuration.trials)
            shown[entry.name] = [
                ShownSetting(
                    f"{key}=?" if key in tuned_keys and not is_chosen else _format(key, settings),
                    key in tuned_keys,
                )
                for key in keys
                if key in settings
            ]
    return shown


def list_common_settings(entries: list[Entry]) -> list[str]:
    """Return settings for the filter. The page does not show them, so none is the user's text."""
    all_settings = list(filter(None, map(_get_settings, entries)))
    counts = Counter(_format(key, settings) for settings in all_settings for key in settings)
    return [
        text
        for text, count in counts.items()
        if count == len(all_settings) and _is_searchable(text)
    ]


def shorten_names(entries: list[Entry]) -> list[str]:
    """Return labels that begin with what tells the names apart, since a narrow list cuts them."""
    names = [entry.name for entry in entries if not entry.is_outside_system]
    word_lists = [re.split(r"(?<=[ _/=-])", name) for name in names]
    columns = zip(*(words[:-1] for words in word_lists), strict=False)
    prefix = "".join(words[0] for words in takewhile(lambda words: len(set(words)) == 1, columns))
    labels = []
    for entry in entries:
        is_shortened = prefix and names[1:] and not entry.is_outside_system
        name = f"…{entry.name.removeprefix(prefix)}" if is_shortened else entry.name
        labels.append(f"{entry.dev.rank or '–'}. {name}")
    return labels


def _get_settings(entry: Entry) -> Settings:
    settings = select_public_settings(entry.configuration.settings)
    return {key: _remove_locations(key, value) for key, value in settings.items()}


def _remove_locations(key: str, value: object) -> object:
    """Reduce a path to its last component, and omit an option that may be a path or a URL."""
    if isinstance(value, list):
        return [_remove_locations(key, item) for item in value]
    if isinstance(value, str) and "/" in value:
        return PurePath(value).name if is_file_key(key) else "…"
    return value


def _is_searchable(setting: str) -> bool:
    key = setting.partition("=")[0]
    return not (is_file_key(key) or key.startswith("model.options."))


def _format(key: str, settings: Settings) -> str:
    value = settings[key]
    return f"{key}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"
