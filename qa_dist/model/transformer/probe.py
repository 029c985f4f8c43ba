"""Run an encoder on a CPU, to find its limits or refuse it before a job is queued.

python -m qa_dist.model.transformer.probe DIRECTORY [NAME]

With NAME, the encoder is first imported into DIRECTORY. The report is written there.
"""

import copy
import inspect
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from qa_dist.config.schema import ModelConfig
from qa_dist.data.encoding.corpus import encode_corpus
from qa_dist.data.encoding.subwords import SubwordTokenizer
from qa_dist.data.examples.windows import Windows, WindowShape
from qa_dist.data.formats.layouts import Question
from qa_dist.data.store.pretrained import InputFormat, ProbeReport, get_report_path
from qa_dist.data.store.pretrained_import import import_model
from qa_dist.errors import InputError
from qa_dist.model.core.transfer import upload_arrays
from qa_dist.model.ops.precision import autocast
from qa_dist.model.transformer.batches import SubwordBatch, SubwordFeaturizer
from qa_dist.model.transformer.freezing import find_layers
from qa_dist.model.transformer.network import TransformerNetwork, build_encoder, read_encoder_config

_CPU = torch.device("cpu")
# These bound the time and memory on a login node. Few CPUs compute in 16 bits at speed.
_MAX_LAYERS = 2
_MAX_TRIAL_TOKENS = 1024
_SHORT_TRIAL_TOKENS = 16
_DEFAULT_MAX_TOKENS = 512  # for an encoder that declares no limit
_MAX_RESERVED_POSITIONS = 8  # RoBERTa's descendants reserve pad_token_id + 1
_TOLERANCE = 1e-3
_QUESTION = "a"
_PASSAGE = "1 is in the old harbour. "


class _Trial(NamedTuple):
    """A full window and a padded one, as our batch and as the stock tokenizer gives them."""

    batch: SubwordBatch
    stock_inputs: dict[str, Tensor]


class _InputEmbeddedError(Exception):
    """It ends a forward pass once the positions have been looked up."""


def probe_encoder(directory: Path) -> ProbeReport:
    """Raise InputError if the encoder cannot train, or would give wrong answers."""
    probe = _Probe(directory)
    probe.check_tokenizer()
    short_trial = probe.build_trial(_SHORT_TRIAL_TOKENS)
    probe.check_first_token(short_trial)
    new_head_keys = probe.check_weights(short_trial)
    max_tokens = probe.find_max_tokens(short_trial)
    full_trial = probe.build_trial(min(max_tokens, _MAX_TRIAL_TOKENS))
    probe.compare_with_stock_model(full_trial)
    probe.compute_gradients(full_trial, "fp32")
    precision_errors = {}
    for precision in ("fp16", "bf16"):
        try:
            probe.compute_gradients(short_trial, precision)
        except (RuntimeError, InputError) as error:
            precision_errors[precision] = _describe_error(error)
    return ProbeReport(
        max_tokens=max_tokens,
        has_type_ids=probe.has_type_ids,
        unknown_id=probe.tokenizer.unk_token_id,
        layer_count=probe.config.num_hidden_layers if find_layers(probe.network.model) else 0,
        new_head_keys=new_head_keys,
        precision_errors=precision_errors,
    )


class _Probe:
    def __init__(self, directory: Path) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(
            directory, trust_remote_code=False, padding_side="right"
        )
        self.subword_tokenizer = SubwordTokenizer(directory)
        self.config = read_encoder_config(directory)
        self.missing_keys, self.unexpected_keys = _compare_checkpoint(directory, self.config)
        shallow_config = _limit_depth(self.config)
        self.network = TransformerNetwork(
            ModelConfig(), build_encoder(copy.deepcopy(shallow_config), directory)
        )
        self.stock_model = transformers.AutoModelForQuestionAnswering.from_config(
            shallow_config, dtype=torch.float32, attn_implementation="eager"
        ).eval()
        self.stock_model.load_state_dict(self.network.model.state_dict())
        self.has_type_ids = (
            "token_type_ids" in self.tokenizer.model_input_names
            and "token_type_ids" in inspect.signature(self.stock_model.forward).parameters
            and getattr(self.config, "type_vocab_size", None) != 1
        )

    def check_tokenizer(self) -> None:
        if self.subword_tokenizer.get_pair_template()[0][0] is None:
            raise InputError(
                "its tokenizer puts no special token before the question, and that token has to "
                "stand for 'no answer'; decoders and XLNet are not supported"
            )
        # Text never gives a special token.
        text_ids = set(self.tokenizer.get_vocab().values()) - set(self.tokenizer.all_special_ids)
        if max(text_ids) >= self.config.vocab_size:
            raise InputError(
                f"its tokenizer has {len(self.tokenizer):,} tokens, but the model has vocab_size="
                f"{self.config.vocab_size}; call resize_token_embeddings, and save the model again"
            )

    def build_trial(self, length: int) -> _Trial:
        passages = [_PASSAGE * length, _QUESTION]
        questions = [Question("", passage, _QUESTION, None) for passage in passages]
        corpus = encode_corpus(questions, self.subword_tokenizer)
        special_count = self.tokenizer.num_special_tokens_to_add(pair=True)
        window_size = length - len(corpus.questions[0]) - special_count
        windows = Windows(corpus, WindowShape(window_size, overlap=0))
        input_format = InputFormat(max_tokens=length, has_type_ids=self.has_type_ids)
        featurizer = SubwordFeaturizer(windows, self.subword_tokenizer, input_format, _CPU)
        indices = featurizer.compute_indices(np.array([0, len(windows) - 1]))
        batch = featurizer.build_batch(upload_arrays(indices, _CPU))

        encoding = self.tokenizer(
            [_QUESTION] * 2,
            passages,
            truncation="only_second",
            max_length=length,
            padding=True,
            return_attention_mask=True,
            return_tensors="pt",
        )
        return _Trial(batch, {name: encoding[name] for name in batch.get_encoder_inputs()})

    @torch.no_grad()
    def check_first_token(self, trial: _Trial) -> None:
        """Refuse causal attention, under which the two passages give the first token one score."""
        logits = [
            self.stock_model(
                **{name: rows[[row]] for name, rows in trial.stock_inputs.items()}
            ).start_logits[0, 0]
            for row in (0, 1)
        ]
        if logits[0] == logits[1]:
            raise InputError(
                f"the first token of this {self.config.model_type} stands for 'no answer', but "
                "cannot attend to the passage; decoders are not supported"
            )

    def check_weights(self, trial: _Trial) -> list[str]:
        """Return the head's missing keys. Other missing weights must be unused, as a pooler is."""
        self.compute_gradients(trial, "fp32")
        model = self.network.model
        unused_keys = {key for key, weight in model.named_parameters() if weight.grad is None}
        keys = sorted(self.missing_keys - unused_keys)
        if encoder_keys := [key for key in keys if key.startswith(f"{model.base_model_prefix}.")]:
            message = f"its checkpoint lacks the weights {_format_keys(encoder_keys)}"
            if self.unexpected_keys:
                message += f"; it has the unknown keys {_format_keys(sorted(self.unexpected_keys))}"
            raise InputError(message)
        return keys

    def find_max_tokens(self, trial: _Trial) -> int:
        """Return the longest input that has position embeddings."""
        declared_count = getattr(self.config, "max_position_embeddings", None) or 0
        if declared_count <= 0:
            return _DEFAULT_MAX_TOKENS
        for length in range(declared_count, declared_count - _MAX_RESERVED_POSITIONS, -1):
            if self._can_embed(trial.batch.tokens[0], length):
                return length
        return declared_count  # the full trial gives the cause

    @torch.no_grad()
    def compare_with_stock_model(self, trial: _Trial) -> None:
        outputs = self.stock_model(**trial.stock_inputs)
        is_token = trial.stock_inputs["attention_mask"].bool()
        expected = torch.stack([outputs.start_logits, outputs.end_logits], dim=2)[is_token]
        actual = self.network.eval().compute_scores(trial.batch)[is_token]
        if not torch.allclose(actual, expected, _TOLERANCE, _TOLERANCE):
            raise InputError(
                f"its logits differ by {(actual - expected).abs().max():.2g} from those of the "
                f"stock {self.config.model_type}, so its attention or inputs are not supported"
            )

    def compute_gradients(self, trial: _Trial, precision: str) -> None:
        self.network.train().zero_grad()
        with autocast(_CPU, precision):
            logits = self.network(trial.batch)
        loss = -logits.log_softmax(dim=2)[:, :, 1].mean()
        loss.backward()
        gradients = [weight.grad for weight in self.network.parameters() if weight.grad is not None]
        if not all(tensor.isfinite().all() for tensor in [loss, *gradients]):
            raise InputError(f"its loss or gradients are not finite in {precision}")

    @torch.no_grad()
    def _can_embed(self, tokens: Tensor, length: int) -> bool:
        """Stop at the first linear layer, since attention over a long input needs gigabytes."""

        def stop_at_linear_layer(module: nn.Module, _: object) -> None:
            if isinstance(module, nn.Linear):
                raise _InputEmbeddedError

        # Only a passage token repeats, because Longformer counts the separators.
        counts = torch.ones_like(tokens)
        counts[-2] += length - len(tokens)
        input_ids = tokens.repeat_interleave(counts)[None]
        try:
            with nn.modules.module.register_module_forward_pre_hook(stop_at_linear_layer):
                self.network.model(input_ids=input_ids, attention_mask=torch.ones_like(input_ids))
        except _InputEmbeddedError:
            pass
        except (IndexError, RuntimeError):
            return False
        return True


def _compare_checkpoint(
    directory: Path, config: transformers.PreTrainedConfig
) -> tuple[set[str], set[str]]:
    """Return the keys that the checkpoint lacks, and those that the model lacks."""
    _, loading_info = transformers.AutoModelForQuestionAnswering.from_pretrained(
        directory,
        config=copy.deepcopy(config),
        dtype="auto",  # so that the file is mapped, not converted
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        trust_remote_code=False,
    )
    if keys := sorted(key for key, *_ in loading_info["mismatched_keys"]):
        raise InputError(f"the shapes of {_format_keys(keys)} differ from those in config.json")
    return set(loading_info["missing_keys"]), set(loading_info["unexpected_keys"])


def _limit_depth(config: transformers.PreTrainedConfig) -> transformers.PreTrainedConfig:
    """Return a copy of `config` with the lowest layers, and their entries of per-layer lists."""
    shallow_config = copy.deepcopy(config)
    depth_key = config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    depth = vars(config).get(depth_key, 0)
    if depth > _MAX_LAYERS:
        setattr(shallow_config, depth_key, _MAX_LAYERS)
        for key, value in vars(config).items():
            if isinstance(value, list) and len(value) == depth:
                setattr(shallow_config, key, value[:_MAX_LAYERS])
    return shallow_config


def _format_keys(keys: Sequence[str]) -> str:
    return ", ".join(keys[:2]) + (f" and {len(keys) - 2:,} more" if keys[2:] else "")


def _describe_error(error: Exception) -> str:
    message = " ".join(str(error).split())
    return message if isinstance(error, InputError) else f"{type(error).__name__}: {message}"


def main(directory: str, name: str | None = None) -> None:
    try:
        if name:
            import_model(name, Path(directory))
        probe_encoder(Path(directory)).write(get_report_path(Path(directory)))
    except Exception as error:  # the caller shows one line, whichever library raised
        sys.exit(_describe_error(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
