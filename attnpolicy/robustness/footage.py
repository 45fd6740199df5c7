"""Testing on a recording: the same frames, clean and perturbed, with no environment."""

from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import Any, NamedTuple, TypeVar

import cv2
import numpy as np

from attnpolicy.errors import InputError
from attnpolicy.frames import Encoding, Pixels, align, prepare
from attnpolicy.pictures import embed, overlay, side_by_side, thumbnail
from attnpolicy.policy import Decision, Policy
from attnpolicy.terminal import Bar

from .behaviour import Tally, contrast, figures, is_function, saliency_of
from .bench import Bench
from .cases import Case, Showing
from .footage_cases import Reel, Shot, shrink_moments
from .perturbations import Effect
from .report import ConditionResult, Moment, Replayed
from .statistics import Judgement, Series, judge_agreement
from .suites import CLEAN, Condition

Item = TypeVar("Item")

AT_ONCE = 16  # conditions in one pass through the recording
AHEAD_BYTES = 2**22  # of raw frames that are perturbed ahead of the network
WORST = 3  # moments kept for each condition
APART = 30  # frames between them
NEW_LEVELS, NEW_SHARE = 16, 0.002  # a picture is new when this share of the network's input has changed by so much


class _Views(NamedTuple):
    """One frame under each condition, clean first."""

    shot: Shot
    effects: list[Effect]
    inputs: list[Pixels]
    thumbnails: list[Pixels]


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

    def add(self, views: _Views, at: int, decisions: Sequence[Decision], apart: int) -> None:
        pair, shot = (decisions[0], decisions[at]), views.shot
        action = views.effects[at - 1].action(pair[1].action, shot.step)
        found = contrast(*pair, action)
        self.agreed.add(not found.differed)
        self.tally = self.tally.plus(found)
        if found.differed:
            pictures = views.thumbnails[0], views.thumbnails[at]
            slip = _Slip((found.given_up, found.moved), shot.number, (pair[0].action, action), pictures, pair)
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
        self._raw = is_function(policy)
        self._encoding: Encoding = "rgb" if self._raw else policy.spec.frames.colour

    def _input(self, frame: Pixels) -> Pixels:
        """Resize on the reader's thread. The policy leaves a frame of its own size as it is."""
        return frame if self._raw else prepare(self.policy.spec.frames, frame).transpose(1, 2, 0)

    def _views(self, conditions: Sequence[Condition]) -> Generator[list[_Views]]:
        with closing(self._reel.shots()) as shots:
            batch = []
            for shot in shots:
                if shot.step == 0:
                    effects = [c.perturbation.start(shot.seed) for c in conditions if c.perturbation]
                views = _Views(shot, effects, [self._input(shot.frame)], [thumbnail(shot.frame)])
                for effect in effects:
                    same = (frame := effect.frame(shot.frame, shot.step)) is shot.frame
                    views.inputs.append(views.inputs[0] if same else self._input(frame))
                    views.thumbnails.append(views.thumbnails[0] if same else thumbnail(frame))
                batch.append(views)
                if len(batch) * len(views.inputs) * shot.frame.size >= AHEAD_BYTES or len(batch) == 64:
                    yield batch
                    batch = []
            yield batch

    def _pass(self, conditions: Sequence[Condition], title: str) -> list[_Lane]:
        lanes, variety, policy = [_Lane() for _ in conditions], _Variety(), self.policy
        channels, apart = policy.spec.frames.channels, APART * self._reel.every
        batches = _ahead(self._views(conditions))
        with Bar(title, self._reel.length, self.quiet) as bar, ExitStack() as playing, closing(batches):
            for views in (views for batch in batches for views in batch):
                if views.shot.step == 0:
                    playing.close()
                    episodes = [playing.enter_context(policy.episode()) for _ in views.inputs]
                decisions = policy.act(
                    episodes,
                    views.inputs,
                    saliency=saliency_of(policy),
                    reward=views.shot.reward,
                    encoding=self._encoding,
                )
                assert episodes[0].observation is not None
                variety.add(episodes[0].observation[-channels:].reshape(1, -1), decisions[0].action)
                for at, lane in enumerate(lanes, 1):
                    lane.add(views, at, decisions, apart)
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


def _ahead(items: Generator[Item]) -> Generator[Item]:
    """Make each item on another thread, while the one before it is used."""
    with closing(items), ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = reader.submit(next, items, None)
            yield item
