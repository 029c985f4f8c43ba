"""`qa-dist prepare` on SQuAD 2.0 and a generated file of GloVe 840B's size and format."""

import gzip
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.common import time_call
from benchmarks.tables import print_header, print_row
from qa_dist.config.site import load_site
from qa_dist.data.formats.layouts import Question
from qa_dist.data.questions import QuestionReader
from qa_dist.data.shards import find_dataset
from qa_dist.storage import hash_file

WORD_COUNT = 2_200_000
VECTOR_WIDTH = 300
CHARACTERS_PER_TOKEN = 5.2  # in SQuAD


class ResourceUsage(NamedTuple):
    seconds: float
    resident_gb: float
    private_gb: float


def benchmark_preparation() -> None:
    dataset = find_dataset("squad-2.0-train", load_site())
    questions = list(QuestionReader(dataset))
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        vectors = write_vectors(directory / "vectors.txt", questions)
        _, naive_seconds = time_call(lambda: load_vectors_naively(dataset.sources[0].path, vectors))
        _, read_seconds = time_call(lambda: hash_file(vectors))
        # Compile the vector parser, which happens once per installation.
        measure_command(directory, "prepare", "--config", "demo")
        command = "prepare", "--config", "bidaf", f"data.vectors={vectors}"
        first = measure_command(directory, *command)
        second = measure_command(directory, *command)

        print_header(f"SQuAD 2.0 and {vectors.stat().st_size / 1e9:.1f} GB of vectors", "measured")
        print_row("A loop that splits and parses every line", f"{naive_seconds:.0f} s")
        print_row("Only reading the file", f"{read_seconds:.1f} s")
        speedup = naive_seconds / first.seconds
        print_row(
            "`prepare`", f"{first.seconds:.1f} s ({speedup:.1f}×), {first.resident_gb:.2f} GB"
        )
        print_row("`prepare` again", f"{second.seconds:.2f} s")


def benchmark_data_scaling() -> None:
    """The model is small, so that the data dominates the activations in memory use."""
    questions = list(QuestionReader(find_dataset("squad-2.0-train", load_site())))
    print_header(
        "questions", "`prepare`", "its peak memory", "that of `train`", "less mapped files"
    )
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        small_model = ("model.hidden_size=8", "train.max_steps=20")
        measure_command(directory, "prepare", "--config", "bigru")
        for copy_count in (1, 10):
            train_path = write_question_copies(directory, questions, copy_count)
            data = "--config", "bigru", f"data.train={train_path}"
            prepare_usage = measure_command(directory, "prepare", *data)
            train_usage = measure_command(
                directory, "train", *data, *small_model, f"--out={directory / str(copy_count)}"
            )
            peaks = prepare_usage.resident_gb, train_usage.resident_gb, train_usage.private_gb
            sizes = (f"{peak:.2f} GB" for peak in peaks)
            print_row(f"{copy_count * len(questions):,}", f"{prepare_usage.seconds:.1f} s", *sizes)


def benchmark_long_passages() -> None:
    """A passage has questions in proportion to its length. The work must not be their product."""
    questions = list(QuestionReader(find_dataset("squad-2.0-train", load_site())))
    print_header("tokens a passage", "`prepare`", "`predict`, one question", "its peak memory")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        config = ("--config", "fast", "data.vectors=null")
        measure_command(directory, "train", *config, "train.max_steps=1", f"--out={name}/run")
        for token_count in (1000, 10_000, 100_000):
            paragraphs = join_passages(questions, token_count, total_token_count=1_000_000)
            (train_path := directory / f"{token_count}.json").write_text(json.dumps(paragraphs))
            first = paragraphs[0] | {"qas": paragraphs[0]["qas"][:1]}
            (directory / "one.json").write_text(json.dumps(first))
            prepare_usage = measure_command(
                directory, "prepare", *config, f"data.train={train_path}"
            )
            files = f"--data={name}/one.json", f"--out={name}/answers.json"
            usage = measure_command(directory, "predict", f"{name}/run", *files)
            seconds = (f"{side.seconds:.1f} s" for side in (prepare_usage, usage))
            print_row(f"{token_count:,}", *seconds, f"{usage.resident_gb:.2f} GB")


def join_passages(
    questions: list[Question], token_count: int, total_token_count: int
) -> list[dict]:
    """SQuAD paragraphs, each made of real passages with one question of each."""
    remaining = iter({item.passage: item for item in questions if item.answers}.values())
    paragraphs = []
    for _ in range(total_token_count // token_count):
        context = ""
        entries = []
        while len(context) < CHARACTERS_PER_TOKEN * token_count:
            question = next(remaining)
            text, start = question.answers[0]
            answers = [{"text": text, "answer_start": len(context) + start}]
            entries.append({"id": question.id, "question": question.text, "answers": answers})
            context += question.passage + " "
        paragraphs.append({"context": context, "qas": entries})
    return paragraphs


def measure_command(cache_directory: Path, *arguments: str) -> ResourceUsage:
    """Return a command's duration and peak memory, with and without memory-mapped files."""
    command = [sys.executable, "-m", "qa_dist", *arguments]
    environment = os.environ | {"QA_DIST_DATA": str(cache_directory)}
    start = time.perf_counter()
    resident = 0
    private = 0
    process = psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        memory = process.memory_info()
        resident = max(resident, memory.rss)
        private = max(private, memory.rss - memory.shared)
        time.sleep(0.01)
    assert process.returncode == 0
    return ResourceUsage(time.perf_counter() - start, resident / 1e9, private / 1e9)


def write_vectors(path: Path, questions: list[Question]) -> Path:
    passages = " ".join({question.passage for question in questions})
    words = itertools.chain(
        set(re.findall(r"\w+", passages)), (f"w_{i}" for i in range(WORD_COUNT))
    )
    numbers = np.random.default_rng(0).normal(0, 0.4, (1000, VECTOR_WIDTH))
    lines = itertools.cycle([" ".join(f"{x:.5g}" for x in vector) for vector in numbers])
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{word} {next(lines)}\n" for word in itertools.islice(words, WORD_COUNT))
    os.sync()
    return path


def load_vectors_naively(questions: Path, vectors: Path) -> dict[str, list[float]]:
    with (gzip.open if questions.suffix == ".gz" else open)(questions, "rb") as file:
        articles = json.load(file)["data"]
    vocabulary = set()
    for paragraph in (paragraph for article in articles for paragraph in article["paragraphs"]):
        for text in [paragraph["context"], *(entry["question"] for entry in paragraph["qas"])]:
            vocabulary.update(re.findall(r"\w+|\S", text))
    table = {}
    with vectors.open(encoding="utf-8") as file:
        for line in file:
            word, *numbers = line.split(" ")
            vector = [float(number) for number in numbers]
            if word in vocabulary:
                table[word] = vector
    return table


def write_question_copies(directory: Path, questions: list[Question], copy_count: int) -> Path:
    path = directory / f"{copy_count}.jsonl"
    with path.open("w") as file:
        for copy_index, question in itertools.product(range(copy_count), questions):
            answers = [{"text": text, "answer_start": start} for text, start in question.answers]
            record = {
                "id": f"{question.id}-{copy_index}",
                "context": f"{question.passage} {copy_index}",
            }
            print(json.dumps(record | {"question": question.text, "answers": answers}), file=file)
    return path
