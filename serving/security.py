"""Who may reach the server: its address, TLS and the bearer token."""

import hmac
import socket
from collections.abc import Awaitable, Callable
from ipaddress import ip_address
from typing import Any

import grpc

from attnpolicy.errors import InputError
from attnpolicy.wire import TOKEN_VARIABLE, read_authority, read_identity, read_token, split_address

from .config import Security
from .refusals import Code, Context, Refusal, Refusals

# Probes cannot send a token, and learn nothing from these but that the server is up.
OPEN_CALLS = tuple(f"/inference.GRPCInferenceService/Server{state}" for state in ("Live", "Ready"))
OPEN_CALLS += tuple(f"/grpc.health.v1.Health/{method}" for method in ("Check", "Watch"))


def resolve(listen: str, exposed: str | None) -> tuple[str, int]:
    """Return the one IP address to bind. If there is an `exposed` reason against it, only loopback will do."""
    host, port = split_address(listen)
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot find the host {host}: {error}. Use one of this machine's addresses.") from None
    ip = ip_address(min(found)[4][0])  # IPv4 first
    if exposed and not ip.is_loopback:
        raise InputError(f"Other machines could reach {listen}, {exposed}")
    return f"[{ip}]" if ip.version == 6 else str(ip), port


class Guard:
    """The server's secrets, read and checked."""

    def __init__(self, security: Security) -> None:
        self.token = read_token(security.token_file)
        self.credentials: grpc.ServerCredentials | None = None
        self._authenticates = bool(self.token or security.client_ca)
        if security.client_ca and not security.certificate:
            raise InputError("Client certificates need TLS. Pass --tls-cert and --tls-key too.")
        if security.certificate or security.key:
            authority = read_authority(security.client_ca) if security.client_ca else None
            identity = read_identity(security.certificate, security.key)
            self.credentials = grpc.ssl_server_credentials([identity], authority, authority is not None)

    @property
    def exposure(self) -> str | None:
        """Why the server should not listen beyond loopback, if it should not."""
        lacks = {
            "TLS (--tls-cert and --tls-key)": not self.credentials,
            "authentication (--token-file or --client-ca)": not self._authenticates,
        }
        missing = " and no ".join(what for what, lacking in lacks.items() if lacking)
        return f"and the server has no {missing}. On a network that you trust, pass --insecure." if missing else None


class TokenCheck(grpc.aio.ServerInterceptor):
    """Refuses a call without the token, before any of its messages is read."""

    def __init__(self, token: str, refusals: Refusals) -> None:
        self._token, self._refusals = token.encode(), refusals

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        scheme, _, token = str(dict(details.invocation_metadata).get("authorization", "")).partition(" ")
        known = scheme.lower() == "bearer" and hmac.compare_digest(token.strip().encode(), self._token)
        if known or details.method in OPEN_CALLS:
            return await continuation(details)
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    async def _refuse(self, _: object, context: Context) -> None:
        with self._refusals.ending(context):
            raise Refusal(
                Code.UNAUTHENTICATED,
                # By the variable's name, clients tell this server from other makers'.
                f"The token is missing or wrong. Set {TOKEN_VARIABLE}, or send `authorization: Bearer TOKEN`.",
            )
