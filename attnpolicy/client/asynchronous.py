"""The asyncio client. Calls that wait at the same time share one message."""

import asyncio
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self, Unpack

import grpc

from attnpolicy.errors import DroppedError, InputError, ServerError
from attnpolicy.frames import Frame, Pixels
from attnpolicy.turn import Answer, Decision, Memory, Options, Turn

from .call import exchange_at_once
from .replicas import Attempts, Connection, Failure, Replicas
from .session import CHUNK, DESCRIBE, PLAY, Session, answers_in, closed_error


class AsyncEpisode(Memory):
    """An episode whose `act` is awaited. Calls that overlap are answered in the order that they were made."""

    policy: "AsyncPolicy"

    async def act(self, frame: Frame, **options: Unpack[Options]) -> Decision:
        """Like `Episode.act`. Do not draw into the frame until this returns."""
        return (await self.policy.act([self], [frame], **options))[0]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        self.close()


class _Job(NamedTuple):
    turn: Turn
    future: asyncio.Future[list[Decision]]

    def fail(self, error: Exception) -> None:
        if not self.future.done():
            self.future.set_exception(error)


class AsyncPolicy(Session):
    """A model on a server, for one event loop."""

    def __init__(self, replicas: Replicas, real_time: bool) -> None:
        super().__init__(replicas)
        self._real_time = real_time
        self._loop = asyncio.get_running_loop()
        self._call: Any = None
        self._waiting: list[_Job] = []
        self._sending: list[_Job] = []
        self._attempts: Attempts | None = None
        self._pump: asyncio.Task[None] | None = None
        self._closed = False

    def episode(self) -> AsyncEpisode:
        """Start an episode."""
        return AsyncEpisode(self)

    async def act(
        self, episodes: Sequence[AsyncEpisode], frames: Sequence[Frame] | Pixels, **options: Unpack[Options]
    ) -> list[Decision]:
        """Like `Policy.act`. A call that raises, or is cancelled while it waits, leaves every episode as it was."""
        if self._closed:
            raise closed_error()
        job = _Job(Turn(self, episodes, frames, **options), self._loop.create_future())
        if not episodes:
            return []
        if self._real_time:
            self._drop_for(job.turn)
        self._waiting.append(job)
        if self._pump is None:
            self._pump = self._loop.create_task(self._send_waiting())
        timer = self._loop.call_later(min(self._replicas.timeout, job.turn.due - time.monotonic()), self._expire, job)
        try:
            return await job.future
        finally:
            timer.cancel()

    def _drop_for(self, turn: Turn) -> None:
        """Drop the waiting calls that `turn` outdates. What their episodes earned passes to it."""
        places = {episode: at for at, episode in enumerate(turn.episodes)}
        for job in self._waiting:
            if not job.future.done() and all(episode in places for episode in job.turn.episodes):
                for episode, reward in zip(job.turn.episodes, job.turn.rewards, strict=True):
                    turn.rewards[places[episode]] += reward
                job.fail(DroppedError(job.turn.frame_ids, "a newer frame took its place"))
        self._waiting = [job for job in self._waiting if not job.future.done()]

    def _expire(self, job: _Job) -> None:
        if job.turn.due < math.inf and time.monotonic() >= job.turn.due - 0.02:  # some clocks tick that coarsely
            job.fail(job.turn.late())
        else:
            job.fail(self._attempts.given_up() if self._attempts else self._replicas.timed_out())

    async def _send_waiting(self) -> None:
        try:
            while self._waiting:
                jobs, self._sending, self._waiting = self._waiting, [], []
                busy: set[Memory] = set()
                for job in jobs:
                    if not job.future.done():
                        (self._sending if busy.isdisjoint(job.turn.episodes) else self._waiting).append(job)
                        busy.update(job.turn.episodes)
                await self._send(self._sending)
        finally:
            self._pump, self._sending = None, []

    async def _send(self, jobs: list[_Job]) -> None:
        try:
            attempts = self._attempts = Attempts(self._replicas)
            while jobs := [job for job in jobs if not job.future.done()]:
                try:
                    answers = iter(await self._exchange([job.turn for job in jobs], attempts.due))
                except Failure as failure:
                    self._outdated |= failure.code == "ABORTED"
                    await asyncio.sleep(attempts.pause(failure))
                    continue
                for job in jobs:
                    own = [next(answers) for _ in job.turn.episodes]
                    try:
                        if not job.future.done():
                            job.future.set_result(job.turn.finish(own))
                    except Exception as error:
                        job.fail(error)
        except (InputError, ServerError) as error:
            for job in jobs:  # only the call at fault may fail
                await self._send([job]) if len(jobs) > 1 else job.fail(error)
        except Exception as error:
            for job in jobs:
                job.fail(error)

    async def _exchange(self, turns: list[Turn], due: float) -> list[Answer]:
        if self._outdated:
            await self._describe(due)
        if not (running := self._call is not None):
            self._call = self._replicas.channel(grpc.aio).stream_stream(PLAY)(metadata=self._replicas.metadata)
        call, reader = self._call, None
        messages = math.ceil(sum(len(turn.episodes) for turn in turns) / CHUNK)
        try:
            async with asyncio.timeout(due - time.monotonic()):
                if running and messages == 1:
                    response = await exchange_at_once(call, *self._requests(turns))
                    answers = list(answers_in(response)) if response else None
                else:  # read while writing, or each end could wait for the other
                    reader = self._loop.create_task(_read(call, messages))
                    for request in self._requests(turns):
                        await call.write(request)
                    answers = await reader
            if answers is None:
                raise asyncio.InvalidStateError
            return answers
        except BaseException as error:
            self._call, self._held = None, {}
            ended = call.done()
            call.cancel()
            if reader:
                reader.cancel()
            if isinstance(error, TimeoutError):
                raise Failure("DEADLINE_EXCEEDED", "") from None
            if isinstance(error, grpc.RpcError | asyncio.InvalidStateError):
                code = (await call.code()).name
                raise Failure(code if ended and code != "OK" else "UNAVAILABLE", await call.details()) from None
            raise

    async def _describe(self, due: float) -> None:
        describe = self._replicas.channel(grpc.aio).unary_unary(DESCRIBE)
        try:
            request = self._describe_request()
            self._learn(await describe(request, timeout=due - time.monotonic(), metadata=self._replicas.metadata))
        except grpc.RpcError as error:
            raise Failure(error.code().name, error.details()) from None

    async def close(self) -> None:
        """End the stream, and fail the calls that still wait."""
        self._closed = True
        for job in (*self._sending, *self._waiting):
            job.fail(closed_error())
        if self._pump:
            self._pump.cancel()
            await asyncio.wait([self._pump])
        if self._call:
            self._call.cancel()
        for channel in self._replicas.channels.values():
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()


async def _read(call: Any, messages: int) -> list[Answer] | None:
    """The answers in the next responses, or None if the stream ends first."""
    answers: list[Answer] = []
    with suppress(grpc.RpcError):
        while messages and (response := await call.read()):  # the end is false, as is a proxy's error page
            answers += answers_in(response)
            messages -= 1
    return None if messages else answers


async def connect_async(
    address: str | Sequence[str], *, real_time: bool = False, **connection: Unpack[Connection]
) -> AsyncPolicy:
    """Like `connect`, for asyncio. With `real_time`, a frame that is still waiting gives way to a newer one."""
    policy = AsyncPolicy(Replicas(address, **connection), real_time)
    attempts = Attempts(policy._replicas, patient=False)
    try:
        while policy._outdated:
            try:
                await policy._describe(attempts.due)
            except Failure as failure:
                attempts.pause(failure)
    except BaseException:
        await policy.close()
        raise
    return policy
