"""Play a suite's conditions and random play on the same seeds, and judge them."""

import time
from collections import deque
from collections.abc import Callable
from importlib.metadata import version

from attnpolicy.envs import choose, describe, open_worlds
from attnpolicy.errors import InputError
from attnpolicy.frames import Pixels
from attnpolicy.pictures import panels
from attnpolicy.policy import Policy
from attnpolicy.rollout import WORLDS, Game, Step, rollout, seed_range
from attnpolicy.spec import AtariSpec, EnvSpec, PolicySpec

from .report import ConditionResult, Report
from .statistics import judge, judge_clean, worst
from .suites import CLEAN, Suite, find_suite

CLIP_FRAMES = 40
CLIP_END = 120  # the step of a condition's first game at which its clip ends, unless the game ends sooner


def env_to_test(
    policy: PolicySpec, env_id: str | None = None, max_steps: int | None = None, sticky_actions: float | None = None
) -> EnvSpec:
    """Like `choose`, but Atari has sticky actions unless told otherwise: without them, games repeat."""
    env = choose(policy, env_id, max_steps, sticky_actions=sticky_actions)
    if env.atari is None or sticky_actions is not None:
        return env
    usual = describe(env_id).atari if env_id else None
    return env.changed(atari=env.atari.changed(sticky_actions=(usual or AtariSpec()).sticky_actions))


def run_suite(
    policy: Policy,
    suite: Suite | str = "paper",
    *,
    env: EnvSpec | None = None,
    episodes: int = 25,
    seed: int = 0,
    threshold: float = 0.9,
    watch: Callable[[list[Step]], None] | None = None,
) -> Report:
    """Test a local or served policy in `env`, by default its own. `watch` sees every step."""
    if not 0 <= threshold <= 1:
        raise InputError(f"The threshold is a share of the score, from 0 to 1, not {threshold}. For 90%, pass 0.9.")
    suite = find_suite(suite) if isinstance(suite, str) else suite
    env = env or env_to_test(policy.spec)
    seeds = seed_range(seed, episodes)
    conditions = (CLEAN, *suite.conditions)
    played = [[Game(seed, condition.perturbation) for seed in seeds] for condition in conditions]
    random = [Game(seed, epsilon=1) for seed in seeds]
    games = [game for row in (*played, random) for game in row]
    clips: dict[Game, deque[Pixels]] = {row[0]: deque(maxlen=CLIP_FRAMES) for row in played}
    for game in clips:
        game.saliency = "attention" if policy.spec.attention else None

    began = time.monotonic()
    ends: dict[Game, tuple[float, bool, int]] = {}
    with open_worlds(env, min(WORLDS, len(games))) as worlds:
        for steps in rollout(policy, worlds, games):
            for step in steps:
                if step.game in clips and step.index <= CLIP_END:
                    clips[step.game].append(
                        panels(policy.spec.frames, step.frame, step.observation, step.decision.saliency)
                    )
                else:
                    step.game.saliency = None
                if step.last:
                    ends[step.game] = step.score, step.truncated, step.index
            if watch:
                watch(steps)

    clean_returns, random_returns = ([ends[game][0] for game in row] for row in (played[0], random))
    results = []
    for condition, row in zip(conditions, played, strict=True):
        returns, truncated, lengths = zip(*(ends[game] for game in row), strict=True)
        if condition is CLEAN:
            judgement = judge_clean(returns, random_returns)
        else:
            judgement = judge(returns, clean_returns, random_returns, threshold)
        results.append(
            ConditionResult(
                name=condition.name,
                description=condition.description,
                returns=returns,
                truncated=truncated,
                steps=lengths,
                clip=tuple(clips[row[0]]),
                **judgement._asdict(),
            )
        )
    return Report(
        verdict=worst(result.verdict for result in results),
        policy=policy.name,
        suite=suite.name,
        threshold=threshold,
        conditions=tuple(results),
        random_returns=tuple(random_returns),
        seeds=tuple(seeds),
        env=env,
        spec=policy.spec,
        seconds=round(time.monotonic() - began, 1),
        attnpolicy=version("attnpolicy"),
    )
