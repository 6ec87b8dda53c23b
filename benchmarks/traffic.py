"""Tokens computed and TTFT for each shape of traffic, on a live server, beside the same traffic pasted and the peer.

All arms use one server, one request at a time and each from an empty cache. It treats pasted requests as stock does.
"""

import importlib.util
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

import ctx_engine
from benchmarks import context_pilot
from benchmarks.common import RESULTS, compute_cache_tokens, load_peer_workload, save
from benchmarks.models import NULL_MODEL_FLAGS, write_model
from benchmarks.ordering import NAMES
from benchmarks.serving import Requests, run_arm, summarize_serial_run
from ctx_engine.api.client import RequestResult, TrafficConfig, send_requests
from ctx_engine.integrations.common import Row, build_documents, order_documents
from ctx_engine.request.files import read_json
from ctx_engine.tools.server import list_gpus, start_local_server
from ctx_engine.tools.workload import Chat, Passage, Workload, load_workload

MAX_MODEL_LEN = 98_304
NUM_TURNS, NUM_OPEN_SESSIONS = 4, 16  # of the chats that are made of a workload without sessions
CONTRACT_TOKENS, NUM_CONTRACT_REQUESTS = 30_000, 40
NUM_WARM_UP_REQUESTS = 3

type Arms = dict[str, Requests]


def build_arms(workload: Workload, chat: Chat | None = None) -> Arms:
    return {name: [*workload.generate_requests(chat, name == "stock")] for name in ("stock", "ctx-engine")}


def add_sessions(workload: Workload) -> Workload:
    """Unrelated questions make a chat in which no retrieval repeats on purpose."""
    names = (f"{n // (NUM_TURNS * NUM_OPEN_SESSIONS)}-{n % NUM_OPEN_SESSIONS}" for n in range(len(workload.queries)))
    queries = [query.model_copy(update={"session": name}) for query, name in zip(workload.queries, names, strict=True)]
    return Workload(workload.name, workload.corpus, queries)


def load_texts(directory: Path, count: int | None) -> Workload:
    """A trace without text gets filler of about its recorded lengths: a name, and then one token for each word."""

    def create_filler(name: str, num_tokens: int | None) -> str:
        return name + " word" * ((num_tokens or 0) - len(name) - 2)

    workload = load_workload(directory, count)
    if any(passage.text for passage in workload.corpus.values()):
        return workload
    corpus = {n: p.model_copy(update={"text": create_filler(n, p.tokens)}) for n, p in workload.corpus.items()}
    queries = [
        q.model_copy(
            update={
                "question": create_filler(q.id, q.question_tokens),
                "answers": [create_filler(q.id, q.output_tokens)],
            }
        )
        for q in workload.queries
    ]
    return Workload(workload.name, corpus, queries)


def build_adapter_arms(workload: Workload) -> Arms:
    """The frameworks' own prompts paste the text alone. Their loaders add a path and a page."""
    corpus = {name: Passage(id=name, text=passage.text) for name, passage in workload.corpus.items()}
    plain = Workload(workload.name, corpus, workload.queries)
    arms: Arms = build_arms(plain) | {"reranker": []}
    for query, request in zip(plain.queries, arms["ctx-engine"], strict=True):
        rows = [Row(name, corpus[name].text, {"source": f"data/{name}.pdf", "page": 3}) for name in query.documents]
        request["documents"] = build_documents(rows, attributes=False)
        order = [query.documents[index] for index, _ in order_documents(rows, query.question, None)]
        arms["reranker"].append(plain.build_baseline_request(query.model_copy(update={"documents": order})))
    return arms


def build_contract_arms(workload: Workload) -> Arms:
    """One long document that every request sends first, and passages that change."""
    text = " ".join(passage.text for passage in workload.corpus.values())[: 4 * CONTRACT_TOKENS]
    queries = [q.model_copy(update={"documents": ["contract", *q.documents]}) for q in workload.queries]
    corpus = workload.corpus | {"contract": Passage(id="contract", text=text)}
    arms = build_arms(Workload(workload.name, corpus, queries[:NUM_CONTRACT_REQUESTS]))
    return arms | {"pack": [ctx_engine.pack(request).request for request in arms["ctx-engine"]]}


def generate_shapes(directory: Path, count: int | None, chat_count: int) -> Iterator[tuple[str, Arms]]:
    data, chats = load_texts(directory, count), load_texts(directory, chat_count)
    peer = load_peer_workload(directory, data, "online-medium")
    yield "single turns", build_arms(data) | {"ContextPilot": [*peer.generate_requests(None, is_pasted=True)]}
    if data.name == "multihop":
        yield "adapters", build_adapter_arms(data)
        yield "long document", build_contract_arms(data)
    if not any(query.session for query in chats.queries):
        yield "last-turn", build_arms(add_sessions(chats), "last-turn")
        return
    for chat in get_args(Chat):
        arms = build_arms(chats, chat)
        if chat == "last-turn":  # the peer puts the documents before the history
            requests = load_peer_workload(directory, chats, "online-medium").generate_requests(chat, is_pasted=False)
            arms["ContextPilot"] = [ctx_engine.pack(r | {"ctx": {"order": "as-sent"}}).request for r in requests]
        elif importlib.util.find_spec("contextpilot"):
            arms["ContextPilot"] = [*context_pilot.deduplicate_turns(chats, chat)]
            arms["ContextPilot, and its proxy"] = [*map(context_pilot.deduplicate_blocks, arms["ContextPilot"])]
        yield chat, arms


def compare_arms(url: str, arms: Arms, interleave: bool) -> dict[str, Any]:
    create_traffic = partial(TrafficConfig, max_concurrency=1, output_len=1)  # each with a salt of its own
    for requests in arms.values():
        run_arm((url, requests[:NUM_WARM_UP_REQUESTS]), create_traffic())
    if interleave:  # request by request, so that a drift in the machine's speed affects all arms alike
        loads, samples = {name: create_traffic() for name in arms}, {name: list[RequestResult]() for name in arms}
        for step in zip(*arms.values(), strict=True):
            for name, request in zip(arms, step, strict=True):
                samples[name] += send_requests(url, [request], loads[name])[0]
        rows = {name: summarize_serial_run(results) for name, results in samples.items()}
    else:
        rows = {name: run_arm((url, requests), create_traffic()) for name, requests in arms.items()}
    ratios = {
        name: [row[key] / rows["stock"][key] for key in ("computed_tokens", "mean_ttft_ms")]
        for name, row in rows.items()
    }
    print(*(f"{name} {tokens:.3f}, TTFT {ttft:.3f}" for name, (tokens, ttft) in ratios.items()), sep="; ", flush=True)
    return rows


def main(
    workloads: Path,
    workload: Annotated[list[str] | None, typer.Option(help="Default: the four of `ordering`, and multihop.")] = None,
    count: Annotated[int | None, typer.Option(help="Requests of single turns. Default: all.")] = None,
    chat_count: int = 1000,
    shape: Annotated[str, typer.Option(help="`null` takes no time.")] = "8b" if list_gpus() else "null",
    cache_tokens: Annotated[int | None, typer.Option(help="Default: 200 mean prompts of each workload.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="Shapes of traffic, by title. Default: all.")] = None,
    interleave: Annotated[bool, typer.Option(help="The arms alternate and share the cache, for TTFT.")] = False,
    out: Path = RESULTS,
) -> None:
    """WORKLOADS holds the named directories. The peer's chats need the package `contextpilot`."""
    path, names = out / f"traffic-{shape}{'-interleaved' * interleave}.json", workload or [*NAMES, "multihop"]
    results: dict[str, Any] = read_json(path)["results"] if path.exists() else {}
    for server_names in [names] if cache_tokens else [[name] for name in names]:
        size = cache_tokens or compute_cache_tokens(load_workload(workloads / server_names[0]), "medium")
        flags = ["--load-format", "dummy", "--max-cudagraph-capture-size", "512"]
        if shape == "null":
            flags = [*NULL_MODEL_FLAGS, "--max-num-batched-tokens", str(MAX_MODEL_LEN), "--max-num-seqs", "4"]
        flags += ["--max-model-len", str(MAX_MODEL_LEN), "--enable-prompt-tokens-details", "--block-size", "64"]
        flags += ["--num-gpu-blocks-override", str(size // 64 + 1), "--disable-uvicorn-access-log"]
        with tempfile.TemporaryDirectory() as directory:
            model = write_model(Path(directory), shape.replace("null", "tiny"), max_position_embeddings=MAX_MODEL_LEN)
            with start_local_server(str(model), flags, env={"VLLM_SERVER_DEV_MODE": "1"}) as server:
                url = server.wait_until_ready().url
                for name in server_names:
                    for title, arms in generate_shapes(workloads / name, count, chat_count):
                        if only and title not in only:
                            continue
                        print(name, title, end=": ")
                        results.setdefault(name, {})[title] = {"cache_tokens": size} | compare_arms(
                            url, arms, interleave
                        )
                        save(path, results)


if __name__ == "__main__":
    typer.run(main)
