"""What the blocking and asyncio clients share: the messages, and the record of what a stream's server holds."""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

from attnpolicy._rpc import policy_pb2 as pb
from attnpolicy.errors import InputError, ServerError
from attnpolicy.frames import Pixels
from attnpolicy.spec import PolicySpec
from attnpolicy.turn import Answer, Memory, Turn
from attnpolicy.wire import SALIENCY, SERVICE

from .replicas import Replicas

DESCRIBE, PLAY = f"/{SERVICE}/Describe", f"/{SERVICE}/Play"
CHUNK = 8  # steps in a message: the server answers one while the client prepares the next


class _Ticket(NamedTuple):
    """An episode's number on the wire, and what tells the server when the episode is closed or collected."""

    number: int
    release: Callable[[], object]


class Session:
    """A served model, without the transport."""

    name: str
    version: str  # the newest that this client has seen
    spec: PolicySpec
    provider: str

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self._outdated = True  # the model needs describing
        self._pinned = False
        self._numbers = count()
        self._tickets: weakref.WeakKeyDictionary[Memory, _Ticket] = weakref.WeakKeyDictionary()
        self._finished: deque[int] = deque()
        self._held: dict[int, Pixels] = {}  # the stack that the current stream's server has for each episode

    @property
    def address(self) -> str:
        """The replica in use."""
        return self._replicas.address

    def pin(self, pinned: bool = True) -> bool:
        before, self._pinned = self._pinned, pinned
        return before

    def _release(self, episode: Memory) -> None:
        if ticket := self._tickets.get(episode):
            ticket.release()

    def _describe_request(self) -> bytes:
        return pb.DescribeRequest(model=self._replicas.model).SerializeToString()

    def _learn(self, data: bytes) -> None:
        described = pb.DescribeResponse.FromString(data)
        spec = PolicySpec.from_json(described.spec_json, f"The spec from {self.address}")
        if spec.actions != getattr(self, "spec", spec).actions:
            message = f"The model at {self.address} now has other actions: {', '.join(spec.actions)}. Connect again."
            raise ServerError("FAILED_PRECONDITION", message)
        self.name = self._replicas.model = described.model
        self.version, self.spec, self.provider = described.model_version, spec, described.provider
        self._outdated = False

    def _requests(self, turns: Iterable[Turn]) -> Iterator[bytes]:
        """Prepare the turns' frames, and yield a message for each `CHUNK` of them."""
        request = pb.PlayRequest(model=self.name)
        while self._finished:
            if self._held.pop(number := self._finished.popleft(), None) is not None:
                request.finished.append(number)
        for turn in turns:
            for query, episode, frame_id in zip(turn.queries(), turn.episodes, turn.frame_ids, strict=True):
                number, frames = self._number(episode), (episode.spec or self.spec).frames
                step = request.steps.add(episode=number, frame_id=frame_id)
                sent = query.observation[-frames.channels :]
                if episode.observation is None or self._held.get(number) is not episode.observation:
                    # The episode is new, or new to this stream, or the server took a frame whose answer went unused.
                    step.start, step.model_version = True, episode.version or self.version
                    step.only_newest = not (episode.version or self._pinned)
                    sent = query.observation
                    if query.state is not None:
                        step.state = query.state.astype("<f4").tobytes()
                frame = step.frame
                frame.encoding, frame.height, frame.width = pb.ENCODING_PREPARED, frames.height, frames.width
                frame.data = sent.tobytes()
                if query.saliency or query.reward:
                    step.saliency, step.reward = SALIENCY[query.saliency], query.reward
                self._held[number] = query.observation
                if len(request.steps) == CHUNK:
                    yield request.SerializeToString()
                    request = pb.PlayRequest()
        if request.steps:
            yield request.SerializeToString()

    def _number(self, episode: Memory) -> int:
        if (ticket := self._tickets.get(episode)) is None:
            number = next(self._numbers) % 2**32
            ticket = self._tickets[episode] = _Ticket(number, weakref.finalize(episode, self._finished.append, number))
        return ticket.number


def answers_in(data: bytes) -> Iterator[Answer]:
    response = pb.PlayResponse.FromString(data)
    seconds = response.server_ms / 1000
    for decision in response.decisions:
        seen = None
        if decision.HasField("saliency"):
            grid = decision.saliency
            seen = np.frombuffer(grid.floats, "<f4").reshape(grid.height, grid.width)
        state = np.frombuffer(decision.state, "<f4") if decision.state else None
        values = np.array(decision.values[:], np.float32)
        yield Answer(decision.action, values, seen, state, decision.model_version, seconds)


def closed_error() -> InputError:
    return InputError("This connection is closed. Make a new one.")
