"""A cache entry depends on exactly the code that encodes it."""

import shutil
import sys

import pytest

from qa_dist.config.settings import PACKAGE
from qa_dist.config.site import Site
from qa_dist.data.encoding.corpus import encode_corpus
from qa_dist.data.questions import QuestionReader
from qa_dist.data.shards import find_dataset
from qa_dist.data.store.code_versions import WORD_MODULES
from tests.helpers import ROOT, run_cli

CASES = ROOT / "tests/cases"


@pytest.mark.slow
def test_an_edit_to_the_label_code_encodes_the_questions_again_and_not_the_vectors(
    tmp_path, monkeypatch
):
    package = shutil.copytree(PACKAGE, tmp_path / "qa_dist")
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("QA_DIST_DATA", str(tmp_path / "cache"))

    def append_and_prepare(module, code):
        with (package / module).open("a") as file:
            file.write(code)
        settings = f"data.train={CASES / 'good.jsonl'}", f"data.dev={CASES / 'good.jsonl'}"
        output = run_cli("prepare", "--config", CASES / "tiny.yaml", *settings).stdout
        return output, len(list(tmp_path.glob("cache/*/index/*.json")))

    output, entry_count = append_and_prepare("data/encoding/labels.py", "")
    assert "repaired" not in output
    (package / "data/examples/windows.py").write_text(
        (package / "data/examples/windows.py").read_text() + "X = 1\n"
    )
    assert append_and_prepare("data/encoding/labels.py", "# A comment.\n") == (output, entry_count)
    label_first_token = "locate_answer = lambda gold, passage: (0, passage.text.index(' '))\n"
    output, new_entry_count = append_and_prepare("data/encoding/labels.py", label_first_token)
    assert "repaired" in output
    assert new_entry_count == entry_count + 1


def test_every_module_that_runs_in_encoding_is_versioned():
    names = str(CASES / "13-table.csv"), str(CASES / "01-korean.json")
    reader, files = QuestionReader(find_dataset(names, Site())), set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        encode_corpus(reader)
    finally:
        sys.setprofile(None)
    own_files = {file for file in files if file.startswith(str(PACKAGE))}
    assert own_files == {str(PACKAGE / module) for module in WORD_MODULES}
