"""One server process: listening, health checks, reflection, housekeeping and draining."""

import asyncio
import signal
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from threading import Thread

import cv2
import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from attnpolicy import inference_messages
from attnpolicy._rpc import policy_pb2
from attnpolicy.wire import KEEPALIVE, SERVICE

from .config import Config, port_error
from .episodes import Capacity
from .inference import InferenceService
from .metrics import Metrics
from .models import Models, Source, load_sources
from .refusals import Refusals, log
from .security import Guard, TokenCheck
from .service import PolicyService

TICK_SECONDS = 0.5  # between looks at policy files and idle streams

OPTIONS = [
    *KEEPALIVE,
    # Let a quiet client keep its connection alive, without being thrown off for "too_many_pings".
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_ping_strikes", 0),
    # A fixed window for each stream bounds what gRPC buffers from a client that only writes.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 2**20),
    ("grpc.enable_channelz", 0),
]

for _module in (policy_pb2, health_pb2, reflection_pb2):  # reflection describes one pool
    inference_messages.POOL.AddSerializedFile(_module.DESCRIPTOR.serialized_pb)


def _bind(server: grpc.aio.Server, address: str, credentials: grpc.ServerCredentials | None, option: str) -> int:
    try:
        return server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    except RuntimeError:
        raise port_error(address, option) from None


@asynccontextmanager
async def listening(
    config: Config, guard: Guard, models: Models, metrics: Metrics, sources: Sequence[Source] = ()
) -> AsyncIterator[int]:
    """Serve for as long as the block lasts, then drain. Yields the port."""
    capacity, refusals = Capacity(config.limits, metrics), Refusals(metrics)
    inference = InferenceService(models, capacity, refusals, per_connection=config.workers > 1)
    sharing = ("grpc.so_reuseport", int(config.workers > 1))  # by default, a second server would silently share a port
    server = grpc.aio.server(
        handlers=[PolicyService(models, capacity, refusals).handler(), inference.handler()],
        interceptors=[TokenCheck(guard.token, refusals)] if guard.token else [],
        options=[*OPTIONS, sharing, ("grpc.max_receive_message_length", config.limits.message_mb * 2**20)],
    )
    checks, services = health.aio.HealthServicer(), [SERVICE, inference_messages.SERVICE.full_name]
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    for name in services:
        await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection(
        [*services, health.SERVICE_NAME, reflection.SERVICE_NAME], server, inference_messages.POOL
    )
    port = _bind(server, config.address, guard.credentials, "--listen")
    if config.health:
        probed = grpc.aio.server(options=[sharing])
        health_pb2_grpc.add_HealthServicer_to_server(checks, probed)
        _bind(probed, config.health, None, "--health")

    async def sweep() -> None:
        while True:
            await asyncio.sleep(min(TICK_SECONDS, config.limits.idle_seconds / 2))
            capacity.sweep()
            inference.sweep()
            for served in models.values():
                served.sweep()

    async def reload() -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            for source in sources:
                await source.refresh()

    await server.start()
    if config.health:
        await probed.start()
    chores = [asyncio.create_task(sweep()), asyncio.create_task(reload())]
    try:
        yield port
    finally:
        log.info("Draining %d streams, for at most %g s", len(capacity.streams), config.limits.drain_seconds)
        capacity.draining = True
        await checks.enter_graceful_shutdown()
        await server.stop(config.limits.drain_seconds)
        if config.health:
            await probed.stop(0)
        for chore in chores:
            chore.cancel()


def run(
    config: Config,
    guard: Guard,
    metrics: Metrics,
    ready: Callable[[int], None],
    until: Callable[[], None] | None = None,
) -> None:
    """Load the models, and serve until SIGTERM or Ctrl-C, or until `until` returns in another thread."""
    cv2.setNumThreads(1)
    sources = load_sources(config.policies, config.threads, config.device, metrics)
    models = Models({source.served.name: source.served for source in sources})

    async def serve() -> None:
        loop, stop = asyncio.get_running_loop(), asyncio.Event()

        def halt(*_: object) -> None:
            if not stop.is_set():
                loop.call_soon_threadsafe(stop.set)

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, halt)
        async with listening(config, guard, models, metrics, sources) as port:
            ready(port)
            if until:
                Thread(target=lambda: halt(until()), daemon=True).start()
            await stop.wait()
        if handlers := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(handlers, timeout=1)  # cancelled instead, each would print a traceback

    asyncio.run(serve())
