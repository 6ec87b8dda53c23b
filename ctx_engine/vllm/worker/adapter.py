"""The one adapter that patches the worker and its model runner. It is installed only if a feature needs it.

In each step it splices and places the rows to recompute. During the forward pass it computes their attention and
captures queries. Then it selects tokens and measures the queries. A step without `StepMetadata` launches nothing.
"""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, fields

import numpy as np
from vllm.config import CUDAGraphMode
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu_worker import Worker

from ctx_engine.kernels.attention_mass import ProbeRequest
from ctx_engine.kernels.runtime import uses_triton
from ctx_engine.protocol import MESSAGE_KEY, StepMetadata, StepResult, enforce_self_tests
from ctx_engine.request.errors import logger
from ctx_engine.request.settings import Settings
from ctx_engine.reuse.registry import get_allowed_features
from ctx_engine.vllm.compat.names import check_private_names
from ctx_engine.vllm.compat.patching import Original, Untyped, patch_method
from ctx_engine.vllm.compat.worker import keep_all_blocks, patch_cache_extension
from ctx_engine.vllm.connectors import list_connectors
from ctx_engine.vllm.worker.layers import LayerGroup, group_layers
from ctx_engine.vllm.worker.query_capture import QueryCapture
from ctx_engine.vllm.worker.recomputation import Recomputer
from ctx_engine.vllm.worker.self_test import KernelSelfTest
from ctx_engine.vllm.worker.splicing import SpliceWorker


@dataclass
class ExtendedOutput(ModelRunnerOutput):
    ctx_message: StepResult | None = None  # named by MESSAGE_KEY; the base class has slots


class WorkerExtension:
    def init_worker_extension(self: Worker) -> None:
        check_private_names("worker")
        self.ctx_adapter = ModelRunnerAdapter(self)


class ModelRunnerAdapter:
    def __init__(self, worker: Worker) -> None:
        self._runner, self.groups = worker.model_runner, list[LayerGroup]()
        self.splicer: SpliceWorker | None = None
        self.recomputer: Recomputer | None = None
        self.capture: QueryCapture | None = None
        self._step: StepMetadata | None = None
        self._is_prepared, self._has_connector = False, bool(list_connectors(worker.vllm_config))
        self._get_result: Callable[[], StepResult] | None = None
        patch_method(worker, "load_model", self._load_model)
        patch_method(worker, "compile_or_warm_up_model", self._warm_up)
        self._extends_cache = patch_cache_extension(worker, self._extend_kv_cache)
        patch_method(self._runner, "execute_model", self._execute_model)
        patch_method(self._runner, "prepare_attn", self._prepare_attn)
        patch_method(self._runner, "sample_tokens", self._sample_tokens)

    def bind_caches(self) -> None:
        features: list[SpliceWorker | QueryCapture] = [feature for feature in (self.splicer, self.capture) if feature]
        self.groups = group_layers(self._runner, features[0].layers)
        for feature in (*features, *filter(None, [self.recomputer])):
            feature.bind_caches(self.groups)

    def _load_model(self, original: Original, *args: Untyped, **kwargs: Untyped) -> None:
        original(*args, **kwargs)
        allowed = get_allowed_features(Settings.from_environment())
        self.splicer = SpliceWorker(self._runner) if "anywhere" in allowed else None
        for layer in self.splicer.layers if self.splicer else ():
            keep_all_blocks(layer)
        self.recomputer = Recomputer(self._runner, self.splicer.layers) if self.splicer else None
        # Its hook is the outer one, so it also sees the queries of a step that skips vLLM's backend.
        self.capture = QueryCapture(self._runner) if "probe" in allowed else None

    def _warm_up(self, original: Original, *args: Untyped, **kwargs: Untyped) -> object:
        """Compiles our kernels first, on the null block: vLLM ends its own warm-up by arming its JIT monitor."""
        self.bind_caches()
        if self.splicer:
            self.splicer.copy_kv(np.array([[0], [1], [0]]))
        if self.recomputer:
            self.recomputer.compile_kernels()
        if self.capture:
            self.capture.compute_mass([ProbeRequest(0, 0, 1, [0, 1])])
        times = original(*args, **kwargs)
        if graph_manager := getattr(self._runner, "cudagraph_manager", None):
            patch_method(graph_manager, "dispatch", self._dispatch_graph)
        if self._has_connector:
            patch_method(self._runner.kv_connector, "pre_forward", self._start_transfers)
        if not self._extends_cache:
            self._run_self_test()
        return times

    def _extend_kv_cache(self, original: Original, *args: Untyped, **kwargs: Untyped) -> None:
        """An extensible cache gets its final size, and new views, only after the warm-up."""
        original(*args, **kwargs)
        self.bind_caches()
        self._run_self_test()

    def _run_self_test(self) -> None:
        if uses_triton(self._runner.device):
            start_time = time.perf_counter()
            self_test = KernelSelfTest(self._runner, self.groups)
            enforce_self_tests(self_test.compare_kernels(self.splicer, self.recomputer, self.capture))
            logger.info("ctx-engine's kernels passed their self-test in %.2f s", time.perf_counter() - start_time)

    def _execute_model(self, original: Original, output: SchedulerOutput, *args: Untyped, **kwargs: Untyped) -> object:
        self._step, self._is_prepared = getattr(output, MESSAGE_KEY, None), False
        step, recomputer = self._step, self.recomputer
        if recomputer:
            recomputer.free_requests(output.finished_req_ids)
        with recomputer.sort_last(step.row_chunks) if recomputer and step and step.row_chunks else nullcontext():
            result, self._step = original(output, *args, **kwargs), None
        if recomputer and step and step.row_chunks:
            recomputer.finish_step()
        if step and step.probe_rows and self.capture and (mass := self.capture.finish_step()) is not None:
            values = tensor_model_parallel_all_gather(mass, dim=2).to("cpu", non_blocking=True)
            sizes = {request_id: len(rows.region_bounds) for request_id, rows in step.probe_rows.items()}
            self._get_result = lambda: StepResult(
                {
                    request_id: row[..., :size]
                    for (request_id, size), row in zip(sizes.items(), values.numpy(), strict=True)
                }
            )
        return result

    def _dispatch_graph(
        self, original: Original, num_reqs: int, num_tokens: int, *args: Untyped, **kwargs: Untyped
    ) -> object:
        """Only full CUDA graphs include attention, so a step of ours avoids them."""
        graph = original(num_reqs, num_tokens, *args, **kwargs)
        if self._step and graph.cg_mode == CUDAGraphMode.FULL:
            return type(graph)(CUDAGraphMode.NONE, num_tokens, num_reqs, num_active_loras=graph.num_active_loras)
        return graph

    def _prepare_attn(self, original: Original, batch: InputBatch) -> object:
        """Runs before the forward pass, and after the runner has zeroed new blocks."""
        if (step := self._step) and not self._is_prepared:
            if not self._has_connector:
                self._copy_kv()
            if step.row_chunks and self.recomputer:
                self.recomputer.place_rows(step.row_chunks, batch)
            if step.probe_rows and self.capture:
                self.capture.start_step(step.probe_rows, batch)
            self._is_prepared = True
        return original(batch)

    def _start_transfers(self, original: Original, *args: Untyped, **kwargs: Untyped) -> None:
        """The connector may still have to store what the destination blocks held before."""
        original(*args, **kwargs)
        self._copy_kv()

    def _copy_kv(self) -> None:
        if self.splicer and self._step and self._step.splice_moves is not None:
            self.splicer.copy_kv(self._step.splice_moves)

    def _sample_tokens(self, original: Original, *args: Untyped) -> object:
        output, get_result, self._get_result = original(*args), self._get_result, None
        if get_result is None:
            return output

        def extend_output(plain: ModelRunnerOutput) -> ExtendedOutput:
            return ExtendedOutput(**{f.name: getattr(plain, f.name) for f in fields(plain)}, ctx_message=get_result())

        if not isinstance(output, AsyncModelRunnerOutput):
            return extend_output(output)
        # `get_output` waits for a copy to the host that was queued after ours.
        patch_method(output, "get_output", lambda get_output: extend_output(get_output()))
        return output
