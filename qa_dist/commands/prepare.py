"""qa-dist prepare: download and encode data ahead of time."""

from argparse import Namespace

from qa_dist.config.checks import check_config
from qa_dist.config.plugins import load_settings
from qa_dist.config.settings import build_config, parse_overrides
from qa_dist.config.site import load_site
from qa_dist.data.prepare import prepare_datasets
from qa_dist.planning.grid import expand_grid


def run_command(options: Namespace) -> None:
    overrides = parse_overrides(options.overrides)
    if options.config:
        configs = [build_config(load_settings(options.config, overrides))]
        check_config(configs[0])
    else:
        configs = [point.config for point in expand_grid(options.grid, {}, overrides).points]
    prepare_datasets(configs, load_site(options.site), print)
