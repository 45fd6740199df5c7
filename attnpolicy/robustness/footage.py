"""Testing on a recording: the same frames, clean and perturbed, with no environment."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any, NamedTuple

import cv2
import numpy as np

from attnpolicy.errors import InputError
from attnpolicy.frames import Pixels, align
from attnpolicy.pictures import embed, overlay, side_by_side
from attnpolicy.policy import Decision, Policy
from attnpolicy.terminal import Bar

from .behaviour import Tally, contrast, figures, is_function
from .bench import Bench
from .cases import Case, Showing
from .footage_cases import shrink_moments
from .report import ConditionResult, Moment, Replayed
from .screening import Reel, Views, screen
from .statistics import Judgement, Series, judge_agreement
from .suites import CLEAN, Condition

AT_ONCE = 16  # conditions in one pass through the recording
WORST = 3  # moments kept for each condition
APART = 30  # frames between them
NEW_LEVELS, NEW_SHARE = 16, 0.002  # a picture is new when this share of the network's input has changed by so much


class _Slip(NamedTuple):
    """A changed action, with what is needed to draw it."""

    badness: tuple[float, float]
    frame: int
    actions: tuple[int, int]
    thumbnails: tuple[Pixels, Pixels]
    decisions: tuple[Decision, Decision]


class _Lane:
    def __init__(self) -> None:
        self.agreed, self.tally = Series(), Tally()
        self.slips: list[_Slip] = []

    def add(self, views: Views, at: int, decisions: Sequence[Decision], apart: int) -> None:
        pair = decisions[0], decisions[at]
        action = views.effects[at - 1].action(pair[1].action, views.step)
        found = contrast(*pair, action)
        self.agreed.add(not found.differed)
        self.tally = self.tally.plus(found)
        if found.differed:
            pictures = views.thumbnails[0], views.thumbnails[at]
            slip = _Slip((found.given_up, found.moved), views.number, (pair[0].action, action), pictures, pair)
            near = [other for other in self.slips if slip.frame - other.frame < apart]
            if all(slip.badness > other.badness for other in near):
                far = [other for other in self.slips if slip.frame - other.frame >= apart]
                self.slips = sorted([*far, slip], key=lambda each: each.badness, reverse=True)[:WORST]


class _Variety:
    """Counts the frames that are unlike the last one counted, in the picture or in the clean action."""

    def __init__(self) -> None:
        self.frames = self.moments = 0
        self.actions: set[int] = set()
        self._last: tuple[Pixels, int] | None = None

    def add(self, picture: Pixels, action: int) -> None:
        self.frames += 1
        self.actions.add(action)
        if (
            self._last is None
            or self._last[1] != action
            or np.count_nonzero(cv2.absdiff(picture, self._last[0]) > NEW_LEVELS) >= NEW_SHARE * picture.size
        ):
            self.moments += 1
            self._last = picture, action


class Footage(Bench):
    def __init__(self, policy: Policy, source: str, threshold: float, quiet: bool, reel: Reel) -> None:
        super().__init__(policy, source, threshold, quiet)
        self._reel, self._variety = reel, _Variety()

    def _pass(self, conditions: Sequence[Condition], title: str) -> list[_Lane]:
        lanes, variety = [_Lane() for _ in conditions], _Variety()
        perturbations = [condition.perturbation for condition in conditions if condition.perturbation]
        screening = screen(self.policy, self._reel, perturbations)
        with Bar(title, self._reel.length, self.quiet) as bar, closing(screening):
            for views, decisions in screening:
                variety.add(views.seen, decisions[0].action)
                for at, lane in enumerate(lanes, 1):
                    lane.add(views, at, decisions, APART * self._reel.every)
                bar.show(variety.frames, variety.frames * len(lanes), f"{variety.frames:,} frames")
        if not variety.frames:
            raise InputError(f"{self._reel.path} has no frames.")
        self._variety = variety
        return lanes

    def measure(self, conditions: Sequence[Condition], title: str, pictures: bool = False) -> list[ConditionResult]:
        if changed := [condition.name for condition in conditions if condition.env]:
            raise InputError(f"The condition {changed[0]} changes the environment, and a recording has none.")
        results = {}
        perturbed = [condition for condition in conditions if condition is not CLEAN]
        for start in range(0, max(1, len(perturbed)), AT_ONCE):
            group = perturbed[start : start + AT_ONCE]
            for condition, lane in zip(group, self._pass(group, title), strict=True):
                results[condition.name] = self._judge(condition, lane, pictures)
        return [self._judge_clean() if condition is CLEAN else results[condition.name] for condition in conditions]

    def _judge_clean(self) -> ConditionResult:
        variety, names = self._variety, self.policy.spec.actions
        reason = f"The policy takes {len(variety.actions)} different actions, in {variety.moments:,} distinct moments."
        judgement = Judgement("pass", reason, 1.0, (1.0, 1.0))
        if len(variety.actions) == 1:
            reason = (
                f"The policy takes the action {names[min(variety.actions)]} on every frame, as a blind one would. "
                "Check how it is fed, or add frames that call for other actions."
            )
            judgement = judgement._replace(verdict="inconclusive", reason=reason)
        return self._result(CLEAN, judgement, agreement=1.0, frames=variety.frames)

    def _judge(self, condition: Condition, lane: _Lane, pictures: bool) -> ConditionResult:
        judgement = judge_agreement(lane.agreed, self._variety.moments, condition.threshold_or(self.threshold))
        return self._result(
            condition,
            judgement,
            agreement=judgement.figure,
            frames=lane.agreed.count,
            moments=tuple(map(self._moment, lane.slips if pictures else ())),
            **figures(self.policy, [lane.tally]),
        )

    def _moment(self, slip: _Slip) -> Moment:
        spec, rate = self.policy.spec, self._reel.recording.rate
        names = [spec.actions[action] for action in slip.actions]
        tiles = [(slip.thumbnails[0], f"clean: {names[0]}"), (slip.thumbnails[1], f"perturbed: {names[1]}")]
        for picture, decision, name in zip(slip.thumbnails, slip.decisions, ("clean", "perturbed"), strict=True):
            if decision.saliency is not None:
                tiles.append(
                    (overlay(picture, align(spec.frames, decision.saliency, *picture.shape[:2])), f"{name} map")
                )
        return Moment(
            frame=slip.frame,
            seconds=round(slip.frame / rate, 3) if rate else None,
            clean_action=names[0],
            action=names[1],
            value_given_up=None if is_function(self.policy) else slip.badness[0],
            picture=embed([side_by_side(tiles)]),
        )

    def pin_down(self, condition: Condition, result: ConditionResult) -> tuple[Case, Showing]:
        assert condition.perturbation is not None
        frames = [moment.frame for moment in result.moments]
        place, shrunk, showing = shrink_moments(self.policy, self._reel, frames, condition.perturbation)
        return self._case(condition, shrunk, showing, seed=self._reel.seed, recording=place), showing

    def facts(self) -> dict[str, Any]:
        reel, frames = self._reel, self._variety.frames
        rate = reel.recording.rate
        return {"recording": Replayed(path=reel.path, frames=frames, every=reel.every, rate=rate, seed=reel.seed)}
