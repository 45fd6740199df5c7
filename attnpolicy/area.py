"""OpenCV's resize by area averaging, byte for byte, but several times faster for most grey frames."""

from functools import lru_cache
from math import gcd
from typing import Any, Literal, cast

import cv2
import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]

CLOSE_CALL = 2**-11  # of a grey level: more than the rounding errors of OpenCV's sums and ours
CACHED = 2**16  # values to convert to float at once


def resize_area(image: Pixels, width: int, height: int) -> Pixels:
    """Return `cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)`."""
    route = _route(image.shape, width, height)
    if route == "opencv":
        return cast(Pixels, cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA))
    means = _average_rows(cv2.transpose(_average_rows(image, height)), width)  # [width, height]
    low = cv2.convertScaleAbs(means, beta=-CLOSE_CALL)
    small = cast(Pixels, cv2.transpose(low))
    if route == "rows and ties" and len(ties := np.flatnonzero(low != cv2.convertScaleAbs(means, beta=CLOSE_CALL))):
        _settle(image, small, ties % height, ties // height)
    return small


@lru_cache(maxsize=64)
def _route(shape: tuple[int, ...], width: int, height: int) -> Literal["opencv", "rows", "rows and ties"]:
    """The quickest way to OpenCV's bytes. Each mean is a whole number over `tile`, which says how often one ties."""
    rows, columns = shape[:2]
    shrinks = 2 * height <= rows <= 64 * height and width <= columns <= 64 * width and max(width, height) <= 512
    if len(shape) > 2 or not shrinks or (rows % height == 0 and columns % width == 0):
        return "opencv"
    tile = rows // gcd(rows, height) * columns // gcd(columns, width)
    if tile % 2 and tile * CLOSE_CALL < 0.3:
        return "rows"
    redone = width * height * max(1, 2 * CLOSE_CALL * tile)
    return "rows and ties" if rows * columns > max(2**17, 4 * redone) else "opencv"


@lru_cache(maxsize=64)
def _taps(before: int, after: int, length: int) -> list[tuple[NDArray[np.intp], NDArray[np.float32]]]:
    """For each piece of the work: the old rows under each new row, [n, k], and their shares of it, [n, 1, k]."""
    top = np.arange(after)[:, None] * before  # in units of 1 / after
    rows = top // after + np.arange(-(-before // after) + 1)
    overlap = (np.minimum((rows + 1) * after, top + before) - np.maximum(rows * after, top)).clip(0)
    used = overlap.any(axis=0)
    rows, shares = rows[:, used].clip(max=before - 1), (overlap[:, None, used] / before).astype(np.float32)
    step = max(1, CACHED // (rows.shape[1] * length))
    return [(rows[at : at + step].copy(), shares[at : at + step].copy()) for at in range(0, after, step)]


def _average_rows(image: NDArray[Any], count: int) -> NDArray[np.float32]:
    """Whole rows at a time, which vectorises. OpenCV goes pixel by pixel."""
    image = np.ascontiguousarray(image)
    taps = _taps(len(image), count, image.shape[1])
    pieces = [shares @ image.take(rows, 0).astype(np.float32, copy=False) for rows, shares in taps]
    return (pieces[0] if len(pieces) == 1 else np.concatenate(pieces))[:, 0]


def _settle(image: Pixels, small: Pixels, rows: NDArray[np.intp], columns: NDArray[np.intp]) -> None:
    """Let OpenCV round the means that lie halfway. Its weights repeat in tiles, so it needs only those tiles."""
    down, across = gcd(len(image), len(small)), gcd(image.shape[1], small.shape[1])
    tiles = image.reshape(down, len(image) // down, across, -1)
    results = small.reshape(down, len(small) // down, across, -1)
    height, width = results.shape[1], results.shape[3]
    row, column = np.divmod(np.unique(rows // height * across + columns // width), across)
    strip = tiles[row, :, column].reshape(-1, tiles.shape[3])
    redone = cv2.resize(strip, (width, height * len(row)), interpolation=cv2.INTER_AREA)
    results[row, :, column] = redone.reshape(len(row), height, width)
