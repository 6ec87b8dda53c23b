"""Forecasts the next requests, and thus the order of a request's first group that will be hit most.

A neighbor is a past or waiting request that shares documents with this one. A waiting one is certain to come.
A past one represents similar future requests, which may lack a document or have one more.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from ctx_engine.planning.request import PlannerRequest

type Floats = NDArray[np.float64]

MAX_DOCUMENTS = 65_536  # in the history, over all salts
MAX_ACCESSES = 32  # per document
HALF_LIFE = 8_000  # of an access, in requests
MAX_NEIGHBORS = 256
MAX_CHOICES = 6  # positions chosen one by one; the last choice's scores order the rest
MISSING_WEIGHT = 0.3  # multiplies a past neighbor's weight for each chosen document that it lacks
WAITING_WEIGHT = 8.0  # of a waiting neighbor in choosing the order, against an exact past repeat's 1
PRIOR = 1.0
RECENT, EARLIER = 32, 256  # spans of requests that are compared to tell bursts from steady popularity

_SENTINEL = np.array([-1])


class AccessHistory:
    """When each document was last requested after each prefix, in admissions since the start."""

    def __init__(self) -> None:
        self.now = 0
        self._recent_overlap = self._earlier_overlap = 1.0
        self._access_times: OrderedDict[int, bytes] = OrderedDict()  # packed int64, untracked by the GC

    @property
    def burstiness(self) -> float:
        """How much more a request overlaps the latest ones than earlier ones: 1 if steady, more in chats."""
        return max(self._recent_overlap / self._earlier_overlap, 1.0)

    def record_request(self, request: PlannerRequest, forecast: "Forecast") -> None:
        # One document that every request has, as with detection's placeholder, would look like a burst.
        if self.now > RECENT + EARLIER and self.now % 4 == 0 and len(request.first_group.lengths) > 1:
            first, middle = forecast.times.searchsorted((self.now - RECENT - EARLIER, self.now - RECENT)).tolist()
            earlier, recent = forecast.overlap[first:middle], forecast.overlap[middle:]
            self._recent_overlap = 0.992 * self._recent_overlap + float(recent.dot(recent)) + 1e-3
            self._earlier_overlap = (
                0.992 * self._earlier_overlap + float(earlier.dot(earlier)) * RECENT / EARLIER + 1e-3
            )
        timestamp, access_times = np.int64(self.now).tobytes(), self._access_times
        for key in map(request.root_key.__xor__, request.first_group.lengths):
            access_times[key] = access_times.pop(key, b"")[8 - 8 * MAX_ACCESSES :] + timestamp
        while len(access_times) > MAX_DOCUMENTS:
            access_times.popitem(last=False)
        self.now += 1

    def find_neighbors(self, keys: Iterable[int]) -> tuple[Floats, NDArray[np.int64]]:
        """Returns which of the documents each past neighbor had, as [document, neighbor], and each one's time."""
        accesses = [self._access_times.get(key, b"") for key in keys]
        timestamps = np.frombuffer(b"".join(accesses), np.int64)
        times = np.concatenate((timestamps, _SENTINEL))  # np.unique, without its overhead
        times.sort()
        times = times[1:][times[1:] != times[:-1]]
        rows, columns = np.arange(len(accesses)).repeat([len(a) >> 3 for a in accesses]), times.searchsorted(timestamps)
        if len(times) > MAX_NEIGHBORS:
            closest = np.sort(np.bincount(columns).argsort(kind="stable")[-MAX_NEIGHBORS:])
            new_columns = np.full(len(times), -1)
            new_columns[closest] = np.arange(MAX_NEIGHBORS)
            columns, times = new_columns[columns], times[closest]
            rows, columns = rows[columns >= 0], columns[columns >= 0]
        membership = np.zeros((len(accesses), len(times)))
        membership[rows, columns] = 1
        return membership, times


class Forecast:
    """The neighbors of one request: the past ones, then the waiting ones."""

    def __init__(self, request: PlannerRequest, history: AccessHistory, block_size: int) -> None:
        group, self._prefix_len, self._block_size = request.first_group, request.prefix_len, block_size
        self._complete_order = group.complete_order
        self._ranks, self._keys, self._lengths = group.ranks, list(group.lengths), list(group.lengths.values())
        self._membership, self.times = history.find_neighbors(map(request.root_key.__xor__, self._keys))
        self.num_past, self.overlap = len(self.times), np.add.reduce(self._membership) / len(self._keys)
        self._support = np.exp2((self.times - history.now) / HALF_LIFE) * self.overlap  # similar requests represented
        self._weights = self._support * self.overlap
        self._survival = np.maximum(self._membership, MISSING_WEIGHT)
        gains = {other: gain for other, n in request.shared_lens.items() if (gain := n - other.num_cached_tokens) > 0}
        if gains:
            waiting = np.array([[key in other.first_group.ranks for other in gains] for key in self._keys], float)
            self._membership = np.concatenate((self._membership, waiting), axis=1)
            self._survival = np.concatenate((self._survival, waiting), axis=1)
            self._weights = np.concatenate((self._weights, [WAITING_WEIGHT * n / request.end for n in gains.values()]))
        self._waiting_hits = [other.num_cached_tokens for other in gains]

    def extend_path(self, path: Sequence[int]) -> list[int]:
        """Returns `path`, then the keys that neighbors are likeliest to hit, then the rest by rank."""
        order, lengths, block_size = [self._ranks[key] for key in path], self._lengths, self._block_size
        remaining = sorted(set(range(len(lengths))).difference(order))
        weights, end = self._weights, self._prefix_len
        for rank in order:
            weights = weights * self._survival[rank]
            end += lengths[rank]
        for step in range(min(MAX_CHOICES, len(remaining) - 1), 0, -1):
            votes = self._membership.dot(weights).tolist()
            if max([votes[rank] for rank in remaining]) < 1e-3:
                break
            # Smith's rule: if a hit continues through a document with probability p, the order by
            # gain * p / (1 - p) has the longest expected hit. Only whole blocks are a gain.
            total, offset = float(np.add.reduce(weights)) + PRIOR, end % block_size
            scores = {
                rank: ((offset + lengths[rank]) // block_size + 0.02) / (total / (votes[rank] + PRIOR / (3 + rank)) - 1)
                for rank in remaining
            }
            if step == 1:
                remaining.sort(key=scores.__getitem__, reverse=True)
                break
            order.append(best := max(remaining, key=scores.__getitem__))
            remaining.remove(best)
            weights = weights * self._survival[best]
            end += lengths[best]
        return self._complete_order([self._keys[rank] for rank in order + remaining])

    def estimate_demand(self, num_cached: int, past_weight: float, waiting_weight: float) -> tuple[Floats, Floats]:
        """For each neighbor, how many such requests to expect, and the document tokens that they would hit anyway."""
        expected = np.concatenate((past_weight * self._support, [waiting_weight] * len(self._waiting_hits)))
        return expected, np.concatenate((np.full(self.num_past, num_cached), self._waiting_hits)) - self._prefix_len

    def count_shared_tokens(self, path: Sequence[int] | None) -> Floats:
        """Counts the document tokens of `path` that each neighbor could hit; for None, of its own best path."""
        if path is None:
            return np.dot(self._lengths, self._membership)
        order = [self._ranks[key] for key in path]
        return np.dot([self._lengths[rank] for rank in order], self._membership.take(order, 0).cumprod(0))

    def count_past_hits(self, path: Sequence[int]) -> list[float]:
        """Counts the past requests that could have hit each prefix of `path`, within the first group."""
        return self._match_prefixes(path)[:, : self.num_past].dot(self._support).tolist()

    def count_branches(self, path: Sequence[int]) -> list[float]:
        """Counts the neighbors, past and waiting, whose hit would end with each document of the first group."""
        hits = self._match_prefixes(path).dot(self.estimate_demand(0, 1, 1)[0])
        return (-np.diff(hits, append=0)).tolist()

    def _match_prefixes(self, path: Sequence[int]) -> Floats:
        """Returns [document, neighbor]: 1 where the neighbor has all of `path` up to that document."""
        return self._membership.take([self._ranks[key] for key in path[: len(self._keys)]], 0).cumprod(0)
