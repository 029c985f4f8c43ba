"""qa-dist report: write report.html, and the figures as files."""

from argparse import Namespace

from qa_dist.jobs.queue_snapshot import record_job_ends
from qa_dist.report.figures import write_figures
from qa_dist.report.page import write_report
from qa_dist.sweep.sweep_directory import SweepDirectory


def run_command(options: Namespace) -> None:
    sweep = SweepDirectory.open(options.sweep_dir)
    record_job_ends(sweep)
    figure_sets = write_report(sweep)
    print(sweep / "report.html")
    for path in write_figures(figure_sets, options.figures) if options.figures else ():
        print(path)
