"""The function of a job, under any scheduler. Each of the job's nodes runs one supervisor.

It starts runs as devices become free, forwards signals, and records how each attempt ended.
"""

import signal
import sys
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from qa_dist.errors import LostOwnershipError
from qa_dist.jobs.cuda_driver import describe_visible_gpus
from qa_dist.jobs.devices import Devices, count_runs_per_gpu, is_gpu_exclusive, list_visible_gpus
from qa_dist.jobs.mps import run_mps
from qa_dist.jobs.ranks import Node, RankGroup
from qa_dist.runs.footprint import MIN_GPU_BYTES, estimate_footprint
from qa_dist.runs.process import count_available_cores
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.runs.signals import StopRequest
from qa_dist.storage import guard_writes
from qa_dist.sweep.job_records import (
    Attempt,
    AttemptResult,
    JobSubmission,
    LatestRestart,
    get_job_end_file,
    should_schedule_run,
)
from qa_dist.sweep.sweep_directory import SweepDirectory

_POLL_SECONDS = 0.1
_FAILED_OUTCOMES = "crashed", "failed"


class Supervisor:
    def __init__(
        self,
        sweep: SweepDirectory,
        submission: JobSubmission,
        job_index: int,
        node: Node,
        stop: StopRequest,
    ) -> None:
        self.sweep = sweep
        self.submission = submission
        self.node = node
        self.stop = stop
        self._restart_file = sweep.get_job_file(f"{submission.token}.{job_index}", "restart")
        self._end_file = get_job_end_file(sweep, submission, job_index)
        self.waiting = deque(map(sweep.get_run, submission.jobs[job_index]))
        self.clusters = {run: run.read_config().cluster for run in self.waiting}
        self.active: list[RankGroup] = []
        self.attempt_counts: Counter[RunDirectory] = Counter()
        self.last_outcome: AttemptResult | None = None

    def supervise_runs(
        self,
        on_run_end: Callable[[RunDirectory, bool], None],
        on_stop: Callable[[], None] = lambda: None,
    ) -> None:
        """Train the job's runs until none is left.

        `on_run_end` gets each run that ends, and whether it failed. `on_stop` is called while runs
        stop on a signal. Neither may block.
        """
        with ExitStack() as resources:
            resources.enter_context(guard_writes(self._check_sweep_exists))
            if self.node.restart:
                self._end_file.unlink(missing_ok=True)  # it may have been requeued by hand
                LatestRestart(restart=self.node.restart).write(self._restart_file)
            self.devices = self._set_up_devices(resources)
            while self.waiting or self.active:
                if self.stop.signal:
                    self._stop_active_runs()
                    on_stop()
                while self.waiting and self._try_start_run(self.waiting[0]):
                    self.waiting.popleft()
                time.sleep(_POLL_SECONDS)
                for ranks in list(self.active):
                    if outcome_and_cause := ranks.poll_outcome():
                        self._handle_run_exit(ranks, *outcome_and_cause)
                        if self.node.index == 0 and not self.stop.signal:
                            on_run_end(ranks.run, self.last_outcome in _FAILED_OUTCOMES)
                    elif ranks.run.cancel_marker.exists():
                        ranks.send_signal(signal.SIGTERM)

    def _check_sweep_exists(self) -> None:
        """Raise LostOwnershipError if the sweep is gone, since a write would create it again."""
        if not self.sweep.get_job_file(self.submission.token, "json").exists():
            raise LostOwnershipError(f"{self.sweep.path} was moved or deleted")

    def _is_superseded(self) -> bool:
        """Return whether the job was requeued while this node was frozen."""
        latest = LatestRestart.read_if_valid(self._restart_file)
        return latest is not None and latest.restart > self.node.restart

    def _set_up_devices(self, resources: ExitStack) -> Devices:
        gpus = list_visible_gpus()
        core_count = count_available_cores()
        max_runs = self.submission.max_concurrent_runs
        auto_runs_per_gpu = 1
        may_pack = any(
            cluster.packs_automatically or cluster.packs_explicitly
            for cluster in self.clusters.values()
        )
        if may_pack and 0 < len(gpus) < min(max_runs, len(self.waiting)):
            descriptions = describe_visible_gpus()
            if any(gpu.is_mig_instance for gpu in descriptions):
                print("the GPU is a MIG instance, so it is used without MPS", flush=True)
            elif len(descriptions) == len(gpus) and resources.enter_context(run_mps(descriptions)):
                gpus = [gpu.uuid for gpu in descriptions]
                run_bytes = max(map(_estimate_gpu_bytes, self.waiting))
                auto_runs_per_gpu = count_runs_per_gpu(descriptions, core_count, run_bytes)
            elif is_gpu_exclusive():
                print("the GPU is in exclusive mode and has no MPS: one run at a time", flush=True)
                max_runs = len(gpus)
            else:
                print("CUDA MPS is not available, so runs take turns on each GPU", flush=True)
        load_directory = resources.enter_context(tempfile.TemporaryDirectory(prefix="qa-load-"))
        return Devices(gpus, core_count, max_runs, auto_runs_per_gpu, Path(load_directory))

    def _stop_active_runs(self) -> None:
        self.waiting.clear()
        for ranks in self.active:
            ranks.send_signal(self.stop.signal)

    def _try_start_run(self, run: RunDirectory) -> bool:
        """Start the run unless it is no longer due. Return False if it has to wait for a device."""
        variables = self.devices.allocate(run.name, self.clusters[run])
        if variables is None:
            return False
        if not should_schedule_run(self.sweep, self.submission, run) or self._is_superseded():
            self.devices.release(run.name)
            return True
        attempt = Attempt(
            token=self.submission.token,
            restart=self.node.restart,
            number=self.attempt_counts[run],
            node=self.node.index,
            from_step=run.get_saved_step(),
        )
        attempt.save(run)
        self.attempt_counts[run] += 1
        self.active.append(RankGroup(run, self.clusters[run], self.node, attempt, variables))
        return True

    def _handle_run_exit(self, ranks: RankGroup, outcome: AttemptResult, cause: str) -> None:
        run = ranks.run
        self.active.remove(ranks)
        if outcome == "deferred" and not self.devices.reduce_packing(run.name):
            outcome = "failed"
        self.last_outcome = outcome
        self.devices.release(run.name)
        ranks.attempt.record_end(run, outcome, cause)
        print(f"{run.name}: {outcome} {cause}", flush=True)

        if self.node.count > 1:
            # Nodes cannot agree on a retry from here. Exiting lets the batch script decide.
            if outcome in _FAILED_OUTCOMES:
                sys.exit(1)
            if outcome != "finished" and not run.cancel_marker.exists():
                self.waiting.clear()
        elif outcome in ("crashed", "deferred", "paused"):
            self.waiting.appendleft(run)


def _estimate_gpu_bytes(run: RunDirectory) -> int:
    """Return the run's GPU memory. A run whose manifest is damaged reports that itself."""
    return estimate_footprint(run.read_spec()).gpu_bytes if run.read_manifest() else MIN_GPU_BYTES
