import hashlib
import http.server
import json
import threading
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qa_dist.config.site import Site
from qa_dist.data.encoding.corpus import encode_corpus
from qa_dist.data.encoding.tokens import TOKENIZERS
from qa_dist.data.examples.batch_plans import plan_epoch, plan_evaluation
from qa_dist.data.formats import sources, synthetic
from qa_dist.data.formats.layouts import GoldAnswer, Question
from qa_dist.data.shards import find_dataset
from qa_dist.data.store.cache import encode_questions
from qa_dist.errors import InputError
from qa_dist.scoring.metrics import SCORERS
from tests.helpers import build_spec, get_cli_error, invoke_cli


def get_gold_text(corpus, example):
    [span] = corpus.get_character_spans(np.array([example]), *corpus.answers[[example]].T)
    return corpus.get_span_text(example, *span)


@pytest.mark.parametrize("tokenizer", TOKENIZERS.values(), ids=TOKENIZERS)
@given(text=st.text(st.characters() | st.sampled_from(" \xa0a\u0301\x1c\ud83d")))
def test_tokens_are_slices_that_cover_all_non_whitespace(tokenizer, text):
    tokens, offsets = tokenizer.tokenize_with_offsets(text)
    assert tokens == tokenizer.tokenize(text)
    assert tokens == [text[a:b] for a, b in zip(offsets[::2], offsets[1::2], strict=True)]
    assert "".join("".join(tokens).split()) == "".join(text.split())


def test_tokenizer_splits_cjk_and_keeps_combining_marks():
    expected = ["北", "京", "is", "big", ",", "हिन्दी", "cafe\u0301"]
    assert TOKENIZERS["words"].tokenize("北京is big, हिन्दी cafe\u0301") == expected


@pytest.mark.parametrize(
    "prefix", ["   ", "''a'' ``b`` ", "a\xa0b\xa0", "🎉👩‍🔬 ", "e\u0301 ", "oak "]
)
@pytest.mark.parametrize("answer", ["oak", "the cafe\u0301", '"Old Oak"', "北京"])
def test_the_gold_span_maps_back_to_the_gold_text(prefix, answer):
    question = Question("1", f"{prefix}{answer}-lined", "?", [GoldAnswer(answer, len(prefix))])
    corpus = encode_corpus([question])
    assert get_gold_text(corpus, 0) == answer
    assert corpus.offsets[0][2 * corpus.answers[0, 0]] == len(prefix)
    assert corpus.counts["repaired"] == corpus.counts["widened"] == 0


@pytest.mark.parametrize(
    ("passage", "text", "start", "expected_start"),
    [
        ("an oak, an oak", " oak ", 10, 11),
        ("bus 15 at gate 5", "5", 7, 15),
        ("bus 15 at gate 5", "5", None, 15),
        ("bus 15 at gate 5", "5", 5, 4),
        ("ééééé a b a", "a", 11, 6),  # UTF-8 bytes
        ("an oak, an oak", "oak", None, None),
        ("an oak" + " x" * 200 + " an oak", "oak", 200, None),
    ],
)
def test_an_answer_is_located_only_where_it_is_evident(passage, text, start, expected_start):
    corpus = encode_corpus([Question("1", passage, "?", [GoldAnswer(text, start)])])
    first = corpus.answers[0, 0]
    assert (corpus.offsets[0][2 * first] if first >= 0 else None) == expected_start


@pytest.mark.parametrize(
    ("passage", "answer", "tokens", "scoring"),
    [
        ("She lives in Oslo.", "Oslo", "words", "squad"),
        ("他住在北京市。", "北京", "words", "mlqa-zh"),
        ("タワー333mです。", "タワー", "mixed", "characters"),
        ("그는 Oslo에서 부산으로 갔다.", "부산", "mixed", "korquad"),
        ("يعيش بالقاهرة الآن", "القاهرة", "mixed", "mlqa-ar"),
        ("הוא גר בירושלים", "ירושלים", "mixed", "squad"),
        ("Hän asuu Turussa.", "Turu", "characters", "squad"),
    ],
)
def test_labels_equal_the_gold_text_in_any_script(tmp_path, passage, answer, tokens, scoring):
    (file := tmp_path / "a.json").write_text(
        json.dumps({"context": passage, "question": "?", "answer": answer})
    )
    train = build_spec("demo", f"data.train={file}", "data.vectors=null").data["train"]
    assert (train.tokens, train.scoring) == (tokens, scoring)
    assert get_gold_text(train.open_corpus(), 0) == answer


def test_gold_token_spans_score_almost_perfectly_on_real_data(real_site):
    corpus = encode_questions(find_dataset("squad-1.1-dev", real_site)).open_corpus()
    scores = [
        SCORERS["squad"].score_answer(get_gold_text(corpus, i), corpus.get_record(i)[2])
        for i in range(len(corpus))
    ]
    assert len(scores) == 10_570
    assert np.mean([score.exact for score in scores]) >= 0.996


@given(
    st.lists(st.integers(1, 500), min_size=1, max_size=300), st.integers(1, 40), st.integers(0, 9)
)
def test_plans_contain_every_example_once(lengths, batch_size, seed):
    lengths = np.array(lengths)
    plan = plan_epoch(lengths, batch_size, seed, 0)
    assert sorted(np.concatenate(plan)) == list(range(len(lengths)))
    assert sum(len(batch) != batch_size for batch in plan) == bool(len(lengths) % batch_size)
    assert all(map(np.array_equal, plan, plan_epoch(lengths, batch_size, seed, 0)))
    batches = plan_evaluation(lengths, lengths, max_tokens=400)
    assert sorted(np.concatenate(batches)) == list(range(len(lengths)))


def test_batches_have_little_padding_and_differ_between_epochs():
    lengths = np.random.default_rng(0).gamma(6, 23, 64_000).astype(int) + 1
    first, second = (plan_epoch(lengths, 64, 1, epoch) for epoch in (0, 1))
    assert lengths.sum() / sum(64 * lengths[batch].max() for batch in first) > 0.96
    assert not {frozenset(batch) for batch in first} & {frozenset(batch) for batch in second}


def write_modified_training_set(tmp_path, modify_question):
    data = synthetic.generate_questions(25, seed=2)
    for index, paragraph in enumerate(data["data"][0]["paragraphs"]):
        modify_question(index, paragraph["qas"][0])
    (tmp_path / "train.json").write_text(json.dumps(data))
    return "prepare", "--config", "demo", f"data.train={tmp_path / 'train.json'}"


def test_excluded_repaired_and_overlapping_examples_are_counted(capsys, tmp_path):
    def modify_question(index, question):
        if index < 2:
            question["answers"][0]["answer_start"] += 3
        elif index == 2:
            question["answers"][0]["text"] = "absent"
        elif index == 3:
            question["question"] *= 9

    command = write_modified_training_set(tmp_path, modify_question)
    output = invoke_cli(capsys, *command, "data.long_examples=skip").out
    assert "98 of 100 questions" in output
    assert "1 with answer not found in its passage, 1 with question over 30 tokens" in output
    assert "repaired 2 answer offsets" in output
    assert "25 dev passages also occur in train" in output


def test_many_answers_not_found_are_an_error(capsys, tmp_path):
    command = write_modified_training_set(
        tmp_path, lambda _, question: question["answers"][0].update(text="absent")
    )
    assert "25 of 100 answers" in get_cli_error(capsys, *command)


@pytest.fixture
def download_server(tmp_path, monkeypatch):
    """Serve `tmp_path` on localhost, and register its file.json as the known download "name"."""
    (tmp_path / "file.json").write_bytes(b"content")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    server = http.server.HTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/file.json"
    monkeypatch.setitem(
        sources.KNOWN_DOWNLOADS, "name", sources.Download(url, hashlib.md5(b"content").hexdigest())
    )
    monkeypatch.setenv("QA_DIST_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.shutdown()
    server.server_close()


def test_a_known_name_downloads_once(download_server, tmp_path):
    assert sources.find_source("name", Site()).path.read_bytes() == b"content"
    (tmp_path / "file.json").unlink()
    assert sources.find_source("name", Site()).path == tmp_path / "cache" / "file.json"


def test_checksum_mismatch_removes_the_download(download_server, tmp_path):
    (tmp_path / "file.json").write_bytes(b"conte")
    with pytest.raises(InputError, match="MD5"):
        sources.find_source("name", Site())
    assert not list((tmp_path / "cache").glob("*file*"))


def test_failed_download_names_url_and_path_and_accepts_a_manual_copy(download_server, tmp_path):
    download_server.shutdown()
    download_server.server_close()
    target = tmp_path / "cache" / "file.json"
    with pytest.raises(
        InputError, match=f"fetch http://127.0.0.1.*/file.json and put it at {target}"
    ):
        sources.find_source("name", Site())
    target.write_bytes(b"manual copy")
    assert sources.find_source("name", Site()).path == target


def test_course_split_is_a_subset_of_the_full_dev_set(tmp_path):
    articles = [synthetic.generate_questions(1, seed)["data"][0] for seed in (1, 2)]
    articles[1]["title"] = "Normans"
    (tmp_path / "dev.json").write_text(json.dumps({"data": articles}))
    site = Site(
        files=dict.fromkeys(["squad-2.0-dev", "squad-2.0-course-dev"], tmp_path / "dev.json")
    )
    sizes = [len(encode_questions(find_dataset(name, site)).open_corpus()) for name in site.files]
    assert sizes == [8, 4]
