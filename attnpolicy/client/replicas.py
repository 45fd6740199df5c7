"""Where a client connects and with what credentials, and what it does when a call there fails."""

import os
import time
from collections.abc import Sequence
from ipaddress import ip_address
from pathlib import Path
from typing import Any, TypedDict

import grpc

from attnpolicy import errors
from attnpolicy.errors import InputError, ServerError
from attnpolicy.wire import KEEPALIVE, MAX_MESSAGE, read_authority, read_identity, read_token, split_address

OPTIONS = [
    *KEEPALIVE,
    ("grpc.max_receive_message_length", MAX_MESSAGE),
    ("grpc.enable_http_proxy", 0),  # talk to the named address and no other
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.use_local_subchannel_pool", 1),  # a new client must not inherit another's failed connection
    ("grpc.enable_retries", 0),
    ("grpc.enable_channelz", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.min_reconnect_backoff_ms", 5000),  # despite its name, how long one attempt to connect may take
]

LOST = ("UNAVAILABLE", "CANCELLED", "DEADLINE_EXCEEDED")  # worth trying again, here or elsewhere
NOT_HERE = ("FAILED_PRECONDITION", "NOT_FOUND", "RESOURCE_EXHAUSTED")  # another replica may do better
TYPES = {
    "UNAVAILABLE": errors.UnavailableError,
    "DEADLINE_EXCEEDED": errors.ServerTimeoutError,
    "UNAUTHENTICATED": errors.AuthError,
    "RESOURCE_EXHAUSTED": errors.LimitError,
    "FAILED_PRECONDITION": errors.ResumeError,
}
CAUSES = {  # by the signs in gRPC's own account of a failed connection
    "Connection refused": "Is `attnpolicy serve` running there?",
    "CERTIFICATE_VERIFY_FAILED": "Its certificate is not trusted. Name its authority in ATTNPOLICY_TLS_CA or `ca`.",
    "Hostname Verification": "Its certificate is for another name. Use an address that the certificate lists.",
    "WRONG_VERSION_NUMBER": "It has no TLS. Write grpc://, and give no TLS files.",
    "status: 502": "A proxy answers, but no server behind it does.",
}


class Connection(TypedDict, total=False):
    """The keywords of `connect` and `connect_async`."""

    model: str  # may be left out if the server has one
    timeout: float  # seconds for each call, reconnecting included
    token: str | None
    ca: str | Path | None  # the certificate authority to trust, in place of the system's
    cert: str | Path | None  # this client's certificate, and its key
    key: str | Path | None


class Failure(Exception):
    """A call ended with a gRPC status, named by `code`."""

    def __init__(self, code: str, details: str | None) -> None:
        self.code, self.details = code, details or ""


class Replicas:
    """Servers that can stand in for each other. One is in use at a time."""

    def __init__(
        self,
        address: str | Sequence[str],
        model: str = "",
        timeout: float = 30.0,
        token: str | None = None,
        ca: str | Path | None = None,
        cert: str | Path | None = None,
        key: str | Path | None = None,
    ) -> None:
        if not 0 < timeout <= 1e6:
            raise InputError(f"The timeout is a positive number of seconds, at most a million, not {timeout}.")
        self.model, self.timeout = model, timeout
        self.addresses: list[str] = []
        secure = bool(ca or cert or key)
        for part in (address if isinstance(address, str) else ",".join(address)).split(","):
            secure |= part.strip().startswith("grpcs://")
            place, named = split_url(part)
            split_address(place)
            self.addresses.append(place)
            self.model = self.model or named
        self._credentials = tls_credentials(ca, cert, key) if secure else None
        self.metadata = bearer(read_token(_path(None, "ATTNPOLICY_TOKEN_FILE"), token), secure, self.addresses)
        self.channels: dict[str, Any] = {}

    @property
    def address(self) -> str:
        return self.addresses[0]

    def channel(self, api: Any) -> Any:
        """The channel to the replica in use. `api` is `grpc` or `grpc.aio`."""
        if self.address not in self.channels:
            self.channels[self.address] = open_channel(api, self.address, self._credentials)
        return self.channels[self.address]

    def move_on(self) -> None:
        self.addresses.append(self.addresses.pop(0))

    def error(self, failure: Failure) -> ServerError:
        """The typed error for a failure at the replica in use."""
        details = failure.details
        if failure.code == "UNAVAILABLE":
            details = f"Cannot reach it. {_likely_cause(details, self._credentials is not None)} ({details})"
        elif failure.code == "FAILED_PRECONDITION":
            details = f"The episode cannot be resumed. {details}"
        return TYPES.get(failure.code, ServerError)(failure.code, f"Server {self.address}, {failure.code}: {details}")

    def timed_out(self) -> ServerError:
        return self.error(Failure("DEADLINE_EXCEEDED", f"no answer in {self.timeout:g} s"))


class Attempts:
    """One call's tries. A `patient` call waits for a server to come back; another tries each replica once."""

    def __init__(self, replicas: Replicas, patient: bool = True) -> None:
        self.due = time.monotonic() + replicas.timeout
        self._replicas, self._patient = replicas, patient
        self._refusals: dict[str, ServerError] = {}
        self._failures = 0
        self._surprised = False
        self._last: ServerError | None = None

    def pause(self, failure: Failure) -> float:
        """Move to the next replica and return how long to wait before trying it, or raise if that is no use."""
        replicas = self._replicas
        self._failures += 1
        if time.monotonic() >= self.due:
            error = self.given_up()
            replicas.move_on()
            raise error
        self._last = replicas.error(failure)
        if failure.code == "ABORTED" and self._failures < 100:  # a newer version, which the client will describe
            return 0
        if failure.code in NOT_HERE or not self._patient:
            self._refusals[replicas.address] = self._last
            if self._refusals.keys() >= set(replicas.addresses):
                raise min(self._refusals.values(), key=lambda error: error.code in LOST)
        elif failure.code not in LOST:
            if self._surprised:  # once is not enough: behind a proxy, a lost server can show as any code
                raise self._last
            self._surprised = True
        replicas.move_on()
        pause = min(0.2, 0.02 * ((self._failures - 1) // len(replicas.addresses)))
        if time.monotonic() + pause >= self.due:
            raise self.given_up()
        return pause

    def given_up(self) -> ServerError:
        """The most telling error, once the time is up."""
        if self._refusals:
            return next(iter(self._refusals.values()))
        return self._last if self._last and self._last.code == "UNAVAILABLE" else self._replicas.timed_out()


def _likely_cause(details: str, secure: bool) -> str:
    for sign, cause in CAUSES.items():
        if sign in details:
            return cause
    if secure:
        return "Is it up? If it requires a client certificate, name one in ATTNPOLICY_TLS_CERT and ATTNPOLICY_TLS_KEY."
    return "Is it up? If it has TLS, write grpcs://."


def split_url(url: str) -> tuple[str, str]:
    """The address and the model in `[grpc[s]://]HOST:PORT[/MODEL]`."""
    scheme, _, rest = url.strip().rpartition("://")
    if scheme not in ("", "grpc", "grpcs"):
        raise InputError(f"{url[:200]!r} is not a gRPC address. Write grpc://HOST:PORT, or grpcs:// for TLS.")
    address, _, model = rest.partition("/")
    return address, model


def open_channel(api: Any, address: str, credentials: grpc.ChannelCredentials | None) -> Any:
    target = f"dns:///{address}"
    return api.secure_channel(target, credentials, OPTIONS) if credentials else api.insecure_channel(target, OPTIONS)


def bearer(token: str | None, secure: bool, addresses: Sequence[str]) -> tuple[tuple[str, str], ...]:
    """The metadata that carries a token, if it can go to these addresses safely."""
    if token and not secure and not all(map(_is_loopback, addresses)):
        raise InputError("The token would cross the network unencrypted. Use grpcs://, or unset the token.")
    return (("authorization", f"Bearer {token}"),) if token else ()


def _path(given: str | Path | None, variable: str) -> Path | None:
    name = given or os.environ.get(variable)
    return Path(name).expanduser() if name else None


def tls_credentials(ca: str | Path | None, cert: str | Path | None, key: str | Path | None) -> grpc.ChannelCredentials:
    ca, cert, key = (
        _path(given, f"ATTNPOLICY_TLS_{name}") for name, given in (("CA", ca), ("CERT", cert), ("KEY", key))
    )
    identity = read_identity(cert, key) if cert or key else ()
    return grpc.ssl_channel_credentials(read_authority(ca) if ca else None, *identity)


def _is_loopback(address: str) -> bool:
    host = split_address(address)[0].strip("[]")
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
