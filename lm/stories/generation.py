"""Continuous batching: many sequences are generated together, each as it would be alone."""

import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice
from random import Random

import torch

from lm.model.decoding import BatchDecoder, DecodingState
from lm.model.network import Network
from lm.stories.sampling import Sampler

MAX_BATCH_SIZE = 32
MAX_BUFFERED_TOKENS = 1000  # for each request, whose consumer may never read them


@dataclass(eq=False)
class GenerationRequest:
    state: DecodingState
    sampler: Sampler
    rng: Random
    tokens_left: int
    stop_token: int | None
    buffer: deque[int] = field(default_factory=deque)  # generated, but not yet consumed
    generated_ids: set[int] = field(default_factory=set)  # for the presence penalty


class BatchGenerator:
    """Whenever one request's consumer needs a token, every active request advances by a token."""

    def __init__(self, network: Network) -> None:
        self.decoder, self.context = BatchDecoder(network), network.config.context
        # The references are weak, so a request stops once its iterator has been dropped.
        self.requests = weakref.WeakValueDictionary[int, GenerationRequest]()
        self.request_ids, self.lock = count(), threading.Lock()

    def generate_tokens(
        self,
        prompt: Sequence[int],
        sampler: Sampler,
        seed: int | None,
        max_tokens: int,
        stop_token: int | None = None,
    ) -> Iterator[int]:
        """Add a request, and return an iterator over its new tokens, including `stop_token`."""
        state = DecodingState(prompt, self.context)
        request = GenerationRequest(state, sampler, Random(seed), max_tokens, stop_token)
        with self.lock:
            self.requests[next(self.request_ids)] = request
        return self._stream_tokens(request)

    def _stream_tokens(self, request: GenerationRequest) -> Iterator[int]:
        while True:
            with self.lock:
                if request.tokens_left and not request.buffer:
                    self._step(request)
            if not request.buffer:
                return
            yield request.buffer.popleft()

    def _step(self, required: GenerationRequest) -> None:
        """Generate one token for `required`, and for as many other requests as fit the batch."""
        active = (
            request
            for request in self.requests.values()
            if request.tokens_left and len(request.buffer) < MAX_BUFFERED_TOKENS
        )
        batch = list(islice(active, MAX_BATCH_SIZE))
        if required not in batch:
            batch[-1] = required
        all_logits = self.decoder.get_next_logits([request.state for request in batch])
        if not all_logits[0].is_cpu:  # one device read for the batch, not one for each row
            all_logits = list(torch.stack(all_logits).cpu())
        for request, logits in zip(batch, all_logits, strict=True):
            token = request.sampler.sample(logits, request.rng, request.generated_ids)
            request.generated_ids.add(token)
            request.state.append(token)
            request.buffer.append(token)
            request.tokens_left = 0 if token == request.stop_token else request.tokens_left - 1
            if not request.tokens_left:
                request.state.clear_cache()
