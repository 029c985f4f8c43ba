import csv
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from qa_dist.cli import main
from qa_dist.config.plugins import load_settings
from qa_dist.config.settings import build_config, parse_overrides
from qa_dist.config.site import Site
from qa_dist.control import local_driver
from qa_dist.data.prepare import prepare_data
from qa_dist.jobs.snapshot import create_code_snapshot
from qa_dist.runs.first_stages import resolve_config
from qa_dist.runs.identity import compute_identity
from qa_dist.runs.run_directory import RunDirectory, RunSpec
from qa_dist.sweep.manifest import Configuration
from qa_dist.sweep.run import Run
from qa_dist.training import worker

ROOT = Path(__file__).resolve().parents[1]
LIMITED_NETWORK = """
import torch
from qa_dist.model.transformer import TransformerNetwork

class Limited(TransformerNetwork):
    '''Runs out of memory as its options say.'''

    call_count = 0
    is_recomputed = False

    def checkpoint_activations(self):
        super().checkpoint_activations()
        self.is_recomputed = True

    def compute_scores(self, batch):
        options = self.config.options
        scores = super().compute_scores(batch)
        self.call_count += self.training
        is_too_large = len(scores) > options.get("max_rows", 99) or (
            options.get("needs_recomputation") and not self.is_recomputed
        )
        if self.training and is_too_large and self.call_count > options.get("free_calls", 0):
            raise torch.OutOfMemoryError
        if not self.training and len(scores) > options.get("max_evaluated_rows", 9999):
            raise torch.OutOfMemoryError
        return scores
"""


def require_programs(*programs, root=False):
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    missing = [program for program in programs if not shutil.which(program, path=path)]
    if root and os.geteuid() != 0:
        missing.append("root")
    if missing:
        skip_or_fail = pytest.fail if os.environ.get("QA_DIST_REQUIRE_TOOLS") else pytest.skip
        skip_or_fail(f"needs {', '.join(missing)}")


def run_process(*command, expected_status=0, **options):
    """Run a subprocess and assert its exit status, unless `expected_status` is None."""
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if expected_status is not None:
        assert process.returncode == expected_status, (
            f"{process.returncode}\n{process.stdout}\n{process.stderr}"
        )
    return process


def run_cli(*arguments, **options):
    return run_process(sys.executable, "-m", "qa_dist", *arguments, **options)


def start_cli(*arguments, **options):
    command = [sys.executable, "-m", "qa_dist", *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def invoke_cli(capsys, *arguments, expected_status=0):
    """Run the CLI in this process, which is faster than `run_cli`. Returns stdout and stderr."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as exit_info:
        main(list(map(str, arguments)))
    output = capsys.readouterr()
    assert exit_info.value.code == expected_status, output
    return output


def get_cli_error(capsys, *arguments):
    """Assert exit status 2, and return the single `error:` line that ends stderr."""
    return get_error_line(invoke_cli(capsys, *arguments, expected_status=2).err)


def get_error_line(errors):
    [line] = [line for line in errors.splitlines() if line.startswith("error: ")]
    assert errors.endswith(line + "\n")
    return line


class StopRequestStub:
    """A StopRequest stub that reports SIGTERM after `remaining_poll_count` polls."""

    def __init__(self, remaining_poll_count=None):
        self.remaining_poll_count = remaining_poll_count

    @property
    def signal(self):
        if self.remaining_poll_count is None:
            return 0
        self.remaining_poll_count -= 1
        return signal.SIGTERM if self.remaining_poll_count < 0 else 0


def share_compiled_kernels(package_parent):
    """Let a copy of the package use the checkout's Numba cache, since compiling takes a minute."""
    cache = Path("qa_dist/model/kernels/__pycache__")
    (ROOT / cache).mkdir(exist_ok=True)
    if not (link := package_parent / cache).is_symlink():
        shutil.rmtree(link, ignore_errors=True)
        link.symlink_to(ROOT / cache)


def use_cache_directory(monkeypatch, directory):
    monkeypatch.setenv("QA_DIST_DATA", str(directory))
    share_compiled_kernels(Path(create_code_snapshot([])["PYTHONPATH"].split(os.pathsep)[0]))


def build_spec(preset, *overrides, site=None):
    config = build_config(load_settings(str(preset), parse_overrides(overrides)))
    data = prepare_data(config, site or Site(), print)
    config = resolve_config(config, data)
    return RunSpec(config, data, compute_identity(config, data))


def train_model(preset, output_directory, *overrides, stop_after=None, predecessors=()):
    """Train within this process."""
    spec, directory = build_spec(preset, *overrides), RunDirectory(output_directory)
    directory.create(spec, predecessors)
    worker.train_run(directory, spec, StopRequestStub(stop_after))
    return directory


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def write_grid(directory, base, text="seeds: [1]"):
    (directory / "grid.yaml").write_text(f"base: {base}\n{text}\n")
    return directory / "grid.yaml"


def list_runs(sweep):
    return [RunDirectory(path) for path in sorted((sweep / "runs").iterdir())]


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_metrics(directory):
    lines = [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]
    return [{key: line[key] for key in line if key != "examples_per_second"} for line in lines]


def assert_same_run(first, second):
    """Assert bitwise equality of the best weights, any final average and the logged metrics."""
    assert read_metrics(first) == read_metrics(second)
    weights = [load_file(directory.weights_file) for directory in (first, second)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    final_weights = [
        [torch.load(path / "state.pt")["averaged"] for path in directory.list_checkpoints()]
        for directory in (first, second)
    ]
    torch.testing.assert_close(*final_weights, rtol=0, atol=0)


def wait_until(condition, timeout_seconds=180):
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"condition is false after {timeout_seconds} s"
        time.sleep(0.05)
    return value


def find_processes(module, directory):
    """Find the processes that run `module` with an argument that starts with `directory`."""
    processes = []
    for process in psutil.process_iter(["cmdline"]):
        arguments = process.info["cmdline"] or []
        if module in arguments and any(value.startswith(str(directory)) for value in arguments):
            processes.append(process)
    return processes


def find_supervisor_processes(directory):
    return find_processes(local_driver.__name__, directory)


def find_worker_processes(directory):
    return find_processes(worker.__name__, directory)


def write_files(directory, contents):
    for name, text in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def abandon_staging_file(path):
    """Leave what a process leaves that is killed while it writes `path`."""
    script = (
        "import os, sys, pathlib; from qa_dist.storage import write_atomically\n"
        "with write_atomically(pathlib.Path(sys.argv[1])) as staging: staging.touch(); os._exit(0)"
    )
    run_process(sys.executable, "-c", script, path)


def read_files(directory):
    files = filter(Path.is_file, directory.rglob("*"))
    return {str(file.relative_to(directory)): file.read_bytes() for file in files}


def clear_code_caches():
    """Forget the hashes of plug-ins, which a real launcher reads once."""
    for name, module in list(sys.modules.items()):
        if name.startswith("qa_dist.config."):
            for value in vars(module).values():
                if hasattr(value, "cache_clear") and value.__name__ != "hash_training_code":
                    value.cache_clear()


def build_runs(description):
    """Parse items such as `a2:done`: seed 2 of configuration `a`, in state `done`."""
    runs = []
    for item in description.split():
        name, state = item.split(":")
        configuration = Configuration.model_construct(name=name[0])
        is_stale = state == "stale"
        state = "done" if is_stale else state
        directory = RunDirectory(Path(name))
        runs.append(Run(directory, configuration, int(name[1]), state=state, is_stale=is_stale))
    return runs
