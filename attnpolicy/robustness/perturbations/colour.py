"""Colour and light."""

import colorsys
import math
from functools import lru_cache
from typing import Literal, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from attnpolicy.frames import Pixels

from .kinds import Moment, Share

LUMA = np.array([0.299, 0.587, 0.114])


def _mix(frame: Pixels, matrix: NDArray[np.float64]) -> Pixels:
    """Each channel becomes a weighted sum of the three, plus the matrix's fourth column if it has one."""
    return cast(Pixels, cv2.transform(frame, matrix))


def tint(
    frame: Pixels,
    probability: float,
    moment: Moment,
    *,
    hue: Share | Literal["random"] = "random",
    saturation: Share = 0.5,
) -> Pixels:
    """Give the whole frame one hue and saturation, keeping each pixel's HSV value."""
    chance, drawn = moment.rng().random(2)
    if chance >= probability:
        return frame
    colour = colorsys.hsv_to_rgb(drawn if hue == "random" else hue, saturation, 1)
    red, green, blue = cv2.split(frame)
    value = cv2.max(cv2.max(red, green), blue)
    return cast(Pixels, cv2.merge([cv2.convertScaleAbs(value, alpha=share) for share in colour]))


def hue_rotation(frame: Pixels, degrees: float, moment: Moment) -> Pixels:
    """Turn colours about the grey axis: 120 degrees take red to green."""
    axis = np.full(3, math.radians(degrees) / 3**0.5)
    return _mix(frame, moment.keep("turn", lambda: np.asarray(cv2.Rodrigues(axis)[0], np.float64)))


def saturation(frame: Pixels, factor: float, moment: Moment) -> Pixels:
    return _mix(frame, moment.keep("mix", lambda: factor * np.eye(3) + (1 - factor) * LUMA))


def brightness(frame: Pixels, lift: float, moment: Moment) -> Pixels:
    return cast(Pixels, cv2.add(frame, np.full(4, round(255 * lift), np.float64)))


def darkness(frame: Pixels, lost: float, moment: Moment) -> Pixels:
    return cast(Pixels, cv2.convertScaleAbs(frame, alpha=1 - lost))


def contrast(frame: Pixels, factor: float, moment: Moment) -> Pixels:
    """Scale each channel about its mean."""
    return _mix(frame, np.column_stack([factor * np.eye(3), (1 - factor) * np.array(cv2.mean(frame)[:3])]))


def gamma(frame: Pixels, exponent: float, moment: Moment) -> Pixels:
    table = moment.keep("table", lambda: (255 * np.linspace(0, 1, 256) ** exponent).round().astype(np.uint8))
    return cast(Pixels, cv2.LUT(frame, table))


def flicker(frame: Pixels, depth: float, moment: Moment) -> Pixels:
    """A fresh gain for each frame, evenly drawn within `depth` of 1."""
    return cast(Pixels, cv2.convertScaleAbs(frame, alpha=1 + depth * (2 * moment.rng().random() - 1)))


@lru_cache(maxsize=8)
def _falloff(height: int, width: int, stops: float) -> Pixels:
    down, across = (((np.arange(side, dtype=np.float32) + 0.5) * 2 / side - 1) ** 2 for side in (height, width))
    gain = np.exp2(-stops * (down[:, None] + across) / 2)
    return np.dstack([(255 * gain).round().astype(np.uint8)] * 3)


def vignette(frame: Pixels, stops: float, moment: Moment) -> Pixels:
    """Each stop halves the corners' values. The loss in stops grows with the square of the distance from the centre."""
    falloff = moment.keep(frame.shape, lambda: _falloff(frame.shape[0], frame.shape[1], stops))
    return cast(Pixels, cv2.multiply(frame, falloff, scale=1 / 255))
