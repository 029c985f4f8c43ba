import gzip
import tracemalloc
import zipfile

import numpy as np
import pytest

from qa_dist.data.encoding.vectors import MISSING
from qa_dist.data.formats import vector_text
from qa_dist.data.formats.sources import Source
from qa_dist.data.store.cache import encode_vectors, open_vectors
from tests.helpers import get_cli_error

REFERENCE_TEXT = (
    "the 0.5 -1.25 3\n. . . 1 2 3\nParis -0.001 0.0 7\nroute 66 4 5 6\nnaïve\xa0x 1.5 2.5 -3.5\n"
)


def write_and_encode_vectors(path, data, member=None):
    if data is not None:
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return encode_vectors(Source(path.name, path, member))


def test_words_with_spaces_map_to_their_vectors(tmp_path):
    store = open_vectors(write_and_encode_vectors(tmp_path / "v.txt", REFERENCE_TEXT))
    row_indices = store.find([". . .", "route 66", "naïve\xa0x", "the", ".", "route"])
    assert store.table[row_indices[:4]].tolist() == [
        [1, 2, 3],
        [4, 5, 6],
        [1.5, 2.5, -3.5],
        [0.5, -1.25, 3],
    ]
    assert row_indices[4:].tolist() == [MISSING, MISSING]
    assert store.look_up_rows(["The", "paris"], "cased").tolist() == [0, 2]
    assert store.look_up_rows(["The", "Paris"], "lower").tolist() == [0, MISSING]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("header.vec", "5 3\n" + REFERENCE_TEXT.replace("\n", " \n")),
        ("windows.TXT", ("\r\n" + REFERENCE_TEXT.replace("\n", "\r\n\r\n")).encode("utf-8-sig")),
        ("unended.txt", REFERENCE_TEXT.strip()),
        ("duplicate.txt", REFERENCE_TEXT + "the 9 9 9\n"),
        ("exponent.txt", REFERENCE_TEXT.replace("-0.001", "-1e-03").replace(" 0.5", "\t+.5")),
        ("packed.txt.gz", gzip.compress(REFERENCE_TEXT.encode(), mtime=0)),  # a stable test id
    ],
)
def test_each_format_encodes_like_the_reference_file(tmp_path, name, data):
    assert (
        write_and_encode_vectors(tmp_path / name, data).content
        == write_and_encode_vectors(tmp_path / "v.txt", REFERENCE_TEXT).content
    )


def test_named_zip_member_is_read(tmp_path):
    with zipfile.ZipFile(tmp_path / "glove.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("50d.txt", "the 1\n")
        archive.writestr("100d.txt", REFERENCE_TEXT)
    assert (
        open_vectors(write_and_encode_vectors(tmp_path / "glove.zip", None, "100d.txt")).width == 3
    )


def test_bulk_parser_equals_float_across_block_boundaries(tmp_path, monkeypatch):
    monkeypatch.setattr(vector_text, "_BLOCK_BYTES", 1000)
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(500, 7)) * 10.0 ** rng.integers(-11, 4, (500, 7))
    fields = [[f"{x:.{2 + row % 9}g}" for x in line] for row, line in enumerate(numbers)]
    text = "".join(f"w{row} {' '.join(line)}\n" for row, line in enumerate(fields))
    store = open_vectors(write_and_encode_vectors(tmp_path / "v.txt", text))
    expected = np.array([list(map(float, line)) for line in fields], np.float32)
    assert np.array_equal(store.table[store.find([f"w{row}" for row in range(500)])], expected)


def test_fallback_parsing_has_bounded_peak_memory(tmp_path):
    write_and_encode_vectors(tmp_path / "compiled.txt", REFERENCE_TEXT)
    tracemalloc.start()
    write_and_encode_vectors(
        tmp_path / "v.txt", "".join(f"two words{row} +1 2E3\n" for row in range(5000))
    )
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 20e6  # copying the block for each line would take 250 MB


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (REFERENCE_TEXT + "short 1.0 2.0\n", "line 6: 'short' has 2 numbers"),
        (REFERENCE_TEXT + "long 0.1 0.2 0.3 0.4\n", "line 6: 'long' has 4 numbers"),
        (REFERENCE_TEXT + "bad 1.0 nan 2.0\n", "line 6: 'bad'"),
        (REFERENCE_TEXT + "cut 1.0 2.0 3e-", "line 6: 'cut'"),
        ("9 3\n" + REFERENCE_TEXT, "cut off after 5 of 9"),
        ("the,0.1,0.2\n", "line 1"),
        ("\n\n", "no vectors"),
        (REFERENCE_TEXT.replace("\n", "\r"), "carriage returns"),
        (REFERENCE_TEXT, "only 0.0% of the words"),
    ],
)
def test_invalid_file_error_has_location_and_cause(capsys, tmp_path, text, cause):
    (tmp_path / "v.txt").write_text(text.replace("Paris", "Lyon"), encoding="utf-8")
    line = get_cli_error(
        capsys, "prepare", "--config", "demo", f"data.vectors={tmp_path / 'v.txt'}"
    )
    assert "v.txt" in line
    assert cause in line
