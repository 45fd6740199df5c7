"""Slow maps, a few probes at a time, so that they never hold up other clients' actions."""

import asyncio
import math
import time

from attnpolicy.local import values_instead
from attnpolicy.model import Model
from attnpolicy.saliency import BATCH, Probes
from attnpolicy.turn import Query

from .batching import INLINE_SECONDS

TURNS = 6  # of the event loop, which a request takes
SLICE_SECONDS = 0.0001  # of probing between two turns of the event loop, if one probe is no slower
LULL_SECONDS = 1  # after so long without a plain request, there is nobody to give way to


class Prober:
    """Makes one map at a time. A thread would cost the other clients more, in waits for the interpreter's lock."""

    last_action = -math.inf  # when any model of this process was last asked for no slow map

    def __init__(self, model: Model) -> None:
        self._model = model
        self._seconds_each = math.inf
        self._turn = asyncio.Lock()

    async def probe(self, query: Query, alone: bool) -> Probes:
        async with self._turn:
            await _give_way()
            probes = Probes(query.observation)
            alone = alone or time.monotonic() - Prober.last_action > LULL_SECONDS
            size = (INLINE_SECONDS if alone else SLICE_SECONDS) / self._seconds_each
            for stacks in probes.batches(max(1, int(min(BATCH, size)))):
                await _give_way()
                began, work = time.monotonic(), (self._model, query, stacks)
                quick = self._seconds_each < INLINE_SECONDS
                probes.record(values_instead(*work) if quick else await asyncio.to_thread(values_instead, *work))
                self._seconds_each = max(1e-6, time.monotonic() - began) / len(stacks)
            await _give_way()
            return probes


async def _give_way() -> None:
    """Let gRPC's threads have this core, and a request that has come in run from its reading to its answer."""
    time.sleep(0)
    for _ in range(TURNS):
        await asyncio.sleep(0)
