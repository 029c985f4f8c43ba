"""Find the checkpoints and weights of a sweep that no result needs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from qa_dist.runs.retention import discard_checkpoints, has_intact_result, has_intact_weights
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.storage import remove_atomically
from qa_dist.sweep.manifest import Configuration, SweepManifest
from qa_dist.sweep.sweep_directory import SweepDirectory

Kind = Literal["finished", "continuable", "pruned", "replaced"]
_TRIAL_NAME = re.compile(r"-trial\d+-seed\d+-\w+$")


@dataclass(frozen=True)
class Removal:
    run: RunDirectory
    kind: Kind

    def list_paths(self) -> list[Path]:
        paths = [self.run.checkpoints_directory]
        if self.kind == "pruned":
            paths.append(self.run.model_directory)
        return [path for path in paths if path.exists()]

    def count_bytes(self) -> int:
        """Count the bytes of the files that no other run shares."""
        files = [
            file.stat() for path in self.list_paths() for file in path.rglob("*") if file.is_file()
        ]
        return sum(file.st_size for file in files if file.st_nlink == 1)

    def remove_files(self) -> None:
        if self.kind == "pruned":
            remove_atomically(self.run.model_directory)
        discard_checkpoints(self.run)


def list_removals(sweep: SweepDirectory, manifest: SweepManifest) -> list[Removal]:
    """Return all that can go. Unfinished runs keep every checkpoint that they could resume from."""
    removals = list_pruned_trials(sweep, manifest)
    excluded_names = _list_needed_names(sweep, manifest) | {item.run.name for item in removals}
    for run in sweep.list_run_directories():
        if run.name not in excluded_names and has_intact_result(run) and has_intact_weights(run):
            is_continuable = run.read_config().train.is_continuable
            removals.append(Removal(run, "continuable" if is_continuable else "finished"))
    removals += [Removal(run, "replaced") for run in sweep.list_replaced_runs()]
    return [removal for removal in removals if removal.list_paths()]


def list_pruned_trials(sweep: SweepDirectory, manifest: SweepManifest) -> list[Removal]:
    """Return the ended runs of every rung whose outcome is decided."""
    configurations = manifest.configurations
    runs = [run for item in configurations for trial in item.trials for run in trial.runs]
    # A trial of full length may be the run that an earlier grid trained, and named, as a seed.
    names = {name for fraction, name in runs if fraction < 1 or _TRIAL_NAME.search(name)}
    names -= _list_needed_names(sweep, manifest)
    names -= {name for item in configurations for _, name in item.runs}
    removals = [Removal(sweep.get_run(name), "pruned") for name in sorted(names)]
    return [
        removal
        for removal in removals
        if removal.list_paths()
        and (has_intact_result(removal.run) or removal.run.divergence_marker.exists())
    ]


def _list_needed_names(sweep: SweepDirectory, manifest: SweepManifest) -> set[str]:
    """Return the runs from whose checkpoints another run may still continue."""
    names = {name for item in manifest.configurations for name in _list_undecided_trials(item)}
    for run in sweep.list_run_directories():
        has_started = run.list_checkpoints() or run.divergence_marker.exists() or run.read_result()
        if not has_started and (run_manifest := run.read_manifest()):
            names.update(run_manifest.predecessors)
    return names


def _list_undecided_trials(configuration: Configuration) -> Iterator[str]:
    """Yield the runs of the latest rung, while it has no winner."""
    trials = configuration.trials
    if not (configuration.have_all_trials_diverged or any(trial.is_chosen for trial in trials)):
        runs = [run for trial in trials for run in trial.runs]
        latest = max((fraction for fraction, _ in runs), default=0)
        yield from (name for fraction, name in runs if fraction == latest)
