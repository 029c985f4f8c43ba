"""qa-dist bundle: what a co-author needs to rebuild a study's tables and to repeat it."""

from argparse import Namespace

from qa_dist.report.bundle import BundleOptions, write_bundle
from qa_dist.sweep.sweep_directory import SweepDirectory


def run_command(options: Namespace) -> None:
    bundle_options = BundleOptions(options.weights, options.data, tuple(options.include))
    lines = write_bundle(SweepDirectory.open(options.sweep_dir), options.out, bundle_options)
    print(*lines, options.out, sep="\n")
