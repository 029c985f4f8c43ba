"""`answer_batch` with an encoder, against a plain Transformers loop that sorts by length."""

import tempfile
from pathlib import Path

import torch
import transformers

import qa_dist
from benchmarks.common import DEVICE, BenchmarkIteration, measure_throughput, write_sample
from benchmarks.large_models import start_module, wait_for_peak
from benchmarks.tables import print_header, print_row
from qa_dist.model.ops.precision import autocast, resolve_precision
from qa_dist.model.serving.export import export_for_transformers

ENCODERS = {  # and the questions of one call
    "sentence-transformers/all-MiniLM-L6-v2": 200,
    "distilbert/distilbert-base-cased-distilled-squad": 64,
}
ITERATION_COUNT = 2
BATCH_SIZE = 16
MAX_SPAN = 30


def benchmark_encoder_answers() -> None:
    print_header("questions/s", "Transformers", "qa_dist", "× Transformers")
    for encoder, question_count in ENCODERS.items():
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            questions = write_sample("dev", question_count, directory / "asked.jsonl")
            examples = [{"context": item.passage, "question": item.text} for item in questions]
            write_sample("train", 2, file := directory / "few.jsonl")
            settings = f"model.pretrained={encoder}", f"model.max_span={MAX_SPAN}"
            data = f"data.train={file}", f"data.dev={file}"
            wait_for_peak(
                [start_module("qa_dist", "train", "--out", directory / "run", *settings, *data)]
            )
            export_for_transformers(directory / "run", directory / "export")
            implementations = {
                "stock": (build_stock_iteration, directory / "export", examples),
                "qa_dist": (build_qa_dist_iteration, directory / "run", examples),
            }
            stock, ours = measure_throughput(implementations, range(ITERATION_COUNT)).values()
        print_row(encoder.partition("/")[2], f"{stock:.1f}", f"{ours:.1f}", f"{ours / stock:.2f}")


def build_qa_dist_iteration(run: Path, examples: list[dict]) -> BenchmarkIteration:
    reader = qa_dist.load(run)
    reader.answer_batch(examples[:BATCH_SIZE])
    return lambda _: len(reader.answer_batch(examples))


def build_stock_iteration(directory: Path, examples: list[dict]) -> BenchmarkIteration:
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(directory).to(DEVICE)
    precision = resolve_precision("auto", DEVICE, kernels="stock")

    @torch.inference_mode()
    def answer_examples(examples: list[dict]) -> dict[int, tuple[float, str]]:
        windows = tokenizer(
            *([example[key] for example in examples] for key in ("question", "context")),
            truncation="only_second",
            max_length=384,
            stride=128,
            return_overflowing_tokens=True,
        )
        answers = {}
        order = sorted(range(len(windows.input_ids)), key=lambda row: len(windows.input_ids[row]))
        for first in range(0, len(order), BATCH_SIZE):
            rows = order[first : first + BATCH_SIZE]
            inputs = {
                key: [windows[key][row] for row in rows] for key in tokenizer.model_input_names
            }
            with autocast(DEVICE, precision):
                outputs = model(**tokenizer.pad(inputs, return_tensors="pt").to(DEVICE))
            for row, starts, ends in zip(
                rows, outputs.start_logits, outputs.end_logits, strict=True
            ):
                offset = windows.sequence_ids(row).index(1)
                passage = slice(offset, len(windows.input_ids[row]) - 1)
                products = starts[passage, None].float().exp() * ends[None, passage].float().exp()
                score, index = products.triu().tril(MAX_SPAN - 1).flatten().max(dim=0)
                start, end = (
                    windows.token_to_chars(row, offset + token)
                    for token in divmod(int(index), len(products))
                )
                example = windows.overflow_to_sample_mapping[row]
                answer = float(score), examples[example]["context"][start.start : end.end]
                answers[example] = max(answer, answers.get(example, answer))
        return answers

    answer_examples(examples[:BATCH_SIZE])
    return lambda _: len(answer_examples(examples))
