"""The interface that local and served policies share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self, get_args

import numpy as np

from attnpolicy.errors import InputError, UnknownNameError
from attnpolicy.frames import Floats, Pixels, align, prepare, push
from attnpolicy.spec import PolicySpec

Saliency = Literal["attention"]


@dataclass(frozen=True, slots=True, eq=False)
class Decision:
    """A policy's answer to one frame."""

    action: int
    values: Floats  # [actions]
    saliency: Floats | None = None  # [H, W] in [0, 1], aligned with the frame


class Episode:
    """One game or task: it remembers the frames that came before. Use it from one thread at a time."""

    def __init__(self, policy: "Policy") -> None:
        self.policy = policy
        self.observation: Pixels | None = None  # the stack behind the latest decision
        self.closed = False

    def act(self, frame: Pixels, *, saliency: Saliency | None = None, reward: float = 0.0) -> Decision:
        """Decide on the newest frame, uint8 [H, W, 3] in RGB order. `reward` is what the last action earned."""
        return self.policy.act([self], [frame], saliency=saliency, reward=reward)[0]

    def close(self) -> None:
        self.closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class Query(NamedTuple):
    """One episode's part in a call to `Policy.act`, checked and prepared."""

    episode: Episode
    observation: Pixels  # the episode's stack with the new frame pushed
    saliency: Saliency | None
    reward: float


class Answer(NamedTuple):
    """The network's outputs for one query."""

    action: int
    values: Floats
    saliency: Floats | None  # over the network's input, at any resolution


class Policy(ABC):
    """Something that turns frames into actions."""

    def __init__(self, name: str, spec: PolicySpec) -> None:
        self.name = name
        self.spec = spec

    def episode(self) -> Episode:
        """Start an episode."""
        return Episode(self)

    def act(
        self,
        episodes: Sequence[Episode],
        frames: Sequence[Pixels] | Pixels,
        *,
        saliency: Saliency | Sequence[Saliency | None] | None = None,
        reward: float | Sequence[float] = 0.0,
    ) -> list[Decision]:
        """Decide on one frame for each episode. `saliency` and `reward` are one for all, or one each.

        A call that raises leaves every episode as it was.
        """
        count = len(episodes)
        kinds = [saliency] * count if saliency is None or isinstance(saliency, str) else saliency
        rewards = np.asarray(reward, float).tolist()
        rewards = rewards if isinstance(rewards, list) else [rewards] * count
        if not count == len(frames) == len(kinds) == len(rewards):
            raise InputError(
                f"There are {count} episodes, {len(frames)} frames, {len(kinds)} saliency kinds and "
                f"{len(rewards)} rewards. Pass one of each for every episode."
            )
        if len(set(episodes)) < count:
            raise InputError("An episode appears twice in one call. Give it its frames one call at a time.")
        queries = [self._query(*parts) for parts in zip(episodes, frames, kinds, rewards, strict=True)]
        answers = self._answer(queries) if queries else []
        decisions = []
        for query, frame, (action, values, seen) in zip(queries, frames, answers, strict=True):
            query.episode.observation = query.observation
            aligned = None if seen is None else align(self.spec.frames, seen, *frame.shape[:2])
            decisions.append(Decision(action, values, aligned))
        return decisions

    def _query(self, episode: Episode, frame: Pixels, saliency: Saliency | None, reward: float) -> Query:
        if episode.policy is not self or episode.closed:
            raise InputError("The episode is closed, or belongs to another policy. Start one with policy.episode().")
        require_saliency(self.spec, saliency)
        observation = push(self.spec.frames, episode.observation, prepare(self.spec.frames, frame))
        return Query(episode, observation, saliency, reward)

    @abstractmethod
    def _answer(self, queries: list[Query]) -> list[Answer]:
        """Run the network on one or more queries."""

    def close(self) -> None:  # noqa: B027 (only some policies hold anything)
        """Release what the policy holds, such as a connection."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def require_saliency(spec: PolicySpec, saliency: str | None) -> None:
    """Refuse a kind of map that this policy cannot give."""
    if saliency is None:
        return
    if saliency not in get_args(Saliency):
        raise UnknownNameError("kind of saliency", str(saliency), get_args(Saliency))
    if not spec.attention:
        raise InputError("This policy has no attention front-end, so it has no attention map. Ask for no saliency.")
