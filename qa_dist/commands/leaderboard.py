"""qa-dist leaderboard: refresh the tables, and show the ranking."""

from argparse import Namespace

from qa_dist.jobs.queue_snapshot import read_runs
from qa_dist.results.formats import print_leaderboard
from qa_dist.results.leaderboard import open_leaderboard
from qa_dist.sweep.sweep_directory import SweepDirectory


def run_command(options: Namespace) -> None:
    leaderboard = open_leaderboard(SweepDirectory.open(options.sweep_dir), read_runs)
    columns = options.columns.replace(",", " ").split() if options.columns else []
    print_leaderboard(leaderboard, options.format, options.on, columns)
