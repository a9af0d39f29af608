"""The designed pieces of the `tuned` story recipe, each against what it is said to do."""

import json
import re
import string
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
import torch

from lm.errors import UserError
from lm.model.config import EMBEDDINGS
from lm.model.monarch import find_monarch_grid
from lm.model.network import Network
from lm.model.table_specs import TABLES
from lm.stories import consistency
from lm.stories.dataset import StoryDataset
from lm.stories.generation import BatchGenerator
from lm.stories.names import SPARE_TOKENS, NameSwapper, invent_names
from lm.text.tokenizer import Tokenizer
from lm.training.dataset import IGNORE_INDEX
from lm.training.options import StoryOptions
from tests.support import (
    VARIANTS,
    add_sliding_window,
    make_story_config,
    network,
    train_stories,
    weights,
)


def make_config(**options):
    return make_story_config(StoryOptions(**options))


@pytest.mark.parametrize("width", [4, 24, 64, 200])
def test_monarch_orthogonality_and_matmul(width):
    layer = network(VARIANTS["induction"], width=width, mlp_width=width).body.blocks[0].mlp.up
    a, b = find_monarch_grid(width)
    regroup = torch.eye(width).view(a, b, width).transpose(0, 1).flatten(0, 1)
    dense = torch.block_diag(*layer.columns) @ regroup @ torch.block_diag(*layer.rows)
    torch.testing.assert_close(layer.weight, dense)
    torch.testing.assert_close(layer(torch.eye(width)[None])[0], dense.T)
    with torch.autocast("cpu", torch.bfloat16):
        in_bfloat16 = layer(torch.eye(width).bfloat16())
    torch.testing.assert_close(in_bfloat16.float(), dense.T, atol=0.01, rtol=0)
    torch.testing.assert_close(dense @ dense.T, torch.eye(width), atol=0.02, rtol=0)


def test_dense_fallback_without_monarch_grid():
    assert [make_config(width=w, heads=2).model.matrices for w in (6, 8)] == [
        "orthogonal",
        "monarch",
    ]


CONTROLS = (
    "body",
    "alibi",
    "query-key",
    "monarch",
    "copying-head",
    "bigram",
    "sink",
    "gap",
    *TABLES,
)
REPEATING = [0, 10, 11, 12, 20, 11, 21, *range(30, 46), 10, 11]


def trace_induction(text, **options):
    model = Network(make_config(**options).model)
    return model.trace(torch.tensor([text]))[1].attention[0][0, -1]


def test_untrained_induction_head_attention():
    attention = trace_induction(REPEATING)
    assert attention[-1, 3] > 0.9  # 10 11 was followed by 12; 20 11, by 21
    assert attention[8, 0] > 0.9  # 31 is new, so the sink takes it all
    assert trace_induction(REPEATING, without=("bigram",))[-1, [3, 6]].tolist() == pytest.approx(
        [0.5, 0.5], abs=0.01
    )


def test_induction_head_ignores_immediate_repeats():
    stutter = [0, 5, 6, 7, 10, 11, 10]
    assert trace_induction(stutter)[-1, 0] > 0.9
    assert trace_induction(stutter, without=("gap",))[-1, 5] > 0.5


def test_induction_head_with_window_shorter_than_gap(monkeypatch):
    add_sliding_window(monkeypatch, 4)
    assert trace_induction(REPEATING)[-1, -4:].sum().item() == pytest.approx(1)


def test_controls_change_config_digest():
    digests = {make_config(recipe="tables", without=part).digest for part in (None, *zip(CONTROLS))}
    assert len(digests) == 1 + len(CONTROLS)


def test_twins_share_features_and_seed_determines_body(tmp_path):
    random, trained = (make_config(body=body) for body in ("random", "trained"))
    assert random.name_swap == trained.name_swap > 0
    assert (
        len({replace(run.model.induction_head, gain=0, key_scale=0) for run in (random, trained)})
        == 1
    )
    train_stories(tmp_path, steps=2)
    assert weights(tmp_path).keys() == {"tokens", "unembedding"}
    assert (random.model.trained, trained.model.trained) == (EMBEDDINGS, (*EMBEDDINGS, "body"))


@pytest.mark.parametrize(
    "options",
    [
        {"train": ("tokens", "positions")},
        {"body_learning_rate": 0.1},
        {"train": ("unembedding",), "embedding_learning_rate": 0.1},
        {"train": ("tokens",), "unembedding_learning_rate": 0.1},
        {"schedule": "constant", "decay_fraction": 0.5},
        {"architecture": "lstm", "mlp_width": 8},
        {"architecture": "lstm", "heads": 2},
        {"without": ("body",), "layers": 3},
        {"without": ("query-key",), "scales": ("query_key=2",)},
    ],
)
def test_reject_ineffective_flag(options):
    with pytest.raises(UserError, match="has no effect"):
        make_config(**options)


def test_train_flag_selects_parts_of_any_body():
    assert make_config(architecture="lstm", train=("tokens",)).model.trained == ("tokens",)


def test_combine_controls():
    model = make_config(without=("alibi", "sink")).model
    assert (model.alibi_slopes, model.induction_head.sink_score) == ((), 0)


@pytest.mark.parametrize(
    ("options", "fraction"),
    [
        ({"data": "roneneldan/TinyStories"}, 0.8),
        ({"data": "roneneldan/TinyStories", "name_swap": 0}, 0),
        ({"data": "facts.txt"}, 0),
        ({"data": "someone/else", "recipe": "tables", "body": "trained"}, 0),
        ({"data": "stories.txt", "name_swap": 0.5}, 0.5),
    ],
)
def test_default_name_swap_only_for_tinystories(options, fraction):
    assert make_config(**options).name_swap == fraction


STORIES = [
    "A cat named Bo met a dog named Rex. Bo's Box was Rex's too, said Bo.",
    "There was a fox named Ada. Ada ran.",
    "Nobody here is called Bo.",
]
TOKENIZER = Tokenizer.fit(STORIES * 9, 300)
TEXT = [token for story in STORIES for token in (TOKENIZER.end, *TOKENIZER.encode(story))]


def fit_outside_tokenizer(kind):
    texts = [*STORIES * 9, string.printable]
    if kind == "wordpiece":
        backend = tokenizers.BertWordPieceTokenizer(lowercase=False)
        texts.append("a" + string.ascii_letters)
    else:
        backend = tokenizers.SentencePieceBPETokenizer()
        split = tokenizers.pre_tokenizers
        backend.pre_tokenizer = split.Sequence([split.Metaspace(), split.Punctuation()])
    size = 1 if kind == "characters" else 300
    backend.train_from_iterator(texts, vocab_size=size, show_progress=False)
    return Tokenizer(backend.to_str())


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece", "characters", "wordpiece"])
def test_swap_names_matches_text_substitution(kind, monkeypatch):
    monkeypatch.setattr("lm.stories.names.INVENTED_NAME_COUNT", 2000)
    tokenizer = TOKENIZER if kind == "byte-level" else fit_outside_tokenizer(kind)
    stories = [*STORIES, 'Rex ran. "Rex!" said a cat named Rex to an unnamed Ada named X.']
    text = [token for story in stories for token in (tokenizer.end, *tokenizer.encode(story))]
    windows = np.array([text + [tokenizer.end] * 200] * 20)
    draws = np.random.default_rng(0).random(windows.shape)
    swapper = NameSwapper(tokenizer, 1, predicts_originals=True)
    for tokens, labels in zip(*swapper.swap_names(windows, draws, len(text) + 150), strict=True):
        pieces = np.split(tokens, np.flatnonzero(tokens == tokenizer.end))[1:5]
        invented = []
        for story, piece in zip(stories, pieces, strict=True):
            actual = tokenizer.decode(piece.tolist())
            old, new = (re.findall(r"\bnamed ([A-Z][a-z]+)", x) for x in (story, actual))
            names = dict(zip(old, new, strict=True))
            assert not set(old) & set(new)
            expected = "".join(names.get(word, word) for word in re.split(r"(\w+)", story))
            assert actual == tokenizer.decode(tokenizer.encode(expected))
            invented += new
        if kind == "byte-level":  # every invented name has several tokens
            is_ignored = labels == IGNORE_INDEX
            is_first_token = np.roll(is_ignored, -1) & ~is_ignored
            first_mentions = tokenizer.decode(tokens[is_first_token | is_ignored].tolist())
            assert first_mentions == " {} {} {}{}".format(*invented)
            originals = [tokenizer.encode(name)[0] for name in (" Bo", " Rex", " Ada", "Rex")]
            assert labels[is_first_token].tolist() == originals
            assert (labels == tokens)[~is_first_token & ~is_ignored].all()


def test_name_swap_probability_and_short_rows(monkeypatch):
    monkeypatch.setattr("lm.stories.names.invent_names", lambda *_: ["Qq"])
    story = TOKENIZER.encode("A cat named Bo")
    windows = np.array([story + [TOKENIZER.end] * SPARE_TOKENS] * 2000)
    draws = np.random.default_rng(0).random(windows.shape)
    tokens, _ = NameSwapper(TOKENIZER, 0.3, True).swap_names(windows, draws, len(story))
    assert (tokens != story).any(1).mean() == pytest.approx(0.3, abs=0.03)

    story = TOKENIZER.encode("A cat named Qwertyuiop")
    tokens, labels = NameSwapper(TOKENIZER, 1, True).swap_names(
        np.array([story]), np.zeros((1, len(story))), len(story)
    )
    assert tokens.tolist() == labels.tolist() == [story]


def test_invented_name_diversity():
    assert len(set(invent_names(np.random.default_rng(0), 2000))) > 1950


@pytest.mark.parametrize("predicts_original_names", [True, False])
def test_score_invented_name_only_when_copyable(predicts_original_names):
    """Runs in format 4 have no target at all after "named"."""
    corpus = SimpleNamespace(tokenizer=TOKENIZER, train=np.array(TEXT * 30), metadata={})
    config = make_config(context=64, batch_size=4, recipe="paper", name_swap=1)
    assert config.predicts_original_names
    config = replace(config, predicts_original_names=predicts_original_names)
    batch = StoryDataset(corpus, config).batch(0, 1)
    named = batch.tokens == TOKENIZER.encode(" named")[-1]
    named[:, 0] = False  # the rest of the word lies before the window
    originals = {TOKENIZER.encode(name)[0] for name in (" Bo", " Rex", " Ada")}
    expected = originals if predicts_original_names else {IGNORE_INDEX}
    assert set(batch.targets[named].tolist()) == expected
    others = (~named & (batch.targets != IGNORE_INDEX))[:, 1:-1]
    assert torch.equal(batch.tokens[:, 2:][others], batch.targets[:, 1:-1][others])


@pytest.mark.parametrize(
    ("story", "loops"),
    [
        ("He said Felix, Felix, felix!", True),
        ("It is red. It is red. It is red.", True),
        ("Felix, Felix and Felix", False),
        ("no no not", False),
        ("banana na na", False),
    ],
)
def test_detect_loop(story, loops):
    assert consistency.has_loop(story) == loops


def test_evaluate_name_retention_and_loops(cli, story_run, monkeypatch):
    tokenizer = Tokenizer.load(str(story_run.directory))
    filler = tokenizer.encode(" " + " ".join(map(str, range(99))))
    scripts = [
        [*tokenizer.encode(". Zara ran ran ran."), tokenizer.end],
        [*tokenizer.encode(". Zarah's"), tokenizer.end],
        [*filler[:60], *tokenizer.encode(" Zara")],
        [*tokenizer.encode(". Zara's cat"), tokenizer.end],
    ]
    monkeypatch.setattr(consistency, "STORIES_PER_NAME", len(scripts))
    monkeypatch.setattr(consistency, "NAMES", {"girl": ("Zara",)})
    monkeypatch.setattr(consistency, "COMMON_NAMES", ())
    monkeypatch.setattr(consistency, "MEETING_PROMPTS", consistency.MEETING_PROMPTS[:1])
    with monkeypatch.context() as patch:
        patch.setattr(BatchGenerator, "generate_tokens", lambda *args: iter(scripts[args[3]]))
        figures = json.loads(cli("evaluate", story_run.directory, "--consistency", "--json")[1])
    assert (figures["names_kept"], figures["loops"]) == (0.5, 0.25)
    assert figures["names_reused"] == 0.5
    assert "names kept" in cli("evaluate", story_run.directory, "--consistency")[1]
