"""Worlds: environments that yield raw RGB frames and step without making the caller wait."""

import inspect
import math
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

import ale_py
import gymnasium
import numpy as np
from ale_py import roms
from ale_py.vector_env import AtariVectorEnv
from gymnasium.envs.registration import load_env_creator
from gymnasium.spaces import Box, Dict, Discrete, Space

from attnpolicy.errors import InputError, UnknownNameError
from attnpolicy.frames import Pixels
from attnpolicy.modules import look_in
from attnpolicy.spec import AtariSpec, EnvSpec, PolicySpec

# Environments that come with an extra, by how their ids begin: the extra, its modules, and the usual options.
EXTRAS: dict[str, tuple[str, tuple[str, ...], dict[str, Any]]] = {
    "Vizdoom": ("doom", ("vizdoom",), {"frame_skip": 4, "screen_resolution": "RES_160X120"}),
    "CarRacing-": ("racing", ("Box2D", "pygame"), {"continuous": False}),
}


class Arrival(NamedTuple):
    """What a world shows after a start or an action."""

    frame: Pixels  # [H, W, 3]
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    life_lost: bool = False


class World(ABC):
    """One environment. Each `start` or `send` is followed by one `receive`."""

    def __init__(self, spec: EnvSpec, actions: tuple[str, ...], rate: float) -> None:
        self.spec = spec
        self.actions = actions
        self.rate = rate  # decisions a second, in real time

    @abstractmethod
    def start(self, seed: int | None) -> None:
        """Begin a game. Without a seed, the world's own random stream goes on."""

    @abstractmethod
    def send(self, action: int) -> None:
        """Begin a step."""

    @abstractmethod
    def receive(self) -> Arrival:
        """Wait for what `start` or `send` began."""

    @abstractmethod
    def close(self) -> None:
        """Release the environment."""


def _yield_to_others() -> None:
    """Keep this thread, and those that it starts, from interrupting the one that wakes them: it has more to wake."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


class AtariWorld(World):
    """An emulator on a thread of its own. A frame is the maximum of the last two screens of the skip."""

    def __init__(self, spec: EnvSpec, atari: AtariSpec, game: str) -> None:
        height, width = cartridge(spec.id).screen
        # A seeded reset reloads the ROM, which takes as long as 300 steps, so it has a thread too.
        self._resets = ThreadPoolExecutor(1, initializer=_yield_to_others)
        make = partial(
            AtariVectorEnv,
            game,
            num_envs=1,
            frameskip=atari.frame_skip,
            maxpool=atari.frame_skip > 1,
            repeat_action_probability=atari.sticky_actions,
            noop_max=atari.noop_max,
            full_action_space=atari.full_action_space,
            max_num_frames_per_episode=2**31 - 2,  # the rollout loop caps games
            grayscale=False,
            img_height=height,
            img_width=width,
            stack_num=1,
            reward_clipping=False,
            use_fire_reset=False,
        )
        self._env = self._resets.submit(make).result()
        super().__init__(spec, tuple(action.name for action in self._env.ale.get_action_set()), 60 / atari.frame_skip)
        self._fire = self.actions.index("FIRE") if atari.auto_fire and "FIRE" in self.actions else None
        self._moves = list(np.arange(len(self.actions), dtype=np.int64)[:, None])
        self._starting: Future[tuple[Any, dict[str, Any]]] | None = None
        self._lives = 0
        self._new_life = False

    def start(self, seed: int | None) -> None:
        self._starting = self._resets.submit(self._env.reset, seed=seed)

    def send(self, action: int) -> None:
        self._env.send(self._moves[self._fire if self._new_life and self._fire is not None else action])

    def receive(self) -> Arrival:
        if self._starting is not None:
            frames, info = self._starting.result()
            arrival, self._starting, self._new_life = Arrival(frames[0, 0]), None, True
        else:
            frames, reward, terminated, truncated, info = self._env.recv()
            self._new_life = bool(info["lives"][0] < self._lives)
            arrival = Arrival(frames[0, 0], float(reward[0]), bool(terminated[0]), bool(truncated[0]), self._new_life)
        self._lives = int(info["lives"][0])
        return arrival

    def close(self) -> None:
        self._resets.shutdown()


class Cartridge(NamedTuple):
    """What an Atari game offers. The first mode and difficulty are the usual ones."""

    screen: tuple[int, ...]  # most are 210 by 160, but not all
    settings: dict[str, list[int]]  # the values of `mode` and `difficulty`


def _emulator(game: str) -> ale_py.ALEInterface:
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    emulator = ale_py.ALEInterface()
    emulator.loadROM(str(roms.get_rom_path(game)))
    return emulator


@cache
def cartridge(env_id: str) -> Cartridge:
    emulator = _emulator(_game(env_id))
    settings = {"mode": emulator.getAvailableModes(), "difficulty": emulator.getAvailableDifficulties()}
    return Cartridge(emulator.getScreenDims(), settings)


class VariantWorld(World):
    """`AtariWorld` in another mode or difficulty, which only ALE's plain interface has. It steps in the caller."""

    def __init__(self, spec: EnvSpec, atari: AtariSpec, game: str) -> None:
        offered = cartridge(spec.id).settings
        for name, value in spec.options.items():
            if name not in offered:
                raise UnknownNameError("Atari option", name, offered)
            if type(value) is not int or value not in offered[name]:
                raise InputError(f"{spec.id} has no {name} {value!r:.50}. Choose from: {offered[name]}.")
        self._atari, self._rom, self._ale = atari, str(roms.get_rom_path(game)), _emulator(game)
        self._ale.setFloat("repeat_action_probability", atari.sticky_actions)
        self._moves = self._ale.getLegalActionSet() if atari.full_action_space else self._ale.getMinimalActionSet()
        super().__init__(spec, tuple(move.name for move in self._moves), 60 / atari.frame_skip)
        self._fire = atari.auto_fire and "FIRE" in self.actions

    def start(self, seed: int | None) -> None:
        rng = np.random.default_rng(seed)
        self._ale.setInt("random_seed", int(rng.integers(2**31 - 1)))
        self._ale.loadROM(self._rom)  # which reads the seed, and forgets the mode
        for name, value in self.spec.options.items():
            getattr(self._ale, f"set{name.title()}")(value)
        self._ale.reset_game()
        for _ in range(rng.integers(self._atari.noop_max + 1)):
            self._ale.act(ale_py.Action.NOOP)
        self._arrival, self._new_life = Arrival(self._ale.getScreenRGB()), True

    def send(self, action: int) -> None:
        move = ale_py.Action.FIRE if self._new_life and self._fire else self._moves[action]
        lives, skip = self._ale.lives(), self._atari.frame_skip
        reward = sum(self._ale.act(move) for _ in range(skip - 1))
        before = self._ale.getScreenRGB()
        reward += self._ale.act(move)
        frame = np.maximum(before, self._ale.getScreenRGB()) if skip > 1 else self._ale.getScreenRGB()
        self._new_life = self._ale.lives() < lives
        self._arrival = Arrival(frame, float(reward), self._ale.game_over(), False, self._new_life)

    def receive(self) -> Arrival:
        return self._arrival

    def close(self) -> None:
        """The emulator holds nothing but memory."""


class GymWorld(World):
    """Any Gymnasium environment with image observations and discrete actions."""

    def __init__(self, spec: EnvSpec, **defaults: Any) -> None:
        defaults.update(spec.options)
        try:
            self._env = gymnasium.make(spec.id, **defaults)
        except (gymnasium.error.Error, ImportError, TypeError, ValueError, AssertionError) as error:
            _require_keywords(spec)
            own = isinstance(error, gymnasium.error.NameNotFound) and not {":", "/"} & set(spec.id)
            fix = f" If a module of yours registers it, write MODULE:{spec.id}" * own
            raise InputError(f"Gymnasium cannot make {spec.id}: {error}{fix}") from None
        actions = self._env.action_space
        try:
            self._key = _image_key(spec, self._env.observation_space)
            if not isinstance(actions, Discrete):
                raise InputError(
                    f"{spec.id} takes {type(actions).__name__} actions, and attnpolicy needs Discrete ones: "
                    "register the environment with a wrapper that offers a fixed set of actions."
                )
        except InputError:
            self._env.close()
            raise
        self._first = int(actions.start)
        meanings: list[str] = getattr(self._env.unwrapped, "get_action_meanings", list)()
        names = meanings if len(meanings) == actions.n else range(self._first, self._first + int(actions.n))
        super().__init__(spec, tuple(map(str, names)), self._env.metadata.get("render_fps") or 30)

    def _image(self, seen: Any) -> Pixels:
        """A copy with three channels: an environment may draw its next frame into the same array."""
        image = np.atleast_3d(seen if self._key is None else seen[self._key])
        return image.repeat(3, axis=2) if image.shape[2] == 1 else image.copy()

    def start(self, seed: int | None) -> None:
        self._arrival = Arrival(self._image(self._env.reset(seed=seed)[0]))

    def send(self, action: int) -> None:
        seen, reward, terminated, truncated, _ = self._env.step(self._first + action)
        if not math.isfinite(reward):
            raise InputError(
                f"{self.spec.id} gave the reward {reward}. Mend it so that every reward is a finite number."
            )
        self._arrival = Arrival(self._image(seen), float(reward), bool(terminated), bool(truncated))

    def receive(self) -> Arrival:
        return self._arrival

    def close(self) -> None:
        self._env.close()


def is_image(seen: Space[Any]) -> TypeGuard[Box]:
    """Whether observations are RGB or grey bytes, with any channels last."""
    return (
        isinstance(seen, Box) and seen.dtype == np.uint8 and len(seen.shape) > 1 and seen.shape[2:] in ((), (1,), (3,))
    )


def _image_key(spec: EnvSpec, seen: Space[Any]) -> str | None:
    """The entry of a dictionary observation that holds the frames, or None if observations are plain images."""
    key, images = spec.image_key, [k for k, part in seen.items() if is_image(part)] if isinstance(seen, Dict) else []
    if key is not None and images and key not in images:
        raise UnknownNameError(f"image of {spec.id}", key, images)
    if key is None and len(images) > 1:
        raise InputError(
            f"{spec.id} observes several images: {', '.join(images)}. Name one: --env '{spec.id}[{images[0]}]'"
        )
    if not (images or is_image(seen)):
        kind = f"{seen.dtype} arrays of shape {seen.shape}" if isinstance(seen, Box) else f"a {type(seen).__name__}"
        raise InputError(
            f"{spec.id} observes {kind}, not images. attnpolicy needs uint8 [height, width, 3] or "
            "[height, width]: register the environment with a wrapper that gives those."
        )
    if key is not None and not images:
        raise InputError(f"{spec.id} observes one image, not a dictionary. Leave out the key {key!r}.")
    return key or next(iter(images), None)


def _require_keywords(spec: EnvSpec) -> None:
    """Name the nearest valid keyword, where the environment's signature lists them all."""
    entry = gymnasium.registry.get(spec.id.rpartition(":")[2])
    with suppress(ImportError, AttributeError, TypeError):
        maker: Any = entry and entry.entry_point
        known = inspect.signature(load_env_creator(maker) if isinstance(maker, str) else maker).parameters
        unknown = sorted(spec.options.keys() - known.keys() - inspect.signature(gymnasium.make).parameters.keys())
        if unknown and known and all(parameter.kind != parameter.VAR_KEYWORD for parameter in known.values()):
            raise UnknownNameError(f"{spec.id} keyword", unknown[0], known) from None


def _atari_keywords(env_id: str) -> dict[str, Any] | None:
    """What ale-py registered under an id, or None for other environments."""
    entry = gymnasium.registry.get(env_id)
    return entry.kwargs if entry and entry.entry_point == f"{ale_py.env.__name__}:AtariEnv" else None


def _game(env_id: str) -> str:
    if (keywords := _atari_keywords(env_id)) is None:
        raise InputError(f"The settings do not fit {env_id}: Atari games take env.atari, and others env.options.")
    return str(keywords["game"])


def describe(env_id: str) -> EnvSpec:
    """Return the settings that an id, typed by the user, stands for. `Name-v0[key]` also names the image."""
    if env_id.endswith("]") and "[" in env_id:
        name, _, key = env_id[:-1].partition("[")
        return describe(name).changed(image_key=key.strip("'\" "))
    if env_id not in gymnasium.registry:  # Gymnasium makes these spellings too, but with none of our Atari settings
        bare = env_id.removeprefix("ale_py:")
        env_id = next(filter(_atari_keywords, (bare, f"{bare}-v5", f"ALE/{bare}-v5", f"{bare}-v4")), env_id)
    if ":" in env_id:
        look_in(Path.cwd())  # `module:Name-v0` may name a module in the current folder
    keywords = _atari_keywords(env_id)
    if keywords is None:
        return EnvSpec(id=env_id, options=next((e[2] for start, e in EXTRAS.items() if env_id.startswith(start)), {}))
    if keywords["frameskip"] not in (1, 4):
        raise InputError(f"{env_id} skips a random number of frames. Use the game's ALE/...-v5 or NoFrameskip id.")
    return EnvSpec(id=env_id, atari=AtariSpec(sticky_actions=keywords["repeat_action_probability"]))


def choose(policy: PolicySpec, env_id: str | None = None, max_steps: int | None = None, **atari: object) -> EnvSpec:
    """Return the environment to play: the policy's own, or the one named. `atari` overrides where not None."""
    spec = policy.env
    if env_id is not None:
        named = describe(env_id)
        if spec is not None and spec.id == named.id:
            spec = spec.changed(image_key=named.image_key or spec.image_key)
        else:
            if spec and spec.atari and named.atari:  # the policy's pace carries over to other games
                named = named.changed(atari=named.atari.changed(frame_skip=spec.atari.frame_skip))
            spec = named
    elif spec is None:
        raise InputError("The policy's spec names no environment. Pass one with --env, or test on --frames.")
    elif ":" in spec.id:
        raise InputError(f"The policy's environment would import a Python module. To allow it, pass --env {spec.id}")
    if changes := {key: value for key, value in atari.items() if value is not None}:
        if spec.atari is None:
            raise InputError(f"{spec.id} is not an Atari game, so it has no {' or '.join(changes)}.")
        spec = spec.changed(atari=spec.atari.changed(**changes))
    return spec if max_steps is None else spec.changed(max_steps=max_steps)


def _make(spec: EnvSpec) -> World:
    if spec.atari is not None:
        return (VariantWorld if spec.options else AtariWorld)(spec, spec.atari, _game(spec.id))
    if _atari_keywords(spec.id) is not None:
        raise InputError(f"{spec.id} is an Atari game, so its settings need env.atari.")
    for start, (extra, modules, _) in EXTRAS.items():
        if spec.id.startswith(start) and not all(map(find_spec, modules)):
            raise InputError(f"{spec.id} needs the `{extra}` extra: in a checkout, pip install '.[{extra}]'")
    if spec.id.startswith("Vizdoom"):
        from attnpolicy.doom import DoomWorld

        return DoomWorld(spec)
    return GymWorld(spec)


@contextmanager
def open_worlds(spec: EnvSpec, count: int) -> Iterator[list[World]]:
    """Make `count` copies of an environment, and close them afterwards."""
    with ExitStack() as stack:
        yield [stack.enter_context(closing(_make(spec))) for _ in range(count)]
