"""Autoregressive decoding: next-token logits for growing sequences, using their caches."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lm.bodies.transformer import Transformer
from lm.model.cache import Cache
from lm.model.hooks import get_interventions, has_active_patch, use_interventions
from lm.model.network import Network
from lm.model.parallel import map_batches, use_threads

# A pass with fewer multiply-adds (tokens times parameters) runs on one thread. More threads gain
# little on it, and stall at every operation when another process occupies a core.
MIN_MULTIPLY_ADDS_FOR_THREADS = 500_000_000
MAX_PREFILL_TOKENS, MAX_GPU_PREFILL_TOKENS = 512, 8192  # in one batch of several prompts


class DecodingState:
    """The last tokens of one growing sequence, as many as fit the context, and their cache."""

    def __init__(self, tokens: Sequence[int], context: int) -> None:
        self.window, self.cache = list(tokens[-context:]), Cache(context)

    @property
    def uncached_tokens(self) -> list[int]:
        return self.window[self.cache.length :]

    def append(self, token: int) -> None:
        self.window.append(token)
        if len(self.window) > self.cache.capacity:
            # By dropping half, the cache needs filling again only once in half a context.
            self.window = self.window[-(self.cache.capacity // 2) :]
            self.clear_cache()

    def clear_cache(self) -> None:
        self.cache = Cache(self.cache.capacity)


class BatchDecoder:
    """Decodes sequences of different lengths in one batch, which they may join and leave."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.batch: list[DecodingState] = []
        self.batch_cache = Cache(0)
        self.parameter_count = sum(weight.numel() for weight in network.parameters())
        # Those that are active now, since a stream may be consumed after its `with` block ends.
        self.interventions = get_interventions(network)

    # Grad mode is per thread, and a server may resume a generator on any of its threads, so it is
    # set around each call and never around a `yield`.
    @torch.inference_mode()
    def get_next_logits(self, states: Sequence[DecodingState]) -> list[Tensor]:
        """Return logits [vocab] for each sequence, which is new or has gained one token."""
        with use_interventions(self.network, self.interventions):
            return self._get_next_logits(states)

    def _get_next_logits(self, states: Sequence[DecodingState]) -> list[Tensor]:
        # A patch applies by position, which padding would shift.
        body = self.network.body
        can_batch = body.uses_cache and body.joins_caches and not has_active_patch(self.network)
        self._set_batch([state for state in states if state.cache.length and can_batch])
        logits: dict[DecodingState, Tensor] = {}
        if self.batch:
            last_tokens = torch.tensor([state.window[-1:] for state in self.batch])
            rows = self._run_pass(last_tokens, self.batch_cache)
            logits.update(zip(self.batch, rows, strict=True))
        new_states = [state for state in states if state not in logits]
        if can_batch and len(new_states) > 1:
            batches = self._group_prompts(new_states)
            for batch_logits in map_batches(self._prefill_batch, batches, self.network.device):
                logits.update(batch_logits)
        else:
            for state in new_states:
                new_tokens = torch.tensor([state.uncached_tokens])
                logits[state] = self._run_pass(new_tokens, state.cache)[0]
        return [logits[state] for state in states]

    def _group_prompts(self, states: list[DecodingState]) -> list[list[DecodingState]]:
        """Divide `states` into batches of similar lengths and a bounded number of tokens."""
        is_cpu = self.network.device.type == "cpu"
        max_tokens = MAX_PREFILL_TOKENS if is_cpu else MAX_GPU_PREFILL_TOKENS
        # `joins_caches` guarantees only one token a pass after a join, so the prompts of any
        # other body must have equal lengths, which take a single pass.
        allows_unequal_lengths = type(self.network.body) is Transformer
        batches: list[list[DecodingState]] = []
        for state in sorted(states, key=lambda state: len(state.window)):
            length = len(state.window)
            if (
                batches
                and (len(batches[-1]) + 1) * length <= max_tokens
                and (allows_unequal_lengths or len(batches[-1][0].window) == length)
            ):
                batches[-1].append(state)
            else:
                batches.append([state])
        return batches

    @torch.inference_mode()  # it may run on a worker thread
    def _prefill_batch(self, states: list[DecodingState]) -> dict[DecodingState, Tensor]:
        """Fill the empty caches of `states`, and return the logits after each one's last token.

        No padding token is fed, since it would enter states such as the induction head's. The
        first pass takes the shortest prompt's length from every prompt. Each later pass at least
        halves the bound on the uncached tokens, so the number of passes is logarithmic.
        """
        logits: dict[DecodingState, Tensor] = {}
        batch, cache = states, Cache(states[0].cache.capacity)
        token_count = min(len(state.window) for state in states)
        while True:
            tokens = torch.tensor([state.uncached_tokens[:token_count] for state in batch])
            logits.update(zip(batch, get_last_logits(self.network, tokens, cache), strict=True))
            for state, row in zip(batch, cache.split_rows(len(batch)), strict=True):
                state.cache = row
            if not (max_uncached := max(len(state.uncached_tokens) for state in states)):
                return logits
            token_count = 1 << (max_uncached.bit_length() - 1)
            batch = [state for state in states if len(state.uncached_tokens) >= token_count]
            cache = Cache.join([state.cache for state in batch], self.network.device)

    def _run_pass(self, new_tokens: Tensor, cache: Cache) -> Tensor:
        is_large = new_tokens.numel() * self.parameter_count >= MIN_MULTIPLY_ADDS_FOR_THREADS
        with use_threads(torch.get_num_threads() if is_large else 1):
            return get_last_logits(self.network, new_tokens, cache)

    def _set_batch(self, states: list[DecodingState]) -> None:
        if states == self.batch:
            return
        rows = self.batch_cache.split_rows(len(self.batch)) if self.batch else []
        for state, row in zip(self.batch, rows, strict=True):
            if state.cache.length:  # otherwise its cache has been cleared since
                state.cache = row
        self.batch = states
        if states:
            self.batch_cache = Cache.join([state.cache for state in states], self.network.device)


@torch.inference_mode()
def get_last_logits(
    network: Network, new_tokens: Tensor, cache: Cache, position_ids: Tensor | None = None
) -> Tensor:
    """Feed the tokens [batch, time] that the cache lacks, and return logits [batch, vocab].

    A body without a cache leaves it empty, so the caller then passes every token each time.
    """
    new_tokens = new_tokens.to(network.device)
    time = new_tokens.shape[1]
    last = torch.full_like(new_tokens[:, :1], time - 1) if time > 1 else None
    used_cache = cache if network.body.uses_cache else None
    return network(new_tokens, last, used_cache, position_ids)[:, 0].float()


def decode_greedily(
    network: Network, prompts: Tensor, count: int, position_ids: Tensor | None = None
) -> Iterator[Tensor]:
    """Yield the logits [batch, vocab] of `count` greedy tokens after prompts [batch, time].

    `position_ids` covers the prompts and the generated tokens that are fed back.
    """
    tokens, cache = prompts.to(network.device), Cache(prompts.shape[1] + count)
    for _ in range(count):
        ids = None if position_ids is None else position_ids[:, : tokens.shape[1]].to(tokens.device)
        logits = get_last_logits(network, tokens[:, cache.length :], cache, ids)
        yield logits
        tokens = torch.cat([tokens, logits.argmax(1, keepdim=True)], 1)
