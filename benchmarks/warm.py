"""`reuse: anywhere` with warm documents, beside ContextPilot's orders and our exact mode, on one live server.

The requests are a workload's last. Each exact arm's cache is first given what those requests would hit after all the
earlier ones, in a simulated medium cache, rounded up to whole documents. For `anywhere`, their documents are stored.
"""

import tempfile
from dataclasses import replace
from itertools import accumulate, batched, takewhile
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.common import RESULTS, compute_cache_tokens, load_peer_workload, save
from benchmarks.models import SHAPES, write_model
from benchmarks.serving import Requests, reset_cache, summarize_run
from ctx_engine.api.client import TrafficConfig, raise_on_error, send_requests
from ctx_engine.request.files import read_json
from ctx_engine.tools.server import list_gpus, start_local_server
from ctx_engine.tools.simulate.counting import SYSTEM_TOKENS
from ctx_engine.tools.simulate.policies import BASELINE, Policy, Simulator
from ctx_engine.tools.workload import Query, Workload, load_workload

CASES = {  # a workload, the documents that each request keeps, and the fewest tokens that those must have
    "squad": ("squad", None, 0),
    "long": ("mtrag", None, 4000),
    "short": ("squad", 3, 0),
}
ANYWHERE = {"ctx": {"reuse": "anywhere"}}

type Arm = tuple[Requests, Requests]  # those that warm the cache, and those that are timed


def list_cached_prefixes(workload: Workload, policy: Policy, cache_tokens: int, ids: set[str]) -> list[Query]:
    result, prefixes = Simulator(workload).run_policy(policy, cache_tokens), {}
    for (query, documents), hit_len in zip(result.served, result.hits, strict=True):
        starts = accumulate((workload.corpus[name].tokens or 0 for name in documents), initial=SYSTEM_TOKENS)
        if query.id in ids and (count := len([*takewhile(hit_len.__gt__, starts)])):
            prefixes[*documents[:count]] = query.model_copy(update={"documents": documents[:count], "question": "?"})
    return list(prefixes.values())


def build_arms(workloads: Path, case: str, count: int) -> dict[str, Arm]:
    name, num_documents, min_tokens = CASES[case]
    data = load_workload(workloads / name)
    peer, cache_tokens = (
        load_peer_workload(workloads / name, data, "online-medium"),
        compute_cache_tokens(data, "medium"),
    )
    data = Workload(
        name, data.corpus, [q.model_copy(update={"documents": q.documents[:num_documents]}) for q in data.queries]
    )
    queries = [q for q in data.queries if sum(data.corpus[n].tokens or 0 for n in q.documents) >= min_tokens][-count:]
    ids, ours, arms = {query.id for query in queries}, [*map(data.build_request, queries)], {}
    if num_documents is None:
        prefixes, timed = (
            list_cached_prefixes(peer, BASELINE, cache_tokens, ids),
            [q for q in peer.queries if q.id in ids],
        )
        arms["ContextPilot"] = [*map(data.build_baseline_request, prefixes)], [*map(data.build_baseline_request, timed)]
    prefixes = list_cached_prefixes(data, Policy(), cache_tokens, ids)
    arms["default"] = [data.build_request(query) | {"ctx": {"order": "as-sent"}} for query in prefixes], ours
    documents = {document["id"]: document for request in ours for document in request["documents"]}
    # A document is stored at its second access, unless it stands first.
    storing = [
        ours[0] | ANYWHERE | {"documents": [first, *batch]}
        for batch in batched(documents.values(), 10)
        for first in "AB"
    ]
    return arms | {"anywhere": (storing, [request | ANYWHERE for request in ours])}


def main(
    workloads: Path,
    model: Annotated[str, typer.Option(help="A shape with dummy weights, or a model.")] = "8b"
    if list_gpus()
    else "tiny",
    case: Annotated[list[str] | None, typer.Option(help=f"Default: all of {[*CASES]}.")] = None,
    loaded: Annotated[int, typer.Option(help="Requests that run 32 at a time.")] = 96,
    serial: Annotated[int, typer.Option(help="Requests that then run one at a time.")] = 24,
    out: Path = RESULTS,
) -> None:
    """WORKLOADS holds the directories squad and mtrag, with the peer's orders."""
    flags = ["--max-model-len", "8192", "--enable-prompt-tokens-details", "--max-cudagraph-capture-size", "512"]
    flags += ["--load-format", "dummy"] * (model in SHAPES) + ["--kv-cache-memory-bytes", "4G"] * (not list_gpus())
    path, env = (
        out / f"warm-{model.rpartition('/')[2]}.json",
        {"CTX_ENGINE_ALLOW": "anywhere", "VLLM_SERVER_DEV_MODE": "1"},
    )
    results: dict[str, Any] = read_json(path)["results"] if path.exists() else {}
    with tempfile.TemporaryDirectory() as directory:
        model = str(write_model(Path(directory), model)) if model in SHAPES else model
        with start_local_server(model, flags, env=env) as server:
            cases = {name: build_arms(workloads, name, loaded + serial) for name in case or CASES}
            url = server.wait_until_ready().url
            for name, arms in cases.items():
                for title, (warming, timed) in arms.items():
                    reset_cache(url)
                    traffic = TrafficConfig(max_concurrency=32, output_len=1)
                    raise_on_error(send_requests(url, warming, replace(traffic, max_concurrency=2))[0])
                    row = (
                        {"32 at a time": summarize_run(*send_requests(url, timed[:loaded], traffic))} if loaded else {}
                    )
                    row["1 at a time"] = summarize_run(
                        *send_requests(url, timed[loaded:], replace(traffic, max_concurrency=1))
                    )
                    results.setdefault(name, {})[title] = row
                    print(name, title, row, flush=True)
                    save(path, results)


if __name__ == "__main__":
    typer.run(main)
