"""Circuit imitation: match a random teacher's next-token distribution (Zhong and Andreas, 2024)."""

import copy
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import override

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lm.errors import require_range
from lm.model.config import ModelConfig, Scales
from lm.model.network import Network
from lm.training.config import make_recipe
from lm.training.dataset import Batch, BatchShape
from lm.training.hardware import get_distributed_state
from synthetic import scoring
from synthetic.dataset import TaskDataset
from synthetic.parsing import parse_integers
from synthetic.recipes import make_soap_config
from synthetic.task import Problems, Random, Task, Tokens

VOCAB_SIZE, PROMPT_LENGTH = 512, 40
TEST_SET_SIZE = 500
TEACHER_SEED = -1  # --seed cannot be negative, so no student shares the teacher's weights
CPU = torch.device("cpu")

RANDOM_RECIPE = make_recipe(
    width=128,
    heads=2,
    layers=3,
    batch_size=48,
    steps=1000,
    scales=Scales(embedding=0.3, query_key=0.5, attention_out=2),
    optimizer=make_soap_config(embedding=0.06, unembedding=0.01),
)
RECIPES = {
    "random": RANDOM_RECIPE,
    "trained": RANDOM_RECIPE.override(
        optimizer=make_soap_config(embedding=0.05, body=0.001, unembedding=0.01)
    ),
}


class ImitationDataset(TaskDataset):
    """Batches whose loss is the KL divergence from the teacher, in nats."""

    task: "Imitation"
    supports_workers = False  # the teacher runs on the training device

    @override
    def get_static_shape(self) -> BatchShape:
        return BatchShape(PROMPT_LENGTH, outputs=1)

    @override
    def batch(self, step: int, steps: int) -> Batch:
        prompts = self.task.sample_prompts(self.rng(step), self.batch_size)
        teacher_probs = self.task.get_teacher_probs(prompts, get_distributed_state().device)
        # The loss needs only the probabilities, and reading their argmax would wait for a GPU.
        batch = scoring.make_batch(self.task, Problems(prompts, np.zeros_like(prompts[:, :1])))
        return replace(batch, distributions=teacher_probs)

    @override
    def sum_validation(self, network: Network, shard: slice, final: bool) -> dict[str, float]:
        problems = self.validation_problems(shard, final)
        batch = scoring.make_batch(self.task, problems).to(network.device)
        log_probs = network(batch.tokens, batch.output_positions).float().log_softmax(2)
        teacher_probs = self.task.get_teacher_probs(problems.prompts, network.device)
        divergence = F.kl_div(log_probs, teacher_probs, reduction="sum")
        return super().sum_validation(network, shard, final) | {"divergence": float(divergence)}

    @override
    def metrics(self, sums: dict[str, float]) -> dict[str, float]:
        return super().metrics(sums) | {"kl": sums["divergence"] / sums["examples"]}


@dataclass(frozen=True)
class Imitation(Task):
    """The answer is the teacher's likeliest token; training matches all of its probabilities."""

    recipes = RECIPES
    dataset_class = ImitationDataset

    teacher_width: int = 16

    def __post_init__(self) -> None:
        require_range("teacher_width", self.teacher_width, 2, 1024)

    @property
    @override
    def vocabulary(self) -> list[str]:
        return [str(number) for number in range(VOCAB_SIZE)]

    @property
    @override
    def context(self) -> int:
        return PROMPT_LENGTH + 1

    @cached_property
    def teacher(self) -> Network:
        """Build a random GPT-2, scaled up as in the paper so that the input affects its output."""
        width = self.teacher_width
        config = ModelConfig(
            VOCAB_SIZE,
            PROMPT_LENGTH,
            width,
            layers=3,
            heads=2,
            mlp_width=width,
            seed=TEACHER_SEED,
            trained=(),
        ).as_gpt2()
        gpt2_scales = config.scales
        scales = replace(
            gpt2_scales,
            query_key=10 * gpt2_scales.query_key,
            value=10 * gpt2_scales.value,
            mlp_out=20 * gpt2_scales.mlp_out,
            unembedding=100 / math.sqrt(width) * gpt2_scales.unembedding,
        )
        return Network(replace(config, scales=scales)).eval()

    @cached_property
    def teachers(self) -> dict[torch.device, Network]:
        """This holds a copy of the teacher for each device that it has run on."""
        return {CPU: self.teacher}

    def get_teacher_probs(self, prompts: Tokens, device: torch.device = CPU) -> Tensor:
        """Return the teacher's probabilities [count, 1, vocabulary], always computed in fp32."""
        if device not in self.teachers:
            self.teachers[device] = copy.deepcopy(self.teacher).to(device)
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            last = torch.full((len(prompts), 1), PROMPT_LENGTH - 1, device=device)
            tokens = torch.from_numpy(prompts).to(device, non_blocking=True)
            return self.teachers[device](tokens, last).softmax(2)

    def sample_prompts(self, rng: Random, count: int) -> Tokens:
        return rng.integers(VOCAB_SIZE, size=(count, PROMPT_LENGTH))

    @override
    def sample(self, random: Random, count: int) -> Problems:
        prompts = self.sample_prompts(random, count)
        return Problems(prompts, self.get_teacher_probs(prompts).argmax(2).numpy())

    @override
    def test_set(self) -> Problems:
        """Sample the test set directly: among 512 ** 40 prompts, training will not repeat one."""
        return self.sample(np.random.default_rng(0), TEST_SET_SIZE)

    @override
    def parse(self, text: str) -> list[int]:
        return parse_integers(text, PROMPT_LENGTH, VOCAB_SIZE - 1)

    @override
    def solve(self, prompt: list[int]) -> list[int]:
        return [int(self.get_teacher_probs(np.array([prompt])).argmax())]
