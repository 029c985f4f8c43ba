"""Parse GloVe's text format in bulk. The largest common file has 660 million numbers."""

import codecs
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, NamedTuple

import numba
import numpy as np

from qa_dist.data.formats.sources import Source
from qa_dist.errors import InputError

_BLOCK_BYTES = 1 << 21
_THREADS = 4  # enough to keep up with the I/O thread
_POWERS_OF_TEN = 10.0 ** np.arange(23)  # all that float64 represents exactly
_SPACE, _RETURN, _NEWLINE, _MINUS, _POINT, _ZERO, _E = b" \r\n-.0e"


class _Block(NamedTuple):
    """Parsed lines. `word_ends` is 0 for a line that is not one word followed by plain numbers."""

    text: bytes
    bounds: np.ndarray
    word_ends: np.ndarray
    vectors: np.ndarray


def read_vectors(source: Source) -> Iterator[tuple[list[bytes], np.ndarray]]:
    """Yield the file's words and their float32 vectors, a block at a time."""
    with source.open() as stream:
        if source.suffix in (".bin", ".ftz"):
            raise InputError(f"{source.path}: binary vectors: use the .vec file, which is text")
        first_line = b""
        line_number = 0
        declared_count = None
        while not (fields := first_line.split()):
            if not (first_line := stream.readline().removeprefix(codecs.BOM_UTF8)):
                raise InputError(f"{source.path}: the file holds no vectors")
            line_number += 1
        if b"\r" in first_line.strip():
            raise InputError(f"{source.path}: lines end in bare carriage returns; save it with LF")
        if len(fields) == 2 and all(field.isdigit() for field in fields):  # word2vec's header
            declared_count, width = map(int, fields)
            first_line = b""
            line_number = line_number + 1
        else:
            width = _count_trailing_numbers(fields[1:])
        if width == 0:
            raise InputError(
                f"{source.path}: line {line_number}: expected UTF-8 text with a word and its "
                f"numbers between spaces, got {first_line[:40]!r}"
            )

        vector_count = 0
        for block in _read_blocks(first_line, stream, width):
            words, vectors = _finalize_block(block, f"{source.path}: line", line_number)
            line_number = line_number + len(block.vectors)
            vector_count = vector_count + len(words)
            yield words, vectors
    if declared_count is not None and vector_count < max(declared_count, 1):
        raise InputError(
            f"{source.path}: cut off after {vector_count:,} of {declared_count:,} vectors"
        )


def _read_blocks(first_line: bytes, stream: IO[bytes], width: int) -> Iterator[_Block]:
    """Yield blocks that worker threads parse while this one reads or decompresses the next."""
    with ThreadPoolExecutor(_THREADS) as pool:
        pending = deque([pool.submit(_parse_block, first_line, width)] if first_line else [])
        while text := stream.read(_BLOCK_BYTES) + stream.readline():
            pending.append(pool.submit(_parse_block, text, width))
            if len(pending) > _THREADS:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _parse_block(text: bytes, width: int) -> _Block:
    codes = np.frombuffer(text if text.endswith(b"\n") else text + b"\n", np.uint8)
    bounds = np.append(0, np.flatnonzero(codes == _NEWLINE) + 1)
    vectors = np.empty((len(bounds) - 1, width), np.float32)
    return _Block(text, bounds, _parse_plain_lines(codes, bounds[:-1], vectors), vectors)


def _finalize_block(
    block: _Block, origin: str, first_line_number: int
) -> tuple[list[bytes], np.ndarray]:
    """Extract the words, and parse individually the lines that the fast path rejected."""
    text, bounds, word_ends, vectors = block
    spans = zip(bounds[:-1].tolist(), word_ends.tolist(), strict=True)
    words = [text[start:end] for start, end in spans]
    width = vectors.shape[1]
    blank_rows = []
    for row in np.flatnonzero(word_ends == 0):
        if not (fields := text[bounds[row] : bounds[row + 1]].split()):
            blank_rows.append(row)
            continue
        number_count = _count_trailing_numbers(fields[1:])
        # A word may contain spaces and end in an integer, but an extra decimal is a surplus value.
        if number_count < width or (number_count > width and b"." in fields[-width - 1]):
            raise InputError(
                f"{origin} {first_line_number + row}: {fields[0].decode(errors='replace')[:40]!r} "
                f"has {number_count} numbers, but the file's vectors have {width}"
            )
        words[row] = b" ".join(fields[:-width])
        vectors[row] = fields[-width:]
    for row in reversed(blank_rows):
        del words[row]
    if blank_rows:
        vectors = np.delete(vectors, blank_rows, axis=0)
    return words, vectors


def _count_trailing_numbers(fields: list[bytes]) -> int:
    """Count the trailing fields that are finite numbers."""
    for number_count, field in enumerate(reversed(fields)):
        try:
            if not abs(float(field)) < 1e38:
                return number_count
        except ValueError:
            return number_count
    return len(fields)


@numba.njit(nogil=True, cache=True)
def _parse_plain_lines(text: np.ndarray, starts: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    word_ends = np.empty_like(starts)
    for row in range(len(starts)):
        word_ends[row] = _parse_plain_line(text, starts[row], vectors[row])
    return word_ends


@numba.njit(cache=True, error_model="numpy")
def _parse_plain_line(text: np.ndarray, start: int, vector: np.ndarray) -> int:
    one = np.uint64(1)
    two = np.uint64(2)  # unsigned indices need no test for wrap-around
    position = np.uint64(start)
    while text[position] != _SPACE and text[position] != _NEWLINE:
        position += one
    word_end = int(position)
    for column in range(len(vector)):
        if text[position] != _SPACE:
            return 0
        is_negative = text[position + one] == _MINUS
        position += one + np.uint64(is_negative)
        number_start = position
        mantissa = 0
        while _ZERO <= text[position] <= _ZERO + 9:
            mantissa = mantissa * 10 + (text[position] - _ZERO)
            position = position + one
        integer_end = position
        position += np.uint64(text[position] == _POINT)
        fraction_start = position
        while _ZERO <= text[position] <= _ZERO + 9:
            mantissa = mantissa * 10 + (text[position] - _ZERO)
            position = position + one
        if integer_end == number_start or position - number_start > 18:
            return 0
        decimal_places = position - fraction_start
        if text[position] == _E:  # as in 4.2e-05, which C's printf writes for small numbers
            if text[position + one] != _MINUS or text[position + two] != _ZERO:
                return 0
            position += one + two
            decimal_places += np.uint64(text[position] - _ZERO)
            if not _ZERO <= text[position] <= _ZERO + 9 or decimal_places >= len(_POWERS_OF_TEN):
                return 0
            position += one
        value = mantissa / _POWERS_OF_TEN[decimal_places]
        vector[column] = -value if is_negative else value
    while text[position] == _SPACE or text[position] == _RETURN:
        position += one
    return word_end if text[position] == _NEWLINE and word_end > start else 0
