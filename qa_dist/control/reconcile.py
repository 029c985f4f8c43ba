"""Move a sweep towards its plan: skip finished runs, join active ones, and start the rest."""

import math
import secrets
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from qa_dist.control.provenance import collect_sources, store_predictions, store_sources
from qa_dist.errors import InputError, RunError
from qa_dist.jobs.queue_snapshot import poll_runs
from qa_dist.jobs.schedulers import JobRequest, Scheduler, create_scheduler
from qa_dist.jobs.snapshot import create_code_snapshot
from qa_dist.planning.disk import DiskEstimate, estimate_disk
from qa_dist.planning.grid import Grid
from qa_dist.planning.plan import Plan, read_run_manifests, replay_study
from qa_dist.planning.study import Study, list_future_specs
from qa_dist.runs.footprint import estimate_footprint
from qa_dist.runs.result_files import repair_evaluations
from qa_dist.runs.retention import is_disposable, repair_result
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.sweep.cleaning import list_pruned_trials
from qa_dist.sweep.inputs import get_relative_locations, store_inputs
from qa_dist.sweep.job_records import JobSubmission
from qa_dist.sweep.run import Run, filter_runs_by_pattern
from qa_dist.sweep.sweep_directory import STUDY_FILE, SweepDirectory

MAX_TABLE_REFRESHES = 40  # while one round runs
_STOPPING_TIMEOUT_SECONDS = 600

SupervisorProcess = subprocess.Popen[bytes] | None  # as `Scheduler.submit_jobs` returns it


@dataclass(frozen=True)
class LaunchRequest:
    grid: Grid
    plan: Plan
    overrides: Sequence[str] = ()  # as they were typed
    rerun_pattern: str | None = None
    is_attached: bool = False  # the launcher waits, and its jobs may stop when it does


@dataclass(frozen=True)
class Decision:
    runs: list[Run]  # the snapshot that it was made from
    must_wait: bool = False  # a run that is saving can be neither joined nor started
    to_replace: list[Run] = field(default_factory=list)
    to_start: list[Run] = field(default_factory=list)  # in order
    # Those that started from a replaced run. They are archived, and a later round trains them.
    later_stages: list[RunDirectory] = field(default_factory=list)


DecisionHandler = Callable[[Decision], None]


def decide_actions(runs: list[Run], rerun_pattern: str | None) -> Decision:
    """Decide which runs to replace and to start, without reading or writing a file.

    First seeds start first, so that an unfinished sweep covers every configuration.
    """
    to_replace = _remove_duplicates(_select_reruns(runs, rerun_pattern))
    runs = _remove_duplicates(runs)
    replaced_names = {run.directory.name for run in to_replace}
    to_start = [
        run
        for run in runs
        if run.directory.name in replaced_names or not (run.is_active or run.state == "done")
    ]
    must_wait = any(run.state == "stopping" for run in runs)
    return Decision(runs, must_wait, to_replace, sorted(to_start, key=lambda run: run.seed))


def reconcile_sweep(
    launch: LaunchRequest, scheduler: Scheduler, on_decision: DecisionHandler | None = None
) -> SupervisorProcess:
    """Store a launcher's inputs, then read the sweep, decide, and submit what is due."""
    sweep = scheduler.sweep
    variables = create_code_snapshot(launch.plan.list_models())
    sources = collect_sources(launch.grid, launch.plan, launch.overrides)
    with sweep.hold_lock("launch"):
        sweep.cancel_marker.unlink(missing_ok=True)
        for predictions in launch.plan.external_predictions:
            store_predictions(sweep, predictions)
        store_inputs(sweep, launch.plan.list_datasets())
        for run in sweep.list_run_directories():
            repair_result(run)
        plan = launch.plan.advance(sweep)
        _rescore_test_sets(sweep, plan)
        decision = _wait_for_decision(sweep, plan, launch.rerun_pattern)
        _check_weights(sweep, plan, decision)
        estimate_launch_disk(sweep, plan, decision).check_fit()
        if _request_evaluations(sweep, plan):  # a run may have ended just before its request
            decision = _wait_for_decision(sweep, plan, launch.rerun_pattern)
        request, submissions = _prepare_jobs(plan, scheduler, decision, variables)
        store_sources(sweep, sources)
        if on_decision:
            on_decision(decision)
        if submissions:
            return scheduler.submit_jobs(request, submissions, launch.is_attached)
    return None


def submit_next_round(
    sweep: SweepDirectory, is_attached: bool, on_decision: DecisionHandler | None
) -> SupervisorProcess:
    """Submit the runs that a study's results call for, once its current round has ended.

    Unlike a launcher, it retries nothing, and leaves a cancelled or halted study as it is.
    """
    if not (sweep / STUDY_FILE).exists() or sweep.has_user_file(STUDY_FILE):
        return None
    with sweep.hold_lock("launch"):
        states = {run.state for run in poll_runs(sweep)}
        if states - {"done", "failed", "new"} or sweep.cancel_marker.exists():
            return None
        study = Study.read(sweep / STUDY_FILE)
        plan = replay_study(study, sweep)
        _request_evaluations(sweep, plan)
        decision = decide_actions(poll_runs(sweep, plan.manifest), rerun_pattern=None)
        new_runs = [run for run in decision.to_start if run.state == "new"]
        decision = replace(decision, to_start=new_runs)
        scheduler = create_scheduler(study.scheduler, sweep)
        request, submissions = _prepare_jobs(plan, scheduler, decision, study.variables)
        if not submissions:
            return None
        if on_decision:
            on_decision(decision)
        return scheduler.submit_jobs(request, submissions, is_attached)


def select_refreshing_runs(names: list[str], sweep_run_count: int) -> list[str]:
    """Return the runs whose end refreshes the tables, evenly spaced among `names`.

    Each refresh reads every run, so their number is bounded to keep the total time linear.
    """
    interval = math.ceil(sweep_run_count / MAX_TABLE_REFRESHES)
    return names[interval - 1 :: interval]


def build_job_request(
    plan: Plan, decision: Decision, launch_id: str, variables: dict[str, str]
) -> JobRequest:
    names = [run.directory.name for run in decision.to_start]
    resources = {name: plan.specs[name].config.cluster for name in names}
    footprints = {name: estimate_footprint(spec) for name, spec in plan.specs.items()}
    return JobRequest(launch_id, resources, footprints, decision.runs, variables)


def estimate_launch_disk(sweep: SweepDirectory, plan: Plan, decision: Decision) -> DiskEstimate:
    """Estimate the disk space of the runs that start from nothing, and of a study's first seeds."""
    runs = [run for run in decision.to_start if run in decision.to_replace or not run.step]
    specs = [plan.specs[run.directory.name] for run in runs]
    if plan.study and specs:
        future_specs = list_future_specs(plan.study, plan.manifest, is_upper_bound=False)
        specs += [spec for spec in future_specs if not spec.config.train.stop_at]
    return estimate_disk(specs, sweep.path)


def _prepare_jobs(
    plan: Plan, scheduler: Scheduler, decision: Decision, variables: dict[str, str]
) -> tuple[JobRequest, list[JobSubmission]]:
    """Group the due runs into jobs, and write the files that those jobs read."""
    sweep = scheduler.sweep
    request = build_job_request(plan, decision, secrets.token_hex(4), variables)
    submissions = scheduler.plan_submissions(request) if decision.to_start else []
    for submission in submissions:
        submission.refresh_after = select_refreshing_runs(
            list(request.resources), len(decision.runs)
        )

    sweep.remove_abandoned_files([run.directory for run in decision.runs if not run.is_active])
    sweep.archive_paths(
        [run.directory.path for run in decision.to_replace]
        + [run.path for run in decision.later_stages]
    )
    _create_runs(sweep, plan, decision)
    if plan.study:
        fields = {"scheduler": scheduler.name, "variables": variables}
        plan.study.model_copy(update=fields).write(sweep / STUDY_FILE)
    else:
        (sweep / STUDY_FILE).unlink(missing_ok=True)
    sweep.write_manifest(plan.manifest)
    for removal in list_pruned_trials(sweep, plan.manifest) if plan.study else ():
        if is_disposable(removal.run):
            removal.remove_files()
    return request, submissions


def _wait_for_decision(sweep: SweepDirectory, plan: Plan, rerun_pattern: str | None) -> Decision:
    started_at = time.monotonic()
    while (decision := decide_actions(poll_runs(sweep, plan.manifest), rerun_pattern)).must_wait:
        elapsed = time.monotonic() - started_at
        if elapsed >= _STOPPING_TIMEOUT_SECONDS:
            run = next(run for run in decision.runs if run.state == "stopping")
            raise RunError(
                f"job {run.job_id} of {run.label!r} is still stopping after {elapsed:.0f} s; its "
                "node may be unresponsive. Repeat the command once the job has left the queue"
            )
        time.sleep(1 + elapsed / 20)
    return defer_later_stages(sweep, plan, decision)


def defer_later_stages(sweep: SweepDirectory, plan: Plan, decision: Decision) -> Decision:
    """Return `decision` with the runs that start from a replaced one as its `later_stages`."""
    if not (decision.to_replace and any(item.after for item in plan.manifest.configurations)):
        return decision
    configs = {run: run.read_config() for run in read_run_manifests(sweep)}
    configs |= {sweep.get_run(name): spec.config for name, spec in plan.specs.items()}
    sources = {run: Path(config.model.init_from or "").name for run, config in configs.items()}
    replaced_names = {run.directory.name for run in decision.to_replace}
    later_runs: set[RunDirectory] = set()
    while found := {run for run in sources.keys() - later_runs if sources[run] in replaced_names}:
        later_runs |= found
        replaced_names |= {run.name for run in found}
    for run in decision.runs:
        if run.directory in later_runs and run.is_active:
            raise InputError(f"--rerun: {run.label!r} starts from a replaced run; cancel it first")
    return replace(
        decision,
        later_stages=[run for run in sources if run in later_runs and run.path.exists()],
        runs=[run for run in decision.runs if run.directory not in later_runs],
        to_replace=[run for run in decision.to_replace if run.directory not in later_runs],
        to_start=[run for run in decision.to_start if run.directory not in later_runs],
    )


def _remove_duplicates(runs: list[Run]) -> list[Run]:
    """Return each directory's run once, although several configurations may share it."""
    return list({run.directory: run for run in runs}.values())


def _rescore_test_sets(sweep: SweepDirectory, plan: Plan) -> None:
    for name, spec in plan.specs.items():
        repair_evaluations(sweep.get_run(name), spec.data)


def _request_evaluations(sweep: SweepDirectory, plan: Plan) -> bool:
    """Ask the existing runs to answer the plan's test sets. Return whether any request changed."""
    runs = {sweep.get_run(name): spec for name, spec in plan.specs.items()}
    changes = [run.request_evaluations(runs[run].data) for run in runs if run.path.is_dir()]
    return any(changes)


def _check_weights(sweep: SweepDirectory, plan: Plan, decision: Decision) -> None:
    """Refuse a run that needs weights which the sweep lacks, as a bundle may."""
    for run in decision.to_start:
        source = plan.specs[run.directory.name].config.model.init_from
        if run.result and not run.directory.has_weights and run not in decision.to_replace:
            problem = f"{run.label!r} has no weights with which to answer a further test set"
        elif (
            run.configuration.after and source and not sweep.get_run(Path(source).name).has_weights
        ):
            problem = f"the first stage of {run.label!r} has no weights"
        else:
            continue
        raise InputError(
            f"{problem}; use a bundle made with --weights, or train again with --rerun '*'"
        )


def _select_reruns(runs: list[Run], pattern: str | None) -> list[Run]:
    if pattern is None:
        return []
    if pattern == "stale":
        return [run for run in runs if run.is_stale]
    matches = filter_runs_by_pattern(runs, pattern)
    for run in matches:
        if run.state in ("running", "queued"):
            raise InputError(f"--rerun: {run.label!r} is {run.state}; cancel it first")
    return matches


def _create_runs(sweep: SweepDirectory, plan: Plan, decision: Decision) -> None:
    """Create the due runs, naming the runs of other lengths whose checkpoints each may use."""
    compatible_names = defaultdict(list)
    if decision.to_start:
        for directory, manifest in read_run_manifests(sweep).items():
            if directory.checkpoints_directory.exists() or directory.has_weights:
                compatible_names[manifest.resume_compatibility_hash].append(directory.name)
    replaced = {run.directory for run in decision.to_replace}
    for directory in (run.directory for run in decision.to_start):
        directory.cancel_marker.unlink(missing_ok=True)
        spec = plan.specs[directory.name]
        names = compatible_names[spec.identity.resume_compatibility_hash]
        predecessors = [
            name for name in names if name != directory.name and directory not in replaced
        ]
        if directory.read_result() is None:  # otherwise it only has test sets to answer
            copies = get_relative_locations(sweep, spec.data)
            directory.create(spec, predecessors, copies)
