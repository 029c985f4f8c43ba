"""Which examples make up each batch: a pure function of the seed and the epoch."""

import numpy as np

from qa_dist.data.encoding.corpus import Indices

# All examples of a passage have the same length. Random jitter on the lengths mixes them with the
# examples of other passages, even among the rare longest ones.
_LENGTH_JITTER = 0.02


def plan_epoch(lengths: Indices, batch_size: int, seed: int, epoch: int) -> list[Indices]:
    """Return global batches of similar length, in random order, as indices into `lengths`."""
    rng = np.random.default_rng([seed, epoch])
    jittered_lengths = lengths * rng.uniform(1 - _LENGTH_JITTER, 1 + _LENGTH_JITTER, len(lengths))
    order = np.argsort(jittered_lengths, kind="stable")
    # The partial batch is a random sample, so that no length is always weighted more.
    remainder_indices = rng.choice(len(order), len(order) % batch_size, replace=False)
    batches = list(np.delete(order, remainder_indices).reshape(-1, batch_size))
    if len(remainder_indices):
        batches.append(order[remainder_indices])
    return [batches[index] for index in rng.permutation(len(batches))]


def plan_evaluation(lengths: Indices, passages: Indices, max_tokens: int) -> list[Indices]:
    """Return batches of up to `max_tokens` padded tokens, with a passage's questions together."""
    order = np.lexsort((passages, -lengths))
    batches = []
    start = 0
    while start < len(order):
        batch_size = max(1, max_tokens // max(int(lengths[order[start]]), 32))
        if batch_size > 8:
            batch_size -= batch_size % 8  # so that shapes repeat
        batches.append(order[start : start + batch_size])
        start += batch_size
    return batches
