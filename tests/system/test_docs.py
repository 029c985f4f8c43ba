"""The documentation's examples run, and its links and reference tables are valid."""

import os
import re
import shlex
import sys
from importlib.metadata import packages_distributions

import pytest
import yaml

from fixtures.tiny_encoders import write_tiny_encoder
from qa_dist.cli import build_parser
from qa_dist.config.schema import Config
from qa_dist.planning.grid import expand_grid
from tests.helpers import (
    ROOT,
    invoke_cli,
    list_runs,
    read_code_blocks,
    read_csv_rows,
    run_cli,
    run_process,
)

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_configuration_reference_has_every_key_and_its_default():
    text = (ROOT / "docs/configuration.md").read_text("utf-8")
    documented = re.findall(r"^\| `(\w+\.\w+)` \| `(.*?)` \|", text, re.MULTILINE)
    assert {key: yaml.safe_load(default) for key, default in documented} == Config().to_settings()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_and_commands_parse(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        file = page.parent / (target or page.name)
        assert file.exists()
        if anchor:
            assert f"#-{anchor}\n" in file.read_text("utf-8").lower().replace(" ", "-")
    for line in "".join(read_code_blocks(page, "console")).splitlines():
        line = line.replace("python launch/sweep.py", "qa-dist sweep").removesuffix("\\")
        if line.startswith("qa-dist") and "[" not in line:
            build_parser().parse_args(shlex.split(line, comments=True)[1:])


@pytest.mark.slow
@pytest.mark.soak
def test_the_readmes_grid_of_encoders_runs(project, run_sweep, capsys):
    """Generated data stands in for the user's, and tiny local encoders for those of the Hub."""
    [grid] = read_code_blocks("README.md", "yaml")
    (project / "grid.yaml").write_text(grid.replace(".jsonl", ".json"))
    write_tiny_encoder(project / "sentence-transformers/all-MiniLM-L6-v2")
    write_tiny_encoder(project / "FacebookAI/roberta-base", "roberta")
    run_sweep("train.seed=1", "train.max_steps=1")
    table = invoke_cli(capsys, "leaderboard", "sweep", "--format", "latex").out
    assert sorted(re.findall(r"^([a-z-]+) & [\\\d]", table, re.M)) == [
        "minilm",
        "roberta",
        "roberta-lora",
    ]


def test_the_example_grid_expands(tmp_path):
    (tmp_path / "grid.yaml").write_text(read_code_blocks("docs/sweeps.md", "yaml")[0])
    assert len(expand_grid(str(tmp_path / "grid.yaml"), {}, {}).points) == 3 * (2 * 2 * 3 - 4)


@pytest.mark.slow
def test_the_plug_in_example_learns_and_its_model_loads(tmp_path):
    [source] = read_code_blocks("docs/plugins.md", "python")
    [command] = read_code_blocks("docs/plugins.md", "sh")
    (tmp_path / "my_attention.py").write_text(source)
    run_process(
        "bash",
        "-ec",
        f"{command.strip()} train.max_steps=60 model.modeling_layers=1 data.train=synthetic-train",
        cwd=tmp_path,
    )
    assert float(read_csv_rows(tmp_path / "sweeps/demo/leaderboard.csv")[0]["f1"]) > 50
    run_path = list_runs(tmp_path / "sweeps/demo")[-1].path
    usage = f"RUN_DIR = {str(run_path)!r}\n{read_code_blocks('docs/training.md', 'python')[0]}"
    assert run_process(sys.executable, "-c", usage, cwd=tmp_path).stdout.startswith("Oslo 13 17 ")

    run_cli("export", run_path, tmp_path / "exported", cwd=tmp_path)
    predict = "qa-dist", "predict", tmp_path / "exported", "--context=In Oslo.", "--question=Where?"
    expected_output = run_process(*predict, cwd=tmp_path).stdout
    assert "exported/plugin" in run_process(*predict, expected_status=2).stderr
    (tmp_path / "my_attention.py").write_text(source.replace("c * a", "c - a"))
    process = run_process(*predict, cwd=tmp_path, expected_status=2)
    assert "my_attention.py has changed" in process.stderr
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "exported/plugin")}
    assert run_process(*predict, cwd=tmp_path, env=environment).stdout == expected_output


def test_the_tutorial_shows_the_example_study():
    [shown] = read_code_blocks("docs/tutorial.md", "yaml")
    assert (ROOT / "examples/study/study.yaml").read_text().endswith(shown)


def test_package_modules_do_not_shadow_installed_modules():
    module_names = {path.stem for path in (ROOT / "qa_dist").glob("[a-z]*")}
    assert not module_names & {*sys.stdlib_module_names, *packages_distributions()}
