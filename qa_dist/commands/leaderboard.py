"""qa-dist leaderboard: refresh the tables, and show the ranking."""

from argparse import Namespace

from qa_dist.jobs.queue_snapshot import record_job_ends
from qa_dist.results.formats import print_leaderboard
from qa_dist.results.leaderboard import open_leaderboard
from qa_dist.sweep.sweep_directory import SweepDirectory


def run_command(options: Namespace) -> None:
    record_job_ends(sweep := SweepDirectory.open(options.sweep_dir))
    leaderboard = open_leaderboard(sweep)
    columns = options.columns.replace(",", " ").split() if options.columns else []
    print_leaderboard(leaderboard, options.format, options.on, columns)
