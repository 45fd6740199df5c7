"""One call to `act`, the same for local, blocking and asyncio policies: its checks, queries and decisions."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self, TypedDict, get_args

import numpy as np

from attnpolicy.drawing import Canvas, Overlay, canvas_for
from attnpolicy.errors import InputError, LateError, UnknownNameError
from attnpolicy.frames import Encoding, Floats, Frame, Pixels, keep_freed_memory, prepare, push, unpack
from attnpolicy.spec import PolicySpec

Saliency = Literal["attention", "perturbation", "sarfa"]
PROBED: tuple[Saliency, ...] = ("perturbation", "sarfa")

MAX_REWARD = float(np.finfo(np.float32).max)


@dataclass(frozen=True, slots=True, eq=False)
class Decision:
    """A policy's answer to one frame."""

    action: int
    values: Floats  # [actions]
    saliency: Floats | None = None  # [H, W] in [0, 1], aligned with the frame
    frame_id: int = 0  # the caller's, or else the frame's place in its episode
    version: str = ""  # of the model that decided
    seconds: float = 0.0  # spent in the server, or in a local model
    overlay: bytes | None = None  # the map over the frame, as a JPEG or PNG file


class Options(TypedDict, total=False):
    """The keywords of `act`. In a call for many episodes, the first three are one for all or one each."""

    saliency: Saliency | Sequence[Saliency | None] | None  # the kind of map to return
    reward: float | Sequence[float]  # what the last action earned
    frame_id: int | Sequence[int] | None  # comes back in the decision
    encoding: Encoding
    deadline: float | None  # seconds from the call, past which it raises LateError
    map_side: int | None  # the most pixels on the map's longer side
    overlay: Overlay | None


class Query(NamedTuple):
    """What the network needs to decide for one episode."""

    observation: Pixels  # the stack, with the new frame pushed
    state: Floats | None  # a recurrent policy's; None stands for zeros
    reward: float
    saliency: Saliency | None


class Answer(NamedTuple):
    """The network's outputs for one query."""

    action: int
    values: Floats
    saliency: Floats | None  # over the network's input, at any resolution
    state: Floats | None
    version: str
    seconds: float


class Memory:
    """What an episode remembers between frames."""

    def __init__(self, policy: Any) -> None:
        self.policy = policy
        self.observation: Pixels | None = None  # the stack behind the latest decision
        self.state: Floats | None = None
        self.spec: PolicySpec | None = None  # this and `version` are fixed by the first decision
        self.version = ""
        self.decisions = 0
        self.closed = False

    def close(self) -> None:
        self.closed = True
        self.policy._release(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class Turn:
    """A frame for each of some episodes. Nothing changes in them until `finish`."""

    def __init__(
        self,
        policy: Any,
        episodes: Sequence[Memory],
        frames: Sequence[Frame] | Pixels,
        saliency: Saliency | Sequence[Saliency | None] | None = None,
        reward: float | Sequence[float] = 0.0,
        frame_id: int | Sequence[int] | None = None,
        encoding: Encoding = "rgb",
        deadline: float | None = None,
        map_side: int | None = None,
        overlay: Overlay | None = None,
    ) -> None:
        if deadline is not None and not deadline > 0:
            raise InputError(f"The deadline is a positive number of seconds from the call, not {deadline}.")
        self.due = math.inf if deadline is None else time.monotonic() + deadline
        self.policy, self.episodes, self.frames, self.encoding = policy, episodes, frames, encoding
        count = len(episodes)
        self._kinds, self.rewards, self._ids = _each(saliency, count), _each(reward, count), _each(frame_id, count)
        if not count == len(frames) == len(self._kinds) == len(self.rewards) == len(self._ids):
            raise InputError(
                f"There are {count} episodes, {len(frames)} frames, {len(self._kinds)} saliency kinds, "
                f"{len(self.rewards)} rewards and {len(self._ids)} frame ids. Pass one of each for every episode."
            )
        if len(set(episodes)) < count:
            raise InputError("An episode appears twice in one call. Give it its frames one call at a time.")
        if frame_id is not None and not all(isinstance(i, int | np.integer) and 0 <= i < 2**64 for i in self._ids):
            raise InputError("A frame id is a whole number from 0 to 2**64 - 1. For a time, pass time.time_ns().")
        if overlay and count and not any(self._kinds):
            raise InputError('An overlay shows a map. Ask for one too, such as saliency="attention".')
        if saliency is not None:
            keep_freed_memory()
        self._drawing = map_side, overlay
        self._asked: list[tuple[Pixels, PolicySpec, Canvas | None]] = []

    @property
    def frame_ids(self) -> list[int]:
        return [e.decisions if given is None else int(given) for e, given in zip(self.episodes, self._ids, strict=True)]

    def queries(self) -> Iterator[Query]:
        """Prepare the frames one at a time, so that the first can be answered while the last are prepared."""
        self._asked = []
        for episode, frame, kind, reward in zip(self.episodes, self.frames, self._kinds, self.rewards, strict=True):
            if episode.policy is not self.policy or episode.closed:
                raise InputError(
                    "The episode is closed, or belongs to another policy. Start one with policy.episode()."
                )
            spec = episode.spec or self.policy.spec
            require_saliency(spec, kind)
            pixels, encoding = unpack(frame, self.encoding)
            observation = push(spec.frames, episode.observation, prepare(spec.frames, pixels, encoding))
            self._asked.append((observation, spec, canvas_for(pixels, encoding, *self._drawing) if kind else None))
            yield Query(observation, episode.state, require_reward(reward), kind)

    def late(self) -> LateError:
        return LateError(self.frame_ids, "its deadline passed")

    def finish(self, answers: Sequence[Answer]) -> list[Decision]:
        """Move the episodes on, unless the deadline has passed."""
        decisions = []
        for answer, (_, spec, canvas), frame_id in zip(answers, self._asked, self.frame_ids, strict=True):
            action, values, seen, version, seconds = *answer[:3], answer.version, answer.seconds
            seen, picture = canvas.draw(spec.frames, seen) if canvas and seen is not None else (None, None)
            decisions.append(Decision(action, values, seen, frame_id, version, seconds, picture))
        if time.monotonic() > self.due:
            raise self.late()
        for episode, answer, (observation, spec, _) in zip(self.episodes, answers, self._asked, strict=True):
            episode.observation, episode.state = observation, answer.state
            episode.spec, episode.version = spec, answer.version
            episode.decisions += 1
        return decisions


def _each(given: Any, count: int) -> list[Any]:
    return [given] * count if given is None or isinstance(given, str | float) or not np.ndim(given) else list(given)


def require_reward(reward: float) -> float:
    if not abs(reward) <= MAX_REWARD:
        raise InputError(f"The reward is {reward}. Pass a finite number.")
    return float(reward)


def require_saliency(spec: PolicySpec, saliency: str | None) -> None:
    """Refuse a kind of map that this policy cannot give."""
    if saliency is None:
        return
    if saliency not in get_args(Saliency):
        raise UnknownNameError("kind of saliency", str(saliency), get_args(Saliency))
    if saliency == "attention" and not spec.attention:
        raise InputError('This policy has no attention front-end. Ask for the saliency "perturbation" or "sarfa".')
