"""Plug-ins for every part of a model, and `check-model`."""

import os
import sys

import pytest

import qa_dist
from qa_dist.errors import InputError
from qa_dist.runs.run_directory import RunDirectory
from tests.helpers import (
    build_spec,
    clear_code_caches,
    get_cli_error,
    invoke_cli,
    list_runs,
    read_csv_rows,
    run_cli,
    run_process,
    train_model,
    write_grid,
)

PARTS = """
import torch
from torch import nn

from part_helpers import SCALE
from qa_dist.model.embedding import Embedding
from qa_dist.model.encoder import Encoder
from qa_dist.model.head import Head
from qa_dist.model.modeling import Modeling
from qa_dist.model.network import Network


class Vectors(Embedding):
    def __init__(self, config, vocabulary):
        super().__init__(config, vocabulary)
        self.width = vocabulary.vector_width

    def forward(self, batch):
        return batch.vectors[batch.passages], batch.vectors[batch.questions]


class Projection(Encoder):
    def __init__(self, config, input_width):
        super().__init__(config, input_width)
        self.linear = nn.Linear(input_width, self.width)

    def forward(self, x, lengths):
        return self.linear(x)


class Dense(Modeling):
    def __init__(self, config, input_width):
        super().__init__(config, input_width)
        self.width = config.options.get("size", 16)
        self.linear = nn.Linear(input_width, self.width)

    def forward(self, attended, passage, question):
        return self.adjust(SCALE * self.linear(attended).relu())

    def adjust(self, x):
        return x


class Scores(Head):
    def __init__(self, config, attended_width, modeled_width):
        super().__init__(config, attended_width, modeled_width)
        self.linear = nn.Linear(modeled_width, 2)

    def forward(self, attended, modeled, lengths):
        return self.linear(modeled)


class Whole(Network):
    def __init__(self, config, vocabulary):
        super().__init__(config, vocabulary)
        self.linear = nn.Linear(vocabulary.vector_width, 2)

    def compute_scores(self, batch):
        return self.linear(batch.vectors[batch.passages])


class WrongShape(Dense):
    def adjust(self, x):
        return x[..., 1:]


class ReadsPadding(Dense):
    def adjust(self, x):
        return x + nn.functional.pad(x[:, 1:], (0, 0, 0, 1))  # only its first position


class MixesExamples(Dense):
    def adjust(self, x):
        return x * x.mean(0)


class HasUnusedLayer(Dense):
    def __init__(self, config, input_width):
        super().__init__(config, input_width)
        self.forgotten = nn.Linear(2, 2)


class Overflows(Dense):
    def adjust(self, x):
        return x * 1e6 / 1e6


class HidesTensor(Dense):
    def __init__(self, config, input_width):
        super().__init__(config, input_width)
        self.weights = torch.randn(self.width)

    def adjust(self, x):
        return x * self.weights


class CannotLearn(Scores):
    def forward(self, attended, modeled, lengths):
        return self.linear(modeled).softmax(2)
"""
ALL_PARTS = (
    *("model.embedding=parts:Vectors", "model.encoder=parts:Projection"),
    *("model.modeling=parts:Dense", "model.head=parts:Scores"),
)
QUESTION = {"context": "Bo keeps bees. Ada lives in Oslo.", "question": "Where does Ada live?"}


@pytest.fixture(autouse=True)
def write_plugins(tmp_path, monkeypatch):
    (tmp_path / "parts.py").write_text(PARTS)
    (tmp_path / "part_helpers.py").write_text("SCALE = 1")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("QA_DIST_PLUGIN_PATH", "")
    for name in ("parts", "part_helpers"):
        sys.modules.pop(name, None)


def assert_dev_loss_falls(run):
    first, *_, last = run.read_metrics(only_evaluations=True)
    assert last.dev_nll < first.dev_nll


def edit_helper(directory, text):
    (directory / "part_helpers.py").write_text(text)
    clear_code_caches()


@pytest.mark.parametrize("settings", [ALL_PARTS, ["model.network=parts:Whole"]])
def test_plugins_train_and_an_edit_to_an_imported_module_is_detected(
    tiny_config_path, tmp_path, settings
):
    run = train_model(tiny_config_path, tmp_path / "run", *settings)
    assert_dev_loss_falls(run)
    edit_helper(tmp_path, "SCALE = 1  # a comment")
    assert build_spec(tiny_config_path, *settings).identity.id == run.read_manifest().id
    assert qa_dist.load(run.path).answer(**QUESTION).probability > 0
    edit_helper(tmp_path, "SCALE = 2")
    assert build_spec(tiny_config_path, *settings).identity.id != run.read_manifest().id
    with pytest.raises(InputError, match=r"part_helpers\.py has changed"):
        qa_dist.load(run.path)


def test_options_are_typed_and_count_in_the_id_only_with_a_plugin(tiny_config_path):
    def get_ids(*settings):
        values = "0", "false", "1e-3", "0.001"
        specs = [
            build_spec(tiny_config_path, *settings, f"model.options.x={each}") for each in values
        ]
        assert [spec.config.model.options["x"] for spec in specs] == [0, False, 0.001, 0.001]
        return {spec.identity.id for spec in specs}

    assert (len(get_ids()), len(get_ids(*ALL_PARTS))) == (1, 3)


def test_a_dry_run_refuses_a_class_that_does_not_exist(capsys):
    line = get_cli_error(capsys, "sweep", "--grid", "demo", "--dry-run", "model.head=parts:Score")
    assert "has no class 'Score'; did you mean 'Scores'?" in line


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "failure"),
    [
        ("model.modeling=parts:Dense", None),
        ("model.modeling=parts:WrongShape", "shapes: model.modeling gives shape"),
        ("model.modeling=parts:ReadsPadding", "padding"),
        ("model.modeling=parts:MixesExamples", "batch order"),
        (
            "model.modeling=parts:HasUnusedLayer",
            "unused parameters: no gradient reaches modeling.forg",
        ),
        ("model.modeling=parts:Overflows", "fp16"),
        ("model.modeling=parts:HidesTensor", "save and load"),
        ("model.head=parts:CannotLearn", "overfitting one batch"),
        ("model.options.sizes=3", "options: no plug-in reads model.options.sizes"),
    ],
)
def test_check_model_names_the_fault(capsys, setting, failure):
    arguments = "check-model", "--config", "demo", setting
    output = invoke_cli(capsys, *arguments, expected_status=int(bool(failure))).out
    failures = [line for line in output.splitlines() if line.startswith("FAILED")]
    assert [line.startswith(f"FAILED  {failure}") for line in failures] == [True] * bool(failure)


@pytest.mark.slow
def test_plugins_travel_with_their_modules_to_jobs_and_exports(tiny_config_path, tmp_path):
    text = (
        "axes: {model.options.size: [4, 8]}\nmodel.modeling: parts:Dense\ncluster.tasks_per_node: 2"
    )
    grid = write_grid(tmp_path, tiny_config_path, text)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    run_cli("sweep", "--grid", grid, "--out", tmp_path / "sweep", cwd=elsewhere)
    rows = read_csv_rows(tmp_path / "sweep/leaderboard.csv")
    assert {row["model.options.size"] for row in rows} == {"4", "8"}
    run = list_runs(tmp_path / "sweep")[0]
    assert run.read_result().world_size == 2

    run_cli("export", run.path, "exported", cwd=elsewhere)
    options = [f"--{key}={value}" for key, value in QUESTION.items()]
    environment = os.environ | {"PYTHONPATH": "exported/plugin"}
    answer = run_process("qa-dist", "predict", "exported", *options, cwd=elsewhere, env=environment)
    assert answer.stdout == run_process("qa-dist", "predict", run.path, *options).stdout


@pytest.mark.slow
def test_plugins_train_under_deepspeed(tiny_config_path, tmp_path):
    settings = *ALL_PARTS, "train.backend=deepspeed"
    run_cli("train", "--config", tiny_config_path, "--out", tmp_path / "run", *settings)
    assert_dev_loss_falls(RunDirectory(tmp_path / "run"))
