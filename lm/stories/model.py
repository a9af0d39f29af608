"""A loaded story model, which generates and scores text."""

import itertools
import logging
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from os import PathLike
from typing import Literal, NamedTuple

from lm.errors import UserError, require_range
from lm.model.decoding import BatchDecoder, DecodingState
from lm.model.hooks import get_interventions, has_active_patch
from lm.runs import TOKENIZER, Run, report_read_errors
from lm.stories import scoring
from lm.stories.baselines import compute_baseline_scores
from lm.stories.generation import BatchGenerator
from lm.stories.sampling import Sampler
from lm.stories.stop_strings import parse_stop_strings, truncate_at_stop
from lm.text.cleaning import replace_surrogates
from lm.text.sources import read_evaluation_documents
from lm.text.tokenizer import Tokenizer
from lm.trained import Score, TrainedModel
from lm.training.options import MAX_SEED

MAX_PROMPTS = 10_000  # in one call of `generate`

# "stop" if the model or a stop string ended the text, and "length" if `max_tokens` did.
type FinishReason = Literal["stop", "length"]

log = logging.getLogger(__name__)


class Surprisal(NamedTuple):
    text: str
    nats: float


class Candidate(NamedTuple):
    text: str | None  # `None` is the end of the story
    probability: float


@dataclass
class Continuation(Iterator[str]):
    """An iterator over the pieces of generated text."""

    pieces: Generator[str, None, FinishReason]
    finish_reason: FinishReason | None = None  # set when the iterator is exhausted

    def __next__(self) -> str:
        try:
            return next(self.pieces)
        except StopIteration as result:
            self.finish_reason = self.finish_reason or result.value
            raise


class StoryModel(TrainedModel):
    def __init__(self, run: Run, architecture: str | type | None = None) -> None:
        super().__init__(run, architecture)
        self.network.optimize_layout_for_decoding()
        with report_read_errors(run.directory / TOKENIZER) as path:
            self.tokenizer = Tokenizer(path.read_text("utf-8"))
            self.files[TOKENIZER] = self.tokenizer.json
            if self.tokenizer.size != run.record.model.vocab_size:
                raise ValueError("it is not the size that the model was trained with")

    def stream(
        self,
        prompt: str = "",
        *,
        max_tokens: int = 300,
        temperature: float = Sampler.temperature,
        top_k: int = Sampler.top_k,
        top_p: float = Sampler.top_p,
        min_p: float = Sampler.min_p,
        presence_penalty: float = Sampler.presence_penalty,
        stop: str | Sequence[str] | None = None,
        seed: int | None = None,
        generator: BatchGenerator | None = None,
    ) -> Continuation:
        """Yield the text that follows `prompt`, piece by piece, until the story ends.

        The text also ends before the first occurrence of any string in `stop`.
        Streams that share a `generator` are generated in one batch, unless their
        interventions differ.
        """
        require_range("max-tokens", max_tokens, 0, 10**9)
        require_range("seed", seed, 0, MAX_SEED)
        sampler = Sampler(temperature, top_k, top_p, min_p, presence_penalty)
        stop_strings, tokens = parse_stop_strings(stop), self._encode_prompt(prompt)
        if generator is None and (warning := self.truncation_warning(prompt)):
            log.warning(warning)  # whoever shares a generator warns once for the batch
        if not generator or generator.decoder.interventions != get_interventions(self.network):
            generator = BatchGenerator(self.network)
        if has_active_patch(
            self.network
        ):  # a patch applies by position, so the window cannot slide
            scoring.check_patch_fits(self.network, len(tokens))
            max_tokens = min(max_tokens, self.network.config.context - len(tokens) + 1)
        end = self.tokenizer.end
        new_tokens = generator.generate_tokens(tokens, sampler, seed, max_tokens, end)
        new_tokens, copy = itertools.tee(new_tokens)
        story = itertools.takewhile(lambda token: token != end, new_tokens)
        # Some decoders drop a text's leading space, so show them that something came before.
        try:
            before = self.tokenizer.encode("a" if prompt else "")
        except UserError:  # an outside tokenizer may have no such character
            before = tokens[1:]
        pieces: Iterator[str] = filter(None, self.tokenizer.decode_stream(story, after=before))
        if prompt.endswith(" "):  # the next word's leading space has been shown already
            pieces = (piece if n else piece.removeprefix(" ") for n, piece in enumerate(pieces))

        def stream_pieces() -> Generator[str, None, FinishReason]:
            found_stop = yield from truncate_at_stop(pieces, stop_strings)
            return "stop" if found_stop or end in copy else "length"

        # An exhausted generator releases its closure, which removes the request from the batch.
        return Continuation(stream_pieces())

    def generate(
        self,
        prompts: Iterable[str],
        *,
        max_tokens: int = 300,
        temperature: float = Sampler.temperature,
        top_k: int = Sampler.top_k,
        top_p: float = Sampler.top_p,
        min_p: float = Sampler.min_p,
        presence_penalty: float = Sampler.presence_penalty,
        stop: str | Sequence[str] | None = None,
        seed: int | Sequence[int] | None = None,
    ) -> list[str]:
        """Return the continuation of each prompt. It equals `stream`'s, but is batched.

        `seed` is a list with one for each prompt, or one for all; a repeated prompt then gets
        the next seed each time.
        """
        texts = [prompts] if isinstance(prompts, str) else list(prompts)
        require_range("The number of prompts", len(texts), 0, MAX_PROMPTS)
        seeds = seed if isinstance(seed, Iterable) else get_prompt_seeds(texts, seed)
        if len(seeds) != len(texts):
            raise UserError(f"There are {len(texts)} prompts and {len(seeds)} seeds.")
        if warning := next(filter(None, map(self.truncation_warning, texts)), None):
            log.warning(warning)
        stream = partial(
            self.stream,
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            presence_penalty=presence_penalty,
            stop=stop,
            generator=BatchGenerator(self.network),
        )
        streams = [
            stream(text, seed=text_seed) for text, text_seed in zip(texts, seeds, strict=True)
        ]
        return ["".join(pieces) for pieces in streams]

    def evaluate(
        self,
        data: str | PathLike[str],
        text_column: str | None = None,
        *,
        encoding: str | None = None,
        separator: str | None = None,
    ) -> dict[str, float]:
        """Return `loss`, `bits_per_byte` and `documents` for a file, or a validation split.

        If the tokenizer loses any of the text, `lost_fraction` replaces `bits_per_byte`.
        """
        documents = read_evaluation_documents(
            str(data), text_column, encoding=encoding, separator=separator
        )
        metrics = scoring.metrics(scoring.sum_loss(self.network, self.tokenizer, documents))
        if "lost_fraction" in metrics:
            log.warning(
                f"The tokenizer loses {metrics['lost_fraction']:.1%} of this text, so there is no "
                "score in bits per byte."
            )
        return metrics

    def score(self, prompt: str, continuation: str) -> Score:
        """Return the log-probability of `continuation` after `prompt`, which starts a story."""
        prompt_ids = self._encode_prompt(prompt)
        # A trailing space belongs to the next word's token.
        continuation = prompt[len(prompt.rstrip(" ")) :] + replace_surrogates(continuation)
        continuation = continuation.replace("\r\n", "\n")
        ids = prompt_ids + self.tokenizer.encode_after(prompt_ids[1:], continuation)
        logprobs = (-scoring.score_full_context(self.network, ids, len(prompt_ids))).tolist()
        return Score(self._decode_tokens(ids)[len(prompt_ids) :], logprobs, sum(logprobs, 0.0))

    def surprisals(self, text: str) -> list[Surprisal]:
        """Return each token's text and loss, as `evaluate` scores them. The last is the text's end.

        Tokens that share a character are merged.
        """
        tokens = scoring.encode_document(self.tokenizer, replace_surrogates(text))
        *losses, end_loss = scoring.score_tokens(self.network, tokens).tolist()
        surprisals, nats = [], 0.0
        for piece, loss in zip(self.tokenizer.decode_stream(tokens[1:-1]), losses, strict=True):
            nats += loss
            if piece:
                surprisals.append(Surprisal(piece, nats))
                nats = 0.0
        return [*surprisals, Surprisal("", nats + end_loss)]

    def top_next_tokens(self, prompt: str, count: int) -> list[Candidate]:
        """Return the `count` likeliest next tokens."""
        state = DecodingState(self._encode_prompt(prompt), self.network.config.context)
        probabilities = BatchDecoder(self.network).get_next_logits([state])[0].softmax(0)
        top = probabilities.topk(min(count, len(probabilities)))
        return [
            Candidate(None if token == self.tokenizer.end else self.tokenizer.decode([token]), p)
            for token, p in zip(top.indices.tolist(), top.values.tolist(), strict=True)
        ]

    def truncation_warning(self, prompt: str) -> str | None:
        """Return a warning if the prompt is longer than the context."""
        length, context = len(self._encode_prompt(prompt)) - 1, self.network.config.context
        if length <= context:
            return None
        return f"The prompt has {length:,} tokens; the model reads only the last {context:,}."

    def learning_curve(self) -> list[tuple[int, float]]:
        """Return (tokens trained on, validation bits per byte) for each evaluation."""
        tokens_per_step = self.run.record.batch_size * self.network.config.context
        return [
            (int(row["step"]) * tokens_per_step, row["validation_bits_per_byte"])
            for row in self._get_validations()
        ]

    def reference_bits_per_byte(self) -> dict[str, float]:
        """Return the n-gram baselines in bits per byte, if the run has been scored in that unit."""
        if not self._get_validations():
            return {}
        last = self._get_validations()[-1]
        metrics = {name: last[f"validation_{name}"] for name in ("loss", "bits_per_byte")}
        return compute_baseline_scores(self.run.record.data, metrics)

    def _tokenize_for_trace(self, text: str) -> list[int]:
        if warning := self.truncation_warning(text):
            log.warning(warning)
        return self._encode_prompt(text)[-self.network.config.context :]

    def _decode_tokens(self, ids: list[int]) -> list[str]:
        end, pieces = self.tokenizer.end, self.tokenizer.decode_stream(ids)
        return [
            self.tokenizer.end_text if id_ == end else piece
            for id_, piece in zip(ids, pieces, strict=True)
        ]

    def _get_validations(self) -> list[dict[str, float]]:
        return [row for row in self.history if "validation_bits_per_byte" in row]

    def _encode_prompt(self, prompt: str) -> list[int]:
        # A word's token starts with its space, so the model has never seen a lone trailing one.
        text = replace_surrogates(prompt).replace("\r\n", "\n").rstrip(" ")
        return [self.tokenizer.end, *self.tokenizer.encode(text)]


def get_prompt_seeds(prompts: Sequence[str], seed: int | None) -> list[int | None]:
    """Give every prompt `seed`, and its repeats `seed + 1`, `seed + 2` and so on."""
    require_range("seed", seed, 0, MAX_SEED)
    seeds: list[int | None] = []
    repeats = Counter[str]()
    for prompt in prompts:
        seeds.append(None if seed is None else (seed + repeats[prompt]) % (MAX_SEED + 1))
        repeats[prompt] += 1
    return seeds
