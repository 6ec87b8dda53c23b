"""Sends a sample of a log once for each arm, in order and under a fresh salt."""

import hashlib
import json
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from ctx_engine.api.client import RequestResult, TrafficConfig, raise_on_error, send_requests
from ctx_engine.request.errors import InputError
from ctx_engine.tools.journal import Journal
from ctx_engine.tools.report import DETECTION_SETTINGS
from ctx_engine.tools.request_log import LoggedRequest

NUM_LOGPROBS = 10
EXACT, EXACT_AGAIN = "exact", "exact again"


def check_server(journal: Journal, sample: Sequence[LoggedRequest]) -> None:
    """A server without detection would ignore `ctx`, and every ratio would look harmless."""
    parts = ((request.body, *request.body.get("messages", ())) for request in sample)
    if not all(any("documents" in part for part in row) for row in parts):
        probe = {"messages": [{"role": "user", "content": "Hello"}]}
        (result,) = raise_on_error(
            send_requests(journal.base_url, [probe], TrafficConfig(output_len=1), journal.model)[0]
        )
        if "detected_tokens" not in result.ctx:
            raise InputError(
                "--base-url", f"this server detects no documents; start it with {' '.join(DETECTION_SETTINGS)}"
            )


def replay_arm(
    journal: Journal, sample: Sequence[LoggedRequest], arm: str | float, max_tokens: int, advance: Callable[[int], None]
) -> list[RequestResult]:
    """`arm` is a ratio, or the name of an exact run. Before it resumes, its cache is filled again."""
    ctx = (
        {"reuse": "prefix", "order": "as-sent"}
        if isinstance(arm, str)
        else {"reuse": "anywhere", "recompute_ratio": arm}
    )
    salt = uuid.uuid4().hex
    requests = [_build_request(request.body, ctx, salt, max_tokens) for request in sample]
    # What a request gets depends on those before it, so its identity covers them.
    history, identities = hashlib.sha256(), []
    for request in sample:
        history.update(json.dumps(request.body, sort_keys=True).encode())
        identities.append([arm, max_tokens, history.hexdigest()])
    return journal.fetch_results(requests, advance, identities, replays_recorded=True)


def _build_request(body: dict[str, Any], ctx: dict[str, Any], salt: str, max_tokens: int) -> dict[str, Any]:
    logprobs = {"logprobs": NUM_LOGPROBS} if "prompt" in body else {"logprobs": True, "top_logprobs": NUM_LOGPROBS}
    own_ctx = body["ctx"] if isinstance(body.get("ctx"), dict) else {}
    tenant = hashlib.sha256(ascii(body.get("cache_salt")).encode()).hexdigest()[:16]  # the log's salts stay apart
    fields = {"ctx": own_ctx | ctx | {"retries": 0}, "cache_salt": salt + tenant, "max_tokens": max_tokens}
    return {name: value for name, value in body.items() if name != "model"} | logprobs | fields
