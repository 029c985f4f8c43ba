"""A run of a sweep as it is now: the one representation that commands and tables use."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

from qa_dist.config.code import hash_training_code
from qa_dist.config.snapshots import is_running_from_snapshot
from qa_dist.runs.records import Progress, RunResult
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.sweep import job_records
from qa_dist.sweep.job_records import JobStatus, JobSubmission
from qa_dist.sweep.manifest import Configuration, SweepManifest
from qa_dist.sweep.names import select_by_pattern
from qa_dist.sweep.states import ACTIVE_STATES, RunFacts, State, classify_run_state
from qa_dist.sweep.sweep_directory import SweepDirectory

JobLookup = Callable[[JobSubmission, int], JobStatus]  # by submission and job index


@dataclass(frozen=True)
class Run:
    directory: RunDirectory
    configuration: Configuration
    seed: int  # 0 for a trial
    trial: int | None = None  # its index, for a run of tuning
    fraction: float = 1  # of the full run's steps
    state: State = "new"
    cause: str = ""
    submission: JobSubmission | None = None
    job_index: int = 0
    result: RunResult | None = None
    progress: Progress | None = None  # until it has a result
    is_stale: bool = False

    @property
    def label(self) -> str:
        if self.trial is not None:
            return f"{self.configuration.name} trial={self.trial + 1} to {self.fraction:.0%}"
        return f"{self.configuration.name} seed={self.seed}"

    @property
    def names(self) -> list[str]:
        """Return what a user may call it."""
        return [self.label, self.configuration.name, self.directory.name]

    @property
    def trial_error(self) -> str | None:
        """Return the error with which its trial lost, if that was in this run."""
        if self.trial is None:
            return None
        trial = self.configuration.trials[self.trial]
        return trial.error if trial.runs[-1][1] == self.directory.name else None

    @property
    def is_active(self) -> bool:
        return self.state in ACTIVE_STATES

    @property
    def job_id(self) -> str:
        if self.submission and self.submission.job_ids:
            return self.submission.job_ids[self.job_index]
        return ""

    @property
    def step(self) -> int:
        if self.result:
            return self.result.steps
        if self.state == "running" and self.progress:
            return self.progress.step
        return self.directory.get_saved_step()  # where it would resume

    @property
    def restart_count(self) -> int:
        if self.result:
            return self.result.restarts
        return max(self.progress.starts - 1, 0) if self.progress else 0


def read_runs(
    sweep: SweepDirectory,
    manifest: SweepManifest | None = None,
    get_job_status: JobLookup | None = None,
) -> list[Run]:
    """Read the runs of `manifest`, by default of the grid as last submitted.

    Without `get_job_status`, a job counts as alive until its end is recorded in the sweep.
    """
    manifest = manifest or sweep.read_manifest()
    get_job_status = get_job_status or partial(job_records.read_job_status, sweep)
    # A job runs an old copy of the code, so it judges staleness by the latest launch's.
    current_code = manifest.code if is_running_from_snapshot() else hash_training_code()

    @cache
    def find_submission(token: str) -> JobSubmission | None:
        return JobSubmission.read_if_valid(sweep.get_job_file(token, "json"))

    def read_run(run: Run) -> Run:
        directory = run.directory
        assignment = job_records.read_assignment(directory)
        submission = find_submission(assignment.token) if assignment else None
        job_index = assignment.index if assignment else 0
        result = directory.read_result()
        facts = RunFacts()
        if submission and not _is_finished(run, result):
            job = get_job_status(submission, job_index)
            facts = _read_job_facts(sweep, directory, submission, job)
            if facts.last_outcome == "finished":
                list(directory.path.iterdir())  # makes NFS forget that result.json was absent
            result = directory.read_result()  # it may have finished just before its job ended
            if result and facts.last_outcome == "finished":
                facts = RunFacts()  # any test set that it lacks was requested since
        state, cause = classify_run_state(replace(facts, is_finished=_is_finished(run, result)))
        return replace(
            run,
            state=state,
            cause=run.trial_error or "diverged" if state == "done" and not result else cause,
            submission=submission,
            job_index=job_index,
            result=result,
            progress=None if result else directory.read_progress(),
            is_stale=result is not None and result.code != [current_code],
        )

    return list(map(read_run, list_manifest_runs(sweep, manifest)))


def list_manifest_runs(sweep: SweepDirectory, manifest: SweepManifest) -> list[Run]:
    """Return the run of every trial and seed, without reading their states."""
    runs = []
    for configuration in manifest.configurations:
        for index, trial in enumerate(configuration.trials):
            for fraction, name in trial.runs:
                runs.append(Run(sweep.get_run(name), configuration, 0, index, fraction))
        runs += [Run(sweep.get_run(name), configuration, seed) for seed, name in configuration.runs]
    return runs


def _is_finished(run: Run, result: RunResult | None) -> bool:
    if run.trial is not None:
        return bool(result or run.trial_error or run.directory.divergence_marker.exists())
    test_sets = run.configuration.test_sets.values()
    return result is not None and all(
        run.directory.has_evaluation(scored_set.key) for scored_set in test_sets
    )


def _read_job_facts(
    sweep: SweepDirectory, directory: RunDirectory, submission: JobSubmission, job: JobStatus
) -> RunFacts:
    attempts = job_records.read_attempts(directory, submission.token)
    return RunFacts(
        job=job,
        last_outcome=attempts[-1].outcome if attempts else None,
        failure_cause=submission.find_failure_cause(directory, attempts),
        is_cancelled=directory.cancel_marker.exists(),
        is_aborted=job_records.get_abort_file(sweep, submission).exists(),
    )


def filter_runs_by_pattern(runs: list[Run], pattern: str) -> list[Run]:
    return select_by_pattern(((run, run.names) for run in runs), pattern)
