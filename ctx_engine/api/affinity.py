"""Routes requests that share documents to the same replica."""

import threading
from collections import Counter, deque
from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from cachetools import LRUCache

from ctx_engine.prompt.tokenization import compute_digest
from ctx_engine.request.attachments import list_attachments
from ctx_engine.request.documents import parse_document_lists
from ctx_engine.request.errors import InputError
from ctx_engine.request.settings import Settings

HEADER = "X-Session-ID"
MAX_DOCUMENTS = 32  # only a request's top-ranked documents affect routing
HISTORY_LENGTH = 64  # accesses recorded per document
HOT_THRESHOLD = 16, 64  # (accesses, requests): a document this frequent is cached on every replica, so it is ignored
DECAY_WINDOW = 125  # requests per replica over which access history and load decay
MAX_LOAD_RATIO = 1.15  # a replica's maximum load, relative to the mean


class ReplicaSelector:
    """Selects, among replicas that are not overloaded, the one that recently served the most similar requests.

    Overlap is raised to the fifth power, since a prefix hit needs many documents in common.
    """

    def __init__(self, replicas: int) -> None:
        self._load, self._clock = np.zeros(replicas), 0
        self._access_history: LRUCache[int, deque[tuple[int, int]]] = LRUCache(32_768)

    def select_replica(self, lengths: Mapping[int, int], busy: Collection[int] = ()) -> int:
        """`lengths` maps each document's key to its size, best first. `busy` replicas are avoided."""
        count, overlaps, keys = len(self._load), Counter[tuple[int, int]](), list(islice(lengths, MAX_DOCUMENTS))
        cold_keys = [key for key in keys if not self._is_hot(key)]
        for key in cold_keys:
            for access in self._access_history.get(key, ()):
                overlaps[access] += lengths[key]
        scores = np.zeros(count)
        for (access_time, replica), overlap in overlaps.items():
            scores[replica] += overlap**5 * 0.5 ** ((self._clock - access_time) / (DECAY_WINDOW * count))
        # Without overlap a hash decides, if the load allows, so that separate processes tend to agree.
        hashed, mean = min(cold_keys, default=self._clock) % count, self._load.mean()
        scores[hashed] += 1e-9 * (self._load[hashed] <= MAX_LOAD_RATIO * mean)
        scores[self._load > MAX_LOAD_RATIO * mean + 2] = -1
        scores[list(busy)] = -2
        best = int(np.lexsort((self._load, -scores))[0])
        self._load *= 1 - 1 / (DECAY_WINDOW * count)
        self._load[best] += 1
        self._clock += 1
        access = self._clock, best
        for key in keys:
            self._access_history.setdefault(key, deque(maxlen=HISTORY_LENGTH)).append(access)
        return best

    def _is_hot(self, key: int) -> bool:
        history, (min_count, window) = self._access_history.get(key, ()), HOT_THRESHOLD
        return len(history) >= min_count and self._clock - history[-min_count][0] < window


def _get_document_lengths(request: Mapping[str, Any]) -> dict[int, int]:
    """Of a conversation's first list, which is the same in each of its turns."""
    if not (attachments := list_attachments(request)):
        return {}
    settings, salt = Settings(), request.get("cache_salt") or None
    (row,) = parse_document_lists({"documents": attachments[0][1].documents}, settings, settings)
    contents = (row.documents[index].get_content("compact") for index in row.ranked)
    return {compute_digest(salt, *content): len(content[0]) for content in islice(contents, MAX_DOCUMENTS)}


def affinity_key(request: Mapping[str, Any]) -> str:
    """Returns a stateless `X-Session-ID` value. Requests with more documents in common more often share it."""
    return f"{min(_get_document_lengths(request), default=None) or compute_digest(repr(request.get('messages'))):016x}"


class Affinity:
    """Stateful keys for a long-lived client, with more cache hits than `affinity_key` and even load. Thread-safe."""

    def __init__(self, keys: Sequence[str]) -> None:
        """`keys` are values of `X-Session-ID` that the router sends to different replicas, one for each."""
        if not keys:
            raise InputError("keys", "must have one key per replica; got none")
        self.keys, self._selector, self._lock = list(keys), ReplicaSelector(len(keys)), threading.Lock()

    @classmethod
    def discover(cls, base_url: str, replicas: int, model: str | None = None) -> "Affinity":
        """Sends requests through the router with successive keys until `replicas` distinct replicas respond."""
        from ctx_engine.api.client import TrafficConfig, get_first_model, raise_on_error, send_requests

        model, key_by_replica = model or get_first_model(base_url), dict[str, str]()
        request = {"messages": [{"role": "user", "content": "?"}], "documents": ["."], "ctx": {"identify": True}}
        for key in (f"ctx-{number}" for number in range(20 * replicas)):
            traffic = TrafficConfig(output_len=1, headers={HEADER: key})
            (result,) = raise_on_error(send_requests(base_url, [request], traffic, model)[0])
            key_by_replica.setdefault(result.ctx["replica"], key)
            if len(key_by_replica) == replicas:
                return cls(list(key_by_replica.values()))
        raise InputError("replicas", f"only {len(key_by_replica)} of {replicas} answered")

    def key(self, request: Mapping[str, Any]) -> str:
        lengths = _get_document_lengths(request)
        with self._lock:
            return self.keys[self._selector.select_replica(lengths)]
