"""Real-time streams: requests are read as they come, and a waiting frame gives way to a newer one."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable

from attnpolicy._rpc import policy_pb2 as pb

# Past either bound the server stops reading, so a client that does not read cannot grow its memory.
MAX_WAITING = 1024  # requests
MAX_WAITING_BYTES = 64 * 2**20


class Work:
    """A request that has been read, and which of its steps were dropped."""

    __slots__ = (
        "arrived",
        "deadline_ms",
        "dropped",
        "finished",
        "model",
        "model_version",
        "real_time",
        "size",
        "steps",
    )

    def __init__(self, data: bytes) -> None:
        self.arrived, self.size = time.monotonic(), len(data)
        request = pb.PlayRequest.FromString(data)  # not kept: its frames are freed once no step refers to them
        self.model, self.model_version, self.finished = request.model, request.model_version, request.finished[:]
        self.real_time, self.deadline_ms, self.steps = request.real_time, request.deadline_ms, request.steps[:]
        self.dropped: set[int] = set()

    def drop(self, at: int, successor: pb.Step) -> None:
        step = self.steps[at]
        if not successor.start:
            successor.reward += step.reward
            successor.start, successor.only_newest = step.start, step.only_newest
            successor.state = successor.state or step.state
            successor.model_version = successor.model_version or step.model_version or self.model_version
        self.steps[at] = pb.Step(episode=step.episode, frame_id=step.frame_id)
        self.dropped.add(at)


class Inbox:
    """Reads a stream in the background. `read` returns None at its end."""

    def __init__(self, read: Callable[[], Awaitable[Work | None]]) -> None:
        self._waiting: deque[Work] = deque()
        self._newest: dict[int, tuple[Work, int]] = {}  # each episode's waiting step
        self._bytes = 0
        self._changed = asyncio.Event()
        self._reader = asyncio.create_task(self._fill(read))
        self._reader.add_done_callback(lambda _: self._changed.set())

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    async def _fill(self, read: Callable[[], Awaitable[Work | None]]) -> None:
        while work := await read():
            self._add(work)
            self._changed.set()
            await self._until(lambda: len(self._waiting) < MAX_WAITING and self._bytes < MAX_WAITING_BYTES)

    def _add(self, work: Work) -> None:
        for episode in work.finished:
            self._newest.pop(episode, None)
        for at, step in enumerate(work.steps):
            older, place = self._newest.get(step.episode, (work, at))
            if older is not work:
                older.drop(place, step)
                if len(older.dropped) == len(older.steps):
                    kept = min(older.size, 256 * (len(older.steps) + len(older.finished)))
                    self._bytes, older.size = self._bytes - older.size + kept, kept
            self._newest[step.episode] = work, at
        self._waiting.append(work)
        self._bytes += work.size

    async def get(self) -> Work | None:
        """The oldest request, or None at the stream's end. Raises what reading raised."""
        await self._until(lambda: self._waiting or self._reader.done())
        if not self._waiting:
            return self._reader.result()
        work = self._waiting.popleft()
        self._bytes -= work.size
        for step in work.steps:
            if self._newest.get(step.episode, (None,))[0] is work:
                del self._newest[step.episode]
        self._changed.set()
        return work

    def close(self) -> None:
        if not self._reader.cancel() and not self._reader.cancelled():
            self._reader.exception()  # or asyncio would log it
        del self._reader  # its traceback leads back here, and that cycle would keep the waiting frames
