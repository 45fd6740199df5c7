"""Between wire messages and arrays. Everything that a client sends is checked here."""

from collections.abc import Sequence

import grpc
import numpy as np

from attnpolicy._rpc import policy_pb2 as pb
from attnpolicy.errors import InputError
from attnpolicy.frames import Pixels, align, prepare, push
from attnpolicy.policy import Answer, require_saliency
from attnpolicy.spec import FrameSpec, PolicySpec
from attnpolicy.wire import SALIENCY

KINDS = {number: kind for kind, number in SALIENCY.items()}


class Refusal(Exception):
    """Ends one call with a status code and a message."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


def advance(spec: PolicySpec, stacks: dict[int, Pixels], steps: Sequence[pb.Step]) -> list[Pixels]:
    """Push each step's frame onto its episode's stack, and return those stacks."""
    observations = []
    for step in steps:
        _check_saliency(spec, step.saliency)
        stack = None if step.start else stacks.get(step.episode)
        for frame in _prepared(spec.frames, step.frame):
            stack = stacks[step.episode] = push(spec.frames, stack, frame)
        observations.append(stacks[step.episode])
    return observations


def _check_saliency(spec: PolicySpec, number: pb.Saliency) -> None:
    if number not in KINDS:
        raise InputError(f"This server knows no saliency {number}. It knows {', '.join(pb.Saliency.keys())}.")
    try:
        require_saliency(spec, KINDS[number])
    except InputError as error:
        raise Refusal(grpc.StatusCode.FAILED_PRECONDITION, str(error)) from None


def _prepared(spec: FrameSpec, frame: pb.Frame) -> Sequence[Pixels] | Pixels:
    data = np.frombuffer(frame.data, np.uint8)
    height, width = frame.height, frame.width
    if frame.encoding == pb.ENCODING_PREPARED:
        frames, rest = divmod(data.size, spec.channels * spec.height * spec.width)
        if (height, width) != (spec.height, spec.width) or rest or not 1 <= frames <= spec.stack:
            raise InputError(
                f"Prepared data is 1 to {spec.stack} frames of uint8 {list(spec.frame_shape)}, but this is {data.size} "
                f"bytes with height {height} and width {width}. Send ENCODING_RGB to have the server resize."
            )
        return data.reshape(frames, *spec.frame_shape)
    if frame.encoding != pb.ENCODING_RGB:
        raise InputError("The step's frame has no encoding that this server knows. For raw pixels, set ENCODING_RGB.")
    if not height or not width:
        raise InputError(f"The frame has height {height} and width {width}. Set both to its size in pixels.")
    if data.size != height * width * 3:
        likely = {1: "grey", 4: "RGBA", 6: "16-bit", 12: "float32", 24: "float64"}.get(data.size / (height * width))  # type: ignore[call-overload]
        raise InputError(
            f"An RGB frame with height {height} and width {width} is {height * width * 3} bytes of uint8, but this is "
            f"{data.size}{f', as {likely} pixels would be' if likely else ''}. Send uint8 [height, width, 3]."
        )
    return [prepare(spec, data.reshape(height, width, 3))]


def respond(spec: FrameSpec, steps: Sequence[pb.Step], answers: Sequence[Answer]) -> bytes:
    """Serialise the answers to a request's steps."""
    response = pb.PlayResponse()
    for step, (action, values, seen) in zip(steps, answers, strict=True):
        decision = response.decisions.add(action=action, values=values.tolist())
        if seen is None:
            continue
        if step.frame.encoding == pb.ENCODING_PREPARED:
            decision.saliency.floats = seen.astype("<f4").tobytes()
        else:
            seen = align(spec, seen, step.frame.height, step.frame.width)
            decision.saliency.pixels = (255 * seen + 0.5).astype(np.uint8).tobytes()
        decision.saliency.height, decision.saliency.width = seen.shape
    return response.SerializeToString()
