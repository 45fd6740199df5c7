"""Testing in live games: every condition and random play on the same seeds."""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cache
from importlib.metadata import version
from typing import Any, NamedTuple

from attnpolicy.policy import Policy
from attnpolicy.rollout import Watch, match_actions
from attnpolicy.spec import EnvSpec
from attnpolicy.terminal import GamesBar, say

from .behaviour import figures
from .bench import Bench
from .cases import Case, InGame, Showing
from .crew import Crew
from .game_cases import choose_game, shrink_game
from .journal import Journal, Outcome, key_of
from .own import source_digest
from .playing import Fixture, Round, play
from .report import ConditionResult
from .statistics import Judgement, judge, judge_clean
from .suites import CLEAN, Condition
from .transfer import Change, open_changed

CLIP_FRAMES = 30
MAX_CLIPS = 8  # with more conditions, each gets a still, to keep the page small


class _Lane(NamedTuple):
    """All the episodes of one condition, or of random play in its environment."""

    condition: Condition
    random: bool
    key: str
    clip_frames: int = 0


class Schedule(NamedTuple):
    """Which games to play, and how."""

    env: EnvSpec
    seeds: range
    worlds: int
    journal: Journal
    watch: Watch | None = None
    crew: Crew | None = None  # without one, the games are played in this process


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
        rounds = [games for change, lanes in groups if (games := self._round(change, lanes)).size]
        left = sum(games.size for games in rounds)
        total = sum(len(lanes) for _, lanes in groups) * len(self._schedule.seeds)
        if pictures and left < total and not self.quiet:
            say(f"Resuming: {total - left:,} of {total:,} episodes are kept from an interrupted test.")
        with GamesBar(title, left, self.quiet, self.env.max_steps) as bar:
            if self._schedule.crew:
                self._schedule.crew.play(rounds, self._schedule.worlds, self._schedule.journal, bar)
            else:
                for games in rounds:
                    self._play(games, bar)
        return [self._judge(self._lane(condition)) for condition in conditions]

    def _round(self, change: Change, lanes: Sequence[_Lane]) -> Round:
        """Conditions take turns, so that the emulators work while a slow one is drawn. Short random games come last."""
        seeds, outcomes = self._schedule.seeds, self._schedule.journal.outcomes
        fixtures = (
            Fixture(lane.key, seed, random, lane.clip_frames * (seed == seeds[0]))
            for random in (False, True)
            for seed in seeds
            for lane in lanes
            if lane.random == random and seed not in outcomes(lane.key)
        )
        perturbations = {lane.key: lane.condition.perturbation for lane in lanes if lane.condition.perturbation}
        return Round(self.env, change, perturbations, fixtures, sum(1 for lane in lanes for _ in self._left(lane)))

    def _play(self, games: Round, bar: GamesBar) -> None:
        with closing(play(self.policy, games, self._schedule.worlds)) as loop:
            for steps, ended in loop:
                for fixture, outcome in ended:
                    self._schedule.journal.add(fixture.key, fixture.seed, outcome)
                bar.watch(steps)
                if self._schedule.watch:
                    self._schedule.watch(steps)

    def _judge(self, lane: _Lane) -> ConditionResult:
        condition = lane.condition
        returns, truncated, steps, tallies, pictures = zip(*self._outcomes(lane), strict=True)
        clean, random = self._returns(self._clean), self._returns(self._random)
        there = self._returns(self._random_lane(condition.env)) if condition.env else None
        if condition is CLEAN and all(truncated) and clean == random:
            judgement = Judgement(
                "inconclusive", "Every game was cut short, level with random play. Raise --max-steps."
            )
        elif condition is CLEAN:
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
