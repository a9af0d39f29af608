"""Seeded property tests of the sampler and of stop strings, and the repetition metric."""

import gc
import json
from dataclasses import asdict
from itertools import pairwise
from random import Random

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from app.commands.inference import SamplingOptions
from lm.stories import consistency
from lm.stories.generation import BatchGenerator
from lm.stories.model import StoryModel
from lm.stories.sampling import Sampler
from lm.stories.stop_strings import truncate_at_stop
from tests.support import network


@pytest.fixture(scope="module")
def model(story_run):
    return StoryModel(story_run)


def compute_reference_probabilities(sampler, logits, generated_ids):
    """Apply transformers' logits processors in vLLM's order."""
    penalties = [sampler.presence_penalty * (i in generated_ids) for i in range(len(logits))]
    scores = (logits.double() - torch.tensor(penalties))[None] / sampler.temperature
    for processor in (
        MinPLogitsWarper(sampler.min_p),
        TopKLogitsWarper(sampler.top_k or len(logits)),
        TopPLogitsWarper(sampler.top_p),
    ):
        scores = processor(None, scores)
    return scores[0].softmax(0).tolist()


def test_sampler_matches_reference():
    rng = Random(0)
    for _ in range(300):
        logits = torch.tensor([rng.gauss(0, 2) for _ in range(rng.randint(1, 30))])
        generated_ids = rng.choices(range(len(logits)), k=rng.randrange(20))
        sampler = Sampler(
            temperature=rng.uniform(0.3, 2),
            top_k=rng.choice([0, rng.randint(1, 10)]),
            top_p=rng.choice([1, rng.uniform(0.1, 1)]),
            min_p=rng.choice([0, 1, rng.random() ** 2]),
            presence_penalty=rng.choice([0, rng.uniform(-2, 2)]),
        )
        expected = compute_reference_probabilities(sampler, logits, generated_ids)
        original_logits = logits.clone()
        weights = sampler.weights(logits, generated_ids)
        assert (weights / weights.sum()).tolist() == pytest.approx(expected, abs=1e-5), sampler
        assert torch.equal(logits, original_logits)


@torch.no_grad()
def test_presence_penalty_counts_own_generated_tokens_only():
    language_model, rng = network(), Random(0)
    generator, sampler = BatchGenerator(language_model), Sampler(0, presence_penalty=2)
    prompts = [rng.choices(range(language_model.config.vocab_size), k=6) for _ in range(8)]
    streams = [generator.generate_tokens(prompt, sampler, 0, 10) for prompt in prompts]
    for prompt, stream in zip(prompts, streams, strict=True):
        expected = []
        for _ in range(10):
            logits = language_model(torch.tensor([prompt + expected]))[0, -1]
            logits[list(set(expected))] -= 2
            expected.append(logits.argmax().item())
        assert list(stream) == expected


def test_command_defaults_match_sampler():
    assert SamplingOptions().get_sampling_settings() == asdict(Sampler())


def truncate_reference(text, stop_strings):
    """Return the expected text and whether a stop string occurred, by testing every prefix."""
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stop_strings if text[:end].endswith(stop)]:
            return text[: end - max(lengths)], True
    return text, False


def test_stop_strings_ignore_piece_boundaries():
    rng = Random(0)
    for _ in range(2000):
        text = "".join(rng.choices("ab猫", k=rng.randrange(20)))
        stop_strings = [
            "".join(rng.choices("ab猫", k=rng.randint(1, 5))) for _ in range(rng.randrange(4))
        ]
        boundaries = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(12)))
        pieces = [text[start:end] for start, end in pairwise([0, *boundaries, len(text)])]
        stream, output = truncate_at_stop(pieces, stop_strings), []
        with pytest.raises(StopIteration) as result:
            while True:
                output.append(next(stream))
        assert ("".join(output), result.value.value) == truncate_reference(text, stop_strings)
        assert all(output)


def test_stop_strings_buffer_only_partial_matches():
    pieces = ["The", " e", "gg. The", " en", "d"]
    assert list(truncate_at_stop(pieces, ["The end"])) == ["The egg. "]
    assert list(truncate_at_stop(pieces, [" ends"])) == ["The", " egg. The", " end"]


@pytest.mark.parametrize("seed", range(10))
def test_stream_truncates_at_stop_string(model, seed):
    rng, options = Random(seed), {"max_tokens": 30, "seed": seed}
    text = "".join(full_stream := model.stream("One", **options))
    start = rng.randrange(len(text))
    stop = text[start : start + rng.randint(1, 12)]
    stream = model.stream("One", stop=stop, **options)
    assert ("".join(stream), stream.finish_reason) == (text.partition(stop)[0], "stop")
    assert model.generate(["One"], stop=[stop], **options) == [text.partition(stop)[0]]
    # This stop string starts in the prompt, which is not searched.
    stream = model.stream("One", stop="One" + text, **options)
    assert ("".join(stream), stream.finish_reason) == (text, full_stream.finish_reason)


def test_stop_string_removes_request_from_batch(model):
    generator = BatchGenerator(model.network)
    stream = model.stream("One", stop=" ", seed=0, generator=generator)
    gc.disable()
    try:
        assert (len(generator.requests), stream.finish_reason) == (1, None)
        list(stream)
        assert (len(generator.requests), stream.finish_reason) == (0, "stop")
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("story", "expected"),
    [
        ("A big, hairy dog named Max saw a big hairy dog named Max.", True),
        ("A big dog named Max saw a big dog named Max.", False),
        ("I don't like that dog. You know I don't like that dog.", False),
        ("a b c d e f " + " ".join(map(str, range(108))) + " a b c d e f", True),
        ("a b c d e f " + " ".join(map(str, range(109))) + " a b c d e f", False),
        ("", False),
    ],
)
def test_detect_repeated_phrase(story, expected):
    assert consistency.has_repeated_phrase(story) == expected


def test_evaluate_repeats_with_sampling_flags(cli, model, monkeypatch):
    texts, samplers = [" a b c d e f g a b c d e f", " ran.", " sat.", " hid."], set()

    def generate_tokens(_generator, _prompt, sampler, seed, *_):
        samplers.add(sampler)
        return iter(model.tokenizer.encode(texts[seed % len(texts)]))

    monkeypatch.setattr(BatchGenerator, "generate_tokens", generate_tokens)
    flags = "--temperature", 0.5, "--min-p", 0.1, "--presence-penalty", 1, "--json"
    metrics = json.loads(cli("evaluate", model.run.directory, "--consistency", *flags)[1])
    assert metrics["repeats"] == 0.25
    assert samplers == {Sampler(temperature=0.5, min_p=0.1, presence_penalty=1)}
