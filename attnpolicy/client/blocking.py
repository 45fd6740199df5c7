"""The blocking client."""

import math
import time
import weakref
from collections.abc import Sequence
from threading import Lock
from typing import Unpack

import grpc

from attnpolicy.policy import Policy
from attnpolicy.turn import Answer, Turn

from .call import Call, Watchdog, keep_running
from .replicas import Attempts, Connection, Failure, Replicas
from .session import DESCRIBE, PLAY, Session, answers_in, closed_error


class RemotePolicy(Session, Policy):
    """A model on a server. All its episodes share one stream, and calls from several threads take turns."""

    def __init__(self, replicas: Replicas) -> None:
        super().__init__(replicas)
        keep_running()
        self._call: Call | None = None
        self._lock = Lock()
        self._watchdog = Watchdog()
        self._open = weakref.finalize(self, _hang_up, replicas, self._watchdog)
        attempts = Attempts(replicas, patient=False)
        while self._outdated:
            try:
                self._describe(attempts.due)
            except Failure as failure:
                time.sleep(attempts.pause(failure))

    def _describe(self, due: float) -> None:
        describe = self._replicas.channel(grpc).unary_unary(DESCRIBE)
        try:
            self._learn(describe(self._describe_request(), due - time.monotonic(), self._replicas.metadata))
        except grpc.RpcError as error:
            raise Failure(error.code().name, error.details()) from None

    def _answer(self, turn: Turn) -> list[Answer]:
        attempts = Attempts(self._replicas)
        due = min(turn.due, attempts.due)
        if not self._lock.acquire(timeout=max(0, due - time.monotonic())):
            raise turn.late() if due == turn.due else self._replicas.timed_out()
        try:
            while self._open.alive:
                try:
                    return self._exchange(turn, due)
                except Failure as failure:
                    self._outdated |= failure.code == "ABORTED"
                    if time.monotonic() >= turn.due or time.monotonic() + (pause := attempts.pause(failure)) > turn.due:
                        raise turn.late() from None
                    time.sleep(pause)
            raise closed_error()
        finally:
            self._lock.release()

    def _exchange(self, turn: Turn, due: float) -> list[Answer]:
        if self._outdated:
            self._describe(due)
        call = self._call = self._call or Call(self._replicas.channel(grpc), PLAY, self._replicas.metadata)
        self._watchdog.watch(due, call)
        try:
            return [answer for response in call.exchange(self._requests([turn])) for answer in answers_in(response)]
        except BaseException:  # after Ctrl-C too: a late answer must not be taken for the next frame's
            self._call, self._held = None, {}
            call.close()
            raise
        finally:
            self._watchdog.watch(math.inf, None)

    def close(self) -> None:
        self._open()
        with self._lock:
            if self._call:
                self._call.close()


def _hang_up(replicas: Replicas, watchdog: Watchdog) -> None:
    watchdog.stop()
    for channel in replicas.channels.values():
        channel.close()


def connect(address: str | Sequence[str], **connection: Unpack[Connection]) -> RemotePolicy:
    """Use a served policy. `address` is `HOST:PORT` or `grpc[s]://HOST:PORT/MODEL`, or a list of replicas.

    The keywords are `model`, `timeout`, `token`, and for TLS `ca`, `cert` and `key`.
    """
    return RemotePolicy(Replicas(address, **connection))
