"""The public /generate endpoint."""

import json
import math
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from gradio_client import Client
from gradio_client.exceptions import AppError

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client(url):
    return Client(url, verbose=False, analytics_enabled=False)


def test_single_public_endpoint(client):
    assert list(client.view_api(return_format="dict")["named_endpoints"]) == ["/generate"]


def test_concurrent_requests_match_sequential(client, models):
    def request_story(seed):
        return client.predict("stories-random", "One day", 30, seed=seed, api_name="/generate")

    with ThreadPoolExecutor(4) as visitors:
        concurrent_results = list(visitors.map(request_story, range(4)))
    model = models["stories-random"].model
    assert concurrent_results == [
        "".join(model.stream("One day", max_tokens=30, seed=s)) for s in range(4)
    ]


@pytest.mark.parametrize(
    "setting", [{"min_p": 0.9}, {"presence_penalty": -2}, {"stop": "."}, {"stop": ["e", "a"]}]
)
def test_generate_applies_sampling_setting(client, models, setting):
    model, options = models["stories-random"].model, {"max_tokens": 30, "seed": 0}
    text = client.predict("stories-random", "One day", **options, **setting, api_name="/generate")
    assert [text] == model.generate("One day", **options, **setting)
    assert [text] != model.generate("One day", **options)


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"prompt": "x" * 2001}, "the limit is 2,000"),
        ({"max_tokens": 601}, "between 1 and 600"),
        ({"temperature": None}, "needs a number"),
        ({"top_p": 0}, "top-p must be"),
        ({"min_p": 1.5}, "min-p must be"),
        ({"presence_penalty": 3}, "presence-penalty must be"),
        ({"presence_penalty": "1"}, "needs a number"),
        ({"stop": [1]}, "stop must be"),
        ({"stop": ["."] * 17}, "between 0 and 16"),
        ({"stop": "x" * 2001}, "the limit is 2,000"),
    ],
)
def test_generate_enforces_limits(client, request_, message):
    with pytest.raises(AppError, match=message):
        client.predict("stories-random", **request_, api_name="/generate")


def test_generate_rejects_model_path(client, story_run):
    assert client.predict("tiny", "One", 5, seed=0, api_name="/generate")
    with pytest.raises(AppError, match="Choose one of these") as expected_error:
        client.predict(str(story_run.directory), api_name="/generate")
    assert str(story_run.directory.parent) not in str(expected_error.value)


# In the endpoint's order. Gradio's HTTP API requires a value for every parameter.
DEFAULT_SETTINGS = {
    "max_tokens": 5,
    "temperature": 0.8,
    "top_k": 0,
    "top_p": 1,
    "seed": 0,
    "min_p": 0,
    "presence_penalty": 0,
    "stop": None,
}


def post_generate(url, prompt="One day", **settings):
    """Return the last event's name and data. Gradio's client refuses to send some of these."""
    endpoint = f"{url}gradio_api/call/generate"
    data = ["stories-random", prompt, *(DEFAULT_SETTINGS | settings).values()]
    body, headers = json.dumps({"data": data}).encode(), {"Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(endpoint, body, headers)) as reply:
        event = json.load(reply)["event_id"]
    with urllib.request.urlopen(f"{endpoint}/{event}") as reply:
        name, data = reply.read().decode().strip().splitlines()[-2:]
    return name.removeprefix("event: "), json.loads(data.removeprefix("data: "))


@pytest.mark.parametrize("setting", DEFAULT_SETTINGS)
def test_generate_rejects_out_of_range_numbers(url, setting):
    below_minimum = -3 if setting == "presence_penalty" else -1
    for value in (math.nan, math.inf, -math.inf, 1e300, 10**400, below_minimum):
        event, data = post_generate(url, **{setting: value})
        assert event == "error"
        assert "must be" in data["error"], value
        assert len(data["error"]) < 120


def test_generate_replaces_lone_surrogate(url, models):
    story = "".join(
        models["stories-random"].model.stream("A \ufffd", max_tokens=5, top_p=1, seed=0)
    )
    assert post_generate(url, "A \ud83d") == ("complete", [story])
