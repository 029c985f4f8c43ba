"""Write the study's training, dev and test sets, and an outside system's predictions.

    python make_inputs.py [QUESTIONS_PER_SET]

They stand in for your own files. Each set has a third of the passages of SQuAD 1.1 dev. The
outside system matches words, and gives three samples of its answers, as a language model might.
"""

import itertools
import json
import random
import re
import sys
from pathlib import Path

from qa_dist.config.site import load_site
from qa_dist.data.questions import QuestionReader
from qa_dist.data.shards import find_dataset

SET_NAMES = "train", "dev", "heldout"


def answer_by_overlap(passage, question, generator):
    """Return a few new words of the sentence that shares the most words with the question."""
    asked_words = set(re.findall(r"\w+", question.lower()))
    sentences = [re.findall(r"\w+", sentence) for sentence in passage.split(". ")]
    words = max(sentences, key=lambda words: len(asked_words & set(map(str.lower, words))))
    new_words = [word for word in words if word.lower() not in asked_words]
    return " ".join(new_words[: generator.randint(1, 4)])


def write_inputs(max_count):
    questions = list(QuestionReader(find_dataset("squad-1.1-dev", load_site())))
    passages = dict.fromkeys(question.passage for question in questions)
    set_names = dict(zip(passages, itertools.cycle(SET_NAMES)))
    selected = []
    for name in SET_NAMES:
        members = [question for question in questions if set_names[question.passage] == name]
        with Path(f"{name}.jsonl").open("w") as file:
            for question in members[:: -(-len(members) // max_count)]:
                answers = [
                    {"text": text, "answer_start": start} for text, start in question.answers
                ]
                record = {"id": question.id, "context": question.passage, "question": question.text}
                print(json.dumps(record | {"answers": answers}), file=file)
                selected.append(question)
    for seed in (1, 2, 3):
        generator = random.Random(seed)
        predictions = {
            question.id: answer_by_overlap(question.passage, question.text, generator)
            for question in selected
        }
        Path(f"overlap-{seed}.json").write_text(json.dumps(predictions))


if __name__ == "__main__":
    write_inputs(int(sys.argv[1]) if sys.argv[1:] else sys.maxsize)
