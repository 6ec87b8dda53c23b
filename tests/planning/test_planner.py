import gc
import itertools
import random
from array import array

import pytest

from ctx_engine import Settings
from ctx_engine.planning import forecast, ledger
from ctx_engine.prompt.segments import DocumentGroup, SegmentedPrompt, TokenSegment
from ctx_engine.request.errors import logger
from ctx_engine.tools.simulate.replay import SimulatedEngine


class Engine(SimulatedEngine):
    """Documents are named by characters. A prompt's parts alternate between documents and token segments."""

    def __init__(self, num_blocks=1000, eviction="reuse", length=128, price=0):
        super().__init__(num_blocks, 64, Settings(eviction=eviction, displacement_price=price))
        self.length, self.question_ids = length, itertools.count(1)

    def create(self, *parts, salt=0, is_fixed=False, is_conversation=False, follows=()):
        """A token segment is a list of token ids. A new question ends the prompt, unless `parts` has one."""
        parts = [[-1 - salt] * 64, *parts, *([[-1000 - next(self.question_ids)] * 10] if len(parts) % 2 else [])]
        token_ids, segments = array("i"), []
        for index, part in enumerate(parts):
            if index % 2:
                token_ids.extend(ord(name) for name in part for _ in range(self.length))
                segments.append(DocumentGroup([*map(ord, part)], [self.length] * len(part), is_fixed, [*follows]))
            else:
                token_ids.extend(part)
                segments.append(TokenSegment(len(part)))
        prompt = SegmentedPrompt(segments, is_conversation)
        return self.create_request(prompt, token_ids, salt.to_bytes(4))

    def run(self, created):
        """Returns the bound documents, with a space between groups, and the cached tokens."""
        running = self.run_request(*created)
        orders, num_cached = running.orders, running.num_cached_tokens
        groups = zip(created[0].prompt.locate_groups(), orders, strict=True)
        return " ".join("".join(chr(group.digests[rank]) for rank in order) for (_, group), order in groups), num_cached

    def serve(self, *parts, **fields):
        return self.run(self.create(*parts, **fields))

    def reorder(self, waiting, max_overtakes):
        requests = [created and created[0].planner_request for created in waiting]
        order = self.planner.window.reorder_requests(requests, max_overtakes)
        waiting[: len(order)] = [waiting[index] for index in order]
        return order


def test_the_longest_path_wins_over_the_best_first_step():
    engine = Engine()
    engine.serve("ax", is_fixed=True)
    engine.serve("bcd", is_fixed=True)
    assert engine.serve("zadcb") == ("bcdza", 64 + 3 * 128)


@pytest.mark.parametrize("eviction", ["lru", "reuse"])
@pytest.mark.parametrize("length", [40, 100, 200])
@pytest.mark.parametrize("sizes", [(4,), (2, 3), (2, 1, 2)])
def test_the_search_finds_what_brute_force_finds(eviction, length, sizes):
    engine, rng = Engine(30 * len(sizes), eviction, length), random.Random(length)
    names, hits = "abcdefg" if len(sizes) == 1 else "abc", []
    for _ in range(200):
        parts = [part for size in sizes for part in (rng.sample(names, size), [rng.choice([-7, -7, -8])] * 70)][:-1]
        request, token_ids = engine.create(*parts)
        max_hits = 0
        for orders in itertools.product(*(itertools.permutations(range(size)) for size in sizes)):
            start, changed = request.prompt.apply_orders(token_ids, [*map(list, orders)])
            block_hashes = engine.pool.hash_blocks((token_ids[:start] + changed)[: request.planner_request.end])
            max_hits = max(max_hits, engine.pool.count_hits(block_hashes))
        assert engine.planner.trie.find_longest_cache_hit(request.planner_request)[1] == 64 * max_hits
        hits.append(engine.serve(*parts, is_fixed=rng.random() < 0.5)[1] > 64 + sizes[0] * length + 70)
    assert any(hits) == (len(sizes) > 1)


def test_of_two_cached_orders_the_one_that_continues_into_this_chat_wins():
    engine, question, answer = Engine(), [-7] * 100, [-8] * 100
    engine.serve("ab", is_fixed=True)
    engine.serve("ba", question, is_fixed=True)
    assert engine.serve("ab")[0] == "ab"
    assert engine.serve("ab", question + answer, "cd") == ("ba cd", 64 + 256 + 64)
    assert engine.serve("ab", question + answer, "dc", answer, "fe") == ("ba cd fe", (64 + 512 + 200) // 64 * 64)


def test_adjacent_groups_keep_their_own_documents():
    engine = Engine()
    engine.serve("ab", [], "ac")
    assert engine.serve("cab")[0] == "abc" and engine.serve("ba", [], "ca") == ("ab ac", 64 + 512)


def test_planning_changes_nothing_until_it_is_committed():
    def serve_all(num_blocked_attempts):
        engine, rng, results = Engine(60), random.Random(0), []
        for _ in range(400):
            blocked, _ = engine.create("abcd")
            for _ in range(num_blocked_attempts):
                engine.planner.plan_orders(blocked.planner_request)
            results.append(engine.serve(rng.sample("abcdefghijkl", 4)))
        return results

    assert serve_all(2) == serve_all(0)


def test_of_equal_paths_the_better_ranked_wins():
    engine = Engine()
    engine.serve("ab", is_fixed=True)
    engine.serve("cd", is_fixed=True)
    for names, path in (("abcd", "ab"), ("cdab", "cd"), ("bcad", "cd")):
        request, expected = (engine.create(part)[0].planner_request for part in (names, path))
        assert engine.planner.trie.find_longest_cache_hit(request)[0].get_path() == [*expected.first_group.lengths]


def test_the_same_traffic_gets_the_same_orders_under_any_salt():
    def serve_all(salt):
        engine, rng = Engine(60), random.Random(0)
        return [engine.serve(rng.sample("abcdefghijkl", 4), salt=salt) for _ in range(300)]

    assert serve_all(1) == serve_all(2) == serve_all(3)


def test_unknown_documents_stay_in_rank_order():
    engine = Engine()
    prompt = SegmentedPrompt([TokenSegment(64), DocumentGroup([1, 2, 3], [70, 900, 300]), TokenSegment(1)])
    token_ids = array("i", range(prompt.length))
    assert engine.run_request(*engine.create_request(prompt, token_ids)).orders == [[0, 1, 2]]


def test_documents_that_recur_together_go_first():
    engine = Engine()
    for outlier in "pqr":
        engine.serve(f"{outlier}ab", is_fixed=True)
    assert engine.serve("xybza")[0] == "baxyz"
    assert engine.serve("xybza", salt=1)[0] == "xybza"  # another salt learns nothing from that


@pytest.fixture
def reserve(monkeypatch):
    """Eviction by reuse starts at once, and not only after savings."""
    monkeypatch.setattr(ledger, "RESERVE_PROMPTS", -1000)


def test_waiting_requests_shape_the_order_and_keep_their_blocks(reserve):
    engine = Engine(num_blocks=24)
    engine.serve("mn")
    waiting = [engine.create(names) for names in ("xyab", "bazw", "nm")]
    assert engine.reorder(waiting, max_overtakes=0) == []
    assert engine.run(waiting[0])[0] == "abxy"
    for names in ("123", "456", "789"):
        engine.serve(names)
    assert engine.run(waiting[1])[1] == engine.run(waiting[2])[1] == 64 + 256


@pytest.mark.parametrize("bound", [0, 3, 50])
def test_one_cold_request_in_an_endless_warm_stream(bound):
    engine = Engine(num_blocks=8)  # so that it would evict their hit
    engine.serve("abc")
    waiting = [engine.create("xyz"), *(engine.create("abc") for _ in range(31))]
    for _ in range(bound):
        assert engine.reorder(waiting, bound)[0] > 0
        engine.run(waiting.pop(0))
        waiting.append(engine.create("abc"))
    assert engine.reorder(waiting, bound) == []


def test_no_request_overtakes_unless_its_hit_would_be_evicted():
    engine = Engine()
    engine.serve("abc")
    assert engine.reorder([engine.create("xyz"), engine.create("abc")], 8) == []


def test_the_best_document_moves_only_for_more_than_the_price():
    for price, expected in ((0.1, "bawxyz"), (0.4, "abwxyz")):
        engine = Engine(price=price)
        engine.serve("bq")
        assert engine.serve("abwxyz")[0] == expected


def test_documents_that_recur_behind_another_prefix_stay_as_sent():
    engine = Engine()
    for system in range(20):
        request, token_ids = engine.create([chr(200 + system), "a", "b"])
        token_ids[0] = system
        assert engine.run(engine.create_request(request.prompt, token_ids))[0][1:] == "ab"


def test_a_sequence_moves_whole_and_hits_as_far_as_it_can():
    engine, follows = Engine(), [False, False, True, True]
    engine.serve("cbx", is_fixed=True)
    assert engine.serve("xabc", follows=follows)[0] == "xabc"
    engine.serve("pqz", is_fixed=True)
    assert engine.serve("zpqr", follows=follows) == ("pqrz", 64 + 256)


@pytest.mark.parametrize("bound", [1, 3, 8])
def test_unplanned_requests_keep_their_index_and_the_bound_holds_around_them(bound):
    engine, rng = Engine(num_blocks=8), random.Random(bound)
    engine.serve("abc")
    arrivals = [rng.choice([None, "abc", "abc", [chr(200 + index)]]) for index in range(300)]
    waiting, indices, finished = [], [], []
    for index, names in enumerate(arrivals):
        waiting.append(names and engine.create(names))
        indices.append(index)
        while len(waiting) > (16 if index < 299 else 0):
            order = engine.reorder(waiting, bound)
            indices[: len(order)] = [indices[position] for position in order]
            finished.append(indices.pop(0))
            if created := waiting.pop(0):
                engine.run(created)
    assert all(finished[index] == index for index, names in enumerate(arrivals) if names is None)
    assert max(sum(other > index for other in finished[:position]) for position, index in enumerate(finished)) == bound


@pytest.mark.parametrize(("is_conversation", "num_kept"), [(False, 128), (True, 256)])
def test_a_question_is_evicted_first_but_a_conversation_stays(reserve, is_conversation, num_kept):
    engine = Engine(num_blocks=22)  # two too few, so at most half of the question goes
    engine.serve("xyz")
    engine.serve("ab", [-99] * 257, is_conversation=is_conversation)
    engine.serve("pqrs")
    assert engine.serve("ab", [-99] * 257)[1] == 64 + 256 + num_kept


@pytest.mark.parametrize("eviction", ["lru", "reuse"])
def test_every_table_is_bounded(monkeypatch, eviction):
    monkeypatch.setattr(forecast, "MAX_DOCUMENTS", 500)
    engine = Engine(40, eviction)
    for salt in range(3000):
        engine.serve("abc", salt=salt)
    planner = engine.planner
    assert len(planner.trie) <= 1024 + 160 and len(planner.evictor.num_holders) <= 2 * len(planner.trie)
    assert len(planner.evictor._heap) <= 2 * 1200 + 64 and len(planner._history._access_times) == 500


def test_the_tables_give_the_garbage_collector_no_objects_to_traverse():
    def count_tracked_objects():
        gc.collect()
        return len(gc.get_objects())

    engine = Engine(100_000)
    engine.serve("abc")
    before = count_tracked_objects()
    for index in range(1000):
        engine.serve([chr(1000 + 5 * index + offset) for offset in range(5)])
    assert len(engine.planner.trie) > 5000 and count_tracked_objects() - before < 50


def test_short_documents_are_diagnosed_once(caplog):
    logger.addHandler(caplog.handler)
    healthy, short = Engine(), Engine(length=20)
    for index in range(100):
        healthy.serve(["a", chr(200 + index)])
    assert not caplog.messages
    for index in range(100):
        short.serve(["a", chr(200 + index)])
    logger.removeHandler(caplog.handler)
    assert len({id(record) for record in caplog.records}) == 1 and "--block-size" in caplog.text


@pytest.mark.parametrize("capacity", [0, 40, 400])
def test_an_estimate_of_a_tier_converges_on_what_it_holds(capacity):
    from cachetools import LRUCache

    from ctx_engine.planning.offloading import OffloadEstimate

    estimate, tier, rng, outcomes = OffloadEstimate(64, 200), LRUCache(capacity + 1), random.Random(0), []
    for name in (rng.randrange(60) for _ in range(600)):
        hashes = [b"%d-%d" % (name, index) for index in range(8)]
        is_held = all(block in tier for block in hashes)
        outcomes.append(estimate.is_offloaded(hashes[0]) == is_held)
        estimate.record_admission(hashes, 0, 8 * is_held)
        tier.update(dict.fromkeys(hashes))
    assert sum(outcomes[300:]) >= 0.8 * 300
