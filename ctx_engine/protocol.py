"""Every message that crosses a process boundary.

    API process --PromptMetadata--> engine --StepMetadata--> worker
    API process <--EngineReport---- engine <--StepResult---- worker

`SelfTestResult` goes from any process to the log, where `ctx-engine check` reads it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec import Struct, json, msgpack

from ctx_engine.prompt.segments import Orders, SegmentedPrompt
from ctx_engine.request.errors import logger
from ctx_engine.request.options import Reuse

# Our key in a request's `extra_args` and in its first output's `kv_transfer_params`, and our attribute of a
# `SchedulerOutput` and a `ModelRunnerOutput`.
MESSAGE_KEY = "ctx_message"
RATIO_KEY = "ctx_recompute_ratio"  # in the `extra_args` of a request without documents; 1 opts out of detection
PEER_KEY = "ctx_binding"  # in the `kv_transfer_params` that a proxy passes from a prefill side to a decode side
SELF_TEST_PREFIX = "ctx-engine self-test: "


class Message(Struct, array_like=True):
    def encode(self) -> bytes:
        return msgpack.encode(self)


def decode_message[T: Message](message_type: type[T], data: object) -> T | None:
    """Returns None unless `data` is bytes. JSON has no bytes, so no client can forge a message."""
    return msgpack.decode(data, type=message_type) if isinstance(data, bytes) else None


class ProbeSpec(Message):
    history_len: int  # tokens of earlier turns, which follow the last document
    num_rows: int  # of the prompt's last tokens, whose attention is measured
    # By group and submitted document, the token offset of each subregion. Empty without `ctx.probe_regions`.
    cuts: list[list[list[int]]] = []


class AlternativePrompt(Message):
    """The same request with its top-level documents before the history, which the scheduler may run instead."""

    token_ids: bytes
    prompt: SegmentedPrompt
    probe: ProbeSpec | None


class SpliceSpec(Message):
    recompute_ratio: float
    neutral_prefix: list[int]  # the tokens behind which a document is stored
    trailer_len: int = 0  # the template's tokens after the last message, which the next turn's history may lack


class PromptMetadata(Message):
    prompt: SegmentedPrompt
    reuse: Reuse = "prefix"
    parent_request_id: str = ""  # shared by the samples of a request with n > 1
    probe: ProbeSpec | None = None
    alternative: AlternativePrompt | None = None
    splice: SpliceSpec | None = None


class AttentionStats(Message):
    region_bounds: list[int]
    num_layers: int
    data: bytes

    @property
    def values(self) -> np.ndarray:
        """[layer, head, 1 + region] in fp32: the entropy, then each region's mass."""
        return np.frombuffer(self.data, np.float32).reshape(self.num_layers, -1, len(self.region_bounds))


class EngineReport(Message):
    """Sent with a request's first output, since a stop string can discard the last."""

    prompt: SegmentedPrompt
    orders: Orders
    planning_seconds: float = 0
    num_computed_tokens: int = 0  # with all of the following that were computed
    num_detected_tokens: int = 0
    num_spliced_tokens: int = 0
    num_recomputed_tokens: int = 0  # of the spliced ones
    num_stored_tokens: int = 0  # that our own prefill requests computed for this one
    num_scoring_tokens: int = 0  # of the question, which both passes compute
    attention: AttentionStats | None = None
    fallback_reason: str = ""
    alternative_token_ids: bytes = b""  # set if the scheduler selected the alternative, which `prompt` then describes


class PeerBinding(Struct):
    """JSON, so a client can forge it. That gives it no more than another order of its own documents."""

    orders: list[list[int]]
    is_alternative: bool
    num_tokens: int
    digest: str  # of the prompt's first `num_tokens`


@dataclass(frozen=True, slots=True)
class ProbeRows:
    """The query rows of one request in one step."""

    offset: int  # of the first row, among the request's tokens in this step
    count: int
    region_bounds: list[int]  # truncated after the last row


@dataclass(frozen=True, slots=True)
class RowPlan:
    """The positions that a request with spliced KV computes.

        cached | head | spliced, hole, spliced ... | tail, whose prompt ends with the question

    The scoring pass computes the head, and the question with the holes masked. The second pass computes, in ascending
    order, the spliced tokens that the question attended to most, the holes and the tail. So only the question is
    computed twice. If nothing is to be recomputed, there is just one pass. Rows are numbered so that they end at `end`.
    """

    head: range
    spliced: Sequence[range]
    question: range
    end: int
    num_recomputed: int

    @property
    def num_spliced(self) -> int:
        return sum(map(len, self.spliced))

    @property
    def num_scoring(self) -> int:
        return len(self.question) if self.num_recomputed else 0

    @property
    def first_row(self) -> int:
        return self.head.start + self.num_spliced - self.num_recomputed - self.num_scoring

    @property
    def second_pass_row(self) -> int:
        return self.first_row + (len(self.head) + self.num_scoring if self.num_recomputed else 0)


@dataclass(frozen=True, slots=True)
class RowChunk:
    """The rows of one request in one step, which belong to one pass."""

    plan: RowPlan
    first_row: int


@dataclass(frozen=True, slots=True)
class StepMetadata:
    probe_rows: dict[str, ProbeRows]  # by request id
    splice_moves: np.ndarray | None  # [3, token]: source slot, destination slot, position delta
    row_chunks: dict[str, RowChunk]  # by request id


@dataclass(frozen=True, slots=True)
class StepResult:
    """By request id, [layer, head, 1 + region]. A probe of `StepMetadata` that is absent here has failed."""

    attention: dict[str, np.ndarray] = field(default_factory=dict)


class SelfTestResult(Struct, frozen=True):
    """One comparison with a reference."""

    name: str
    error: float | None  # None if it could not be computed
    tolerance: float
    detail: str = ""
    milliseconds: float | None = None

    @property
    def passed(self) -> bool:
        return self.error is not None and self.error <= self.tolerance


def enforce_self_tests(results: Sequence[SelfTestResult]) -> None:
    """Logs each result, and fails the startup unless all passed."""
    for result in results:
        logger.info("%s%s", SELF_TEST_PREFIX, json.encode(result).decode())
    if failures := [f"{r.name} has error={r.error}, tolerance={r.tolerance}" for r in results if not r.passed]:
        raise RuntimeError(f"ctx-engine's self-test failed: {'; '.join(failures)}")
