"""Find where each document ends in a plain text file."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from lm.text import decoding
from lm.text.cleaning import END_OF_TEXT, MARKERS, strip_markers
from lm.text.columns import match_columns
from lm.text.delimited import NO_DELIMITER, read_records

HORIZONTAL_RULE = re.compile(r"\s*([-*=])(?: ?\1){2,}\s*")
# A marker in the middle of a sentence, or in quotes, is literal text and not a separator.
BEFORE_MENTION = re.compile(r"""(?:\w[,:]? |(?:^|\s)[`"'“‘(])\Z""")
AFTER_MENTION = re.compile(r"[.,;:`]| [a-z]")
SENTENCE_ENDS = tuple(".!?…\"'”’»)。！？」।؟")
# A separator that is rarer than this is ignored: the file uses another separator.
MAX_PARAGRAPHS_PER_RULE = 40
MAX_LINES_PER_PARAGRAPH = 200
WRAP_WIDTHS = range(25, 201)

Segments = Iterator[str | None]  # text, with `None` wherever a document ends


@dataclass(frozen=True)
class Separator:
    """One way to divide lines of text into documents."""

    description: str  # completes "Documents were told apart by ..."
    cut: Callable[[Iterable[str]], Segments]
    markers_are_text: bool = False

    def split(self, lines: Iterable[str]) -> Iterator[str]:
        documents = self._join_pieces(lines)
        return documents if self.markers_are_text else map(strip_markers, documents)

    def _join_pieces(self, lines: Iterable[str]) -> Iterator[str]:
        """Yield each document, in several parts if it is longer than `MAX_LINE_CHARS`."""
        segments: list[str] = []
        length = 0
        for segment in self.cut(lines):
            if segment is None or (segments and length + len(segment) > decoding.MAX_LINE_CHARS):
                yield "".join(segments)
                segments, length = [], 0
            if segment:
                segments.append(segment)
                length += len(segment)
        if (last := "".join(segments)).strip():
            yield last


def _split_at_blank_lines(lines: Iterable[str]) -> Segments:
    for is_blank, group in itertools.groupby(lines, str.isspace):
        if not is_blank:
            yield from itertools.chain(group, [None])


def _split_at_newlines(lines: Iterable[str]) -> Segments:
    for line in filter(str.strip, lines):
        yield from (line, None)


def _split_at_rules(lines: Iterable[str], chars: str = "-*=") -> Segments:
    return (
        None if (rule := HORIZONTAL_RULE.fullmatch(line)) and rule[1] in chars else line
        for line in lines
    )


def _split_at_quotes(lines: Iterable[str]) -> Segments:
    for record in read_records(lines, NO_DELIMITER):
        if record.cells and not (record.number == 1 and match_columns(record.cells, None)):
            yield from (NO_DELIMITER.join(record.cells), None)


def _split_at_marker(lines: Iterable[str], marker: str, keep_mentions: bool = False) -> Segments:
    for line in lines:
        start = 0
        for match in re.finditer(re.escape(marker), line) if marker in line else ():
            if not (keep_mentions and _is_mention(match) and not _is_at_line_edge(match)):
                yield from (line[start : match.start()], None)
                start = match.end()
        yield line[start:]


NAMED_SEPARATORS = {
    "blank": Separator("blank lines", _split_at_blank_lines),
    "line": Separator("line ends", _split_at_newlines),
    "rule": Separator("ruled lines", _split_at_rules),
    "quotes": Separator("CSV quotes", _split_at_quotes),
    "file": Separator("files", iter),
}


def parse_separator(name: str) -> Separator:
    """Return the separator that `--separator` names. Any other text is a literal marker."""
    return NAMED_SEPARATORS.get(name) or Separator(name, partial(_split_at_marker, marker=name))


def detect_separator(
    sample: list[str], one_document: bool = False, markdown: bool = False
) -> Separator:
    """Choose from a file's first lines. With `one_document`, only markers or quotes divide it."""
    if not markdown and _is_one_column_csv(sample):
        return NAMED_SEPARATORS["quotes"]
    stripped = [line.strip() for line in sample]
    lines = [line for line in stripped if line and not HORIZONTAL_RULE.fullmatch(line)]
    paragraphs = sum(has_text for has_text, _ in itertools.groupby(stripped, bool))
    for marker in MARKERS:
        if separator := _detect_marker(marker, lines, paragraphs):
            return separator
    if one_document:
        return NAMED_SEPARATORS["file"]

    chars, wrapped = _find_rule_chars(stripped), _is_hard_wrapped(lines)
    if chars and paragraphs <= MAX_PARAGRAPHS_PER_RULE * (len(chars) + 1):
        separator = replace(NAMED_SEPARATORS["rule"], cut=partial(_split_at_rules, chars=chars))
    elif paragraphs > 1 and (wrapped or len(lines) <= MAX_LINES_PER_PARAGRAPH * paragraphs):
        separator = NAMED_SEPARATORS["blank"]
    else:
        separator = NAMED_SEPARATORS["file" if wrapped else "line"]
    return replace(separator, markers_are_text=True)


def _detect_marker(marker: str, lines: list[str], paragraphs: int) -> Separator | None:
    """Return a separator for the marker if the text uses it, and does not merely mention it."""
    matches = [
        match for line in lines if marker in line for match in re.finditer(re.escape(marker), line)
    ]
    uses = [match for match in matches if not _is_mention(match)]
    mentions, at_edge = len(matches) - len(uses), sum(map(_is_at_line_edge, uses))
    units = paragraphs if paragraphs > 1 else len(lines)
    if marker == END_OF_TEXT:
        separates = bool(uses) or mentions > units / 2
    else:  # these have other uses, as <s> has in HTML
        separates = marker in lines or (at_edge > 0 and len(uses) > 1) or mentions >= units > 1
    cut = partial(_split_at_marker, marker=marker, keep_mentions=len(uses) == at_edge >= mentions)
    return Separator(marker, cut) if separates else None


def _find_rule_chars(lines: list[str]) -> str:
    """Return the sign of each rule between two texts, unless it underlines a title."""
    lines = ["", *"\n".join(lines).strip("\n-*= ").split("\n")]
    return "".join(
        rule[1]
        for before, above, line in zip(lines, lines[1:], lines[2:], strict=False)
        if (rule := HORIZONTAL_RULE.fullmatch(line))
        and (before or not above or above.endswith(SENTENCE_ENDS))
    )


def _is_hard_wrapped(lines: list[str]) -> bool:
    """Return whether many lines nearly fill the same width and end mid-sentence."""
    widths = sorted(map(len, lines), reverse=True) or [0]
    width = widths[len(widths) // 20]  # the 95th percentile
    wrapped_count = sum(
        len(line) >= 0.7 * width and not line.endswith(SENTENCE_ENDS)
        for line, following in itertools.pairwise(lines)
        if following[0].isalpha() and not following[0].isupper()
    )
    return width in WRAP_WIDTHS and wrapped_count >= 0.4 * len(lines)


def _is_mention(match: re.Match[str]) -> bool:
    line, (start, end) = match.string, match.span()
    before = BEFORE_MENTION.search(line[max(0, start - 3) : start])
    return bool(before or AFTER_MENTION.match(line, end))


def _is_at_line_edge(match: re.Match[str]) -> bool:
    line, (start, end) = match.string, match.span()
    return not line[max(0, start - 80) : start].strip() or not line[end : end + 80].strip()


def _is_one_column_csv(lines: Iterable[str]) -> bool:
    """Return whether the file's quotes are CSV quoting, and not part of its text."""
    quoted = unquoted = blank = escaped = 0
    try:
        for record in read_records(lines, NO_DELIMITER):
            line, cell = record.lines[0], "".join(record.cells)
            if line.startswith('"'):
                quoted += 1
                escaped += '"' in cell
            elif '"' in line or HORIZONTAL_RULE.fullmatch(line) or line.strip() in MARKERS:
                return False
            else:
                unquoted += bool(line.strip()) and not match_columns([cell], None)
                blank += not line.strip() and quoted > 0
    except csv.Error as error:
        if quoted < 2 or "end of data" not in str(error):  # the sample may end inside a cell
            return False
    return escaped > 0 or (quoted > max(1, unquoted) and blank < quoted / 2)
