"""Sensor noise. Random bits are looked up in a table of quantiles, which is ten times quicker than drawing numbers."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, pdtr

from attnpolicy.frames import Pixels

from .kinds import Moment

Bits = NDArray[np.uint16]

STRIP = 2**17  # values that stay in the processor's cache
SPECKLE_ONE = 4096  # a gain of 1, in 16 bits
MANY_PHOTONS = 1000  # from here on a Poisson count is as good as normal


def _in_strips(frame: Pixels, moment: Moment, work: Callable[[Pixels, Bits], Any]) -> Pixels:
    """Give `work` rows of values, with 16 random bits for each. The draws do not depend on the strips' length."""
    values, source = frame.reshape(1, -1), moment.rng().bit_generator
    noisy = np.empty_like(values)
    for at in range(0, frame.size, STRIP):
        strip = values[:, at : at + STRIP]
        bits = source.random_raw(-(-strip.size // 4)).view(np.uint16)[None, : strip.size]
        noisy[:, at : at + STRIP] = work(strip, bits)
    return noisy.reshape(frame.shape)


@cache
def _normal(count: int) -> NDArray[np.float64]:
    return cast(NDArray[np.float64], ndtri((np.arange(count) + 0.5) / count))


@lru_cache(maxsize=64)
def _normal_table(mean: float, deviation: float) -> NDArray[np.int16]:
    return (mean + deviation * _normal(2**16)).round().astype(np.int16)


def gaussian_noise(frame: Pixels, sigma: float, moment: Moment) -> Pixels:
    def add(values: Pixels, bits: Bits) -> Any:
        noise: Any = cv2.LUT(bits, _normal_table(0, 255 * sigma))
        noise += values
        return noise.clip(np.int16(0), np.int16(255), out=noise).astype(np.uint8)

    return _in_strips(frame, moment, add)


def speckle_noise(frame: Pixels, sigma: float, moment: Moment) -> Pixels:
    def scale(values: Pixels, bits: Bits) -> Any:
        gain = cv2.LUT(bits, _normal_table(SPECKLE_ONE, SPECKLE_ONE * sigma))
        return cv2.multiply(values, gain, scale=1 / SPECKLE_ONE, dtype=cv2.CV_8U)

    return _in_strips(frame, moment, scale)


@lru_cache(maxsize=64)
def _poisson_table(sigma: float) -> Pixels:  # [256 brightnesses * 256 quantiles]
    photons, levels = max(sigma, 1e-6) ** -2, np.arange(256)
    means = levels * photons / 255
    if photons > MANY_PHOTONS:
        counts = means[:, None] + means[:, None] ** 0.5 * _normal(256)
    else:
        shares = pdtr(np.arange(photons + 1), means[:, None])  # more would be white too
        counts = np.array([np.searchsorted(row, (levels + 0.5) / 256) for row in shares])
    return cast(Pixels, (counts * 255 / photons).round().clip(0, 255).astype(np.uint8).ravel())


def shot_noise(frame: Pixels, sigma: float, moment: Moment) -> Pixels:
    """Count photons, 1 / sigma² of them in a white pixel."""

    def count(values: Pixels, bits: Bits) -> Any:
        bits &= 255
        bits |= np.left_shift(values, 8, dtype=np.uint16)
        return cv2.LUT(bits, _poisson_table(sigma))

    return _in_strips(frame, moment, count)


def impulse_noise(frame: Pixels, share: float, moment: Moment) -> Pixels:
    """The lowest draws go black and the highest white."""
    each = round(share * 2**15)

    def spoil(values: Pixels, bits: Bits) -> Any:
        spared, white = (bits >= each).view(np.uint8), (bits > 2**16 - 1 - each).view(np.uint8)
        return values * spared | -white

    return _in_strips(frame, moment, spoil)
