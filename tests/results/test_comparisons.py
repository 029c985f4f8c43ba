"""A verdict is about experiments that happened, and selection cannot buy one."""

import json
import random

import pytest

import qa_dist
from qa_dist.config.settings import build_config, read_preset
from qa_dist.runs import schedule
from tests.helpers import (
    build_spec,
    get_cli_error,
    invoke_cli,
    list_runs,
    read_csv_rows,
    write_files,
    write_grid,
)

WORDS = "red", "green", "blue", "black"


def write_unlearnable_questions(path, count, seed):
    """Write questions whose answer is a random word of their passage, and return the answers."""
    rng = random.Random(seed)
    rows = []
    for index in range(count):
        context = " ".join([*rng.sample(WORDS, len(WORDS)), str(seed * 1000 + index)])
        answer = rng.choice(WORDS)
        rows.append(
            {"id": f"{seed}-{index}", "context": context, "question": "?", "answer": answer}
        )
    path.write_text(json.dumps(rows))
    return {row["id"]: row["answer"] for row in rows}


@pytest.mark.slow
def test_more_evaluations_do_not_confirm_a_claim(project, run_sweep):
    write_unlearnable_questions(project / "train.json", 120, seed=1)
    write_unlearnable_questions(project / "dev.json", 100, seed=2)
    text = """
data.vectors: null
model: {max_span: 1, characters: false, modeling_layers: 0, head: mlp, highway_layers: 0}
train: {epochs: 1, batch_size: 3, optimizer: adam, lr: 0.03, ema: 0, log_every: 50, trackers: []}
seeds: [1, 2, 3, 4, 5, 6, 7, 8]
variants: {often: {train.eval_every: 3}, once: {train.eval_every: null}}
claims: [{better: often, than: once}]
"""
    write_grid(project, "tiny.yaml", text)
    run_sweep()
    assert read_csv_rows(project / "sweep/claims.csv")[0]["verdict"] == "undecided"
    rows = {row["name"]: row for row in read_csv_rows(project / "sweep/leaderboard.csv")}
    assert float(rows["often"]["f1"]) > float(rows["often"]["f1_cross_fit"]) + 2
    assert rows["once"]["f1"] == rows["once"]["f1_cross_fit"]

    for run in list_runs(project / "sweep"):  # as an earlier release stored them
        result = json.loads((run / "result.json").read_text())
        del result["f1_cross_fit"]
        (run / "result.json").write_text(json.dumps(result))
    run_sweep()
    [claim] = read_csv_rows(project / "sweep/claims.csv")
    assert float(claim["difference"]) > 2
    assert claim["verdict"] == "undecided"


def test_a_claim_that_fails_on_a_test_set_is_reported_first(project, run_sweep, capsys):
    dev = write_unlearnable_questions(project / "dev.json", 40, seed=1)
    news = write_unlearnable_questions(project / "news.json", 40, seed=2)
    wrong = dict.fromkeys(dev | news, "none")
    systems = {"overfit": wrong | dev, "strong": dev | news, "weak": wrong}
    write_files(project, {f"{name}.json": json.dumps(systems[name]) for name in systems})
    grid = {
        "base": "tiny.yaml",
        "train.epochs": 0,
        "data.evals.news": "news.json",
        "predictions": {name: dict.fromkeys(["dev", "news"], f"{name}.json") for name in systems},
        "claims": [{"better": name, "than": "weak"} for name in ("strong", "overfit")],
    }
    (project / "grid.yaml").write_text(json.dumps(grid))
    run_sweep()
    claims = read_csv_rows(project / "sweep/claims.csv")
    assert [(row["verdict"], row["news_verdict"], row["news_difference"]) for row in claims] == [
        ("confirmed", "confirmed", "100.0000"),
        ("confirmed", "equivalent", "0.0000"),
    ]
    output = invoke_cli(capsys, "leaderboard", "sweep").out
    assert output.split("The claim that ")[1].startswith(
        "overfit is better than weak is not confirmed on news"
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("axes: {model.char_size: [4, 8]}", "axis model.char_size changes no run"),
        ("axes: {train.zero_stage: [1, 2]}", "axis train.zero_stage changes no run"),
        ("axes: {model.verifier: [true, false]}", "axis model.verifier changes no run"),
        ("axes: {data.max_questions: [5000, 9000]}", "axis data.max_questions changes no run"),
        ("train.epochs: 0\naxes: {train.lr: [0.1, 0.2]}", "axis train.lr changes no run"),
        ("tune: {space: {train.lr: [0.1, 0.2], model.char_size: [4, 8]}}", "tune: model.char_size"),
        (
            "variants: {a: {}, b: {model.char_size: 4}}\nclaims: [{better: a, than: b}]",
            "differ in no setting that changes a run",
        ),
        ("train: {warmup_steps: 100, max_steps: 50}", "would never reach train.lr"),
    ],
)
def test_an_experiment_that_would_not_happen_is_refused(project, capsys, text, cause):
    grid = write_grid(project, "demo", text)
    assert cause in get_cli_error(capsys, "sweep", "--grid", grid, "--dry-run")


def test_rows_that_share_runs_say_so_and_are_not_compared(project, run_sweep, capsys):
    text = "seeds: [1, 2]\ntrain.max_steps: 1\nvariants: {first: {}, second: {}}"
    write_grid(project, "tiny.yaml", text)
    run_sweep()
    rows = read_csv_rows(project / "sweep/leaderboard.csv")
    assert [(row["verdict"], row["p_value"]) for row in rows] == [("best", "")] * 2
    assert "same runs as first" in invoke_cli(capsys, "leaderboard", "sweep").out
    assert "share their runs" in get_cli_error(capsys, "compare", "sweep", "first", "second")


def test_a_short_run_of_a_preset_reaches_its_learning_rate(project, run_sweep):
    text = "data: {train: train.json, dev: dev.json, vectors: null}\nmodel.hidden_size: 4"
    write_grid(project, "fast", f"{text}\ntrain.log_every: 1")
    run_sweep()
    [run] = list_runs(project / "sweep")
    assert max(line.lr or 0 for line in run.read_metrics()) == run.read_config().train.lr


@pytest.mark.parametrize(("preset", "expected"), [("fast", 200), ("transformer", 100)])
def test_a_full_size_run_keeps_its_warmup(preset, expected):
    config = build_config(read_preset(preset) | {"train.epochs": 20})
    assert schedule.resolve_warmup(config, build_spec("demo").data).train.warmup_steps == expected


def test_no_seeds_follow_trials_that_all_diverged(project, run_sweep, capsys):
    write_grid(project, "tiny.yaml", "tune: {space: {train.lr: [1e30, 1e31]}}")
    run_sweep()
    run_sweep()
    assert [row["status"] for row in read_csv_rows(project / "sweep/tuning.csv")] == [
        "diverged"
    ] * 2
    assert len(list_runs(project / "sweep")) == 2
    assert "every trial diverged" in invoke_cli(capsys, "leaderboard", "sweep").out


def test_trials_stay_distinct_and_within_a_narrow_range(project, run_sweep):
    write_grid(
        project, "tiny.yaml", "tune: {trials: 8, space: {train.ema: {log: [0.999, 0.9999]}}}"
    )
    assert "8 runs" in run_sweep("--dry-run", "cluster.gpus_per_node=0")


def test_samples_of_an_outside_system_count_as_its_seeds(project, run_sweep):
    answers = write_unlearnable_questions(project / "dev.json", 200, seed=1)
    for index, correct_count in enumerate((200, 120, 40)):
        sample = dict.fromkeys(answers, "none") | dict(list(answers.items())[:correct_count])
        (project / f"llm-{index}.json").write_text(json.dumps(sample))
    text = """
seeds: [1, 2, 3]
train.epochs: 0
predictions: {lucky: llm-0.json, llm: [llm-0.json, llm-1.json, llm-2.json]}
claims: [{better: lucky, than: tiny}, {better: llm, than: tiny}]
"""
    write_grid(project, "tiny.yaml", text)
    run_sweep()
    assert len(list_runs(project / "sweep")) == 1
    row = read_csv_rows(project / "sweep/leaderboard.csv")[1]
    assert [row[key] for key in ("name", "f1", "f1_std", "seeds")] == [
        "llm",
        "60.0000",
        "40.0000",
        "3",
    ]
    claims = read_csv_rows(project / "sweep/claims.csv")
    assert [claim["verdict"] for claim in claims] == ["confirmed", "undecided"]
    table = qa_dist.read_answers("sweep")
    assert table[table.name == "llm"].groupby("seed").f1.mean().to_dict() == {1: 100, 2: 60, 3: 20}


def test_an_axis_that_matters_at_the_tuned_values_is_accepted(project, run_sweep):
    text = (
        "axes: {model.reattention: [true, false]}\ntune: {space: {model.modeling_layers: [2, 3]}}"
    )
    write_grid(project, "tiny.yaml", text)
    assert "4 runs" in run_sweep("--dry-run", "cluster.gpus_per_node=0")


def test_the_table_of_answers_has_the_passage_and_the_files_further_fields(project, run_sweep):
    rows = ["Ada lives in Oslo.,Where?,Oslo,places,7", "Bo keeps bees.,What?,bees,pets,8"]
    (project / "own.csv").write_text("\n".join(["context,question,answer,topic,seed", *rows]))
    write_grid(project, "tiny.yaml", "seeds: [1]\ndata.dev: own.csv\ntrain.max_steps: 1")
    run_sweep()
    (project / "own.csv").unlink()
    table = qa_dist.read_answers("sweep")
    assert table[["seed", "context", "topic", "data.seed"]].to_numpy().tolist() == [
        [1, "Ada lives in Oslo.", "places", "7"],
        [1, "Bo keeps bees.", "pets", "8"],
    ]
