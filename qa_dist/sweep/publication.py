"""What a setting or a record may say outside this machine."""

from pathlib import PurePath
from typing import Any

from qa_dist.config.schema import Settings

# They describe an experiment when a grid varies them. The other `cluster` keys describe a site.
PUBLIC_CLUSTER_KEYS = tuple(
    f"cluster.{name}"
    for name in ("nodes", "gpus_per_node", "tasks_per_node", "runs_per_gpu", "cpus_per_task")
)


def select_public_settings(settings: Settings, cluster_keys: tuple[str, ...] = ()) -> Settings:
    """Return the settings of the data, the model and the training, and `cluster_keys`."""
    return {
        key: value
        for key, value in settings.items()
        if key.startswith(("data.", "model.", "train.")) or key in cluster_keys
    }


def remove_directories(value: Any) -> Any:
    """Reduce each absolute path in a tree of JSON values to its last component."""
    if isinstance(value, dict):
        return {key: remove_directories(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(remove_directories, value))
    if isinstance(value, str):  # a data set of several files joins their names
        return " + ".join(map(_remove_directory, value.split(" + ")))
    return value


def _remove_directory(text: str) -> str:
    is_absolute = text.startswith(("/", "~")) and "/" in text[1:]
    return PurePath(text).name if is_absolute else text
