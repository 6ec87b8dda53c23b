"""The policies that can be simulated, and a simulator for one workload."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from ctx_engine.api.pipeline import Pipeline
from ctx_engine.prompt.tokenization import Encoder, TokenEncoder, load_tokenizer
from ctx_engine.request.errors import InputError
from ctx_engine.request.options import Eviction, Order, Reuse
from ctx_engine.request.settings import Settings
from ctx_engine.tools.simulate import prompts
from ctx_engine.tools.simulate.counting import CountingEncoder, build_counted_workload
from ctx_engine.tools.simulate.pool import PLAIN_LAYOUT, CacheLayout
from ctx_engine.tools.simulate.replay import BLOCK_SIZE, ReplayResult, SimulatedEngine, replay_prompts
from ctx_engine.tools.workload import Chat, Workload

MAX_KEPT_TOKENS = 50_000_000  # of the default prompts, which most policies share


@dataclass(frozen=True)
class Policy:
    order: Order = "cache"
    eviction: Eviction = "reuse"
    queue: int = 1
    batch: bool = False
    reuse: Reuse = "prefix"

    @property
    def supports_chats(self) -> bool:
        return not self.batch


BASELINE = Policy("as-sent", "lru")
POLICIES = {
    "Retrieval order (stock vLLM)": BASELINE,
    "Stable order": Policy("stable", "lru"),
    "Cache order, LRU eviction": Policy(eviction="lru"),
    "Cache order, eviction by reuse": Policy(),
    "The same, 32 waiting": Policy(queue=32),
    "Whole batch": Policy(eviction="lru", batch=True),
    "Reuse anywhere (approximate)": Policy(reuse="anywhere"),
}


def load_chat_tokenizer(name: str) -> Any:
    tokenizer = load_tokenizer(name)
    if not tokenizer.chat_template:
        raise InputError("--tokenizer", f"{name} has no chat template")
    return tokenizer


@dataclass
class Simulator:
    workload: Workload
    tokenizer: str = ""
    block_size: int = BLOCK_SIZE
    settings: Settings = Settings()  # noqa: RUF009
    chat: Chat | None = None
    max_num_seqs: int = 1
    output_len: int = 1
    layout: CacheLayout = PLAIN_LAYOUT

    @cached_property
    def prompt_lengths(self) -> list[int]:
        return [len(prompt.token_ids) for prompt in self.generate_prompts(BASELINE)]

    def compute_cache_tokens(self, num_prompts: float) -> int:
        """Returns the tokens that hold `num_prompts` mean prompts, and at least twice the longest."""
        lengths = self.prompt_lengths
        size = max(int(num_prompts * sum(lengths) / len(lengths)), 2 * max(lengths) + self.block_size + self.output_len)
        return size * (1 + self.layout.num_state_groups)

    def run_policy(self, policy: Policy, cache_tokens: int) -> ReplayResult:
        is_default = (policy.order, policy.reuse) == ("cache", "prefix")
        arrivals = (is_default and self._default_prompts) or self.generate_prompts(policy)
        arrivals = prompts.plan_batch_prompts(arrivals, self.block_size) if policy.batch else arrivals
        settings = self.settings.model_copy(update={"eviction": policy.eviction, "reuse": policy.reuse})
        engine = SimulatedEngine(cache_tokens // self.block_size, self.block_size, settings, self.layout)
        return replay_prompts(arrivals, engine, policy.queue, self.max_num_seqs, self.output_len)

    def generate_prompts(self, policy: Policy) -> Iterator[prompts.Prompt]:
        (encoder, template), workload = self._tokenizer, self.workload
        overrides: dict[str, object] = {"order": policy.order, "reuse": policy.reuse}
        if not self.tokenizer:  # filler has no sentences to score
            workload = build_counted_workload(workload)
            overrides |= {"keep": 1, "excerpts": 0}
        pipeline = None if policy == BASELINE else Pipeline(self.settings.model_copy(update=overrides), encoder)
        return prompts.generate_prompts(workload, self.chat, template, pipeline)

    @cached_property
    def _default_prompts(self) -> list[prompts.Prompt]:
        return [*self.generate_prompts(Policy())] if sum(self.prompt_lengths) <= MAX_KEPT_TOKENS else []

    @cached_property
    def _tokenizer(self) -> tuple[Encoder, prompts.Template]:
        if not self.tokenizer:
            return (encoder := CountingEncoder()), encoder.apply_template
        tokenizer = load_chat_tokenizer(self.tokenizer)
        return TokenEncoder(tokenizer), partial(
            tokenizer.apply_chat_template, add_generation_prompt=True, return_dict=False
        )
