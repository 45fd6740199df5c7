"""`PolicyService`: which model a stream plays, its episodes' stacks, and the limits on both."""

import asyncio
import hashlib
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError

from attnpolicy._rpc import policy_pb2 as pb
from attnpolicy.agents import find
from attnpolicy.errors import InputError, UnknownNameError
from attnpolicy.frames import Pixels
from attnpolicy.model import OnnxModel
from attnpolicy.wire import SERVICE

from .batching import Batcher
from .messages import Refusal, advance, respond

Context = grpc.aio.ServicerContext[bytes, bytes]
Code = grpc.StatusCode
T = TypeVar("T")

LARGE = 2**20  # bytes; the pixels of a larger request are handled off the event loop, so that others need not wait

log = logging.getLogger("attnpolicy.serving")


@dataclass(frozen=True)
class Limits:
    streams: int = 1024
    episodes: int = 16_384  # over all streams
    idle_seconds: float = 600


@dataclass(frozen=True)
class Served:
    name: str
    version: str
    batcher: Batcher


def load_models(sources: Sequence[str], threads: int = 1) -> dict[str, Served]:
    """Load and warm up each policy, named after its agent or its file's stem."""
    models: dict[str, Served] = {}
    for path in map(find, sources):
        if path.stem in models:
            raise InputError(f"Two policies would both be served as {path.stem!r}. Rename one of the files.")
        with path.open("rb") as file:
            version = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        models[path.stem] = Served(path.stem, version, Batcher(OnnxModel(path, threads)))
    return models


class PolicyService:
    def __init__(self, models: dict[str, Served], limits: Limits) -> None:
        self._models, self._limits = models, limits
        self._streams = self._episodes = 0

    def handler(self) -> grpc.GenericRpcHandler:
        """Messages come and go as bytes, so that one that does not parse gets a proper refusal too."""
        methods: dict[str, Any] = {
            "Describe": grpc.unary_unary_rpc_method_handler(self._describe),
            "Play": grpc.stream_stream_rpc_method_handler(self._play),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    def _choose(self, name: str) -> Served:
        if not name and len(self._models) > 1:
            raise InputError(f"This server has several models. Name one of: {', '.join(self._models)}.")
        if name and name not in self._models:
            raise Refusal(Code.NOT_FOUND, str(UnknownNameError("model", name[:100], self._models)))
        return self._models[name or next(iter(self._models))]

    async def _describe(self, data: bytes, context: Context) -> bytes:
        async with _refusals(context):
            served = self._choose(pb.DescribeRequest.FromString(data).model)
        spec = served.batcher.model.spec
        return pb.DescribeResponse(
            model=served.name, model_version=served.version, actions=spec.actions, spec_json=spec.model_dump_json()
        ).SerializeToString()

    async def _play(self, _: object, context: Context) -> None:
        stacks: dict[int, Pixels] = {}
        served, held = None, 0
        self._streams += 1
        try:
            async with _refusals(context):
                if self._streams > self._limits.streams:
                    raise Refusal(
                        Code.RESOURCE_EXHAUSTED, f"All {self._limits.streams} streams are taken. Try again later."
                    )
                while (data := await self._read(context)) is not None:
                    request = pb.PlayRequest.FromString(data)
                    served = served or self._choose(request.model)
                    held += self._admit(served, request, stacks)
                    await context.write(await _step(served, request.steps, stacks, large=len(data) > LARGE))
        finally:
            self._streams -= 1
            self._episodes -= held

    async def _read(self, context: Context) -> bytes | None:
        try:
            async with asyncio.timeout(self._limits.idle_seconds):
                data = await context.read()
        except TimeoutError:
            message = f"The stream was idle for {self._limits.idle_seconds:g} s. Start its episodes on a new stream."
            raise Refusal(Code.DEADLINE_EXCEEDED, message) from None
        return data if isinstance(data, bytes) else None

    def _admit(self, served: Served, request: pb.PlayRequest, stacks: dict[int, Pixels]) -> int:
        """Check a request as a whole, and make room for its new episodes. Return how many those are."""
        if request.model not in ("", served.name):
            raise InputError(f"This stream plays {served.name!r}. Open another stream for another model.")
        if request.model_version not in ("", served.version):
            message = (
                f"The model {served.name!r} is now version {served.version}. Connect again, and start new episodes."
            )
            raise Refusal(Code.FAILED_PRECONDITION, message)
        if not request.steps:
            raise InputError("The request has no steps. Put the frame in `steps`.")
        full = len(request.steps) > self._limits.episodes
        episodes = set() if full else {step.episode for step in request.steps}
        new = len(episodes.difference(stacks))
        if full or self._episodes + new > self._limits.episodes:
            message = f"The server holds at most {self._limits.episodes} episodes. Reuse episode numbers, with `start`."
            raise Refusal(Code.RESOURCE_EXHAUSTED, message)
        if len(episodes) < len(request.steps):
            raise InputError("Two steps of the request have the same `episode`. Give each environment its own number.")
        self._episodes += new
        return new


async def _step(served: Served, steps: Sequence[pb.Step], stacks: dict[int, Pixels], large: bool) -> bytes:
    async def run(work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.to_thread(work, *arguments) if large else work(*arguments)

    spec = served.batcher.model.spec
    observations = await run(advance, spec, stacks, steps)
    try:
        answers = await served.batcher.submit(observations, [bool(step.saliency) for step in steps])
    except Exception as error:
        log.error("The model %r failed: %s", served.name, error)
        raise Refusal(Code.INTERNAL, f"The model {served.name!r} failed on this input; see the server's log.") from None
    return await run(respond, spec.frames, steps, answers)


@asynccontextmanager
async def _refusals(context: Context) -> AsyncIterator[None]:
    """Turn a client's mistake into that call's status."""
    try:
        yield
    except Refusal as error:
        await context.abort(error.code, str(error))
    except InputError as error:
        await context.abort(Code.INVALID_ARGUMENT, str(error))
    except DecodeError:
        await context.abort(Code.INVALID_ARGUMENT, "The request is not a message of protos/policy.proto.")
