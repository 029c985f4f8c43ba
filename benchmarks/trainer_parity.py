"""Fine-tune MiniLM here and with the Trainer of `transformers`, at the same settings.

    python -m benchmarks.trainer_parity DIRECTORY trainer
    qa-dist sweep --grid DIRECTORY/grid.yaml

The first writes samples of SQuAD 1.1, a grid, and the Trainer's predictions, which the grid ranks
as an outside system's seeds. Without `trainer`, it writes only the samples and the grid.
"""

import json
import sys
from pathlib import Path

import torch
import transformers
import yaml

from benchmarks.common import write_sample
from fixtures import transformers_reference as reference
from qa_dist.data.formats.layouts import Question

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SEEDS = 1, 2
QUESTION_COUNTS = {"train": 5000, "dev": 1000}
WINDOW_SIZE = 320
OVERLAP = 128
MAX_SPAN = 30
TRAIN = {"epochs": 1, "batch_size": 16, "lr": 2e-4, "weight_decay": 0.01, "warmup_fraction": 0.1}
GRID = {
    "base": "transformer",
    "seeds": list(SEEDS),
    "data": {role: f"{role}.jsonl" for role in QUESTION_COUNTS}
    | {"max_passage_tokens": WINDOW_SIZE, "window_overlap": OVERLAP},
    "model": {"pretrained": ENCODER, "max_span": MAX_SPAN},
    "train": TRAIN,
    "variants": {
        "full": {},
        "lora": {"model.lora_rank": 8, "train.lr": 2e-3},
        "hybrid": {"model.hybrid": True, "model.modeling_layers": 1, "train.head_lr": 1e-3},
    },
    "exclude": [{"variant": ["lora", "hybrid"], "train.seed": SEEDS[1]}],
    "predictions": {"Trainer": {"dev": [f"trainer-{seed}.json" for seed in SEEDS]}},
}


def split_windows(tokenizer, question: Question) -> list:
    max_length = reference.get_max_length(tokenizer, question.text, WINDOW_SIZE)
    return reference.split_windows(tokenizer, question.text, question.passage, max_length, OVERLAP)


def train_reference(tokenizer, questions: list[Question], seed: int, directory: Path):
    features = []
    for question in questions:
        gold = question.answers[0]
        for window in split_windows(tokenizer, question):
            start, end = reference.find_label(window, gold.start, gold.start + len(gold.text))
            inputs = {"input_ids": window.ids, "token_type_ids": window.type_ids}
            features.append(inputs | {"start_positions": start, "end_positions": end})
    transformers.set_seed(seed)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(ENCODER, dtype=torch.float32)
    arguments = transformers.TrainingArguments(
        output_dir=str(directory / "trainer"),
        per_device_train_batch_size=TRAIN["batch_size"],
        num_train_epochs=TRAIN["epochs"],
        learning_rate=TRAIN["lr"],
        weight_decay=TRAIN["weight_decay"],
        warmup_steps=TRAIN["warmup_fraction"],
        train_sampling_strategy="group_by_length",
        save_strategy="no",
        seed=seed,
    )
    collator = transformers.DataCollatorWithPadding(tokenizer)
    transformers.Trainer(model, arguments, collator, features).train()
    return model.cpu().eval()


def main(directory: Path, runs_trainer: bool) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    train, dev = (
        write_sample(role, count, directory / f"{role}.jsonl")
        for role, count in QUESTION_COUNTS.items()
    )
    grid = {key: value for key, value in GRID.items() if runs_trainer or key != "predictions"}
    (directory / "grid.yaml").write_text(yaml.safe_dump(grid, sort_keys=False))
    for seed in SEEDS if runs_trainer else ():
        if not (file := directory / f"trainer-{seed}.json").exists():
            tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
            model = train_reference(tokenizer, train, seed, directory)
            answers = {
                question.id: reference.find_answer(
                    model,
                    tokenizer,
                    split_windows(tokenizer, question),
                    question.passage,
                    MAX_SPAN,
                    can_abstain=False,
                    candidate_count=20,
                )
                for question in dev
            }
            file.write_text(json.dumps(answers))


if __name__ == "__main__":
    main(Path(sys.argv[1]), "trainer" in sys.argv[2:])
