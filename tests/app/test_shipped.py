"""The models in the package, checked against what the README says of them."""

import random
from functools import cache

import pytest

import randombody
from app.components.ladder import LADDER
from lm.model.config import EMBEDDINGS
from lm.model.table_specs import TABLES
from randombody import catalog
from synthetic.problems import solve_prompts

BODIES = ("random", "trained")
NUM_PROBLEMS = 300

load_model = cache(randombody.load)


def sample_number(rng, alphabet="0123456789"):
    return "".join(rng.choices(alphabet, k=rng.randint(1, 10)))


def sample_long_carry(rng):
    total = 10 ** rng.randint(1, 9) * rng.randint(1, 9)
    small = rng.choice([1, rng.randint(1, 9), rng.randint(1, total)])
    return "{}+{}".format(*rng.sample([total - small, small], 2))


def sample_balanced(rng, pairs, opening=0.5):
    """Return balanced brackets from a random walk, independently of the task's own sampler."""
    text = ""
    while len(text) < 2 * pairs:
        may_open, may_close = text.count("(") < pairs, text.count("(") > text.count(")")
        text += "(" if may_open and (not may_close or rng.random() < opening) else ")"
    return text


def sample_edited_brackets(rng, change):
    text = sample_balanced(rng, rng.randint(1, 29))
    index = rng.randrange(len(text))
    return text[:index] + change(text[index]) + text[index + 1 :]


def sample_early_close(rng):
    before = rng.randint(0, 29)
    return sample_balanced(rng, before) + ")(" + sample_balanced(rng, rng.randint(0, 29 - before))


def sample_nested(rng):
    text = sample_balanced(rng, rng.randint(5, 29), opening=rng.choice([0.9, 1]))
    return rng.choice([text, text, "(" + text + "(", text + "))"])


def sample_needle(rng):
    markers = rng.choice([list(range(1, rng.randint(2, 31))), rng.sample(range(1, 31), 3)])
    return " ".join(f"{m}:{rng.randint(1, 127)}" for m in markers) + f" ? {rng.choice(markers)}"


def sample_composition(rng):
    digits = rng.choice(["123456", "000000", "112233", f"{rng.randrange(10**6):06}"])
    return f"{' '.join(rng.choices('01234', k=5))} : {digits}"


PROBLEM_GENERATORS = {
    "addition: any length": lambda rng: f"{sample_number(rng)}+{sample_number(rng)}",
    "addition: zeros": lambda rng: (
        f"{sample_number(rng, '00015')}+{sample_number(rng, rng.choice(['0', '007']))}"
    ),
    "addition: long carries": sample_long_carry,
    "dyck: balanced": lambda rng: sample_balanced(rng, rng.randint(1, 30)),
    "dyck: odd length": lambda rng: sample_edited_brackets(
        rng, lambda b: rng.choice(["", b + "(", b + ")"])
    ),
    "dyck: one flipped": lambda rng: sample_edited_brackets(rng, {"(": ")", ")": "("}.get),
    "dyck: closes too soon": sample_early_close,
    "dyck: deep": sample_nested,
    "modular: any pair": lambda rng: f"{rng.randrange(199)}+{rng.randrange(199)}",
    "needle: in order or short": sample_needle,
    "composition: any choice": sample_composition,
}


@pytest.mark.slow
@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("kind", PROBLEM_GENERATORS)
def test_task_accuracy_on_independent_problems(kind, body):
    model, rng = load_model(f"{kind.split(':')[0]}-{body}"), random.Random(0)
    prompts = [model.task.parse(PROBLEM_GENERATORS[kind](rng)) for _ in range(NUM_PROBLEMS)]
    accuracy = model.evaluate(solve_prompts(prompts, model.task))["exact_match"]
    print(f"{kind}, {body}: {accuracy:.1%}")
    assert accuracy >= 0.99


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n in catalog.list_shipped_names() if "stories" not in n])
def test_task_accuracy_matches_record(name):
    model = load_model(name)
    score = model.evaluate(model.task.test_set().take(slice(None, None, 15)))
    assert score["exact_match"] == pytest.approx(
        model.run.record.validation["exact_match"], abs=0.08
    )


@pytest.mark.slow
@pytest.mark.parametrize("body", BODIES)
def test_long_addition_matches_python(body):
    model, rng = load_model(f"long-addition-{body}"), random.Random(0)
    a, b = rng.randrange(10**59, 10**60), rng.randrange(10**60)
    for x, y in [(a, b), (7, a), (a, 10**60 - a), (10**60 - 1, 1), (10**60, 10**30), (0, 0)]:
        assert model.solve(f"{x}+{y}") == str(x + y)


@pytest.mark.slow
def test_frozen_body_adds_1000_digits():
    model, rng = load_model("long-addition-random"), random.Random(0)
    a, b = rng.randrange(10**999, 10**1000), rng.randrange(10**999, 10**1000)
    assert model.network.trained_weights().keys() == {"tokens", "unembedding"}
    assert model.solve(f"{a}+{b}") == str(a + b)


@pytest.mark.slow
def test_random_task_models_share_body():
    tasks = {kind.split(":")[0] for kind in PROBLEM_GENERATORS} | {
        "composition-direct",
        "composition-pair",
    }
    assert len({load_model(f"{task}-random").body_digest for task in tasks}) == 1


def test_ladder_scores_improve_on_same_data():
    records = [catalog.open_run(name).record for name in LADDER]
    assert len({record.data["fingerprint"] for record in records}) == 1
    scores = [record.validation["bits_per_byte"] for record in records]
    assert scores == sorted(scores, reverse=True)
    beyond_the_rule = [set(record.model.trained) - set(EMBEDDINGS) for record in records]
    assert beyond_the_rule == [set(), set(), set(), set(TABLES), {"body"}]


@pytest.mark.slow
@pytest.mark.parametrize("name", list(LADDER)[1:])
def test_story_model_english_likelihood(name):
    assert load_model(name).top_next_tokens("Once upon a", 1)[0].text == " time"


@pytest.mark.parametrize("name", LADDER)
def test_learning_curve_ends_at_recorded_score(name):
    run = catalog.open_run(name)
    assert run.metrics()[-1]["validation_bits_per_byte"] == run.record.validation["bits_per_byte"]
    assert run.record.data["counts"] == catalog.open_run("stories-random").record.data["counts"]


def test_model_size_limits():
    sizes = {path: path.stat().st_size for path in catalog.SHIPPED_DIR.glob("*/*")}
    stories = sum(size for path, size in sizes.items() if "stories" in path.parent.name)
    assert stories <= 60e6 and max(sizes.values()) <= 25e6
    hops = sum(
        size for path, size in sizes.items() if path.parent.name.startswith(("khop", "target"))
    )
    assert hops <= 5e6
    assert sum(sizes.values()) - stories - hops <= 15e6
