"""Clean documents: whitespace, start and end markers, mis-decoded text and duplicates."""

import hashlib
import re
from contextlib import suppress
from functools import lru_cache

END_OF_TEXT = "<|endoftext|>"
END_MARKERS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "<EOS>", "[EOS]")
START_MARKERS = ("<|startoftext|>", "<|begin_of_text|>", "<s>", "<bos>", "<BOS>", "[BOS]", "<sos>")
MARKERS = END_MARKERS + START_MARKERS

# Mojibake is UTF-8 that was decoded as Windows-1252: one of ÂÃâ, and then continuation bytes.
CONTINUATION_BYTE = "[\x80-\xbf€‚ƒ„…†‡ˆ‰Š‹ŒŽ‘’“”•–—˜™š›œžŸ]"
MOJIBAKE = re.compile(f"[ÂÃ]{CONTINUATION_BYTE}|â€|â{CONTINUATION_BYTE}{{2}}")
# A correct word can look the same where it meets punctuation: “AMANHÃ”, «hâlâ…».
VALID_WORD_ENDING = re.compile(
    r"[ÂÃ](?<=[A-ZÀ-Þ“‘«].)(?:[…”’»›—®™\xa0]|[“‘–](?![A-Z]))|â(?<=[a-z].)[…”’»›—–\xa0]{2}"
)
# The third byte of ” has no Windows-1252 character, so it is often missing, as in TinyStories.
# ftfy would mistake the space after it for that byte, and produce a dagger.
TRUNCATED_CLOSING_QUOTE = re.compile(f"â€(?!{CONTINUATION_BYTE})")
NON_ASCII_SPAN = re.compile("[ -~]?[^\0-\x7f]+[ -~]?")  # with a neighbour on each side
MAX_FTFY_CHARS = 20_000


def normalize_whitespace(text: str) -> str:
    """Unify line ends and strip the whitespace around a document, but keep its indent."""
    text = text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff").rstrip()
    start = len(text) - len(text.lstrip())
    indent = text[:start].rpartition("\n")[2]
    # A single space is left over from a separator or a cell's delimiter.
    return replace_surrogates(("" if indent == " " else indent) + text[start:])


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates, which JSON and command lines allow but tokenizers reject."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def strip_markers(text: str) -> str:
    """Remove the markers that another trainer put around a document, such as <s> and </s>."""
    inner = text.strip()
    if not (inner.startswith(MARKERS) or inner.endswith(END_MARKERS)):
        return text
    inner = text
    for marker in MARKERS:
        if inner.lstrip().startswith(marker):
            inner = inner.lstrip().removeprefix(marker)
        if marker in END_MARKERS and inner.rstrip().endswith(marker):
            inner = inner.rstrip().removesuffix(marker)
    is_html = "<s>" in inner or "</s>" in inner
    return text if is_html and END_OF_TEXT not in text else inner


def fix_mojibake(text: str, closing_quote: re.Pattern[str] = TRUNCATED_CLOSING_QUOTE) -> str:
    """Undo mis-decoding, such as â€œ for an opening quote. Correct text is unchanged."""
    if text.isascii() or not _is_mojibake(text):
        return text
    import ftfy.bad_codecs  # noqa: F401  # it registers the sloppy codec

    text = closing_quote.sub("â€\x9d", text)
    with suppress(UnicodeError):
        return fix_mojibake(text.encode("sloppy-windows-1252").decode("utf-8"), closing_quote)
    # Only parts of it were mis-decoded. ftfy finds them, but it is slow on a long text, and it
    # would also change valid word endings.
    if len(text) <= MAX_FTFY_CHARS and not VALID_WORD_ENDING.search(text):
        return _run_ftfy(text)
    return NON_ASCII_SPAN.sub(lambda span: _fix_span(span[0]), text)


def _is_mojibake(text: str) -> bool:
    return bool(MOJIBAKE.search(text) and MOJIBAKE.search(VALID_WORD_ENDING.sub("", text)))


@lru_cache(maxsize=1 << 12)
def _fix_span(text: str) -> str:
    return _run_ftfy(text) if _is_mojibake(text) else text


def _run_ftfy(text: str) -> str:
    import ftfy

    return ftfy.fix_encoding(text).replace("â€\x9d", "”")


def make_dedup_key(text: str) -> bytes:
    """Return a short hash that ignores case, and the whitespace between words."""
    return hashlib.blake2b(" ".join(text.lower().split()).encode(), digest_size=8).digest()
