"""Set up a run that the user starts directly, with any launcher or none."""

from collections.abc import Callable
from pathlib import Path

from qa_dist.config.schema import Config, Settings
from qa_dist.config.settings import build_config
from qa_dist.config.site import Site
from qa_dist.data.store.encoded_file import PreparedData
from qa_dist.errors import InputError
from qa_dist.runs.evaluations import ANSWER_FILES
from qa_dist.runs.first_stages import resolve_config
from qa_dist.runs.format_1 import SpecResolver
from qa_dist.runs.identity import get_run_id_settings
from qa_dist.runs.process import read_launcher_settings
from qa_dist.runs.result_files import repair_evaluations
from qa_dist.runs.retention import find_equal_result, relabel_result, repair_result
from qa_dist.runs.run_directory import RunDirectory, RunSpec
from qa_dist.runs.schedule import Schedule

_OUTPUT_PATTERNS = (
    *("config.yaml", "result.json", "progress.json", "metrics.jsonl", "model", "checkpoints"),
    *("evaluations", "evaluations.json", "test-predictions.json", *ANSWER_FILES),
    *("events.out.tfevents.*", "mlflow.json", "wandb.json", "diverged", ".owner"),
    *("result-backup.zip", "memory.json"),
)


def merge_launcher_settings(settings: Settings, log: Callable[[str], None]) -> Config:
    launcher_settings = read_launcher_settings()
    for key, value in launcher_settings.items():
        if settings.get(key, value) not in (value, "auto"):
            raise InputError(f"{key}={settings[key]!r}, but the launcher asks for {value!r}")
        log(f"{key}={value}, from the options or config file of `accelerate launch`")
    return build_config(settings | launcher_settings)


def locate_run(
    config: Config, data: PreparedData, site: Site, preset_name: str, output_directory: Path | None
) -> tuple[RunDirectory, RunSpec]:
    """Return the run's directory and spec. By default it is ./runs/PRESET-ID."""
    config = resolve_config(config, data)
    paths = [output_directory] if output_directory else Path("runs").glob("*")
    stored = [manifest for path in paths if (manifest := RunDirectory(path).read_manifest())]
    spec = SpecResolver(stored, site).resolve_spec(config, data)
    if not output_directory and spec.identity.id not in {manifest.id for manifest in stored}:
        spec = SpecResolver([], site).resolve_spec(config, data)  # it joins no other run
    return RunDirectory(output_directory or Path("runs", f"{preset_name}-{spec.identity.id}")), spec


def validate_output_directory(run: RunDirectory, spec: RunSpec) -> None:
    """Raise InputError if training `spec` there would overwrite something else."""
    stored = run.read_manifest()
    if stored is None:
        _check_no_outputs(run)
    elif stored.id != spec.identity.id:
        step_count = Schedule(spec.config, spec.data).total_steps
        is_compatible = stored.resume_compatibility_hash == spec.identity.resume_compatibility_hash
        result = run.read_result()  # it may have no checkpoint left
        if (
            not is_compatible
            or max(run.get_saved_step(), result.steps if result else 0) > step_count
        ):
            difference = _describe_difference(run.read_config(), spec.config)
            raise InputError(
                f"{str(run.path)!r} holds a different run ({difference}); change --out"
            )


def claim_output_directory(run: RunDirectory, spec: RunSpec) -> None:
    """Make the directory that of `spec`. The caller holds the run's lock."""
    repair_result(run)
    validate_output_directory(run, spec)
    stored = run.read_manifest()
    if stored is None or stored.id != spec.identity.id:
        if result := find_equal_result(run, spec):
            run.remove_evaluations()
            run.create(spec)
            relabel_result(run, result)
        else:  # it is of a shorter run, which this one continues
            run.result_backup_file.unlink(missing_ok=True)
            run.remove_result()
    if run.read_result() is None:
        run.create(spec)
    repair_evaluations(run, spec.data)
    run.request_evaluations(spec.data)


def _check_no_outputs(run: RunDirectory) -> None:
    if run.manifest_file.exists():
        raise InputError(f"{run / 'run.json'} is damaged, so the run is unknown; change --out")
    existing = {path.name for pattern in _OUTPUT_PATTERNS for path in run.path.glob(pattern)}
    if run.lock_file.exists():  # a first start that was killed may have written the config
        existing.discard("config.yaml")
    if existing:
        raise InputError(f"{str(run.path)!r} is not a run, but has {min(existing)}; change --out")


def _describe_difference(stored_config: Config, config: Config) -> str:
    stored = get_run_id_settings(stored_config)
    requested = get_run_id_settings(config)
    keys = sorted(key for key in stored | requested if stored.get(key) != requested.get(key))
    return ", ".join(f"{key}={stored.get(key)}" for key in keys) or "other data"
