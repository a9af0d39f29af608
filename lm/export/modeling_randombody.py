"""GPT-2 with ALiBi, a fixed induction head and lookup tables.

This file is copied into each exported model, so it imports nothing from randombody.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache, GPT2Config, GPT2LMHeadModel, GPT2Model
from transformers.models.gpt2.modeling_gpt2 import GPT2Attention, GPT2Block

Hook = Callable[[str, Tensor], Tensor]  # applies any lookup table at the named point of the pass


class RandomBodyConfig(GPT2Config):
    """GPT-2's config, with four more keys.

    alibi_slopes: what each head's attention logit loses for each token of distance.
    learned_positions: whether the position embedding is used.
    copying_head: the settings of the induction head, or None if there is none.
    tables: each lookup table's number of rows, what selects a row, where it acts, and its effect.
        With tables, `n_layer` is one more than the number of blocks, because the cache's last layer
        holds the token ids.
    """

    model_type = "randombody"


class RandomBodyAttention(GPT2Attention):
    """Attention that reads the lookup tables, and whose last head may be an induction head."""

    def forward(
        self, x: Tensor, cache: Any, attention_mask: Tensor, hook: Hook
    ) -> tuple[Tensor, Tensor]:
        layer, past = self.layer_idx, 0
        projections = zip(("query", "key", "value"), self.c_attn(x).chunk(3, 2), strict=True)
        q, k, v = (hook(f"blocks.{layer}.{name}", y) for name, y in projections)
        q, k, v = (y.unflatten(2, (self.num_heads, -1)).transpose(1, 2) for y in (q, k, v))
        if cache is not None:
            past = int(cache.get_seq_length(layer))
            k, v = cache.update(k, v, layer)
        scores = q @ k.mT * self.head_dim**-0.5 + attention_mask
        if layer == 0 and self.config.copying_head:
            scores, v = self.apply_induction_head(scores, k, v, attention_mask, past)
        weights = self.attn_dropout(scores.softmax(3))
        y = (weights @ v).transpose(1, 2).flatten(2)
        return self.resid_dropout(self.c_proj(hook(f"blocks.{layer}.heads", y))), weights

    def apply_induction_head(
        self, scores: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor, past: int
    ) -> tuple[Tensor, Tensor]:
        """Make the last head find the last two tokens earlier on, and read the one after them."""
        head, time = self.config.copying_head, scores.shape[2]
        min_logit = torch.finfo(k.dtype).min
        visible = attention_mask[:, -1] > min_logit / 2
        positions = torch.arange(k.shape[2], device=k.device)
        # A text starts at the first key that a query sees: after padding, or after a packed text.
        is_first = (positions == visible.int().argmax(2, keepdim=True)).any(1)
        has_previous = ~is_first[..., None]

        # A bigram vector takes its first features from the previous token's key, and the rest from
        # this token's. Each position is matched by the bigram that ends just before it.
        keys, previous_size = k[:, -1], round(head["older_share"] * self.head_dim)
        scale = head["key_scale"] * self.head_dim**0.5
        keys = keys / scale if scale else F.normalize(keys, dim=2)
        previous_keys = keys[..., :previous_size].roll(1, 1) * has_previous
        bigram = torch.cat([previous_keys, keys[..., previous_size:]], 2)
        queries = slice(past, past + time)  # a static cache also has empty slots after these
        match = head["match_score"] * bigram[:, queries] @ bigram.roll(1, 1).mT
        # The last `gap` positions are hidden, so that one repeat does not start a loop. The first
        # position is an attention sink with a zero value: with no match, the head adds nothing.
        match = match.masked_fill(positions[queries, None] - positions < head["gap"], min_logit)
        match = match.masked_fill(is_first[:, None], head["sink_score"])

        scores = torch.cat([scores[:, :-1], match.masked_fill(~visible, min_logit)[:, None]], 1)
        v = torch.cat([v[:, :-1], (head["gain"] * v[:, -1] * has_previous)[:, None]], 1)
        return scores, v


class RandomBodyBlock(GPT2Block):
    """GPT-2's block, with a lookup table's gate on the MLP's input."""

    def __init__(self, config: RandomBodyConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.attn = RandomBodyAttention(config, layer_idx=layer)

    def forward(
        self, x: Tensor, cache: Any, attention_mask: Tensor, *_: Any, hook: Hook, **__: Any
    ) -> Tensor:
        name = f"blocks.{self.attn.layer_idx}"
        x = x + hook(f"{name}.attention", self.attn(self.ln_1(x), cache, attention_mask, hook)[0])
        x = x + hook(f"{name}.mlp", self.mlp(self.ln_2(hook(f"{name}.mlp.input", x))))
        return hook(f"{name}.residual", x)


class RandomBodyModel(GPT2Model):
    """GPT-2's backbone, with ALiBi passed to its layers as an additive attention mask."""

    config_class = RandomBodyConfig
    _keys_to_ignore_on_load_unexpected = ["lm_head.weight"]  # noqa: RUF012

    def __init__(self, config: RandomBodyConfig) -> None:
        super().__init__(config)
        layers = config.n_layer - bool(config.tables)
        self.h = nn.ModuleList(RandomBodyBlock(config, layer) for layer in range(layers))
        self.tables = nn.ModuleDict(
            {name: nn.Embedding(x["rows"], config.n_embd) for name, x in config.tables.items()}
        )
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        inputs = inputs_embeds if input_ids is None else input_ids
        if inputs is None:
            raise ValueError("Give input_ids or inputs_embeds.")
        if cache is None and kwargs.get("use_cache", self.config.use_cache):
            cache = DynamicCache(config=self.config)
        batch, time = inputs.shape[:2]
        past = 0 if cache is None else int(cache.get_seq_length())
        num_keys = time if cache is None else cache.get_mask_sizes(time, 0)[0]
        positions = torch.arange(num_keys, device=inputs.device)
        distance = positions[past : past + time, None] - positions
        # The layers read padding from this mask, so any other belongs beside their softmax.
        masked = (distance < 0).expand(batch, 1, -1, -1)
        if attention_mask is not None and attention_mask.ndim == 4:  # made for a static cache
            is_additive = attention_mask.is_floating_point()
            masked = masked | (attention_mask < 0 if is_additive else ~attention_mask)
        elif attention_mask is not None:
            padded = F.pad(attention_mask, (0, num_keys - attention_mask.shape[1]))
            masked = masked | (padded == 0)[:, None, None]
        elif position_ids is not None and not past:
            # As in transformers, a packed text starts wherever position_ids do not increase by 1.
            text_ids = (position_ids.diff(prepend=position_ids[:, :1]) != 1).cumsum(1)
            key_text_ids = F.pad(text_ids, (0, num_keys - time))
            masked = masked | (text_ids[:, :, None] != key_text_ids[:, None])[:, None]
        slopes = torch.tensor(self.config.alibi_slopes or [0.0], device=inputs.device)
        bias = torch.where(masked, torch.finfo(self.dtype).min, -slopes[:, None, None] * distance)
        if not self.config.learned_positions:  # `wpe` is all zeros; row 0 serves any length
            position_ids = positions.new_zeros(batch, time)
        elif position_ids is None:
            position_ids = positions[None, past : past + time]
        hook: Hook = lambda _, x: x  # noqa: E731
        if self.tables:
            if input_ids is None:
                raise ValueError("The lookup tables need input_ids, and not inputs_embeds.")
            hook = self.tables_hook(input_ids, cache, past, masked[:, 0])
            input_ids, inputs_embeds = None, hook("embedding", self.wte(input_ids))
        return super().forward(
            input_ids,
            cache,
            attention_mask=bias.to(self.dtype),
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            hook=hook,
            **kwargs,
        )

    def tables_hook(self, tokens: Tensor, cache: Any, past: int, masked: Tensor) -> Hook:
        """Return the hook for tokens [batch, time], given the mask [batch, time, key]."""
        history = tokens
        if cache is not None:
            ids = tokens[:, None, :, None]
            history = cache.update(ids, ids, self.config.n_layer - 1)[0][:, 0, :, 0]
        sees_previous = F.pad(~masked, (1, 0)).diagonal(past, 1, 2)
        previous = F.pad(history, (1, 0))[:, past : past + tokens.shape[1]] * sees_previous
        pairs = (36_313 * previous + 27_191 * tokens) % 1_000_003

        def apply_tables(hook_point: str, x: Tensor) -> Tensor:
            for name, spec in self.config.tables.items():
                if spec["hook_point"] != hook_point:
                    continue
                ids = {"token": tokens, "previous token": previous}.get(spec["selected_by"])
                # The tokens with the highest ids share the last row.
                indices = pairs % spec["rows"] if ids is None else ids.clamp(max=spec["rows"] - 1)
                rows = self.tables[name](indices)
                x = x + (rows if spec["effect"] == "add" else x * rows)
            return x

        return apply_tables


class SingleStartGPT2LMHeadModel(GPT2LMHeadModel):
    """GPT-2 that scores a text the same after one start token or two.

    For perplexity tasks, lm-evaluation-harness prepends a start token to the tokenizer's own, and
    passes only input_ids. The duplicate is packed as a separate text and given a loss of zero.
    """

    @wraps(GPT2LMHeadModel.forward)  # `generate` inspects the signature
    def forward(self, input_ids: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        if input_ids is None or args or kwargs:
            return super().forward(input_ids, *args, **kwargs)
        is_start = input_ids == self.config.bos_token_id
        # A row of only start tokens is an empty prompt with right padding.
        has_duplicate = is_start[:, :2].all(1) & ~is_start.all(1)
        if not has_duplicate.any():
            return super().forward(input_ids)
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)
        position_ids = (positions - has_duplicate[:, None].long()).clamp(min=0)
        output = super().forward(input_ids, position_ids=position_ids, use_cache=False)
        output.logits[has_duplicate, 0] = torch.finfo(output.logits.dtype).min
        output.logits[has_duplicate, 0, self.config.bos_token_id] = 0
        return output


class RandomBodyForCausalLM(SingleStartGPT2LMHeadModel):
    config_class = RandomBodyConfig

    def __init__(self, config: RandomBodyConfig) -> None:
        super().__init__(config)
        self.transformer = RandomBodyModel(config)
        self.post_init()
