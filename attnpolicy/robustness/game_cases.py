"""A failure in one game: choosing the game, shrinking it, and playing it beside the clean one."""

import hashlib
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import zip_longest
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


def show_game(policy: Policy, game: InGame, seed: int, perturbation: Perturbation | None) -> Showing:
    """Play clean and perturbed in step. The clip ends soon after the perturbed game falls behind."""
    shots: deque[list[tuple[Pixels, str]]] = deque(maxlen=CLIP_FRAMES)
    behind: int | None = None
    with open_worlds(game.env, 1) as [home], open_changed(game.env, game.change, 1) as [there]:
        clean, perturbed = runs = _Run(policy, home, seed, None), _Run(policy, there, seed, perturbation)
        for index, _ in enumerate(zip_longest(*runs)):
            if behind is None and (perturbed.latest.score < clean.latest.score or perturbed.latest.last):
                behind = index
            if behind is None or index <= behind + AFTER:
                shots.append(
                    [
                        (thumbnail(run.latest.frame), f"{name} {run.latest.score:+g}, step {run.latest.index}")
                        for name, run in zip(("clean", "perturbed"), runs, strict=True)
                    ]
                )
    trace = Trace(clean=clean.latest.score, perturbed=perturbed.latest.score, digest=perturbed.digest)
    cause = perturbation.description if perturbation else "The changed environment"
    summary = f"{cause}: seed {seed} scores {trace.perturbed:+g}, against {trace.clean:+g} clean."
    return Showing(trace, trace.perturbed < game.floor, summary, [side_by_side(shot) for shot in shots], home.rate)
