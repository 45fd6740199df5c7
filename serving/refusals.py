"""Turning a client's mistake into that call's status, a count and a line in the log."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

import grpc
from google.protobuf.message import DecodeError

from attnpolicy.errors import InputError

from .metrics import Metrics

Code = grpc.StatusCode
Context = grpc.aio.ServicerContext[bytes, bytes]

LINES_A_SECOND = 10  # so that a faulty client cannot fill a disk
ROUTINE = (Code.ABORTED, Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED)  # how reloads, drains and idleness end streams

log = logging.getLogger("attnpolicy.serving")


class Refusal(Exception):
    """Ends one call with a status code and a message."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


MISTAKES = (Refusal, InputError, DecodeError)


class Refusals:
    def __init__(self, metrics: Metrics) -> None:
        self._counter = metrics.refusals
        self._second = self._lines = 0

    def note(self, error: Exception, context: Context) -> Refusal:
        """Record one of `MISTAKES`, and return it as a refusal."""
        if not isinstance(error, Refusal):
            message = "The request is not a message of this call's type." if isinstance(error, DecodeError) else error
            error = Refusal(Code.INVALID_ARGUMENT, str(message))
        if error.code not in ROUTINE:
            self._counter.labels(error.code.name).inc()
            second = int(time.monotonic())
            self._second, self._lines = second, self._lines + 1 if second == self._second else 1
            if self._lines <= LINES_A_SECOND:
                log.warning("Refused %s with %s: %r", context.peer(), error.code.name, str(error)[:300])
        return error

    @contextmanager
    def ending(self, context: Context) -> Iterator[None]:
        """If the block finds a mistake, skip the rest of it, and give the call that status when its handler returns.

        `context.abort`, or a traceback that is kept, would tie the request and its model version into a cycle of
        references. They would then stay in memory until a full collection, which a busy server seldom makes.
        """
        try:
            yield
        except MISTAKES as error:
            refusal = self.note(error, context)
            context.set_code(refusal.code)
            context.set_details(str(refusal)[:1000])
            error.__traceback__ = error.__context__ = None
        except grpc.aio.InternalError:  # the client left in the middle of a write, which deserves no traceback
            raise asyncio.CancelledError from None
