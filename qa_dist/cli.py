"""The argument parser and entry point. The `commands` package implements the subcommands."""

import argparse
import io
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn, TextIO

from qa_dist import __version__
from qa_dist.errors import InputError, RunError, format_os_error
from qa_dist.jobs.schedulers import SCHEDULERS
from qa_dist.startup import defer_garbage_collection


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="qa-dist",
        description="Compare reading-comprehension architectures on a GPU cluster.",
        epilog="Exit status: 0 done, 1 some run failed, 2 bad input.",
    )
    parser.add_argument("--version", action="version", version=f"qa-dist {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str, *path_arguments: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for path in path_arguments:
            subparser.add_argument(path.lower(), metavar=path, type=_parse_path)
        return subparser

    def add_configurable_command(name: str, summary: str) -> argparse.ArgumentParser:
        subparser = add_command(name, summary)
        subparser.add_argument(
            "overrides", nargs="*", metavar="key=value", help="e.g. train.epochs=1"
        )
        subparser.add_argument(
            "--site", metavar="NAME|FILE", help="site profile (or set QA_DIST_SITE)"
        )
        return subparser

    sweep = add_configurable_command("sweep", "run a grid of architectures and rank them")
    sweep.add_argument("--grid", default="papers", metavar="NAME|FILE", help="default: papers")
    sweep.add_argument("--cluster", choices=SCHEDULERS, default="local")
    sweep.add_argument("--out", type=_parse_path, metavar="DIR", help="default: sweeps/GRID")
    sweep.add_argument("--no-wait", action="store_true", help="return once the runs are queued")
    sweep.add_argument("--dry-run", action="store_true", help="show what would run")
    sweep.add_argument("--rerun", metavar="PATTERN|stale", help="restart these runs from step 0")

    train = add_configurable_command("train", "train one model")
    train.add_argument("--config", metavar="NAME|FILE", help="default: bidaf-char")
    train.add_argument("--out", type=_parse_path, metavar="DIR", help="default: runs/CONFIG-ID")

    # torch.distributed.launch passes this as well as the variable LOCAL_RANK.
    train.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)

    prepare = add_configurable_command("prepare", "fetch and encode data ahead of time")
    source_group = prepare.add_mutually_exclusive_group()
    source_group.add_argument(
        "--grid", default="papers", metavar="NAME|FILE", help="default: papers"
    )
    source_group.add_argument("--config", metavar="NAME|FILE")

    doctor = add_configurable_command(
        "doctor", "check that this machine or cluster can run a sweep"
    )
    doctor.add_argument("--cluster", choices=SCHEDULERS, default="local")
    doctor.add_argument("--out", type=_parse_path, default=Path("sweeps/doctor"), metavar="DIR")

    check_model = add_configurable_command("check-model", "test a model in seconds")
    check_model.add_argument("--config", metavar="NAME|FILE", help="default: bidaf-char")

    add_command("example", "copy the tutorial's study into a new directory", "OUT_DIR")
    add_command("status", "show the state of each run", "SWEEP_DIR")
    logs = add_command("logs", "show the end of runs' logs", "SWEEP_DIR")
    logs.add_argument("--lines", "-n", type=int, default=30, help="from each log; 0 for all")
    for subparser in (logs, add_command("cancel", "save and stop runs", "SWEEP_DIR")):
        subparser.add_argument(
            "pattern", nargs="?", default="*", help="part of a run's name, or a glob"
        )

    clean = add_command("clean", "free the checkpoints that no result needs", "SWEEP_DIR")
    clean.add_argument("--dry-run", action="store_true", help="show what would be freed")

    leaderboard = add_command("leaderboard", "refresh and show the ranking", "SWEEP_DIR")
    formats = ["table", "csv", "markdown", "latex"]
    leaderboard.add_argument("--format", choices=formats, default="table")
    leaderboard.add_argument(
        "--columns", metavar="A,B,...", help="columns of leaderboard.csv, `interval` or `note`"
    )
    report = add_command("report", "write report.html", "SWEEP_DIR")
    report.add_argument(
        "--figures", type=_parse_path, metavar="DIR", help="also write each figure as PDF and SVG"
    )
    bundle = add_command("bundle", "pack a study for a co-author", "SWEEP_DIR", "OUT")
    bundle.add_argument("--weights", action="store_true", help="add the trained models")
    bundle.add_argument("--data", action="store_true", help="add your data files and the report")
    bundle.add_argument(
        "--include",
        action="append",
        default=[],
        metavar="PATTERN",
        help="add the files of this name that a plug-in reads",
    )
    compare = add_command("compare", "test whether two configurations differ", "SWEEP_DIR")
    for name in "AB":
        compare.add_argument(name.lower(), metavar=name, help="a name from the leaderboard")
    for subparser in (leaderboard, compare):
        subparser.add_argument("--on", default="dev", metavar="NAME", help="dev, or a test set")
    compare.add_argument("--json", action="store_true")

    evaluate = add_command(
        "evaluate", "score predictions as the official script does", "DATA", "PREDICTIONS"
    )
    evaluate.add_argument(
        "--scoring", default="auto", metavar="NAME", help="auto, squad, korquad, mlqa-zh, ..."
    )
    export = add_command("export", "write a self-contained model", "RUN_DIR", "OUT_DIR")
    export.add_argument("--format", choices=["qa-dist", "transformers"], default="qa-dist")
    predict = add_command("predict", "answer one question, or a file of them", "RUN_DIR")
    predict.add_argument("--context", metavar="TEXT")
    predict.add_argument("--question", metavar="TEXT")
    predict.add_argument("--data", metavar="NAME|FILE")
    predict.add_argument("--out", type=_parse_path, metavar="FILE")
    predict.add_argument(
        "--no-answer-out", type=_parse_path, metavar="FILE", help="default: OUT with .na_probs.json"
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    defer_garbage_collection()
    parser = build_parser()
    options, extra_arguments = parser.parse_known_args(arguments)
    # argparse accepts one contiguous group of positionals, but overrides may be between options.
    has_unknown_option = any(argument.startswith("-") for argument in extra_arguments)
    if extra_arguments and ("overrides" not in options or has_unknown_option):
        parser.error(f"unrecognized arguments: {' '.join(extra_arguments)}")
    if extra_arguments:
        options.overrides += extra_arguments

    command = import_module(f"qa_dist.commands.{options.command.replace('-', '_')}")
    if sys.__stdout__ and sys.stdout is sys.__stdout__:
        sys.stdout = _tolerate_closed_pipe(sys.stdout)
        sys.stderr = _tolerate_closed_pipe(sys.stderr)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        exit_status = command.run_command(options) or 0
        sys.stdout.flush()
    except (InputError, RunError) as error:
        _exit_with_error(str(error), 2 if isinstance(error, InputError) else 1)
    except OSError as error:
        if not (message := format_os_error(error)):
            raise
        _exit_with_error(message, 2)
    except KeyboardInterrupt:
        exit_status = 130
    sys.exit(exit_status)


def _parse_path(text: str) -> Path:
    return Path(text).expanduser()  # a shell leaves the tilde of --out=~/sweep


class _PipeWriter(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def _tolerate_closed_pipe(stream: TextIO) -> TextIO:
    """Wrap `stream` so that its output is discarded once a reader such as `head` has exited."""
    writer = io.BufferedWriter(_PipeWriter(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(writer, stream.encoding, "backslashreplace", line_buffering=True)


def _exit_with_error(message: str, exit_status: int) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(exit_status)
