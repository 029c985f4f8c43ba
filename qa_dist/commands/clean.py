"""qa-dist clean: free the checkpoints and weights that no result needs."""

from argparse import Namespace
from contextlib import nullcontext

from rich.filesize import decimal as format_size

from qa_dist.jobs.queue_snapshot import poll_runs
from qa_dist.sweep.cleaning import Kind, list_removals
from qa_dist.sweep.sweep_directory import SweepDirectory

_DESCRIPTIONS: dict[Kind, str] = {
    "finished": "checkpoints of finished runs that cannot be continued; nothing is given up",
    "continuable": "checkpoints of finished runs; a longer run would start again from step 0",
    "pruned": "weights and checkpoints of decided trials; their scores stay, but not their models",
    "replaced": "checkpoints of runs that --rerun replaced; they could no longer be resumed",
}


def run_command(options: Namespace) -> None:
    sweep = SweepDirectory.open(options.sweep_dir)
    with nullcontext() if options.dry_run else sweep.hold_lock("launch"):
        active_runs = {run.directory for run in poll_runs(sweep) if run.is_active}
        sizes = {
            removal: removal.count_bytes()
            for removal in list_removals(sweep, sweep.read_manifest())
            if removal.run not in active_runs
        }
        for kind, description in _DESCRIPTIONS.items():
            if selected := [size for removal, size in sizes.items() if removal.kind == kind]:
                print(f"{format_size(sum(selected)):>9} in {len(selected)}: {description}")
        for removal in () if options.dry_run else sizes:
            removal.remove_files()
    verb = "would free" if options.dry_run else "freed"
    print(f"{verb} {format_size(sum(sizes.values()))}; every result, and each seed's model, stays")
