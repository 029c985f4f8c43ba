"""A Hugging Face encoder's files in the cache, where offline compute nodes read them."""

import json
import subprocess
import sys
from pathlib import Path

from qa_dist.data.tokens import Tokeniser
from qa_dist.errors import InputError
from qa_dist.storage import Record, get_last_line

PRETRAINED_TOKENS = "pretrained"
WEIGHT_PATTERNS = ("model*.safetensors*", "pytorch_model*.bin*")  # in order of preference


class Provenance(Record):
    """source.json, which `pretrained_import` writes beside the files."""

    content: str  # a hash of the original files
    location: str  # a directory, or a name with its commit
    max_tokens: int  # in one input


def import_pretrained(name: str, directory: Path) -> Provenance:
    """In a subprocess, because `transformers` imports torch."""
    print(f"fetching {name}", file=sys.stderr)
    command = [sys.executable, "-m", "qa_dist.data.pretrained_import", name, str(directory)]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        raise InputError(f"model.pretrained={name!r}: {get_last_line(process.stderr)}")
    return Provenance.read(directory / "source.json")


class SubwordTokeniser(Tokeniser):
    """Its tokens are the decimal ids of the model's vocabulary."""

    def __init__(self, directory: Path) -> None:
        from tokenizers import Tokenizer

        self._tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True  # "[SEP]" in a passage is only text
        self.padding_id = json.loads((directory / "config.json").read_bytes()).get("pad_token_id")

    def tokenise(self, text: str) -> list[str]:
        return self.tokenise_with_offsets(text.strip())[0]

    def tokenise_with_offsets(self, text: str) -> tuple[list[str], list[int]]:
        valid_text = text.encode(errors="replace").decode()  # lone surrogates become "?"
        encoding = self._tokenizer.encode(valid_text, add_special_tokens=False)
        offsets, previous_end = list[int](), 0
        for start, end in encoding.offsets:
            # Byte-level tokens of one character share its span, which the first of them keeps.
            start, end = max(start, previous_end), max(end, previous_end)
            while start < end and text[start].isspace():  # SentencePiece includes the space
                start += 1
            offsets += start, end
            previous_end = end
        return list(map(str, encoding.ids)), offsets

    def get_pair_template(self) -> list[tuple[int | None, int]]:
        """The id and the type id of each token of a pair. The two texts have None as their id."""
        pair = self._tokenizer.encode("a", "a")
        template, seen_texts = [], set()
        for token, type_id, text in zip(pair.ids, pair.type_ids, pair.sequence_ids, strict=True):
            if text is None or text not in seen_texts:
                template.append((token if text is None else None, type_id))
            seen_texts.add(text)
        return template
