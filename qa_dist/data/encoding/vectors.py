"""A whole vectors file, stored once for all runs and looked up without loading it."""

from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import xxhash

from qa_dist.data.encoding.corpus import Indices, hash_items

MISSING = -1
HASHED_WIDTH = 100  # without a vectors file
_HASHED_ROW_COUNT = 1 << 14
_HASHED_DEVIATION = 0.4  # about GloVe's deviation


class VectorStore:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._keys = np.load(directory / "keys.npy", mmap_mode="r")  # the words' hashes, sorted
        self._rows = np.load(directory / "rows.npy", mmap_mode="r")
        shape = tuple(np.load(directory / "shape.npy"))
        self.table = np.asarray(np.memmap(directory / "table.f32", np.float32, "r", shape=shape))

    @property
    def width(self) -> int:
        return self.table.shape[1]

    def find(self, words: Sequence[str]) -> Indices:
        """Return each word's row of the table, or MISSING."""
        keys = _hash_words(words)
        indices = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        return np.where(self._keys[indices] == keys, self._rows[indices], MISSING)

    def look_up_rows(self, words: Sequence[str], lookup: str) -> Indices:
        """Return each word's row, trying in order the case variants that `data.lookup` selects."""
        case_transforms = {
            "lower": (str.lower,),
            "cased": (str, str.lower, str.capitalize, str.upper),
        }[lookup]
        rows = np.full(len(words), MISSING)
        for transform in case_transforms:
            missing = np.flatnonzero(rows == MISSING)
            rows[missing] = self.find([transform(words[index]) for index in missing.tolist()])
        return rows


def compute_hashed_vectors(words: Sequence[str], width: int) -> np.ndarray:
    """Return a fixed random vector for each word, in any case, so that equal words match.

    See Dhingra et al., "A Comparative Study of Word Embeddings for Reading Comprehension".
    """
    return _draw_table(width)[_hash_words(list(map(str.lower, words))) % _HASHED_ROW_COUNT]


@cache
def _draw_table(width: int) -> np.ndarray:
    generator = np.random.RandomState(0)  # NumPy never changes this generator's stream
    return generator.normal(0, _HASHED_DEVIATION, (_HASHED_ROW_COUNT, width)).astype(np.float32)


def _hash_words(words: Sequence[str]) -> np.ndarray:
    return hash_items(word.encode("utf-8", "surrogatepass") for word in words)


def write_store(blocks: Iterable[tuple[list[bytes], np.ndarray]], directory: Path) -> str:
    """Store words and their vectors; the first duplicate is used. Returns a content hash."""
    hashes = []
    checksums = []
    width = 0
    with (directory / "table.f32").open("wb") as table:
        for words, vectors in blocks:
            table.write(vectors.data)
            hashes.append(hash_items(words))
            checksums.append(hash_items(vectors))
            width = vectors.shape[1]
    keys = np.concatenate(hashes)
    unique_keys, rows = np.unique(keys, return_index=True)
    np.save(directory / "keys.npy", unique_keys)
    np.save(directory / "rows.npy", rows)
    np.save(directory / "shape.npy", [len(keys), width])
    return xxhash.xxh3_64_hexdigest(np.stack([unique_keys, np.concatenate(checksums)[rows]]).data)
