"""How a server is set up. Workers get this as JSON, so it names secrets' files and holds no secret."""

import logging
from pathlib import Path

from pydantic import Field

from attnpolicy.errors import InputError
from attnpolicy.spec import Settings


def port_error(address: str, option: str = "--listen") -> InputError:
    return InputError(
        f"Cannot listen on {address}: the port is in use, or not open to you. Choose another with {option}."
    )


class Limits(Settings):
    streams: int = Field(default=1024, ge=1)
    episodes: int = Field(default=16_384, ge=1)  # over all streams and sequences
    message_mb: int = Field(default=64, ge=1, le=2047)
    idle_seconds: float = Field(default=600, gt=0)
    drain_seconds: float = Field(default=5, ge=0)


class Security(Settings):
    certificate: Path | None = None
    key: Path | None = None
    client_ca: Path | None = None
    token_file: Path | None = None


class Config(Settings):
    policies: tuple[str, ...] = ()
    host: str = "127.0.0.1"
    port: int = 0
    health: str | None = None  # HOST:PORT, for the health check alone and without TLS
    workers: int = 1
    threads: int = 1
    device: str = "cpu"
    quiet: bool = False
    limits: Limits = Limits()
    security: Security = Security()

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"

    def start_logging(self) -> None:
        process = " [%(process)d]" if self.workers > 1 else ""
        logging.basicConfig(format=f"%(asctime)s %(levelname)s{process} %(message)s", datefmt="%Y-%m-%dT%H:%M:%S%z")
        logging.getLogger("attnpolicy").setLevel(logging.WARNING if self.quiet else logging.INFO)
