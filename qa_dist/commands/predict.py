"""qa-dist predict: answer one question, or a file of them."""

import json
from argparse import Namespace
from dataclasses import asdict
from functools import partial
from pathlib import Path

import qa_dist
from qa_dist.config.site import load_site
from qa_dist.data.questions import QuestionReader
from qa_dist.data.shards import find_dataset
from qa_dist.data.store.cache import read_corpus
from qa_dist.errors import InputError
from qa_dist.runs.evaluations import PASSAGE_SCORES, SCORES
from qa_dist.runs.process import configure_allocator
from qa_dist.storage import check_output_file, write_text


def run_command(options: Namespace) -> None:
    given = {name for name in ("context", "question", "data", "out") if getattr(options, name)}
    if given == {"context", "question"}:
        reader = qa_dist.load(options.run_dir)
        answer = reader.answer(context=options.context, question=options.question)
        print(json.dumps(asdict(answer), ensure_ascii=False))
    elif given == {"data", "out"}:
        _predict_file(options)
    else:
        raise InputError("give either --context and --question, or --data and --out")


def _predict_file(options: Namespace) -> None:
    dataset = find_dataset(options.data, load_site())
    no_answer_path = options.no_answer_out or options.out.with_suffix(".na_probs.json")
    data_paths = {source.path.resolve() for source in dataset.sources}
    if len({options.out.resolve(), no_answer_path.resolve()} - data_paths) < 2:
        raise InputError(
            f"--out {str(options.out)!r}: the data and each output need their own file"
        )
    check_output_file(options.out, partial(_is_earlier_output, options.out, str))
    check_output_file(no_answer_path, partial(_is_earlier_output, no_answer_path, float))
    configure_allocator()
    reader = qa_dist.load(options.run_dir)
    corpus = read_corpus(QuestionReader(dataset, requires_ids=True), reader.encode_questions)
    ids = [corpus.get_record(example).id for example in range(len(corpus))]
    answers = dict(zip(ids, reader.answer_corpus(corpus), strict=True))
    write_text(options.out, json.dumps({key: answer.text for key, answer in answers.items()}))
    print(f"{len(answers):,} answers in {options.out}")
    if reader.model.can_abstain or options.no_answer_out:
        probabilities = {key: answer.no_answer_probability for key, answer in answers.items()}
        write_text(no_answer_path, json.dumps(probabilities))
        print(f"no-answer probabilities in {no_answer_path}")


def _is_earlier_output(path: Path, value_type: type, content: bytes) -> bool:
    """Recognize a file exactly as this command writes it, unless it belongs to a run."""
    if path.name.endswith("predictions.json") and any(
        path.with_name(name).exists() for name in (PASSAGE_SCORES, SCORES)
    ):
        return False
    try:
        values = json.loads(content)
    except ValueError:
        return not content
    return (
        isinstance(values, dict)
        and all(isinstance(value, value_type) for value in values.values())
        and json.dumps(values).encode() == content
    )
