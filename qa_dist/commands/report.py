"""qa-dist report: write report.html, and the figures as files."""

from argparse import Namespace

from qa_dist.jobs.queue_snapshot import read_runs
from qa_dist.report.figures import write_figures
from qa_dist.report.page import write_report
from qa_dist.sweep.sweep_directory import SweepDirectory


def run_command(options: Namespace) -> None:
    sweep = SweepDirectory.open(options.sweep_dir)
    leaderboard = write_report(sweep, read_runs)
    print(sweep / "report.html")
    for path in write_figures(leaderboard, options.figures) if options.figures else ():
        print(path)
