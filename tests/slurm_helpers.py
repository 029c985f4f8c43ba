from qa_dist.jobs.queue_snapshot import poll_runs
from qa_dist.sweep.sweep_directory import SweepDirectory
from tests.helpers import read_csv_rows, run_process, wait_until, write_grid

LONG_RUN = "train.epochs=20", "train.eval_every=700", "train.checkpoint_minutes=0.005"
ON_SLURM = "--cluster", "slurm", "cluster.cpus_per_task=1"


def get_sweep_command(tiny_config_path, output_directory, text="seeds: [1]"):
    grid = write_grid(output_directory, tiny_config_path, text)
    return "sweep", "--grid", grid, "--out", output_directory, *ON_SLURM


def read_sweep_runs(output_directory):
    return poll_runs(SweepDirectory(output_directory))


def wait_for_progress(directory, start_count):
    """Wait until the run has started `start_count` times and then saved a new checkpoint."""
    wait_until(lambda: directory.read_progress().starts == start_count)
    step = directory.get_saved_step()
    wait_until(lambda: directory.get_saved_step() > step)


def wait_for_leaderboard(output_directory):
    wait_until(lambda: not run_process("squeue", "--noheader").stdout, timeout_seconds=300)
    return read_csv_rows(output_directory / "leaderboard.csv")
