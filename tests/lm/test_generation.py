import itertools
import json
import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lm.errors import UserError
from lm.stories import generation
from lm.stories.generation import BatchGenerator
from lm.stories.model import StoryModel
from lm.stories.sampling import Sampler
from lm.stories.scoring import score_tokens
from tests.support import VARIANTS, network, tokens

LOGITS = torch.tensor([0.15, 0.5, 0.05, 0.3]).log()


@pytest.fixture(scope="module")
def model(story_run):
    return StoryModel(story_run)


def probabilities(sampler, logits):
    weights = sampler.weights(logits)
    return weights / weights.sum()


def generate(model, prompt, **options):
    return "".join(model.stream(prompt, **{"max_tokens": 40, "seed": 0} | options))


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        (Sampler(1, 0, 1), [0.15, 0.5, 0.05, 0.3]),
        (Sampler(1, 10**6, 1), [0.15, 0.5, 0.05, 0.3]),
        (Sampler(0, 0, 1), [0, 1, 0, 0]),
        (Sampler(1e-8, 0, 1), [0, 1, 0, 0]),
        (Sampler(1e-320, 0, 1), [0, 1, 0, 0]),
        (Sampler(1, 2, 1), [0, 0.625, 0, 0.375]),
        (Sampler(1, 0, 0.6), [0, 0.625, 0, 0.375]),
        (Sampler(1, 2, 0.6), [0, 1, 0, 0]),
        (Sampler(0.5, 2, 1), [0, 25 / 34, 0, 9 / 34]),
    ],
)
def test_probabilities(sampler, expected):
    assert probabilities(sampler, LOGITS).tolist() == pytest.approx(expected)


@given(
    st.lists(st.floats(-30, 30), min_size=1), st.floats(0, 5), st.integers(0, 9), st.floats(0.01, 1)
)
def test_sampler_keeps_top_tokens(logits, temperature, top_k, top_p):
    logits = torch.tensor(logits)
    chances = probabilities(Sampler(temperature, top_k, top_p), logits)
    assert chances.sum() == pytest.approx(1)
    assert (chances > 0).sum() <= (top_k or math.inf)
    assert (logits[chances == 0] <= logits[chances > 0].min() + 1e-9).all()


def test_sample_distribution():
    generator = Random(0)
    counts = Counter(Sampler(1, 3, 1).sample(LOGITS, generator) for _ in range(1900))
    assert counts == pytest.approx({0: 300, 1: 1000, 3: 600}, abs=60)


@pytest.mark.parametrize(
    "bad",
    [{"temperature": -1}, {"temperature": math.nan}, {"top_k": -1}, {"top_p": 0}, {"top_p": 1.1},
     {"max_tokens": -1}, {"seed": 2**70}, {"min_p": -0.1}, {"min_p": 1.1},
     {"presence_penalty": 2.1}, {"presence_penalty": math.nan}, {"stop": ""}, {"stop": ["a", 1]},
     {"stop": 1}],
)  # fmt: skip
def test_reject_invalid_generation_settings(model, bad):
    with pytest.raises(UserError, match="must be"):
        model.stream("Hello", **bad)


@torch.no_grad()
def generate_reference(model, prompt, seed, count):
    """With no cache and no batch. Past the context, the model keeps half of its window."""
    generator, window, written = Random(seed), prompt[-16:], []
    for _ in range(count):
        written.append(Sampler(1, 0, 1).sample(model(torch.tensor([window]))[0, -1], generator))
        window = [*window, written[-1]]
        window = window if len(window) <= 16 else window[-8:]
    return written


@pytest.mark.parametrize("in_numpy", [True, False])
@pytest.mark.parametrize("variant", VARIANTS)
def test_continuous_batch_matches_single_streams(variant, in_numpy, monkeypatch):
    monkeypatch.setattr(generation, "MAX_BATCH_SIZE", 3)
    model, turns = network(VARIANTS[variant]), Random(0)
    model.unembedding.data *= 50
    if not in_numpy:
        model.register_forward_hook(lambda *_: None)
    requests = [
        (tokens(n).tolist(), n, count) for n, count in [(1, 30), (16, 9), (48, 20), (5, 22)]
    ]
    shared, streams, stories = BatchGenerator(model), {}, [[] for _ in requests]
    for _ in range(300):
        prompt, seed, count = requests[n := turns.randrange(len(requests))]
        if n not in streams:
            streams[n] = shared.generate_tokens(prompt, Sampler(1, 0, 1), seed, count)
        stories[n] += itertools.islice(streams[n], turns.randrange(4))
    assert stories == [generate_reference(model, *settings) for settings in requests]


def test_batch_shares_pass_and_drops_abandoned_streams():
    model, rows = network(), []
    model.register_forward_hook(lambda _, args, __: rows.append(len(args[0])))
    shared = BatchGenerator(model)
    streams = [shared.generate_tokens([1] * n, Sampler(), n, 6) for n in (1, 2, 3)]
    list(itertools.islice(streams[0], 3))
    del streams[2]
    assert [len(list(stream)) for stream in streams] == [3, 6]
    assert rows == [3, 1, 1, 3, 3, 2, 2, 2]  # the first three passes are the prefill


def test_generate_matches_stream(model):
    prompts = ["One day ", "", "One day ", "A much longer start to a story, with a 猫"]
    expected = [
        generate(model, p, seed=seed) for p, seed in zip(prompts, [4, 4, 5, 4], strict=True)
    ]
    assert model.generate(prompts, max_tokens=40, seed=4) == expected
    assert model.generate(prompts[2:], max_tokens=40, seed=[5, 4]) == expected[2:]
    assert model.generate("", max_tokens=40, seed=4) == expected[1:2]
    assert model.generate([]) == []
    with pytest.raises(UserError, match="4 prompts and 1 seeds"):
        model.generate(prompts, seed=[1])


def test_generate_command_count(cli, model):
    words = "generate", model.run.directory, "--prompt", "Hi", "--max-tokens", 40, "--seed", 7
    stories = [f"Hi{generate(model, 'Hi', seed=seed)}\n" for seed in (7, 8)]
    assert cli(*words, "--count", 2)[1] == "\n---\n\n".join(stories)
    assert cli(*words, "--count", 0)[0] == 2


def test_generate_command_json(cli, model):
    argv = "generate", model.run.directory, "--prompt", "Hi", "--max-tokens", 3, "--seed", 7
    texts = model.generate(["Hi"] * 2, max_tokens=3, seed=7)
    assert json.loads(cli(*argv, "--count", 2, "--json")[1]) == {
        "prompt": "Hi",
        "stories": [
            {"text": text, "finish_reason": "length", "seed": seed}
            for seed, text in enumerate(texts, 7)
        ],
    }
    stopped = json.loads(cli(*argv, "--json", "--stop", "猫", texts[0][1:])[1])
    assert stopped["stories"] == [{"text": texts[0][:1], "finish_reason": "stop", "seed": 7}]


@pytest.mark.parametrize(("name", "value"), [("min_p", 0.9), ("presence_penalty", -2)])
def test_generate_command_sampling_flag(cli, model, name, value):
    argv = "generate", model.run.directory, "--max-tokens", 40, "--seed", 0
    expected = generate(model, "", **{name: value})
    assert cli(*argv, f"--{name.replace('_', '-')}", value)[1] == expected + "\n"
    assert expected != generate(model, "")


def test_seeded_generation(model):
    assert generate(model, "") == generate(model, "") != generate(model, "", seed=1)


def test_prompt_with_trailing_space(model):
    with_space, without = (p + generate(model, p, temperature=0) for p in ("One day ", "One day"))
    assert with_space.replace(" ", "") == without.replace(" ", "")
    assert "day  " not in with_space


def test_truncate_long_prompt_with_warning(model, caplog):
    generate(model, "word " * 100)
    assert "reads only the last 32" in caplog.text


def test_stop_at_end_token(model, monkeypatch):
    script = [
        *model.tokenizer.encode(" a 猫."),
        model.tokenizer.end,
        *model.tokenizer.encode("More"),
    ]
    monkeypatch.setattr(BatchGenerator, "generate_tokens", lambda *_: iter(script))
    assert generate(model, "It was") == generate(model, "It was \udcff") == " a 猫."


def test_interleave_streams_across_threads(model):
    streams = [model.stream("One", max_tokens=40, seed=seed) for seed in (0, 1)]
    texts = ["", ""]
    for turn in range(80):
        with ThreadPoolExecutor(1) as thread:
            texts[turn % 2] += thread.submit(next, streams[turn % 2], "").result()
    assert texts == [generate(model, "One", seed=seed) for seed in (0, 1)]
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("length", [2, 17, 18, 50])
def test_sliding_windows_score_each_token_once(length):
    model, text = network(), tokens(length)
    expected = []
    for index in range(1, length):
        start = 0 if index <= 16 else (index - 9) // 8 * 8
        expected.append(-model(text[None, start:index])[0, -1].log_softmax(0)[text[index]])
    torch.testing.assert_close(score_tokens(model, text.tolist()), torch.stack(expected))


def test_bits_per_byte_of_uniform_model(story_run, tmp_path):
    model = StoryModel(story_run)
    model.network.unembedding.data.zero_()
    (tmp_path / "a.jsonl").write_text('"猫"\n""\n"猫"\n"â€™"')  # three tokens and three bytes each
    assert model.evaluate(tmp_path / "a.jsonl") == pytest.approx(
        {"loss": math.log(300), "bits_per_byte": math.log2(300) * 4 / 3, "documents": 3}
    )


def test_surprisals_match_text_and_total(model):
    text = "A café for a 🐈.\nThe end"
    surprisals = model.surprisals(text)
    assert "".join(piece.text for piece in surprisals) == text
    total = score_tokens(
        model.network, [end := model.tokenizer.end, *model.tokenizer.encode(text), end]
    ).sum()
    assert sum(piece.nats for piece in surprisals) == pytest.approx(total.item())
    assert model.top_next_tokens(text, 3)[0].text == generate(
        model, text, temperature=0, max_tokens=1
    )
