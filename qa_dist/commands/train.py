"""qa-dist train: one run, started directly or by any launcher."""

import os
import sys
from argparse import Namespace
from pathlib import Path

from qa_dist.config.checks import check_config
from qa_dist.config.plugins import load_settings
from qa_dist.config.settings import get_default_preset, parse_overrides
from qa_dist.config.site import load_site
from qa_dist.data.prepare import prepare_data
from qa_dist.runs import standalone
from qa_dist.runs.signals import StopRequest


def run_command(options: Namespace) -> None:
    overrides = parse_overrides(options.overrides)
    site = load_site(options.site)
    preset = options.config or get_default_preset(overrides)
    config = standalone.merge_launcher_settings(
        load_settings(preset, overrides), _log_on_first_rank
    )
    check_config(config)
    data = prepare_data(config, site, _log_on_first_rank)
    run, spec = standalone.locate_run(config, data, site, Path(preset).stem, options.out)
    standalone.validate_output_directory(run, spec)

    stop = StopRequest()
    # Imported only now, so that bad input is refused without waiting for torch.
    from qa_dist.training.exits import run_and_exit
    from qa_dist.training.watchdog import start_watchdog
    from qa_dist.training.worker import train_run

    start_watchdog(stop)
    run_and_exit(
        lambda: train_run(run, spec, stop, lambda: standalone.claim_output_directory(run, spec)),
        is_supervised=False,
    )


def _log_on_first_rank(line: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(line, file=sys.stderr)
