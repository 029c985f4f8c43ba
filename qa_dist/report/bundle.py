"""A copy of a sweep for a co-author: enough to rebuild its tables and to repeat it.

Nothing is copied by directory. Each file of a bundle is named here, and each record is parsed and
written again without its site's settings and paths.
"""

import fnmatch
import json
import shlex
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import yaml

from qa_dist.config.code import list_source_files
from qa_dist.config.site import Site
from qa_dist.data.formats.sources import is_known_name
from qa_dist.data.store.encoded_file import EncodedFile
from qa_dist.data.store.pretrained import WEIGHT_PATTERNS
from qa_dist.errors import InputError
from qa_dist.report.page import write_report
from qa_dist.results.leaderboard import refresh_leaderboard
from qa_dist.runs import evaluations
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.storage import Record, check_directory_is_empty, write_atomically
from qa_dist.sweep import inputs
from qa_dist.sweep.launch_record import DataRecord, Launch
from qa_dist.sweep.publication import (
    PUBLIC_CLUSTER_KEYS,
    remove_directories,
    select_public_settings,
)
from qa_dist.sweep.run import Run, list_manifest_runs
from qa_dist.sweep.sweep_directory import SweepDirectory

_ARCHIVE_FORMATS = {".zip": "zip", ".tar.gz": "gztar", ".tgz": "gztar", ".tar": "tar"}
_RUN_FILES = "metrics.jsonl", "diverged", "test-predictions.json", *evaluations.ANSWER_FILES
_MODEL_RECORDS = "model.json", "pretrained/source.json", "pretrained/*config.json"
_MODEL_FILES = (
    "weights.safetensors",
    "pretrained/tokenizer.json",
    "pretrained/*tokens*.json",
    *(f"pretrained/{pattern}" for pattern in WEIGHT_PATTERNS),
)


@dataclass(frozen=True)
class BundleOptions:
    has_weights: bool = False
    has_data: bool = False
    resource_patterns: tuple[str, ...] = ()  # of the plug-ins' files that are not code


def write_bundle(sweep: SweepDirectory, target: Path, options: BundleOptions) -> list[str]:
    """Write a directory, or an archive if `target` is named like one. Return its description."""
    suffix = next((key for key in _ARCHIVE_FORMATS if target.name.lower().endswith(key)), None)
    if suffix is None:
        check_directory_is_empty(target)
    elif target.exists():
        raise InputError(f"{str(target)!r} already exists")
    with write_atomically(target.absolute()) as staging:
        if suffix is None:
            return _Bundler(sweep, SweepDirectory(staging), options).write_files()
        with tempfile.TemporaryDirectory(dir=staging.parent) as directory:
            root = Path(directory, "root")
            bundle = SweepDirectory(root / (target.name[: -len(suffix)] or "bundle"))
            lines = _Bundler(sweep, bundle, options).write_files()
            archive = shutil.make_archive(f"{directory}/archive", _ARCHIVE_FORMATS[suffix], root)
            Path(archive).rename(staging)
            return lines


class _Bundler:
    def __init__(
        self, sweep: SweepDirectory, bundle: SweepDirectory, options: BundleOptions
    ) -> None:
        self.sweep = sweep
        self.bundle = bundle
        self.options = options
        self.manifest = sweep.read_manifest()
        self.launch = Launch.read(sweep.launch_file) if sweep.launch_file.exists() else None
        self.taken: list[str] = []  # the user's own files
        self.missing: list[str] = []  # what repeating the study needs besides

    def write_files(self) -> list[str]:
        """Fill the bundle, and return the lines that say what it holds and lacks."""
        manifest = self.manifest.model_copy(deep=True)
        for configuration in manifest.configurations:
            settings = select_public_settings(configuration.settings, self._list_cluster_keys())
            configuration.settings = remove_directories(settings)
            for trial in configuration.trials:
                trial.values = remove_directories(trial.values)
                trial.error = trial.error and "failed"  # its text may hold anything
            for names in map(configuration.list_predictions, configuration.predictions):
                for name in names:
                    self._add_evaluation(self.sweep.get_predictions_directory(name))
        self.bundle.write_manifest(manifest)
        runs = {run.directory: run for run in list_manifest_runs(self.sweep, manifest)}
        for run in runs.values():
            if run.directory.read_manifest():
                self._add_run(run)
        self._add_sources()
        records = self._list_data(runs)
        for record in records:
            self._add_data(record)
        if self.options.has_data:
            self._add_questions()
            write_report(self.bundle)  # which quotes passages
        else:
            refresh_leaderboard(self.bundle)
        for lock_file in self.bundle.path.glob(".*.lock"):
            lock_file.unlink()

        kinds = "configs, metrics, answers and scores" + ", and weights" * self.options.has_weights
        lines = [f"took {len(runs)} runs: their {kinds}"]
        lines += [f"took {name}" for name in dict.fromkeys(self.taken)]
        for configuration in self.manifest.configurations:
            if source := configuration.settings.get("model.init_from"):
                self.missing.append(f"the weights of model.init_from={Path(source).name}")
        lines += [f"missing {name}" for name in dict.fromkeys(self.missing)]
        (self.bundle / "README.md").write_text(self._format_readme(lines, records), "utf-8")
        return lines

    def _list_cluster_keys(self) -> tuple[str, ...]:
        """Return the public `cluster` keys that the grid varies."""
        settings = [item.settings for item in self.manifest.configurations if item.settings]
        return tuple(
            key for key in PUBLIC_CLUSTER_KEYS if len({item.get(key) for item in settings}) > 1
        )

    def _add_run(self, run: Run) -> None:
        source = run.directory
        target = self.bundle.get_run(source.name)
        if result := source.read_result():
            evaluations.Evaluation(source.path, result).check_files()
            _write_record(result, target.result_file)
        _write_record(manifest := source.read_manifest(), target.manifest_file)
        _write_record(source.read_evaluation_request(), target.evaluation_request_file)
        settings = select_public_settings(source.read_config().to_settings())
        if manifest and "pretrained" in manifest.data:
            settings["model.pretrained"] = manifest.data["pretrained"].file  # with its commit
        config_text = yaml.safe_dump(remove_directories(settings), sort_keys=False)
        target.config_file.write_text(config_text, "utf-8")
        self._copy_files(source.path, _RUN_FILES)
        for scored_set in run.configuration.test_sets.values():
            self._add_evaluation(source.get_evaluation_directory(scored_set.key))
        self._add_model(source, has_weights=self.options.has_weights and run.trial is None)

    def _add_model(self, run: RunDirectory, has_weights: bool) -> None:
        plugin_directory = run / "model/plugin"
        for file in list_source_files(plugin_directory) if plugin_directory.is_dir() else ():
            self._copy_file(file)
        for file in sorted(plugin_directory.rglob("*")):
            if file.is_file() and self._is_requested(str(file.relative_to(plugin_directory))):
                self._copy_file(file)
        if has_weights:
            self._copy_files(run.model_directory, _MODEL_FILES)
            for file in _find_files(run.model_directory, _MODEL_RECORDS):
                fields = remove_directories(json.loads(self._check_file(file).read_bytes()))
                self._get_target(file).write_text(json.dumps(fields, indent=1))

    def _add_evaluation(self, directory: Path) -> None:
        if evaluation := evaluations.read_evaluation(directory):
            evaluation.check_files()
        self._copy_files(directory, (evaluations.SCORES, *evaluations.ANSWER_FILES))

    def _add_sources(self) -> None:
        launch = self.launch
        directory = self.sweep.launch_file.parent
        if launch is None or launch.files is None:
            self.missing.append(
                "the grid, since an earlier release launched this sweep; repeat the sweep "
                "command, which trains nothing again, and then this one"
            )
            return
        _write_record(launch, self.bundle.launch_file)
        self.missing += [
            f"{name}, which model.options names"
            for name in launch.option_files
            if name not in launch.resources
        ]
        for path in launch.files:
            if path in launch.resources and not self._is_requested(path):
                option = shlex.join(["--include", path])
                self.missing.append(f"source/{path}, which a plug-in reads; {option} adds it")
            elif file := launch.find_file(directory, path):
                self._copy_file(file, directory / path)
                self.taken.append(f"source/{path}")
            else:
                self.missing.append(f"source/{path}, which has changed since the launch")

    def _list_data(self, runs: Iterable[RunDirectory]) -> list[DataRecord]:
        """Return the launch's data, or for want of a launch record that of the runs."""
        if self.launch:
            return self.launch.data
        manifests = filter(None, (run.read_manifest() for run in runs))
        files = {file.source_key: file for item in manifests for file in item.data.values()}
        return [DataRecord(file=file, paths=[]) for file in files.values()]

    def _add_data(self, record: DataRecord) -> None:
        file = record.file
        if _is_public(file):
            return
        names = [f"source/{path}" for path in record.paths] or [remove_directories(file.name)]
        copies = inputs.list_copies(self.sweep, file)
        if not copies or not self.options.has_data:
            reason = "--data adds it" if copies else "the sweep holds no copy of it"
            self.missing.append(f"{', '.join(names)}; {reason}")
            return
        inputs.check_copies(self.sweep, file)
        self._copy_files(self.sweep.get_data_directory(file.source_key), [inputs.DIGESTS_FILE])
        for copy in copies:
            self._copy_file(copy)
        if record.digests:  # which an earlier release did not record
            exact_copies = inputs.find_exact_copies(self.sweep, file, record.digests)
            for path, copy in zip(record.paths, exact_copies, strict=True):
                self._copy_file(copy, self.sweep.launch_file.parent / path)
                self._copy_file(copy)
            self._copy_files(exact_copies[0].parents[1], [inputs.DIGESTS_FILE])
        self.taken += names

    def _add_questions(self) -> None:
        scored_sets = {
            scored_set.key: (configuration, name)
            for configuration in reversed(self.manifest.configurations)
            for name, scored_set in configuration.scored_sets.items()
        }
        for key, (configuration, name) in scored_sets.items():
            if directory := inputs.find_questions(self.sweep, configuration, name):
                for file in _find_files(directory, ("*.npy", inputs.DIGESTS_FILE)):
                    self._copy_file(file, self.sweep.get_questions_directory(key) / file.name)
                self.taken.append(f"the questions of {name}")
            else:
                self.missing.append(f"the questions of {name}; the sweep holds no copy of them")

    def _is_requested(self, resource_path: str) -> bool:
        return any(
            fnmatch.fnmatch(name, pattern)
            for name in (resource_path, Path(resource_path).name)
            for pattern in self.options.resource_patterns
        )

    def _copy_files(self, directory: Path, patterns: Iterable[str]) -> None:
        for file in _find_files(directory, patterns):
            self._copy_file(file)

    def _copy_file(self, file: Path, location: Path | None = None) -> None:
        """Copy `file` to the path in the bundle that `location`, or it, has in the sweep."""
        shutil.copyfile(self._check_file(file), self._get_target(location or file))

    def _check_file(self, file: Path) -> Path:
        """Refuse a link, with which a received sweep could pull in any file of this machine."""
        if file.is_relative_to(self.sweep.path):
            relative_path = file.relative_to(self.sweep.path)
            top_directory = self.sweep / relative_path.parts[0]
            # A user may keep runs/ on another file system.
            root = top_directory if top_directory.name == "runs" else self.sweep.path
            if not file.resolve().is_relative_to(root.resolve()):
                raise InputError(f"{file} is a link to a file outside the sweep")
        return file

    def _get_target(self, location: Path) -> Path:
        target = self.bundle.path / location.relative_to(self.sweep.path)
        target.parent.mkdir(parents=True, exist_ok=True)
        return target

    def _format_readme(self, contents: list[str], records: list[DataRecord]) -> str:
        lines = [f"# {self.manifest.grid}", "", "Rebuild the tables and the report here:", ""]
        lines += ["    qa-dist leaderboard .", "    qa-dist report .", ""]
        lines += ["Repeat one run, which runs the code of its plug-ins:", ""]
        command = "PYTHONPATH=runs/NAME/model/plugin qa-dist train --config runs/NAME/config.yaml"
        lines += [f"    {command}", ""]
        if (launch := self.launch) and launch.files is not None:
            arguments = ["--grid", launch.grid, "--out", "repeat", *launch.overrides]
            lines += ["Repeat the whole study in `source/`, once it has what is missing:", ""]
            lines += [f"    qa-dist sweep {shlex.join(arguments)}", "", "## Versions", ""]
            lines += [*(f"- {name} {version}" for name, version in launch.versions.items()), ""]
        lines += ["## Contents", "", *(f"- {line}" for line in contents), "", "## Data", ""]
        lines += [
            "Each digest is of the content, and is in `run.json` of the runs that read it.",
            "",
        ]
        for record in records:
            name = ", ".join(record.paths) or remove_directories(record.file.name)
            lines.append(f"- `{name}`: {record.file.source_key}")
        return "\n".join(lines) + "\n"


def _find_files(directory: Path, patterns: Iterable[str]) -> list[Path]:
    return [file for pattern in patterns for file in sorted(directory.glob(pattern))]


def _is_public(file: EncodedFile) -> bool:
    """Return whether anyone can get it by its name: a known data set, or a model on the Hub."""
    is_on_hub = (
        file.max_tokens is not None and not Path(file.name).is_absolute() and "@" in file.file
    )
    return is_on_hub or all(is_known_name(name, Site()) for name in file.names or [file.name])


def _write_record(record: Record | None, path: Path) -> None:
    if record:
        record.model_validate(remove_directories(record.model_dump(by_alias=True))).write(path)
