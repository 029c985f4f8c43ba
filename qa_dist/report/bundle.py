"""A copy of a sweep for a co-author: enough to rebuild its tables and to repeat it."""

import shlex
import shutil
import tempfile
from pathlib import Path

from qa_dist.config.schema import Settings
from qa_dist.config.settings import build_config, dump_config
from qa_dist.errors import InputError
from qa_dist.results.leaderboard import Leaderboard
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.storage import check_directory_is_empty, write_atomically
from qa_dist.sweep.inputs import list_copies
from qa_dist.sweep.manifest import SweepManifest
from qa_dist.sweep.provenance import Launch
from qa_dist.sweep.sweep_directory import SweepDirectory

_ARCHIVE_FORMATS = {".zip": "zip", ".tar.gz": "gztar", ".tgz": "gztar", ".tar": "tar"}
_SWEEP_ENTRIES = (
    "source",
    "claims.csv",
    "effects.csv",
    "leaderboard.csv",
    "runs.csv",
    "tuning.csv",
)
_RUN_ENTRIES = (
    *("run.json", "result.json", "metrics.jsonl", "diverged", "evaluations", "evaluations.json"),
    *("predictions.json", "test-predictions.json", "questions.npz", "passages.npy"),
)
_PRIVATE_SETTINGS: Settings = {"cluster.setup": []}  # shell lines, which may hold credentials


def write_bundle(leaderboard: Leaderboard, target: Path, has_weights: bool, has_data: bool) -> None:
    """`target` is an archive if it has such an extension, and otherwise a directory."""
    suffix = next((each for each in _ARCHIVE_FORMATS if target.name.lower().endswith(each)), None)
    if suffix is None:
        check_directory_is_empty(target)
    elif target.exists():
        raise InputError(f"{str(target)!r} already exists")
    with write_atomically(target.absolute()) as staging:
        if suffix is None:
            _copy_sweep(leaderboard, SweepDirectory(staging), has_weights, has_data)
            return
        with tempfile.TemporaryDirectory(dir=staging.parent) as name:
            stem = target.name[: -len(suffix)] or "bundle"
            _copy_sweep(
                leaderboard, SweepDirectory(Path(name, "root", stem)), has_weights, has_data
            )
            archive = shutil.make_archive(
                f"{name}/archive", _ARCHIVE_FORMATS[suffix], f"{name}/root"
            )
            Path(archive).rename(staging)


def _copy_sweep(
    leaderboard: Leaderboard, bundle: SweepDirectory, has_weights: bool, has_data: bool
) -> None:
    sweep, manifest = leaderboard.sweep, leaderboard.manifest.model_copy(deep=True)
    for configuration in manifest.configurations:
        if configuration.settings:
            configuration.settings |= _PRIVATE_SETTINGS
    bundle.write_manifest(manifest)
    launch = Launch.read_if_valid(sweep / "source/launch.json")
    _copy_entries(sweep.path, bundle.path, *_list_entries(manifest, launch, has_data))
    for run in {
        run.directory.name: run for run in leaderboard.runs if run.directory.path.is_dir()
    }.values():
        model = "model" if has_weights and run.trial is None else "model/plugin"
        _copy_run(run.directory, bundle.get_run(run.directory.name), model)
    for record in launch.data if launch and has_data else ():
        for path, copy in zip(record.paths, list_copies(sweep, record.file), strict=False):
            (target := bundle / "source" / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(copy, target)
    (bundle / "README.md").write_text(_describe_bundle(leaderboard, launch), encoding="utf-8")


def _list_entries(manifest: SweepManifest, launch: Launch | None, has_data: bool) -> set[str]:
    """Only what the current grid uses: the sweep may also hold the inputs of earlier ones."""
    entries = set(_SWEEP_ENTRIES)
    for configuration in manifest.configurations:
        entries |= {f"predictions/{name}" for name in configuration.predictions.values()}
        if has_data:
            entries |= {f"questions/{each.key}" for each in configuration.scored_sets.values()}
    if has_data:
        entries.add("report.html")  # which quotes passages
        entries |= {f"data/{each.file.source_key}" for each in (launch.data if launch else ())}
    return entries


def _copy_run(run: RunDirectory, copy: RunDirectory, model_entry: str) -> None:
    _copy_entries(run.path, copy.path, *_RUN_ENTRIES, model_entry)
    config = build_config(run.read_config().to_settings() | _PRIVATE_SETTINGS)
    (copy / "config.yaml").write_text(dump_config(config), encoding="utf-8")


def _copy_entries(source: Path, target: Path, *names: str) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for name in names:
        if (source / name).is_dir():
            shutil.copytree(
                source / name, target / name, ignore=shutil.ignore_patterns(".*", "__pycache__")
            )
        elif (source / name).exists():
            shutil.copyfile(source / name, target / name)


def _describe_bundle(leaderboard: Leaderboard, launch: Launch | None) -> str:
    lines = [f"# {leaderboard.manifest.grid}", "", "Rebuild the tables and the report here:", ""]
    lines += ["    qa-dist leaderboard .", "    qa-dist report .", ""]
    lines += ["Repeat one run:", ""]
    lines += [
        "    PYTHONPATH=runs/NAME/model/plugin qa-dist train --config runs/NAME/config.yaml",
        "",
    ]
    files = {
        file.source_key: file
        for run in leaderboard.runs
        if run.result
        for file in run.result.data.values()
    }
    paths = {}
    if launch:
        command = ["qa-dist", "sweep", "--grid", launch.grid, "--out", "repeat", *launch.overrides]
        lines += ["Repeat the whole study in `source/`, once it has the data files below:", ""]
        lines += [f"    {shlex.join(command)}", "", "## Versions", ""]
        lines += [f"- {name} {version}" for name, version in launch.versions.items()]
        files |= {record.file.source_key: record.file for record in launch.data}
        paths = {record.file.source_key: ", ".join(record.paths) for record in launch.data}
    lines += ["", "## Data", ""]
    lines += ["Each digest is of the content, and is in `run.json` of the runs that read it.", ""]
    lines += [f"- `{paths.get(key) or file.name}`: {key}" for key, file in files.items()]
    return "\n".join(lines) + "\n"
