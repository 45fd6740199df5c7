"""Perturbations: frozen values that change a raw RGB frame, using the caller's random generator."""

import colorsys
from dataclasses import dataclass
from functools import lru_cache
from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from attnpolicy.frames import Pixels


@dataclass(frozen=True)
class GaussianNoise:
    """Independent noise on every channel of every pixel, with sigma as a share of the full range."""

    sigma: float

    def __call__(self, frame: Pixels, rng: np.random.Generator) -> Pixels:
        bits = rng.bit_generator.random_raw(-(-frame.size // 4)).view(np.uint16)[: frame.size]
        noise = _normal_quantiles(255 * self.sigma).take(bits, mode="wrap").reshape(frame.shape)
        return cast(Pixels, cv2.add(frame, noise, dtype=cv2.CV_8U))  # saturates at 0 and 255


@lru_cache(maxsize=16)
def _normal_quantiles(deviation: float) -> NDArray[np.int16]:
    """Looking 16 random bits up in this table is ten times quicker than drawing a normal number."""
    quantiles = deviation * ndtri((np.arange(2**16) + 0.5) / 2**16)
    return cast(NDArray[np.int16], quantiles.round().clip(-255, 255).astype(np.int16))


@dataclass(frozen=True)
class Tint:
    """With some probability, give the whole frame one hue and saturation, keeping each pixel's HSV value."""

    hue: float | None  # in [0, 1]; None draws a fresh one each time
    saturation: float = 0.5
    probability: float = 0.5

    def __call__(self, frame: Pixels, rng: np.random.Generator) -> Pixels:
        if rng.random() >= self.probability:
            return frame
        colour = colorsys.hsv_to_rgb(rng.random() if self.hue is None else self.hue, self.saturation, 1)
        shades = np.outer(np.arange(256), colour).round().astype(np.uint8)  # [value, RGB]
        red, green, blue = cv2.split(frame)
        value = cv2.max(cv2.max(red, green), blue)
        return cast(Pixels, cv2.LUT(cv2.merge([value] * 3), shades[:, None]))
