"""Between Play's messages and arrays. Every frame that a client sends is checked here."""

from collections.abc import Sequence

import cv2
import numpy as np

from attnpolicy._rpc import policy_pb2 as pb
from attnpolicy.drawing import Canvas, Overlay, canvas_for
from attnpolicy.errors import InputError
from attnpolicy.frames import LAYOUTS, Encoding, Floats, Pixels, prepare, push, unpack
from attnpolicy.spec import FrameSpec, PolicySpec
from attnpolicy.turn import Answer, Query, Saliency, require_reward, require_saliency
from attnpolicy.wire import SALIENCY

from .episodes import Held
from .refusals import Code, Refusal

KINDS = {number: kind for kind, number in SALIENCY.items()}
ENCODINGS: dict[int, Encoding] = {
    pb.ENCODING_RGB: "rgb",
    pb.ENCODING_BGR: "bgr",
    pb.ENCODING_RGBA: "rgba",
    pb.ENCODING_BGRA: "bgra",
    pb.ENCODING_GREY: "grey",
    pb.ENCODING_JPEG: "jpeg",
    pb.ENCODING_PNG: "png",
}
OVERLAYS: dict[int, Overlay] = {pb.ENCODING_JPEG: "jpeg", pb.ENCODING_PNG: "png"}
LIKELY: dict[float, str] = {
    1: "grey",
    3: "RGB",
    4: "RGBA",
    6: "16-bit",
    12: "float32",
    24: "float64",
}  # by bytes a pixel

# A few bytes of PNG can stand for millions of pixels, so the size of a request does not bound these.
MAX_REQUEST_PIXELS = 2**28
MAX_MAP_BYTES = 2**26


def read_steps(steps: Sequence[pb.Step], episodes: Sequence[Held]) -> tuple[list[Query], list[Canvas | None]]:
    """Push each step's frame onto a copy of its episode's stack. A raw frame that wants a map gets a canvas."""
    queries, canvases = [], []
    pixels = mapped = 0
    for step, episode in zip(steps, episodes, strict=True):
        spec, frame, stack = episode.version.spec, step.frame, episode.observation
        kind, canvas = _saliency(spec, step.saliency) if step.saliency else None, None
        if frame.encoding == pb.ENCODING_PREPARED:
            for prepared in _prepared(spec.frames, frame):
                stack = push(spec.frames, stack, prepared)
        else:
            image, encoding = _pixels(frame)
            stack = push(spec.frames, stack, prepare(spec.frames, image, encoding))
            pixels += len(image) * image.shape[1]
            if kind:
                canvas = canvas_for(image, encoding, step.map_side or None, OVERLAYS.get(step.overlay))
                mapped += canvas.height * canvas.width
            if pixels > MAX_REQUEST_PIXELS or mapped > MAX_MAP_BYTES:
                message = f"A request may hold {MAX_REQUEST_PIXELS:,} pixels, and ask for maps of {MAX_MAP_BYTES:,}."
                raise Refusal(Code.RESOURCE_EXHAUSTED, f"{message} Send fewer frames at once.")
        if step.overlay and not (canvas and canvas.form):
            raise InputError("An overlay is ENCODING_JPEG or ENCODING_PNG, and needs a saliency and a whole frame.")
        assert stack is not None
        state = _state(spec, step.state) if step.state else episode.state
        queries.append(Query(stack, state, require_reward(step.reward), kind))
        canvases.append(canvas)
    return queries, canvases


def _saliency(spec: PolicySpec, number: pb.Saliency) -> Saliency | None:
    if number not in KINDS:
        raise InputError(f"This server knows no saliency {number}. It knows {', '.join(pb.Saliency.keys())}.")
    try:
        require_saliency(spec, KINDS[number])
    except InputError as error:
        raise Refusal(Code.FAILED_PRECONDITION, str(error)) from None
    return KINDS[number]


def _state(spec: PolicySpec, data: bytes) -> Floats:
    if len(data) != 4 * spec.state_size:
        raise InputError(f"This model's state is {4 * spec.state_size} bytes, not {len(data)}. Send a decision's own.")
    return np.frombuffer(data, "<f4")


def _prepared(spec: FrameSpec, frame: pb.Frame) -> Pixels:  # [frames, channels, h, w]
    data, shape = np.frombuffer(frame.data, np.uint8), spec.frame_shape
    frames, rest = divmod(data.size, shape[0] * shape[1] * shape[2])
    if (frame.height, frame.width) != shape[1:] or rest or not 1 <= frames <= spec.stack:
        raise InputError(
            f"Prepared data is 1 to {spec.stack} frames of uint8 {list(shape)}, but this is {data.size} bytes with "
            f"height {frame.height} and width {frame.width}. Send ENCODING_RGB to have the server resize."
        )
    return data.reshape(frames, *shape)


def _pixels(frame: pb.Frame) -> tuple[Pixels, Encoding]:
    if frame.encoding not in ENCODINGS:
        raise InputError("The step's frame has no encoding that this server knows. For raw pixels, set ENCODING_RGB.")
    encoding, height, width = ENCODINGS[frame.encoding], frame.height, frame.width
    if encoding not in LAYOUTS:
        return unpack(frame.data, encoding)
    if not height or not width:
        raise InputError(f"The frame has height {height} and width {width}. Set both to its size in pixels.")
    data, channels = np.frombuffer(frame.data, np.uint8), LAYOUTS[encoding].channels
    if data.size != height * width * channels:
        likely = LIKELY.get(data.size / (height * width))
        raise InputError(
            f"A frame in {encoding.upper()} with height {height} and width {width} is {height * width * channels} "
            f"bytes of uint8, but this is {data.size}{f', as {likely} pixels would be' if likely else ''}. "
            "Check its encoding and size."
        )
    return data.reshape(height, width, channels), encoding


def write_decisions(
    decisions: Sequence[pb.Decision],
    episodes: Sequence[Held],
    answers: Sequence[Answer],
    canvases: Sequence[Canvas | None],
) -> None:
    """Fill in a response's decisions."""
    for decision, episode, answer, canvas in zip(decisions, episodes, answers, canvases, strict=True):
        decision.outcome, decision.action, decision.model_version = pb.OUTCOME_FRESH, answer.action, answer.version
        decision.values.extend(answer.values.tolist())
        if answer.state is not None:
            decision.state = answer.state.astype("<f4").tobytes()
        if (seen := answer.saliency) is None:
            continue
        if canvas is None:
            decision.saliency.floats = seen.astype("<f4").tobytes()
        else:
            seen, image = canvas.draw(episode.version.spec.frames, seen)
            if image:
                decision.saliency.image = image
            else:
                decision.saliency.pixels = cv2.convertScaleAbs(seen, alpha=255).tobytes()
        decision.saliency.height, decision.saliency.width = seen.shape
