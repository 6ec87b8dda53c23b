"""Streams chat and completion requests to an OpenAI-compatible server and times them."""

import asyncio
import json
import math
import os
import random
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import httpx

from ctx_engine.request.attachments import has_documents
from ctx_engine.request.errors import InputError
from ctx_engine.request.files import encode_json


@dataclass
class RequestResult:
    model: str = ""
    text: str = ""
    ttft: float = math.nan  # seconds
    latency: float = math.nan
    prompt_tokens: int = 0
    cached_tokens: int | None = None  # None if the server does not report it
    output_tokens: int = 0
    ctx: dict[str, Any] = field(default_factory=dict)
    error: str = ""
    tokens: list[str] = field(default_factory=list)  # if the request asks for `logprobs`
    top_logprobs: list[dict[str, float]] = field(default_factory=list)

    @property
    def computed_tokens(self) -> int:
        return self.ctx.get("computed_tokens", self.prompt_tokens - (self.cached_tokens or 0))


@dataclass(frozen=True)
class TrafficConfig:
    """The flags of `vllm bench serve` that shape traffic."""

    request_rate: float = math.inf
    max_concurrency: int | None = None
    burstiness: float = 1.0
    seed: int = 0
    output_len: int = 16
    ignore_eos: bool = False
    # A unique salt gives each run a cold prefix cache.
    cache_salt: str | None = field(default_factory=lambda: uuid.uuid4().hex)
    headers: dict[str, str] = field(default_factory=dict)


type Callback = Callable[[int, RequestResult], None]  # receives each request's index on completion


def send_requests(
    base_url: str,
    requests: Sequence[dict[str, Any]],
    traffic: TrafficConfig,
    model: str | None = None,
    on_done: Callback = lambda index, result: None,
) -> tuple[list[RequestResult], float]:
    """Returns the results in request order, and the total duration in seconds."""
    return asyncio.run(_send_all(base_url, requests, traffic, model or get_first_model(base_url), on_done))


def get_first_model(base_url: str) -> str:
    try:
        with httpx.Client(**_get_client_options(base_url)) as client:
            return client.get("models").raise_for_status().json()["data"][0]["id"]
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError) as error:
        raise InputError("--base-url", f"cannot list models at {base_url}: {error}") from None


def raise_on_error(results: list[RequestResult]) -> list[RequestResult]:
    """Returns `results`, or raises InputError for the first that failed."""
    for result in results:
        if result.error:
            raise InputError("the server", result.error)
    return results


def send_probes(
    url: str, requests: Sequence[dict[str, Any]], model: str | None, limit: int, on_done: Callback = lambda *_: None
) -> list[RequestResult]:
    """Generates one token per request, `limit` requests at a time. Raises InputError if any request fails."""
    traffic = TrafficConfig(output_len=1, max_concurrency=limit)
    return raise_on_error(send_requests(url, requests, traffic, model, on_done)[0])


def _get_client_options(base_url: str) -> dict[str, Any]:
    key = os.environ.get("OPENAI_API_KEY")
    return {
        "base_url": base_url.rstrip("/").removesuffix("/v1") + "/v1",
        "headers": {"Authorization": f"Bearer {key}"} if key else {},
        "timeout": httpx.Timeout(3600, connect=10),
        "limits": httpx.Limits(max_connections=None, max_keepalive_connections=64, keepalive_expiry=2),
        "trust_env": False,  # a proxy would add to the measured latency
    }


async def _send_all(
    url: str, requests: Sequence[dict[str, Any]], traffic: TrafficConfig, model: str, on_done: Callback
) -> tuple[list[RequestResult], float]:
    async with httpx.AsyncClient(**_get_client_options(url)) as client:
        client.headers.update(traffic.headers)
        defaults = {"model": model, "temperature": 0, "max_tokens": traffic.output_len}
        defaults |= {"stream": True, "stream_options": {"include_usage": True}}
        # vLLM extensions, omitted unless set.
        defaults |= {name: value for name in ("ignore_eos", "cache_salt") if (value := getattr(traffic, name))}
        semaphore, rng = asyncio.Semaphore(traffic.max_concurrency or len(requests)), random.Random(traffic.seed)

        async def send_limited(index: int, request: dict[str, Any]) -> RequestResult:
            async with semaphore:
                result = await _send_request(client, defaults | request)
            on_done(index, result)
            return result

        tasks = []
        start = send_time = time.perf_counter()
        for index, request in enumerate(requests):
            await asyncio.sleep(send_time - time.perf_counter())
            tasks.append(asyncio.create_task(send_limited(index, request)))
            if math.isfinite(traffic.request_rate):
                send_time += rng.gammavariate(traffic.burstiness, 1 / (traffic.request_rate * traffic.burstiness))
        return list(await asyncio.gather(*tasks)), time.perf_counter() - start


async def _send_request(client: httpx.AsyncClient, body: dict[str, Any]) -> RequestResult:
    route = "completions" if "prompt" in body else "chat/completions"
    result = RequestResult(body["model"])
    request = client.build_request(
        "POST", route, content=encode_json(body), headers={"Content-Type": "application/json"}
    )
    start = time.perf_counter()
    try:
        response = await client.send(request, stream=True)
        if response.is_error:
            detail = (await response.aread())[:300].decode(errors="replace")
            return RequestResult(error=f"{response.status_code} {detail}")
        async for line in response.aiter_lines():
            if line.startswith(("data: {", "data:{")):
                _apply_chunk(result, json.loads(line[5:]), time.perf_counter() - start)
    except httpx.HTTPError as error:
        return RequestResult(error=repr(error))
    if not result.error and math.isnan(result.ttft):
        result.error = "the response stream had no `choices`"
    if not result.error and has_documents(body) and not result.ctx:
        result.error = "the server ignored `documents`: enable ctx-engine on the server"
    return result


def _apply_chunk(result: RequestResult, chunk: dict[str, Any], elapsed: float) -> None:
    if "error" in chunk:
        result.error = str(chunk["error"])[:300]
    result.ctx |= chunk.get("ctx") or {}
    for choice in chunk.get("choices") or ():
        result.ttft = elapsed if math.isnan(result.ttft) else result.ttft
        result.text += choice.get("delta", {}).get("content") or choice.get("text") or ""
        logprobs = choice.get("logprobs") or {}
        result.tokens += logprobs.get("tokens") or [step["token"] for step in logprobs.get("content") or ()]
        result.top_logprobs += logprobs.get("top_logprobs") or [
            {top["token"]: top["logprob"] for top in step["top_logprobs"]} for step in logprobs.get("content") or ()
        ]
    if usage := chunk.get("usage"):
        result.prompt_tokens, result.output_tokens = usage["prompt_tokens"], usage["completion_tokens"]
        result.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    result.latency = elapsed
