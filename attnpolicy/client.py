"""Served policies. Frames are shrunk here, by the same pipeline, so that few bytes travel."""

import time
import weakref
from itertools import count
from queue import SimpleQueue
from threading import Event, Lock, Thread
from typing import Any

import grpc
import numpy as np

from attnpolicy._rpc import policy_pb2 as pb
from attnpolicy.errors import InputError, ServerError
from attnpolicy.policy import Answer, Episode, Policy, Query
from attnpolicy.spec import PolicySpec
from attnpolicy.wire import MAX_MESSAGE, SALIENCY, SERVICE, split_address

OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE),
    ("grpc.enable_http_proxy", 0),  # talk to the named address and no other
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.use_local_subchannel_pool", 1),  # a new client must not inherit another's failed connection
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]


class _Stream:
    """One Play call, and which episodes' stacks the server holds for it."""

    def __init__(self, channel: grpc.Channel, timeout: float) -> None:
        self.slots: weakref.WeakKeyDictionary[Episode, int] = weakref.WeakKeyDictionary()
        self.timed_out = False
        self._timeout = timeout
        self._due = float("inf")
        self._requests: SimpleQueue[pb.PlayRequest | None] = SimpleQueue()
        play: Any = channel.stream_stream(
            f"/{SERVICE}/Play", pb.PlayRequest.SerializeToString, pb.PlayResponse.FromString
        )
        self._call = play(iter(self._requests.get, None))
        self.ended = Event()
        self._call.add_done_callback(lambda _: self.close())
        Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        """gRPC has deadlines for whole calls only, and this one lasts as long as its episodes."""
        while not self.ended.wait(self._timeout / 10):
            if time.monotonic() > self._due:
                self.timed_out = True
                self._call.cancel()

    def ask(self, request: pb.PlayRequest) -> pb.PlayResponse:
        self._due = time.monotonic() + self._timeout
        self._requests.put(request)
        try:
            response: pb.PlayResponse = next(self._call)
        except BaseException:
            self.cancel()  # after Ctrl-C too: the late answer must not be taken for the next frame's
            raise
        self._due = float("inf")
        return response

    def close(self) -> None:
        self.ended.set()
        self._requests.put(None)

    def cancel(self) -> None:
        self.close()
        self._call.cancel()


class RemotePolicy(Policy):
    """A model on a server. All its episodes share one stream, and calls from several threads take turns."""

    def __init__(self, address: str, model: str, timeout: float) -> None:
        self.address, self._timeout = address, timeout
        self._channel = grpc.insecure_channel(f"dns:///{address}", OPTIONS)
        self._stream: _Stream | None = None
        self._lock = Lock()
        self._closed = weakref.finalize(self, self._channel.close)
        describe = self._channel.unary_unary(
            f"/{SERVICE}/Describe", pb.DescribeRequest.SerializeToString, pb.DescribeResponse.FromString
        )
        try:
            described = describe(pb.DescribeRequest(model=model), timeout=timeout)
        except grpc.RpcError as error:
            raise self._explained(error.code(), error.details()) from None
        self.version: str = described.model_version
        super().__init__(described.model, PolicySpec.from_json(described.spec_json, f"The spec from {address}"))

    def _answer(self, queries: list[Query]) -> list[Answer]:
        with self._lock:
            if not self._closed.alive:
                raise InputError("This connection is closed. Make a new one with attnpolicy.connect.")
            if self._stream is None or self._stream.ended.is_set():
                self._stream = _Stream(self._channel, self._timeout)
            stream = self._stream
            try:
                response = stream.ask(self._request(stream, queries))
            except grpc.RpcError as error:
                code = grpc.StatusCode.DEADLINE_EXCEEDED if stream.timed_out else error.code()
                details = f"no answer in {self._timeout:g} s" if stream.timed_out else error.details()
                raise self._explained(code, details) from None
        return [_unpack(decision) for decision in response.decisions]

    def _request(self, stream: _Stream, queries: list[Query]) -> pb.PlayRequest:
        request = pb.PlayRequest(model=self.name, model_version=self.version)
        slots, frames = stream.slots, self.spec.frames
        if new := dict.fromkeys(query.episode for query in queries if query.episode not in slots):
            for episode in [episode for episode in slots if episode.closed]:
                del slots[episode]
            taken = set(slots.values())
            slots.update(zip(new, (slot for slot in count() if slot not in taken), strict=False))
        for episode, observation, saliency, reward in queries:
            # An episode that is new to this stream may be under way, so it brings its whole stack.
            data = (observation if episode in new else observation[-frames.channels :]).tobytes()
            frame = pb.Frame(encoding=pb.ENCODING_PREPARED, height=frames.height, width=frames.width, data=data)
            request.steps.add(
                episode=slots[episode], start=episode in new, frame=frame, saliency=SALIENCY[saliency], reward=reward
            )
        return request

    def _explained(self, code: grpc.StatusCode, details: str | None) -> ServerError:
        if code is grpc.StatusCode.UNAVAILABLE:
            details = f"Cannot reach it. Is `attnpolicy serve` running there? ({details})"
        return ServerError(code.name, f"Server {self.address}, {code.name}: {details}")

    def close(self) -> None:
        if self._stream:
            self._stream.cancel()
        self._closed()


def _unpack(decision: pb.Decision) -> Answer:
    seen = None
    if decision.HasField("saliency"):
        seen = np.frombuffer(decision.saliency.floats, "<f4").reshape(decision.saliency.height, decision.saliency.width)
    return Answer(decision.action, np.array(decision.values, np.float32), seen)


def connect(address: str, *, model: str = "", timeout: float = 30.0) -> RemotePolicy:
    """Use a served policy. `address` is `HOST:PORT`, or `grpc://HOST:PORT/MODEL`; `timeout` is for each call."""
    address, _, named = address.removeprefix("grpc://").partition("/")
    split_address(address)
    if not 0 < timeout <= 1e6:
        raise InputError(f"The timeout is a positive number of seconds, at most a million, not {timeout}.")
    return RemotePolicy(address, model or named, timeout)
