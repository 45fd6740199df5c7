"""Sensor noise. Each looks 16 random bits up in a table, which is ten times quicker than drawing a number."""

from functools import lru_cache
from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from attnpolicy.frames import Pixels

from .kinds import Moment


def _bits(frame: Pixels, moment: Moment) -> NDArray[np.uint16]:
    return moment.rng().bit_generator.random_raw(-(-frame.size // 4)).view(np.uint16)[: frame.size].reshape(frame.shape)


@lru_cache(maxsize=32)
def _normal_quantiles(deviation: float) -> NDArray[np.int16]:
    quantiles = deviation * ndtri((np.arange(2**16) + 0.5) / 2**16)
    return cast(NDArray[np.int16], quantiles.round().astype(np.int16))


def gaussian_noise(frame: Pixels, sigma: float, moment: Moment) -> Pixels:
    noise = _normal_quantiles(255 * sigma).take(_bits(frame, moment), mode="wrap")
    return cast(Pixels, cv2.add(frame, noise, dtype=cv2.CV_8U))  # saturates at 0 and 255
