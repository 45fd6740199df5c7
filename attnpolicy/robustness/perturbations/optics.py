"""Lenses and codecs."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Annotated, Literal, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from attnpolicy.frames import Floats, Pixels

from .kinds import Moment, in_pixels

HALVING = 0.25  # the variance of the blur that halving and doubling add, in halved pixels
Degrees = Annotated[float, Field(ge=-360, le=360)] | Literal["random"]


def radians(angle: Degrees, moment: Moment) -> float:
    """An option's direction, anticlockwise from the right. A random one holds for the episode."""
    return math.radians(
        moment.keep("angle", lambda: 360 * moment.rng_for("angle").random() if angle == "random" else angle)
    )


def _resize(frame: Pixels, width: int, height: int, method: int) -> Pixels:
    return cast(Pixels, cv2.resize(frame, (width, height), interpolation=method))


def _coarsely(frame: Pixels, size: float, enough: float, blur: Callable[[Pixels, float], Pixels]) -> Pixels:
    """Halve the frame while the blur stays `enough` pixels wide. It would remove the detail that this loses."""
    height, width = frame.shape[:2]
    if size < 2 * enough:
        return blur(frame, size)
    even = (
        cast(Pixels, cv2.copyMakeBorder(frame, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE))
        if (height | width) % 2
        else frame
    )
    half = _coarsely(_resize(even, even.shape[1] // 2, even.shape[0] // 2, cv2.INTER_AREA), size / 2, enough, blur)
    return np.ascontiguousarray(_resize(half, even.shape[1], even.shape[0], cv2.INTER_LINEAR)[:height, :width])


def gaussian_blur(frame: Pixels, percent: float, moment: Moment) -> Pixels:
    def blur(image: Pixels, sigma: float) -> Pixels:
        sigma = (sigma**2 - (0 if image is frame else HALVING)) ** 0.5
        taps = cv2.getGaussianKernel(2 * math.ceil(3 * sigma) + 1, max(sigma, 0.01), cv2.CV_32F)
        return cast(Pixels, cv2.sepFilter2D(image, -1, taps, taps, borderType=cv2.BORDER_REPLICATE))

    return _coarsely(frame, in_pixels(percent, frame), 2, blur)


@lru_cache(maxsize=64)
def _disc(radius: float) -> Floats:
    """With a soft edge, so that every radius gives its own blur."""
    steps = np.arange(-math.ceil(radius - 0.5), math.ceil(radius - 0.5) + 1)
    cover = (radius + 0.5 - np.hypot(steps, steps[:, None])).clip(0, 1)
    return cast(Floats, (cover / cover.sum()).astype(np.float32))


def defocus_blur(frame: Pixels, percent: float, moment: Moment) -> Pixels:
    def blur(image: Pixels, radius: float) -> Pixels:
        disc = _disc((radius**2 - (0 if image is frame else 4 * HALVING)) ** 0.5)  # its variance is radius² / 4
        return cast(Pixels, cv2.filter2D(image, -1, disc, borderType=cv2.BORDER_REPLICATE))

    return _coarsely(frame, in_pixels(percent, frame), 2.25, blur)


def motion_blur(frame: Pixels, percent: float, moment: Moment, *, angle: Degrees = "random") -> Pixels:
    """Average copies of the frame along a line, a pixel apart at most. Each pass doubles their number."""
    length, direction = in_pixels(percent, frame), radians(angle, moment)
    across, down = length * math.cos(direction), -length * math.sin(direction)
    passes = math.ceil(math.log2(max(abs(across), abs(down), 1)))
    moves = [(round(down / 2**n), round(across / 2**n)) for n in range(1, passes + 1)]
    rows, columns = sum(abs(y) for y, _ in moves), sum(abs(x) for _, x in moves)
    borders = rows // 2, rows - rows // 2, columns // 2, columns - columns // 2
    image = cv2.copyMakeBorder(frame, *borders, cv2.BORDER_REPLICATE)
    for y, x in moves:
        height, width = image.shape[0] - abs(y), image.shape[1] - abs(x)
        one, other = (image[max(0, s * y) :, max(0, s * x) :][:height, :width] for s in (1, -1))
        image = cv2.addWeighted(one, 0.5, other, 0.5, 0)
    return cast(Pixels, image)


def jpeg(frame: Pixels, quality: int, moment: Moment) -> Pixels:
    data = cv2.imencode(".jpg", cv2.cvtColor(frame, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
    return cast(Pixels, cv2.cvtColor(cast(Pixels, cv2.imdecode(data, cv2.IMREAD_COLOR)), cv2.COLOR_BGR2RGB))


def pixelation(frame: Pixels, percent: float, moment: Moment) -> Pixels:
    """Each block takes the mean of its pixels. For a size between two whole ones, blocks are of both."""
    block = max(1, in_pixels(percent, frame))
    rows, columns = (np.append(np.arange(0.5, side, block).astype(np.intp), side) for side in frame.shape[:2])
    least = int(block)

    def shrink(image: Pixels, edges: NDArray[np.intp]) -> Pixels:
        """Average the first and last square that fit in each block. Whole rows are quick, so columns are turned."""
        first, last = image.take(edges[:-1], axis=0), image.take(np.maximum(edges[1:] - least, edges[:-1]), axis=0)
        return cast(Pixels, cv2.addWeighted(first, 0.5, last, 0.5, 0))

    squares = cast(Pixels, cv2.blur(frame, (least, least), anchor=(0, 0), borderType=cv2.BORDER_REPLICATE))
    turned = shrink(cast(Pixels, cv2.transpose(shrink(squares, rows))), columns).repeat(np.diff(columns), axis=0)
    return cast(Pixels, cv2.transpose(turned).repeat(np.diff(rows), axis=0))
