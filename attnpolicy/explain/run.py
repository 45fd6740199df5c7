"""Take a policy through a game or a recording, and write the video, the page and the scores."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib.metadata import version
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from attnpolicy.drawing import canvas_for
from attnpolicy.envs import World
from attnpolicy.errors import InputError
from attnpolicy.files import write_text
from attnpolicy.frames import Floats, Pixels
from attnpolicy.pages import render
from attnpolicy.pictures import embed, fit, overlay, side_by_side, write_video
from attnpolicy.policy import Policy
from attnpolicy.recordings import Recording
from attnpolicy.rollout import Game, rollout
from attnpolicy.spec import Stored
from attnpolicy.turn import Query

from .scores import BASELINES, FILLS, SHARES, MapScores, Moment, score
from .subject import maps_of

MAX_STEPS = 100_000
SCORED, SHOWN = 100, 150  # frames, evenly spaced
TILE_SIDE = 280


class Sight(NamedTuple):
    frame: Pixels
    start: bool = False
    reward: float = 0.0


class Explanation(Stored):
    policy: str
    policy_version: str
    source: str
    frames: int
    scored: int
    shares: tuple[float, ...] = SHARES
    maps: tuple[MapScores, ...]
    attnpolicy: str


def played(policy: Policy, world: World, seed: int) -> Iterator[Sight]:
    """One game after another."""
    for [step] in rollout(policy, [world], map(Game, count(seed))):
        yield Sight(step.frame, step.index == 0, step.reward)


def recorded(recording: Recording) -> Iterator[Sight]:
    for at, frame in enumerate(recording.frames()):
        yield Sight(frame, at in recording.starts, 0.0 if recording.rewards is None else float(recording.rewards[at]))


def explain(
    policy: Policy,
    sights: Iterable[Sight],
    out: Path,
    *,
    steps: int = 600,
    skip: int = 0,
    rate: float = 15,
    source: str = "",
    own_maps: Mapping[str, Callable[[Pixels], Floats]] | None = None,
    watch: Callable[[int], None] | None = None,
) -> Explanation:
    """Explain `steps` frames after the first `skip`. Each of `own_maps` makes a further map from a stack."""
    if not 1 <= steps <= MAX_STEPS or skip < 0:
        raise InputError(f"Explain 1 to {MAX_STEPS:,} steps, after skipping none or more; not {steps} after {skip}.")
    policy.pin()  # a moment's state is asked about again later, and fits no other version
    moments: list[Moment] = []
    shown: list[dict[str, object]] = []
    drawn = 0

    def pictures() -> Iterator[Pixels]:
        nonlocal drawn
        episode = policy.episode()
        for at, (frame, start, reward) in enumerate(islice(sights, skip + steps), -skip):
            episode = policy.episode() if start else episode
            state = episode.state
            episode.act(frame, reward=reward)
            if at < 0:
                continue
            assert episode.observation is not None
            query = Query(episode.observation, state, reward, None)
            decision, maps = maps_of(policy, query)
            for name, make in (own_maps or {}).items():
                maps[name] = np.asarray(cv2.resize(make(query.observation), query.observation.shape[:0:-1]), np.float32)
            small = fit(frame, TILE_SIDE)
            canvas, action = canvas_for(small, "rgb"), policy.spec.actions[decision.action]
            tiles = {name: overlay(small, canvas.draw(policy.spec.frames, grid)[0]) for name, grid in maps.items()}
            if at % math.ceil(steps / SCORED) == 0:
                moments.append(Moment(query, maps))
            if at % math.ceil(steps / SHOWN) == 0:
                values = [value if math.isfinite(value) else None for value in decision.values.tolist()]
                images = [embed([tile]) for tile in (small, *tiles.values())]
                shown.append({"frame": skip + at, "action": decision.action, "values": values, "images": images})
            drawn += 1
            if watch:
                watch(drawn)
            yield side_by_side([(small, f"{skip + at}: {action}"), *((tile, name) for name, tile in tiles.items())])
        if not drawn:
            raise InputError(f"There is no frame after the first {skip}. Skip fewer.")

    write_video(out / "explain.webm", pictures(), rate)
    result = Explanation(
        policy=policy.name,
        policy_version=policy.version,
        source=source,
        frames=drawn,
        scored=len(moments),
        maps=tuple(score(policy, moments)),
        attnpolicy=version("attnpolicy"),
    )
    write_text(out / "explain.json", result.model_dump_json(indent=2) + "\n")
    page = render(
        "explain/page.html", result=result, shown=shown, actions=policy.spec.actions, fills=FILLS, plain=BASELINES
    )
    write_text(out / "explain.html", page)
    return result
