"""A camera that is mounted wrongly, or shakes. What comes into view repeats the frame's edge, or is black."""

import math
from typing import Any, Literal, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from attnpolicy.frames import Pixels

from .kinds import Moment, in_pixels
from .optics import Degrees, radians

Fill = Literal["edge", "black"]
BORDERS = {"edge": cv2.BORDER_REPLICATE, "black": cv2.BORDER_CONSTANT}


def warp(frame: Pixels, matrix: NDArray[Any], moment: Moment, fill: Fill = "edge") -> Pixels:
    """Move the pixels by a 2 by 3 matrix, and leave that on the moment."""
    moment.movement = np.vstack([matrix, (0, 0, 1)])
    return cast(Pixels, cv2.warpAffine(frame, matrix, frame.shape[1::-1], borderMode=BORDERS[fill]))


def _move(
    frame: Pixels, moment: Moment, fill: Fill, right: float = 0, down: float = 0, degrees: float = 0, factor: float = 1
) -> Pixels:
    height, width = frame.shape[:2]
    matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), degrees, factor)
    matrix[:, 2] += np.array([right, down])
    return warp(frame, matrix, moment, fill)


def shift(frame: Pixels, percent: float, moment: Moment, *, angle: Degrees = "random", fill: Fill = "edge") -> Pixels:
    distance, direction = in_pixels(percent, frame), radians(angle, moment)
    return _move(frame, moment, fill, distance * math.cos(direction), -distance * math.sin(direction))


def zoom(frame: Pixels, factor: float, moment: Moment, *, fill: Fill = "edge") -> Pixels:
    return _move(frame, moment, fill, factor=factor)


def rotation(frame: Pixels, degrees: float, moment: Moment, *, fill: Fill = "edge") -> Pixels:
    return _move(frame, moment, fill, degrees=degrees)


def shake(frame: Pixels, percent: float, moment: Moment, *, fill: Fill = "edge") -> Pixels:
    """A fresh normal shift for each frame, whose root mean square is the strength."""
    right, down = moment.rng().standard_normal(2) * in_pixels(percent, frame) / 2**0.5
    return _move(frame, moment, fill, right, down)
