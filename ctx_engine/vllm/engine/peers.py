"""Split prefill and decode: the prefill side's reply carries its order, and the decode side follows it."""

import hashlib
from array import array
from contextlib import suppress

import msgspec
from vllm.v1.request import Request

from ctx_engine.protocol import PEER_KEY, PeerBinding
from ctx_engine.vllm.engine.record import RequestRecord


def write_binding(record: RequestRecord, params: dict[str, object] | None) -> None:
    """`params` are the `kv_transfer_params` of a finished request's reply."""
    if params and params.get("do_remote_prefill"):
        request, report = record.request, record.report
        digest = _hash_prompt(request, request.num_prompt_tokens)
        binding = PeerBinding(report.orders, bool(report.alternative_token_ids), request.num_prompt_tokens, digest)
        params[PEER_KEY] = msgspec.to_builtins(binding)


def read_binding(request: Request) -> PeerBinding | None:
    with suppress(msgspec.ValidationError):
        return msgspec.convert((request.kv_transfer_params or {}).get(PEER_KEY), PeerBinding | None)
    return None


def drop_foreign_blocks(request: Request, has_documents: bool) -> bool:
    """Has `request` computed here unless the peer's blocks are known to be of its tokens. Returns whether it is."""
    params = request.kv_transfer_params
    if not (params and params.get("remote_block_ids") and (has_documents or PEER_KEY in params)):
        return False
    if (binding := read_binding(request)) and binding.digest == _hash_prompt(request, binding.num_tokens):
        return False
    del params["remote_block_ids"]
    params["do_remote_prefill"] = False
    return True


def _hash_prompt(request: Request, num_tokens: int) -> str:
    """The prefill side may have dropped the last tokens, which a recurrent model's decode side computes."""
    return hashlib.sha256(array("i", (request.prompt_token_ids or [])[:num_tokens])).hexdigest()
