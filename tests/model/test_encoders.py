"""Each family of encoders trains, or is refused in one line before a run starts."""

import json
import shutil

import pytest
import sentencepiece
import transformers
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel

from fixtures.tiny_encoders import FAMILIES, write_tiny_encoder
from qa_dist.data.store import pretrained
from qa_dist.data.store.cache import fetch_pretrained
from qa_dist.model.transformer import attention
from tests.helpers import ROOT, get_cli_error, invoke_cli, train_model

CASES = ROOT / "tests/cases"
LONE_SPACE_CASE = CASES / "21-lone-space-piece.jsonl"
LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.,?"
ROBERTA_TOKENS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
RESERVING_FAMILIES = {"camembert", "data2vec-text", "longformer", "luke", "mpnet", "roberta"}
RESERVING_FAMILIES |= {"xlm-roberta"}


def list_settings(encoder, file=LONE_SPACE_CASE):
    return f"model.pretrained={encoder}", f"data.train={file}", f"data.dev={file}"


def train_encoder(encoder, file, *overrides):
    settings = "train.lr=0.01", "train.warmup_steps=0", "train.eval_every=1000", "train.trackers=[]"
    settings += (*list_settings(encoder, file), "train.precision=fp32", *overrides)
    return train_model("transformer", encoder / "run", *settings)


def get_refusal(capsys, *settings):
    return get_cli_error(capsys, "prepare", "--config", "transformer", *settings)


def build_letter_tokenizer(**options):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS]
    tokens += [f"##{letter}" for letter in LETTERS]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False, **options)


def list_letter_pieces(special_tokens):
    """The two words have no piece with the space prefix, so each follows a lone "▁"."""
    pieces = [(token, 0.0) for token in special_tokens] + [("granite", -1.0), ("Velmora", -1.0)]
    return pieces + [(letter, -5.0) for letter in "▁" + LETTERS]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_trains_on_a_long_question_beside_a_full_window(tmp_path, family):
    encoder = write_tiny_encoder(tmp_path, family, max_positions=66)
    file = CASES / "26-long-question.jsonl"
    run = train_encoder(encoder, file, "train.epochs=3", "train.log_every=1")
    max_tokens = run.read_spec().data["pretrained"].max_tokens
    assert max_tokens == (64 if family in RESERVING_FAMILIES else 66)
    losses = [line.loss for line in run.read_metrics() if line.loss]
    assert losses[-1] < losses[0]


def test_a_span_after_a_lone_space_piece_keeps_its_first_letter(tmp_path):
    tokenizer = transformers.XLMRobertaTokenizer(vocab=list_letter_pieces(ROBERTA_TOKENS))
    encoder = write_tiny_encoder(tmp_path, "xlm-roberta", tokenizer=tokenizer)
    run = train_encoder(encoder, LONE_SPACE_CASE, "train.epochs=40")
    corpus = run.read_spec().data["train"].open_corpus()
    assert (corpus.answers[:, 0] == corpus.answers[:, 1]).all()  # the word, without the "▁"
    assert json.loads((run / "predictions.json").read_text()) == {"s1": "granite", "s2": "Velmora"}


def test_a_token_with_the_first_byte_of_an_answer_does_not_widen_it(tmp_path):
    merges = [
        ("ã", "ģ"),
        ("ãģ", "®"),
        ("ãģ®", "æ"),
    ]  # "の", and then the next character's first byte
    tokens = [*ROBERTA_TOKENS, *sorted(ByteLevel.alphabet()), *map("".join, merges)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = transformers.RobertaTokenizer(vocab=vocabulary, merges=merges)
    encoder = write_tiny_encoder(tmp_path, "roberta", tokenizer=tokenizer)
    run = train_encoder(encoder, CASES / "22-byte-pieces.jsonl", "train.epochs=40")
    assert json.loads((run / "predictions.json").read_text()) == {"b1": "橋", "b2": "港"}


def test_unknown_tokens_are_an_error_in_train_and_a_warning_in_dev(tmp_path, capsys):
    encoder = write_tiny_encoder(tmp_path, tokenizer=build_letter_tokenizer())
    file = CASES / "23-unknown-tokens.jsonl"
    assert "reads 81.8% of the tokens" in get_refusal(capsys, *list_settings(encoder, file))
    settings = *list_settings(encoder)[:2], f"data.dev={file}"
    output = invoke_cli(capsys, "prepare", "--config", "transformer", *settings).out
    assert f"\n{encoder} reads 0.0% of the tokens" in output
    assert f"warning: {encoder} reads 81.8% of the tokens" in output


def test_xlnet_is_refused(tmp_path, capsys):
    tokens = ["<unk>", "<s>", "</s>", "<cls>", "<sep>", "<pad>", "<mask>", "<eod>", "<eop>"]
    tokenizer = transformers.XLNetTokenizer(vocab=list_letter_pieces(tokens))
    config = transformers.XLNetConfig(vocab_size=len(tokenizer), d_model=8, n_layer=1, n_head=2)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert "no special token before the question" in get_refusal(capsys, *list_settings(tmp_path))


def test_a_tokenizer_that_outgrew_its_model_is_refused(tmp_path, capsys):
    write_tiny_encoder(tmp_path, tokenizer=(tokenizer := build_letter_tokenizer()))
    tokenizer.add_tokens(["Velmora"])
    tokenizer.save_pretrained(tmp_path)
    error = get_refusal(capsys, *list_settings(tmp_path))
    assert "has 136 tokens, but the model has vocab_size=135" in error


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("bert", {"is_decoder": True})])
def test_a_decoder_is_refused(tmp_path, capsys, family, options):
    write_tiny_encoder(tmp_path, family, **options)
    assert "cannot attend to the passage" in get_refusal(capsys, *list_settings(tmp_path))


def test_bidirectional_grouped_query_attention_trains(tmp_path):
    options = {"num_attention_heads": 4, "num_key_value_heads": 2, "attention_dropout": 0.1}
    encoder = write_tiny_encoder(tmp_path, "llama", is_causal=False, **options)
    assert train_encoder(encoder, LONE_SPACE_CASE, "train.epochs=30").read_result().em == 100


def test_attention_that_differs_from_the_stock_model_is_refused(tmp_path, capsys, monkeypatch):
    def attend_to_padding(module, query, key, value, mask, **options):
        return attention._attend(module, query, key, value, mask | True, **options)

    functions = transformers.AttentionInterface._global_mapping
    monkeypatch.setitem(functions, attention.ATTENTION_BACKEND, attend_to_padding)
    write_tiny_encoder(tmp_path, initializer_range=0.5)
    assert "from those of the stock bert" in get_refusal(capsys, *list_settings(tmp_path))


def test_a_precision_in_which_the_encoder_fails_is_refused(tmp_path, capsys):
    write_tiny_encoder(tmp_path, "deberta")
    error = get_refusal(capsys, *list_settings(tmp_path))
    assert "fails in fp16" in error
    assert error.endswith("set train.precision=fp32")


def test_a_checkpoint_with_prefixed_keys_is_refused(tmp_path, capsys):
    file = write_tiny_encoder(tmp_path) / "model.safetensors"
    save_file({f"module.{key}": weight for key, weight in load_file(file).items()}, file)
    error = get_refusal(capsys, *list_settings(tmp_path))
    assert "lacks the weights bert.embeddings.LayerNorm.bias" in error
    assert "unknown keys module.embeddings" in error


def test_a_missing_weight_of_a_high_layer_is_refused(tmp_path, capsys):
    file = write_tiny_encoder(tmp_path, num_hidden_layers=4) / "model.safetensors"
    weights = load_file(file)
    del weights["encoder.layer.3.output.dense.bias"]
    save_file(weights, file)
    error = get_refusal(capsys, *list_settings(tmp_path))
    assert "lacks the weights bert.encoder.layer.3.output.dense.bias" in error


def test_a_new_head_that_is_never_trained_is_refused(tmp_path, capsys):
    settings = *list_settings(write_tiny_encoder(tmp_path)), "train.epochs=0"
    error = get_cli_error(capsys, "train", *settings)
    assert "lacks qa_outputs.bias, qa_outputs.weight, so train.epochs=0" in error


def test_a_tokenizer_with_only_a_sentencepiece_model_is_converted(tmp_path):
    write_tiny_encoder(tmp_path, "deberta-v2")
    (tmp_path / "tokenizer.json").unlink()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LONE_SPACE_CASE.read_text().splitlines()),
        model_prefix=str(tmp_path / "spm"),
        vocab_size=70,
        control_symbols=["[PAD]", "[CLS]", "[SEP]", "[MASK]"],
        unk_piece="[UNK]",
        minloglevel=2,
    )
    run = train_encoder(tmp_path, LONE_SPACE_CASE, "train.epochs=30")
    assert run.read_result().em == 100


def test_a_hub_name_keeps_its_commit_when_the_code_changes(tmp_path, monkeypatch):
    commit = write_tiny_encoder(tmp_path / "commit-1", max_positions=77)  # unlike any cached one
    download = "qa_dist.data.store.pretrained_import.snapshot_download"
    monkeypatch.setattr(download, lambda *_, **__: commit)
    encoder, _ = fetch_pretrained("owner/encoder")
    commit = shutil.copytree(commit, tmp_path / "commit-2")
    monkeypatch.setattr(pretrained, "_hash_probe_code", lambda: "edited")
    assert fetch_pretrained("owner/encoder")[0] == encoder
    assert encoder.file == "owner/encoder@commit-1"
    assert (encoder.directory / "probe-edited.json").exists()
