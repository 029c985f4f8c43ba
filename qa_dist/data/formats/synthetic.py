"""A generated corpus for the demo and the tests. It is synthetic: its scores say nothing of SQuAD.

A passage states a few facts about a few people, and each question asks for one of them, so a
reader has to match both the person and the kind of fact.
"""

import json
import random
from pathlib import Path
from typing import Any

from qa_dist.storage import get_cache_root, hash_value, hold_lock, write_text

_PEOPLE = ("Ada", "Bo", "Cy", "Dee", "Eli", "Fay", "Gus", "Hal", "Ida", "Jo", "Kit", "Lu")
_FACTS = {
    ("{} lives in {}.", "Where does {} live?"): ("Oslo", "Lima", "Cairo", "New Delhi", "La Paz"),
    ("{} keeps {}.", "What does {} keep?"): ("bees", "goats", "old maps", "three cats", "clocks"),
    ("{} was born in {}.", "When was {} born?"): ("1901", "1955", "1987", "May 1970", "2004"),
    ("{} works as a {}.", "Which job does {} have?"): ("baker", "pilot", "tour guide", "judge"),
}
_TWO_HOP_SHARE = 0.6
FILES = {
    "synthetic-train": "train.json",
    "synthetic-dev": "dev.json",
    "synthetic-vectors": "vectors.txt",
    "synthetic-hard-train": "hard-train.json",
    "synthetic-hard-dev": "hard-dev.json",
}


def generate_questions(passages: int, seed: int, unanswerable: bool = False) -> dict[str, Any]:
    """Generate a data set in SQuAD's layout, with four questions a passage."""
    rng = random.Random(seed)
    paragraphs = []
    for passage_index in range(passages):
        facts = [(person, templates) for person in rng.sample(_PEOPLE, 3) for templates in _FACTS]
        rng.shuffle(facts)
        stated_count = rng.randint(4, 8)
        context = ""
        answers = {}
        for person, templates in facts[:stated_count]:
            value = rng.choice(_FACTS[templates])
            sentence = templates[0].format(person, value)
            start = len(context) + sentence.index(value)
            answers[person, templates] = [{"text": value, "answer_start": start}]
            context += sentence + " "
        asked_facts = rng.sample(facts if unanswerable else facts[:stated_count], 4)
        qas = [
            {
                "id": f"synthetic-{seed}-{passage_index}-{index}",
                "question": templates[1].format(person),
                "answers": answers.get((person, templates), []),
            }
            for index, (person, templates) in enumerate(asked_facts)
        ]
        paragraphs.append({"context": context.strip(), "qas": qas})
    return {"version": "synthetic", "data": [{"title": "Synthetic", "paragraphs": paragraphs}]}


def generate_hard_questions(passages: int, seed: int) -> dict[str, Any]:
    """Generate questions some of which name their person through another fact, in two hops."""
    rng = random.Random(seed)
    data = generate_questions(passages, seed)
    for paragraph in data["data"][0]["paragraphs"]:
        sentences = paragraph["context"].removesuffix(".").split(". ")
        facts = [sentence.split(" ", 1) for sentence in sentences]  # a person and a predicate
        predicates = [predicate for _, predicate in facts]
        for entry in paragraph["qas"]:
            answer = entry["answers"][0]["text"]
            descriptions = [
                (person, predicate)
                for person, predicate in facts
                if f" {person} " in entry["question"]
                and predicates.count(predicate) == 1
                and answer not in predicate
            ]
            if descriptions and rng.random() < _TWO_HOP_SHARE:
                person, predicate = rng.choice(descriptions)
                entry["question"] = entry["question"].replace(person, f"the one who {predicate}")
    return data


def generate_vectors(width: int = 24) -> str:
    """Generate random vectors for the corpus's words, in GloVe's text format."""
    rng = random.Random(0)
    text = " ".join(
        [*_PEOPLE, *(" ".join(templates + values) for templates, values in _FACTS.items())]
    )
    words = sorted(set(text.lower().replace("?", " ?").replace(".", " .").split()) - {"{}"})
    rows = ([word, *(f"{rng.gauss(0, 0.6):.4f}" for _ in range(width))] for word in words)
    return "".join(" ".join(row) + "\n" for row in rows)


def generate_file(name: str) -> Path:
    directory = (
        get_cache_root() / "synthetic" / hash_value(Path(__file__).read_text(encoding="utf-8"))
    )
    with hold_lock(directory / ".lock"):
        if not (directory / "vectors.txt").exists():
            write_text(directory / "train.json", json.dumps(generate_questions(1000, seed=1)))
            write_text(directory / "dev.json", json.dumps(generate_questions(150, seed=2)))
            for role, count, seed in ("train", 1000, 3), ("dev", 150, 4):
                questions = generate_hard_questions(count, seed)
                write_text(directory / f"hard-{role}.json", json.dumps(questions))
            write_text(directory / "vectors.txt", generate_vectors())
    return directory / FILES[name]
