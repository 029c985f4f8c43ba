"""qa-dist predict: answer one question, or a file of them."""

import json
from argparse import Namespace
from dataclasses import asdict

import qa_dist
from qa_dist.config.site import load_site
from qa_dist.data.cache import read_corpus
from qa_dist.data.questions import QuestionReader
from qa_dist.data.shards import find_dataset
from qa_dist.errors import InputError
from qa_dist.runs.process import configure_allocator
from qa_dist.storage import write_text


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
