"""Drawing maps over frames, and saving clips that a browser can show."""

import os
from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from io import BytesIO
from itertools import chain
from pathlib import Path
from typing import BinaryIO, cast

import cv2
import numpy as np
from PIL import Image

from attnpolicy.errors import InputError
from attnpolicy.files import replacing
from attnpolicy.frames import Floats, Pixels, placement
from attnpolicy.spec import FrameSpec

GLOW = np.array([[0.6, 0, 0], [0.6, 0.63, 0], [0.6, 0, 0.7]], np.float32)  # from grey and the map to RGB
CODECS = {".webm": "VP80", ".mp4": "vp09"}  # OpenCV's wheels have no H.264 encoder
PANEL_SIDE = 210
TILE_SIDE = 280
CAPTION = 20  # pixels high


def fit(image: Pixels, side: int) -> Pixels:
    """Scale an image until its longer side is `side`, to the even sizes that video needs."""
    scale = side / max(image.shape[:2])
    size = [2 * max(1, round(length * scale / 2)) for length in image.shape[1::-1]]
    return cast(Pixels, cv2.resize(image, size, interpolation=cv2.INTER_NEAREST if scale > 1 else cv2.INTER_AREA))


def overlay(frame: Pixels, saliency: Floats) -> Pixels:
    """Dim the frame, and light it up where the map is high. The map may be of any size."""
    weight = cv2.convertScaleAbs(cv2.resize(saliency, frame.shape[1::-1]), alpha=255)
    grey = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)
    return cast(Pixels, cv2.transform(cv2.merge([grey, weight, weight]), GLOW))


def panels(spec: FrameSpec, frame: Pixels, observation: Pixels, saliency: Floats | None) -> Pixels:
    """Side by side: the frame, the newest frame as the network got it, and the map if there is one."""
    shown = fit(frame, PANEL_SIDE)
    source, target = placement(spec, *shown.shape[:2])
    newest = observation[-spec.channels :].transpose(1, 2, 0)[target]
    seen = np.zeros_like(shown)
    seen[source] = np.atleast_3d(cv2.resize(newest, source.size, interpolation=cv2.INTER_NEAREST))
    gap = np.full_like(shown[:, :2], 128)
    return np.hstack([shown, gap, seen] + ([] if saliency is None else [gap, overlay(shown, saliency)]))


def thumbnail(frame: Pixels) -> Pixels:
    """A frame that is small enough to keep many of. It is quick, and may be the frame itself."""
    scale = TILE_SIDE / max(frame.shape[:2])
    size = [max(1, round(length * scale)) for length in frame.shape[1::-1]]
    return frame if scale >= 1 else cast(Pixels, cv2.resize(frame, size, interpolation=cv2.INTER_LINEAR))


def side_by_side(tiles: Sequence[tuple[Pixels, str]]) -> Pixels:
    """Pictures in a row, each under its caption."""
    pictures = [fit(picture, max(PANEL_SIDE, *picture.shape[:2])) for picture, _ in tiles]
    height, width = (max(picture.shape[axis] for picture in pictures) for axis in (0, 1))
    row = np.full((CAPTION + height, len(tiles), max(width, 160) + 4, 3), 24, np.uint8)
    for at, (picture, (_, caption)) in enumerate(zip(pictures, tiles, strict=True)):
        label = row[:CAPTION, at].copy()
        cv2.putText(label, caption, (4, 14), cv2.FONT_HERSHEY_SIMPLEX, 0.38, (255, 255, 255), 1, cv2.LINE_AA)
        row[:CAPTION, at] = label
        row[CAPTION : CAPTION + len(picture), at, 2 : 2 + picture.shape[1]] = picture
    return row.reshape(len(row), -1, 3)


def embed(frames: Sequence[Pixels], rate: float = 10) -> str:
    """The address of a picture that a page can hold: a GIF of several frames, or a JPEG of one."""
    data, still = BytesIO(), len(frames) == 1
    if still:
        Image.fromarray(frames[0]).save(data, "JPEG", quality=80)
    else:
        write_gif(data, frames, rate)
    return f"data:image/{'jpeg' if still else 'gif'};base64,{b64encode(data.getvalue()).decode()}"


def write_gif(file: Path | BinaryIO, frames: Iterable[Pixels], rate: float) -> None:
    images = (Image.fromarray(frame).quantize(128, Image.Quantize.FASTOCTREE) for frame in frames)
    next(images).save(
        file, "GIF", save_all=True, append_images=images, duration=max(20, round(1000 / rate, -1)), loop=0
    )


def require_video_name(path: Path) -> None:
    if path.suffix.lower() not in (*CODECS, ".gif"):
        raise InputError(f"{path} does not name a video that browsers play. End it in .webm, .mp4 or .gif.")


def write_video(path: Path, frames: Iterator[Pixels], rate: float) -> None:
    """Encode frames as they come, in the format that the name asks for."""
    require_video_name(path)
    with replacing(path) as scratch:
        scratch.touch()  # raises the real reason if the folder cannot be written
        if path.suffix.lower() == ".gif":
            write_gif(scratch, frames, rate)
            return
        first = next(frames)
        codec = cv2.VideoWriter.fourcc(*CODECS[path.suffix.lower()])
        with _muted_stderr():  # OpenCV calls every WebM codec unsupported, and then uses it
            writer = cv2.VideoWriter(str(scratch), cv2.CAP_FFMPEG, codec, rate, first.shape[1::-1])
        if not writer.isOpened():
            raise InputError(f"This build of OpenCV cannot write {path}. Name a .gif file instead.")
        try:
            with ThreadPoolExecutor(1) as encoder:  # it works on one frame while the next is drawn
                written: Future[object] = encoder.submit(lambda: None)
                for frame in chain([first], frames):
                    written.result()
                    written = encoder.submit(writer.write, cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
                written.result()
        finally:
            writer.release()


@contextmanager
def _muted_stderr() -> Iterator[None]:
    saved = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
