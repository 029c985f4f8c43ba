"""What leaves the machine in a bundle or a report, and what a co-author can do with it."""

import json
import re
import shlex
import shutil
import sys

import pytest
import yaml

from fixtures.tiny_encoders import write_tiny_encoder
from qa_dist.data.formats import synthetic
from tests.helpers import (
    ROOT,
    clear_code_caches,
    get_cli_error,
    invoke_cli,
    list_runs,
    read_files,
    train_model,
    use_cache_directory,
    write_files,
    write_grid,
)

PLUGIN = """
from data.constants import SCALE
from qa_dist.model.attention import Dot

class Mine(Dot):
    def scores(self, c, q):
        return SCALE * super().scores(c, q)
"""
CONSTANTS = """
import json, pathlib
SCALE = json.loads(pathlib.Path(__file__).with_name("params.json").read_text())["scale"]
"""


def find_markers(directory):
    files = read_files(directory)
    return {
        (name, marker.decode())
        for name in files
        for marker in re.findall(rb"MARKER_[a-z]+", name.encode() + files[name])
    }


def repeat_study(bundle, run_sweep, monkeypatch):
    """Run the command of the bundle's README, and return the names of the runs."""
    [command] = re.findall(r"qa-dist sweep (.*)", (bundle / "README.md").read_text())
    monkeypatch.chdir(bundle / "source")
    monkeypatch.setenv("QA_DIST_PLUGIN_PATH", "")
    clear_code_caches()
    run_sweep(*shlex.split(command))
    return [run.name for run in list_runs(bundle / "source/repeat")]


@pytest.mark.slow
def test_no_marker_in_any_input_reaches_the_bundle_or_the_report(
    project, run_sweep, capsys, monkeypatch
):
    home = project.parent / "MARKER_home"
    shutil.copytree(project, outside := home / "MARKER_scratch/sets")
    monkeypatch.chdir(project := project.rename(home / "MARKER_project"))
    questions = synthetic.generate_questions(7, seed=7, unanswerable=True)
    questions["data"][0]["paragraphs"][0]["context"] += " Bo keeps bees." * 10 + " MARKER_passage"
    rows = [
        {"id": entry["id"], "prediction_text": "bees", "context": "MARKER_prompt"}
        for paragraph in questions["data"][0]["paragraphs"]
        for entry in paragraph["qas"]
    ]
    rows.append({"id": "other", "prediction_text": "MARKER_unscored"})
    cluster = {key: f"MARKER_{key}" for key in ("account", "partition", "qos", "python", "setup")}
    cluster["sbatch"] = {"mail-user": "MARKER_address"}
    earlier = train_model("tiny.yaml", home / "run", "train.epochs=0", "cluster.qos=MARKER_run")
    grid = {
        "base": str(earlier / "config.yaml"),
        "cluster": {"setup": "export TOKEN=MARKER_grid"},
        "data": {"dev": "data/dev.json", "evals": {"news": str(outside / "de*.json")}},
        "model": {"attention": "mine:Mine", "options": {"cache": str(home / "cache")}},
        "variants": {
            "a": {"cluster.constraint": "MARKER_variant", "model.hidden_size": 6},
            "b": {"data.dev": str(outside / "dev.json"), "model.cell": "gru"},
        },
        "include": "grids/other.yaml",
        "predictions": {"llm": "llm.json"},
    }
    files = {
        "grid.yaml": f"# MARKER_comment\n{yaml.safe_dump(grid)}",
        "grids/other.yaml": "base: ../tiny.yaml\ntrain.epochs: 0\ncluster.account: MARKER_include",
        "site.yaml": yaml.safe_dump({"cluster": cluster}),
        "llm.json": json.dumps(rows),
        "mine.py": PLUGIN,
        "data/constants.py": CONSTANTS,
        "data/params.json": '{"scale": 2, "key": "MARKER_resource"}',
        "data/dev.json": json.dumps(questions),
        "data/private.csv": "MARKER_package",
        "data/.env": "MARKER_hidden",
    }
    write_files(project, files)
    monkeypatch.setenv("TOKEN", "MARKER_environment")
    monkeypatch.setenv("QA_DIST_DATA", str(home / "MARKER_cache"))
    overrides = "cluster.gpu_type=MARKER_override", f"data.train={outside / 'train.json'}"
    run_sweep("--site", "site.yaml", *overrides)
    names = [run.name for run in list_runs(project / "sweep")]

    output = invoke_cli(capsys, "bundle", "sweep", bundle := home.parent / "plain", "--weights").out
    assert find_markers(bundle) == set()
    assert "took source/data/constants.py" in output
    assert "missing source/data/params.json" in output
    invoke_cli(capsys, "report", "sweep")
    page = (project / "sweep/report.html").read_text("utf-8")
    assert set(re.findall(r"MARKER_[a-z]+", page)) <= {"MARKER_passage"}

    bundle = home.parent / "full"
    invoke_cli(capsys, "bundle", "sweep", bundle, "--data", "--include", "params.json")
    assert {marker for _, marker in find_markers(bundle)} == {"MARKER_passage", "MARKER_resource"}
    shutil.rmtree(home)
    monkeypatch.setenv("QA_DIST_DATA", str(home.parent / "cache"))
    # The option's path has changed, and with it the ids.
    assert [name[:-10] for name in repeat_study(bundle, run_sweep, monkeypatch)] == [
        name[:-10] for name in names
    ]


def test_a_bundle_repeats_after_absolute_overrides(project, run_sweep, capsys, monkeypatch):
    shutil.copytree(project, outside := project.parent / "a/b/c/sets")
    write_grid(project, "tiny.yaml", "train.epochs: 0")
    run_sweep(f"data.train={outside / 'train.json'}", f"data.dev=[{outside / 'dev.json'}]")
    names = [run.name for run in list_runs(project / "sweep")]
    invoke_cli(capsys, "bundle", "sweep", bundle := project.parent / "bundle", "--data")
    shutil.rmtree(outside)
    assert repeat_study(bundle, run_sweep, monkeypatch) == names


@pytest.mark.slow
@pytest.mark.soak
def test_a_bundle_pins_a_hub_encoder_and_names_a_local_one(project, run_sweep, capsys, monkeypatch):
    commit = "a" * 40
    repository = project.parent / "MARKER_hub/models--lab--encoder"
    encoder = write_tiny_encoder(repository / "snapshots" / commit)
    write_files(repository, {"refs/main": commit})
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    variants = {
        "hub": {"model.pretrained": "lab/encoder"},
        "local": {"model.pretrained": str(encoder), "train.lr": 0.1},
    }
    text = "data: {train: train.json, dev: dev.json}\ntrain.max_steps: 1"
    write_grid(project, "transformer", f"{text}\nvariants: {json.dumps(variants)}")
    run_sweep()
    output = invoke_cli(capsys, "bundle", "sweep", "bundle", "--data", "--weights").out
    assert f"missing source/inputs-2/{commit}" in output
    assert find_markers(project / "bundle") == set()
    grid = yaml.safe_load((project / "bundle/source/grid.yaml").read_text())
    assert grid["revisions"] == {"lab/encoder": commit}

    shutil.copytree(encoder, project / "bundle/source/inputs-2" / commit)
    (repository / "refs/main").write_text("b" * 40)
    use_cache_directory(monkeypatch, project / "other-cache")
    names = [run.name for run in list_runs(project / "sweep")]
    assert repeat_study(project / "bundle", run_sweep, monkeypatch) == names
    answer = invoke_cli(capsys, "predict", f"../runs/{names[0]}", "--context=a", "--question=b")
    assert "probability" in answer.out


@pytest.mark.parametrize("version", [1, 2])
def test_a_bundle_of_an_earlier_release_says_what_is_missing(project, capsys, version):
    shutil.unpack_archive(ROOT / f"tests/stored/format-{version}.tar.gz", project)
    output = invoke_cli(capsys, "bundle", "sweep", "bundle", "--data").out
    assert "missing the grid" in output
    assert ("train.json; the sweep holds no copy" in output) == (version == 1)


def test_code_that_came_with_a_model_runs_only_on_request(project, capsys, monkeypatch):
    source = "open('has-run', 'w')\nfrom qa_dist.model.attention import Dot"
    write_files(project, {"received.py": source})
    train_model("tiny.yaml", project / "run", "train.epochs=0", "model.attention=received:Dot")
    command = "predict", "run", "--context", "Bo keeps bees.", "--question", "What?"
    invoke_cli(capsys, *command)

    use_cache_directory(monkeypatch, project / "another-users-cache")
    (project / "has-run").unlink()
    monkeypatch.delitem(sys.modules, "received")
    assert "PYTHONPATH" in get_cli_error(capsys, *command)
    assert not (project / "has-run").exists()
    monkeypatch.setenv("PYTHONPATH", ".")
    invoke_cli(capsys, *command)


@pytest.mark.slow
def test_a_bundle_repeats_links_exclusions_and_a_changed_layout(
    project, run_sweep, capsys, monkeypatch
):
    paragraphs = json.loads((project / "train.json").read_text())["data"][0]["paragraphs"]
    lines = [json.dumps(paragraph) + "\n" for paragraph in paragraphs]
    shards = {"shards/0.jsonl": "".join(lines[:9]), "shards/1.jsonl": "".join(lines[9:])}
    write_files(project.parent, shards | {"merged.jsonl": "".join(lines)})
    (project / "linked").symlink_to(project.parent / "shards")
    (project / "current.yaml").symlink_to(project / "tiny.yaml")
    grids = {
        "grids/small.yaml": "base: ../tiny.yaml\nmodel.hidden_size: 4",
        "grids/inner.yaml": "axes: {base: [small.yaml, ../current.yaml]}",
        "grid.yaml": "include: grids/inner.yaml\ntrain.epochs: 0\n"
        "exclude: [{base: small.yaml}, {train.epochs: 0, cluster.partition: old}]",
    }
    write_files(project, grids)
    for data in ("linked", "../merged.jsonl"):
        monkeypatch.chdir(project)
        run_sweep(f"data.train={data}")
        [run] = list_runs(project / "sweep")
        bundle = project.parent / f"bundle-{len(data)}"
        invoke_cli(capsys, "bundle", "sweep", bundle, "--data")
        assert repeat_study(bundle, run_sweep, monkeypatch) == [run.name]
