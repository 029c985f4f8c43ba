"""Pair configurations by passage. The tables and the seed policy both judge these scores."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from qa_dist.runs.evaluations import Evaluation, read_evaluation
from qa_dist.scoring.statistics import PairedScores, System
from qa_dist.sweep.manifest import Configuration
from qa_dist.sweep.sweep_directory import SweepDirectory


def pair_scores(
    rows: Sequence[tuple[Configuration, Sequence[Evaluation]]], set_name: str
) -> PairedScores:
    """Combine each configuration's evaluations, one for each seed, on the same set."""
    systems = []
    for configuration, evaluations in rows:
        tables = [evaluation.read_passage_scores() for evaluation in evaluations]
        system = System(
            passage_sums=np.stack([sums for sums, _ in tables]),
            is_fixed=configuration.is_fixed(set_name),
            selection_bound=fmean(evaluation.selection_bound for evaluation in evaluations),
            trial_count=len(configuration.trials) if set_name == "dev" else 0,
        )
        systems.append(system)
    _, question_counts = tables[0]
    return PairedScores(systems, question_counts)


def read_external_evaluations(
    sweep: SweepDirectory, configuration: Configuration, set_name: str
) -> list[Evaluation | None]:
    """Return the evaluation of each sample of an outside system's answers, if it is stored."""
    directories = map(sweep.get_predictions_directory, configuration.list_predictions(set_name))
    return list(map(read_evaluation, directories))


def find_shared_runs(configurations: Sequence[Configuration]) -> dict[str, str]:
    """Map the name of each configuration that repeats another's runs to that other's name.

    Such configurations are one experiment, for which the one with the most seeds stands.
    """
    owner_by_run: dict[str, str] = {}
    originals: dict[str, str] = {}
    for configuration in sorted(configurations, key=lambda item: -len(item.runs)):
        for _, run_name in configuration.runs:
            owner = owner_by_run.setdefault(run_name, configuration.name)
            if owner != configuration.name:
                originals[configuration.name] = originals.get(owner, owner)
    return originals
