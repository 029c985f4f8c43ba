"""Small inputs in tests/cases, each of which stands for a fault met on a public data set."""

import json
import shutil

import numpy as np
import pytest

import qa_dist
from qa_dist.planning.grid import expand_grid
from tests.helpers import ROOT, build_spec, get_cli_error, invoke_cli, train_model

PREPARE = "prepare", "--config", "tiny.yaml"


@pytest.fixture(autouse=True)
def enter_cases_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/cases", tmp_path / "cases"))


@pytest.mark.parametrize(
    ("arguments", "exact", "f1", "scoring"),
    [
        ("01-korean.json 01-korean.pred.json", 0, 80.8225, "korquad"),
        ("02-chinese.json 02-chinese.pred.json", 50, 94.4444, "mlqa-zh"),
        ("02-chinese.json 02-chinese.pred.json --scoring squad", 0, 0, None),
        ("02-german.json 02-german.pred.json --scoring mlqa-de", 100, 100, "mlqa-de"),
        ("05-zipped.parquet.zip good.pred.json", 100, 100, None),
        ("09-part-*.jsonl good.pred.json", 100, 100, None),
        ("12-lone-paragraph.json good.pred.json", 100, 100, None),
        ("12-repeated-record.jsonl good.pred.json", 100, 100, None),
        ("13-mrqa.jsonl.gz good.pred.json", 100, 100, None),
        ("13-context-qas.json good.pred.json", 100, 100, None),
        ("13-flattened.jsonl good.pred.json", 100, 100, None),
        ("13-table.csv good.pred.json", 100, 100, None),
        ("good.jsonl 13-hf-list.pred.json", 100, 100, None),
        ("14-saved good.pred.json", 100, 100, None),
        ("14-saved/data-00000-of-00001.arrow good.pred.json", 100, 100, None),
        ("16-addsent.json 16-addsent.pred.json", 66.6667, 66.6667, None),
        ("28-kanji-answers.jsonl 28-kanji-answers.pred.json", 0, 76.8308, "characters"),
        ("29-japanese.jsonl 29-japanese.pred.json --scoring jsquad", 0, 87.3016, "jsquad"),
        ("29-chinese.jsonl 29-chinese.pred.json --scoring cmrc", 0, 58.3333, "cmrc"),
        ("33-decimal-answer.jsonl 33-decimal-answer.pred.json", 100, 100, None),
        ("35-sentinel.jsonl 35-sentinel.pred.json", 100, 100, None),
    ],
)
def test_evaluate_gives_the_official_score(capsys, arguments, exact, f1, scoring):
    scores = json.loads(invoke_cli(capsys, "evaluate", *arguments.split()).out)
    assert (scores["exact"], scores["f1"]) == pytest.approx((exact, f1), abs=1e-4)
    assert scores.get("scoring") == scoring


@pytest.mark.parametrize("name", ["train.parquet", "train.jsonl.gz"])
def test_a_link_to_a_file_without_an_extension_is_read(capsys, tmp_path, name):
    (tmp_path / name).symlink_to(shutil.copy(f"05-{name}", tmp_path / "blob"))
    assert '"exact": 100' in invoke_cli(capsys, "evaluate", tmp_path / name, "good.pred.json").out
    run = train_model(
        "tiny.yaml", tmp_path / "run", f"data.train={tmp_path / name}", "train.epochs=1"
    )
    assert build_spec(run / "config.yaml").identity.id == run.read_manifest().id


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("train=04-blank-answers.json", "2 of 4 questions; left out 2 with a blank or missing"),
        ("train=07-thai-mostly-dropped.jsonl", "4 of 4 questions; 7 windows"),
        ("train=09-part-*.jsonl", "4 of 4"),
        ("train=[09-part-0.jsonl, 09-part-1.jsonl]", "4 of 4"),
        ("train=10-far-offset.jsonl", "6 of 6"),
        ("train=11-whitespace.jsonl", "6 of 6"),
        ("train=12-no-ids.jsonl", "4 of 4"),
        ("train=12-repeated-record.jsonl", "4 of 4 questions; skipped 1 repeated"),
        ("train=13-mrqa.jsonl.gz", "4 of 4"),
        ("train=15-too-long.jsonl", "5 of 5"),
        ("train=32-one-paragraph-object.json", "2 of 2"),
        ("train=34-text-column.csv", "2 of 2"),
        ("train=35-sentinel.jsonl", "2 of 2 questions; 1 are unanswerable"),
        ("test=03-hidden-answers.jsonl", "predictions and no score"),
    ],
)
def test_prepare_says_what_it_trains_on(capsys, setting, expected):
    assert expected in invoke_cli(capsys, *PREPARE, f"data.{setting}").out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("evaluate", "03-hidden-answers.jsonl", "03-abstain.pred.json"), "no question has an ans"),
        ((*PREPARE, "data.dev=03-hidden-answers.jsonl"), "no question has an answer"),
        ((*PREPARE, "data.train=03-hidden-answers.jsonl"), "no question has an answer"),
        (
            (*PREPARE, "data.train=09-part-0.jsonl", "data.train=09-part-1.jsonl"),
            "'data.train=09-part-*.jsonl'",
        ),
        (("evaluate", "30-several-spans.jsonl", "30-both-spans.pred.json"), "several spans"),
        (("evaluate", "12-no-ids.jsonl", "good.pred.json"), "'id' is missing"),
        (
            ("evaluate", "13-label-studio.json", "good.pred.json"),
            "found the keys 'id', 'data', 'annotations', and expected 'context'",
        ),
        ((*PREPARE, "data.vectors=14-fasttext.bin"), "binary vectors: use the .vec file"),
        ((*PREPARE, "data.vectors=14-word2vec.bin"), "binary vectors: use the .vec file"),
        (("prepare", "--config", "17-empty.yaml"), "the file is empty"),
        (("prepare", "--config", "17-set-twice.yaml"), "'train.epochs' repeats"),
        ((*PREPARE, "data.dev=18-dev-answers-absent.jsonl"), "2 of 2 answers are not in their"),
        ((*PREPARE, "data.train=18-dev-answers-absent.jsonl"), "2 of 2 answers are not in their"),
        (("evaluate", "good.jsonl", "good.pred.json", "--scoring", "zh"), "'mlqa-zh'"),
    ],
)
def test_error_names_the_cause(capsys, arguments, cause):
    assert cause in get_cli_error(capsys, *arguments)


@pytest.mark.parametrize(
    "file",
    [
        "01-korean.json",
        "06-long-answer.jsonl",
        "07-thai-mostly-dropped.jsonl",
        "08-utf16-offset.jsonl",
    ],
)
def test_a_model_that_memorizes_its_labels_scores_100(tmp_path, file):
    run = train_model("tiny.yaml", tmp_path / "run", f"data.train={file}", f"data.dev={file}")
    assert run.read_result().em == 100


def test_a_korean_model_tokenizes_new_text_as_it_was_trained(tmp_path):
    data = "data.train=01-korean.json", "data.dev=01-korean.json", "data.vectors=null"
    run = train_model("tiny.yaml", tmp_path / "run", *data)
    assert run.read_result().scoring == "korquad"
    context = run.read_spec().data["dev"].open_corpus().get_passage_text(0)
    answer = qa_dist.load(run.path).answer(context=context, question="민수는 어디에서 태어났나?")
    assert answer.text == "부산"


def test_an_offset_in_utf_16_units_is_converted():
    corpus = build_spec("tiny.yaml", "data.train=08-utf16-offset.jsonl").data["train"].open_corpus()
    assert corpus.offsets[0][2 * corpus.answers[0, 0]] == 12


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("31-crlf-near.jsonl", [(261, 266)]),
        ("31-crlf-far.jsonl", [(1482, 1487), (1464, 1469)]),
        ("36-tokenized-answers.jsonl", [(11, 22), (11, 23)]),
    ],
)
def test_labels_are_at_the_annotated_offsets(file, expected):
    corpus = build_spec("tiny.yaml", f"data.train={file}").data["train"].open_corpus()
    spans = corpus.get_character_spans(np.arange(len(corpus)), *corpus.answers.T)
    assert list(map(tuple, spans)) == expected


def test_a_test_set_with_hidden_answers_gets_predictions_and_no_score(tmp_path):
    run = train_model("tiny.yaml", tmp_path / "run", "data.test=03-hidden-answers.jsonl")
    assert run.read_result().test_f1 is None
    assert json.loads((run / "test-predictions.json").read_text()).keys() == {"d1", "d2"}


def test_blank_answers_neither_teach_abstaining_nor_count_in_scores(tmp_path):
    data = "data.train=04-blank-answers.json", "data.dev=04-blank-answers.json"
    run = train_model("tiny.yaml", tmp_path / "run", *data)
    assert not qa_dist.load(run.path).model.can_abstain
    assert (run.read_result().em, run.read_result().unanswerable_em) == (100, None)
    assert len(json.loads((run / "predictions.json").read_text())) == 4


def test_yaml_merge_keys_are_merged():
    deep = expand_grid("17-merge-key.yaml", {}, {}).points[1].config.model
    assert (deep.hidden_size, deep.modeling_layers) == (16, 2)
