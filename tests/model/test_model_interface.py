"""A model that shares nothing with BiDAF trains, resumes, scores and answers."""

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from qa_dist.data.encoding.tokens import TOKENIZERS
from qa_dist.data.examples.windows import LARGEST_WINDOW, Windows
from qa_dist.model.core.decoding import Spans
from qa_dist.model.serving.reader import Reader
from tests.helpers import assert_same_run, read_metrics, train_model

CPU = torch.device("cpu")
MAX_CHARACTERS = 256


class CharacterFeaturizer:
    """Its tokens are characters."""

    def __init__(self, corpus, device):
        self.windows, self.device = Windows(corpus, LARGEST_WINDOW), device

    def compute_indices(self, examples, for_inference=False, pad_to_bucket=False):
        corpus = self.windows.corpus
        texts = ["".join(corpus.get_passage_text(example).split()) for example in examples]
        characters = np.array(texts, f"U{MAX_CHARACTERS}").view(np.uint32).astype(np.int64)
        spans = self.windows.get_answers(examples).clip(min=0)
        return {"characters": characters.reshape(len(texts), -1), "spans": spans}

    def build_batch(self, indices):
        return indices

    def plan_inference(self, examples):
        return np.array_split(examples, min(3, len(examples)))


class CharacterScorer(nn.Embedding):
    def forward(self, batch):
        return (
            super()
            .forward(batch["characters"])
            .squeeze(2)
            .masked_fill(batch["characters"] == 0, -1e4)
        )


class CharacterModel:
    """Answers with the likeliest start."""

    can_abstain = False
    normalizes_windows = False
    tokenizer = TOKENIZERS["characters"]
    build_featurizer = CharacterFeaturizer

    def build_network(self):
        return CharacterScorer(128, 1)

    def compute_losses(self, outputs, batch):
        return nn.functional.cross_entropy(outputs, batch["spans"][:, 0], reduction="none")

    def find_spans(self, outputs, batch, count):
        score, first = outputs.log_softmax(1).max(1)
        return Spans(first, first, score, score, torch.zeros_like(score))

    def save(self, model_directory, precision):
        pass  # it has no settings


def test_the_trainer_and_the_reader_need_only_the_interface(
    tiny_config_path, tmp_path, monkeypatch
):
    model, settings = (
        CharacterModel(),
        ("train.optimizer=adam", "train.lr=0.3", "data.tokens=characters"),
    )
    monkeypatch.setattr("qa_dist.training.steps.step.create_model", lambda *_: model)
    train_model(tiny_config_path, tmp_path / "resumed", *settings, stop_after=3)
    run = train_model(tiny_config_path, tmp_path / "resumed", *settings)
    assert run.read_result().resumed_from_step == 4
    assert_same_run(run, train_model(tiny_config_path, tmp_path / "uninterrupted", *settings))
    losses = [line["loss"] for line in read_metrics(run) if "loss" in line]
    assert losses[-1] < losses[0] - 1

    network = model.build_network()
    network.load_state_dict(load_file(run / "model/weights.safetensors"))
    answer = Reader(model, network, CPU, "fp32").answer(context="in Lima", question="?")
    assert (answer.text, answer.start) == ("L", 3)
