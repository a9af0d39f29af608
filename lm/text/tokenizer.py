"""Convert text to tokens and back. One token both ends a document and starts the next."""

import codecs
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from lm.errors import UserError, get_first_line
from lm.hub_client import use_download_client
from lm.text.cleaning import END_OF_TEXT

END_TOKENS = (END_OF_TEXT, "</s>", "<|end_of_text|>", "<eos>", "[SEP]")


class Tokenizer:
    """Wraps a Hugging Face tokenizer, given as the contents of its tokenizer.json."""

    def __init__(self, json: str) -> None:
        self.json = json
        try:
            self._backend = tokenizers.Tokenizer.from_str(json)
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(get_first_line(error)) from error
        self._backend.no_padding()
        self._backend.no_truncation()
        self._byte_tokens: dict[int, int] = {}  # byte -> token, for byte fallback as in Llama
        for byte in range(256):
            if (token := self._backend.token_to_id(f"<0x{byte:02X}>")) is not None:
                self._byte_tokens[byte] = token
        self._token_bytes = {token: bytes([byte]) for byte, token in self._byte_tokens.items()}
        if isinstance(self._backend.model, models.BPE):
            self._backend.model.dropout = None  # or the same text would get random tokens
        if all(self._backend.token_to_id(token) is None for token in END_TOKENS):
            self._backend.add_special_tokens([END_OF_TEXT])
        # A user who types <|endoftext|> gets those characters, not the end of the story.
        self._backend.encode_special_tokens = True
        self.end: int = next(i for i in map(self._backend.token_to_id, END_TOKENS) if i is not None)
        self.end_text = str(self._backend.id_to_token(self.end))
        self.size: int = max(self._backend.get_vocab().values()) + 1

    @classmethod
    def fit(cls, texts: Iterable[str], vocab_size: int) -> Self:
        """Train a byte-level BPE. It starts from all 256 bytes, so no character is unknown."""
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            special_tokens=[END_OF_TEXT],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(texts, trainer)
        return cls(backend.to_str())

    @classmethod
    def load(cls, name: str) -> Self:
        """Load a tokenizer.json, a directory that holds one, or a model on the Hub."""
        path = Path(name).expanduser()
        try:
            if not path.exists() and path.suffix != ".json":
                from huggingface_hub import hf_hub_download

                with use_download_client():
                    path = Path(hf_hub_download(name, "tokenizer.json"))
            return cls((path / "tokenizer.json" if path.is_dir() else path).read_text("utf-8-sig"))
        except Exception as error:  # the Hub client's errors share no base class
            raise UserError(
                f"Could not load the tokenizer {name}: {get_first_line(error)}."
            ) from error

    def to_export_json(self) -> str:
        """Return a tokenizer.json that prepends the end-of-text token, as the model expects."""
        exported = tokenizers.Tokenizer.from_str(self._backend.to_str())
        exported.post_processor = processors.TemplateProcessing(
            single=[self.end_text, "$A"],
            pair=[self.end_text, "$A", "$B"],
            special_tokens=[(self.end_text, self.end)],
        )
        return str(exported.to_str())

    def encode(self, text: str) -> list[int]:
        return self.encode_all([text])[0]

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        try:
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:  # the library raises nothing narrower
            if (unknown := self._find_unencodable(texts)) is None:
                raise
            raise UserError(
                f"The tokenizer cannot encode {unknown[:40]!r}: it is not in the vocabulary, "
                "which has no unknown token."
            ) from error
        return [encoding.ids for encoding in encodings]

    def encode_after(self, before: list[int], text: str) -> list[int]:
        """Return tokens that decode to exactly `text` when they follow the tokens `before`."""
        start = self.decode(before)
        # If a token would span the join, encode the text after something else. With nothing before
        # it, many tokenizers would take it for a new word.
        for prefix in (start, "", "\n", ".", "0"):
            with suppress(UserError):
                tokens = self.encode(prefix + text)[len(self.encode(prefix)) :]
                if self.decode(before + tokens).lstrip(" ") == (start + text).lstrip(" "):
                    return tokens
        raise UserError(f"The tokenizer cannot encode {text[:40]!r} after that prompt.")

    def decode(self, tokens: list[int]) -> str:
        return str(self._backend.decode(self._replace_invalid_bytes(tokens)))

    def decode_stream(self, tokens: Iterable[int], after: list[int] | None = None) -> Iterator[str]:
        """Yield the text that each token adds, which is empty if it ends inside a character."""
        stream = decoders.DecodeStream(ids=after or [], skip_special_tokens=True)
        utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        for token in tokens:
            valid_tokens = self._complete_characters(token, utf8)
            yield "".join(stream.step(self._backend, valid) or "" for valid in valid_tokens)

    def lost_fraction(self, texts: list[str]) -> float:
        """Return the fraction of the characters that encoding and then decoding changes.

        Above zero, a model is scored on an easier text than the real one, so its bits per byte
        cannot be compared with another's. Characters are counted and not aligned, so this is a
        lower bound, but it is zero only if every text round-trips, apart from leading spaces.
        """
        lost = total = 0
        for text, tokens in zip(texts, self.encode_all(texts), strict=True):
            # Many tokenizers add or remove a space at the start, which loses nothing.
            original, decoded = text.lstrip(" "), self.decode(tokens).lstrip(" ")
            total += len(original)
            if decoded != original:
                before, after = Counter(original), Counter(decoded)
                changed = max(1, (before - after).total(), (after - before).total())
                lost += min(changed, len(original))
        return lost / max(1, total)

    def _replace_invalid_bytes(self, tokens: list[int]) -> list[int]:
        if not self._byte_tokens:
            return tokens
        utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        valid = [new for token in tokens for new in self._complete_characters(token, utf8)]
        return valid + self._encode_bytes(utf8.decode(b"", final=True))

    def _complete_characters(self, token: int, utf8: codecs.IncrementalDecoder) -> list[int]:
        """Buffer byte tokens until they form a character, and turn invalid ones into U+FFFD.

        Given one invalid byte, the library would replace the whole run of byte tokens around it,
        and its stream would fail on text that it had already returned.
        """
        if token in self._token_bytes:
            return self._encode_bytes(utf8.decode(self._token_bytes[token]))
        return [*self._encode_bytes(utf8.decode(b"", final=True)), token]

    def _encode_bytes(self, text: str) -> list[int]:
        return [self._byte_tokens[byte] for byte in text.encode() if byte in self._byte_tokens]

    def _find_unencodable(self, texts: list[str]) -> str | None:
        """Return the first character, or else word, that the tokenizer fails on."""
        known = set("".join(self._backend.get_vocab()))
        for text in filter(self._fails_to_encode, texts):
            for word in filter(self._fails_to_encode, re.findall(r"\S+|\s", text)):
                unknown = (char for char in word if char not in known)
                return next(filter(self._fails_to_encode, unknown), word)
            return text
        return None

    def _fails_to_encode(self, text: str) -> bool:
        try:
            self._backend.encode(text, add_special_tokens=False)
        except Exception:  # the library raises nothing narrower
            return True
        return False
