"""Build tiny Hugging Face encoders with random weights, each with its family's real tokenizer."""

import json

import tokenizers
import torch
import transformers

from qa_dist.data import synthetic

FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta")
_ROBERTA_TOKENS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


def train_tokenizer(family):
    paragraphs = synthetic.generate_questions(40, seed=0)["data"][0]["paragraphs"]
    texts = [each["context"] for each in paragraphs]
    texts += [entry["question"] for each in paragraphs for entry in each["qas"]]
    if family == "roberta":
        trained = tokenizers.ByteLevelBPETokenizer()
        trained.train_from_iterator(texts, 420, special_tokens=_ROBERTA_TOKENS, show_progress=False)
        merges = list(map(tuple, json.loads(trained.to_str())["model"]["merges"]))
        return transformers.RobertaTokenizer(vocab=trained.get_vocab(), merges=merges)
    if family == "xlm-roberta":
        trained = tokenizers.SentencePieceUnigramTokenizer()
        options = {"special_tokens": _ROBERTA_TOKENS, "unk_token": "<unk>", "show_progress": False}
        trained.train_from_iterator(texts, 150, **options)
        pieces = list(map(tuple, json.loads(trained.to_str())["model"]["vocab"]))
        return transformers.XLMRobertaTokenizer(vocab=pieces)
    trained = tokenizers.BertWordPieceTokenizer()
    trained.train_from_iterator(texts, 200, show_progress=False)
    return transformers.BertTokenizer(vocab=trained.get_vocab())


def write_tiny_encoder(directory, family="bert", max_positions=130):
    tokenizer = train_tokenizer(family)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes["hidden_dim" if family == "distilbert" else "intermediate_size"] = 32
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(tokenizer),
        pad_token_id=tokenizer.pad_token_id,
        max_position_embeddings=max_positions,
        **sizes,
    )
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory
