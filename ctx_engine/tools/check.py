"""Starts an engine as `serve` would, and compares `order` and each allowed feature with a reference."""

import platform
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import metadata
from typing import Any

import httpx
import msgspec
import numpy as np

from ctx_engine.protocol import SELF_TEST_PREFIX, SelfTestResult
from ctx_engine.request.errors import InputError
from ctx_engine.request.options import Options
from ctx_engine.reuse.registry import get_allowed_features, load_server_settings
from ctx_engine.tools.server import Server, list_gpus, start_local_server
from ctx_engine.tools.workload import SAMPLE_DIRECTORY, build_chat_messages, load_workload

type Json = dict[str, Any]

PACKAGES = ("ctx-engine", "vllm", "torch", "triton", "transformers")
NUM_LOGPROBS = 5
# Of a log-probability and an attention mass, by the lowest precision in use. It rounds differently in each batch shape.
TOLERANCES = {"fp8": (0.5, 0.1), "float16": (0.25, 0.03), "float32": (1e-3, 1e-4), "": (0.5, 0.1)}
RECOMPUTE_RATIO, RECOMPUTED_TOLERANCE = 0.7, 0.5  # the rest of the spliced KV stays approximate in any precision
# Every option is explicit, so that the operator's defaults do not change what is compared.
BASE_CTX = Options(excerpts=0).model_dump(exclude_none=True) | {"budget": 1 << 30}


@dataclass
class CheckReport:
    environment: dict[str, str]
    results: list[SelfTestResult] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return all(result.passed for result in self.results)


def run_checks(model: str, flags: Sequence[str]) -> CheckReport:
    distributions = reversed([*metadata.distributions()])  # the first on `sys.path` is the one that is imported
    installed = {distribution.name.lower(): distribution.version for distribution in distributions}
    versions = {"python": platform.python_version()} | {name: installed.get(name, "absent") for name in PACKAGES}
    report = CheckReport({"model": model, "gpus": "; ".join(list_gpus()) or "none"} | versions)
    features, api_key = get_allowed_features(load_server_settings()), uuid.uuid4().hex
    # The processes report their own comparisons in the log. `/server_info` is a development route.
    env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_LOGGING_LEVEL": "INFO", "VLLM_CONFIGURE_LOGGING": "1"}
    env["CTX_ENGINE_MIN_PASS_TOKENS"] = "0"  # the sample is too short to gain time by splicing
    with start_local_server(model, [*flags, "--api-key", api_key, "--enable-prompt-tokens-details"], env=env) as server:
        try:
            checker = FeatureChecker(server.wait_until_ready(), api_key, "probe" in features)
        except InputError as error:
            report.results += [*read_self_tests(server), SelfTestResult("startup", None, 0, error.problem)]
            return report
        report.environment |= checker.describe_engine()
        report.results += read_self_tests(server)
        checks: dict[str, Callable[[], Iterator[SelfTestResult]]] = {
            "order": checker.check_order,
            "probe": checker.check_probe,
            "anywhere": checker.check_splice,
            "salience": lambda: checker.check_compression("salience"),
            "entropy": lambda: checker.check_compression("entropy"),
            "question": lambda: checker.check_compression("question"),
        }
        for name, check in checks.items():
            try:
                report.results += check() if name == "order" or name in features else ()
            except (httpx.HTTPError, LookupError, ValueError) as error:
                report.results.append(SelfTestResult(name, None, 0, f"{type(error).__name__}: {error}"))
    return report


def read_self_tests(server: Server) -> list[SelfTestResult]:
    """Returns, for each comparison, the worst result of all processes."""
    lines = re.findall(rf"{SELF_TEST_PREFIX}(\{{.*\}})", server.log.read_text(errors="replace"))
    results = [msgspec.json.decode(line, type=SelfTestResult) for line in lines]
    by_error = sorted(results, key=lambda result: np.inf if result.error is None else result.error)
    return list(({result.name: result for result in results} | {result.name: result for result in by_error}).values())


class FeatureChecker:
    def __init__(self, server: Server, api_key: str, allows_probes: bool) -> None:
        headers = {"Authorization": f"Bearer {api_key}", "X-data-parallel-rank": "0"}  # one engine, so one cache
        self._client = httpx.Client(base_url=server.url, headers=headers, timeout=600, trust_env=False)
        self._log, self._allows_probes = server.log, allows_probes
        self._config = self._client.get("/server_info?config_format=json").json()["vllm_config"]
        dtypes = self._config["model_config"]["dtype"] + self._config["cache_config"]["cache_dtype"]
        self._tolerance, self._mass_tolerance = next(limits for name, limits in TOLERANCES.items() if name in dtypes)
        sample = load_workload(SAMPLE_DIRECTORY)
        self._question, self._texts = sample.queries[0].question, [passage.text for passage in sample.corpus.values()]
        # Two documents must fill a block, which is large on hybrid models. A sample passage has over 60 tokens.
        num_repeats = -(-self._config["cache_config"]["block_size"] // 64)
        self._texts = [" ".join([text] * num_repeats) for text in self._texts]

    def describe_engine(self) -> dict[str, str]:
        cache, log = self._config["cache_config"], self._log.read_text(errors="replace")
        backends = set(re.findall(r"Using (\w+) attention backend", log))  # logged unless a flag names one
        return {
            "dtype": self._config["model_config"]["dtype"],
            "kv_cache": f"{cache['cache_dtype']}, blocks of {cache['block_size']}",
            "attention": ", ".join(sorted(backends)) or str(self._config["attention_config"]["backend"]),
            "compilation_mode": str(self._config["compilation_config"]["mode"]),
            "weights": self._config["load_config"]["load_format"],
        }

    def check_order(self) -> Iterator[SelfTestResult]:
        """Sends documents in two orders, then the reported tokens as plain completions under another salt."""
        salt, plain_salt = uuid.uuid4().hex, uuid.uuid4().hex
        replies = [self._send_chat(indices, salt) for indices in ([0, 1], [1, 0])]
        plain_replies = [self._send_tokens(reply["prompt_token_ids"], plain_salt) for reply in replies]
        num_cached, expected = _get_cached_tokens(replies[1]), _get_cached_tokens(plain_replies[1])
        error = max(map(_compare_logprobs, replies, plain_replies))
        detail = f"order {replies[1]['ctx']['order']}, {num_cached} tokens cached, {expected} when sent plainly"
        is_reused = replies[0]["prompt_token_ids"] == replies[1]["prompt_token_ids"] or not expected
        yield SelfTestResult("order", error if num_cached == expected and is_reused else None, self._tolerance, detail)

    def check_probe(self) -> Iterator[SelfTestResult]:
        """Reading the wrong keys would show as a dependence on the physical blocks, or on a cache hit."""
        salt, other_salt = uuid.uuid4().hex, uuid.uuid4().hex
        cold, *others = [_get_mass(self._send_chat([2], s, probe_heads=True)) for s in (salt, salt, other_salt)]
        error = np.max([np.abs(cold.sum(-1) - 1).max(), *(np.abs(cold - other).max() for other in others)])
        yield SelfTestResult("probe", float(error), self._mass_tolerance, "cold, cached and in other blocks")

    def check_splice(self) -> Iterator[SelfTestResult]:
        salt = uuid.uuid4().hex
        for first in (0, 1):  # a document is stored at its second access
            self._send_chat([first, 3, 4], salt, reuse="anywhere", recompute_ratio=0)
        send = partial(self._send_chat, [2, 4, 3], order="as-sent", probe_heads=self._allows_probes)
        exact = send(uuid.uuid4().hex)
        spliced, whole = (send(salt, reuse="anywhere", recompute_ratio=ratio) for ratio in (RECOMPUTE_RATIO, 1))
        if not (count := spliced["ctx"]["recomputed_tokens"]):
            raise ValueError("no token was recomputed")
        detail = f"{count} of {spliced['ctx']['spliced_tokens']} spliced tokens recomputed"
        yield SelfTestResult("anywhere", _compare_logprobs(whole, exact), self._tolerance, "at recompute_ratio 1")
        yield SelfTestResult("anywhere: recomputation", _compare_logprobs(spliced, exact), RECOMPUTED_TOLERANCE, detail)
        if self._allows_probes:  # the first layer's keys depend on token and position alone, so splicing is exact there
            error = float(np.abs(_get_mass(spliced)[0] - _get_mass(exact)[0]).max())
            yield SelfTestResult("anywhere: rotation", error, self._mass_tolerance, "first layer, moved documents")

    def check_compression(self, method: str) -> Iterator[SelfTestResult]:
        reply = self._send_chat([0], uuid.uuid4().hex, keep=0.5, compress=method)
        error = _compare_logprobs(reply, self._send_tokens(reply["prompt_token_ids"], uuid.uuid4().hex))
        kept = reply["ctx"]["kept"]
        yield SelfTestResult(method, error if 0 < kept < 1 else None, self._tolerance, f"kept {kept:.0%} at keep 0.5")

    def _send_chat(self, indices: list[int], salt: str, **ctx: object) -> Json:
        documents, messages = [self._texts[index] for index in indices], build_chat_messages(self._question)
        fields = {"documents": documents, "ctx": BASE_CTX | ctx, "logprobs": True, "top_logprobs": NUM_LOGPROBS}
        reply = self._post("/v1/chat/completions", salt, fields | {"messages": messages})
        rows = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        return reply | {"top_logprobs": [row["logprob"] for row in rows]}

    def _send_tokens(self, token_ids: list[int], salt: str) -> Json:
        reply = self._post("/v1/completions", salt, {"prompt": token_ids, "logprobs": NUM_LOGPROBS})
        return reply | {"top_logprobs": list(reply["choices"][0]["logprobs"]["top_logprobs"][0].values())}

    def _post(self, path: str, salt: str, fields: Json) -> Json:
        common = {"max_tokens": 1, "temperature": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}
        response = self._client.post(path, json=common | fields | {"cache_salt": salt})
        if response.is_error:
            raise ValueError(f"{path} returned {response.status_code}: {response.text[:300]}")
        return response.json()


def _compare_logprobs(first: Json, second: Json) -> float:
    """Compares the largest log-probabilities by rank, since near ties may swap tokens."""
    values, expected = [sorted(reply["top_logprobs"], reverse=True)[:NUM_LOGPROBS] for reply in (first, second)]
    return float(np.abs(np.subtract(values, expected)).max())


def _get_cached_tokens(reply: Json) -> int:
    return (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens") or 0


def _get_mass(reply: Json) -> np.ndarray:
    """Returns [layer, head, region]."""
    if "probe_error" in reply["ctx"]:
        raise ValueError(reply["ctx"]["probe_error"])
    return np.array(reply["ctx"]["heads"]["mass"])
