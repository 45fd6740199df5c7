"""How someone else's network takes its frames: what its ports show, and what has to be asked."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from attnpolicy.errors import InputError, UnknownNameError
from attnpolicy.frames import Floats, Pixels
from attnpolicy.spec import FrameSpec, problems

from .hints import MAX_ACTIONS, Hints

Arrays = dict[str, NDArray[Any]]

AXES = "nschw"  # batch, stack, channels, height, width
FREE = -1
MAX_ELEMENTS = 2**24  # of one input for one decision
TOLERANCE = 1e-4  # times the largest output
HALF_TOLERANCE = 1e-2  # for a network in 16-bit floats


class Port(NamedTuple):
    """One of a network's inputs."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]  # FREE where any size will do

    def __str__(self) -> str:
        return f"{self.name!r} ({self.dtype} {list(self.shape)})"

    def filled(self, value: float) -> NDArray[Any]:
        """One decision's worth of a single value."""
        shape = [1 if size == FREE else size for size in self.shape]
        if min(shape, default=1) < 1 or math.prod(shape) > MAX_ELEMENTS:
            raise InputError(f"The input {self} must have 1 to {MAX_ELEMENTS:,} elements.")
        return np.full(shape, value, self.dtype)


@dataclass(frozen=True)
class Feed:
    """The way from our stacks of frames to a network's image input."""

    port: Port
    layout: str  # a letter of AXES for each of the port's axes
    frames: FrameSpec
    order: NDArray[np.int64] | None  # of the stack's planes, if it is not ours
    divisor: int
    mean: Floats  # this and `std` are [stack * channels, 1, 1]
    std: Floats

    @property
    def shape(self) -> list[int]:
        """The port's shape, with -1 for the batch."""
        return [-1 if axis == "n" else size for axis, size in zip(self.layout, self.port.shape, strict=True)]

    @property
    def split(self) -> list[int]:
        """The same axes in our order."""
        return [self.shape[self.layout.index(axis)] for axis in AXES if axis in self.layout]

    @property
    def permutation(self) -> list[int]:
        """From `split` to `shape`."""
        return [sorted(self.layout, key=AXES.index).index(axis) for axis in self.layout]

    @property
    def normalised(self) -> bool:
        return bool(self.mean.any() or (self.std != 1).any())

    def pixels(self, observations: Pixels) -> NDArray[Any]:
        """Return the network's input for a batch of stacks."""
        image: NDArray[Any] = observations if self.order is None else observations[:, self.order]
        if self.divisor != 1:
            image = image / np.float32(self.divisor)
        if self.normalised:
            image = (image - self.mean) / self.std
        return np.ascontiguousarray(image.reshape(self.split).transpose(self.permutation), self.port.dtype)


def pick(kind: str, names: Collection[str], option: str, hints: Hints) -> str:
    """The only one of `names`, or the one that the user named with `option`."""
    named: str | None = getattr(hints, option)
    if named is None and len(names) > 1:
        raise InputError(
            f"The network has several {kind}s: {', '.join(names)}. Name the one with the "
            f"{'frames' if option == 'input' else 'Q-values or logits'}: {hints.spell(option, 'NAME')}."
        )
    if named is not None and named not in names:
        raise UnknownNameError(kind, named, names)
    if not names:
        raise InputError(f"The network has no {kind} that a policy could use.")
    return named or next(iter(names))


def image_port(ports: Sequence[Port], hints: Hints) -> Port:
    """The input that takes the frames."""
    images = list(ports)
    if hints.input is None:
        images = [p for p in ports if len(p.shape) > 3] or [p for p in ports if len(p.shape) == 3 and p.shape[1] != 1]
    by_name = {port.name: port for port in images or ports}
    port = by_name[pick("input", by_name, "input", hints)]
    if shape := hints.input_shape:
        if len(shape) == len(port.shape) - 1:
            shape = (port.shape[0], *shape)  # given without the batch
        if port.shape and not (
            len(shape) == len(port.shape) and all(a in (FREE, b) for a, b in zip(port.shape, shape, strict=True))
        ):
            raise InputError(f"The input {port} cannot have the shape {list(hints.input_shape)}.")
        port = port._replace(shape=(FREE, *shape[1:]) if port.shape[:1] in ((), (FREE,)) and shape[0] == 1 else shape)
    return port


def _layout(shape: tuple[int, ...]) -> str | None:
    """The channels are the short axis, if there is one."""
    if len(shape) == 3 and shape[0] in (1, FREE):
        return "nhw"
    first, middle, last = shape[-3:]
    image = "chw" if first < min(middle, last) else "hwc" if last < min(first, middle) else None
    if image is None or (len(shape) == 5 and (min(first, last) not in (1, 3) or shape[1] > 32)):
        return None
    return "ns"[: len(shape) - 3] + image


def find_feed(port: Port, hints: Hints, layout: str | None = None) -> Feed:
    """Work out how to feed an image input. `layout` is what the graph behind it shows."""
    if not port.shape or FREE in port.shape[1:]:
        example = hints.spell("input_shape", "1,4,84,84")
        raise InputError(
            f"The input {port} does not show its size. Give the one that it was trained on, as in {example}."
        )
    if not 3 <= len(port.shape) <= len(AXES) or port.dtype.kind not in "uif" or port.dtype == np.int8:
        raise InputError(f"The input {port} is not an image. attnpolicy needs a policy that looks at pixels.")
    layout = (hints.layout or layout or _layout(port.shape) or "").lower()
    if not {"h", "w"} <= set(layout) <= set(AXES) or not len(layout) == len(set(layout)) == len(port.shape):
        raise InputError(
            f"Say what each axis of the input {port} is, as in {hints.spell('layout', 'nchw')}: "
            "n the batch, s the stack, c the channels, h the height and w the width."
        )
    sizes = dict.fromkeys(AXES, 1) | dict(zip(layout, port.shape, strict=True))
    if sizes["n"] > 1:
        raise InputError(
            f"The input {port} has its batch fixed at {sizes['n']}. Export it with a batch of 1 or a free one. "
            f"If that axis is the stack, say so, as in {hints.spell('layout', 'shwc')}."
        )
    colour = hints.colour or ("grey" if sizes["c"] % 3 else "rgb")
    channels = 1 if colour == "grey" else 3
    if sizes["c"] % channels:
        raise InputError(f"The input {port} has {sizes['c']} channels, which is not a stack of {colour} frames.")
    try:
        frames = FrameSpec(
            height=sizes["h"],
            width=sizes["w"],
            colour="grey" if colour == "grey" else "rgb",
            resize=hints.resize,
            stack=sizes["s"] * sizes["c"] // channels,
            padding=hints.padding,
        )
    except ValidationError as error:
        raise InputError(f"The input {port}, read as {layout}, is out of range. {problems(error)}.") from None
    if not {len(hints.mean), len(hints.std)} <= {1, channels}:
        raise InputError(f"The mean and std are one number each, or one for each channel of a {colour} frame.")
    planes = frames.observation_shape[0]
    mean, std = (np.resize(np.array(each, np.float32), (planes, 1, 1)) for each in (hints.mean, hints.std))
    order = np.arange(planes, dtype=np.int64).reshape(-1, 3)[:, ::-1].flatten() if colour == "bgr" else None
    feed = Feed(port, layout, frames, order, 255 if hints.pixel_range == 1 else 1, mean, std)
    if port.dtype.kind == "f" and hints.pixel_range is None:
        raise InputError(
            f"The input {port} does not show the range of its pixels. Pass {hints.spell('pixel_range', 1)} if the "
            f"network takes 0 to 1, or {hints.spell('pixel_range', 255)} if it takes 0 to 255."
        )
    if port.dtype.kind != "f" and (feed.divisor != 1 or feed.normalised):
        raise InputError(f"The input {port} takes whole pixels from 0 to 255. Give no pixel range, mean or std.")
    return feed


def constants(ports: Sequence[Port], hints: Hints) -> Arrays:
    """The inputs that the user holds at one value."""
    by_name = {port.name: port for port in ports}
    if unknown := sorted(hints.constant.keys() - by_name.keys()):
        raise InputError(f"{unknown[0]!r} is not among the network's other inputs, which are {list(by_name)}.")
    return {name: by_name[name].filled(value) for name, value in hints.constant.items()}


def count_values(name: str, output: NDArray[Any]) -> int:
    """The number of actions that one decision's output speaks of."""
    if output.dtype.kind != "f" or output.squeeze().ndim != 1 or output.size > MAX_ACTIONS:
        raise InputError(
            f"The output {name!r} is {output.dtype} {list(output.shape)} for one frame, and not a Q-value or logit for "
            "each of several actions. Export the network with such an output; for a distributional one, its mean."
        )
    return output.size


def varied_stacks(frames: FrameSpec) -> Pixels:
    """Eight unlike inputs: noise, blocks and sparse dots, bright and dim."""
    rng = np.random.default_rng(0)
    planes, height, width = frames.observation_shape
    stacks = np.stack(
        [rng.integers(top, size=(planes, height, width), dtype=np.uint8) for top in (256, 16, 256, 96) * 2]
    )
    stacks[4:] = stacks[4:, :, np.arange(height) // 6][..., np.arange(width) // 6]
    stacks[2::4] *= stacks[2::4] > 224
    return stacks


def agree(expected: NDArray[Any], got: NDArray[Any], tolerance: float) -> bool:
    """Whether two outputs are the same but for rounding."""
    scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    return expected.shape == got.shape and np.allclose(expected, got, rtol=0, atol=tolerance * scale + 1e-7)
