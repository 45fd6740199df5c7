"""The proof that ends `harden`: teacher and student on the same fresh seeds, as one report."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np

from attnpolicy import pages
from attnpolicy.envs import open_worlds
from attnpolicy.files import replacing, write_text
from attnpolicy.frames import Floats, Pixels
from attnpolicy.pictures import embed, fit, side_by_side, write_gif
from attnpolicy.policy import Policy
from attnpolicy.recordings import open_recording
from attnpolicy.robustness.harness import run_suite
from attnpolicy.robustness.perturbations import CATALOGUE
from attnpolicy.robustness.report import ConditionResult, Report
from attnpolicy.robustness.statistics import Verdict, judge, percent
from attnpolicy.robustness.suites import PAPER, Condition, Suite, at_severity, distinct
from attnpolicy.rollout import WORLDS, Game, rollout, scores, seed_range
from attnpolicy.spec import EnvSpec, Settings, Stored
from attnpolicy.terminal import GamesBar, say

from .mixture import FAMILIES

EPISODES, MAX_STEPS = 8, 500  # for each condition. Clean play is compared over twice as many whole games.
FIRST_SEED = 1_000_000  # away from the seeds that users' own tests start at
KEPT = 0.95  # of the teacher's lead over random play
KEPT_ON_FRAMES = 0.9
SHOWN, CLIP = 4, range(360, 400)  # the picture's conditions and steps
PAGE, DATA, PICTURE = "hardening.html", "hardening.json", "before-after.gif"

Group = Literal["trained", "held out"]


class CleanPlay(Settings):
    """`kept` is the student's share of the teacher's lead over random play, or on a recording, over random actions."""

    verdict: Verdict
    reason: str
    kept: float | None
    interval: tuple[float, float] | None = None
    teacher_returns: tuple[float, ...] = ()
    student_returns: tuple[float, ...] = ()
    random_returns: tuple[float, ...] = ()


class Row(NamedTuple):
    before: ConditionResult
    after: ConditionResult


class Hardening(Stored):
    """What `hardening.json` holds. `teacher` and `student` are reports as `attnpolicy test` writes them."""

    clean: CleanPlay
    groups: dict[str, Group]  # by condition
    teacher: Report
    student: Report
    command: str

    @property
    def filled(self) -> list[Group]:
        return sorted(set(self.groups.values()), reverse=True)

    @property
    def gaps(self) -> list[str]:
        """Why a side has no figures."""
        return [
            f"The {side} has no retention, since the test's games do not show it to beat random play. "
            "Raise --max-steps or --episodes, with --resume."
            for side, report in (("teacher", self.teacher), ("student", self.student))
            if report.conditions[0].figure is None
        ]

    def rows(self, group: Group) -> list[Row]:
        pairs = map(Row, self.teacher.conditions, self.student.conditions)
        return [row for row in pairs if self.groups.get(row.before.name) == group]

    def means(self, group: Group) -> list[float | None]:
        """The teacher's and the student's mean retention or agreement."""
        sides = [[figure for row in self.rows(group) if (figure := row[side].figure) is not None] for side in (0, 1)]
        return [fmean(figures) if figures else None for figures in sides]


def _families(condition: Condition) -> set[str]:
    """Those that it can teach. Delayed actions and changed environments show in no frame, so they never are taught."""
    layers = list(condition.perturbation.layers()) if condition.perturbation else []
    seen = {layer.kind.family if layer.kind.alters == "frames" else "" for layer in layers}
    return seen | ({""} if condition.env else set())


def suite_for(own: Sequence[Condition]) -> Suite:
    """The paper's levels, the user's conditions, the camera, and every visual kind that the mixture leaves out."""
    kinds = [kind for kind in CATALOGUE.values() if kind.family not in ("noise", "colour", "timing")]
    usual = [*PAPER.conditions, *(at_severity(kind.name, 3) for kind in sorted(kinds, key=lambda k: k.family))]
    names = {condition.name for condition in own}
    return Suite("hardening", distinct([*own, *(condition for condition in usual if condition.name not in names)]))


@dataclass
class Trial:
    teacher: Policy
    student: Policy
    where: EnvSpec | Path  # an environment, or frames that training never saw
    episodes: int
    max_steps: int
    quiet: bool

    def report(self, suite: Suite, own: Sequence[Condition], command: str, folder: Path) -> Hardening:
        taught = {*FAMILIES, *(family for condition in own for family in _families(condition))} - {""}
        teacher, student = (self._test(policy, suite) for policy in (self.teacher, self.student))
        result = Hardening(
            clean=self._clean_frames(self.where) if isinstance(self.where, Path) else self._clean_games(self.where),
            groups={c.name: "trained" if _families(c) <= taught else "held out" for c in suite.conditions},
            teacher=teacher,
            student=student,
            command=command,
        )
        write_text(folder / DATA, result.model_dump_json(indent=2) + "\n")
        clip = self._picture(self.where, suite, result) if isinstance(self.where, EnvSpec) else []
        if clip:
            with replacing(folder / PICTURE) as scratch:
                write_gif(scratch, clip, 15)
        filters = {"percent": percent, "score": "{:+,.1f}".format, "mean": fmean}
        page = pages.render("robustness/hardening.html", filters, result=result, picture=clip and embed(clip, 15))
        write_text(folder / PAGE, page)
        return result

    def _test(self, policy: Policy, suite: Suite) -> Report:
        if isinstance(self.where, Path):
            return run_suite(policy, suite, frames=self.where, cases=0, quiet=self.quiet)
        env = self.where.changed(max_steps=min(self.max_steps, self.where.max_steps))
        return run_suite(policy, suite, env=env, episodes=self.episodes, seed=FIRST_SEED, cases=0, quiet=self.quiet)

    def _clean_games(self, env: EnvSpec) -> CleanPlay:
        seeds = seed_range(FIRST_SEED + self.episodes, 2 * self.episodes)
        with (
            open_worlds(env, min(len(seeds), WORLDS)) as worlds,
            GamesBar("Comparing clean play", 3 * len(seeds), self.quiet) as bar,
        ):
            play = partial(scores, worlds=worlds, seeds=seeds, watch=bar.watch)
            teacher, student, random = play(self.teacher), play(self.student), play(self.student, epsilon=1)
        return judge_clean_play(teacher, student, random)

    def _clean_frames(self, path: Path) -> CleanPlay:
        values, chosen = _decide(self.teacher, path), _decide(self.student, path).argmax(axis=1)
        values = np.maximum(values, values[np.isfinite(values)].min())
        lead = float(np.sum(values.max(axis=1) - values.mean(axis=1)))
        if not lead:
            return CleanPlay(verdict="inconclusive", reason="The teacher values all actions alike.", kept=None)
        kept = float(np.sum(values[np.arange(len(values)), chosen] - values.mean(axis=1))) / lead
        reason = (
            f"on {len(values):,} frames that it never saw, the student's choices keep {percent(kept)} of the "
            "teacher's lead over random ones, by the teacher's own values."
        )
        if kept < KEPT_ON_FRAMES:
            return CleanPlay(verdict="fail", reason=f"Clean play got worse: {reason}", kept=kept)
        return CleanPlay(verdict="pass", reason=f"Clean play held: {reason}", kept=kept)

    def _picture(self, env: EnvSpec, suite: Suite, result: Hardening) -> list[Pixels]:
        """Both play the first seed under trained conditions: those that gained most, and each family's best first."""
        perturbations = {c.name: c.perturbation for c in suite.conditions}
        families = {c.name: _families(c) for c in suite.conditions}
        gains = sorted(result.rows("trained"), key=lambda row: row.before.mean - row.after.mean)
        names = [row.before.name for row in [row for row in gains if row.before.verdict == "fail"] or gains]
        names = sorted(names, key=lambda n: sum(families[m] == families[n] for m in names[: names.index(n)]))[:SHOWN]
        strips = []
        if not self.quiet:
            say("Drawing the picture")
        with open_worlds(env.changed(max_steps=min(CLIP.stop, env.max_steps)), len(names)) as worlds:
            for title, policy in (("before", self.teacher), ("after", self.student)):
                games = {Game(FIRST_SEED, perturbations[name]): name for name in names}
                tiles: dict[Game, tuple[Pixels, str]] = {}
                strip: list[Pixels] = []
                for steps in rollout(policy, worlds, games):  # a game that is over keeps its last frame
                    tiles |= {s.game: (fit(s.frame, 210), f"{games[s.game][:14]} {title}: {s.score:+g}") for s in steps}
                    strip = [*strip[1 - len(CLIP) :], side_by_side(list(tiles.values()))]
                strips.append(strip + strip[-1:] * (len(CLIP) - len(strip)))
        return [np.vstack(pair) for pair in zip(*strips, strict=True)]


def judge_clean_play(teacher: tuple[float, ...], student: tuple[float, ...], random: tuple[float, ...]) -> CleanPlay:
    """It got worse if the student keeps under `KEPT`, and is shown to keep less than all."""
    _, _, kept, interval = judge(student, teacher, random, KEPT)
    both = (
        f"the student scores {fmean(student):+,.1f} and its teacher {fmean(teacher):+,.1f}, over {len(teacher)} games"
    )
    verdict: Verdict = "inconclusive"
    if kept is None or interval is None:
        reason = f"Clean play cannot be judged, since the teacher is not shown to beat random play: {both}."
    elif kept >= KEPT:
        verdict, reason = "pass", f"Clean play held: {both}."
    elif interval[1] < 1:
        verdict, reason = "fail", f"Clean play got worse: {both}. More --steps, with --resume, may mend that."
    else:
        reason = f"Clean play may have got worse: {both}. More --episodes, with --resume, would settle it."
    returns = {"teacher_returns": teacher, "student_returns": student, "random_returns": random}
    return CleanPlay(verdict=verdict, reason=reason, kept=kept, interval=interval, **returns)


def _decide(policy: Policy, path: Path) -> Floats:  # [frames, actions]
    recording, values = open_recording(path), []
    assert recording.rewards is not None and recording.length
    starts = sorted(recording.starts)
    with closing(recording.frames()) as frames:
        for start, end in zip(starts, [*starts[1:], recording.length], strict=True):
            with policy.episode() as episode:
                values += [episode.act(next(frames), reward=reward).values for reward in recording.rewards[start:end]]
    return np.array(values)
