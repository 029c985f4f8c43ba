"""Build an encoder of BERT-base's shape without a download."""

from pathlib import Path

import tokenizers
import torch
import transformers

from qa_dist.config.site import load_site
from qa_dist.data.questions import QuestionReader
from qa_dist.data.shards import find_dataset


def write_base_encoder(directory: Path) -> Path:
    """Write random weights, and a vocabulary learned from SQuAD, which gives realistic lengths."""
    config = transformers.BertConfig()
    questions = QuestionReader(find_dataset("squad-1.1-train", load_site()))
    passages = dict.fromkeys(question.passage for question in questions)
    word_pieces = tokenizers.BertWordPieceTokenizer()
    word_pieces.train_from_iterator(passages, config.vocab_size, show_progress=False)
    transformers.BertTokenizer(vocab=word_pieces.get_vocab()).save_pretrained(directory)
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(directory)
    return directory
