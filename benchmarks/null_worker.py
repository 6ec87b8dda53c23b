"""A worker extension under which the model takes no time: it samples token 0 for every scheduled request."""

from typing import TYPE_CHECKING

from vllm.v1.outputs import ModelRunnerOutput

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.worker.gpu_worker import Worker


class NullWorker:
    def init_worker_extension(self: "Worker") -> None:
        def execute_model(step: "SchedulerOutput") -> ModelRunnerOutput:
            return ModelRunnerOutput([*step.num_scheduled_tokens], [[0] for _ in step.num_scheduled_tokens])

        self.execute_model = execute_model
