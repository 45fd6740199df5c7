"""A gRPC stream driven by the calling thread, and the watchdog that bounds its waits.

grpcio's own blocking stream passes each message through two background threads, which nearly doubles a round trip.
This is the one module that uses the layer beneath it, in the way that grpcio's blocking unary calls do.
"""

import math
import time
from asyncio import get_running_loop
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module
from threading import Event, Thread
from typing import Any

import grpc

from .replicas import Failure

core: Any = import_module("grpc._cython.cygrpc")

CODES = {code.value[0]: code.name for code in grpc.StatusCode}


@cache
def keep_running() -> object:
    """gRPC shuts down on a thread of its own once its last object is gone, and a fork meanwhile hangs. So keep one."""
    return core.CompletionQueue()


class Call:
    """A bidirectional stream that gets one response for each request."""

    def __init__(self, channel: Any, method: str, metadata: tuple[tuple[str, str], ...]) -> None:
        batches = [
            ((core.SendInitialMetadataOperation(metadata, 0),), "opened"),
            ((core.ReceiveInitialMetadataOperation(0),), "accepted"),
            ((core.ReceiveStatusOnClientOperation(0),), "ended"),
        ]
        self._call = channel._channel.segregated_call(0, method.encode(), None, None, None, None, batches)
        self._pending = {tag for _, tag in batches}
        self._inbox: deque[bytes] = deque()
        self._owed = 0  # responses
        self._failure: Failure | None = None
        self._interrupted = False

    def exchange(self, requests: Iterable[bytes]) -> Iterator[bytes]:
        """Send each request as soon as it is made, and yield the responses. Raises `Failure` if the stream ends."""
        for request in requests:
            while "sent" in self._pending:
                self._wait()
            self._owed += 1
            self._begin(core.SendMessageOperation(request, 0), "sent")
            if "received" not in self._pending:
                self._begin(core.ReceiveMessageOperation(0), "received")
        while self._inbox or self._owed:
            if self._inbox:
                yield self._inbox.popleft()
            else:
                self._wait()

    def _begin(self, operation: object, tag: str) -> None:
        if self._failure is None and self._call.operate((operation,), tag):
            self._pending.add(tag)

    def _wait(self) -> None:
        if not self._pending:
            raise self._failure or Failure("UNAVAILABLE", "The stream ended.")
        self._interrupted = True  # after Ctrl-C in here, gRPC has freed the call's queue
        event = self._call.next_event()
        self._pending.remove(event.tag)
        self._interrupted = False
        if event.tag == "ended":
            status = event.batch_operations[0]
            self._failure = Failure(CODES[status.code()] if status.code() else "UNAVAILABLE", status.details())
        elif event.tag == "received" and event.success and (data := event.batch_operations[0].message()):
            self._inbox.append(data)  # never an empty one, which is what gRPC makes of a proxy's error page
            self._owed -= 1
            if self._owed:
                self._begin(core.ReceiveMessageOperation(0), "received")

    def cancel(self) -> None:
        """End the stream. Any thread may call this."""
        self._call.cancel(core.StatusCode.cancelled, "The client cancelled the stream.")

    def close(self) -> None:
        """End the stream and free it. Only the thread that exchanges may call this."""
        self.cancel()
        while self._pending and not self._interrupted:
            self._wait()


async def exchange_at_once(call: Any, request: bytes) -> bytes:
    """Write and read on a running `grpc.aio` stream as one operation, which saves the loop a wake-up.

    The response is empty if the stream has ended, or a proxy sent its error page.
    """
    operations = core.SendMessageOperation(request, 0), core.ReceiveMessageOperation(0)
    with suppress(core.ExecuteBatchError):
        await core.execute_batch(call._cython_call, operations, get_running_loop())
        if (response := operations[1].message()) is not None:
            return bytes(response)
    await call.code()  # which says why, once it has come
    return b""


class Watchdog:
    """Cancels a call that runs past its time. gRPC has deadlines for whole streams only."""

    def __init__(self) -> None:
        self._watched: tuple[float, Call | None] = math.inf, None
        self._wakes_at = math.inf
        self._poke = Event()
        self._stopped = False
        Thread(target=self._run, name="attnpolicy-watchdog", daemon=True).start()

    def watch(self, due: float, call: Call | None) -> None:
        self._watched = due, call
        if due < self._wakes_at:  # seldom, so that most calls cost no switch of threads
            self._poke.set()

    def stop(self) -> None:
        self._stopped = True
        self._poke.set()

    def _run(self) -> None:
        while True:
            self._poke.clear()
            self._wakes_at = math.inf
            due, call = self._watched
            if self._stopped:
                return
            if call and time.monotonic() >= due:
                call.cancel()
                due = math.inf
            self._wakes_at = due
            self._poke.wait(None if due == math.inf else due - time.monotonic())
