import json
import os
import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import qa_dist
from qa_dist.config.schema import TrainConfig
from qa_dist.errors import InputError, RunError
from qa_dist.runs.run_directory import RunDirectory
from tests import helpers
from tests.helpers import assert_same_run, get_cli_error, invoke_cli, read_metrics, train_model


@pytest.fixture(scope="module")
def uninterrupted_run(tiny_config_path, tmp_path_factory):
    return train_model(tiny_config_path, tmp_path_factory.mktemp("runs") / "uninterrupted")


def test_the_demo_model_learns(tmp_path):
    run = train_model("demo", tmp_path, "model.attention=bidaf", "train.max_steps=60")
    assert run.read_result().f1 > 60


@pytest.mark.parametrize("preset", ["bigru", "bidaf", "bidaf-char", "coattention", "dual", "fast"])
def test_every_preset_trains(preset, tiny_config_path, tmp_path):
    files = [
        f"data.{path.stem}={path}"
        for path in tiny_config_path.parent.iterdir()
        if path != tiny_config_path
    ]
    run = train_model(
        preset,
        tmp_path,
        *files,
        "model.hidden_size=8",
        "train.epochs=6",
        "train.warmup_steps=0",
        "train.log_every=2",
    )
    losses = [line["loss"] for line in read_metrics(run) if "loss" in line]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    "settings",
    [
        ["train.precision=fp16"],
        ["train.precision=int16", "model.hidden_size=96"],
        ["train.precision=bf16", "train.optimizer=adam", "train.lr=0.01", "train.schedule=cosine"],
    ],
)
def test_a_run_interrupted_twice_equals_an_uninterrupted_one(
    tiny_config_path, tmp_path, monkeypatch, settings
):
    monkeypatch.setattr("qa_dist.training.steps.optimizers.LOSS_SCALE_GROWTH_INTERVAL", 3)
    run = train_model(
        tiny_config_path, tmp_path / "interrupted", *settings, stop_after=6
    )  # inside an evaluation
    assert (run.get_saved_step(), run.is_finished) == (6, False)
    resumed_from = train_model(tiny_config_path, run.path, *settings, stop_after=7).get_saved_step()
    assert 8 < resumed_from < 16  # in the second epoch
    result = train_model(tiny_config_path, run.path, *settings).read_result()
    assert (result.restarts, result.resumed_from_step) == (2, resumed_from)
    reference_run = train_model(tiny_config_path, tmp_path / "uninterrupted", *settings)
    assert_same_run(run, reference_run)
    if result.precision == "fp16":
        scalers = [
            torch.load(directory.list_checkpoints()[0] / "optimizer.pt")["scaler"]
            for directory in (run, reference_run)
        ]
        assert scalers[0] == scalers[1] != {}


def test_more_epochs_resume_a_finished_run_exactly(tiny_config_path, tmp_path, uninterrupted_run):
    train_model(tiny_config_path, tmp_path / "short", "train.epochs=1")
    longer = train_model(tiny_config_path, tmp_path / "long", predecessors=["short"])
    assert longer.read_result().resumed_from_step == 8
    assert_same_run(longer, uninterrupted_run)


def test_shorter_run_resumes_from_the_last_checkpoint_within_its_length(tiny_config_path, tmp_path):
    settings = "train.checkpoint_minutes=0", "train.eval_every=null"
    stopped = train_model(tiny_config_path, tmp_path / "stopped", *settings, stop_after=4)
    assert [directory.name[-1] for directory in stopped.list_checkpoints()] == ["5", "4"]
    for max_steps, expected_step in {7: 5, 4: 4, 3: 0}.items():
        overrides = *settings, f"train.max_steps={max_steps}"
        shorter_run = train_model(
            tiny_config_path,
            tmp_path / f"shorter-{max_steps}",
            *overrides,
            predecessors=["stopped"],
        )
        assert shorter_run.read_result().resumed_from_step == expected_step
        assert_same_run(
            shorter_run,
            train_model(tiny_config_path, tmp_path / f"uninterrupted-{max_steps}", *overrides),
        )


def test_corrupt_newest_checkpoint_falls_back_to_the_previous_one(
    tiny_config_path, tmp_path, uninterrupted_run, capsys
):
    run = train_model(tiny_config_path, tmp_path, "train.checkpoint_minutes=0", stop_after=3)
    newest, older = run.list_checkpoints()
    corrupt_bytes = bytearray((newest / "optimizer.pt").read_bytes())
    corrupt_bytes[len(corrupt_bytes) // 2] ^= 1
    (newest / "optimizer.pt").write_bytes(corrupt_bytes)
    (
        newest.parent / ".step-000000005.0123abcd-1-0123abcd.tmp"
    ).mkdir()  # left by a kill during a save
    assert train_model(tiny_config_path, tmp_path).read_result().resumed_from_step == int(
        older.name[5:]
    )
    assert "is damaged" in capsys.readouterr().err
    assert_same_run(run, uninterrupted_run)
    assert len(list((run / "checkpoints").iterdir())) == 1


def test_accumulation_keeps_the_global_batch(tiny_config_path, tmp_path):
    expected_result = train_model(tiny_config_path, tmp_path / "1", "model.dropout=0").read_result()
    accumulated_result = train_model(
        tiny_config_path, tmp_path / "3", "model.dropout=0", "train.accumulation=3"
    ).read_result()
    assert accumulated_result.final_loss == pytest.approx(expected_result.final_loss, abs=1e-5)
    assert accumulated_result.id == expected_result.id


def train_and_load_weights(config_path, directory, step_count, *overrides):
    """Return the trained weights and their moving average after `step_count` steps."""
    run = train_model(
        config_path, directory / str(step_count), f"train.max_steps={step_count}", *overrides
    )
    checkpoint = run.list_checkpoints()[0]
    weights = torch.load(checkpoint / "optimizer.pt")["weights"]
    return weights, torch.load(checkpoint / "state.pt")["averaged"]


def test_moving_average_decay_warms_up(tiny_config_path, tmp_path):
    _, averaged_1 = train_and_load_weights(tiny_config_path, tmp_path, 1)
    weights_2, averaged_2 = train_and_load_weights(tiny_config_path, tmp_path, 2)
    # The update must exceed the tolerance of assert_close, or any decay would pass.
    assert max((weights_2[name] - averaged_1[name]).abs().max() for name in weights_2) > 5e-4
    for name in weights_2:
        expected = 2 / 11 * averaged_1[name] + 9 / 11 * weights_2[name]
        torch.testing.assert_close(averaged_2[name], expected)


def test_update_is_clipped(tiny_config_path, tmp_path):
    weights_1, _ = train_and_load_weights(tiny_config_path, tmp_path, 1, "train.clip=1e-5")
    weights_2, _ = train_and_load_weights(tiny_config_path, tmp_path, 2, "train.clip=1e-5")
    update = torch.cat([(weights_2[name] - weights_1[name]).flatten() for name in weights_1])
    # For gradients this small, Adadelta's update equals SGD's.
    assert update.norm() == pytest.approx(TrainConfig().lr * 1e-5, rel=0.2)


def test_schedules_warm_up_and_decay(tiny_config_path, tmp_path):
    settings = (
        "train.schedule=linear",
        "train.warmup_steps=2",
        "train.max_steps=6",
        "train.log_every=1",
    )
    rates = [
        line["lr"]
        for line in read_metrics(train_model(tiny_config_path, tmp_path, *settings))
        if "lr" in line
    ]
    assert rates == [0.25, 0.5, 0.5, 0.375, 0.25, 0.125]


def test_early_stopping_keeps_the_best_and_scores_test_with_it(tiny_config_path, tmp_path):
    test_override = f"data.test={tiny_config_path.with_name('dev.json')}"
    run = train_model(
        tiny_config_path, tmp_path, "train.epochs=99", "train.patience=2", test_override
    )
    scores = [line["dev_f1"] for line in read_metrics(run) if "dev_f1" in line]
    result = run.read_result()
    assert result.stopped_early
    assert result.f1 == result.test_f1 == max(scores) == scores[-3]


def test_non_finite_loss_fails_the_run(tiny_config_path, tmp_path):
    with pytest.raises(RunError, match="not finite"):
        train_model(tiny_config_path, tmp_path, "train.optimizer=adam", "train.lr=1e30")
    assert not RunDirectory(tmp_path).is_finished


def test_tensorboard_has_the_curves_samples_and_settings(uninterrupted_run):
    events = EventAccumulator(str(uninterrupted_run.path)).Reload()
    expected_tags = {
        "train/loss",
        "train/examples_per_second",
        "dev/nll",
        "dev/em",
        "dev/f1",
        "dev/avna",
    }
    assert expected_tags <= set(events.Tags()["scalars"])
    assert events.Tensors("dev/samples/text_summary")
    assert b"model.attention" in b"".join(events.PluginTagToContent("hparams").values())


def test_predict_and_evaluate_reproduce_the_run_result(
    uninterrupted_run, tiny_config_path, tmp_path, capsys
):
    dev, predictions_path = tiny_config_path.with_name("dev.json"), tmp_path / "p.json"
    invoke_cli(capsys, "predict", uninterrupted_run.path, "--data", dev, "--out", predictions_path)
    assert predictions_path.read_text() == (uninterrupted_run / "predictions.json").read_text()
    scores = json.loads(invoke_cli(capsys, "evaluate", dev, predictions_path).out)
    assert scores["f1"] == uninterrupted_run.read_result().f1
    probabilities = json.loads((tmp_path / "p.na_probs.json").read_text())
    assert {id_: probabilities[id_] > 0.5 for id_ in probabilities} == {
        id_: not text for id_, text in json.loads(predictions_path.read_text()).items()
    }
    assert "own file" in get_cli_error(
        capsys, "predict", uninterrupted_run.path, "--data", dev, "--out", dev
    )


def test_exported_model_is_self_contained(uninterrupted_run, tmp_path, capsys, monkeypatch):
    example = {"context": "Ada lives in Oslo.", "question": "Where does Ada live?"}
    expected = qa_dist.load(uninterrupted_run.path).answer(**example)
    invoke_cli(capsys, "export", uninterrupted_run.path, tmp_path / "model")
    assert "already exists" in get_cli_error(
        capsys, "export", uninterrupted_run.path, tmp_path / "model"
    )
    monkeypatch.setenv("QA_DIST_DATA", str(tmp_path / "empty"))
    assert qa_dist.load(tmp_path / "model").answer(**example) == expected
    assert not (tmp_path / "empty").exists()
    # With an empty cache, a run directory encodes the vectors file again.
    assert qa_dist.load(uninterrupted_run.path).answer(**example) == expected


def test_newer_format_is_rejected(uninterrupted_run, tmp_path):
    shutil.copytree(uninterrupted_run / "model", tmp_path / "model")
    file = tmp_path / "model" / "model.json"
    file.write_text(file.read_text().replace('"format": 2', '"format": 99'))
    with pytest.raises(InputError, match=r"format 99.*upgrade"):
        qa_dist.load(tmp_path)


def test_output_directory_with_other_content_is_rejected(
    uninterrupted_run, tiny_config_path, tmp_path, capsys
):
    command = "train", "--config", tiny_config_path, "--out"
    assert "train.seed=224" in get_cli_error(
        capsys, *command, uninterrupted_run.path, "train.seed=1"
    )
    assert "train.epochs=2" in get_cli_error(
        capsys, *command, uninterrupted_run.path, "train.epochs=1"
    )
    (tmp_path / "config.yaml").write_text("mine")
    assert "is not a run" in get_cli_error(capsys, *command, tmp_path)


@pytest.mark.slow
def test_accelerate_launch_repeats_a_run_from_its_config_and_continues_it(
    uninterrupted_run, tmp_path
):
    launch = "accelerate", "launch", helpers.ROOT / "qa_dist/train.py", "--out", tmp_path
    first = helpers.run_process(
        *launch, "--config", uninterrupted_run / "config.yaml", "train.epochs=1"
    )
    core_count = len(os.sched_getaffinity(0))
    assert f"({core_count} threads)" in first.stderr  # although the launcher sets OMP_NUM_THREADS=1
    helpers.run_cli("train", "--out", tmp_path, "--config", uninterrupted_run / "config.yaml")
    result = RunDirectory(tmp_path).read_result()
    assert (result.id, result.resumed_from_step) == (uninterrupted_run.read_result().id, 8)
    assert result.nll == pytest.approx(uninterrupted_run.read_result().nll, abs=1e-4)
