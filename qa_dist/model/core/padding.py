"""Batch sizes and targets, for any featurizer."""

import numpy as np

from qa_dist.data.encoding.corpus import UNANSWERABLE, Indices

NO_TARGET = -100


def get_targets(answers: Indices, has_slot: bool) -> Indices:
    """Return positions in a network's output, where a no-answer slot precedes the first token."""
    targets = np.where(answers >= 0, answers + has_slot, NO_TARGET)
    if has_slot:
        targets[answers == UNANSWERABLE] = 0
    return targets


def round_up(size: int, multiple: int) -> int:
    return int(size + -size % multiple)


def round_geometrically(size: int, sizes_per_doubling: int, minimum: int) -> int:
    size = max(size, minimum)
    return round_up(size, 2 ** (size.bit_length() - 1) // sizes_per_doubling)
