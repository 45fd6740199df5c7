"""Batching across clients, with no timer: whatever arrives in one turn of the event loop runs together."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from attnpolicy.frames import Pixels
from attnpolicy.local import answer
from attnpolicy.model import Model
from attnpolicy.policy import Answer


class _Job(NamedTuple):
    observations: Sequence[Pixels]
    maps: Sequence[bool]
    future: asyncio.Future[list[Answer]]


class Batcher:
    """Runs one model on the event loop's own thread. Requests that arrive meanwhile make up the next batch."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._waiting: list[_Job] = []

    def submit(self, observations: Sequence[Pixels], maps: Sequence[bool]) -> asyncio.Future[list[Answer]]:
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._flush)
        self._waiting.append(_Job(observations, maps, loop.create_future()))
        return self._waiting[-1].future

    def _flush(self) -> None:
        jobs, self._waiting = [job for job in self._waiting if not job.future.cancelled()], []
        if jobs:
            self._run(jobs)

    def _run(self, jobs: list[_Job]) -> None:
        try:
            observations = [observation for job in jobs for observation in job.observations]
            answers = iter(answer(self.model, observations, [wanted for job in jobs for wanted in job.maps]))
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].future.set_exception(error)
                return
            for job in jobs:  # only the client whose input is at fault may fail
                self._run([job])
            return
        for job in jobs:
            job.future.set_result([next(answers) for _ in job.observations])
