"""`PolicyService`: the calls of protos/policy.proto."""

import asyncio
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import grpc

from attnpolicy._rpc import policy_pb2 as pb
from attnpolicy.errors import InputError
from attnpolicy.turn import Answer, Query
from attnpolicy.wire import SERVICE

from .episodes import Capacity, Episodes, Held
from .messages import read_steps, write_decisions
from .models import Models, ServedModel
from .realtime import Inbox, Work
from .refusals import Code, Context, Refusal, Refusals

LARGE = 2**20  # bytes; the pixels of a larger request are handled off the event loop, so that others need not wait
PACKED = (pb.ENCODING_JPEG, pb.ENCODING_PNG)  # and so are these, whose size says little


class PolicyService:
    def __init__(self, models: Models, capacity: Capacity, refusals: Refusals) -> None:
        self._models, self._capacity, self._refusals = models, capacity, refusals

    def handler(self) -> grpc.GenericRpcHandler:
        """Messages come and go as bytes, so that one that does not parse gets a proper refusal too."""
        methods: dict[str, Any] = {
            "Describe": grpc.unary_unary_rpc_method_handler(self._describe),
            "Play": grpc.stream_stream_rpc_method_handler(self._play),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    async def _describe(self, data: bytes, context: Context) -> bytes:
        with self._refusals.ending(context):
            version = self._models.choose(pb.DescribeRequest.FromString(data).model).newest
            return pb.DescribeResponse(
                model=version.name,
                model_version=version.id,
                actions=version.spec.actions,
                spec_json=version.spec.model_dump_json(),
                provider=version.provider,
            ).SerializeToString()
        return b""

    async def _play(self, _: object, context: Context) -> None:
        with self._refusals.ending(context), self._capacity.stream() as stream, ExitStack() as cleanup:
            read: Any = partial(_read, context)
            if (work := await read()) is None:
                return
            player = cleanup.enter_context(closing(_Player(self._models.choose(work.model), self._capacity)))
            if work.real_time:
                read = cleanup.enter_context(closing(Inbox(read))).get
            while work:
                stream.quiet_since = math.inf
                response, work = await player.respond(work), None
                stream.quiet_since = time.monotonic()
                await context.write(response)
                work = await read()


async def _read(context: Context) -> Work | None:
    data = await context.read()
    return Work(data) if isinstance(data, bytes) else None


class _Player:
    """One stream's model and episodes."""

    def __init__(self, served: ServedModel, capacity: Capacity) -> None:
        self._served, self._capacity = served, capacity
        self._episodes: Episodes[int] = Episodes(capacity)

    def close(self) -> None:
        self._episodes.finish(list(self._episodes.held))

    async def respond(self, work: Work) -> bytes:
        self._admit(work)
        response, served = pb.PlayResponse(), self._served
        steps, decisions = [], []
        for at, step in enumerate(work.steps):
            decision = response.decisions.add(episode=step.episode, frame_id=step.frame_id, outcome=pb.OUTCOME_DROPPED)
            if at not in work.dropped:
                steps.append(step)
                decisions.append(decision)
        if steps:
            await self._decide(work, steps, decisions)
        if work.dropped:
            served.dropped.inc(len(work.dropped))
        seconds = time.monotonic() - work.arrived
        late = 0 < work.deadline_ms < 1000 * seconds
        for decision in decisions if late else ():
            decision.outcome = pb.OUTCOME_LATE
            for field in ("action", "values", "saliency"):
                decision.ClearField(field)
        (served.late if late else served.fresh).inc(len(steps))
        served.seconds.observe(seconds)
        response.server_ms = 1000 * seconds
        return response.SerializeToString()

    def _admit(self, work: Work) -> None:
        """Check a request as a whole."""
        if work.model not in ("", self._served.name):
            raise InputError(f"This stream plays {self._served.name!r}. Open another stream for another model.")
        if not work.steps and not work.finished:
            raise InputError("The request has no steps. Put the frame in `steps`.")
        if not work.deadline_ms >= 0:
            raise InputError(f"The deadline is {work.deadline_ms} ms. Give a time from now, or 0 for none.")
        self._episodes.finish(work.finished)
        self._capacity.require_room(len(work.steps) - len(self._episodes.held))
        if len(work.steps) > 1 and len({step.episode for step in work.steps}) < len(work.steps):
            raise InputError("Two steps of the request have the same `episode`. Give each environment its own number.")

    def _episode(self, step: pb.Step, default_version: str) -> Held:
        episode = None if step.start else self._episodes.held.get(step.episode)
        wanted, newest = step.model_version or default_version, self._served.newest.id
        if step.state and (wanted not in ("", episode.version.id) if episode else not wanted):
            raise InputError(
                "A state fits only the version that gave it. Start the episode with that decision's `model_version`."
            )
        if episode:
            return episode
        if step.only_newest and wanted != newest:
            raise Refusal(Code.ABORTED, f"The newest version is {newest}. Call Describe, and start on that.")
        return self._episodes.put(step.episode, Held(self._served, self._served.find(wanted)))

    async def _decide(self, work: Work, steps: Sequence[pb.Step], decisions: Sequence[pb.Decision]) -> None:
        episodes = [self._episode(step, work.model_version) for step in steps]
        slow = work.size > LARGE or any(step.overlay or step.frame.encoding in PACKED for step in steps)
        queries, canvases = (
            await asyncio.to_thread(read_steps, steps, episodes) if slow else read_steps(steps, episodes)
        )
        answers = await self._answer(episodes, queries)
        for episode, query, answer in zip(episodes, queries, answers, strict=True):
            episode.advance(query, answer)
        write = partial(write_decisions, decisions, episodes, answers, canvases)
        await asyncio.to_thread(write) if slow and any(query.saliency for query in queries) else write()

    async def _answer(self, episodes: Sequence[Held], queries: Sequence[Query]) -> list[Answer]:
        """Run each query on its episode's version. They differ only for a while after a reload."""
        versions = {episode.version for episode in episodes}
        if len(versions) == 1:
            return await episodes[0].version.answer(queries, alone=len(self._capacity.streams) == 1)
        answers = {}
        for version in versions:
            own = [query for episode, query in zip(episodes, queries, strict=True) if episode.version is version]
            answers[version] = iter(await version.answer(own))
        return [next(answers[episode.version]) for episode in episodes]
