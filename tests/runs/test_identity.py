"""What a run's id depends on, and what makes a result stale."""

import json
import shutil
import sys

import pytest
import torch

from qa_dist.config import code
from qa_dist.config.settings import PACKAGE
from qa_dist.config.site import Site
from qa_dist.data.encoding.tokens import TOKENIZERS
from qa_dist.runs.format_1 import SpecResolver, build_format_1_spec
from qa_dist.runs.identity import compute_identity
from qa_dist.training.steps.data_parallel import DataParallelStep
from tests.helpers import build_spec, clear_code_caches, run_process, write_files

PLUGIN = '''
from qa_dist.model.attention import Dot

class Mine(Dot):
    """A docstring."""
    def scores(self, c, q):
        return c @ q.mT  # a comment
'''


def get_run_id(config_path, *overrides):
    return build_spec(config_path, *overrides).identity.id


def test_the_ids_of_released_runs_do_not_change():
    spec = build_spec("demo")
    assert spec.identity.id == "ce580abb64"
    assert build_format_1_spec(spec.config, spec.data, Site()).identity.id == "88b9a4d61f"


def test_run_id_depends_only_on_settings_that_affect_the_result(tiny_config_path):
    original = get_run_id(tiny_config_path)
    assert (
        get_run_id(tiny_config_path, "train.lr=5e-1", "cluster.nodes=4", "train.log_every=1")
        == original
    )
    assert get_run_id(tiny_config_path, "train.zero_stage=1") == original
    assert get_run_id(tiny_config_path, "train.lr=0.4") != original
    assert get_run_id(tiny_config_path, "model.residual=true") != original
    spec = build_spec(tiny_config_path)
    assert compute_identity(spec.config, spec.data, ["cluster.nodes"]).id != original


@pytest.mark.parametrize(
    ("setting", "when_inert", "when_effective"),
    [
        ("model.char_size=5", "model.characters=false", "model.characters=true"),
        ("model.char_widths=[2,3]", "model.characters=false", "model.characters=true"),
        ("model.coattention_size=3", "model.attention=bidaf", "model.attention=dual"),
        ("model.coattention_size=3", "model.attention=quadratic", "model.attention=coattention"),
        ("model.question_to_context=max", "model.attention=coattention", "model.attention=dual"),
        ("model.question_to_context=max", "model.attention=dot", "model.attention=bidaf"),
        ("model.dropout_on=inputs", "model.dropout=0", "model.dropout=0.1"),
        ("model.residual=true", "model.modeling_layers=0", "model.modeling_layers=1"),
        ("model.reattention=true", "model.modeling_layers=1", "model.modeling_layers=2"),
    ],
)
def test_a_setting_changes_the_id_exactly_when_it_changes_the_weights(
    tiny_config_path, setting, when_inert, when_effective
):
    def train_one_step(*overrides):
        step = DataParallelStep(
            build_spec(tiny_config_path, *overrides), torch.device("cpu"), "fp32"
        )
        step.run(0)
        return step.weights

    for context, is_inert in ((when_inert, True), (when_effective, False)):
        assert (
            get_run_id(tiny_config_path, context) == get_run_id(tiny_config_path, context, setting)
        ) == is_inert
        assert torch.equal(train_one_step(context), train_one_step(context, setting)) == is_inert


def test_run_id_depends_on_questions_not_on_formatting_or_tokenization(
    tiny_config_path, tmp_path, monkeypatch
):
    def build_spec_with_dev(name, questions, **json_options):
        (tmp_path / name).write_text(json.dumps(questions, **json_options))
        return build_spec(tiny_config_path, f"data.dev={tmp_path / name}")

    questions = json.loads(tiny_config_path.with_name("dev.json").read_text())
    original = build_spec(tiny_config_path)
    monkeypatch.setitem(TOKENIZERS, "words", TOKENIZERS["characters"])
    retokenized = build_spec_with_dev("indented.json", questions, indent=2)
    assert retokenized.data["dev"].content != original.data["dev"].content
    assert retokenized.identity == original.identity

    entries = [entry for part in questions["data"][0]["paragraphs"] for entry in part["qas"]]
    next(entry for entry in entries if entry["answers"])["answers"][0]["answer_start"] += 1
    assert build_spec_with_dev("moved.json", questions).identity.id != original.identity.id


def test_run_id_depends_on_plugin_logic_not_on_comments(tiny_config_path, tmp_path, monkeypatch):
    def get_plugin_id(source, *overrides):
        (tmp_path / "mine.py").write_text(source)
        clear_code_caches()
        return get_run_id(tiny_config_path, "model.attention=mine:Mine", *overrides)

    monkeypatch.chdir(tmp_path)
    original = get_plugin_id(PLUGIN)
    assert (
        get_plugin_id(PLUGIN.replace("A docstring", "Other").replace("a comment", "")) == original
    )
    assert get_plugin_id(PLUGIN.replace("q.mT", "q.mT / 2")) != original
    assert get_plugin_id(PLUGIN, "model.coattention_size=3") != original  # it may read any setting


def test_a_model_with_runs_under_scheme_1_keeps_one_configuration(tiny_config_path):
    def resolve_identity(stored, *overrides):
        spec = build_spec(tiny_config_path, *overrides)
        return SpecResolver(stored, Site()).resolve_spec(spec.config, spec.data).identity

    spec = build_spec(tiny_config_path, "train.seed=1")
    scheme_1 = build_format_1_spec(spec.config, spec.data, Site()).identity
    copied = build_spec(tiny_config_path, "train.seed=3").identity
    identities = [resolve_identity([scheme_1, copied], f"train.seed={seed}") for seed in (1, 2, 3)]
    assert (identities[0].id, identities[2].id) == (scheme_1.id, copied.id)
    assert {identity.configuration_hash for identity in identities} == {scheme_1.configuration_hash}
    assert resolve_identity([scheme_1], "model.cell=gru").id_scheme == 2
    assert resolve_identity([scheme_1], "data.scoring=mlqa-en").id_scheme == 2


@pytest.mark.slow
def test_only_an_edit_to_the_logic_of_training_code_makes_results_stale(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "qa_dist", ignore=shutil.ignore_patterns("__pycache__"))

    def append_and_hash(file, text):
        with (tmp_path / "qa_dist" / file).open("a") as source:
            source.write(text)
        script = "from qa_dist.config.code import *; print(hash_training_code())"
        return run_process(sys.executable, "-c", script, cwd=tmp_path).stdout.strip()

    original = code.hash_training_code()
    append_and_hash("report/page.py", "EDITED = True\n")
    append_and_hash("model/network.py", "# edited\n")
    for file, message in (
        ("model_checks.py", "the loss is not finite"),
        ("training/trainer.py", "lower train.lr"),
    ):
        path = tmp_path / "qa_dist" / file
        assert message in path.read_text()
        path.write_text(path.read_text().replace(message, "reworded"))
    assert append_and_hash("model_checks.py", "EDITED = True\n") == original
    files = "model/network.py", "runs/scored_answers.py", "runs/evaluations.py"
    hashes = {append_and_hash(file, "EDITED = True\n") for file in files}
    assert len(hashes - {original}) == len(files)


def test_every_module_that_is_listed_as_neutral_exists():
    for package, modules in code._NEUTRAL_MODULES.items():
        assert all((PACKAGE / package / f"{name}.py").is_file() for name in modules.split())


@pytest.mark.parametrize(
    ("module", "expression", "resource"),
    [
        ("mine/__init__.py", "with_name('params.json')", "mine/params.json"),
        ("mine/__init__.py", "parent.glob('*.json')", "mine/params.json"),
        ("mine/__init__.py", "parent / 'tables'", "mine/tables/a.txt"),
        ("mine.py", "with_name('params.json')", "params.json"),
        ("mine/__init__.py", "cwd() / 'params.json'", "params.json"),
    ],
)
def test_run_id_depends_on_the_files_that_a_plugin_names(project, module, expression, resource):
    def get_id_after_writing(files):
        write_files(project, files)
        clear_code_caches()
        return get_run_id("tiny.yaml", "model.attention=mine:Mine")

    source = f"import pathlib\nPARAMETERS = pathlib.Path(__file__).{expression}\n{PLUGIN}"
    original = get_id_after_writing({module: source, resource: "1"})
    assert get_id_after_writing({module.replace(".py", ".md"): "notes"}) == original
    assert get_id_after_writing({resource: "2"}) != original
