"""One rank of one run, from start-up to exit status.

python -m qa_dist.training.worker RUN_DIR SUPERVISOR_PID
"""

from qa_dist.startup import defer_garbage_collection

if __name__ == "__main__":  # before the imports, whose objects the collector would scan repeatedly
    defer_garbage_collection()

import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch

from qa_dist.errors import DivergenceError, InputError, LostOwnershipError, RestartError
from qa_dist.runs import process
from qa_dist.runs.lease import Lease
from qa_dist.runs.retention import adopt_equal_result
from qa_dist.runs.run_directory import RunDirectory, RunSpec
from qa_dist.runs.signals import ExitStatus, Interrupted, StopRequest
from qa_dist.storage import guard_writes, hold_lock, remove_staging_paths
from qa_dist.training.exits import run_and_exit
from qa_dist.training.memory import MemoryFitter
from qa_dist.training.pending_sets import evaluate_pending_sets
from qa_dist.training.probe.gpu_checks import configure_gpu
from qa_dist.training.probe.gpu_path import ProbeResults, probe_gpu
from qa_dist.training.probe.gpu_support import check_gpu_support, check_gpu_vendor
from qa_dist.training.steps.backends import BACKENDS, Backend, uses_gpu
from qa_dist.training.trainer import Trainer
from qa_dist.training.watchdog import start_watchdog

_LOCK_TIMEOUT_SECONDS = 30  # a trainer whose supervisor was killed needs time to save


def start_backend(spec: RunSpec) -> tuple[Backend, ProbeResults]:
    train_config = spec.config.train
    process.check_world_size(spec.config.cluster.world_size)
    # The weights that ZeRO 3 gathers and releases would fragment the heap.
    process.configure_allocator(keeps_buffers=not train_config.shards_weights)
    thread_count = process.count_threads()
    # Denormal gradients are slow. Threads inherit this flag, so it is set before they start.
    torch.set_flush_denormal(True)
    if uses_gpu():
        check_gpu_vendor()
        # Before CUDA is initialized, which reads the allocator's settings.
        configure_gpu(is_strict=spec.config.model.family.needs_strict_determinism)
    check_gpu_support()
    probe_results = {}
    if uses_gpu():
        # Before this process has a CUDA context: a GPU in exclusive mode allows only one.
        probe_results = probe_gpu(spec)
    elif train_config.cuda_graphs is True:
        raise InputError("train.cuda_graphs=true needs a GPU")
    backend = BACKENDS[train_config.backend](train_config)
    torch.set_num_threads(thread_count)
    return backend, probe_results


def train_run(
    run: RunDirectory,
    spec: RunSpec,
    stop: StopRequest,
    prepare_directory: Callable[[], None] | None = None,
) -> ExitStatus:
    """Train a run and answer its test sets, as one rank.

    A direct run has `prepare_directory`, which rank 0 calls once it holds the run's lock.
    """
    backend, probe_results = start_backend(spec)
    with ExitStack() as locks:
        if backend.rank == 0:
            _take_ownership(run, locks, prepare_directory)
            if not run.read_result():
                adopt_equal_result(run, spec)
        status = ExitStatus.FINISHED
        result = backend.gather(run.read_result())[0]
        if result is None:
            status = _train_within_memory(run, backend, probe_results, stop)
        elif backend.rank == 0:
            print(f"already finished: EM {result.em:.2f}  F1 {result.f1:.2f}  in {run.path}")
        if status == ExitStatus.FINISHED:
            backend.wait_for_ranks()  # until rank 0 has saved the model
            status = _run_evaluations(run, backend, stop)
        backend.wait_for_ranks()
    backend.close()
    return status


def _take_ownership(
    run: RunDirectory, locks: ExitStack, prepare_directory: Callable[[], None] | None
) -> None:
    if not prepare_directory and not run.path.is_dir():
        raise LostOwnershipError(f"{run.path} was moved or deleted before training")
    try:
        locks.enter_context(hold_lock(run.lock_file, _LOCK_TIMEOUT_SECONDS))
    except TimeoutError:
        if prepare_directory:
            raise InputError(f"another process is training in {str(run.path)!r}") from None
        # The sweep has assigned the run to this job, so the holder is on a lost or frozen node.
        print("warning: taking over from a process that still holds the lock", file=sys.stderr)
    if prepare_directory:
        prepare_directory()
    locks.enter_context(guard_writes(Lease(run).check))
    remove_staging_paths(
        run.path, run.checkpoints_directory, run.model_directory, only_abandoned=False
    )


def _train_within_memory(
    run: RunDirectory, backend: Backend, probe_results: ProbeResults, stop: StopRequest
) -> ExitStatus:
    """Train, and go back to the last checkpoint whenever smaller micro-batches are needed."""
    fitter = MemoryFitter(run, backend)
    step = fitter.create_step()
    while True:
        try:
            return _run_trainer(Trainer(run, backend, step, probe_results, stop))
        except Exception as error:
            if not fitter.handle_error(error):
                raise
        message = f"out of memory; the run continues with {fitter.describe_choice()}"
        if backend.world_size > 1:  # the other ranks are waiting in a collective
            raise RestartError(f"{message} when it is started again")
        print(message, file=sys.stderr)
        del step
        backend.free_memory()
        step = fitter.create_step()


def _run_trainer(trainer: Trainer) -> ExitStatus:
    stopped_by = None
    try:
        trainer.fit()
        return ExitStatus.FINISHED
    except Interrupted as interruption:
        stopped_by = signal.Signals(interruption.signal).name
        trainer.monitor.log(f"{stopped_by}: saved at step {trainer.state.step}")
        return _get_exit_status(interruption)
    except DivergenceError:
        trainer.run.divergence_marker.touch()
        raise
    finally:
        trainer.monitor.close(stopped_by)


def _run_evaluations(run: RunDirectory, backend: Backend, stop: StopRequest) -> ExitStatus:
    try:
        evaluate_pending_sets(run, backend, stop)
    except Interrupted as interruption:
        return _get_exit_status(interruption)
    return ExitStatus.FINISHED


def _get_exit_status(interruption: Interrupted) -> ExitStatus:
    return ExitStatus.PAUSED if interruption.signal == signal.SIGUSR2 else ExitStatus.STOPPED


if __name__ == "__main__":
    stop = StopRequest(parent_pid=int(sys.argv[2]))
    run = RunDirectory(Path(sys.argv[1]))
    start_watchdog(stop)
    run_and_exit(lambda: train_run(run, run.read_spec(), stop))
