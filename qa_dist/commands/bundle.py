"""qa-dist bundle: what a co-author needs to rebuild a study's tables and to repeat it."""

from argparse import Namespace

from qa_dist.jobs.queue_snapshot import read_runs
from qa_dist.report.bundle import write_bundle
from qa_dist.results.leaderboard import open_leaderboard
from qa_dist.sweep.sweep_directory import SweepDirectory


def run_command(options: Namespace) -> None:
    leaderboard = open_leaderboard(SweepDirectory.open(options.sweep_dir), read_runs)
    write_bundle(leaderboard, options.out, options.weights, options.data)
    print(options.out)
