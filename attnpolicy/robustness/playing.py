"""Playing a test's games, in this process or in a worker's."""

from collections import deque
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import NamedTuple

from attnpolicy.frames import Pixels
from attnpolicy.pictures import embed, panels
from attnpolicy.policy import Policy
from attnpolicy.rollout import Game, Step, rollout
from attnpolicy.spec import EnvSpec

from .behaviour import Tally, Twin, saliency_of, shadow
from .journal import Outcome
from .perturbations import Perturbation
from .steady import steadied
from .transfer import Change, open_changed

CLIP_END = 120  # the step of a condition's first game at which its clip ends, unless the game ends sooner


class Fixture(NamedTuple):
    """One game to play, under the journal's key for its condition."""

    key: str
    seed: int
    random: bool
    clip_frames: int


class Round(NamedTuple):
    """Games in one environment."""

    env: EnvSpec
    change: Change
    perturbations: dict[str, Perturbation]  # by key, for the conditions that have one
    fixtures: Iterable[Fixture]
    size: int


class _Playing:
    """What is kept of a game while it runs."""

    def __init__(self, policy: Policy, fixture: Fixture, perturbation: Perturbation | None) -> None:
        self.fixture, self.spec, self._saliency = fixture, policy.spec, saliency_of(policy)
        self.game = Game(fixture.seed, perturbation, epsilon=float(fixture.random))
        self.twin = Twin(policy, fixture.seed) if perturbation else None
        self._clip: deque[Pixels] = deque(maxlen=fixture.clip_frames)
        self._ask(0)

    def _ask(self, index: int) -> None:
        wanted = (self._clip.maxlen and index <= CLIP_END) or (self.twin and self.twin.weight(index))
        self.game.saliency = self._saliency if wanted else None

    def see(self, step: Step) -> None:
        if self._clip.maxlen and step.index <= CLIP_END:
            self._clip.append(panels(self.spec.frames, step.frame, step.observation, step.decision.saliency))
        self._ask(step.index + 1)

    def outcome(self, last: Step) -> Outcome:
        tally = self.twin.tally if self.twin else Tally()
        return Outcome(last.score, last.truncated, last.index, tally, embed(self._clip) if self._clip else "")

    def close(self) -> None:
        if self.twin:
            self.twin.episode.close()


def play(policy: Policy, games: Round, worlds: int) -> Generator[tuple[list[Step], list[tuple[Fixture, Outcome]]]]:
    """Yield the rollout loop's steps, with the games that they ended."""
    policy, running = steadied(policy), dict[Game, _Playing]()

    def begin(fixture: Fixture) -> Game:
        playing = _Playing(policy, fixture, games.perturbations.get(fixture.key))
        running[playing.game] = playing
        return playing.game

    try:
        with (
            open_changed(games.env, games.change, min(games.size, worlds)) as opened,
            closing(rollout(policy, opened, map(begin, games.fixtures), shifts=2 if games.env.atari else 1)) as loop,
        ):
            for steps in loop:
                shadow(policy, [(twin, s) for s in steps if (twin := running[s.game].twin) and not s.last])
                ended = []
                for step in steps:
                    running[step.game].see(step)
                    if step.last:
                        with closing(running.pop(step.game)) as over:
                            ended.append((over.fixture, over.outcome(step)))
                yield steps, ended
    finally:
        for playing in running.values():
            playing.close()
