"""Score trained models on long passages, which are made by joining SQuAD's dev paragraphs.

python -m benchmarks.long_passages RUN_DIR... [--count N] [--paragraphs N] [--reference]

Each model is scored with both rules for comparing windows. `--reference` adds the answers that
the example of `transformers` gives for a pretrained encoder's weights and windows.
"""

import argparse
import random
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers

from benchmarks.tables import print_header, print_row
from fixtures import transformers_reference as reference
from qa_dist.config.site import load_site
from qa_dist.data.examples.outcomes import choose_answers, normalize_scores
from qa_dist.data.questions import QuestionReader
from qa_dist.data.shards import find_dataset
from qa_dist.model.serving.factory import load_model
from qa_dist.model.serving.reader import Reader
from qa_dist.scoring.metrics import SCORERS

CANDIDATE_COUNT = 20  # the example's n_best_size


def join_paragraphs(dataset_name, count, paragraph_count):
    """Return sampled questions, each with its paragraph among the neighbouring ones."""
    questions = list(QuestionReader(find_dataset(dataset_name, load_site())))
    paragraphs = list(dict.fromkeys(question.passage for question in questions))
    rng = random.Random(0)
    joined = []
    for question in rng.sample(questions, count):
        first = max(paragraphs.index(question.passage) - rng.randrange(paragraph_count), 0)
        passage = " ".join(paragraphs[first : first + paragraph_count])
        joined.append(question._replace(passage=passage))
    return joined


def compute_f1(questions, texts):
    return 100 * np.mean(
        [
            SCORERS["squad"].score_answer(text, [gold.text for gold in question.answers]).f1
            for question, text in zip(questions, texts, strict=True)
        ]
    )


def answer_with_both_rules(reader, questions):
    corpus = reader.encode_questions(question._replace(answers=None) for question in questions)
    with mock.patch.object(type(reader.model), "normalizes_windows", False):
        logits = reader.predict_windows(corpus, span_count=1)
    log_probs = logits.copy()
    normalize_scores(log_probs)
    for windows in (log_probs, logits):
        spans = choose_answers(windows, reader.model.can_abstain)[["example", "start", "end"]]
        yield [corpus.get_span_text(*span) for span in spans.tolist()]


def answer_with_reference(model, network, questions):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.directory)
    stock_model = transformers.AutoModelForQuestionAnswering.from_config(
        transformers.AutoConfig.from_pretrained(model.directory)
    ).eval()
    stock_model.load_state_dict(network.model.state_dict())
    size, overlap = model.vocabulary.window_shape
    for question in questions:
        text = question.text.strip()
        passage = question.passage
        max_length = reference.get_max_length(tokenizer, text, size)
        windows = reference.split_windows(tokenizer, text, passage, max_length, overlap)
        options = model.config.max_span, model.can_abstain, CANDIDATE_COUNT
        yield reference.find_answer(stock_model, tokenizer, windows, passage, *options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--paragraphs", type=int, default=6)
    parser.add_argument("--reference", action="store_true")
    options = parser.parse_args()
    print_header("F1", "softmax", "logits", *["reference", "equal answers"] * options.reference)
    for run in options.runs:
        model, network, precision = load_model(run)
        dataset_name = "squad-2.0-course-dev" if model.can_abstain else "squad-1.1-dev"
        questions = join_paragraphs(dataset_name, options.count, options.paragraphs)
        reader = Reader(model, network, torch.device("cpu"), precision)
        answers = list(answer_with_both_rules(reader, questions))
        if options.reference:
            answers.append(list(answer_with_reference(model, network, questions)))
        cells = [f"{compute_f1(questions, texts):.2f}" for texts in answers]
        if options.reference:
            cells.append(str(sum(map(str.__eq__, *answers[1:]))))
        print_row(run.name, *cells)


if __name__ == "__main__":
    main()
