"""Testing in live games: every condition and random play on the same seeds."""

import json
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import cache
from importlib.metadata import version
from typing import Any, NamedTuple

from attnpolicy.frames import Pixels
from attnpolicy.pictures import embed, panels
from attnpolicy.policy import Policy
from attnpolicy.rollout import Game, Step, match_actions, rollout
from attnpolicy.spec import EnvSpec
from attnpolicy.terminal import GamesBar, say

from .behaviour import Tally, Twin, figures, saliency_of, shadow
from .bench import Bench
from .cases import Case, InGame, Showing
from .game_cases import choose_game, shrink_game
from .journal import Journal, Outcome, key_of
from .own import source_digest
from .report import ConditionResult
from .statistics import judge, judge_clean
from .suites import CLEAN, Condition
from .transfer import Change, open_changed

CLIP_FRAMES = 30
CLIP_END = 120  # the step of a condition's first game at which its clip ends, unless the game ends sooner
MAX_CLIPS = 8  # with more conditions, each gets a still, to keep the page small

Watch = Callable[[list[Step]], None]


class _Lane(NamedTuple):
    """All the episodes of one condition, or of random play in its environment."""

    condition: Condition
    random: bool
    key: str
    clip_frames: int = 0


class _Playing:
    """What is kept of a game while it runs."""

    def __init__(self, policy: Policy, lane: _Lane, seed: int, clip_frames: int) -> None:
        self.lane, self.spec, self._saliency = lane, policy.spec, saliency_of(policy)
        self.game = Game(seed, lane.condition.perturbation, epsilon=float(lane.random))
        self.twin = Twin(policy, seed) if lane.condition.perturbation else None
        self._clip: deque[Pixels] = deque(maxlen=clip_frames)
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


class Schedule(NamedTuple):
    """Which games to play, and how."""

    env: EnvSpec
    seeds: range
    worlds: int
    journal: Journal
    watch: Watch | None = None


class Games(Bench):
    env: EnvSpec

    def __init__(self, policy: Policy, source: str, threshold: float, quiet: bool, schedule: Schedule) -> None:
        super().__init__(policy, source, threshold, quiet)
        self.env, self._schedule = schedule.env, schedule
        settings = policy.spec.model_dump_json(), self.env.model_dump_json()
        self._facts = version("attnpolicy"), policy.name, policy.version, *settings
        self._source_digest = cache(source_digest)  # a file may be edited while the test runs
        self._clean, self._random = self._lane(CLEAN), self._random_lane({})

    def _lane(self, condition: Condition, random: bool = False) -> _Lane:
        perturbation = condition.perturbation
        code = self._source_digest(perturbation, self.env.id)
        key = key_of(self._facts, code, condition.name, repr(perturbation), dict(condition.env), random)
        return _Lane(condition, random, key)

    def _random_lane(self, change: Change) -> _Lane:
        return self._lane(Condition("random play", "", env=change), random=True)

    def _outcomes(self, lane: _Lane) -> list[Outcome]:
        return [self._schedule.journal.outcomes(lane.key)[seed] for seed in self._schedule.seeds]

    def _returns(self, lane: _Lane) -> tuple[float, ...]:
        return tuple(outcome.score for outcome in self._outcomes(lane))

    def _left(self, lane: _Lane) -> Iterator[int]:
        return (seed for seed in self._schedule.seeds if seed not in self._schedule.journal.outcomes(lane.key))

    def measure(self, conditions: Sequence[Condition], title: str, pictures: bool = False) -> list[ConditionResult]:
        clip_frames = pictures * (CLIP_FRAMES if len(conditions) <= MAX_CLIPS else 1)
        groups = [
            (change, [*(self._lane(c)._replace(clip_frames=clip_frames) for c in group), self._random_lane(change)])
            for change, group in _by_change(conditions)
        ]
        left = [sum(1 for lane in group for _ in self._left(lane)) for _, group in groups]
        total = sum(len(group) for _, group in groups) * len(self._schedule.seeds)
        if pictures and sum(left) < total and not self.quiet:
            say(f"Resuming: {total - sum(left):,} of {total:,} episodes are kept from an interrupted test.")
        with GamesBar(title, sum(left), self.quiet) as bar:
            for (change, group), count in zip(groups, left, strict=True):
                if count:
                    self._play(change, group, min(count, self._schedule.worlds), bar)
        return [self._judge(self._lane(condition)) for condition in conditions]

    def _play(self, change: Change, lanes: Sequence[_Lane], width: int, bar: GamesBar) -> None:
        running: dict[Game, _Playing] = {}

        def games() -> Iterator[Game]:
            for lane in lanes:
                for seed in self._left(lane):
                    playing = _Playing(self.policy, lane, seed, lane.clip_frames * (seed == self._schedule.seeds[0]))
                    running[playing.game] = playing
                    yield playing.game

        try:
            with (
                open_changed(self.env, change, width) as worlds,
                closing(rollout(self.policy, worlds, games(), shifts=2 if self.env.atari else 1)) as loop,
            ):
                for steps in loop:
                    shadow(self.policy, [(twin, s) for s in steps if (twin := running[s.game].twin) and not s.last])
                    for step in steps:
                        running[step.game].see(step)
                        if step.last:
                            with closing(running.pop(step.game)) as ended:
                                self._schedule.journal.add(ended.lane.key, step.game.seed, ended.outcome(step))
                    bar.watch(steps)
                    if self._schedule.watch:
                        self._schedule.watch(steps)
        finally:
            for playing in running.values():
                playing.close()

    def _judge(self, lane: _Lane) -> ConditionResult:
        condition = lane.condition
        returns, truncated, steps, tallies, pictures = zip(*self._outcomes(lane), strict=True)
        clean, random = self._returns(self._clean), self._returns(self._random)
        there = self._returns(self._random_lane(condition.env)) if condition.env else None
        if condition is CLEAN:
            judgement = judge_clean(clean, random)
        else:
            judgement = judge(returns, clean, random, condition.threshold_or(self.threshold), there)
        return self._result(
            condition,
            judgement,
            retention=judgement.figure,
            returns=returns,
            truncated=truncated,
            steps=steps,
            random_returns=there,
            picture=pictures[0],
            **figures(self.policy, tallies),
        )

    def pin_down(self, condition: Condition, result: ConditionResult) -> tuple[Case, Showing]:
        at, floor = choose_game(result, self._returns(self._clean), self._returns(self._random))
        seed, game = self._schedule.seeds[at], InGame(env=self.env, change=dict(condition.env), floor=floor)
        shrunk, showing = shrink_game(self.policy, game, seed, condition.perturbation)
        return self._case(condition, shrunk, showing, seed=seed, game=game), showing

    def facts(self) -> dict[str, Any]:
        return {"env": self.env, "seeds": tuple(self._schedule.seeds), "random_returns": self._returns(self._random)}


def rehearse(policy: Policy, env: EnvSpec, conditions: Sequence[Condition]) -> None:
    """Meet each mistake in a condition now, and not after the others have been played."""
    for change, group in _by_change(conditions):
        with open_changed(env, change, 1) as [world]:
            match_actions(policy.spec.actions, world)
            world.start(0)
            frame = world.receive().frame
            for perturbation in filter(None, (condition.perturbation for condition in group)):
                perturbation(frame)


def _by_change(conditions: Sequence[Condition]) -> list[tuple[Change, list[Condition]]]:
    groups: dict[str, list[Condition]] = {}
    for condition in conditions:
        groups.setdefault(json.dumps(dict(condition.env), sort_keys=True), []).append(condition)
    return [(group[0].env, group) for group in groups.values()]
