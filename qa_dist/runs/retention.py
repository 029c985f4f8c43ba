"""Free a finished run's checkpoints, and keep what rebuilds a damaged result without them."""

import os
import shutil
import zlib
from contextlib import suppress
from operator import attrgetter
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

from safetensors import SafetensorError, safe_open

from qa_dist.runs.evaluations import ANSWER_FILES, Evaluation
from qa_dist.runs.records import CheckpointManifest, RunManifest, RunResult
from qa_dist.runs.run_directory import RunDirectory, RunSpec
from qa_dist.storage import copy_file, remove_atomically, write_atomically

_RESULT_FILES = *ANSWER_FILES, "result.json"  # the last marks the run as finished


def is_disposable(run: RunDirectory) -> bool:
    """Return whether the run is of format 3 or later. Only `qa-dist clean` frees an earlier one."""
    files = (checkpoint / "manifest.json" for checkpoint in run.list_checkpoints())
    manifests = filter(None, map(CheckpointManifest.read_if_valid, files))
    are_recent = [manifest.format >= 3 for manifest in manifests]
    if result := run.read_result():
        are_recent.append(result.accumulation is not None)
    return set(are_recent) == {True}


def has_intact_weights(run: RunDirectory) -> bool:
    with suppress(FileNotFoundError, SafetensorError), safe_open(run.weights_file, "numpy"):
        return True
    return False


def has_intact_result(run: RunDirectory) -> bool:
    result = run.read_result()
    return result is not None and Evaluation(run.path, result).is_intact


def discard_checkpoints(run: RunDirectory) -> None:
    """Replace the checkpoints by a backup of the result's files, if the run has a result."""
    if has_intact_result(run):
        with (
            write_atomically(run.result_backup_file) as staging,
            ZipFile(staging, "w", ZIP_DEFLATED, strict_timestamps=False) as backup,
        ):
            for name in _RESULT_FILES:
                if (run / name).exists():
                    backup.write(run / name, name)
    remove_atomically(run.checkpoints_directory)


def repair_result(run: RunDirectory) -> None:
    """Restore a damaged result from its backup, or else remove it, so that the run resumes."""
    if has_intact_result(run) or not (run.result_file.exists() or run.result_backup_file.exists()):
        return
    run.remove_result()
    with (
        suppress(FileNotFoundError, BadZipFile, zlib.error),
        ZipFile(run.result_backup_file) as backup,
    ):
        for name in filter(backup.namelist().__contains__, _RESULT_FILES):
            with write_atomically(run / name) as staging:
                staging.write_bytes(backup.read(name))


def find_equal_result(run: RunDirectory, spec: RunSpec) -> RunResult | None:
    """Return the result of a run that has no checkpoint, if only its `data.test` differs."""
    manifest = run.read_manifest()
    if (
        not (manifest and has_intact_result(run) and has_intact_weights(run))
        or run.list_checkpoints()
    ):
        return None
    get_length = attrgetter("train.epochs", "train.max_steps", "train.stop_at")
    is_equal = (
        manifest.resume_compatibility_hash == spec.identity.resume_compatibility_hash
        and get_length(run.read_config()) == get_length(spec.config)
    )
    return run.read_result() if is_equal else None


def adopt_equal_result(run: RunDirectory, spec: RunSpec) -> None:
    """Finish `run` with a predecessor's model, if it would train to the same one."""
    for name in RunManifest.read(run.manifest_file).predecessors:
        if result := find_equal_result(source := RunDirectory(run.path.parent / name), spec):
            remove_atomically(run.model_directory)
            with write_atomically(run.model_directory) as staging:
                shutil.copytree(source.model_directory, staging, copy_function=_link_or_copy)
            for file_name in (*ANSWER_FILES, source.metrics_file.name):
                if (source / file_name).exists():
                    copy_file(source / file_name, run / file_name)
            relabel_result(run, result)
            return


def relabel_result(run: RunDirectory, result: RunResult) -> None:
    """Store an equal run's result as this one's, which then only has its test set to answer."""
    manifest = RunManifest.read(run.manifest_file)
    changes = {"id": manifest.id, "data": manifest.data, "resumed_from_step": result.steps}
    changes |= dict.fromkeys(["test_em", "test_f1", "test_avna"])
    run.write_result(result.model_copy(update=changes))
    discard_checkpoints(run)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # the file system has no hard links
        shutil.copyfile(source, target)
