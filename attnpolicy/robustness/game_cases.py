"""A failure in one game: choosing the game, shrinking it, and playing it beside the clean one."""

import hashlib
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice, repeat
from statistics import fmean

from attnpolicy.envs import World, open_worlds
from attnpolicy.frames import Pixels
from attnpolicy.pictures import side_by_side, thumbnail
from attnpolicy.policy import Policy
from attnpolicy.rollout import Game, Step, rollout

from .cases import InGame, NoCaseError, Showing, Trace
from .perturbations import Perturbation
from .report import ConditionResult
from .shrink import shrink
from .transfer import open_changed

CLIP_FRAMES = 60
AFTER = 10  # steps that the clip goes on for, once the perturbed game has fallen behind


def choose_game(result: ConditionResult, clean: Sequence[float], random: Sequence[float]) -> tuple[int, float]:
    """Return the place of the game that lost most, and the score under which it counts as lost.

    That is the clean game's score, less what the threshold allows. Where it can be, it is also under every clean
    game's score, since any small change sends a chaotic game down another path.
    """
    assert result.threshold is not None
    allowed = (1 - result.threshold) * (fmean(clean) - fmean(random))
    floors = [score - allowed + fmean(result.random_returns or random) - fmean(random) for score in clean]
    at = max(range(len(clean)), key=lambda at: floors[at] - result.returns[at])
    floor = min(floors[at], *clean) if result.returns[at] < min(clean) else floors[at]
    return at, round(floor, 9)


class _Run:
    """One game, alone in its batches, so that its arithmetic is the same every time."""

    def __init__(self, policy: Policy, world: World, seed: int, perturbation: Perturbation | None) -> None:
        self._loop = rollout(policy, [world], [Game(seed, perturbation)])
        self._digest = hashlib.sha256()

    def __iter__(self) -> Iterator[Step]:
        for [step] in self._loop:
            self._digest.update(step.observation.tobytes() + f"{step.action} {step.reward}".encode())
            self.latest = step
            yield step

    @property
    def digest(self) -> str:
        return self._digest.hexdigest()[:16]


def shrink_game(
    policy: Policy, game: InGame, seed: int, perturbation: Perturbation | None
) -> tuple[Perturbation | None, Showing]:
    with open_changed(game.env, game.change, 1) as [world]:

        @cache
        def trial(candidate: Perturbation | None) -> tuple[bool, int, str]:
            deque(run := _Run(policy, world, seed, candidate), maxlen=0)
            return run.latest.score < game.floor, run.latest.index, run.digest

        if perturbation is None or (game.change and trial(None)[0]):
            perturbation = None
        elif trial(perturbation)[0]:
            perturbation = shrink(perturbation, lambda tried: trial(tried)[0], lambda tried: (0, trial(tried)[1]))
        digest = trial(perturbation)[2]
    showing = show_game(policy, game, seed, perturbation)
    if not showing.fails or showing.trace.digest != digest:
        raise NoCaseError(
            f"Seed {seed} does not give the same game twice: the environment or policy has other randomness."
        )
    return perturbation, showing


def _tile(name: str, step: Step) -> tuple[Pixels, str]:
    return thumbnail(step.frame), f"{name} {step.score:+g}, step {step.index}"


def show_game(policy: Policy, game: InGame, seed: int, perturbation: Perturbation | None) -> Showing:
    """Play clean and perturbed, in one world at a time. The clip ends soon after the perturbed game falls behind."""
    with open_worlds(game.env, 1) as [home]:
        scores = [step.score for step in _Run(policy, home, seed, None)]
    right: deque[tuple[Pixels, str]] = deque(maxlen=CLIP_FRAMES)
    end = sys.maxsize
    with open_changed(game.env, game.change, 1) as [there]:
        for step in (perturbed := _Run(policy, there, seed, perturbation)):
            if step.index <= end:
                right.append(_tile("perturbed", step))
            if step.score < scores[min(step.index, len(scores) - 1)]:
                end = min(end, step.index + AFTER)
    shown = min(end, perturbed.latest.index) + 1
    with open_worlds(game.env, 1) as [home]:
        steps = islice(_Run(policy, home, seed, None), shown)
        left = deque((_tile("clean", step) for step in steps), maxlen=len(right))
    left.extend(repeat(left[-1], max(0, shown - len(scores))))  # a clean game that is over stays on its last frame
    clip = [side_by_side(pair) for pair in zip(left, right, strict=False)]
    trace = Trace(clean=scores[-1], perturbed=perturbed.latest.score, digest=perturbed.digest)
    cause = perturbation.description if perturbation else "The changed environment"
    summary = f"{cause}: seed {seed} scores {trace.perturbed:+g}, against {trace.clean:+g} clean."
    return Showing(trace, trace.perturbed < game.floor, summary, clip, home.rate)
