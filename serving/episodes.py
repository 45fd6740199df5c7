"""What the server holds for its clients, and the limits on it: episodes, streams and idle time."""

import asyncio
import math
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from attnpolicy.frames import Floats, Pixels
from attnpolicy.turn import Answer, Query

from .config import Limits
from .metrics import Metrics
from .models import ServedModel, Version
from .refusals import Code, Refusal

Key = TypeVar("Key")

DRAINING_IDLE_SECONDS = 1  # a stopping server does not wait for streams that are quieter than this


class Held:
    """An episode's part on the server."""

    __slots__ = ("observation", "served", "state", "used", "version")

    def __init__(self, served: ServedModel, version: Version) -> None:
        self.served, self.version = served, version
        self.observation: Pixels | None = None
        self.state: Floats | None = None
        self.used = time.monotonic()

    def advance(self, query: Query, answer: Answer) -> None:
        self.observation, self.state = query.observation, answer.state


class Stream:
    """A running stream's handler. `quiet_since` is when it began to wait for its client to write, or to read."""

    def __init__(self) -> None:
        self.task = asyncio.current_task()
        self.quiet_since = time.monotonic()
        self.ending: Refusal | None = None


class Capacity:
    """Counts streams and episodes, and ends the streams that are idle."""

    def __init__(self, limits: Limits, metrics: Metrics) -> None:
        self.limits = limits
        self.streams: set[Stream] = set()
        self.episodes = 0
        self.draining = False
        metrics.streams.set_function(lambda: len(self.streams))
        metrics.episodes.set_function(lambda: self.episodes)

    @contextmanager
    def stream(self) -> Iterator[Stream]:
        if len(self.streams) >= self.limits.streams:
            raise Refusal(Code.RESOURCE_EXHAUSTED, f"All {self.limits.streams} streams are taken. Try again later.")
        self.streams.add(stream := Stream())
        try:
            yield stream
        except asyncio.CancelledError:
            if stream.ending is None or stream.task is None or stream.task.uncancel():
                raise
            raise stream.ending from None
        finally:
            self.streams.remove(stream)

    def require_room(self, episodes: int) -> None:
        if self.episodes + episodes > self.limits.episodes:
            message = f"The server holds at most {self.limits.episodes} episodes. Finish those that are over."
            raise Refusal(Code.RESOURCE_EXHAUSTED, message)

    def sweep(self) -> None:
        """One look at all streams now and then costs less than a timer on every read."""
        patience = DRAINING_IDLE_SECONDS if self.draining else self.limits.idle_seconds
        for stream in self.streams:
            if stream.task and time.monotonic() - stream.quiet_since > patience:
                idle = f"The stream was idle for {patience:g} s. Start its episodes on a new stream."
                stream.ending = (
                    Refusal(Code.UNAVAILABLE, "The server is stopping. Resume on another.")
                    if self.draining
                    else Refusal(Code.DEADLINE_EXCEEDED, idle)
                )
                stream.quiet_since = math.inf
                stream.task.cancel()


class Episodes(Generic[Key]):
    """One stream's episodes, or all sequences, counted against the server's limit."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self.held: dict[Key, Held] = {}

    def put(self, key: Key, episode: Held) -> Held:
        self.finish([key])
        self._capacity.require_room(1)
        self._capacity.episodes += 1
        self.held[key] = episode
        return episode

    def finish(self, keys: Iterable[Key]) -> None:
        for key in keys:
            if episode := self.held.pop(key, None):
                self._capacity.episodes -= 1
                episode.served.linger(episode.version)
