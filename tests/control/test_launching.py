"""What shells, launchers and hand-written files do to a command."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest
import torch

import qa_dist
from qa_dist.commands import site_checks
from qa_dist.config.schema import ModelConfig
from qa_dist.errors import InputError, RunError
from qa_dist.jobs.slurm import queue
from qa_dist.jobs.snapshot import create_code_snapshot
from qa_dist.planning.grid import expand_grid
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.sweep.run import filter_runs_by_pattern
from qa_dist.training.probe import gpu_support
from tests.helpers import (
    ROOT,
    build_runs,
    get_cli_error,
    invoke_cli,
    list_runs,
    read_csv_rows,
    read_files,
    run_cli,
    run_process,
    train_model,
    write_files,
    write_grid,
)

PLUGIN = "from qa_dist.model.attention import Dot\nclass Mine(Dot): ...\n"


def get_script(capsys, *settings):
    command = (
        "sweep",
        "--grid",
        "demo",
        "--cluster",
        "slurm",
        "--dry-run",
        "cluster.gpus_per_node=0",
    )
    return invoke_cli(capsys, *command, *settings).out


@pytest.mark.parametrize(
    ("options", "expected_line"),
    [
        ("{gres: 'lscratch:50'}", "--gres=gpu:2,lscratch:50"),
        ("{gres: 'gpu:v100:2'}", "--gres=gpu:v100:2"),
    ],
)
def test_another_generic_resource_does_not_replace_the_gpus(capsys, options, expected_line):
    script = get_script(capsys, "cluster.gpus_per_node=2", f"cluster.sbatch={options}")
    assert f"#SBATCH {expected_line}\n" in script


def test_an_sbatch_flag_that_is_false_is_left_out(capsys):
    script = get_script(capsys, "cluster.sbatch={exclusive: false, contiguous: true}")
    assert "exclusive" not in script
    assert "#SBATCH --contiguous\n" in script


def test_a_tilde_in_an_option_is_the_home_directory(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert f" runs in {tmp_path}/sweep:" in get_script(capsys, "--out=~/sweep")


@pytest.mark.parametrize(
    ("override", "accepted_form"),
    [
        ("train.eval_every=5e4", "50000"),
        ("cluster.time_minutes=12:00:00", "720"),
        ("cluster.memory_gb=16G", "without a unit"),
        ("train.seed=1, 2, 3", "[1, 2, 3]"),
    ],
)
def test_a_refused_number_shows_the_accepted_form(capsys, override, accepted_form):
    assert accepted_form in get_cli_error(capsys, "sweep", "--grid", "demo", override)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("seeds: " + "[" * 5000 + "]" * 5000, "nested over 50"),
        (
            "a0: &a0 [x, x]\n"
            + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 10}]\n" for n in range(1, 11)),
            "aliases expand",
        ),
        ("variants:\n" + "".join(f"  v{n}: {{}}\n" for n in range(10_001)), "limit is 10,000"),
        ("# " + "x" * 1_000_000, "over 1,000,000 bytes"),
        ("variants: {small: {}}\nexclude: [{variant: smal}]", "did you mean 'small'"),
    ],
    ids=["depth", "aliases", "variants", "size", "unknown variant"],
)
def test_a_grid_past_a_limit_or_with_an_unknown_exclusion_is_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        expand_grid(str(write_grid(tmp_path, "demo", text)), {}, {})


def test_deeply_nested_json_is_refused(capsys, tmp_path):
    (tmp_path / "deep.json").write_text("[" * 100_000 + "]" * 100_000)
    assert "nested too deeply" in get_cli_error(capsys, "evaluate", *[tmp_path / "deep.json"] * 2)


def test_exclusions_apply_to_included_grids(tmp_path):
    (tmp_path / "grid.yaml").write_text("include: papers\nexclude: [{base: [dual, bigru]}]")
    names = {point.name for point in expand_grid(str(tmp_path / "grid.yaml"), {}, {}).points}
    assert names == {"bidaf", "bidaf-char", "coattention"}


def test_control_characters_in_a_name_become_text(tmp_path):
    grid = write_grid(tmp_path, "demo", 'variants: {"a\\e[2J\\nb": {}}')
    assert [point.name for point in expand_grid(str(grid), {}, {}).points] == [r"a\x1b[2J\x0ab"]


def test_a_pattern_matches_whole_values():
    runs = build_runs("a1:new")
    runs += [
        type(runs[0])(RunDirectory(ROOT / "x"), runs[0].configuration, seed) for seed in (10, 11)
    ]
    assert [run.seed for run in filter_runs_by_pattern(runs, "seed=1")] == [1]
    assert [run.seed for run in filter_runs_by_pattern(runs, "*seed=1*")] == [1, 10, 11]


def test_an_outside_system_is_named_like_a_variant(project, run_sweep, capsys):
    paragraphs = json.loads((project / "dev.json").read_text())["data"][0]["paragraphs"]
    answers = {entry["id"]: "" for paragraph in paragraphs for entry in paragraph["qas"]}
    (project / "llm.json").write_text(json.dumps(answers))
    text = 'predictions: {"a\\e[2J": llm.json}\nclaims: [{better: tiny, than: "a\\e[2J"}]'
    write_grid(project, "tiny.yaml", f"train.epochs: 0\n{text}")
    run_sweep()
    output = invoke_cli(capsys, "leaderboard", "sweep").out
    assert r"a\x1b[2J" in output
    assert "\x1b" not in output


@pytest.mark.parametrize("text", ["model.quantization: 8", "ensembles: [a]"])
def test_only_a_near_spelling_is_suggested(project, capsys, text):
    error = get_cli_error(capsys, "sweep", "--grid", write_grid(project, "demo", text))
    assert "unknown key" in error
    assert "did you mean" not in error


def test_a_null_prediction_is_an_abstention(tiny_config_path, tmp_path, capsys):
    dev, scores = tiny_config_path.with_name("dev.json"), []
    paragraphs = json.loads(dev.read_text())["data"][0]["paragraphs"]
    ids = [entry["id"] for paragraph in paragraphs for entry in paragraph["qas"]]
    for answer in (None, ""):
        (tmp_path / "answers.json").write_text(json.dumps(dict.fromkeys(ids, answer)))
        scores.append(
            json.loads(invoke_cli(capsys, "evaluate", dev, tmp_path / "answers.json").out)
        )
    assert scores[0] == scores[1]
    assert scores[0]["NoAns_exact"] == 100


def test_a_question_that_is_not_text_is_named_by_its_index(tiny_config_path, tmp_path):
    reader = qa_dist.load(train_model(tiny_config_path, tmp_path, "train.max_steps=1").path)
    examples = [{"context": "Oslo", "question": question} for question in ("?", float("nan"))]
    with pytest.raises(InputError, match="example 1: 'question' should be text, not nan"):
        reader.answer_batch(examples)


def test_a_snapshot_has_the_files_that_a_plugin_names_and_no_others(project):
    files = {"package/__init__.py": f"{PLUGIN}TABLE = 'table.txt'", "package/private.csv": ""}
    for table in ("one", "two"):
        write_files(project, files | {"package/table.txt": table})
        search_path = create_code_snapshot([ModelConfig(attention="package:Mine")])["PYTHONPATH"]
        copies = read_files(Path(search_path.split(os.pathsep)[1]))
        assert copies.keys() == {"package/__init__.py", "package/table.txt"}
        assert copies["package/table.txt"] == table.encode()


def test_a_build_of_torch_that_cannot_use_the_gpu_is_named_with_its_fix(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(gpu_support, "_DRIVER_DEVICE", tmp_path)
    with pytest.raises(RunError, match="no newer than the one that nvidia-smi shows"):
        gpu_support.check_gpu_support()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "V100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 0))
    with pytest.raises(RunError, match="no code for V100"):
        gpu_support.check_gpu_support()


def test_the_doctor_warns_of_local_locks_no_submission_and_no_mps():
    findings = site_checks.interpret_node_report("Exclusive_Process\nflock=0\nsbatch=1", True)
    assert [verdict for verdict, _ in findings.values()] == ["warning"] * 3
    assert "exclusive mode" in findings["packing"][1]


@pytest.mark.slow
def test_equal_variants_share_runs_with_a_plug_in_beside_the_grid_and_a_closed_pipe(
    tiny_config_path, tmp_path
):
    (tmp_path / "mine.py").write_text(PLUGIN)
    text = "model.attention: mine:Mine\nvariants: {a: {}, b: {model.cell: lstm}}"
    grid = write_grid(tmp_path, tiny_config_path, text)
    command = shlex.join(
        [sys.executable, "-m", "qa_dist", "sweep", "--grid", str(grid), "--out", str(tmp_path)]
    )
    run_process("bash", "-o", "pipefail", "-c", f"{command} 2>&1 | head -1")
    rows = read_csv_rows(tmp_path / "leaderboard.csv")
    assert [(row["name"], row["status"]) for row in rows] == [("a", "done"), ("b", "done")]
    assert len(list_runs(tmp_path)) == 1


@pytest.mark.slow
def test_a_direct_run_ignores_leftovers_of_other_launchers(tiny_config_path, tmp_path):
    variables = {"PMI_SIZE": "2", "PMI_RANK": "1", "ACCELERATE_MIXED_PRECISION": "bf16"}
    command = "train", "--local_rank=0", "--config", tiny_config_path, "--out", tmp_path
    process = run_cli(
        *command, "train.max_steps=1", "train.precision=auto", env=os.environ | variables
    )
    assert "train.precision=bf16, from the options or config file" in process.stderr
    assert RunDirectory(tmp_path).read_result().world_size == 1


@pytest.mark.slow
def test_accelerates_default_config_with_two_processes_is_not_ignored(tiny_config_path, tmp_path):
    (tmp_path / "accelerate").mkdir()
    (tmp_path / "accelerate/default_config.yaml").write_text(
        "compute_environment: LOCAL_MACHINE\ndistributed_type: MULTI_CPU\nnum_processes: 2\n"
    )
    command = "accelerate", "launch", ROOT / "qa_dist/train.py", "--config", tiny_config_path
    process = run_process(
        *command,
        "--out",
        tmp_path / "run",
        env=os.environ | {"HF_HOME": str(tmp_path)},
        expected_status=1,
    )
    assert "default_config.yaml asks for 2 processes" in process.stderr


@pytest.mark.parametrize(
    ("text", "expected"),
    [("N/A", [0]), ("2-4,7%4", [2, 3, 4, 7]), ("1-7:3", [1, 4, 7]), ("0-1,12-...", [0, 1])],
)
def test_every_form_of_array_indices_is_parsed(text, expected):
    assert queue._parse_array_indices(text) == expected
