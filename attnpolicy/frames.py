"""The one frame pipeline. Training, serving and testing all reach the network through it."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Literal, NamedTuple, cast, get_args

import cv2
import numpy as np
from numpy.typing import NDArray

from attnpolicy.area import Pixels as Pixels
from attnpolicy.area import resizer
from attnpolicy.errors import InputError, UnknownNameError
from attnpolicy.images import decode
from attnpolicy.spec import FrameSpec

Floats = NDArray[np.float32]
Encoding = Literal["rgb", "bgr", "rgba", "bgra", "grey", "jpeg", "png"]
Frame = Pixels | bytes  # bytes for JPEG and PNG

MAX_SIDE = 8192


class Layout(NamedTuple):
    """A raw encoding: its bytes for each pixel, and OpenCV's conversions from it."""

    channels: int
    to_grey: int | None
    to_rgb: int | None


LAYOUTS: dict[str, Layout] = {
    "rgb": Layout(3, cv2.COLOR_RGB2GRAY, None),
    "bgr": Layout(3, cv2.COLOR_BGR2GRAY, cv2.COLOR_BGR2RGB),
    "rgba": Layout(4, cv2.COLOR_RGBA2GRAY, cv2.COLOR_RGBA2RGB),
    "bgra": Layout(4, cv2.COLOR_BGRA2GRAY, cv2.COLOR_BGRA2RGB),
    "grey": Layout(1, None, cv2.COLOR_GRAY2RGB),
}


class Box(NamedTuple):
    """A rectangle, as the slices that cut it out of an image."""

    rows: slice
    columns: slice

    @property
    def size(self) -> tuple[int, int]:
        """Width and height, in OpenCV's order."""
        return self.columns.stop - self.columns.start, self.rows.stop - self.rows.start


def unpack(frame: object, encoding: Encoding) -> tuple[Pixels, Encoding]:
    """Decode a JPEG or PNG, and pass other frames on. Return the pixels with their raw encoding."""
    if encoding in LAYOUTS:
        return cast(Pixels, frame), encoding
    if encoding not in get_args(Encoding):
        raise UnknownNameError("encoding", str(encoding), get_args(Encoding))
    if not isinstance(frame, bytes | bytearray | memoryview | np.ndarray):
        raise InputError(f"A {encoding.upper()} frame is the bytes of the file, not {type(frame).__name__}.")
    return decode(bytes(frame), [encoding.upper()]), "rgb"


def to_rgb(frame: Pixels, encoding: Encoding) -> Pixels:
    """A raw frame in RGB order, which may be the frame itself."""
    conversion = LAYOUTS[encoding].to_rgb
    return frame if conversion is None else cast(Pixels, cv2.cvtColor(frame, conversion))


def require_frame(frame: object, encoding: Encoding = "rgb") -> Pixels:
    """Return `frame` if it is uint8 pixels in that raw encoding, and otherwise say how to make it so."""
    if not isinstance(frame, np.ndarray):
        fix = 'encoding="jpeg" or "png"' if isinstance(frame, bytes) else "numpy.asarray(frame)"
        raise InputError(f"A frame is a NumPy array, not {type(frame).__name__}. Pass {fix}.")
    if frame.dtype != np.uint8:
        raise InputError(
            f"The frame is {frame.dtype}, but the policy scales uint8 pixels itself. "
            "For values in [0, 1], pass (frame * 255).round().astype(numpy.uint8)."
        )
    shape, channels = frame.shape, LAYOUTS[encoding].channels
    if shape[2:] != (channels,) and (channels, frame.ndim) != (1, 2):
        raise InputError(f"The frame has shape {shape}, not [height, width, {channels}]. {_shape_fix(shape)}")
    if not (0 < shape[0] <= MAX_SIDE and 0 < shape[1] <= MAX_SIDE):
        raise InputError(f"The frame has shape {shape}. Each side must be 1 to {MAX_SIDE} pixels.")
    return frame


def _shape_fix(shape: tuple[int, ...]) -> str:
    match shape:
        case (_, _) | (_, _, 1):
            return 'For a grey frame, pass encoding="grey".'
        case (_, _, 3):
            return 'For three channels, pass encoding="rgb" or "bgr".'
        case (3, _, _):
            return "It looks channels-first: pass frame.transpose(1, 2, 0)."
        case (_, _, 4):
            return 'For RGBA, pass encoding="rgba".'
    return "Pass one frame; the episode keeps the stack."


@lru_cache(maxsize=256)
def placement(spec: FrameSpec, height: int, width: int) -> tuple[Box, Box]:
    """Return the part of a frame that the network sees, and the part of the network's input that it fills."""
    frame, seen = (height, width), (spec.height, spec.width)
    return (
        _centred(seen if spec.resize == "crop" else frame, within=frame),
        _centred(frame if spec.resize == "pad" else seen, within=seen),
    )


def _centred(aspect: tuple[int, int], within: tuple[int, int]) -> Box:
    """The largest centred box with the given proportions."""
    scale = min(within[0] / aspect[0], within[1] / aspect[1])
    height, width = max(1, round(aspect[0] * scale)), max(1, round(aspect[1] * scale))
    top, left = (within[0] - height) // 2, (within[1] - width) // 2
    return Box(slice(top, top + height), slice(left, left + width))


def prepare(spec: FrameSpec, frame: Pixels, encoding: Encoding = "rgb") -> Pixels:  # -> [channels, h, w]
    """Turn one raw frame into the size and colour that the network takes."""
    return _preparer(spec, require_frame(frame, encoding).shape, encoding)(frame)


@lru_cache(maxsize=64)
def _preparer(spec: FrameSpec, shape: tuple[int, ...], encoding: Encoding) -> Callable[[Pixels], Pixels]:
    """All that is the same for every frame of a camera is worked out once."""
    source, target = placement(spec, *shape[:2])
    grey, cut, padded = spec.colour == "grey", spec.resize == "crop", spec.resize == "pad"
    conversion = LAYOUTS[encoding].to_grey if grey else LAYOUTS[encoding].to_rgb
    seen = source.size[::-1] + (() if grey else (3,))
    resize = resizer(seen, *target.size)
    if shape[0] * shape[1] > 2**17:
        keep_freed_memory()

    def run(frame: Pixels) -> Pixels:
        image = frame[source] if cut else frame
        small = resize(image.reshape(seen) if conversion is None else cast(Pixels, cv2.cvtColor(image, conversion)))
        planes: Pixels = small[None] if grey else small.transpose(2, 0, 1)
        if not padded:
            return planes
        whole = np.zeros(spec.frame_shape, np.uint8)
        whole[:, target.rows, target.columns] = planes
        return whole

    return run


@cache
def keep_freed_memory() -> None:
    """Once glibc has freed a block this large, it keeps up to twice as much for reuse.

    Otherwise it gives large frames and maps back to the system, and faulting them in takes longer than making them.
    """
    np.empty(30 * 2**20, np.uint8)


def push(spec: FrameSpec, stack: Pixels | None, prepared: Pixels) -> Pixels:  # [stack * channels, h, w]
    """Return a new stack that ends with `prepared`. `None` starts an episode."""
    if stack is None:
        stack = np.tile(prepared if spec.padding == "repeat" else np.zeros_like(prepared), (spec.stack, 1, 1))
    return np.concatenate((stack[len(prepared) :], prepared))


def align(spec: FrameSpec, saliency: Floats, height: int, width: int) -> Floats:  # [any, any] -> [height, width]
    """Lay a map over the network's input onto the caller's frame. What a crop cut off gets 0."""
    source, target = placement(spec, height, width)
    if spec.resize == "pad":
        saliency = cast(Floats, cv2.resize(saliency, (spec.width, spec.height))[target])
    scaled = cast(Floats, cv2.resize(np.minimum(np.maximum(saliency, 0), 1), source.size))
    if spec.resize != "crop":
        return scaled
    aligned = np.zeros((height, width), np.float32)
    aligned[source] = scaled
    return aligned
