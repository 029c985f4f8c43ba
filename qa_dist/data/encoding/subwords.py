"""Split text with a pretrained encoder's tokenizer, without importing `transformers`."""

import json
from pathlib import Path

from qa_dist.data.encoding.tokens import Tokenizer


class SubwordTokenizer(Tokenizer):
    """Its tokens are the decimal ids of the model's vocabulary."""

    def __init__(self, directory: Path) -> None:
        from tokenizers import Tokenizer

        self._tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True  # "[SEP]" in a passage is only text
        self.encoder_config = json.loads((directory / "config.json").read_bytes())

    def tokenize(self, text: str) -> list[str]:
        return self.tokenize_with_offsets(text.strip())[0]

    def tokenize_with_offsets(self, text: str) -> tuple[list[str], list[int]]:
        """Return the tokenizer's own offsets, in which several tokens may share a character."""
        valid_text = text.encode(errors="replace").decode()  # lone surrogates become "?"
        encoding = self._tokenizer.encode(valid_text, add_special_tokens=False)
        offsets = list[int]()
        for start, end in encoding.offsets:
            while start < end and text[start].isspace():  # SentencePiece includes the space
                start += 1
            offsets += start, end
        return list(map(str, encoding.ids)), offsets

    def get_pair_template(self) -> list[tuple[int | None, int]]:
        """Return the id and type id of each token of a pair. The two texts have the id None."""
        pair = self._tokenizer.encode("a", "a")
        template = []
        seen_texts = set()
        for token, type_id, text in zip(pair.ids, pair.type_ids, pair.sequence_ids, strict=True):
            if text is None or text not in seen_texts:
                template.append((token if text is None else None, type_id))
            seen_texts.add(text)
        return template
