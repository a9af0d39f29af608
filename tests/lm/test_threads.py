"""The threads and batches that decoding and scoring use."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import randombody
from lm.model import decoding
from lm.model.decoding import BatchDecoder, DecodingState
from lm.model.hooks import Intervention, use_interventions
from lm.model.parallel import map_batches, use_threads
from lm.stories import scoring
from synthetic.scoring import sum_metrics
from synthetic.tasks import make_task
from tests.support import network


def decode_greedily(model, thread_count):
    """Return the logits of eight greedy tokens."""
    decoder, state, logits = BatchDecoder(model), DecodingState([1], 16), []
    with use_threads(thread_count):
        for _ in range(8):
            logits += decoder.get_next_logits([state])
            state.append(int(logits[-1].argmax()))
    return torch.stack(logits)


def test_small_pass_thread_count_invariance():
    model = network(width=512, mlp_width=1024, layers=1)  # large enough for BLAS to use threads
    assert torch.equal(decode_greedily(model, 1), decode_greedily(model, 2))


@pytest.mark.parametrize(("prompt_length", "expected_count"), [(3, 1), (4, 2)])
def test_only_large_pass_uses_threads(prompt_length, expected_count, monkeypatch):
    model, thread_counts = network(), []
    parameter_count = sum(count.size for count in model.parameter_counts())
    monkeypatch.setattr(decoding, "MIN_MULTIPLY_ADDS_FOR_THREADS", 4 * parameter_count)
    model.register_forward_pre_hook(lambda *_: thread_counts.append(torch.get_num_threads()))
    with use_threads(2):
        BatchDecoder(model).get_next_logits([DecodingState([1] * prompt_length, 16)])
        assert torch.get_num_threads() == 2
    assert thread_counts == [expected_count]


def record_passes(model):
    """Return a list that gains (thread id, torch's thread count, grad mode) at each pass."""
    passes = []
    model.register_forward_pre_hook(
        lambda *_: passes.append(
            (threading.get_ident(), torch.get_num_threads(), torch.is_grad_enabled())
        )
    )
    return passes


def assert_single_threaded_workers(passes):
    assert passes
    for thread_id, thread_count, grad_enabled in passes:
        assert (thread_count, grad_enabled) == (1, False)
        assert thread_id != threading.get_ident()


def test_story_scoring_on_workers_keeps_interventions(monkeypatch):
    monkeypatch.setattr(scoring, "MAX_BATCH_TOKENS", 32)
    model = network()
    tokens = [index % model.config.vocab_size for index in range(6 * model.config.context)]
    baseline = scoring.score_tokens(model, tokens)
    with use_interventions(model, (Intervention(ablate=frozenset({"blocks.0.mlp"})),)):
        expected, passes = scoring.score_tokens(model, tokens), record_passes(model)
        with use_threads(2):
            actual = scoring.score_tokens(model, tokens)
    torch.testing.assert_close(actual, expected)
    assert not torch.allclose(actual, baseline)
    assert_single_threaded_workers(passes)


def test_task_scoring_on_workers():
    task = make_task("addition", {})
    model = network(vocab_size=len(task.vocabulary), context=task.context)
    problems = task.test_set().take(slice(300))
    expected, passes = sum_metrics(model, task, problems), record_passes(model)
    with use_threads(2):
        assert sum_metrics(model, task, problems) == pytest.approx(expected)
    assert_single_threaded_workers(passes)


def test_nested_map_batches_stays_on_worker():
    def get_inner_thread_ids(_):
        with use_threads(2):
            inner = set(map_batches(lambda _: threading.get_ident(), range(3), torch.device("cpu")))
        return inner, {threading.get_ident()}

    with use_threads(2):
        results = list(map_batches(get_inner_thread_ids, range(2), torch.device("cpu")))
    assert all(inner == outer for inner, outer in results)


def test_map_batches_keeps_default_thread_count():
    with use_threads(3), ThreadPoolExecutor(1) as executor:
        assert list(map_batches(abs, [-1, -2, -3], torch.device("cpu"))) == [1, 2, 3]
        assert executor.submit(torch.get_num_threads).result() == 3


@pytest.mark.parametrize(("max_tokens", "thread_count", "max_passes"), [(512, 1, 5), (60, 2, 12)])
def test_batched_prefill_matches_full_passes(
    story_run, monkeypatch, max_tokens, thread_count, max_passes
):
    monkeypatch.setattr(decoding, "MAX_PREFILL_TOKENS", max_tokens)
    model, generator = (
        randombody.load(story_run.directory).network,
        torch.Generator().manual_seed(0),
    )
    prompts = [torch.randint(4, (length,), generator=generator) for length in range(16, 0, -1)]
    states = [DecodingState(prompt.tolist(), model.config.context) for prompt in prompts]
    decoder, passes = BatchDecoder(model), record_passes(model)
    for _ in range(3):
        passes.clear()
        with use_threads(thread_count):
            all_logits = decoder.get_next_logits(states)
        assert len(passes) <= max_passes
        for state, logits in zip(states, all_logits, strict=True):
            expected = model(torch.tensor([state.window]))[0, -1]
            torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
            state.append(int(logits.argmax()))
