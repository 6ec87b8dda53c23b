"""Combines the items of concurrent threads into shared batches."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor


class Batcher[Item, Result]:
    """Fills each batch round-robin, so a large call delays a small call by about one batch."""

    def __init__(self, run: Callable[[list[Item]], Sequence[Result]], size: Callable[[Item], int], limit: int) -> None:
        self._run_batch, self._get_size, self._max_size = run, size, limit
        self._start_executor()

    def _start_executor(self) -> None:
        self._process_id = os.getpid()
        self._queues: deque[deque[tuple[Item, Future[Result]]]] = deque()
        self._executor = ThreadPoolExecutor(1, "ctx-engine-scorer")

    def __call__(self, items: Sequence[Item]) -> list[Result]:
        if self._process_id != os.getpid():  # a forked process has none of its parent's threads
            self._start_executor()
        futures: list[Future[Result]] = [Future() for _ in items]
        queue = deque(zip(items, futures, strict=True))
        self._queues.append(queue)
        self._executor.submit(self._drain_queues)
        try:
            return [future.result() for future in futures]
        finally:
            for future in futures:  # after an error or an interrupt
                future.cancel()

    def _drain_queues(self) -> None:
        while batch := self._collect_batch():
            try:
                for (_, future), result in zip(batch, self._run_batch([item for item, _ in batch]), strict=True):
                    future.set_result(result)
            except Exception as error:  # noqa: BLE001 - each caller raises it
                for _, future in batch:
                    future.set_exception(error)

    def _collect_batch(self) -> list[tuple[Item, Future[Result]]]:
        batch: list[tuple[Item, Future[Result]]] = []
        batch_size = 0
        while self._queues:
            queue = self._queues[0]
            if queue and batch and batch_size + self._get_size(queue[0][0]) > self._max_size:
                break
            self._queues.popleft()
            if queue and (entry := queue.popleft())[1].set_running_or_notify_cancel():
                batch.append(entry)
                batch_size += self._get_size(entry[0])
                self._queues.append(queue)
        return batch
