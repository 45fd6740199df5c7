"""The Open Inference Protocol, with Triton's sequences and streaming call. A sequence is an episode."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from importlib.metadata import version as release
from typing import Any

import grpc
import numpy as np
from numpy.typing import NDArray

from attnpolicy.drawing import Canvas, canvas_for
from attnpolicy.errors import InputError, UnknownNameError
from attnpolicy.frames import Pixels, prepare, push
from attnpolicy.images import decode
from attnpolicy.inference_messages import SERVICE, oip
from attnpolicy.spec import PolicySpec
from attnpolicy.turn import Answer, Query, Saliency, require_reward, require_saliency

from .episodes import Capacity, Episodes, Held
from .models import Models, ServedModel, Version
from .refusals import MISTAKES, Code, Context, Refusal, Refusals
from .service import LARGE
from .tensors import add_output, parameter, read_inputs

MAX_ID = 1024  # characters of a sequence's name

Key = tuple[str, str, int | str]  # the connection if that matters, the model, and the sequence's id


class InferenceService:
    """`per_connection` keeps a sequence to the connection that started it, where another might reach another worker."""

    def __init__(self, models: Models, capacity: Capacity, refusals: Refusals, per_connection: bool) -> None:
        self._models, self._capacity, self._refusals, self._per_connection = models, capacity, refusals, per_connection
        self._sequences: Episodes[Key] = Episodes(capacity)
        self._turns: dict[Key, asyncio.Future[None]] = {}  # done when the sequence's latest request is

    def handler(self) -> grpc.GenericRpcHandler:
        calls: dict[str, Callable[[Any, Context], Awaitable[Any]]] = {
            "ServerLive": self._live,
            "ServerReady": self._ready,
            "ModelReady": self._model_ready,
            "ServerMetadata": self._metadata,
            "ModelMetadata": self._model_metadata,
            "ModelInfer": self._infer,
        }
        methods: dict[str, Any] = {name: self._unary(name, call) for name, call in calls.items()}
        methods["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self._stream)
        return grpc.method_handlers_generic_handler(SERVICE.full_name, methods)

    def _unary(self, name: str, call: Callable[[Any, Context], Awaitable[Any]]) -> Any:
        async def handle(data: bytes, context: Context) -> Any:
            with self._refusals.ending(context):
                return (await call(getattr(oip, f"{name}Request").FromString(data), context)).SerializeToString()
            return b""

        return grpc.unary_unary_rpc_method_handler(handle)

    async def _stream(self, _: object, context: Context) -> None:
        with self._refusals.ending(context), self._capacity.stream() as stream:
            while isinstance(data := await context.read(), bytes):
                stream.quiet_since, response = math.inf, oip.ModelStreamInferResponse()
                try:
                    request = oip.ModelInferRequest.FromString(data)
                    response.infer_response.id = request.id
                    response.infer_response.CopyFrom(await self._infer(request, context))
                except MISTAKES as error:
                    response.error_message = str(self._refusals.note(error, context))
                stream.quiet_since = time.monotonic()
                await context.write(response.SerializeToString())

    def sweep(self) -> None:
        oldest = time.monotonic() - self._capacity.limits.idle_seconds
        self._sequences.finish([key for key, episode in self._sequences.held.items() if episode.used < oldest])

    async def _live(self, *_: object) -> Any:
        return oip.ServerLiveResponse(live=True)

    async def _ready(self, *_: object) -> Any:
        return oip.ServerReadyResponse(ready=not self._capacity.draining)

    async def _model_ready(self, request: Any, _: object) -> Any:
        served = self._models.get(request.name)
        return oip.ModelReadyResponse(ready=served is not None and request.version in ("", *served.versions))

    async def _metadata(self, *_: object) -> Any:
        extensions = ["sequence", "sequence(string_id)"]
        return oip.ServerMetadataResponse(name="attnpolicy", version=release("attnpolicy"), extensions=extensions)

    async def _model_metadata(self, request: Any, _: object) -> Any:
        served = self._models.choose(request.name)
        spec = _find(served, request.version).spec
        response = oip.ModelMetadataResponse(name=served.name, versions=served.versions, platform="onnx_onnxv1")
        response.inputs.add(name="frame", datatype="UINT8", shape=[1, -1, -1, 3])
        if spec.state_size:
            response.inputs.add(name="reward", datatype="FP32", shape=[1])
        else:
            response.inputs.add(name="observation", datatype="UINT8", shape=[-1, *spec.frames.observation_shape])
        for name, (datatype, shape) in _outputs(spec).items():
            response.outputs.add(name=name, datatype=datatype, shape=shape)
        return response

    async def _infer(self, request: Any, context: Context) -> Any:
        began, served = time.monotonic(), self._models.choose(request.model_name)
        sequence = parameter(request, "sequence_id", "int64_param", "uint64_param", "string_param")
        start, end = (parameter(request, f"sequence_{name}", "bool_param") for name in ("start", "end"))
        if len(str(sequence)) > MAX_ID:
            raise InputError(f"A sequence_id has at most {MAX_ID} characters.")
        if sequence:
            key = (context.peer() if self._per_connection else "", served.name, sequence)
            response = await self._in_turn(key, lambda: self._step(request, served, key, start, end))
        elif start or end:
            raise InputError("sequence_start and sequence_end need a sequence_id that is not zero or empty.")
        else:
            response = await self._batch(request, _find(served, request.model_version))
        seconds = time.monotonic() - began
        response.parameters["server_ms"].double_param = 1000 * seconds
        served.seconds.observe(seconds)
        served.fresh.inc(response.outputs[0].shape[0])
        return response

    async def _in_turn(self, key: Key, work: Callable[[], Awaitable[Any]]) -> Any:
        """Take one sequence's requests in the order that they came."""
        before = self._turns.get(key)
        own = self._turns[key] = asyncio.get_running_loop().create_future()

        def done(_: object = None) -> None:
            own.set_result(None)
            if self._turns[key] is own:
                del self._turns[key]

        try:
            if before:
                await asyncio.shield(before)
            return await work()
        finally:
            before.add_done_callback(done) if before and not before.done() else done()

    async def _step(self, request: Any, served: ServedModel, key: Key, start: bool, end: bool) -> Any:
        if start:  # even if this request is refused, the next must not continue the game before
            self._sequences.finish([key])
        episode = Held(served, _find(served, request.model_version)) if start else self._sequences.held.get(key)
        if episode is None:
            raise InputError(f"The sequence {key[2]!r} is unknown, or was idle too long. Send it with sequence_start.")
        episode.used, version = time.monotonic(), episode.version
        inputs, wanted = read_inputs(request), _wanted(request, version.spec)
        frame, reward = inputs.get("frame"), inputs.get("reward", np.zeros(1))
        if frame is None or "observation" in inputs:
            raise InputError("Within a sequence the input is `frame`, and the server keeps the stack.")
        if isinstance(reward, bytes) or reward.size != 1:
            raise InputError("The input reward is FP32 [1].")

        def look() -> tuple[Pixels, Canvas]:
            pixels, frames = _frame(frame), version.spec.frames
            return push(frames, episode.observation, prepare(frames, pixels)), _canvas(request, pixels, wanted)

        slow = isinstance(frame, bytes) or frame.size > LARGE or "overlay" in wanted
        observation, canvas = await asyncio.to_thread(look) if slow else look()
        query = Query(observation, episode.state, require_reward(reward.item()), _kind(request, version.spec, wanted))
        answers = await version.answer([query])
        if start:
            self._sequences.put(key, episode)
        episode.advance(query, answers[0])
        if end:
            self._sequences.finish([key])
        arguments = request, version, wanted, answers, canvas
        return await asyncio.to_thread(_response, *arguments) if slow else _response(*arguments)

    async def _batch(self, request: Any, version: Version) -> Any:
        inputs, wanted, shape = (
            read_inputs(request),
            _wanted(request, version.spec),
            version.spec.frames.observation_shape,
        )
        stacks = inputs.get("observation")
        if version.spec.state_size or len(inputs) != 1 or not isinstance(stacks, np.ndarray):
            other = "This model is recurrent." if version.spec.state_size else "Or send ready stacks as `observation`."
            raise InputError(f"Send `frame` with a sequence_id, and sequence_start on the first. {other}")
        if "overlay" in wanted:
            raise InputError("An overlay needs a whole frame. Send `frame` within a sequence.")
        if stacks.shape[1:] != shape:
            raise InputError(f"The input observation is UINT8 {[-1, *shape]}, not {list(stacks.shape)}.")
        answers = await version.answer(
            [Query(stack, None, 0.0, _kind(request, version.spec, wanted)) for stack in stacks]
        )
        return _response(request, version, wanted, answers, _canvas(request, stacks[0, 0], wanted), stacks=True)


def _find(served: ServedModel, version: str) -> Version:
    if version and version not in served.versions:
        raise Refusal(Code.NOT_FOUND, f"{UnknownNameError('version', version[:100], served.versions)} Or name none.")
    return served.find(version)


def _outputs(spec: PolicySpec) -> dict[str, tuple[str, list[int]]]:
    return {
        "action": ("INT64", [-1]),
        "values": ("FP32", [-1, len(spec.actions)]),
        "saliency": ("FP32", [-1, -1, -1]),
        "overlay": ("BYTES", [-1]),
    }


def _wanted(request: Any, spec: PolicySpec) -> list[str]:
    """Asking for no outputs means all that come at no cost, and those that a parameter describes."""
    for output in request.outputs:
        if output.name not in _outputs(spec):
            raise UnknownNameError("output", output.name[:100], _outputs(spec))
    if request.outputs:
        return list(dict.fromkeys(output.name for output in request.outputs))
    maps = [name for name in ("saliency", "overlay") if name in request.parameters]
    return list(dict.fromkeys(["action", "values", *(["saliency"] if spec.attention else []), *maps]))


def _kind(request: Any, spec: PolicySpec, wanted: list[str]) -> Saliency | None:
    if "saliency" not in wanted and "overlay" not in wanted:
        return None
    kind: Saliency = parameter(request, "saliency", "string_param") or "attention"
    require_saliency(spec, kind)
    return kind


def _canvas(request: Any, frame: Pixels, wanted: list[str]) -> Canvas:
    form = (parameter(request, "overlay", "string_param") or "jpeg") if "overlay" in wanted else None
    return canvas_for(frame, "rgb", parameter(request, "map_side", "int64_param", "uint64_param"), form)  # type: ignore[arg-type]


def _frame(given: NDArray[Any] | bytes) -> Pixels:
    if isinstance(given, bytes):
        return decode(given, ["JPEG", "PNG"])
    if given.ndim != 4 or (len(given), given.shape[3]) != (1, 3):
        raise InputError(f"The input frame is UINT8 [1, height, width, 3], in RGB order, not {list(given.shape)}.")
    return given.reshape(given.shape[1:])


def _response(
    request: Any, version: Version, wanted: list[str], answers: Sequence[Answer], canvas: Canvas, stacks: bool = False
) -> Any:
    """With `stacks`, maps are aligned with the network's input and not with a frame."""
    response = oip.ModelInferResponse(model_name=version.name, model_version=version.id, id=request.id)
    frames = version.spec.frames.changed(resize="stretch") if stacks else version.spec.frames
    drawn = [canvas.draw(frames, answer.saliency) for answer in answers if answer.saliency is not None]
    columns: dict[str, list[Any]] = {
        "action": [answer.action for answer in answers],
        "values": [answer.values for answer in answers],
        "saliency": [aligned for aligned, _ in drawn],
        "overlay": [image for _, image in drawn],
    }
    for name in wanted:
        add_output(response, name, _outputs(version.spec)[name][0], columns[name])
    return response
