"""source/: a portable copy of the grid, configs, plug-ins and predictions, and the launch."""

import os
import platform
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import qa_dist
from qa_dist.config.code import hash_training_code
from qa_dist.config.plugins import list_option_values, list_user_files
from qa_dist.planning.grid import Grid
from qa_dist.planning.plan import Plan
from qa_dist.planning.portable_study import PortableStudy
from qa_dist.planning.predictions import ExternalPredictions
from qa_dist.runs.evaluations import SCORES, read_evaluation, write_evaluation
from qa_dist.runs.records import EvaluationResult
from qa_dist.runs.scored_answers import AnswerKey, ScoredPredictions
from qa_dist.storage import hash_bytes, hash_file, remove_staging_paths, write_atomically
from qa_dist.sweep.inputs import hash_own_files
from qa_dist.sweep.launch_record import UNEDITED_DIRECTORY, DataRecord, Launch
from qa_dist.sweep.publication import remove_directories
from qa_dist.sweep.sweep_directory import SweepDirectory

_PACKAGES = (
    *("torch", "accelerate", "deepspeed", "transformers", "tokenizers", "triton", "numba"),
    *("numpy", "scipy", "regex"),
)


def store_predictions(sweep: SweepDirectory, predictions: ExternalPredictions) -> None:
    """Score an outside system's answers, unless the same code has done so."""
    directory = sweep.get_predictions_directory(predictions.directory_name)
    evaluation = read_evaluation(directory)
    is_intact = evaluation is not None and evaluation.is_intact
    if not is_intact or EvaluationResult.read(directory / SCORES).code != hash_training_code():
        file = predictions.file
        key = AnswerKey(file.open_corpus(), file.scoring)
        answers = ScoredPredictions.from_texts(key, predictions.texts)
        write_evaluation(directory, answers, file.has_answers)


class Sources(NamedTuple):
    launch: Launch
    study: PortableStudy


def collect_sources(grid: Grid, plan: Plan, overrides: Sequence[str]) -> Sources:
    predictions = defaultdict[str, dict[str, str]](dict)
    for answers in plan.external_predictions:
        predictions[answers.path] |= answers.scored_texts
    files = {
        file.name: (role, file) for data in plan.list_datasets() for role, file in data.items()
    }
    encoders = [data["pretrained"] for data in plan.list_datasets() if "pretrained" in data]
    revisions = {
        encoder.name: encoder.file.rpartition("@")[2]
        for encoder in encoders
        if not Path(encoder.name).is_absolute()
    }
    study = PortableStudy(grid.path, predictions, revisions)
    plugin_files = list_user_files(plan.list_models())
    study.files |= {str(target): file.read_bytes() for target, file in plugin_files.items()}
    study.inputs |= {file.parent.resolve() / file.name for file in plugin_files.values()}

    data = []
    for role, file in files.values():
        if role != "pretrained":
            data.append(
                DataRecord(file=file, paths=study.locate_data(file), digests=hash_own_files(file))
            )
        elif Path(file.name).is_absolute():
            data.append(DataRecord(file=file, paths=[f"{study.locate_path(Path(file.name))}/"]))
        else:
            data.append(DataRecord(file=file, paths=[]))
    launch = Launch(
        grid=study.grid,
        overrides=study.rewrite_overrides(overrides),
        versions=_read_versions(),
        data=data,
        files={path: hash_bytes(content) for path, content in study.files.items()},
        resources=[str(path) for path in plugin_files if path.suffix != ".py"],
        option_files=remove_directories(
            list(filter(os.path.isfile, list_option_values(plan.list_models())))
        ),
    )
    return Sources(launch, study)


def store_sources(sweep: SweepDirectory, sources: Sources) -> None:
    _update_files(sweep, sources.study)
    sources.launch.write(sweep.launch_file)


def _update_files(sweep: SweepDirectory, study: PortableStudy) -> None:
    """Replace the previous launch's files, and lose none that the user has added or edited."""
    directory = sweep.launch_file.parent.resolve()
    remove_staging_paths(*{(directory / path).parent for path in study.files})
    previous = Launch.read_if_valid(sweep.launch_file)
    for path, digest in (previous.files or {}).items() if previous else ():
        for file in (directory / path, directory / UNEDITED_DIRECTORY / path):
            if file not in study.inputs and file.is_file() and hash_file(file) == digest:
                file.unlink()
    for path, content in study.files.items():
        file = directory / path
        if file.exists() and file.read_bytes() != content:
            if file in study.inputs:  # the launch was made from source/ itself
                file = directory / UNEDITED_DIRECTORY / path
            else:
                sweep.archive_paths([sweep.launch_file.parent / path])
        with write_atomically(file) as staging:
            staging.write_bytes(content)


def _read_versions() -> dict[str, str]:
    versions = {"qa_dist": qa_dist.__version__, "training code": hash_training_code()}
    versions["python"] = platform.python_version()
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
