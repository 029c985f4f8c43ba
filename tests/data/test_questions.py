"""Question files in each supported encoding, layout and container, and invalid ones."""

import copy
import gzip
import json
import zipfile

import numpy as np
import pandas
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from qa_dist.config.site import Site
from qa_dist.data.shards import find_dataset
from qa_dist.data.store.cache import encode_questions
from qa_dist.errors import InputError
from tests.helpers import get_cli_error

PASSAGE = "  Zoë's “oak-lined” 北京 street\u2028opened in 1901. 🎉"
FLAT = [
    {
        "id": "1",
        "context": PASSAGE,
        "question": "When?",
        "answers": {"text": ["1901"], "answer_start": [PASSAGE.index("1901")]},
    },
    {
        "id": "2",
        "context": PASSAGE,
        "question": "Why?",
        "answers": {"text": [], "answer_start": []},
    },
]
QAS = [
    {
        "id": "1",
        "question": "When?",
        "answers": [{"text": "1901", "answer_start": PASSAGE.index("1901")}],
    },
    {"id": "2", "question": "Why?", "answers": [], "is_impossible": True},
]
NESTED = {
    "version": "2",
    "data": [{"title": "T", "paragraphs": [{"context": PASSAGE, "qas": QAS}]}],
}
TEXT = json.dumps(NESTED, ensure_ascii=False, indent=1)
LINES = [json.dumps(row, ensure_ascii=False) for row in FLAT]


def get_content_hash(path, data=None):
    if data is not None:
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return encode_questions(find_dataset(str(path), Site())).content


def dump_modified_records(**changes):
    records = copy.deepcopy(FLAT)
    records[0] |= changes
    return json.dumps(records)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("données d'été.JSON", TEXT.replace("\n", "\r\n")),
        ("bom.json", TEXT.encode("utf-8-sig")),
        ("wide.json", TEXT.encode("utf-16")),
        ("packed.JSON.GZ", gzip.compress(TEXT.encode())),
        ("untitled.json", json.dumps([{"paragraphs": NESTED["data"][0]["paragraphs"]}])),
        ("old-mac.jsonl", "\r".join(LINES)),
        ("list.json", json.dumps(FLAT)),
        ("under.json", json.dumps({"data": FLAT})),
        ("lines.jsonl", "\r\n\r\n".join(LINES) + "\r\n"),
        ("lines.json", "\n".join(LINES).encode("utf-8-sig")),
        ("extra.jsonl", "\n".join(json.dumps(row | {"data": "wiki"}) for row in FLAT)),
        ("numeric.json", dump_modified_records(id=1)),
        ("shifted.json", dump_modified_records(answers={"text": ["1901"], "answer_start": [3]})),
        (
            "quoted.json",
            dump_modified_records(
                answers={"text": 1901, "answer_start": str(PASSAGE.index("1901"))}
            ),
        ),
        ("startless.json", dump_modified_records(answers={"text": ["1901"]})),
    ],
)
def test_each_format_encodes_like_the_reference_file(tmp_path, name, data):
    assert get_content_hash(tmp_path / name, data) == get_content_hash(
        tmp_path / "clean.json", TEXT
    )


def test_parquet_and_zip_encode_like_the_reference_file(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(FLAT), tmp_path / "a.PARQUET")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("dev.json", TEXT)
    expected = get_content_hash(tmp_path / "clean.json", TEXT)
    assert (
        get_content_hash(tmp_path / "a.PARQUET") == get_content_hash(tmp_path / "a.zip") == expected
    )


def convert_to_arrays(answers):
    """As `datasets` gives them to pandas."""
    texts, starts = np.array(answers["text"], object), np.array(answers["answer_start"], np.int32)
    return {"text": texts, "answer_start": starts}


@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize("style", ["json", "python", "numpy", "flattened", "flattened numpy"])
def test_a_table_encodes_like_the_reference_file(tmp_path, style, separator):
    records = copy.deepcopy(FLAT)
    records[0]["answers"] = {"text": ["Zoë's", "1901"], "answer_start": [2, PASSAGE.index("1901")]}
    expected = get_content_hash(tmp_path / "clean.json", json.dumps(records))
    for record in records:
        if "numpy" in style:
            record["answers"] = convert_to_arrays(record["answers"])
        if style == "json":
            record["answers"] = json.dumps(record["answers"])
    frame = pandas.json_normalize(records) if "flattened" in style else pandas.DataFrame(records)
    frame.to_csv(tmp_path / "a.csv", sep=separator)
    assert get_content_hash(tmp_path / "a.csv") == expected


@pytest.mark.parametrize(
    ("answer", "start", "golds"),
    [("['Oak']", "[np.int64(4)]", ["Oak"]), ("[1]", "0", ["[1]"]), ("Oak", "4.0", ["Oak"])],
)
def test_a_flat_answer_cell_is_a_list_only_of_quoted_strings(tmp_path, answer, start, golds):
    (tmp_path / "a.csv").write_text(
        f"context,question,answer,answer_start\n[1] Oak,?,{answer},{start}"
    )
    corpus = encode_questions(find_dataset(str(tmp_path / "a.csv"), Site())).open_corpus()
    assert corpus.get_record(0).golds == golds


@pytest.mark.parametrize(
    "text",
    [
        'id, context, question, answer\n1, "Oak, elm", Which?, Oak',
        'id,context,question,answer\n1,"Oak, elm",Which?,Oak\nTotal,,,1',
    ],
)
def test_spaces_after_delimiters_and_a_row_of_totals_are_not_data(tmp_path, text):
    record = {"id": "1", "context": "Oak, elm", "question": "Which?", "answer": "Oak"}
    expected = get_content_hash(tmp_path / "a.json", json.dumps(record))
    assert get_content_hash(tmp_path / "a.csv", text) == expected


def test_a_tsv_without_quoting_keeps_its_quotation_marks(tmp_path):
    record = {"context": '"Oak" is a tree', "question": "Which?", "answer": "Oak"}
    text = "\n".join(map("\t".join, [record, record.values()]))
    expected = get_content_hash(tmp_path / "a.json", json.dumps(record))
    assert get_content_hash(tmp_path / "a.tsv", text) == expected


def test_shards_and_arrow_files_encode_like_the_reference_file(tmp_path):
    (directory := tmp_path / "shards").mkdir()
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(FLAT[:1]), directory / "dev-2.arrow")
    (directory / "dev-10.jsonl").write_text(LINES[1], "utf-8")
    (directory / "state.json").write_text("{}")
    expected = get_content_hash(tmp_path / "clean.json", TEXT)
    assert get_content_hash(directory) == get_content_hash(directory / "dev-*") == expected


def test_a_directory_with_several_splits_is_refused(capsys, tmp_path):
    for name in ("training-0.jsonl", "validation-0.jsonl", "eval.jsonl"):
        (tmp_path / name).write_text(LINES[0], "utf-8")
    line = get_cli_error(capsys, "prepare", "--config", "demo", f"data.train={tmp_path}")
    assert "splits eval, train, val; choose one with a glob" in line


@pytest.mark.parametrize(
    "detected",
    [
        [{"text": "usa", "char_spans": [[7, 9]]}],
        {"text": ["usa"], "char_spans": [{"start": [7], "end": [9]}]},
    ],
)
def test_mrqa_trains_on_the_detected_span_and_scores_against_the_aliases(tmp_path, detected):
    question = {"qid": "1", "question": "?", "answers": ["America"], "detected_answers": detected}
    (tmp_path / "a.jsonl").write_text(json.dumps({"context": "USA or USA", "qas": [question]}))
    corpus = encode_questions(find_dataset(str(tmp_path / "a.jsonl"), Site())).open_corpus()
    assert (corpus.answers.tolist(), corpus.get_record(0).golds) == ([[2, 2]], ["America"])


def test_an_edited_file_is_encoded_again(tmp_path):
    before = get_content_hash(tmp_path / "a.json", dump_modified_records(question="When?"))
    assert get_content_hash(tmp_path / "a.json", dump_modified_records(question="Then?")) != before


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.json", b"", "empty"),
        ("a.json", b"[]", "no questions"),
        ("a.json", TEXT.encode()[:-30], "cut off"),
        ("a.json.gz", gzip.compress(TEXT.encode())[:-30], "cut off"),
        ("a.parquet", b"PAR1 and no more", "not Parquet"),
        ("a.jsonl", "\n".join([*LINES, "{oops}"]).encode(), "line 3"),
        ("a.json", b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "Git LFS"),
        ("a.json", b'[{"context": "caf\xe9"}]', "byte 17 is not UTF-8"),
        ("a.json", b"\xef\xbb\xbf[\n" + b" " * 20_000 + b"\xe9 ]", "byte 20005 is not UTF-8"),
        ("a.json", b'\n\n[\n{"id" 1}]', "line 4, column 7"),
        ("a.json", b"\r\n", "no questions"),
        ("a.txt", b"id,context\n", "begins 'id,context"),
        ("a.csv", b"passage,query\n", "found the columns 'passage,query'; expected"),
        ("a.csv", b"context,question\na, b,c\n", "line 2: it has 3 cells"),
        ("a.csv", b'context,question\na,"b', "line 2: unexpected end"),
        ("a.csv", b"context,question,answers\na,b,{'text'", "'answers' is not valid"),
        ("a.csv", b"context,question\ncaf\xe9,b", "byte 20 is not UTF-8"),
        ("a.arrow", b"ARROW1 and no more", "not Arrow"),
        ("a.json", dump_modified_records(id=2).encode(), "question 2: the id '2' is used twice"),
        (
            "a.json",
            dump_modified_records(context=None).encode(),
            "record 1: 'context' should be text",
        ),
        (
            "a.json",
            dump_modified_records(answers={"text": "a", "answer_start": 1e999}).encode(),
            "whole number",
        ),
        ("a.json", dump_modified_records(answers=None).encode(), "no question has an answer"),
        (
            "a.json",
            dump_modified_records(answers=[["1901"]]).encode(),
            "record 1: 'text' should be text",
        ),
        ("a.json", b'{"data": [{"paragraphs": [7]}]}', "paragraph 1 should be an object"),
        ("a.json", dump_modified_records(question="a " * 1001).encode(), "limit is 1,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_error_has_location_and_cause(capsys, tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    line = get_cli_error(capsys, "prepare", "--config", "demo", f"data.dev={tmp_path / name}")
    assert name in line
    assert cause in line


def encode_record(tmp_path, context, question="?", **fields):
    (tmp_path / "a.json").write_text(
        json.dumps({"context": context, "question": question} | fields)
    )
    return encode_questions(find_dataset(str(tmp_path / "a.json"), Site()))


@pytest.mark.parametrize(
    ("context", "answer", "start", "expected"),
    [
        ("🎉\r\n" * 9 + "ox ox ox", "ox", 30, (30, 32)),  # UTF-16 units, with CRLF as one
        ("a\n" * 9 + "ox ox ox ox ox", "ox", 30, (30, 32)),  # as it is, if the text is there
        ("a\n" * 10 + "ox ox ox ox ox", "ox", 33, (23, 25)),  # the file has lost its CRs
        ("a\r\n" * 4 + "b\r\nc b\r\nc", "b\nc", 8, (12, 16)),
        ("     ox ox", "ox", 3, (8, 10)),  # counted without the indent
        ("It was n't here", "wasn't", None, (3, 10)),
        ("the red one, not t here", "there", None, (17, 23)),
        ("It costs 4.90 or 14.9", 4.9, None, (9, 13)),
        ("It is 31 m", 31.0, 6, (6, 8)),
    ],
)
def test_an_answer_is_located_as_it_was_annotated(tmp_path, context, answer, start, expected):
    corpus = encode_record(tmp_path, context, answer=answer, answer_start=start).open_corpus()
    assert tuple(corpus.get_character_spans(np.array([0]), *corpus.answers.T)[0]) == expected


@pytest.mark.parametrize(
    ("answers", "golds"),
    [
        (["ANSWERNOTFOUND"], []),
        (["oak", "CANNOTANSWER"], []),
        (["CANNOTANSWER", "oak", "oak"], ["oak"] * 2),
    ],
)
def test_sentinels_mean_no_answer_unless_most_annotators_gave_one(tmp_path, answers, golds):
    corpus = encode_record(tmp_path, "oak", answers=answers).open_corpus()
    assert corpus.get_record(0).golds == golds


@pytest.mark.parametrize(
    ("context", "question", "answer", "scoring"),
    [
        ("灯塔建于1901年。", "何时？", "1901", "mlqa-zh"),
        ("부산(釜山)은 항구 도시이다.", "어디?", "釜山", "korquad"),
        ("北浜町灯台", "どこにありますか", "北浜町", "characters"),
        ("Zoë lives in Oslo.", "她住在哪里？", "Oslo", "squad"),
        ("Beijing (北京) is the capital of China.", "Which city?", "Beijing", "squad"),
    ],
)
def test_the_scorer_follows_the_language_of_the_text(tmp_path, context, question, answer, scoring):
    assert encode_record(tmp_path, context, question, answer=answer).scoring == scoring


def test_a_start_without_a_known_answer_column_is_not_a_hidden_answer(capsys, tmp_path):
    (tmp_path / "a.csv").write_text("context,question,span,answer_start\nOak,?,Oak,0")
    line = get_cli_error(capsys, "prepare", "--config", "demo", f"data.test={tmp_path / 'a.csv'}")
    assert "found the keys 'context', 'question', 'span', 'answer_start', and expected" in line


@pytest.mark.parametrize("indent", [None, 1])
def test_a_json_value_over_the_limit_is_refused(tmp_path, monkeypatch, indent):
    text = json.dumps(FLAT, indent=indent)
    (path := tmp_path / "questions.json.gz").write_bytes(gzip.compress(text.encode()))
    monkeypatch.setattr("qa_dist.data.formats.json_text.MAX_VALUE_LENGTH", len(text) - 1)
    with pytest.raises(InputError, match="save the questions as JSON Lines"):
        encode_questions(find_dataset(str(path), Site()))
    monkeypatch.setattr("qa_dist.data.formats.json_text.MAX_VALUE_LENGTH", len(text))
    assert len(encode_questions(find_dataset(str(path), Site())).open_corpus()) == len(FLAT)


def test_a_deeply_nested_cell_is_refused_with_its_line(tmp_path):
    (path := tmp_path / "table.csv").write_text(f"context,question,answers\na,b,{'[' * 50_000}\n")
    with pytest.raises(InputError, match="line 2: 'answers' is nested too deeply"):
        encode_questions(find_dataset(str(path), Site()))


def test_the_name_of_a_hub_data_set_gets_the_download_command():
    with pytest.raises(InputError, match="hf download rajpurkar/squad --repo-type dataset"):
        find_dataset("rajpurkar/squad", Site())
    with pytest.raises(InputError, match=r"no such data file: 'missing/train\.json'$"):
        find_dataset("missing/train.json", Site())
