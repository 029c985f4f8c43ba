"""qa-dist example: copy the tutorial's study into a new directory."""

import shutil
from argparse import Namespace

from qa_dist.config.settings import get_shipped_directory
from qa_dist.storage import check_directory_is_empty


def run_command(options: Namespace) -> None:
    check_directory_is_empty(options.out_dir)
    source = get_shipped_directory("examples") / "study"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(source, options.out_dir, ignore=ignore, dirs_exist_ok=True)
    print(*sorted(options.out_dir.iterdir()), sep="\n")
