"""Build tiny Hugging Face encoders with random weights and trained tokenizers."""

import json
from functools import cache

import tokenizers
import torch
import transformers

from qa_dist.data.formats import synthetic

_ROBERTA_TOKENS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
_BERT_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
_RELATIVE_ATTENTION = {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}
FAMILIES = {  # the tokenizer's class, and the config's options
    "albert": ("XLMRobertaTokenizer", {"embedding_size": 16}),
    "bert": ("BertTokenizer", {}),
    "big_bird": ("BertTokenizer", {}),
    "camembert": ("XLMRobertaTokenizer", {}),
    "data2vec-text": ("RobertaTokenizer", {}),
    "deberta": ("RobertaTokenizer", _RELATIVE_ATTENTION),
    "deberta-v2": ("DebertaV2Tokenizer", _RELATIVE_ATTENTION),
    "distilbert": ("BertTokenizer", {"hidden_dim": 32}),
    "electra": ("BertTokenizer", {"embedding_size": 16}),
    "longformer": ("RobertaTokenizer", {"attention_window": 8}),
    "luke": ("RobertaTokenizer", {"entity_vocab_size": 4, "entity_emb_size": 4}),
    "modernbert": ("RobertaTokenizer", {"num_hidden_layers": 4, "local_attention": 8}),
    "mpnet": ("RobertaTokenizer", {}),
    "roberta": ("RobertaTokenizer", {}),
    "splinter": ("SplinterTokenizer", {}),
    "xlm-roberta": ("XLMRobertaTokenizer", {}),
}


@cache
def train_tokenizer(class_name, extra_text=""):
    paragraphs = synthetic.generate_questions(40, seed=0)["data"][0]["paragraphs"]
    texts = [paragraph["context"] for paragraph in paragraphs]
    texts += [entry["question"] for paragraph in paragraphs for entry in paragraph["qas"]]
    texts += [extra_text] * 20
    tokenizer_class = getattr(transformers, class_name)
    if class_name == "RobertaTokenizer":
        trained = tokenizers.ByteLevelBPETokenizer()
        trained.train_from_iterator(texts, 420, special_tokens=_ROBERTA_TOKENS, show_progress=False)
        merges = list(map(tuple, json.loads(trained.to_str())["model"]["merges"]))
        return tokenizer_class(vocab=trained.get_vocab(), merges=merges)
    if class_name in ("XLMRobertaTokenizer", "DebertaV2Tokenizer"):
        trained = tokenizers.SentencePieceUnigramTokenizer()
        tokens = _ROBERTA_TOKENS if class_name == "XLMRobertaTokenizer" else _BERT_TOKENS
        trained.train_from_iterator(texts, 150, special_tokens=tokens, show_progress=False)
        pieces = list(map(tuple, json.loads(trained.to_str())["model"]["vocab"]))
        return tokenizer_class(vocab=pieces)
    trained = tokenizers.BertWordPieceTokenizer()
    trained.train_from_iterator(texts, 200, show_progress=False)
    return tokenizer_class(vocab=trained.get_vocab())


def write_tiny_encoder(directory, family="bert", max_positions=130, tokenizer=None, **options):
    """Save an encoder without a head. `options` are for its config."""
    class_name, family_options = FAMILIES.get(family, ("RobertaTokenizer", {}))
    tokenizer = tokenizer or train_tokenizer(class_name)
    config = transformers.AutoConfig.for_model(
        family,
        pad_token_id=tokenizer.pad_token_id,
        sep_token_id=tokenizer.sep_token_id,
        max_position_embeddings=max_positions,
        **({"vocab_size": len(tokenizer)} | _SIZES | family_options | options),
    )
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory
