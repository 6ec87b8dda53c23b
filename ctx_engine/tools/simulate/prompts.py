"""A workload's requests as the segmented prompts that a server would get from `ctx-engine bench`."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ctx_engine.api.pipeline import Pipeline, run_steps
from ctx_engine.planning.merging import BatchPlanner
from ctx_engine.prompt.segments import Orders, SegmentedPrompt, TokenSegment
from ctx_engine.prompt.tokenization import TokenIds
from ctx_engine.protocol import AlternativePrompt, SpliceSpec
from ctx_engine.request.attachments import has_documents
from ctx_engine.request.messages import Message
from ctx_engine.tools.workload import Chat, Query, Workload

type Template = Callable[[list[Message]], Sequence[int]]


@dataclass(frozen=True)
class Prompt:
    query: Query
    document_ids: list[str]  # of the last group, as submitted; empty if the query's documents are no group
    token_ids: TokenIds
    segments: SegmentedPrompt
    alternative: AlternativePrompt | None = None
    splice: SpliceSpec | None = None
    preset_orders: Orders | None = None  # from a batch plan

    @property
    def lengths(self) -> dict[int, int]:
        """Each document's tokens, by digest."""
        return {k: n for _, g in self.segments.locate_groups() for k, n in zip(g.digests, g.lengths, strict=True)}


def generate_prompts(
    workload: Workload, chat: Chat | None, template: Template, pipeline: Pipeline | None
) -> Iterator[Prompt]:
    """Without a `pipeline`, the documents are pasted."""
    for query, request in zip(workload.queries, workload.generate_requests(chat, pipeline is None), strict=True):
        if pipeline is None or not has_documents(request):
            token_ids = array("i", template(request["messages"]))
            yield Prompt(query, [], token_ids, SegmentedPrompt([TokenSegment(len(token_ids))]))
            continue
        steps = pipeline.tokenize_prompt(pipeline.build_spec(request))
        prompt = run_steps(steps, lambda messages: {"prompt_token_ids": template(messages)})
        spec, group = prompt.spec, prompt.spec.groups[-1]
        ids = [spec.documents[group.indices[rank]].id or "" for rank in group.submitted_order]
        is_group = bool(query.documents) and not group.is_inline
        metadata = prompt.metadata
        yield Prompt(query, ids * is_group, prompt.token_ids, metadata.prompt, metadata.alternative, metadata.splice)


def plan_batch_prompts(prompts: Iterable[Prompt], block_size: int) -> Iterator[Prompt]:
    """Yields the same prompts as `ctx-engine batch` would plan them."""
    prompts, planner = list(prompts), BatchPlanner()
    for prompt in prompts:
        planner.add_request(prompt.lengths)
    prefix_len = max((prompt.segments.prefix_len for prompt in prompts if prompt.document_ids), default=0)
    for index, order in planner.plan_requests(prefix_len, block_size):
        yield replace(prompts[index], preset_orders=[order] if order else None)
