"""Refuse a comparison whose sides would train alike, and so show a difference of zero."""

from collections import defaultdict
from collections.abc import Iterable

from qa_dist.config.plugins import list_plugins
from qa_dist.config.schema import Settings
from qa_dist.errors import InputError
from qa_dist.planning.grid import GridPoint
from qa_dist.runs.run_directory import RunSpec
from qa_dist.runs.schedule import measure_training_set
from qa_dist.storage import hash_value

_KEYS_READ_WITHOUT_STEPS = ("train.seed", "train.precision", "train.kernels")


def get_effective_settings(spec: RunSpec) -> Settings:
    """Return the inputs of the run's id, without those that its data or length make inert."""
    config = spec.config
    size = measure_training_set(spec.config.data, spec.data)
    has_no_answer_parts = size.has_unanswerable_questions or list_plugins(config.model)
    is_inert = {
        "data.max_questions": size.question_count == size.available_question_count,
        "data.sample_seed": size.question_count == size.available_question_count,
        "model.verifier": not has_no_answer_parts,
        "model.no_answer_odds": not has_no_answer_parts,
        "train.max_steps": (config.train.max_steps or 0) >= size.count_epoch_steps(config.train),
    }
    if config.train.epochs == 0:
        train_keys = (key for key in spec.identity.inputs if key.startswith("train."))
        is_inert |= {key: key not in _KEYS_READ_WITHOUT_STEPS for key in train_keys}
    return {key: value for key, value in spec.identity.inputs.items() if not is_inert.get(key)}


def hash_experiment(trials: list[RunSpec]) -> str:
    """Return a hash that is equal for configurations that train alike, whatever their seeds."""
    return hash_value([get_effective_settings(spec) | {"train.seed": None} for spec in trials])


def check_axes(experiments: Iterable[tuple[GridPoint, str]]) -> None:
    """Raise InputError for an axis whose levels give equal experiment hashes in every cell."""
    levels = defaultdict(set)
    hashes: dict[tuple[str, str], dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for point, experiment_hash in experiments:
        for axis in point.levels.keys() - {"variant"}:  # a variant may be a second name
            cell = str(point.levels | {axis: None})
            levels[point.grid, axis, cell].add(point.levels[axis])
            hashes[point.grid, axis][cell].add(experiment_hash)
    for (grid, axis), hashes_by_cell in hashes.items():
        is_varied = any(len(levels[grid, axis, cell]) > 1 for cell in hashes_by_cell)
        if is_varied and max(map(len, hashes_by_cell.values())) == 1:
            raise InputError(
                f"grid {grid!r}: the axis {axis} changes no run: its levels train the same models "
                "on this data; remove it"
            )


def list_effective_keys(keys: Iterable[str], trials: list[RunSpec]) -> list[str]:
    """Return the tuned keys that these trials read. One with a single value counts as read."""
    requested = [trial.config.to_settings() for trial in trials]
    effective = list(map(get_effective_settings, trials))

    def is_varied(key: str, trial_settings: list[Settings]) -> bool:
        return len({str(settings.get(key)) for settings in trial_settings}) > 1

    return [key for key in keys if is_varied(key, effective) or not is_varied(key, requested)]
