"""Sensor noise. Random bits are looked up in a table of quantiles, which is ten times quicker than drawing numbers."""

from functools import cache, lru_cache
from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, pdtr

from attnpolicy.frames import Pixels

from .kinds import Moment

SPECKLE_ONE = 4096  # a gain of 1, in 16 bits
MANY_PHOTONS = 1000  # from here on a Poisson count is as good as normal


def _bits(frame: Pixels, moment: Moment) -> NDArray[np.uint16]:
    """16 for each channel of each pixel."""
    return moment.rng().bit_generator.random_raw(-(-frame.size // 4)).view(np.uint16)[: frame.size].reshape(frame.shape)


@cache
def _normal(count: int) -> NDArray[np.float64]:
    return cast(NDArray[np.float64], ndtri((np.arange(count) + 0.5) / count))


@lru_cache(maxsize=64)
def _normal_table(mean: float, deviation: float) -> NDArray[np.int16]:
    return (mean + deviation * _normal(2**16)).round().astype(np.int16)


def gaussian_noise(frame: Pixels, sigma: float, moment: Moment) -> Pixels:
    noise = _normal_table(0, 255 * sigma).take(_bits(frame, moment), mode="wrap")
    noise += frame
    return noise.clip(np.int16(0), np.int16(255), out=noise).astype(np.uint8)


def speckle_noise(frame: Pixels, sigma: float, moment: Moment) -> Pixels:
    gain = _normal_table(SPECKLE_ONE, SPECKLE_ONE * sigma).take(_bits(frame, moment), mode="wrap")
    return cast(Pixels, cv2.multiply(frame, gain, scale=1 / SPECKLE_ONE, dtype=cv2.CV_8U))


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
    entries = np.left_shift(frame, 8, dtype=np.uint16)
    entries |= _bits(frame, moment) & 255
    return _poisson_table(sigma).take(entries, mode="wrap")


def impulse_noise(frame: Pixels, share: float, moment: Moment) -> Pixels:
    """The lowest draws go black and the highest white."""
    bits, each = _bits(frame, moment), round(share * 2**15)
    spared, white = (bits >= each).view(np.uint8), (bits > 2**16 - 1 - each).view(np.uint8)
    return frame * spared | -white
