"""What an API process, or an offline `LLM`, keeps for one model: its pipeline, calibration and worker threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

from vllm.config import VllmConfig
from vllm.renderers import BaseRenderer

from ctx_engine.api.pipeline import ContextLimit, Pipeline
from ctx_engine.probing.calibration import Calibration
from ctx_engine.prompt.tokenization import TokenEncoder
from ctx_engine.protocol import enforce_self_tests
from ctx_engine.request.options import Options
from ctx_engine.request.settings import Settings
from ctx_engine.reuse.registry import get_allowed_features, uses_scorer
from ctx_engine.vllm.api.system_anchor import SystemPromptAnchor
from ctx_engine.vllm.api.trailer import TrailerCache
from ctx_engine.vllm.config import find_early_binding_reason, uses_our_scheduler
from ctx_engine.vllm.scorer_memory import get_scorer_names, select_scorer_device

NUM_WORKERS = 4  # they share the GIL with the event loop, so more would only delay its streams
NUM_SCORER_WORKERS = 64  # these wait for a scorer's shared batches, and so keep no other request waiting


class Frontend:
    def __init__(self, renderer: BaseRenderer) -> None:
        settings, tokenizer, self.config = Settings.from_environment(), renderer.get_tokenizer(), renderer.config
        parallel = self.config.parallel_config
        device = select_scorer_device(settings, parallel, parallel._api_process_rank)
        self.settings = settings.model_copy(update={"scorer_device": device})
        limit = ContextLimit(self.config.model_config.max_model_len, tokenizer.max_chars_per_token)
        self.pipeline = Pipeline(self.settings, TokenEncoder(tokenizer), limit)
        if "question" not in get_scorer_names(settings):  # no GPU memory is reserved for a request's excerpts
            self.pipeline.compressor.cross_encoder_device = settings.scorer_device or "cpu"
        self.binds_late = uses_our_scheduler(self.config) and not find_early_binding_reason(self.config)
        self.trailers = TrailerCache()
        self.system_anchor = SystemPromptAnchor(lambda ids: tokenizer.decode(ids, skip_special_tokens=False))
        self.calibration = (
            find_calibration(settings, self.config) if "probe" in get_allowed_features(settings) else None
        )
        self._workers = ThreadPoolExecutor(NUM_WORKERS, "ctx-engine")
        self._scorer_workers = ThreadPoolExecutor(NUM_SCORER_WORKERS, "ctx-engine-scoring")

    def get_executor(self, options: Options) -> ThreadPoolExecutor:
        return self._scorer_workers if uses_scorer(options) else self._workers

    def warm_up(self) -> None:
        """Starts the workers, loads the scorers and compiles their kernels, so that no request waits for it."""
        barrier = threading.Barrier(NUM_WORKERS)
        request = {"messages": [{"role": "user", "content": "Ready?"}], "documents": ["It is ready.", "It is warm."]}

        def run_request(_: int) -> None:
            barrier.wait()
            self.pipeline.build_spec(request, Options())

        list(self._workers.map(run_request, range(NUM_WORKERS)))
        if names := get_scorer_names(self.settings):
            from ctx_engine.compression.self_test import compare_cross_encoder, compare_language_model, compare_salience

            compressor = self.pipeline.compressor
            enforce_self_tests([*compare_language_model(compressor.language_model)] if "entropy" in names else [])
            enforce_self_tests([*compare_salience(compressor.salience_model)] if "salience" in names else [])
            enforce_self_tests([*compare_cross_encoder(compressor.cross_encoder)] if "question" in names else [])


def get_frontend(renderer: BaseRenderer) -> Frontend:
    """vLLM's renderer holds a model's tokenizer and chat template."""
    if not hasattr(renderer, "ctx_frontend"):
        renderer.ctx_frontend = Frontend(renderer)
    return renderer.ctx_frontend


def find_calibration(settings: Settings, config: VllmConfig) -> Calibration | None:
    model, parallel = config.model_config, config.parallel_config
    num_heads = model.get_num_attention_heads(parallel) * parallel.tensor_parallel_size
    shape = model.get_num_layers_by_block_type(parallel), num_heads
    return Calibration.load_for_model(settings.calibration, model.model, shape)
