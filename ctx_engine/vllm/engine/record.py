"""All that the engine keeps for one request with documents."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from vllm.v1.request import Request

from ctx_engine.planning.trie import BlockHash
from ctx_engine.prompt.segments import Orders
from ctx_engine.prompt.tokenization import TokenIds
from ctx_engine.protocol import EngineReport, PromptMetadata
from ctx_engine.reuse.strategy import ReuseRequest, ReuseStrategy


@dataclass(slots=True, eq=False)
class RequestRecord:
    request: Request
    metadata: PromptMetadata
    strategy: ReuseStrategy
    reuse_request: ReuseRequest
    report: EngineReport  # its `orders` are those that the request's tokens have now
    submitted_token_ids: TokenIds | None  # kept until the order is committed
    first_changed_position: int | None = None  # at which the latest proposal differs from the submitted tokens
    preset_orders: Orders | None = None  # set once an allocation, a connector or a prefill peer has made them final
    is_announced: bool = False  # to the KV connector
    checkpoints: Sequence[int] = ()  # of the latest plan, until they are cached

    # Probing:
    region_bounds: list[int] | None = None  # set until the first output
    attention_sum: np.ndarray | float = 0  # of the steps so far, each times its number of rows

    # Splicing:
    num_prefill_rounds: int = 0  # of our own requests, for one admission
    awaited_prefix: BlockHash = b""  # the last block of its offloaded prefix, which one of those loads
    tagged_hashes: list[BlockHash] = field(default_factory=list)  # under which its blocks are cached

    @property
    def is_committed(self) -> bool:
        return self.submitted_token_ids is None
