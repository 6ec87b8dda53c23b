"""On any traffic, the defaults compute at most 2% more than pasted documents do in arrival order under LRU."""

import statistics
from dataclasses import replace

import pytest

import ctx_engine
from benchmarks.models import TOKENIZER
from ctx_engine.tools.simulate.policies import BASELINE, Policy, Simulator
from ctx_engine.tools.simulate.pool import CacheLayout
from tests.traffic import generate_traffic
from tests.vllm.engine.test_scheduler import build_greedy_params, get_scheduler

MAX_RATIO = 1.02


@pytest.mark.parametrize("seed", range(120))
def test_in_the_simulator(seed):
    traffic = generate_traffic(seed)
    simulator = Simulator(
        traffic.workload, chat=traffic.chat, max_num_seqs=traffic.max_num_seqs, output_len=traffic.output_len
    )
    lengths = simulator.prompt_lengths
    cache_tokens = max(int(traffic.cache_prompts * statistics.fmean(lengths)), max(lengths) + 192)
    ours, stock = (simulator.run_policy(policy, cache_tokens) for policy in (Policy(queue=traffic.queue), BASELINE))
    assert ours.computed_tokens <= MAX_RATIO * stock.computed_tokens, traffic.description


@pytest.mark.extended
@pytest.mark.parametrize(("num_blocks", "max_num_seqs"), [(24, 4), (48, 1)])
def test_in_the_real_scheduler_which_the_simulator_agrees_with(make_llm, num_blocks, max_num_seqs):
    max_len = 64 * (num_blocks - 1)
    llm = make_llm(
        num_gpu_blocks_override=num_blocks,
        max_num_seqs=max_num_seqs,
        max_model_len=max_len,
        max_num_batched_tokens=4096,
        async_scheduling=False,
    )
    from vllm import RequestOutput

    from benchmarks.null_worker import NullWorker
    from ctx_engine.vllm.api.offline import prepare_request

    NullWorker.init_worker_extension(llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.worker)
    scheduler, num_checked = get_scheduler(llm), 0
    for seed in range(36):
        traffic = generate_traffic(seed, count=24)
        simulator = Simulator(traffic.workload, TOKENIZER, chat=traffic.chat, max_num_seqs=max_num_seqs, output_len=2)
        if max(simulator.prompt_lengths) + 64 > max_len:
            continue
        computed = []
        for is_pasted in (True, False):
            llm.reset_prefix_cache()
            scheduler._planner.__init__(scheduler._planner.cache, True, ctx_engine.Settings().displacement_price)
            requests = list(traffic.workload.generate_requests(traffic.chat, is_pasted))
            prompts, params, _ = zip(*(prepare_request(llm, r, build_greedy_params(2)) for r in requests), strict=True)
            outputs = llm._render_and_run_requests(
                iter(prompts), params, RequestOutput, use_tqdm=False
            )  # as they arrived
            computed.append(sum(len(output.prompt_token_ids) - output.num_cached_tokens for output in outputs))
        assert computed[1] <= MAX_RATIO * computed[0], traffic.description
        simulated = [simulator.run_policy(policy, max_len).computed_tokens for policy in (BASELINE, Policy(queue=24))]
        assert simulated == pytest.approx(computed, rel=0.1), traffic.description
        num_checked += 1
    assert num_checked >= 20


@pytest.mark.parametrize(
    "layout", [CacheLayout(1), CacheLayout(0, 1, 128), CacheLayout(0, 5, 1024), CacheLayout(0, 3)], ids=str
)
@pytest.mark.parametrize("seed", [*range(30), 56, 57])
def test_in_the_simulator_with_a_second_tier_or_state_layers(seed, layout):
    traffic = generate_traffic(seed)
    simulator = Simulator(
        traffic.workload, chat=traffic.chat, max_num_seqs=traffic.max_num_seqs, output_len=traffic.output_len
    )
    lengths = simulator.prompt_lengths
    cache_tokens = max(int(traffic.cache_prompts * statistics.fmean(lengths)), max(lengths) + 320)
    simulator.layout = replace(layout, offload_tokens=layout.offload_tokens * 3 * cache_tokens)
    cache_tokens *= 1 + layout.num_state_groups
    ours, stock = (simulator.run_policy(policy, cache_tokens) for policy in (Policy(queue=traffic.queue), BASELINE))
    assert ours.computed_tokens <= MAX_RATIO * stock.computed_tokens, traffic.description
