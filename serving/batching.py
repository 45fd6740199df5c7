"""Batching across clients, with no timer: whatever arrives while the model is busy runs together next."""

import asyncio
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from attnpolicy.local import answer
from attnpolicy.model import Model
from attnpolicy.turn import Answer, Query

INLINE_SECONDS = 0.004  # a quicker batch runs on the event loop's own thread, which saves two switches of threads


class _Job(NamedTuple):
    queries: Sequence[Query]
    future: asyncio.Future[list[Answer]]


class Batcher:
    """Runs one model, a batch at a time. `observe` hears each batch's size."""

    def __init__(self, model: Model, observe: Callable[[float], None]) -> None:
        self.model, self._observe = model, observe
        self._waiting: list[_Job] = []
        self._runner: asyncio.Task[None] | None = None
        self._seconds_each = math.inf

    def submit(self, queries: Sequence[Query], alone: bool = False) -> asyncio.Future[list[Answer]]:
        """`alone` says that there is no other client, and so nothing to wait a turn of the loop for."""
        loop = asyncio.get_running_loop()
        job = _Job(queries, loop.create_future())
        if alone and self._runner is None and self._is_quick([job]):
            self._deliver([job], self._evaluate([job]))
        else:
            self._waiting.append(job)
            self._runner = self._runner or loop.create_task(self._run_waiting())
        return job.future

    def _is_quick(self, jobs: list[_Job]) -> bool:
        return self._seconds_each * sum(len(job.queries) for job in jobs) < INLINE_SECONDS

    async def _run_waiting(self) -> None:
        try:
            while jobs := [job for job in self._waiting if not job.future.done()]:
                self._waiting = []
                quick = self._is_quick(jobs)
                self._deliver(jobs, self._evaluate(jobs) if quick else await asyncio.to_thread(self._evaluate, jobs))
        finally:
            self._runner, self._waiting = None, []

    def _evaluate(self, jobs: list[_Job]) -> list[list[Answer] | Exception]:
        try:
            answers = answer(self.model, [query for job in jobs for query in job.queries])
        except Exception as error:  # only the client whose input is at fault may fail
            return [error] if len(jobs) == 1 else [result for job in jobs for result in self._evaluate([job])]
        self._seconds_each = answers[0].seconds / len(answers)
        self._observe(len(answers))
        each = iter(answers)
        return [[next(each) for _ in job.queries] for job in jobs]

    def _deliver(self, jobs: list[_Job], results: list[list[Answer] | Exception]) -> None:
        for (_, future), result in zip(jobs, results, strict=True):
            if not future.done():
                future.set_exception(result) if isinstance(result, Exception) else future.set_result(result)
