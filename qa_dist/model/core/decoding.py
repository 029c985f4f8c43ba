"""Decode answer spans from start and end logits."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Spans(NamedTuple):
    """The best spans of each window, which follow each other in one dimension."""

    first: Tensor  # token of the window, not counting the no-answer slot
    last: Tensor
    score: Tensor  # start logit + end logit
    no_answer_score: Tensor  # the same for the slot
    log_normalizer: Tensor  # a score minus this is a log-probability within its window


def reweigh_no_answer(logits: Tensor, odds: float) -> Tensor:
    """Apply Bayes' rule for prior odds of no answer that are `odds` times those in training."""
    shifted = logits.clone()
    shifted[:, :, 0] += math.log(odds)
    return shifted


def decode_spans(
    logits: Tensor, max_span: int, no_answer: bool, count: int = 1, is_blank: Tensor | None = None
) -> Spans:
    """Return each window's `count` best spans of at most `max_span` tokens, in O(N · max_span).

    `is_blank` (B, N) marks the window's whitespace tokens. A span of only those is no answer.
    """
    if no_answer:
        no_answer_score = logits[:, :, 0].sum(dim=1)
    else:
        no_answer_score = torch.full_like(logits[:, 0, 0], -torch.inf)
    window_scores = no_answer_score, logits.logsumexp(dim=2).sum(dim=1)
    max_span = min(max_span, logits.shape[2])
    starts, ends = pad(logits[:, :, int(no_answer) :], (0, max_span), value=-torch.inf).unbind(1)
    bands = ends.unfold(1, max_span, 1)  # [b, i, k] is the end logit of token i + k
    starts = starts[:, : bands.shape[1]]
    if is_blank is not None:
        blank_bands = pad(is_blank, (0, max_span)).unfold(1, max_span, 1)[:, : bands.shape[1]]
        bands = bands.masked_fill(blank_bands.cummin(dim=2).values, -torch.inf)

    if count > 1:
        scores = (starts[:, :, None] + bands).flatten(1)
        scores, indices = pad(scores, (0, count), value=-torch.inf).topk(count)
        indices = indices.masked_fill(scores.isinf(), 0).flatten()
        first = indices // max_span
        repeated_scores = (score.repeat_interleave(count) for score in window_scores)
        return Spans(first, first + indices % max_span, scores.flatten(), *repeated_scores)
    best_end_scores, end_offsets = bands.max(dim=2)
    best_score, first = (starts + best_end_scores).max(dim=1)
    last = first + end_offsets.gather(1, first[:, None])[:, 0]
    return Spans(first, last, best_score, *window_scores)
