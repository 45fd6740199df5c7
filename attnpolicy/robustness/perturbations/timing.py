"""Frames and actions that come late or not at all. What is kept is copied: an environment may redraw its array."""

from collections import deque
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from attnpolicy.frames import Pixels

from .kinds import Moment


def _held(frame: Pixels, hold: bool, moment: Moment) -> Pixels:
    """The last frame that came through."""
    last: list[Pixels] = moment.keep("last", list)
    if not (hold and last and last[0].shape == frame.shape):
        last[:] = [frame.copy()]
    return last[0]


def dropped_frames(
    frame: Pixels, probability: float, moment: Moment, *, fill: Literal["last", "black"] = "last"
) -> Pixels:
    dropped = moment.rng().random() < probability
    if fill == "last":
        return _held(frame, dropped, moment)
    return np.zeros_like(frame) if dropped else frame


def frozen_frames(frame: Pixels, steps: int, moment: Moment, *, every: Annotated[int, Field(ge=2)] = 60) -> Pixels:
    """One freeze starts at a random step of each stretch of `every`."""
    stretches = range(max(0, moment.index - steps) // every, moment.index // every + 1)
    starts = (stretch * every + int(moment.rng_for(stretch).random() * every) for stretch in stretches)
    return _held(frame, any(start <= moment.index < start + steps for start in starts), moment)


def delayed_frames(frame: Pixels, steps: int, moment: Moment) -> Pixels:
    """The episode's first frame stands in until the second arrives."""
    queue: deque[Pixels] = moment.keep(frame.shape, lambda: deque(maxlen=steps + 1))
    queue.append(frame.copy())
    return queue[0]


def delayed_actions(action: int, steps: int, moment: Moment) -> int:
    """The episode's first action is held until the second arrives."""
    queue: deque[int] = moment.keep("queue", lambda: deque(maxlen=steps + 1))
    queue.append(action)
    return queue[0]
