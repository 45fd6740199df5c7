"""A whole test: judge a suite's conditions, search for limits, and shrink the worst failures."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from importlib.metadata import version
from pathlib import Path

from attnpolicy.envs import choose, describe
from attnpolicy.errors import AttnPolicyError, InputError
from attnpolicy.files import writable
from attnpolicy.jobs.pool import check_pool, open_pool
from attnpolicy.pictures import embed
from attnpolicy.policy import Policy
from attnpolicy.rollout import WORLDS, Watch, seed_range
from attnpolicy.sources import open_policy
from attnpolicy.spec import AtariSpec, EnvSpec, PolicySpec
from attnpolicy.terminal import say

from . import journal
from .bench import Bench
from .cases import NoCaseError
from .crew import Crew, Player, code_behind
from .footage import Footage
from .games import Games, Schedule, rehearse
from .limits import find_limits
from .own import import_all
from .report import ConditionResult, Report
from .screening import Reel
from .statistics import worst
from .suite_files import Extra, assemble
from .suites import CLEAN, EPISODES, THRESHOLD, Condition, Suite, check_threshold

CASES = 5
MAX_WORLDS = 1024
PATIENCE = 600  # seconds that a test waits for a cluster that has no workers
NO_VERSION = ("", "unversioned")  # such a policy may have changed since an interruption, so its tests start afresh

Name = str | os.PathLike[str]


def env_to_test(
    policy: PolicySpec, env_id: str | None = None, max_steps: int | None = None, sticky_actions: float | None = None
) -> EnvSpec:
    """Like `choose`, but Atari has sticky actions unless told otherwise: without them, games repeat."""
    env = choose(policy, env_id, max_steps, sticky_actions=sticky_actions)
    if env.atari is None or sticky_actions is not None:
        return env
    usual = describe(env_id).atari if env_id else None
    return env.changed(atari=env.atari.changed(sticky_actions=(usual or AtariSpec()).sticky_actions))


@contextmanager
def opened(policy: Policy | Name, env_id: str | None) -> Iterator[Policy]:
    """Hold a policy at one version. One that was opened by name is closed afterwards, and the caller's own is not."""
    with nullcontext(policy) if isinstance(policy, Policy) else open_policy(os.fspath(policy), env_id) as held:
        before = held.pin()
        try:
            yield held
        finally:
            held.pin(before)


def run_suite(
    policy: Policy | Name,
    suite: Suite | Name | None = None,
    *,
    perturb: Extra | Sequence[Extra] = (),
    env: EnvSpec | str | None = None,
    frames: Name | None = None,
    episodes: int | None = None,
    threshold: float | None = None,
    seed: int = 0,
    max_steps: int | None = None,
    sticky_actions: float | None = None,
    every: int = 1,
    find_limit: bool = False,
    cases: int = CASES,
    imports: Iterable[str] = (),
    worlds: int = WORLDS,
    workers: int | None = None,
    cluster: str | None = None,
    out: Name | None = None,
    resume: bool = True,
    command: str | None = None,
    quiet: bool = True,
    watch: Watch | None = None,
) -> Report:
    """Test a policy in `env`, by default its own, or on the recording `frames`. The keywords are `test`'s options.

    With `out`, finished episodes are kept there until the report is, and that names `command` as the way to rerun it.
    `watch` sees every step of every game.
    """
    began = time.monotonic()
    check_threshold(threshold)
    if cases < 0 or not 1 <= worlds <= MAX_WORLDS:
        raise InputError(f"--cases is 0 or more, and --worlds is 1 to {MAX_WORLDS:,}.")
    if frames is None and every != 1:
        raise InputError("--every is for a recording. In a game, use --transfer repeat_actions=N.")
    if frames is not None and (episodes is not None or sticky_actions is not None):
        raise InputError("A recording is replayed once as it is, so it takes no --episodes or --sticky-actions.")
    check_pool(workers, cluster)
    shared = cluster is not None or workers not in (None, 1)
    if shared and frames is not None:
        raise InputError("A recording is tested in one process, so it takes no --workers or --cluster.")
    if shared and watch:
        raise InputError("`watch` cannot see the steps of other processes. Leave it out, or test without workers.")
    imported = import_all([imports] if isinstance(imports, str) else imports)
    env_id = env.id if isinstance(env, EnvSpec) else env
    with ExitStack() as stack:
        playing = stack.enter_context(opened(policy, env_id))
        place = None if frames is not None else _place(playing.spec, env, max_steps, sticky_actions)
        extras = perturb if isinstance(perturb, Sequence) and not isinstance(perturb, str) else [perturb]
        suite = assemble(suite, extras, place, imported)
        threshold = next(given for given in (threshold, suite.threshold, THRESHOLD) if given is not None)
        seeds = seed_range(seed, next(given for given in (episodes, suite.episodes, EPISODES) if given is not None))
        source = (playing.source or playing.name) if isinstance(policy, Policy) else os.fspath(policy)
        conditions = CLEAN, *suite.conditions
        folder = None if out is None else writable(Path(out))
        resumable = place is not None and playing.version not in NO_VERSION
        kept = journal.Journal(folder / journal.NAME if folder and resumable else None, resume)
        bench: Bench
        if place is None:
            assert frames is not None
            bench = Footage(playing, source, threshold, quiet, Reel(os.fspath(frames), seed, every, max_steps))
            where = f"on {frames}: suite {suite.name}"
        else:
            rehearse(playing, place, conditions)
            crew = None
            if shared:
                player = Player.of(playing, None if isinstance(policy, Policy) else source, env_id)
                code = code_behind(player, place, conditions, imported)
                pool = open_pool(workers, cluster, (lambda _: None) if quiet else say, patience=PATIENCE)
                crew = Crew(stack.enter_context(pool), player, code)
            bench = Games(playing, source, threshold, quiet, Schedule(place, seeds, worlds, kept, watch, crew))
            where = f"in {place.summary}: suite {suite.name}, {len(seeds)} episodes a condition"
        if not quiet:
            say(f"Testing {playing.name} {where}")
        results = bench.measure(conditions, "Testing", pictures=True)
        searchable = find_limit and results[0].figure is not None
        limits = find_limits(suite.conditions, threshold, bench.measure) if searchable else ()
        results = _with_cases(bench, conditions, results, cases)
        report = Report(
            verdict=worst(result.verdict for result in results),
            policy=playing.name,
            policy_version=playing.version,
            suite=suite.name,
            threshold=threshold,
            conditions=tuple(results),
            limits=limits,
            spec=playing.spec,
            seconds=round(time.monotonic() - began, 1),
            attnpolicy=version("attnpolicy"),
            command=command,
            **bench.facts(),
        )
    if folder:
        report.write(folder)
        kept.finish()
    return report


def _place(policy: PolicySpec, env: EnvSpec | str | None, max_steps: int | None, sticky: float | None) -> EnvSpec:
    if not isinstance(env, EnvSpec):
        return env_to_test(policy, env, max_steps, sticky)
    return choose(policy.changed(env=env), env.id, max_steps, sticky_actions=sticky)


def _with_cases(
    bench: Bench, conditions: Sequence[Condition], results: list[ConditionResult], count: int
) -> list[ConditionResult]:
    """Give the `count` worst failures their cases."""
    results = list(results)
    failed = [at for at, result in enumerate(results) if at and result.verdict == "fail"]
    for rank, at in enumerate(sorted(failed, key=lambda at: results[at].figure or 0)):
        try:
            if rank >= count:
                raise NoCaseError(f"It was not shrunk, being past the worst {count}. --cases sets that number.")
            if not bench.quiet:
                say(f"Shrinking the failure under {conditions[at].name}")
            case, showing = bench.pin_down(conditions[at], results[at])
            picture = embed(showing.clip, min(showing.rate, 15))
            results[at] = results[at].changed(case=case, case_file=case.file, case_picture=picture)
        except NoCaseError as reason:
            results[at] = results[at].changed(no_case=str(reason))
        except AttnPolicyError as error:  # the verdict stands, and must still be reported
            results[at] = results[at].changed(no_case=f"It could not be shrunk. {error}")
    return results
