"""The one rollout loop. Training, playing, evaluating and testing all consume it."""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from attnpolicy.envs import Arrival, World
from attnpolicy.errors import InputError
from attnpolicy.frames import Pixels
from attnpolicy.policy import Decision, Episode, Policy
from attnpolicy.turn import Saliency

if TYPE_CHECKING:
    from attnpolicy.robustness.perturbations import Perturbation

MAX_SEED = 2**31 - 1  # the emulator's seed is a C int
MAX_GAMES = 100_000
MIN_SHIFT = 3  # games: below that, one batch is quicker
WORLDS = 16  # games at once when playing and testing: enough to batch the network and keep the emulators busy


@dataclass(eq=False)
class Game:
    """A game to play. Its seed alone fixes the world, the perturbation's draws and the random actions."""

    seed: int
    perturbation: "Perturbation | None" = None
    saliency: Saliency | None = None  # a consumer may change this and `epsilon` between steps
    epsilon: float = 0.0  # how often a random action replaces the policy's
    reseed: bool = True  # False lets the world's random stream go on, which is quicker in Atari


@dataclass(frozen=True, slots=True, eq=False)
class Step:
    """One frame of one game, and what was made of it."""

    game: Game
    index: int  # actions taken before this frame
    frame: Pixels  # as the policy saw it, perturbed
    clean: Pixels  # as the world showed it
    reward: float  # unclipped, for the action that led here
    score: float  # the whole game's, so far
    terminated: bool
    truncated: bool
    life_lost: bool
    observation: Pixels  # the stack that the network was given
    decision: Decision
    action: int  # what the world was sent, as the policy's index; nothing is sent after a last frame

    @property
    def last(self) -> bool:
        return self.terminated or self.truncated


Watch = Callable[[list[Step]], None]


class _Table:
    """A game in progress on one world."""

    def __init__(self, world: World, game: Game, episode: Episode) -> None:
        self.world, self.game, self.episode = world, game, episode
        self.action_rng = np.random.default_rng(game.seed).spawn(2)[1]  # the world may draw from the seed itself
        self.effect = game.perturbation and game.perturbation.start(game.seed)
        self.index, self.score = 0, 0.0
        world.start(game.seed if game.reseed else None)

    def look(self) -> Arrival:
        arrival = self.world.receive()
        self.clean = arrival.frame
        return arrival._replace(frame=self.effect.frame(arrival.frame, self.index)) if self.effect else arrival

    def move(self, arrival: Arrival, decision: Decision, world_actions: Sequence[int]) -> Step:
        frame, reward, terminated, truncated, life_lost = arrival
        truncated = not terminated and (truncated or self.index >= self.world.spec.max_steps)
        action = decision.action
        if self.game.epsilon and self.action_rng.random() < self.game.epsilon:
            action = int(self.action_rng.integers(len(world_actions)))
        if self.effect:
            action = self.effect.action(action, self.index)
        if not (terminated or truncated):
            self.world.send(world_actions[action])
        self.score += reward
        self.index += 1
        stack = self.episode.observation
        assert stack is not None
        return Step(
            self.game,
            self.index - 1,
            frame,
            self.clean,
            reward,
            self.score,
            terminated,
            truncated,
            life_lost,
            stack,
            decision,
            action,
        )


def seed_range(first: int, count: int) -> range:
    """The seeds of `count` games."""
    if not 1 <= count <= MAX_GAMES:
        raise InputError(f"The number of episodes must be 1 to {MAX_GAMES:,}, not {count}.")
    if not 0 <= first <= MAX_SEED - count:
        raise InputError(f"The seed must be 0 to {MAX_SEED - count}, not {first}.")
    return range(first, first + count)


def match_actions(policy: Sequence[str], world: World) -> list[int]:
    """Return the world's index for each of the policy's actions, going by name."""
    if tuple(policy) == world.actions:
        return list(range(len(policy)))
    if missing := [name for name in policy if name not in world.actions]:
        raise InputError(
            f"The policy can choose {', '.join(missing)}, but {world.spec.id} has only {', '.join(world.actions)}. "
            "Play it in an environment that has its actions."
        )
    return [world.actions.index(name) for name in policy]


def _advance(policy: Policy, tables: Sequence[_Table], world_actions: Sequence[int]) -> list[Step]:
    arrivals = [table.look() for table in tables]
    decisions = policy.act(
        [table.episode for table in tables],
        [arrival.frame for arrival in arrivals],
        saliency=[table.game.saliency for table in tables],
        reward=[arrival.reward for arrival in arrivals],
    )
    return [t.move(a, d, world_actions) for t, a, d in zip(tables, arrivals, decisions, strict=True)]


def rollout(policy: Policy, worlds: Sequence[World], games: Iterable[Game], shifts: int = 1) -> Generator[list[Step]]:
    """Play each game to its end, as many at once as there are worlds, and yield a step of each that is running.

    A new game takes the place in the list of the one that ended. The worlds step while the consumer works.
    With two `shifts` they also step while the policy does: it decides for one half of them at a time.
    """
    world_actions = match_actions(policy.spec.actions, worlds[0])
    waiting = iter(games)
    tables = [_Table(world, game, policy.episode()) for world, game in zip(worlds, waiting, strict=False)]
    try:
        while tables:
            size = -(-len(tables) // shifts) if len(tables) >= shifts * MIN_SHIFT else len(tables)
            groups = (tables[at : at + size] for at in range(0, len(tables), size))
            steps = [step for group in groups for step in _advance(policy, group, world_actions)]
            yield steps
            for at, step in enumerate(steps):
                if step.last:
                    tables[at].episode.close()
                    if game := next(waiting, None):
                        tables[at] = _Table(tables[at].world, game, policy.episode())
            tables = [table for table in tables if not table.episode.closed]
    finally:
        for table in tables:
            table.episode.close()


def scores(
    policy: Policy, worlds: Sequence[World], seeds: Iterable[int], watch: Watch | None = None, epsilon: float = 0
) -> tuple[float, ...]:
    """Play a game on each seed, and return their scores in that order."""
    found = {Game(seed, epsilon=epsilon): 0.0 for seed in seeds}
    for steps in rollout(policy, worlds, list(found), shifts=2 if worlds[0].spec.atari else 1):
        found |= {step.game: step.score for step in steps if step.last}
        if watch:
            watch(steps)
    return tuple(found.values())
