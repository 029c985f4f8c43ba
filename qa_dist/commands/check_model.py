"""qa-dist check-model: find in seconds what would spoil a sweep."""

from argparse import Namespace

from qa_dist.config.checks import check_config
from qa_dist.config.plugins import load_settings
from qa_dist.config.settings import build_config, parse_overrides
from qa_dist.runs.process import configure_allocator


def run_command(options: Namespace) -> int:
    config = build_config(load_settings(options.config, parse_overrides(options.overrides)))
    check_config(config)
    configure_allocator()
    # Imported only now, so that bad input is refused without waiting for torch.
    from qa_dist.model_checks import check_model

    failure_count = 0
    for finding in check_model(config):
        failure_count += not finding.has_passed
        verdict = "ok" if finding.has_passed else "FAILED"
        print(f"{verdict:7} {finding.check}: {finding.detail}", flush=True)
    return 1 if failure_count else 0
