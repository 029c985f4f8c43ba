"""Write the study's dev set, its two test sets and an outside system's predictions.

    python make_inputs.py [QUESTIONS_PER_SET]

They stand in for your own files. Half of the passages of SQuAD 1.1 dev become the dev set, and the
other half is split by length into two test sets. The outside system matches words.
"""

import json
import re
import statistics
import sys
from pathlib import Path

from qa_dist.config.site import load_site
from qa_dist.data.questions import QuestionReader
from qa_dist.data.shards import find_dataset


def answer_by_overlap(passage, question):
    """The first two new words of the sentence that shares the most words with the question."""
    asked_words = set(re.findall(r"\w+", question.lower()))
    sentences = [re.findall(r"\w+", sentence) for sentence in passage.split(". ")]
    words = max(sentences, key=lambda words: len(asked_words & set(map(str.lower, words))))
    return " ".join([word for word in words if word.lower() not in asked_words][:2])


def write_inputs(max_count):
    questions = list(QuestionReader(find_dataset("squad-1.1-dev", load_site())))
    dev_passages = set(list(dict.fromkeys(question.passage for question in questions))[::2])
    median_length = statistics.median(len(question.passage) for question in questions)
    sets, predictions = {"dev": [], "short": [], "long": []}, {}
    for question in questions:
        test_set = "short" if len(question.passage) <= median_length else "long"
        sets["dev" if question.passage in dev_passages else test_set].append(question)
    for name, members in sets.items():
        with Path(f"{name}.jsonl").open("w") as file:
            for question in members[:: -(-len(members) // max_count)]:
                answers = [
                    {"text": text, "answer_start": start} for text, start in question.answers
                ]
                record = {"id": question.id, "context": question.passage, "question": question.text}
                print(json.dumps(record | {"answers": answers}), file=file)
                predictions[question.id] = answer_by_overlap(question.passage, question.text)
    Path("overlap.json").write_text(json.dumps(predictions))


if __name__ == "__main__":
    write_inputs(int(sys.argv[1]) if sys.argv[1:] else sys.maxsize)
