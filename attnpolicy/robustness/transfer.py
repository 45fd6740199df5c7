"""Transfer conditions: the same policy in a changed environment."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
from pydantic import Field, JsonValue

from attnpolicy.envs import Arrival, World, cartridge, open_worlds
from attnpolicy.errors import UnknownNameError
from attnpolicy.spec import AtariSpec, EnvSpec, Settings

Change = Mapping[str, JsonValue]  # keywords, such as {"mode": 1}

MAX_MODES = 3  # in the built-in suite: some games have more than a hundred


class Pace(Settings):
    """Changes that any environment can be given from outside."""

    sticky_actions: float = Field(default=0, ge=0, lt=1)
    repeat_actions: int = Field(default=1, ge=1, le=60)


class PacedWorld(World):
    """A world whose actions may stick, and last several of its steps."""

    def __init__(self, world: World, pace: Pace) -> None:
        spec = world.spec.changed(max_steps=math.ceil(world.spec.max_steps / pace.repeat_actions))
        super().__init__(spec, world.actions, world.rate / pace.repeat_actions)
        self._world, self._pace = world, pace

    def start(self, seed: int | None) -> None:
        self._rng = np.random.default_rng(seed).spawn(1)[0]
        self._held: int | None = None
        self._world.start(seed)

    def send(self, action: int) -> None:
        if self._held is None or self._rng.random() >= self._pace.sticky_actions:
            self._held = action
        self._world.send(self._held)

    def receive(self) -> Arrival:
        arrival = self._world.receive()
        for _ in range(self._pace.repeat_actions - 1):
            if self._held is None or arrival.terminated or arrival.truncated:
                break
            self._world.send(self._held)
            later = self._world.receive()
            arrival = later._replace(
                reward=arrival.reward + later.reward, life_lost=arrival.life_lost or later.life_lost
            )
        return arrival

    def close(self) -> None:
        """Whoever opened the inner world closes it."""


def _apply(env: EnvSpec, change: Change) -> tuple[EnvSpec, Pace]:
    rest = dict(change)
    if env.atari is not None:
        known = {*AtariSpec.model_fields, *Pace.model_fields, *cartridge(env.id).settings}
        if unknown := sorted(rest.keys() - known):
            raise UnknownNameError("Atari setting", unknown[0], known)
        atari = env.atari.changed(**{key: rest.pop(key) for key in AtariSpec.model_fields if key in rest})
        # The cap stays the same time in the game, or a shorter skip would look like a lower score.
        env = env.changed(atari=atari, max_steps=math.ceil(env.max_steps * env.atari.frame_skip / atari.frame_skip))
    pace = Pace().changed(**{key: rest.pop(key) for key in Pace.model_fields if key in rest})
    return env.changed(options=env.options | rest), pace


@contextmanager
def open_changed(env: EnvSpec, change: Change, count: int) -> Iterator[list[World]]:
    """Like `open_worlds`, with a change."""
    env, pace = _apply(env, change)
    with open_worlds(env, count) as worlds:
        yield worlds if pace == Pace() else [PacedWorld(world, pace) for world in worlds]


def usual_changes(env: EnvSpec) -> list[Change]:
    """The built-in suite's changes, which depend on what the environment offers."""
    if env.atari is None:
        return [{"sticky_actions": 0.1}, {"sticky_actions": 0.25}, {"repeat_actions": 2}]
    offered, skip = cartridge(env.id).settings, env.atari.frame_skip
    others: dict[str, list[float] | list[int]] = {
        "mode": offered["mode"][1 : 1 + MAX_MODES],
        "difficulty": offered["difficulty"][1:],
        "sticky_actions": [chance for chance in (0, 0.25, 0.5) if chance != env.atari.sticky_actions],
        "frame_skip": [other for other in (skip // 2, skip + max(1, skip // 2)) if 1 <= other <= 60],
    }
    return [{key: value} for key, values in others.items() for value in values]
