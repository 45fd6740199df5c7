"""A map in the form that a caller asks for: at the frame's size or smaller, and as a ready overlay."""

from typing import Literal, NamedTuple, cast, get_args

import cv2

from attnpolicy.errors import InputError, UnknownNameError
from attnpolicy.frames import Encoding, Floats, Pixels, align, to_rgb
from attnpolicy.pictures import overlay
from attnpolicy.spec import FrameSpec

Overlay = Literal["jpeg", "png"]


class Canvas(NamedTuple):
    """What drawing needs to keep of a frame."""

    height: int
    width: int
    form: Overlay | None
    picture: Pixels | None  # RGB, at that size; only for an overlay

    def draw(self, spec: FrameSpec, saliency: Floats) -> tuple[Floats, bytes | None]:
        """Lay a map over the network's input onto the frame. Return it, and the overlay's file if one is wanted."""
        aligned = align(spec, saliency, self.height, self.width)
        if self.picture is None:
            return aligned, None
        image = cv2.cvtColor(overlay(self.picture, aligned), cv2.COLOR_RGB2BGR)
        return aligned, cv2.imencode(f".{self.form}", image)[1].tobytes()


def canvas_for(frame: Pixels, encoding: Encoding, side: int | None = None, form: Overlay | None = None) -> Canvas:
    """`side` bounds the map's longer side. The frame's proportions stay."""
    height, width = frame.shape[:2]
    if side is not None:
        if not side >= 1:
            raise InputError(f"The map's side is a positive number of pixels, not {side}.")
        scale = min(1, side / max(height, width))
        height, width = max(1, round(height * scale)), max(1, round(width * scale))
    if form is None:
        return Canvas(height, width, None, None)
    if form not in get_args(Overlay):
        raise UnknownNameError("form of overlay", str(form), get_args(Overlay))
    small = cast(Pixels, cv2.resize(frame, (width, height), interpolation=cv2.INTER_AREA))
    return Canvas(height, width, form, to_rgb(small, encoding))
