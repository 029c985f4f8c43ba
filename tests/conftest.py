import gc
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from qa_dist.config.site import load_site
from qa_dist.data.formats import synthetic
from qa_dist.data.store import pretrained
from qa_dist.errors import DivergenceError, InputError
from qa_dist.jobs.local import LocalScheduler
from qa_dist.model.serving.summary import summarize_model
from qa_dist.planning import cost
from qa_dist.training.worker import train_run
from tests.helpers import ROOT, StopRequestStub, invoke_cli, require_programs, use_cache_directory

REAL_SITE = os.environ.get("QA_DIST_SITE")


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=6, help="number of kills in the soak test")
    parser.addoption("--soak", action="store_true", help="run the tests that are marked `soak`")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Give one worker the SLURM tests, which mostly wait, and start the longest tests first."""

    def uses_slurm(item):
        return "start_cluster" in item.fixturenames

    gc.freeze()  # runs call gc.collect, which would scan every imported module
    items.sort(key=lambda item: (not uses_slurm(item), item.path.parent.name != "system"))
    for item in items:
        if item.get_closest_marker("soak") and not config.getoption("--soak"):
            item.add_marker(pytest.mark.skip("runs under `make soak`"))
        item.add_marker(pytest.mark.xdist_group("slurm" if uses_slurm(item) else item.path.stem))


@pytest.fixture(scope="session", autouse=True)
def isolate_environment(tmp_path_factory):
    """Isolate all tests from the user's cache, site profile and GPUs."""
    with pytest.MonkeyPatch.context() as patch:
        use_cache_directory(patch, tmp_path_factory.mktemp("cache"))
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # it was read at import
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        patch.delenv("QA_DIST_SITE", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def inspect_models_in_process():
    """A launcher imports torch in a subprocess, which takes seconds. `run_cli` still does that."""

    def run_probe(name, *arguments):
        from qa_dist.model.transformer import probe  # slow to import

        try:
            probe.main(*arguments)
        except SystemExit as error:
            raise InputError(f"model.pretrained={name!r}: {error.code}") from None

    def summarize_models(configs):
        return {config: cost.ModelSummary(**summarize_model(config)) for config in configs}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pretrained, "_run_probe", run_probe)
        patch.setattr(cost, "summarize_models", summarize_models)
        yield


@pytest.fixture(scope="session")
def real_site():
    if not REAL_SITE:
        pytest.skip("needs real SQuAD: point QA_DIST_SITE at a site profile")
    return load_site(str(ROOT / REAL_SITE))


@pytest.fixture(scope="session")
def tiny_config_path(tmp_path_factory):
    """A config with 92 training examples, which is not a multiple of its batch size of 13."""
    directory = tmp_path_factory.mktemp("tiny")
    for name, passage_count in (("train", 23), ("dev", 7)):
        questions = synthetic.generate_questions(
            passage_count, seed=passage_count, unanswerable=True
        )
        (directory / f"{name}.json").write_text(json.dumps(questions))
    (directory / "vectors.txt").write_text(synthetic.generate_vectors(8))
    (directory / "tiny.yaml").write_text(
        "data: {train: train.json, dev: dev.json, vectors: vectors.txt}\n"
        "model: {hidden_size: 8, modeling_layers: 1, char_size: 4}\n"
        "train: {epochs: 2, batch_size: 13, eval_every: 70, log_every: 3, precision: fp32}\n"
    )
    return directory / "tiny.yaml"


@pytest.fixture(scope="session")
def start_cluster():
    """Yield a function that starts a two-node SLURM cluster and returns its environment."""
    require_programs("slurmctld", "slurmd", "munged", "slurmdbd", "mariadbd", "ip", root=True)
    sandbox, clusters = ROOT / "slurm" / "sandbox", {}

    def start_sandbox(site):
        if site not in clusters:
            clusters[site] = Path(tempfile.mkdtemp(prefix="slurm-"))
            settings = {"SANDBOX_KILL_WAIT": "20", "SANDBOX_SITE": site}
            if site == "no-accounting":  # slurmctld also purges ended jobs after 2 seconds
                settings |= {"SANDBOX_SITE": "", "SANDBOX_ACCOUNTING": "no"}
                settings["SANDBOX_EXTRA_CONF"] = "MinJobAge=2"
            subprocess.run([sandbox, "up", clusters[site]], env=os.environ | settings, check=True)
        directory = clusters[site]
        return {
            "SLURM_CONF": str(directory / "etc" / "slurm.conf"),
            "PATH": f"{directory / 'bin'}{os.pathsep}{os.environ['PATH']}",
        }

    yield start_sandbox
    for directory in clusters.values():
        subprocess.run([sandbox, "down", directory], check=True)
        subprocess.run(["rm", "-rf", directory], check=True)


@pytest.fixture
def install_script(tmp_path, monkeypatch):
    """Returns a function that puts a shell script first on PATH."""
    (directory := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(directory), prepend=os.pathsep)

    def install(name, body):
        (directory / name).write_text(f"#!/bin/sh\n{body}\n")
        (directory / name).chmod(0o755)

    return install


@pytest.fixture
def cluster(request, start_cluster, monkeypatch):
    """Its parameter is SANDBOX_SITE, or "no-accounting"."""
    for name, value in start_cluster(getattr(request, "param", "")).items():
        monkeypatch.setenv(name, value)
    yield
    subprocess.run(["scancel", "--quiet", "--partition=main,urgent"], check=True)


@pytest.fixture
def project(tiny_config_path, tmp_path, monkeypatch):
    """Make a directory with the tiny config and its data the working directory, and return it."""
    directory = shutil.copytree(tiny_config_path.parent, tmp_path / "project")
    monkeypatch.chdir(directory)
    monkeypatch.setenv("QA_DIST_PLUGIN_PATH", "")
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    yield directory
    for name, module in list(sys.modules.items()):  # so that tests can reuse a plug-in's name
        if str(tmp_path) in repr(module):
            del sys.modules[name]


@pytest.fixture
def run_sweep(capsys, monkeypatch):
    """Return a function that runs one round of `qa-dist sweep` within this process."""

    def train_runs(scheduler, request, *_):
        for run in map(scheduler.sweep.get_run, request.resources):
            with suppress(DivergenceError):
                train_run(run, run.read_spec(), StopRequestStub())

    def run(*arguments, grid="grid.yaml", out="sweep"):
        return invoke_cli(
            capsys, "sweep", "--grid", grid, "--out", out, "--no-wait", *arguments
        ).out

    monkeypatch.setattr(LocalScheduler, "submit_jobs", train_runs)
    return run
