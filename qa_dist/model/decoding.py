"""Decode answer spans from start and end probabilities."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Spans(NamedTuple):
    """The best spans of each window, which follow each other in one dimension."""

    first: Tensor  # token of the window, not counting the no-answer slot
    last: Tensor
    score: Tensor  # log p_start + log p_end
    no_answer_score: Tensor  # the same for the slot


def reweigh_no_answer(log_probs: Tensor, odds: float) -> Tensor:
    """Apply Bayes' rule for prior odds of no answer that are `odds` times those in training."""
    shifted = log_probs.clone()
    shifted[:, :, 0] += math.log(odds)
    return shifted.log_softmax(dim=2)


def decode_spans(log_probs: Tensor, max_span: int, no_answer: bool, count: int = 1) -> Spans:
    """The `count` likeliest spans of at most `max_span` tokens, in O(N · max_span)."""
    if no_answer:
        no_answer_score = log_probs[:, :, 0].sum(dim=1)
    else:
        no_answer_score = torch.full_like(log_probs[:, 0, 0], -torch.inf)
    max_span = min(max_span, log_probs.shape[2])
    starts, ends = pad(log_probs[:, :, int(no_answer) :], (0, max_span), value=-torch.inf).unbind(1)

    if count > 1:
        bands = ends.unfold(1, max_span, 1)
        scores = (starts[:, : bands.shape[1], None] + bands).flatten(1)
        scores, indices = pad(scores, (0, count), value=-torch.inf).topk(count)
        first = indices.masked_fill(scores.isinf(), 0).flatten()
        first, offsets = first // max_span, first % max_span
        return Spans(
            first, first + offsets, scores.flatten(), no_answer_score.repeat_interleave(count)
        )
    best_end_scores, end_offsets = ends.unfold(1, max_span, 1).max(dim=2)
    best_score, first = (starts[:, : best_end_scores.shape[1]] + best_end_scores).max(dim=1)
    last = first + end_offsets.gather(1, first[:, None])[:, 0]
    return Spans(first, last, best_score, no_answer_score)
