"""Listening, health checks and shutting down."""

import asyncio
import signal
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from ipaddress import ip_address

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from attnpolicy.errors import InputError
from attnpolicy.wire import MAX_MESSAGE, SERVICE, split_address

from .service import PolicyService

GRACE_SECONDS = 1

OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second server would silently share the port
    ("grpc.max_receive_message_length", MAX_MESSAGE),
    # Let a quiet client keep its connection alive, without being thrown off for "too_many_pings".
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_ping_strikes", 0),
]


def resolve(listen: str, insecure: bool) -> tuple[str, int]:
    """Return the one IP address to bind, which must be loopback unless the user said otherwise."""
    host, port = split_address(listen)
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot find the host {host}: {error}. Use one of this machine's addresses.") from None
    ip = ip_address(min(found)[4][0])  # IPv4 first
    if not ip.is_loopback and not insecure:
        raise InputError(
            f"Other machines could reach {listen}, and the server has no encryption or authentication. "
            "Listen on 127.0.0.1, or pass --insecure on a network that you trust."
        )
    return f"[{ip}]" if ip.version == 6 else str(ip), port


@asynccontextmanager
async def listening(service: PolicyService, host: str, port: int) -> AsyncIterator[str]:
    """Serve for as long as the block lasts, and yield the address. Port 0 picks a free one."""
    server = grpc.aio.server(handlers=[service.handler()], options=OPTIONS)
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    await checks.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
    try:
        port = server.add_insecure_port(f"{host}:{port}")
    except RuntimeError:
        raise InputError(
            f"Cannot listen on {host}:{port}: the port is in use, or not open to you. Choose another with --listen."
        ) from None
    await server.start()
    try:
        yield f"{host}:{port}"
    finally:
        await checks.enter_graceful_shutdown()
        await server.stop(GRACE_SECONDS)


async def serve_until_signal(service: PolicyService, host: str, port: int, ready: Callable[[str], None]) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop.set))
    async with listening(service, host, port) as address:
        ready(address)
        await stop.wait()
    if handlers := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(handlers, timeout=GRACE_SECONDS)  # cancelled instead, each would print a traceback
