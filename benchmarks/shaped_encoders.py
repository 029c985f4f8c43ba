"""Build encoders of well-known shapes without a download."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import tokenizers
import torch
import transformers

from qa_dist.config.site import load_site
from qa_dist.data.questions import QuestionReader
from qa_dist.data.shards import find_dataset

SHAPES = {
    "bert-base": {},
    "bert-large": {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_attention_heads": 16,
        "num_hidden_layers": 24,
    },
    "xlm-r-base": {"vocab_size": 250_002},
}


def write_encoder(directory: Path, shape: str = "bert-base") -> Path:
    """Write random weights, and a vocabulary learned from SQuAD, which gives realistic lengths."""
    # A child inherits its parent's peak memory, so the weights must not add to this process's.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(_write_files, directory, shape).result()
    return directory


def _write_files(directory: Path, shape: str) -> None:
    questions = QuestionReader(find_dataset("squad-1.1-train", load_site()))
    passages = dict.fromkeys(question.passage for question in questions)
    word_pieces = tokenizers.BertWordPieceTokenizer()
    word_pieces.train_from_iterator(passages, show_progress=False)
    transformers.BertTokenizer(vocab=word_pieces.get_vocab()).save_pretrained(directory)
    torch.manual_seed(0)
    transformers.BertModel(transformers.BertConfig(**SHAPES[shape])).save_pretrained(directory)
