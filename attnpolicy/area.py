"""OpenCV's resize by area averaging, byte for byte, but several times faster for most frames.

OpenCV goes pixel by pixel. Here whole rows are averaged at once, as small matrix products.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from math import gcd
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]

CLOSE_CALL = 2**-11  # of a grey level: more than the rounding errors of OpenCV's sums and ours
CACHED = 2**16  # values to convert to float at once
ONE_THREAD = 2**18  # multiplications in a product that BLAS does not spread over threads


@lru_cache(maxsize=64)
def resizer(shape: tuple[int, ...], width: int, height: int) -> Callable[[Pixels], Any]:
    """Return the quickest way to `cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)` for a shape."""
    rows, columns = shape[:2]
    opencv = partial(cv2.resize, dsize=(width, height), interpolation=cv2.INTER_AREA)
    shrinks = 2 * height <= rows <= 64 * height and width <= columns <= 64 * width and max(width, height) <= 512
    if not shrinks or (rows % height == 0 and columns % width == 0):  # it is quick at whole factors
        return opencv
    tile = rows // gcd(rows, height) * columns // gcd(columns, width)  # each mean is a whole number over this
    ties = tile % 2 == 0 or tile * CLOSE_CALL > 0.3
    if ties and rows * columns < (2 if shape[2:] else 1) * max(
        2**17, 4 * width * height * max(1, 2 * CLOSE_CALL * tile)
    ):
        return opencv  # settling the ties would cost more than the rest saves
    plane = _Products(rows, columns, width, height, ties)
    return (lambda image: cv2.merge([plane(each) for each in cv2.split(image)])) if shape[2:] else plane


def _shares(before: int, after: int, old: NDArray[np.intp]) -> NDArray[np.float32]:
    """Each of the `old` rows' share in each of the `after` new ones, [after, k]."""
    top = np.arange(after)[:, None] * before  # in units of 1 / after
    overlap = np.minimum((old + 1) * after, top + before) - np.maximum(old * after, top)
    return np.asarray(overlap.clip(0) / before, np.float32)


class _Products:
    def __init__(self, rows: int, columns: int, width: int, height: int, ties: bool) -> None:
        self._shape, self._ties = (height, width), ties
        under = np.arange(height)[:, None] * rows // height + np.arange(-(-rows // height) + 1)
        under = under[:, _shares(rows, height, under).any(axis=0)]
        shares, under = _shares(rows, height, under)[:, None], under.clip(max=rows - 1)
        step = max(1, CACHED // (under.shape[1] * columns))
        self._down = [(under[at : at + step], shares[at : at + step].copy()) for at in range(0, height, step)]
        # Across, the weights repeat, so one small matrix serves every block of columns.
        repeats = gcd(columns, width)
        blocks = max(count for count in range(1, max(1, width // 8) + 1) if repeats % count == 0)
        self._across = _shares(columns // blocks, width // blocks, np.arange(columns // blocks)).T.copy()
        self._blocks = (1 if height * blocks * self._across.size <= ONE_THREAD else height, -1, columns // blocks)

    def __call__(self, image: Any) -> Any:
        image = np.ascontiguousarray(image)
        pieces = [shares @ image.take(under, 0).astype(np.float32) for under, shares in self._down]
        lines = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        means = (lines.reshape(self._blocks) @ self._across).reshape(self._shape)
        small: Any = cv2.convertScaleAbs(means, None, 1, -CLOSE_CALL)
        if self._ties and len(ties := np.flatnonzero(small != cv2.convertScaleAbs(means, None, 1, CLOSE_CALL))):
            _settle(image, small, *np.divmod(ties, self._shape[1]))
        return small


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
