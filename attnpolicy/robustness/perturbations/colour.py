"""Colour and light."""

import colorsys
from typing import Literal, cast

import cv2

from attnpolicy.frames import Pixels

from .kinds import Moment, Share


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
