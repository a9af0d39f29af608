"""The built-in architectures. To add one, write its file and give it a row in `BODIES`."""

import re

from lm.bodies.attention_only import AttentionOnly, RandomUniversal
from lm.bodies.huggingface import PREFIX, HuggingFaceBody
from lm.bodies.linear_attention import LinearAttention
from lm.bodies.lstm import LSTM
from lm.bodies.sparse_universal import SparseUniversal
from lm.bodies.state_space import StateSpace
from lm.bodies.transformer import Linearized, Transformer
from lm.model.body import Body


class BodyRegistry(dict[str, type[Body]]):
    """The bodies by name. Besides its items, it has every name of the form hf-TYPE."""

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or bool(re.fullmatch(rf"{PREFIX}[\w-]+", str(name)))

    def __missing__(self, name: str) -> type[Body]:
        if name not in self:
            raise KeyError(name)
        return HuggingFaceBody


BODIES = BodyRegistry(
    {
        "transformer": Transformer,
        "linear-attention": LinearAttention,
        "state-space": StateSpace,
        "lstm": LSTM,
        "linearized": Linearized,
        "attention-only": AttentionOnly,
        "universal-sparse": SparseUniversal,
        "universal-random": RandomUniversal,
    }
)
