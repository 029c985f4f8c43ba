"""What a model gives for each question, independent of its tokens and windows."""

import numpy as np

# `start` and `end` count characters of the passage. `nll` is NaN without a gold span.
PREDICTION = np.dtype(
    [
        *((name, np.int32) for name in ("example", "start", "end")),
        *((name, np.float32) for name in ("probability", "no_answer_probability", "nll")),
    ]
)
# The same for one window: its best span, with the scores that `model.decoding.Spans` describes.
WINDOW_PREDICTION = np.dtype(
    [
        *((name, np.int32) for name in ("example", "start", "end")),
        *((name, np.float32) for name in ("span_score", "no_answer_score", "log_normalizer")),
        ("nll", np.float32),
    ]
)


def normalize_scores(windows: np.ndarray) -> None:
    """Turn the logits of WINDOW_PREDICTION records into log-probabilities within each window."""
    windows["span_score"] -= windows["log_normalizer"]
    windows["no_answer_score"] -= windows["log_normalizer"]
    windows["log_normalizer"] = 0


def choose_answers(windows: np.ndarray, can_abstain: bool) -> np.ndarray:
    """Return a PREDICTION for each question, in order, from an array of WINDOW_PREDICTION.

    As in Devlin et al.'s BERT, the best span of any window competes with the lowest no-answer
    score, since a question is unanswerable only if no window answers it. Probabilities are
    normalized in the window of the best span.
    """
    windows = _sort_windows(windows)
    examples, first_indices = np.unique(windows["example"], return_index=True)
    best = windows[first_indices]
    no_answer_scores = np.minimum.reduceat(windows["no_answer_score"], first_indices)
    if not can_abstain:
        no_answer_scores[:] = -np.inf
    abstains = no_answer_scores > best["span_score"]

    outcomes = np.zeros(len(examples), PREDICTION)
    outcomes["example"] = examples
    for name in ("start", "end"):
        outcomes[name] = np.where(abstains, 0, best[name])
    scores = np.maximum(best["span_score"], no_answer_scores)
    outcomes["probability"] = np.exp(scores - best["log_normalizer"])
    if can_abstain:
        margins = no_answer_scores - best["span_score"]
        outcomes["no_answer_probability"] = np.exp(-np.logaddexp(0, -margins))  # the sigmoid
    outcomes["nll"] = np.fmax.reduceat(windows["nll"], first_indices)  # it ignores NaN
    return outcomes


def rank_answers(windows: np.ndarray, can_abstain: bool, count: int) -> list[np.ndarray]:
    """Return each question's `count` best distinct answers, abstaining included."""
    windows = _sort_windows(windows)
    groups = np.split(windows, np.unique(windows["example"], return_index=True)[1][1:])
    rankings = []
    for best, group in zip(choose_answers(windows, can_abstain), groups, strict=True):
        scores: dict[tuple[int, int], float] = {}
        for start, end, score in group[["start", "end", "span_score"]].tolist():
            if np.isfinite(score):
                scores.setdefault((start, end), score)  # overlapping windows repeat spans
        if can_abstain or not scores:
            scores[0, 0] = group["no_answer_score"].min()
        spans = sorted(scores, key=lambda span: -scores[span])[:count]
        ranking = np.repeat(best, len(spans))
        ranking["start"], ranking["end"] = np.array(spans).T
        ranked_scores = np.array([scores[span] for span in spans], np.float32)
        ranking["probability"] = np.exp(ranked_scores - group["log_normalizer"][0])
        rankings.append(ranking)
    return rankings


def _sort_windows(windows: np.ndarray) -> np.ndarray:
    """Sort by question, and then with the best span first."""
    return windows[np.lexsort((windows["start"], -windows["span_score"], windows["example"]))]
