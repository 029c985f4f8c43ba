"""Submit one job array through submitit, or show its script."""

import re
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from importlib import import_module

import submitit

from qa_dist.errors import InputError
from qa_dist.jobs.schedulers import JobRequest
from qa_dist.jobs.slurm import current_job
from qa_dist.jobs.slurm.environment import set_submission_environment
from qa_dist.jobs.slurm.queue import JOB_PREFIX, read_queue
from qa_dist.jobs.slurm.resources import get_resource_parameters
from qa_dist.sweep.job_records import JobSubmission
from qa_dist.sweep.sweep_directory import SweepDirectory

_DRIVER_MODULE = "qa_dist.control.slurm_driver"
# sbatch failed, or submitit could not parse its output, but the job may be in the queue.
_UNCERTAIN_ERRORS = re.compile("timed out|Zero Bytes|Could not make sense of sbatch output")
_ADOPTION_DELAYS = (0, 2, 10)  # seconds before each look for such a job
_CONTROLLER_RETRIES = 20


class SubmitLimitError(InputError):
    """The user may not have this many more jobs in the queue."""


class ArrayExecutor(submitit.SlurmExecutor):
    def format_script(self, job_count: int) -> str:
        """Return the batch script, through the methods that submitit defines for subclasses."""
        if job_count > 1:
            self.parameters["map_count"] = job_count
        return self._make_submission_file_text(self._submitit_command_str, uid="")

    def list_options(self) -> list[str]:
        options = self.parameters | self.parameters["additional_parameters"]
        return [name.replace("_", "-") for name, value in options.items() if value is not None]


def submit_array(
    sweep: SweepDirectory, request: JobRequest, submission: JobSubmission, earlier_ids: list[str]
) -> list[str]:
    """Submit an array and return its job ids. `earlier_ids` are the sweep's queued jobs."""
    if not shutil.which("sbatch"):
        raise InputError("sbatch is not on PATH on this node")
    executor = create_executor(sweep, request, submission, earlier_ids)
    job_count = len(submission.jobs)
    try:
        with set_submission_environment(executor.list_options()):
            arguments = [str(sweep.path)] * job_count, [submission.token] * job_count
            return [job.job_id for job in executor.map_array(_get_node_function(), *arguments)]
    except RuntimeError as error:  # submitit does not export its FailedJobError
        reason = " ".join(str(error).replace("sbatch: error: ", "").split())
    if _UNCERTAIN_ERRORS.search(reason) and (job_ids := _adopt_jobs(sweep, submission)):
        return job_ids
    error_type = SubmitLimitError if "MaxSubmit" in reason or "GrpSubmit" in reason else InputError
    raise error_type(f"SLURM refused the job: {reason}")


def _get_node_function() -> Callable[[str, str], None]:
    return import_module(_DRIVER_MODULE).supervise_node


def _adopt_jobs(sweep: SweepDirectory, submission: JobSubmission) -> list[str]:
    """Find the jobs by name, and give each the call that submitit did not get to store."""
    for delay in _ADOPTION_DELAYS:
        time.sleep(delay)
        queue = read_queue(submission.user, submission.slurm_cluster, _CONTROLLER_RETRIES)
        keys = [(submission.token, index) for index in range(len(submission.jobs))]
        if all(key in queue for key in keys):
            job_ids = [queue[key].id for key in keys]
            call = submitit.helpers.DelayedSubmission(
                _get_node_function(), str(sweep.path), submission.token
            )
            directory = sweep.get_job_file(submission.token, "slurm")
            for job_id in job_ids:
                call.dump(submitit.SlurmJob(directory, job_id).paths.submitted_pickle)
            return job_ids
    return []


def create_executor(
    sweep: SweepDirectory,
    request: JobRequest,
    submission: JobSubmission,
    earlier_ids: Sequence[str] = (),
) -> ArrayExecutor:
    cluster = request.resources[submission.jobs[0][0]]
    footprint = request.footprints[submission.jobs[0][0]]
    dependency = None
    if cluster.max_parallel and earlier_ids:  # SLURM throttles each array separately
        array_ids = sorted({job_id.partition("_")[0] for job_id in earlier_ids})
        dependency = ":".join(["afterany", *array_ids])
    # SLURM's clients are called from the batch script, since a container may not have them.
    setup = [f"export {name}={shlex.quote(value)}" for name, value in request.variables.items()]
    if cluster.nodes > 1:
        find_address = shlex.join([sys.executable, "-m", current_job.__name__])
        setup.append(f'export {current_job.HEAD_ADDRESS_VARIABLE}="$({find_address})"')
    setup.append("trap : TERM  # so that the last line also runs after a preemption")
    last_command = [sys.executable, "-m", _DRIVER_MODULE, str(sweep.path), submission.token]
    python = shlex.join(cluster.python or [sys.executable])
    executor = ArrayExecutor(sweep.get_job_file(submission.token, "slurm"), python=python)
    executor.update_parameters(
        **get_resource_parameters(cluster, footprint, submission.max_concurrent_runs),
        job_name=JOB_PREFIX + submission.token,
        array_parallelism=cluster.max_parallel or len(submission.jobs),
        dependency=dependency,
        wckey=None,
        stderr_to_stdout=True,
        setup=[*cluster.setup, *setup],
        teardown=[f'{shlex.join(last_command)} "$?"'],
    )
    return executor
