"""Showing a policy a recording, clean and under several perturbations at once, in constant memory."""

import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain, islice
from typing import NamedTuple, TypeVar, cast

from attnpolicy.errors import InputError
from attnpolicy.frames import Pixels, prepare, push
from attnpolicy.pictures import thumbnail
from attnpolicy.policy import Decision, Policy
from attnpolicy.recordings import open_recording
from attnpolicy.turn import Query, Turn

from .behaviour import is_function, remembers, saliency_of
from .perturbations import Effect, Perturbation

Item = TypeVar("Item")

BATCH = 48  # frames or decisions that pass between threads at once
BATCH_BYTES = 2**23  # and at most about so much of them
LARGE, THREADS = 2**19, 4  # a frame of so many bytes is worth perturbing on several threads, a condition on each


class Shot(NamedTuple):
    number: int  # in the file
    step: int  # in its episode, among the frames that are used
    seed: int  # its episode's
    frame: Pixels
    reward: float


class Reel:
    """A recording as a test reads it: one frame in `every`, and at most `limit` of those."""

    def __init__(self, path: str, seed: int, every: int = 1, limit: int | None = None) -> None:
        if every < 1 or (limit is not None and limit < 1):
            raise InputError("--every and --max-steps are 1 or more.")
        self.recording = open_recording(path)
        self.path, self.seed, self.every, self.limit = path, seed, every, limit
        self.length = min(filter(None, (limit, -(-(self.recording.length or 0) // every))), default=None)

    def shots(self) -> Generator[Shot]:
        with closing(self.recording.frames()) as frames:
            yield from islice(self._shots(frames), self.limit)

    def _shots(self, frames: Generator[Pixels]) -> Generator[Shot]:
        start, seed, earned, rewards = 0, self.seed - 1, 0.0, self.recording.rewards
        for number, frame in enumerate(frames):
            if number in self.recording.starts:
                start, seed, earned = number, seed + 1, 0.0
            earned += 0 if rewards is None else float(rewards[number])
            index, skipped = divmod(number - start, self.every)
            if not skipped:
                yield Shot(number, index, seed, frame, earned)
                earned = 0.0


class Views(NamedTuple):
    """One shot under each perturbation. `inputs` and `thumbnails` begin with the clean one."""

    number: int
    step: int
    reward: float
    effects: list[Effect]
    seen: Pixels  # the clean frame at the network's size, [channels * height, width]
    inputs: list[Pixels]
    thumbnails: list[Pixels]


def _views(policy: Policy, shots: Iterable[Shot], perturbations: Sequence[Perturbation]) -> Iterator[Views]:
    """Perturb and resize. A policy leaves a frame of its own size as it is, so another thread can do both."""
    spec, raw = policy.spec.frames, is_function(policy)
    own = any(layer.kind.family == "own" for each in perturbations for layer in each.layers())  # not thread-safe

    def view(shot: Shot, clean: tuple[Pixels, Pixels], effect: Effect) -> tuple[Pixels, Pixels]:
        frame = effect.frame(shot.frame, shot.step)
        return clean if frame is shot.frame else (frame if raw else prepare(spec, frame), thumbnail(frame))

    with ThreadPoolExecutor(min(THREADS, os.cpu_count() or 1)) as threads:
        for shot in shots:
            if shot.step == 0:
                effects = [perturbation.start(shot.seed) for perturbation in perturbations]
            seen = prepare(spec, shot.frame)
            clean = shot.frame if raw else seen, thumbnail(shot.frame)
            spread = map if own or shot.frame.size < LARGE else threads.map
            inputs, thumbnails = map(list, zip(clean, *spread(partial(view, shot, clean), effects), strict=True))
            yield Views(shot.number, shot.step, shot.reward, effects, seen.reshape(-1, spec.width), inputs, thumbnails)


def _decoded(reel: Reel) -> Generator[list[Shot]]:
    with closing(reel.shots()) as shots:
        for first in shots:
            yield [first, *islice(shots, min(BATCH, BATCH_BYTES // first.frame.size))]


def _batches(policy: Policy, reel: Reel, perturbations: Sequence[Perturbation]) -> Generator[list[Views]]:
    with closing(_ahead(_decoded(reel))) as decoded:
        views = _views(policy, chain.from_iterable(decoded), perturbations)
        for first in views:
            count = min(BATCH, BATCH_BYTES // first.inputs[0].size) // len(first.inputs)
            yield [first, *islice(views, max(0, count - 1))]


def _ahead(items: Generator[Item]) -> Generator[Item]:
    """Make each item on another thread, while the one before it is used."""
    with closing(items), ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = reader.submit(next, items, None)
            yield item


def _in_order(policy: Policy, batches: Iterable[list[Views]]) -> Generator[tuple[Views, list[Decision]]]:
    raw = is_function(policy)
    with ExitStack() as playing:
        for views in chain.from_iterable(batches):
            if views.step == 0:
                playing.close()
                episodes = [playing.enter_context(policy.episode()) for _ in views.inputs]
            frames = views.inputs if raw else [planes.transpose(1, 2, 0) for planes in views.inputs]
            colour = "rgb" if raw else policy.spec.frames.colour
            yield (
                views,
                policy.act(episodes, frames, saliency=saliency_of(policy), reward=views.reward, encoding=colour),
            )


class _Ready(Turn):
    """A turn whose frames are whole stacks already."""

    def queries(self) -> Iterator[Query]:
        kind = saliency_of(self.policy)
        return (Query(cast(Pixels, stack), None, 0.0, kind) for stack in self.frames)


def _all_at_once(policy: Policy, batches: Iterable[list[Views]]) -> Generator[tuple[Views, list[Decision]]]:
    """A policy that remembers only its stack can be given many steps in one call, each as an episode of its own."""
    latest: dict[int, Pixels] = {}
    for batch in batches:
        stacks = []
        for views in batch:
            for lane, planes in enumerate(views.inputs):
                latest[lane] = push(policy.spec.frames, latest[lane] if views.step else None, planes)
                stacks.append(latest[lane])
        with ExitStack() as playing:
            answers = policy._answer(_Ready(policy, [playing.enter_context(policy.episode()) for _ in stacks], stacks))
        decisions = (Decision(answer.action, answer.values, answer.saliency) for answer in answers)
        for views in batch:
            yield views, list(islice(decisions, len(views.inputs)))


def screen(
    policy: Policy, reel: Reel, perturbations: Sequence[Perturbation]
) -> Generator[tuple[Views, list[Decision]]]:
    """Yield each shot with its decisions, clean first. Their maps lie over the network's input."""
    with closing(_ahead(_batches(policy, reel, perturbations))) as batches:
        yield from (_in_order if remembers(policy) else _all_at_once)(policy, batches)
