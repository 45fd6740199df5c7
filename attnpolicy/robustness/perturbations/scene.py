"""Things between the camera and the scene, or behind it. Where they are depends on the step alone."""

import math
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Annotated, cast

import cv2
import numpy as np
from PIL import ImageColor
from pydantic import AfterValidator, BeforeValidator, Field

from attnpolicy.frames import Floats, Pixels, placement
from attnpolicy.recordings import open_recording
from attnpolicy.spec import FrameSpec

from .kinds import Moment, Share, in_pixels

FLAKES = 2000  # in a square of the shorter side, at most
FOG_LEVEL = 220
CLOUD_SIDE = 64
BACKGROUND_BYTES = 2**27


def _rgb(colour: str) -> tuple[int, ...]:
    return ImageColor.getrgb(colour)[:3]


def _known(colour: str) -> str:
    _rgb(colour)
    return colour


def _readable(path: str) -> str:
    """Made absolute, so that a saved case replays from any folder."""
    return path and str(open_recording(path, any_images=True).path.absolute())


Colour = Annotated[str, AfterValidator(_known)]
Percent = Annotated[float, Field(ge=0, le=100)]
Source = Annotated[
    str, BeforeValidator(lambda path: str(path) if isinstance(path, Path) else path), AfterValidator(_readable)
]


def occlusion(frame: Pixels, share: float, moment: Moment, *, colour: Colour = "black") -> Pixels:
    """A box of the frame's proportions, in one place for the episode. A larger one covers a smaller one."""
    places = moment.keep("places", lambda: moment.rng_for("places").random(2).tolist())
    starts = [place * (1 - share**0.5) for place in places]
    rows, columns = (
        slice(round(start * side), round((start + share**0.5) * side))
        for start, side in zip(starts, frame.shape, strict=False)
    )
    covered = frame.copy()
    covered[rows, columns] = moment.keep(frame.shape, lambda: np.full(frame.shape[1:], _rgb(colour), np.uint8))[columns]
    return covered


def distractors(frame: Pixels, count: int, moment: Moment, *, size: Percent = 8.0, speed: Percent = 2.0) -> Pixels:
    """Coloured discs and squares that bounce off the edges, at about `speed` per cent of the frame a step."""
    draws = moment.keep("draws", lambda: moment.rng_for("draws").random((count, 8)))
    velocities = moment.keep("velocities", lambda: (0.5 + draws[:, 2]) * np.exp(2j * np.pi * draws[:, 3]) * speed / 100)
    travelled = draws[:, :2] + moment.index * velocities.view(np.float64).reshape(-1, 2)
    centres = (np.abs(travelled % 2 - 1) * frame.shape[1::-1]).astype(int)
    radii = (in_pixels(size, frame) * (0.5 + draws[:, 4]) / 2).round().astype(int)
    shown = frame.copy()
    for number, ((x, y), radius, colour) in enumerate(
        zip(centres.tolist(), radii.tolist(), (255 * draws[:, 5:]).tolist(), strict=True)
    ):
        if number % 2:
            cv2.rectangle(shown, (x - radius, y - radius), (x + radius, y + radius), colour, cv2.FILLED)
        else:
            cv2.circle(shown, (x, y), radius, colour, cv2.FILLED)
    return shown


def _clouds(rng: np.random.Generator, height: int, width: int, channels: int) -> Floats:
    """Smooth noise from 0 to 1, with detail at every scale. Its left edge continues its right."""
    frequency = np.hypot(np.fft.fftfreq(CLOUD_SIDE)[:, None], np.fft.rfftfreq(CLOUD_SIDE))
    spectrum = np.fft.rfft2(rng.standard_normal((channels, CLOUD_SIDE, CLOUD_SIDE))) / (frequency + 0.02) ** 2
    field = np.fft.irfft2(spectrum).transpose(1, 2, 0).astype(np.float32)
    return cast(Floats, cv2.resize((field - field.min()) / np.ptp(field), (width, height)).reshape(height, width, -1))


def _drifted(layer: Pixels, moment: Moment) -> Pixels:
    """A layer moves across the frame in 200 steps, and comes round again."""
    return np.roll(layer, moment.index * layer.shape[1] // 200, axis=1)


def fog(frame: Pixels, density: float, moment: Moment) -> Pixels:
    """Drifting fog, which lets exp(-depth) of the scene through. The strength is the mean depth."""

    def clearness() -> Pixels:
        depth = 0.2 + _clouds(moment.rng_for("clouds"), frame.shape[0], frame.shape[1], 1)[..., 0]
        return cast(Pixels, cv2.convertScaleAbs(np.exp(-density * depth / depth.mean()), alpha=255))

    clear = _drifted(moment.keep(frame.shape, clearness), moment)
    light = cv2.convertScaleAbs(clear, alpha=-FOG_LEVEL / 255, beta=FOG_LEVEL)
    scene = cv2.multiply(frame, cv2.cvtColor(clear, cv2.COLOR_GRAY2RGB), scale=1 / 255)
    return cast(Pixels, cv2.add(scene, cv2.cvtColor(light, cv2.COLOR_GRAY2RGB), dst=scene))


def snow(frame: Pixels, amount: float, moment: Moment) -> Pixels:
    """Two sheets of falling flakes, the nearer larger and faster, and a haze that grows with them."""
    height, width = frame.shape[:2]

    def sheet(nearness: int) -> Pixels:
        """Drawn large enough to show the flakes' shapes, then scaled to the frame."""
        scale = min(400 / min(height, width), 4000 / max(height, width))
        drawn = np.zeros((math.ceil(height * scale), math.ceil(width * scale)), np.uint8)
        wind = moment.rng_for("wind").uniform(-0.5, 0.5)
        rng = moment.rng_for(f"sheet {nearness}")
        tops = rng.random((round(amount * FLAKES * drawn.size / 400**2 / nearness**2), 2)) * drawn.shape[::-1]
        flakes = np.stack([tops, tops + 5 * nearness * np.array([wind, 1])], axis=1).astype(np.int32)
        cv2.polylines(drawn, list(flakes), False, (140 + 50 * nearness,), nearness)
        return cast(Pixels, cv2.resize(cv2.blur(drawn, (3, 3)), (width, height), interpolation=cv2.INTER_AREA))

    sheets = moment.keep(frame.shape, lambda: {nearness: sheet(nearness) for nearness in (1, 2)})
    far, near = (np.roll(flakes, moment.index * n * height // 50, axis=0) for n, flakes in sheets.items())
    hazy = cv2.convertScaleAbs(frame, alpha=1 - 0.4 * amount, beta=0.4 * amount * 255)
    return cast(Pixels, cv2.add(hazy, cv2.cvtColor(cv2.max(far, near), cv2.COLOR_GRAY2RGB), dst=hazy))


@lru_cache(maxsize=8)
def _pictures(path: str, height: int, width: int) -> tuple[list[Pixels], bool]:
    """As many as fit in `BACKGROUND_BYTES`, cropped to fill the frame, and whether they are a film."""
    recording, pictures = open_recording(path, any_images=True), []
    crop = FrameSpec.model_construct(height=height, width=width, resize="crop")  # larger than a network's may be
    for picture in islice(recording.frames(), max(1, BACKGROUND_BYTES // (3 * height * width))):
        middle = picture[placement(crop, *picture.shape[:2])[0]]
        pictures.append(cast(Pixels, cv2.resize(middle, (width, height), interpolation=cv2.INTER_AREA)))
    return pictures, recording.path.is_file()


def _commonest(frame: Pixels) -> tuple[int, ...]:
    """The commonest colour on a coarse grid."""
    sample = frame[:: -(-frame.shape[0] // 24), :: -(-frame.shape[1] // 24)].reshape(-1, 3)
    codes, counts = np.unique(sample @ np.array([2**16, 2**8, 1]), return_counts=True)
    return tuple(int(codes[counts.argmax()]).to_bytes(3))


def background(
    frame: Pixels,
    opacity: float,
    moment: Moment,
    *,
    path: Source = "",
    key: Colour | None = None,
    tolerance: Share = 0.04,
) -> Pixels:
    """Show pictures wherever the frame is within `tolerance` of the key colour, by default its commonest."""
    height, width = frame.shape[:2]
    if path:
        pictures, film = moment.keep(frame.shape, lambda: _pictures(path, height, width))
        first = moment.keep("first", lambda: moment.rng_for("first").random())
        picture = pictures[(int(first * len(pictures)) + film * moment.index) % len(pictures)]
    else:
        clouds = moment.keep(
            frame.shape, lambda: (255 * _clouds(moment.rng_for("clouds"), height, width, 3)).astype(np.uint8)
        )
        picture = _drifted(clouds, moment)
    colour = np.array(_commonest(frame) if key is None else _rgb(key), np.float64)
    behind = cv2.inRange(frame, colour - round(255 * tolerance), colour + round(255 * tolerance))
    return cast(Pixels, cv2.copyTo(cv2.addWeighted(frame, 1 - opacity, picture, opacity, 0), behind, frame.copy()))
