"""The labels and answers that the question-answering example of `transformers` documents.

It uses only the stock tokenizer and model, and nothing of qa_dist, so that the two can be compared.
"""

import itertools
import math

import torch


def split_windows(tokenizer, question, passage, max_length, overlap):
    """Return one encoding for each window, with the question and the special tokens."""
    return tokenizer(
        question,
        passage,
        truncation="only_second",
        max_length=max_length,
        stride=overlap,
        return_overflowing_tokens=True,
    ).encodings


def get_max_length(tokenizer, question, window_size):
    """Return the input length at which a window has `window_size` passage tokens."""
    question_length = len(tokenizer(question, add_special_tokens=False)["input_ids"])
    return question_length + tokenizer.num_special_tokens_to_add(pair=True) + window_size


def list_passage_positions(window):
    return [position for position, text in enumerate(window.sequence_ids) if text == 1]


def find_label(window, start, end):
    """Return the answer's first and last position, or (0, 0) in a window without it."""
    positions = list_passage_positions(window)
    firsts = [position for position in positions if window.offsets[position][0] <= start]
    lasts = [position for position in positions if window.offsets[position][1] >= end]
    return (firsts[-1], lasts[0]) if firsts and lasts else (0, 0)


@torch.no_grad()
def find_answer(model, tokenizer, windows, passage, max_span, can_abstain, candidate_count=None):
    """Return the text with the highest start plus end logit in any window.

    Only the `candidate_count` best starts and ends of a window are paired, if it is given. The
    answer is empty if the first token scores higher than that text in every window.
    """
    best_score = -math.inf
    best_text = ""
    null_score = math.inf
    for window in windows:
        inputs = {"input_ids": torch.tensor([window.ids])}
        if "token_type_ids" in tokenizer.model_input_names:
            inputs["token_type_ids"] = torch.tensor([window.type_ids])
        outputs = model(**inputs)
        starts = outputs.start_logits[0].tolist()
        ends = outputs.end_logits[0].tolist()
        null_score = min(null_score, starts[0] + ends[0])
        offsets = window.offsets
        positions = set(list_passage_positions(window))
        firsts, lasts = (
            positions.intersection(
                torch.tensor(logits).argsort(descending=True)[:candidate_count].tolist()
            )
            for logits in (starts, ends)
        )
        for first, last in itertools.product(firsts, lasts):
            score = starts[first] + ends[last]
            text = passage[offsets[first][0] : offsets[last][1]].strip()
            if text and 0 <= last - first < max_span and score > best_score:
                best_score = score
                best_text = text
    return "" if can_abstain and null_score > best_score else best_text
