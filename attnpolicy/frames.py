"""The one frame pipeline. Training, serving and testing all reach the network through it."""

from typing import NamedTuple, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from attnpolicy.errors import InputError
from attnpolicy.spec import FrameSpec

Pixels = NDArray[np.uint8]
Floats = NDArray[np.float32]

MAX_SIDE = 8192


class Box(NamedTuple):
    """A rectangle, as the slices that cut it out of an image."""

    rows: slice
    columns: slice

    @property
    def size(self) -> tuple[int, int]:
        """Width and height, in OpenCV's order."""
        return self.columns.stop - self.columns.start, self.rows.stop - self.rows.start


def require_frame(frame: object) -> Pixels:
    """Return `frame` if it is uint8 [H, W, 3], and otherwise say how to make it so."""
    if not isinstance(frame, np.ndarray):
        raise InputError(f"A frame is a NumPy array, not {type(frame).__name__}. Pass numpy.asarray(frame).")
    if frame.dtype != np.uint8:
        raise InputError(
            f"The frame is {frame.dtype}, but the policy scales uint8 pixels itself. "
            "For values in [0, 1], pass (frame * 255).round().astype(numpy.uint8)."
        )
    if frame.ndim != 3 or frame.shape[2] != 3:
        raise InputError(f"The frame has shape {frame.shape}, not [height, width, 3]. {_shape_fix(frame.shape)}")
    if not 0 < min(frame.shape[:2]) <= max(frame.shape[:2]) <= MAX_SIDE:
        raise InputError(f"The frame has shape {frame.shape}. Each side must be 1 to {MAX_SIDE} pixels.")
    return frame


def _shape_fix(shape: tuple[int, ...]) -> str:
    match shape:
        case (_, _) | (_, _, 1):
            return "For a grey frame, pass numpy.dstack([frame] * 3)."
        case (3, _, _):
            return "It looks channels-first: pass frame.transpose(1, 2, 0)."
        case (_, _, 4):
            return "For RGBA, pass frame[..., :3]."
    return "Pass one RGB frame; the episode keeps the stack."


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


def prepare(spec: FrameSpec, frame: Pixels) -> Pixels:  # [H, W, 3] -> [channels, h, w]
    """Turn one raw RGB frame into the size and colour that the network takes."""
    source, target = placement(spec, *require_frame(frame).shape[:2])
    image = cv2.cvtColor(frame[source], cv2.COLOR_RGB2GRAY) if spec.colour == "grey" else frame[source]
    small = cv2.resize(image, target.size, interpolation=cv2.INTER_AREA)
    prepared = np.zeros(spec.frame_shape, np.uint8)
    prepared[:, target.rows, target.columns] = small if small.ndim == 2 else small.transpose(2, 0, 1)
    return prepared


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
    aligned = np.zeros((height, width), np.float32)
    np.clip(cv2.resize(saliency, source.size), 0, 1, out=aligned[source])
    return aligned
