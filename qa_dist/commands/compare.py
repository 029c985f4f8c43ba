"""qa-dist compare: test whether two configurations differ."""

from argparse import Namespace

from qa_dist.results.comparison import compare_configurations
from qa_dist.results.leaderboard import build_leaderboard
from qa_dist.sweep.sweep_directory import SweepDirectory


def run_command(options: Namespace) -> None:
    sweep = SweepDirectory.open(options.sweep_dir)
    leaderboard = build_leaderboard(sweep)
    print(compare_configurations(leaderboard, (options.a, options.b), options.on, options.json))
