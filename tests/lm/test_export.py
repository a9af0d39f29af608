import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import randombody
from lm.export.gpt2 import export, needs_custom_code
from lm.model.context import ForwardContext
from tests.support import TINY, add_sliding_window, train_stories

pytestmark = pytest.mark.slow

PROMPT = "Zoë saw a 猫 <|endoftext|> and a 猫 saw Zoë"


def export_and_load(cli, model, out):
    status, printed, _ = cli("export", model, "--out", out)
    assert status == 0
    trust = {"trust_remote_code": "trust_remote_code" in printed}
    theirs, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True, **trust)
    assert not any(report.values())
    return theirs, AutoTokenizer.from_pretrained(out, **trust)


@pytest.mark.parametrize(
    ("options", "architecture"),
    [
        ({"recipe": "paper"}, "GPT2LMHeadModel"),
        ({"recipe": "paper", "body": "trained", "learning_rate": 0.05}, "GPT2LMHeadModel"),
        ({"without": ("alibi",)}, "RandomBodyForCausalLM"),
        ({"without": ("copying-head",)}, "RandomBodyForCausalLM"),
        ({"lora": 2, "train": ("unembedding", "norms", "mlp")}, "RandomBodyForCausalLM"),
        ({"without": ("body",)}, "RandomBodyForCausalLM"),
        ({"recipe": "tables", "token_rows": 100}, "RandomBodyForCausalLM"),
        ({"body": "trained"}, "RandomBodyForCausalLM"),
        ({"recipe": "plain", "embedding_rank": 4, "body_seed": 7}, "GPT2LMHeadModel"),
        ({"recipe": "plain", "tie_embeddings": True, "dropout": 0.1}, "GPT2LMHeadModel"),
        ({"embedding_rank": 4, "tie_embeddings": True, "dropout": 0.1}, "RandomBodyForCausalLM"),
    ],
)
def test_export_matches_logits_and_text(cli, tmp_path, options, architecture):
    ours = randombody.load(
        train_stories(tmp_path / "run", steps=4, context=96, **options).directory
    )
    theirs, tokenizer = export_and_load(cli, tmp_path / "run", tmp_path / "out")
    assert type(theirs).__name__ == architecture
    assert theirs.config.resid_pdrop == options.get("dropout", 0)

    inputs = tokenizer(PROMPT, return_tensors="pt")
    assert inputs.input_ids[0].tolist() == [ours.tokenizer.end, *ours.tokenizer.encode(PROMPT)]
    torch.testing.assert_close(theirs(**inputs).logits, ours.network(inputs.input_ids))
    features = ours.network.features(inputs.input_ids, ForwardContext())
    backbone = AutoModel.from_pretrained(tmp_path / "out", trust_remote_code=True)
    for bare in (theirs.transformer, backbone):
        torch.testing.assert_close(bare(**inputs).last_hidden_state, features, atol=1e-4, rtol=1e-4)
    story = theirs.generate(**inputs, max_new_tokens=20)[0, inputs.input_ids.shape[1] :]
    expected = "".join(ours.stream(PROMPT, temperature=0, max_tokens=20))
    # A stream buffers an incomplete character at its end.
    assert tokenizer.decode(story, skip_special_tokens=True).rstrip("\ufffd") == expected


def test_export_with_embeddings_from(cli, story_run, tmp_path):
    options = TINY | {"data": "sample", "steps": 1, "body_seed": 7, "out": tmp_path / "run"}
    model = randombody.train(**options, embeddings_from=story_run.directory)
    exported_model, tokenizer = export_and_load(cli, tmp_path / "run", tmp_path / "out")
    ids = tokenizer("Tom saw a cat", return_tensors="pt").input_ids
    torch.testing.assert_close(exported_model(ids).logits, model.network(ids), atol=1e-4, rtol=1e-4)
    card = (tmp_path / "out" / "README.md").read_text("utf-8")
    assert r"| Options | embeddings from EMBEDDINGS\_FROM; body seed 7 |" in card


def test_export_generates_padded_batch(cli, tmp_path):
    theirs, tokenizer = export_and_load(cli, "stories-random", tmp_path)
    prompts, ours = ["Tom", "Once upon a time, there was a"], randombody.load("stories-random")
    stories = theirs.generate(
        **tokenizer(prompts, return_tensors="pt", padding=True), max_new_tokens=30
    )
    assert tokenizer.batch_decode(stories, skip_special_tokens=True) == [
        prompt + "".join(ours.stream(prompt, temperature=0, max_tokens=30)) for prompt in prompts
    ]


def test_reject_export_with_logit_mismatch(cli, story_run, tmp_path, monkeypatch):
    add_sliding_window(monkeypatch, 24)
    status, _, said = cli("export", story_run.directory, "--out", tmp_path / "out")
    assert status == 2 and "logits differ from the model's" in said
    assert not (tmp_path / "out").exists()


def test_export_preserves_files_and_cleans_up(cli, story_run, tmp_path, monkeypatch):
    (tmp_path / "mine.txt").write_text("mine")
    assert "already exists" in cli("export", story_run.directory, "--out", tmp_path)[2]

    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("pathlib.Path.write_bytes", raise_disk_full)
    status, _, stderr = cli("export", story_run.directory, "--out", tmp_path / "out")
    assert (status, stderr) == (
        2,
        f"error: Could not write {tmp_path / 'out'}: No space left on device.\n",
    )
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


@pytest.mark.parametrize(
    "prompts", [["Tom met Zara. Tom met"], ["Tom", "Zara saw a cat. Zara saw"]]
)
def test_generate_with_static_cache(cli, tmp_path, prompts):
    theirs, tokenizer = export_and_load(cli, "stories-random", tmp_path)
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    settings = {"max_new_tokens": 12, "return_dict_in_generate": True, "output_logits": True}
    expected = theirs.generate(**inputs, **settings)
    static = theirs.generate(**inputs, **settings, cache_implementation="static")
    assert static.sequences.equal(expected.sequences)
    torch.testing.assert_close(static.logits, expected.logits, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("context", [4, 32])
def test_model_card_example_and_name_escaping(cli, tmp_path, monkeypatch, capsys, context):
    monkeypatch.chdir(tmp_path)
    train_stories(tmp_path / "run", steps=1, context=context, recipe="paper")
    assert cli("export", "run", "--out", "a_[b](c) & 'd'")[0] == 0
    card = (tmp_path / "a_[b](c) & 'd'" / "README.md").read_text("utf-8")
    assert "\n# a\\_\\[b\\](c) &amp; 'd'\n" in card
    variables = {}
    exec(card.split("```")[1].removeprefix("python"), variables)
    assert 1 < variables["story"].shape[1] <= context


@pytest.fixture(scope="module", params=["paper", "tuned", "tables"])
def exported(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    run = train_stories(directory / "run", steps=4, context=96, recipe=request.param)
    model = randombody.load(run.directory)
    export(model, directory / "out")
    return model, directory / "out"


def test_packed_texts_match_separate_texts(exported):
    model, directory = exported
    trust = needs_custom_code(model.network.config)
    loaded = AutoModelForCausalLM.from_pretrained(directory, trust_remote_code=trust)
    texts = [
        torch.tensor([model.tokenizer.end, *model.tokenizer.encode(PROMPT)[:n]])
        for n in (30, 5, 40)
    ]
    position_ids = torch.cat([torch.arange(len(text)) for text in texts])
    logits = loaded(torch.cat(texts)[None], position_ids=position_ids[None]).logits
    expected = torch.cat([model.network(text[None]) for text in texts], 1)
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


def test_duplicate_start_token_does_not_change_score(exported):
    """The rows are lm-evaluation-harness's: perplexity, multiple choice, and an empty context."""
    model, directory = exported
    loaded = AutoModelForCausalLM.from_pretrained(directory, trust_remote_code=True)
    start, ids = model.tokenizer.end, model.tokenizer.encode(PROMPT)
    rows = torch.tensor([[start, start, *ids], [start, *ids, start], [start] * (len(ids) + 2)])
    logprobs = loaded(rows[:, :-1]).logits.log_softmax(2)
    scores = logprobs.gather(2, rows[:, 1:, None])[..., 0]
    expected = model.score("", PROMPT)
    assert scores[0].sum().item() == pytest.approx(expected.logprob, abs=1e-3)
    assert scores[1, :-1].sum().item() == pytest.approx(expected.logprob, abs=1e-3)
    assert logprobs[2, 0, ids[0]].item() == pytest.approx(expected.token_logprobs[0], abs=1e-4)
