"""What the client and the server agree on beyond protos/policy.proto."""

import os
import re
import ssl
from pathlib import Path

from attnpolicy._rpc import policy_pb2 as pb
from attnpolicy.errors import InputError
from attnpolicy.turn import Saliency

SERVICE = pb.DESCRIPTOR.services_by_name["PolicyService"].full_name
MAX_MESSAGE = 64 * 2**20  # bytes: two raw 4K frames
TOKEN_VARIABLE = "ATTNPOLICY_TOKEN"

SALIENCY: dict[Saliency | None, pb.Saliency] = {
    None: pb.SALIENCY_UNSPECIFIED,
    "attention": pb.SALIENCY_ATTENTION,
    "perturbation": pb.SALIENCY_PERTURBATION,
    "sarfa": pb.SALIENCY_SARFA,
}

# Both ends ping a silent peer, so that one that vanished is noticed within ten seconds.
KEEPALIVE = [
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
]


def split_address(address: str) -> tuple[str, int]:
    """Return the host, with its brackets if it is IPv6, and the port."""
    found = re.fullmatch(r"(\[[\w:.%]+\]|[\w.-]+):([0-9]{1,5})", address)
    if not found or int(found[2]) > 65535:
        raise InputError(f"{address!r} is not an address. Write HOST:PORT, such as 127.0.0.1:50051.")
    return found[1], int(found[2])


def read_token(file: Path | None, given: str | None = None) -> str | None:
    """The bearer token: the one given, or a file's, or the environment's. No error ever shows it."""
    if not isinstance(given, str | None):
        raise InputError("`token` is the token's text. For a file, pass its read_text(), or set ATTNPOLICY_TOKEN_FILE.")
    source = "The token" if given is not None else str(file or TOKEN_VARIABLE)
    if given is None:
        given = file.read_text("utf-8-sig", errors="replace") if file else os.environ.get(TOKEN_VARIABLE)
    if given is not None and not re.fullmatch(r"[!-~]{1,4096}", given := given.strip()):
        raise InputError(f"{source} must be one word of 1 to 4,096 ASCII characters, such as `openssl rand -hex 32`.")
    return given


def read_authority(file: Path) -> bytes:
    """Read the certificates to trust. gRPC would accept a wrong file, and fail every handshake without saying why."""
    data = file.read_bytes()
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(file)
    except ssl.SSLError:
        raise InputError(f"{file} holds no PEM certificate. Name the certificate authority's .pem or .crt.") from None
    return data


def read_identity(certificate: Path | None, key: Path | None) -> tuple[bytes, bytes]:
    """Read a private key and its certificate chain, having checked that they belong together."""
    if certificate is None or key is None:
        raise InputError("A TLS certificate and its private key go together. Name both files.")
    pair = key.read_bytes(), certificate.read_bytes()
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except ssl.SSLError:
        raise InputError(
            f"{certificate} and {key} are not a PEM certificate and its private key. The key must have no password."
        ) from None
    return pair
